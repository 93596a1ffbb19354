//! Which versions' fields a CRD stores.

use super::Conditions;

/// Upstream's CRDs prune the fields of the other version, so a status that had them would be written again and again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrdSchema {
    /// The CRD serves no v1beta2, as in Cluster API 1.10.
    V1beta1,
    /// The CRD is upstream's, from 1.11 on.
    V1beta2,
    /// The CRD is ours.
    Both,
}

impl CrdSchema {
    pub fn has_v1beta1(self) -> bool {
        self != Self::V1beta2
    }

    pub fn has_v1beta2(self) -> bool {
        self != Self::V1beta1
    }

    /// Gives the `conditions` the fields that the CRD requires, and takes away those that it lacks. Those that were
    /// just set, and those of the `confirmed` types, are about this `generation`.
    pub fn conform(self, conditions: &mut Conditions, generation: Option<i64>, confirmed: &[&str]) {
        for condition in conditions.iter_mut() {
            condition.severity.take_if(|_| !self.has_v1beta1());
            if self.has_v1beta2() {
                condition.message.get_or_insert_default();
                if condition.observed_generation.is_none() || confirmed.contains(&condition.r#type.as_str()) {
                    condition.observed_generation = generation;
                }
            }
        }
    }
}
