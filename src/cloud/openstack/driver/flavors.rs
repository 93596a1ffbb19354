//! Describes Nova's flavors as instance types.

use std::collections::BTreeMap;

use super::resolve::ResolvedSpec;
use crate::api::openstack::flavors::{FlavorSettings, OVERRIDES};
use crate::api::{Invalid, labels};
use crate::cloud::openstack::api::resources::Flavor;
use crate::cloud::openstack::{Failure, Project};
use crate::cloud::protocol::{Class, InstanceType, ON_DEMAND, Offering};

/// The kubelet's default for `maxPods`.
const DEFAULT_MAX_PODS: &str = "110";

pub(crate) async fn instance_types(
    project: &Project,
    resolved: &ResolvedSpec,
    class: &Class,
) -> Result<Vec<InstanceType>, Failure> {
    let mut settings = FlavorSettings::read(|key| class.annotations.get(key).map(String::as_str))?;
    for zone in &settings.zones {
        project.check_zone(zone).await.map_err(|failure| failure.context("annotation machinist/zones"))?;
    }
    if settings.zones.is_empty() {
        settings.zones.push(resolved.spec.availability_zone.clone());
    }
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for flavor in project.cached().list::<Flavor>(&[]).await? {
        by_name.entry(flavor.name.clone()).or_default().push(flavor);
    }
    if let Some(name) = settings.overrides.keys().find(|name| !by_name.contains_key(*name)) {
        return Err(
            Invalid::new(format!("annotation {OVERRIDES}"), format!("Flavor {name} could not be found.")).into()
        );
    }
    // Flavors that share a name are left out, because a request could not say which one it means.
    let flavors = by_name.values().filter(|same_name| same_name.len() == 1).flatten();
    let usable = flavors.filter(|flavor| settings.allows(&flavor.name) && resolved.incompatibility(flavor).is_none());
    Ok(usable.map(|flavor| instance_type(flavor, resolved.root_disk_gib(flavor), &project.region, &settings)).collect())
}

fn instance_type(flavor: &Flavor, disk: u32, region: &str, settings: &FlavorSettings) -> InstanceType {
    let flavor_override = settings.overrides.get(&flavor.name).cloned().unwrap_or_default();
    let gpus = gpus(flavor, settings);
    let mut capacity = vec![
        ("cpu", flavor.vcpus.to_string()),
        ("memory", format!("{}Mi", flavor.ram)),
        ("ephemeral-storage", format!("{disk}Gi")),
        ("pods", DEFAULT_MAX_PODS.into()),
    ];
    if gpus > 0 {
        capacity.push((&*settings.gpu_resource, gpus.to_string()));
    }
    let overridden = flavor_override.capacity.iter().map(|(resource, amount)| (resource.as_str(), amount.to_string()));

    let by_rates = (settings.per_vcpu.0.saturating_mul(flavor.vcpus.into()))
        .saturating_add(settings.per_gib.0.saturating_mul(flavor.ram.into()).div_ceil(1024))
        .saturating_add(settings.per_gpu.0.saturating_mul(gpus));
    let price_micros = flavor_override.price.map_or(by_rates, |price| price.0);
    let offering = |zone: &String| Offering {
        zone: zone.clone(),
        capacity_type: ON_DEMAND.into(),
        price_micros,
        ..Offering::default()
    };
    let labels = [(labels::INSTANCE_TYPE, flavor.name.as_str()), (labels::REGION, region)];
    InstanceType {
        name: flavor.name.clone(),
        architecture: flavor_override.architecture.clone().unwrap_or_else(|| settings.architecture.clone()),
        capacity: capacity
            .into_iter()
            .chain(overridden)
            .map(|(resource, amount)| (resource.to_owned(), amount))
            .collect(),
        labels: labels
            .iter()
            .filter(|(_, value)| labels::is_value(value))
            .map(|&(key, value)| (key.into(), value.into()))
            .collect(),
        offerings: settings.zones.iter().map(offering).collect(),
        capacity_is_exact: false,
        image_id: String::new(),
    }
}

/// Counts a flavor's GPUs: PCI passthrough devices, which are listed as `alias:count`, and virtual GPUs.
fn gpus(flavor: &Flavor, settings: &FlavorSettings) -> u64 {
    let spec = |key| flavor.extra_specs.get(key).map_or("", String::as_str);
    let devices = spec("pci_passthrough:alias").split(',').filter_map(|device| device.rsplit_once(':'));
    let counts = devices.filter(|(alias, _)| settings.is_gpu(alias.trim())).map(|(_, count)| count);
    counts.chain([spec("resources:VGPU")]).filter_map(|count| count.trim().parse::<u32>().ok()).map(u64::from).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn offer(annotations: &[(&str, &str)]) -> InstanceType {
        let specs = json!({"pci_passthrough:alias": "a100:2, nic:1,odd", "resources:VGPU": "1"});
        let flavor =
            serde_json::from_value(json!({"id": "1", "name": "g", "vcpus": 4, "ram": 1536, "extra_specs": specs}));
        let rates =
            [("machinist/price-per-vcpu", "0.01"), ("machinist/price-per-gib", "0.002"), ("machinist/zones", "a, b")];
        let annotations: BTreeMap<_, _> = rates.iter().chain(annotations).copied().collect();
        instance_type(&flavor.unwrap(), 20, "eu", &FlavorSettings::read(|key| annotations.get(key).copied()).unwrap())
    }

    #[test]
    fn a_flavor_is_priced_by_its_parts() {
        let offered = offer(&[]);
        assert_eq!([&offered.capacity["memory"], &offered.capacity["nvidia.com/gpu"]], ["1536Mi", "4"]);
        let offerings: Vec<_> =
            offered.offerings.iter().map(|offering| (&*offering.zone, offering.price_micros)).collect();
        assert_eq!(offerings, [("a", 4_043_000), ("b", 4_043_000)]);
        let amd = offer(&[("machinist/gpu-aliases", "!nic"), ("machinist/gpu-resource", "amd.com/gpu")]);
        assert_eq!(amd.capacity["amd.com/gpu"], "3");
    }

    #[test]
    fn an_override_wins() {
        let offered =
            offer(&[(OVERRIDES, "g: {price: 0.5, architecture: arm64, capacity: {memory: 1400Mi, pods: 50}}")]);
        assert_eq!(
            [&offered.capacity["memory"], &offered.capacity["pods"], &offered.capacity["cpu"]],
            ["1400Mi", "50", "4"]
        );
        assert_eq!((offered.offerings[0].price_micros, &*offered.architecture), (500_000, "arm64"));
    }
}
