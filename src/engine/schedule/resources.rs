//! Amounts of resources: by name, and as the short vectors that a round computes with.

use std::collections::BTreeMap;
use std::fmt;

use indexmap::IndexSet;
use itertools::Itertools;
use smallvec::SmallVec;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";
pub const GPU: &str = "nvidia.com/gpu";

/// In thousandths. What is not listed is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources(BTreeMap<String, i64>);

impl Resources {
    pub fn get(&self, name: &str) -> i64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        self.0.insert(name.into(), amount);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub fn add(&mut self, other: &Self) {
        other.iter().for_each(|(name, amount)| self.set(name, self.get(name).saturating_add(amount)));
    }

    pub fn raise_to(&mut self, other: &Self) {
        other.iter().for_each(|(name, amount)| self.set(name, self.get(name).max(amount)));
    }

    /// As limits: takes `used` off those that are listed, so many `times`.
    pub fn spend(&mut self, used: &Self, times: i64) {
        for (name, left) in &mut self.0 {
            *left = left.saturating_sub(used.get(name).saturating_mul(times));
        }
    }

    /// As limits: the first that `wanted` would break.
    pub fn broken_by(&self, wanted: &Self) -> Option<&str> {
        self.iter().find(|(name, left)| wanted.get(name) > (*left).max(0)).map(|(name, _)| name)
    }
}

impl<Name: Into<String>> FromIterator<(Name, i64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (Name, i64)>>(amounts: I) -> Self {
        Self(amounts.into_iter().map(|(name, amount)| (name.into(), amount)).collect())
    }
}

/// Thousandths as a Kubernetes quantity, in the largest binary unit that is exact where the resource is bytes.
pub fn spell(name: &str, amount: i64) -> String {
    if amount % 1000 != 0 {
        return format!("{amount}m");
    }
    let (whole, is_bytes) = (amount / 1000, [MEMORY, STORAGE].contains(&name) || name.starts_with("hugepages-"));
    let unit = [(30, "Gi"), (20, "Mi"), (10, "Ki")]
        .into_iter()
        .find(|(bits, _)| is_bytes && whole != 0 && whole % (1 << bits) == 0);
    unit.map_or_else(|| whole.to_string(), |(bits, unit)| format!("{}{unit}", whole >> bits))
}

/// Millionths of the currency, to three places or as many as it takes.
pub fn price(micros: u64) -> String {
    format!("{}.{:0<3}", micros / 1_000_000, format!("{:06}", micros % 1_000_000).trim_end_matches('0'))
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = self.iter().filter(|(_, amount)| *amount != 0);
        listed.map(|(name, amount)| format!("{name}={}", spell(name, amount))).format(", ").fmt(f)
    }
}

/// The resources that some pod of a round asks for.
pub(super) struct Axes<'a>(IndexSet<&'a str>);

impl<'a> Axes<'a> {
    pub fn of(requests: impl Iterator<Item = &'a Resources>) -> Self {
        let asked = requests.flat_map(Resources::iter).filter(|(_, amount)| *amount > 0).map(|(name, _)| name);
        Self([CPU, MEMORY, PODS].into_iter().chain(asked).collect())
    }

    pub fn measure(&self, resources: &Resources) -> Amounts {
        Amounts(self.0.iter().map(|name| resources.get(name)).collect())
    }
}

/// Along a round's [`Axes`], so they sort by CPU and then by memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Amounts(pub SmallVec<[i64; 4]>);

impl Amounts {
    pub fn along<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (i64, i64)> {
        self.0.iter().copied().zip(other.0.iter().copied())
    }

    /// As for kube-scheduler, a resource that is not asked for may be overdrawn.
    pub fn fits_in(&self, free: &Self) -> bool {
        self.along(free).all(|(wanted, free)| wanted <= free || wanted == 0)
    }

    pub fn times_in(&self, free: &Self) -> u32 {
        let times = self.along(free).filter(|(wanted, _)| *wanted > 0).map(|(wanted, free)| free.max(0) / wanted);
        times.min().and_then(|times| times.try_into().ok()).unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, other: &Self, times: i64) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own = own.saturating_add(other.saturating_mul(times));
        }
    }
}
