//! Which groups are alike enough to share an increase.

use super::share;
use crate::schedule::resources::MEMORY;
use crate::schedule::selection::Labels;
use crate::schedule::{InstanceType, Resources};

#[derive(Clone, Debug, Default)]
pub struct Likeness {
    /// By how much these may differ.
    pub memory: u64,
    pub allocatable: u64,
    pub ignored_labels: Vec<String>,
    /// If there are any, nothing else is compared.
    pub only_labels: Vec<String>,
}

impl Likeness {
    pub(super) fn holds(&self, one: &InstanceType, other: &InstanceType) -> bool {
        if !self.only_labels.is_empty() {
            let is_shared = |key| one.labels.get(key).is_some_and(|value| other.labels.get(key) == Some(value));
            return self.only_labels.iter().all(is_shared);
        }
        are_near(&one.capacity, &other.capacity, |name| if name == MEMORY { self.memory } else { 0 })
            && are_near(&one.allocatable, &other.allocatable, |_| self.allocatable)
            && self.telling(&one.labels).eq(self.telling(&other.labels))
    }

    /// Each storage driver has a label of its own for the zone.
    fn telling<'a>(&self, labels: &'a Labels) -> impl Iterator<Item = (&'a String, &'a String)> {
        labels.iter().filter(|(key, _)| {
            !key.ends_with("/zone") && !key.ends_with("/region") && !self.ignored_labels.contains(key)
        })
    }
}

fn are_near(one: &Resources, other: &Resources, margin: impl Fn(&str) -> u64) -> bool {
    one.iter().chain(other.iter()).all(|(name, _)| {
        let (least, most) = (one.get(name).min(other.get(name)), one.get(name).max(other.get(name)));
        share(most.saturating_sub(least), most) <= margin(name)
    })
}
