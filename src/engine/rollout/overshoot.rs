//! Freezing a set that comes to have far more machines than it can need, so that it creates no more.

#[derive(Clone, Copy, Debug)]
pub struct Margins {
    /// How far beyond its ceiling a set freezes.
    pub up: u32,
    /// How far below that it thaws.
    pub down: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub replicas: u32,
    /// Its deployment's, if it has one.
    pub ceiling: Option<u32>,
    /// Those that are going included.
    pub machines: u32,
    /// At the last count, unless the set has been resized since.
    pub before: Option<u32>,
}

impl Count {
    pub fn limit(self, margins: Margins) -> u32 {
        let ceiling = self.ceiling.map_or(self.replicas.saturating_mul(2), |ceiling| ceiling.max(self.replicas));
        // A set that merely uses its surge is not over anything.
        ceiling.saturating_add(margins.up.max(1))
    }

    /// Only more machines freeze a set. A lower limit, as after a scale-down, does not.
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
