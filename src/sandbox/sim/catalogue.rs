//! The instance types that the simulated cloud offers.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::vm::COMMON_LABELS;
use crate::api::labels::{self, Labels};
use crate::api::{self, Quantity};
use crate::cloud::protocol::{self, ON_DEMAND};
use crate::cloud::{Error, ErrorKind};

const DEFAULT_TYPE: &str = "m-4";
/// The ID under which the driver reports the catalogue's `cpuQuota`.
pub const CPU_QUOTA: &str = "sim/cores";

/// Returns the whole cores in a VM's `capacity`.
pub fn cores(capacity: &BTreeMap<String, Quantity>) -> u64 {
    capacity.get("cpu").and_then(|cpu| u64::try_from(cpu.millis() / 1000).ok()).unwrap_or(0)
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Catalogue {
    instance_types: Vec<InstanceType>,
    /// The image that every new VM is made from.
    #[serde(default)]
    pub image: String,
    /// How many cores all VMs may have together.
    pub cpu_quota: Option<u64>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InstanceType {
    pub name: String,
    #[serde(default = "amd64")]
    pub architecture: String,
    pub capacity: BTreeMap<String, Quantity>,
    #[serde(default)]
    pub labels: Labels,
    pub offerings: Vec<Offering>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Offering {
    pub zone: String,
    #[serde(default = "on_demand")]
    pub capacity_type: String,
    price: Price,
    pub reservation: Option<Reservation>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reservation {
    pub id: String,
    pub count: u32,
}

/// The price of an hour, in millionths of the currency.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
struct Price(u64);

impl TryFrom<f64> for Price {
    type Error = String;

    fn try_from(price: f64) -> Result<Self, String> {
        format!("{:.0}", price * 1e6).parse().map(Self).map_err(|_| format!("{price} is not a price"))
    }
}

fn amd64() -> String {
    "amd64".into()
}

fn on_demand() -> String {
    ON_DEMAND.into()
}

impl Offering {
    pub fn reservation_id(&self) -> &str {
        self.reservation.as_ref().map_or("", |reservation| &reservation.id)
    }

    pub fn price_micros(&self) -> u64 {
        self.price.0
    }
}

/// The default catalogue has compute, general-purpose and memory families, with made-up prices in the usual ratios.
impl Default for Catalogue {
    fn default() -> Self {
        let families = [("c", 2, 42_500), ("m", 4, 48_000), ("r", 8, 63_000)];
        let instance_type = |cores: u64, (family, gib_per_core, price_per_core): (&str, u64, u64)| {
            let capacity =
                [("cpu", cores.to_string()), ("memory", format!("{}Gi", cores * gib_per_core)), ("pods", "110".into())];
            let offering = |zone: &str| Offering {
                zone: zone.into(),
                capacity_type: on_demand(),
                price: Price(cores * price_per_core),
                reservation: None,
            };
            InstanceType {
                name: format!("{family}-{cores}"),
                architecture: amd64(),
                capacity: capacity
                    .map(|(name, amount)| (name.into(), amount.parse().expect("it is a quantity")))
                    .into(),
                labels: Labels::new(),
                offerings: ["zone-a", "zone-b", "zone-c"].map(offering).into(),
            }
        };
        let sizes = [2, 4, 8, 16, 32, 48, 64].into_iter();
        let instance_types = sizes.flat_map(|cores| families.map(|family| instance_type(cores, family))).collect();
        Self { instance_types, image: String::new(), cpu_quota: None }
    }
}

impl Catalogue {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(std::fs::File::open(path)?);
        read().with_context(|| format!("cannot use the catalogue {}", path.display()))
    }

    fn parse(file: impl std::io::Read) -> Result<Self> {
        let document: serde_json::Value = serde_saphyr::from_reader(file)?;
        ensure!(document.get("instanceTypes").is_some(), "it has no instanceTypes");
        let catalogue: Self = api::read("", &document)?;
        ensure!(!catalogue.instance_types.is_empty(), "instanceTypes: there are none");
        for (index, kind) in catalogue.instance_types.iter().enumerate() {
            let field = format!("instanceTypes[{index}]");
            let earlier = &catalogue.instance_types[..index];
            ensure!(earlier.iter().all(|other| other.name != kind.name), "{field}.name: {} is listed twice", kind.name);
            ensure!(!kind.offerings.is_empty(), "{field}.offerings: there are none");
            for resource in ["cpu", "memory"] {
                let positive = kind.capacity.get(resource).is_some_and(|amount| amount.millis() > 0);
                ensure!(positive, "{field}.capacity.{resource}: must be above 0");
            }
            let own = kind.labels.iter().map(|(key, value)| (key.as_str(), value));
            let zones = kind.offerings.iter().map(|offering| (labels::ZONE, &offering.zone));
            let all = own
                .chain(zones)
                .chain([(labels::INSTANCE_TYPE, &kind.name), (labels::ARCHITECTURE, &kind.architecture)]);
            for (key, value) in all {
                labels::validate(&field, key, value)?;
            }
        }
        Ok(catalogue)
    }

    /// Returns the instance type and the offering for a placement. The default type is m-4, or else the first in the
    /// catalogue. Of the offerings that match, the first on-demand one wins, or else the first.
    pub fn choose(&self, wanted: &protocol::Placement) -> Result<(&InstanceType, &Offering), Error> {
        let named = |name: &str| self.instance_types.iter().find(|kind| kind.name == name);
        let kind = match wanted.instance_type.as_str() {
            "" => named(DEFAULT_TYPE).or(self.instance_types.first()),
            name => named(name),
        };
        let kind = kind.ok_or_else(|| {
            ErrorKind::BadClass.because(format!("there is no instance type {:?}", wanted.instance_type))
        })?;
        let fits = |wanted: &str, offered: &str| wanted.is_empty() || wanted == offered;
        let offerings = kind.offerings.iter().filter(|offer| {
            fits(&wanted.zone, &offer.zone)
                && fits(&wanted.capacity_type, &offer.capacity_type)
                && fits(&wanted.reservation_id, offer.reservation_id())
        });
        let offering = offerings.min_by_key(|offer| offer.capacity_type != ON_DEMAND).ok_or_else(|| {
            let terms = [&wanted.zone, &wanted.capacity_type].into_iter().filter(|term| !term.is_empty());
            ErrorKind::BadClass.because(format!(
                "{} is not offered for {}",
                kind.name,
                terms.cloned().collect::<Vec<_>>().join(", ")
            ))
        })?;
        Ok((kind, offering))
    }

    pub fn describe(&self) -> Vec<protocol::InstanceType> {
        let offering = |offering: &Offering| protocol::Offering {
            zone: offering.zone.clone(),
            capacity_type: offering.capacity_type.clone(),
            price_micros: offering.price_micros(),
            reservation_id: offering.reservation_id().into(),
            reservation_count: offering.reservation.as_ref().map_or(0, |reservation| reservation.count),
            unavailable: false,
        };
        let describe = |kind: &InstanceType| protocol::InstanceType {
            name: kind.name.clone(),
            architecture: kind.architecture.clone(),
            capacity: kind.capacity.iter().map(|(name, amount)| (name.clone(), amount.to_string())).collect(),
            labels: kind
                .labels
                .clone()
                .into_iter()
                .chain(COMMON_LABELS.map(|(key, value)| (key.into(), value.into())))
                .collect(),
            offerings: kind.offerings.iter().map(offering).collect(),
            capacity_is_exact: true,
            image_id: self.image.clone(),
            quota_use: self.cpu_quota.map(|_| (CPU_QUOTA.into(), cores(&kind.capacity))).into_iter().collect(),
        };
        self.instance_types.iter().map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: &str = "instanceTypes:\n- name: tiny\n  capacity: {cpu: 0.5, memory: 1Gi}\n  offerings:\n  \
                       - {zone: a, capacityType: spot, price: 0.01}\n  - {zone: b, price: 0.085}\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in [ONE.to_owned(), format!("\u{feff}---\r\n# ours\r\n{}", ONE.replace('\n', "\r\n"))] {
            let catalogue = Catalogue::parse(text.as_bytes()).unwrap();
            let (kind, offering) = catalogue.choose(&protocol::Placement::default()).unwrap();
            assert_eq!((kind.capacity["cpu"].millis(), &*offering.zone, offering.price_micros()), (500, "b", 85_000));
        }
    }

    #[test]
    fn a_mistake_names_its_field() {
        for (right, wrong, expected) in [
            ("1Gi", "1GB", "instanceTypes[0].capacity.memory: \"1GB\" is not a quantity"),
            ("0.085", "-1", "instanceTypes[0].offerings[1].price: -1 is not a price"),
            ("capacityType", "capacitytype", "instanceTypes[0].offerings[0].capacitytype: unknown field"),
            ("cpu: 0.5, ", "", "instanceTypes[0].capacity.cpu: must be above 0"),
            (ONE, "", "it has no instanceTypes"),
            ("tiny", "very tiny", "instanceTypes[0]: the value \"very tiny\""),
        ] {
            let error = Catalogue::parse(ONE.replace(right, wrong).as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
