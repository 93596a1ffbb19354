//! The ceiling and the floor of a rollout, and what they leave a set free to do.

use super::SetView;

/// A number of machines, or a share of the replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    Count(u32),
    Percent(u32),
}

impl Portion {
    /// Returns the portion as a number of machines. `divide` decides how a percentage is rounded.
    pub fn of(self, replicas: u32, divide: fn(u64, u64) -> u64) -> u32 {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => {
                u32::try_from(divide(u64::from(replicas) * u64::from(percent), 100)).unwrap_or(u32::MAX)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Rolling {
        surge: Portion,
        unavailable: Portion,
    },
    Recreate,
    /// An old machine is replaced once the user has deleted it.
    OnDelete,
    /// Machines are updated without new VMs. With `manual`, the user selects the machines to update, and there is no
    /// surge.
    InPlace {
        surge: Portion,
        unavailable: Portion,
        manual: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub replicas: u32,
    /// No machine is created while this many exist, terminating ones included.
    pub ceiling: u32,
    /// No available machine is removed while only this many are available.
    pub floor: u32,
    /// The deployment counts as available with this many available machines.
    pub healthy: u32,
}

impl Strategy {
    pub fn is_in_place(self) -> bool {
        matches!(self, Self::InPlace { .. })
    }

    /// Whether the strategy forbids old sets to create machines.
    pub fn closes_old_sets(self) -> bool {
        self.is_in_place() || self == Self::OnDelete
    }

    /// Returns the strategy for a change that needs new VMs: an in-place strategy becomes a rolling one with the same
    /// bounds.
    #[must_use]
    pub fn replacing(self, replicas: u32) -> Self {
        let Bounds { ceiling, floor, .. } = self.bounds(replicas);
        let surge = Portion::Count(ceiling - replicas);
        let unavailable = Portion::Count(replicas - floor);
        if self.is_in_place() { Self::Rolling { surge, unavailable } } else { self }
    }

    /// Like [`Self::replacing`], but no machine goes before its replacement is available, unless it has no surge.
    /// Then one goes at a time.
    #[must_use]
    pub fn surging_first(self, replicas: u32) -> Self {
        match self.replacing(replicas) {
            Self::Rolling { surge, .. } => Self::Rolling { surge, unavailable: Portion::Count(0) },
            other => other,
        }
    }

    pub fn bounds(self, replicas: u32) -> Bounds {
        let (surge, unavailable) = match self {
            Self::Recreate => return Bounds { replicas, ceiling: replicas, floor: 0, healthy: replicas },
            Self::OnDelete => return Bounds { replicas, ceiling: replicas, floor: replicas, healthy: replicas },
            Self::InPlace { unavailable, manual: true, .. } => (Portion::Count(0), unavailable),
            Self::InPlace { surge, unavailable, .. } | Self::Rolling { surge, unavailable } => (surge, unavailable),
        };
        let surge = if replicas == 0 { 0 } else { surge.of(replicas, u64::div_ceil) };
        // Without surge, at least one machine may be unavailable, or the rollout could never advance.
        let unavailable = unavailable.of(replicas, u64::div_euclid).max(u32::from(surge == 0));
        let floor = replicas.saturating_sub(unavailable);
        Bounds { replicas, ceiling: replicas.saturating_add(surge), floor, healthy: floor }
    }
}

/// How many machines one set may create now, and how many available machines it may remove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub create: u32,
    pub remove_available: u32,
}

impl Allowance {
    /// The allowance of a set that belongs to no deployment.
    pub const UNBOUNDED: Self = Self { create: u32::MAX, remove_available: u32::MAX };

    /// Returns the allowance of a set that wants `replicas` and is one of a deployment's `sets`. `bounds` is `None` if
    /// the deployment cannot be read: the set then only creates missing machines, and removes no available machine.
    pub fn within(bounds: Option<Bounds>, replicas: u32, sets: &[SetView]) -> Self {
        let existing = SetView::sum(sets, |set| set.counts.total);
        let Some(bounds) = bounds else {
            let wanted = SetView::sum(sets, |set| set.replicas);
            return Self { create: wanted.saturating_sub(existing), remove_available: 0 };
        };
        let spare = SetView::sum(sets, |set| set.counts.available).saturating_sub(bounds.floor);
        let only_scaling = replicas >= bounds.replicas && sets.iter().filter(|set| !set.is_empty()).count() <= 1;
        Self {
            // A set that wants more than its deployment is about to shrink.
            create: if replicas > bounds.replicas { 0 } else { bounds.ceiling.saturating_sub(existing) },
            // Outside a rollout, the machine that is marked to go first must go.
            remove_available: if only_scaling { u32::MAX } else { spare },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Portion::{Count, Percent};
    use super::*;

    #[test]
    fn a_restart_waits_for_the_new_machine_unless_there_is_no_surge() {
        for (surge, ceiling, floor) in [(Count(2), 12, 10), (Count(0), 10, 9)] {
            let bounds = Strategy::Rolling { surge, unavailable: Count(3) }.surging_first(10).bounds(10);
            assert_eq!((bounds.ceiling, bounds.floor), (ceiling, floor));
        }
    }

    #[test]
    fn surge_rounds_up_and_unavailable_rounds_down() {
        for (replicas, surge, unavailable, ceiling, floor) in [
            (10, Count(1), Count(1), 11, 9),
            (10, Percent(25), Percent(25), 13, 8),
            (10, Count(0), Count(0), 10, 9),
            (3, Percent(0), Percent(10), 3, 2),
            (3, Count(1), Count(0), 4, 3),
            (3, Count(0), Count(7), 3, 0),
            (0, Count(2), Count(0), 0, 0),
            (u32::MAX, Percent(u32::MAX), Percent(u32::MAX), u32::MAX, 0),
        ] {
            let bounds = Strategy::Rolling { surge, unavailable }.bounds(replicas);
            assert_eq!((bounds.ceiling, bounds.floor), (ceiling, floor), "{replicas} {surge:?} {unavailable:?}");
        }
    }

    #[test]
    fn a_set_under_an_unreadable_deployment_only_fills_its_gaps() {
        let allowance = Allowance::within(None, 3, &[SetView::of(3, "AA"), SetView::of(0, "")]);
        assert_eq!(allowance, Allowance { create: 1, remove_available: 0 });
    }
}
