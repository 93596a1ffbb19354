//! Freezes a set that has grown far beyond the machines that it can need, so that it creates no more.

#[derive(Clone, Copy, Debug)]
pub struct Margins {
    /// A set freezes at this many machines above its ceiling.
    pub up: u32,
    /// A frozen set thaws at this many machines below the limit at which it freezes.
    pub down: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub replicas: u32,
    /// The ceiling of the set's deployment, if the set has a deployment.
    pub ceiling: Option<u32>,
    /// The number of machines in the set, terminating ones included.
    pub machines: u32,
    /// The number of machines at the previous count, or `None` if the set has been resized since.
    pub before: Option<u32>,
}

impl Count {
    /// Returns the number of machines at which the set freezes.
    pub fn limit(self, margins: Margins) -> u32 {
        let ceiling = self.ceiling.map_or(self.replicas.saturating_mul(2), |ceiling| ceiling.max(self.replicas));
        // The margin is at least one, so that a set which merely uses its surge does not freeze.
        ceiling.saturating_add(margins.up.max(1))
    }

    /// Whether the set is frozen now. Only a rise in its machines freezes a set. A lower limit, as after a scale-down,
    /// does not.
    pub fn is_frozen(self, was_frozen: bool, margins: Margins) -> bool {
        if was_frozen {
            self.machines > self.limit(margins).saturating_sub(margins.down.max(1))
        } else {
            self.machines >= self.limit(margins) && self.before.is_some_and(|before| before < self.machines)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_freezes_by_growing_and_thaws_by_shrinking() {
        for (replicas, ceiling, before, machines, was_frozen, frozen) in [
            (3, Some(4), Some(4), 5, false, false),
            (3, Some(4), Some(5), 6, false, true),
            (3, Some(4), Some(6), 5, true, true),
            (3, Some(4), Some(5), 4, true, false),
            (3, None, Some(6), 7, false, false),
            (3, None, Some(7), 8, false, true),
            (1, Some(2), None, 50, false, false),
            (1, Some(2), Some(50), 50, false, false),
            (50, Some(2), Some(10), 50, false, false),
        ] {
            let count = Count { replicas, ceiling, machines, before };
            assert_eq!(count.is_frozen(was_frozen, Margins { up: 2, down: 2 }), frozen, "{count:?}");
        }
    }
}
