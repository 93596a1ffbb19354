//! Amounts of resources: by name, and as the short vectors that the scheduler computes with.

use std::collections::BTreeMap;
use std::fmt;

use indexmap::IndexSet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";
pub const GPU: &str = "nvidia.com/gpu";
/// The resource by which a limit counts machines. Each has one.
pub const NODES: &str = "nodes";

/// Amounts by resource name, in thousandths. A resource that is not listed is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Resources(BTreeMap<String, i64>);

impl Resources {
    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match self.0.get_mut(name) {
            Some(known) => *known = amount,
            None => drop(self.0.insert(name.into(), amount)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).saturating_add(amount));
        }
    }

    pub fn raise_to(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).max(amount));
        }
    }

    /// Treats `self` as remaining limits, and subtracts `used` from the listed resources, `times` times.
    pub fn spend(&mut self, used: &Self, times: i64) {
        for (name, left) in &mut self.0 {
            *left = left.saturating_sub(used.get(name).saturating_mul(times));
        }
    }

    /// Treats `self` as remaining limits, and returns the first resource whose limit `wanted` would exceed.
    pub fn exceeded_by(&self, wanted: &Self) -> Option<&str> {
        self.iter().find(|(name, left)| wanted.get(name) > (*left).max(0)).map(|(name, _)| name)
    }
}

impl<Name: Into<String>> FromIterator<(Name, i64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (Name, i64)>>(amounts: I) -> Self {
        Self(amounts.into_iter().map(|(name, amount)| (name.into(), amount)).collect())
    }
}

/// Formats thousandths as a Kubernetes quantity. Bytes get the largest binary unit that is exact.
pub fn format_quantity(name: &str, amount: i64) -> String {
    if amount % 1000 != 0 {
        return format!("{amount}m");
    }
    let whole = amount / 1000;
    let is_bytes = [MEMORY, STORAGE].contains(&name) || name.starts_with("hugepages-");
    let unit = [(30, "Gi"), (20, "Mi"), (10, "Ki")]
        .into_iter()
        .find(|(bits, _)| is_bytes && whole != 0 && whole % (1 << bits) == 0);
    unit.map_or_else(|| whole.to_string(), |(bits, unit)| format!("{}{unit}", whole >> bits))
}

/// Formats millionths of the currency with three decimal places, or more if needed.
pub fn price(micros: u64) -> String {
    format!("{}.{:0<3}", micros / 1_000_000, format!("{:06}", micros % 1_000_000).trim_end_matches('0'))
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = self.iter().filter(|(_, amount)| *amount != 0);
        listed.map(|(name, amount)| format!("{name}={}", format_quantity(name, amount))).format(", ").fmt(f)
    }
}

/// The resources that a [`ResourceVector`] has: CPU, memory, pods, and any other that a pod to be scheduled requests.
pub(super) struct Axes<'a>(IndexSet<&'a str>);

impl<'a> Axes<'a> {
    pub fn of(requests: impl Iterator<Item = &'a Resources>) -> Self {
        let asked = requests.flat_map(Resources::iter).filter(|(_, amount)| *amount > 0).map(|(name, _)| name);
        Self([CPU, MEMORY, PODS].into_iter().chain(asked).collect())
    }

    pub fn measure(&self, resources: &Resources) -> ResourceVector {
        ResourceVector(self.0.iter().map(|name| resources.get(name)).collect())
    }
}

/// Amounts in the order of the [`Axes`], so that vectors sort by CPU and then by memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ResourceVector(pub SmallVec<[i64; 4]>);

impl ResourceVector {
    pub fn zip<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (i64, i64)> {
        self.0.iter().copied().zip(other.0.iter().copied())
    }

    /// Returns whether these requests fit. As in kube-scheduler, a resource that is not requested may be overcommitted.
    pub fn fits_in(&self, free: &Self) -> bool {
        self.zip(free).all(|(wanted, free)| wanted <= free || wanted == 0)
    }

    pub fn times_in(&self, free: &Self) -> u32 {
        let times = self.zip(free).filter(|(wanted, _)| *wanted > 0).map(|(wanted, free)| free.max(0) / wanted);
        times.min().and_then(|times| times.try_into().ok()).unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, other: &Self, times: i64) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own = own.saturating_add(other.saturating_mul(times));
        }
    }
}
