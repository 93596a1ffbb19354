//! The ceiling and the floor of a rollout, and what they leave a set free to do.

use super::SetView;

/// A number of machines, or a share of the replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    Count(u32),
    Percent(u32),
}

impl Portion {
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
    /// With `manual`, the user selects the machines to update, and there is no surge.
    InPlace {
        surge: Portion,
        unavailable: Portion,
        manual: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub replicas: u32,
    /// Nothing is created while this many machines exist, those that are going included.
    pub ceiling: u32,
    /// No available machine is removed while only this many are available.
    pub floor: u32,
    /// The deployment counts as available with this many.
    pub healthy: u32,
}

impl Strategy {
    pub fn is_in_place(self) -> bool {
        matches!(self, Self::InPlace { .. })
    }

    /// Whether old sets create nothing.
    pub fn closes_old_sets(self) -> bool {
        self.is_in_place() || self == Self::OnDelete
    }

    /// For a change that takes new VMs.
    #[must_use]
    pub fn replacing(self, replicas: u32) -> Self {
        let Bounds { ceiling, floor, .. } = self.bounds(replicas);
        let (surge, unavailable) = (Portion::Count(ceiling - replicas), Portion::Count(replicas - floor));
        if self.is_in_place() { Self::Rolling { surge, unavailable } } else { self }
    }

    pub fn bounds(self, replicas: u32) -> Bounds {
        let (surge, unavailable) = match self {
            Self::Recreate => return Bounds { replicas, ceiling: replicas, floor: 0, healthy: replicas },
            Self::OnDelete => return Bounds { replicas, ceiling: replicas, floor: replicas, healthy: replicas },
            Self::InPlace { unavailable, manual: true, .. } => (Portion::Count(0), unavailable),
            Self::InPlace { surge, unavailable, .. } | Self::Rolling { surge, unavailable } => (surge, unavailable),
        };
        let surge = if replicas == 0 { 0 } else { surge.of(replicas, u64::div_ceil) };
        // With no room on either side, nothing could ever move.
        let unavailable = unavailable.of(replicas, u64::div_euclid).max(u32::from(surge == 0));
        let floor = replicas.saturating_sub(unavailable);
        Bounds { replicas, ceiling: replicas.saturating_add(surge), floor, healthy: floor }
    }
}

/// What one set may do right now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub create: u32,
    pub remove_available: u32,
}

impl Allowance {
    /// For a set that belongs to no deployment.
    pub const UNBOUNDED: Self = Self { create: u32::MAX, remove_available: u32::MAX };

    /// For a set that wants `replicas`, one of a deployment's `family`. Where the deployment cannot be read there are
    /// no `bounds`: the set then fills its gaps and gives up no available machine.
    pub fn within(bounds: Option<Bounds>, replicas: u32, family: &[SetView]) -> Self {
        let existing = SetView::sum(family, |set| set.counts.total);
        let Some(bounds) = bounds else {
            let wanted = SetView::sum(family, |set| set.replicas);
            return Self { create: wanted.saturating_sub(existing), remove_available: 0 };
        };
        let spare = SetView::sum(family, |set| set.counts.available).saturating_sub(bounds.floor);
        let only_scaling = replicas >= bounds.replicas && family.iter().filter(|set| !set.is_empty()).count() <= 1;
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
