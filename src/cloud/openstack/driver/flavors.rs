//! Describes Nova's flavors as instance types.

use std::time::Duration;

use itertools::Itertools;

use super::quota::Quotas;
use super::resolve::Resolved;
use crate::api::openstack::Pattern;
use crate::api::openstack::flavors::{FlavorSettings, OVERRIDES, ZONES};
use crate::api::openstack::profile::DEFAULT_ARCHITECTURE;
use crate::api::openstack::template::Setting;
use crate::api::{Invalid, labels};
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{Flavor, Resource, Zone};
use crate::cloud::openstack::api::{Service, choices, pick};
use crate::cloud::openstack::{Failure, Project};
use crate::cloud::protocol::{Class, InstanceType, InstanceTypesResponse, ON_DEMAND, Offering};

/// The kubelet's default for `maxPods`.
const DEFAULT_MAX_PODS: &str = "110";
/// From this microversion on, a list of flavors has their extra specs.
const EXTRA_SPECS_MICROVERSION: &str = "2.61";
/// An older Nova takes a request for each flavor's extra specs, so those are kept for long.
const EXTRA_SPECS_TTL: Duration = Duration::from_hours(1);

impl Flavor {
    fn extra_spec(&self, key: &str) -> &str {
        self.extra_specs.as_ref().and_then(|specs| specs.get(key)).map_or("", String::as_str)
    }

    /// A flavor of Ironic's takes a whole host in place of virtual CPUs.
    fn is_bare_metal(&self) -> bool {
        self.extra_spec("resources:VCPU") == "0"
    }
}

pub(crate) async fn instance_types(
    project: &Project,
    resolved: &Resolved,
    class: &Class,
) -> Result<InstanceTypesResponse, Failure> {
    let template = &resolved.template;
    let mut settings = FlavorSettings::read(|key| class.annotations.get(key).map(String::as_str))?;
    // A MachineClass's Nodes have always been taken for amd64 unless it says otherwise.
    if let Some(stated) = resolved.image.kubernetes_architecture().filter(|_| template.is_node_class) {
        settings.architecture.get_or_insert(stated.into());
    }
    let zones = offered_zones(&project.cached(), resolved, &settings).await?;
    let flavors = offered_flavors(&project.cached(), resolved, &settings).await?;
    let quotas = if settings.ignores_quotas { Quotas::NONE } else { Quotas::read(project, resolved).await };
    let describe = |flavor: &Flavor| InstanceType {
        quota_use: quotas.use_by(flavor),
        // Another image under a MachineClass's name has never replaced a machine.
        image_id: if template.is_node_class { resolved.image.id.clone() } else { String::new() },
        ..instance_type(flavor, resolved.root_disk_gib(flavor), &project.region, &zones, &settings)
    };
    Ok(InstanceTypesResponse {
        instance_types: flavors.iter().map(describe).collect(),
        default_type: resolved.flavor.as_ref().map(|flavor| flavor.name.clone()).unwrap_or_default(),
        default_zone: template.zone.value.clone(),
        quotas: quotas.into_list(),
    })
}

/// Returns the zones that the class lists, or else its own one, or else all.
async fn offered_zones(
    project: &Project,
    resolved: &Resolved,
    settings: &FlavorSettings,
) -> Result<Vec<Zone>, Failure> {
    let all = project.list::<Zone>(&[]).await?;
    let annotated = settings.zones.iter().map(|zone| Setting::new(format!("annotation {ZONES}"), zone));
    let listed = resolved.template.offered_zones.iter().cloned().chain(annotated).unique_by(|zone| zone.value.clone());
    let find = |zone: Setting| pick(&all, &zone.value).cloned().map_err(|failure| failure.in_field(&zone.field));
    let listed: Vec<Zone> = listed.map(find).try_collect()?;
    Ok(match &resolved.zone {
        _ if !listed.is_empty() => listed,
        Some(own) => vec![own.clone()],
        // A zone whose name is no label value could not be put on a Node.
        None => all
            .into_iter()
            .filter(|zone| labels::is_value(&zone.name))
            .sorted_by_key(|zone| zone.name.clone())
            .collect(),
    })
}

async fn offered_flavors(
    project: &Project,
    resolved: &Resolved,
    settings: &FlavorSettings,
) -> Result<Vec<Flavor>, Failure> {
    let template = &resolved.template;
    let newer = project.negotiate(EXTRA_SPECS_MICROVERSION).await?;
    let all = newer.as_ref().unwrap_or(project).list::<Flavor>(&[]).await?;
    for name in settings.overrides.keys() {
        pick(&all, name).map_err(|failure| failure.in_field(&format!("annotation {OVERRIDES}")))?;
    }
    let patterns = listed_patterns(&all, resolved)?;
    // Flavors that share a name are left out, because a request could not say which one it means.
    let by_name = all.iter().into_group_map_by(|flavor| &flavor.name);
    let unique = by_name.into_values().filter_map(|same_name| same_name.into_iter().exactly_one().ok());
    let is_selected = |flavor: &&Flavor| settings.allows(&flavor.name) && Pattern::select(&patterns, &flavor.name);
    let selected = unique.filter(is_selected).sorted_by_key(|flavor| &flavor.name).collect_vec();

    let mut usable = Vec::new();
    for flavor in selected.iter().filter(|flavor| resolved.incompatibility(flavor).is_none()) {
        let flavor = with_extra_specs(project, flavor).await?;
        // A host costs far more than its cores suggest, so a NodeClass has to ask for it.
        if !(flavor.is_bare_metal() && template.is_node_class && patterns.is_empty()) {
            usable.push(flavor);
        }
    }
    if usable.is_empty() && template.is_node_class {
        let why = selected.iter().find_map(|flavor| resolved.incompatibility(flavor)).unwrap_or_else(|| {
            format!("None is selected; {}", choices(all.iter().map(|flavor| flavor.name.as_str()), ""))
        });
        return Err(Invalid::new("spec.openstack.flavors", format!("no flavor can be used. {why}")).into());
    }
    Ok(usable)
}

/// Returns the class's list of flavors as patterns. An entry without a wildcard must be a flavor that can be used.
fn listed_patterns(all: &[Flavor], resolved: &Resolved) -> Result<Vec<Pattern>, Failure> {
    let pattern = |Setting { field, value }: &Setting| {
        let mut text = value;
        if Pattern::is_literal(value) {
            let flavor = pick(all, value).map_err(|failure| failure.in_field(field))?;
            if let Some(why) = resolved.incompatibility(flavor) {
                return Err(Invalid::new(field, why).into());
            }
            text = &flavor.name;
        }
        Ok(text.parse().map_err(|problem: String| Invalid::new(field, problem))?)
    };
    resolved.template.offered_flavors.iter().map(pattern).collect()
}

/// A cloud that keeps extra specs to itself is taken to have none.
async fn with_extra_specs(project: &Project, flavor: &Flavor) -> Result<Flavor, Failure> {
    if flavor.extra_specs.is_some() {
        return Ok(flavor.clone());
    }
    let path = [Flavor::PATH, &flavor.id, "os-extra_specs"];
    let extra_specs = match project.cached_for(EXTRA_SPECS_TTL).read(Service::Nova, &path, &[]).await {
        Ok(reply) => serde_json::from_value(reply["extra_specs"].clone()).ok(),
        Err(failure) if failure.kind == ErrorKind::Transient => return Err(failure),
        Err(_) => None,
    };
    Ok(Flavor { extra_specs, ..flavor.clone() })
}

fn instance_type(flavor: &Flavor, disk: u32, region: &str, zones: &[Zone], settings: &FlavorSettings) -> InstanceType {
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
    let offering = |zone: &Zone| Offering {
        zone: zone.name.clone(),
        unavailable: !zone.is_available(),
        capacity_type: ON_DEMAND.into(),
        price_micros,
        ..Offering::default()
    };
    let labels = [(labels::INSTANCE_TYPE, flavor.name.as_str()), (labels::REGION, region)];
    InstanceType {
        name: flavor.name.clone(),
        architecture: flavor_override
            .architecture
            .clone()
            .or(settings.architecture.clone())
            .unwrap_or(DEFAULT_ARCHITECTURE.into()),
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
        offerings: zones.iter().map(offering).collect(),
        ..InstanceType::default()
    }
}

/// Counts a flavor's GPUs: PCI passthrough devices, which are listed as `alias:count`, and virtual GPUs.
fn gpus(flavor: &Flavor, settings: &FlavorSettings) -> u64 {
    let devices = flavor.extra_spec("pci_passthrough:alias").split(',').filter_map(|device| device.rsplit_once(':'));
    let counts = devices.filter(|(alias, _)| settings.is_gpu(alias.trim())).map(|(_, count)| count);
    counts
        .chain([flavor.extra_spec("resources:VGPU")])
        .filter_map(|count| count.trim().parse::<u32>().ok())
        .map(u64::from)
        .sum()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;

    fn offer(annotations: &[(&str, &str)]) -> InstanceType {
        let specs = json!({"pci_passthrough:alias": "a100:2, nic:1,odd", "resources:VGPU": "1"});
        let flavor =
            serde_json::from_value(json!({"id": "1", "name": "g", "vcpus": 4, "ram": 1536, "extra_specs": specs}));
        let rates = [("machinist/price-per-vcpu", "0.01"), ("machinist/price-per-gib", "0.002")];
        let annotations: BTreeMap<_, _> = rates.iter().chain(annotations).copied().collect();
        let zones: Vec<Zone> = serde_json::from_value(json!([{"zoneName": "a"}, {"zoneName": "b"}])).unwrap();
        instance_type(
            &flavor.unwrap(),
            20,
            "eu",
            &zones,
            &FlavorSettings::read(|key| annotations.get(key).copied()).unwrap(),
        )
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
