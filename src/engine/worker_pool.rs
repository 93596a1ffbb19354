//! Divides a worker pool that spans zones into one deployment for each zone, and says when those have rolled out.

use super::rollout::Portion;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub minimum: u32,
    pub maximum: u32,
    pub surge: Portion,
    pub unavailable: Portion,
}

/// One of a pool's zones. Where a number does not divide evenly, the earlier zones get the remainder.
#[derive(Clone, Copy, Debug)]
pub struct Zone {
    pub index: u32,
    /// The number of zones in the pool.
    pub of: u32,
}

impl Zone {
    pub fn share(self, total: u32) -> u32 {
        total / self.of + u32::from(self.index < total % self.of)
    }

    /// Returns the zone's part of a pool's `portion`. A percentage refers to `total`, and is weighted by how far the
    /// zone's share of `total` is from an even share.
    fn portion(self, portion: Portion, total: u32) -> Portion {
        match portion {
            Portion::Count(count) => Portion::Count(self.share(count)),
            Portion::Percent(_) if total.is_multiple_of(self.of) => portion,
            Portion::Percent(percent) => {
                let weighted = u128::from(percent) * u128::from(self.share(total)) * u128::from(self.of);
                Portion::Percent(weighted.div_ceil(total.into()).try_into().unwrap_or(u32::MAX))
            }
        }
    }
}

fn is_zero(portion: Portion) -> bool {
    matches!(portion, Portion::Count(0) | Portion::Percent(0))
}

impl Limits {
    /// Whether a rolling update can make progress, which takes some surge or some unavailability.
    pub fn can_roll(self) -> bool {
        !is_zero(self.surge) || !is_zero(self.unavailable)
    }

    /// Returns the zone's share of these limits. A zone whose share could not roll gets a surge of one machine, or one
    /// unavailable machine if the pool allows no surge.
    #[must_use]
    pub fn within(self, zone: Zone) -> Self {
        let share = Self {
            minimum: zone.share(self.minimum),
            maximum: zone.share(self.maximum),
            surge: zone.portion(self.surge, self.maximum),
            unavailable: zone.portion(self.unavailable, self.minimum),
        };
        match (share.can_roll(), is_zero(self.surge)) {
            (true, _) => share,
            (false, false) => Self { surge: Portion::Count(1), ..share },
            (false, true) => Self { unavailable: Portion::Count(1), ..share },
        }
    }

    /// Returns the replicas that a deployment should have. A size that an autoscaler or a user has chosen within the
    /// limits is kept.
    pub fn replicas(self, current: u32, hibernated: bool) -> u32 {
        if hibernated { 0 } else { current.min(self.maximum).max(self.minimum) }
    }
}

/// Whether an edit would leave servers behind in the region or zone that is `current`. A server cannot move, and no
/// rollout replaces the servers when only their location changes.
pub fn strands_servers(current: &str, wanted: &str, has_servers: bool) -> bool {
    has_servers && current != wanted
}

/// What one reconcile has found out about a Worker as a whole.
#[derive(Clone, Copy, Debug)]
pub struct WorkerView {
    /// The Worker's last operation succeeded.
    pub has_succeeded: bool,
    /// The Worker has a deployment that none of its pools asks for.
    pub has_surplus: bool,
    /// This reconcile had to create or patch a deployment.
    pub has_written: bool,
}

impl WorkerView {
    /// Whether nothing has changed since the last success. A deployment that is short of machines is then only being
    /// scaled.
    pub fn is_steady(self) -> bool {
        self.has_succeeded && !self.has_surplus && !self.has_written
    }
}

/// What one of a Worker's deployments says of its rollout.
#[derive(Clone, Copy, Debug)]
pub struct DeploymentView {
    pub is_deleted: bool,
    /// The status is about the current spec.
    pub is_observed: bool,
    pub desired: u32,
    pub replicas: u32,
    pub updated: u32,
    pub available: u32,
    /// The number of failed machines that are kept for inspection.
    pub preserved: u32,
}

impl DeploymentView {
    /// Whether the Worker need not wait for this deployment. A steady Worker waits only for a new rollout, since an
    /// autoscaler's scaling is not an operation of the Worker.
    pub fn has_rolled_out(self, is_steady: bool) -> bool {
        let is_at_rest =
            self.is_observed && self.replicas == self.desired && self.available + self.preserved == self.desired;
        !self.is_deleted && self.updated == self.replicas && (is_at_rest || is_steady)
    }
}

#[cfg(test)]
mod tests {
    use Portion::{Count, Percent};

    use super::*;

    fn split(limits: Limits, of: u32) -> Vec<Limits> {
        (0..of).map(|index| limits.within(Zone { index, of })).collect()
    }

    #[test]
    fn bounds_are_shared_out() {
        for (minimum, maximum, surge, unavailable, expected) in [
            (3, 9, Count(4), Count(0), [(Count(2), Count(0)), (Count(1), Count(0)), (Count(1), Count(0))]),
            (3, 9, Count(1), Count(0), [(Count(1), Count(0)); 3]),
            (3, 9, Count(0), Count(1), [(Count(0), Count(1)); 3]),
            (3, 9, Count(1), Count(2), [(Count(1), Count(1)), (Count(0), Count(1)), (Count(1), Count(0))]),
            (3, 9, Percent(25), Percent(10), [(Percent(25), Percent(10)); 3]),
            (1, 10, Percent(25), Count(0), [(Percent(30), Count(0)), (Percent(23), Count(0)), (Percent(23), Count(0))]),
            (1, 3, Count(0), Percent(10), [(Count(0), Percent(30)), (Count(0), Count(1)), (Count(0), Count(1))]),
        ] {
            let zones = split(Limits { minimum, maximum, surge, unavailable }, 3);
            assert_eq!(zones.iter().map(|zone| (zone.surge, zone.unavailable)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn every_zone_can_roll_and_the_sizes_add_up() {
        let portions = [Count(0), Count(1), Count(5), Percent(0), Percent(1), Percent(100)];
        for (surge, unavailable) in portions.into_iter().flat_map(|surge| portions.map(|other| (surge, other))) {
            for (minimum, maximum, zones) in (0..8).flat_map(|low| (1..5).map(move |zones| (low, low * 2, zones))) {
                let zones = split(Limits { minimum, maximum, surge, unavailable }, zones);
                assert!(zones.iter().all(|zone| zone.can_roll() && zone.minimum <= zone.maximum), "{zones:?}");
                assert_eq!(
                    zones.iter().fold((0, 0), |sum, zone| (sum.0 + zone.minimum, sum.1 + zone.maximum)),
                    (minimum, maximum)
                );
            }
        }
    }

    #[test]
    fn only_a_location_without_servers_may_change() {
        for (wanted, has_servers, expected) in [("a", true, false), ("b", false, false), ("b", true, true)] {
            assert_eq!(strands_servers("a", wanted, has_servers), expected, "{wanted} {has_servers}");
        }
    }

    #[test]
    fn a_worker_is_steady_until_something_changes() {
        let steady = WorkerView { has_succeeded: true, has_surplus: false, has_written: false };
        for (worker, expected) in [
            (steady, true),
            (WorkerView { has_succeeded: false, ..steady }, false),
            (WorkerView { has_surplus: true, ..steady }, false),
            (WorkerView { has_written: true, ..steady }, false),
        ] {
            assert_eq!(worker.is_steady(), expected, "{worker:?}");
        }
    }

    #[test]
    fn a_steady_worker_waits_for_rollouts_but_not_for_scaling() {
        let done = DeploymentView {
            is_deleted: false,
            is_observed: true,
            desired: 3,
            replicas: 3,
            updated: 3,
            available: 3,
            preserved: 0,
        };
        for (deployment, while_changing, while_steady) in [
            (done, true, true),
            (DeploymentView { available: 2, preserved: 1, ..done }, true, true),
            (DeploymentView { available: 2, ..done }, false, true),
            (DeploymentView { desired: 4, ..done }, false, true),
            (DeploymentView { is_observed: false, ..done }, false, true),
            (DeploymentView { updated: 2, ..done }, false, false),
            (DeploymentView { is_deleted: true, ..done }, false, false),
        ] {
            assert_eq!(deployment.has_rolled_out(false), while_changing, "{deployment:?}");
            assert_eq!(deployment.has_rolled_out(true), while_steady, "{deployment:?}");
        }
    }

    #[test]
    fn replicas_stay_within_the_limits() {
        let limits = Limits { minimum: 2, maximum: 5, surge: Count(1), unavailable: Count(0) };
        assert_eq!([0, 3, 9].map(|current| limits.replicas(current, false)), [2, 3, 5]);
        assert_eq!(limits.replicas(3, true), 0);
    }
}
