//! Decides which node groups are similar enough to share a scale-up.

use super::share;
use crate::schedule::resources::MEMORY;
use crate::schedule::selection::Labels;
use crate::schedule::{InstanceType, Resources};

#[derive(Clone, Debug, Default)]
pub struct SimilarityRules {
    /// The share, in millionths, by which memory capacity may differ.
    pub memory: u64,
    /// The share, in millionths, by which each allocatable resource may differ.
    pub allocatable: u64,
    pub ignored_labels: Vec<String>,
    /// If this list is not empty, groups are compared by these labels and by nothing else.
    pub only_labels: Vec<String>,
}

impl SimilarityRules {
    pub(super) fn are_similar(&self, one: &InstanceType, other: &InstanceType) -> bool {
        if !self.only_labels.is_empty() {
            let is_shared = |key| one.labels.get(key).is_some_and(|value| other.labels.get(key) == Some(value));
            return self.only_labels.iter().all(is_shared);
        }
        are_near(&one.capacity, &other.capacity, |name| if name == MEMORY { self.memory } else { 0 })
            && are_near(&one.allocatable, &other.allocatable, |_| self.allocatable)
            && self.compared_labels(&one.labels).eq(self.compared_labels(&other.labels))
    }

    /// Returns the labels that must be equal. Zone and region labels are recognised by their suffix, because each
    /// storage driver has its own.
    fn compared_labels<'a>(&self, labels: &'a Labels) -> impl Iterator<Item = (&'a String, &'a String)> {
        labels.iter().filter(|(key, _)| {
            !key.ends_with("/zone") && !key.ends_with("/region") && !self.ignored_labels.contains(key)
        })
    }
}

fn are_near(one: &Resources, other: &Resources, margin: impl Fn(&str) -> u64) -> bool {
    one.iter().chain(other.iter()).all(|(name, _)| {
        let min = one.get(name).min(other.get(name));
        let max = one.get(name).max(other.get(name));
        share(max.saturating_sub(min), max) <= margin(name)
    })
}
