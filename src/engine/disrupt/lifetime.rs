//! A machine's expiry, and the termination grace period that alone may force it or its drain.

use std::time::Duration;

use jiff::Timestamp;

use crate::keep::{Blocker, Removal};
use crate::time::{after, between, deadline};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lifetime {
    pub born: Timestamp,
    pub expire_after: Option<Duration>,
    /// With this, the user lets a drain override budgets and protections once it has waited for so long.
    pub grace_period: Option<Duration>,
}

impl Lifetime {
    pub fn expires_at(self) -> Option<Timestamp> {
        self.expire_after.map(|ttl| deadline(self.born, ttl))
    }

    pub fn is_expired(self, now: Timestamp) -> bool {
        self.expires_at().is_some_and(|moment| moment <= now)
    }

    /// Returns when the machine has to go, whatever the disruption budgets say.
    pub fn overdue_at(self) -> Option<Timestamp> {
        Some(deadline(self.born, self.expire_after?.saturating_add(self.grace_period?)))
    }

    pub fn is_overdue(self, now: Timestamp) -> bool {
        self.overdue_at().is_some_and(|moment| moment <= now)
    }

    /// Whether the `removal` may begin despite the `blocker`, since its drain will wait only for the grace period.
    pub fn overrides(self, blocker: &Blocker, removal: Removal, now: Timestamp) -> bool {
        match blocker {
            _ if removal != Removal::Replacement => false,
            Blocker::LocalVolume(_) => false,
            Blocker::ProtectedNode { .. } => self.is_overdue(now),
            _ => self.grace_period.is_some(),
        }
    }

    /// Whether an expired machine that no pool would replace is deleted now. It waits until it is empty or overdue.
    pub fn is_spent(self, is_empty: bool, blockers: &[Blocker], now: Timestamp) -> bool {
        let is_due = (is_empty && self.is_expired(now)) || self.is_overdue(now);
        is_due && blockers.iter().all(|blocker| self.overrides(blocker, Removal::Replacement, now))
    }

    /// Returns how long a drain may take that `started` then. For an expired machine the grace period began at its
    /// expiry, but its pods still get the `longest_pod_grace` that they ask for.
    pub fn drain_timeout(self, started: Timestamp, longest_pod_grace: Duration) -> Option<Duration> {
        let left = self.overdue_at().map_or(Duration::MAX, |overdue| between(started, overdue));
        Some(self.grace_period?.min(left.max(longest_pod_grace)))
    }

    /// Whether a command that began at `since` stops waiting for its node to be empty, and leaves the rest to the drain
    /// that can use force.
    pub fn ends_emptying(self, only_blocked_pods_are_left: bool, since: Timestamp, now: Timestamp) -> bool {
        self.grace_period.is_some_and(|period| only_blocked_pods_are_left || after(since, period) <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keep::LocalVolume;
    use crate::time::at;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn lifetime(expire_after: Option<u64>, grace_period: Option<u64>) -> Lifetime {
        Lifetime { born: at(0), expire_after: expire_after.map(seconds), grace_period: grace_period.map(seconds) }
    }

    #[test]
    fn only_a_grace_period_overrides_a_blocker_and_never_a_local_volume() {
        let blockers = [
            Blocker::ProtectedPod { pod: "p".into(), mark: "m" },
            Blocker::ImpossibleBudget { pod: "p".into(), budget: "b".into() },
            Blocker::ProtectedNode { node: "n".into(), annotation: "m" },
            Blocker::LocalVolume(LocalVolume { name: "v".into(), claim: "c".into() }),
        ];
        for (grace_period, removal, now, expected) in [
            (None, Removal::Replacement, 9999, [false; 4]),
            (Some(50), Removal::Consolidation, 9999, [false; 4]),
            (Some(50), Removal::Replacement, 150, [true, true, false, false]),
            (Some(50), Removal::Replacement, 151, [true, true, true, false]),
        ] {
            let overrides = |blocker| lifetime(Some(100), grace_period).overrides(blocker, removal, at(now));
            assert_eq!(blockers.each_ref().map(overrides), expected, "{grace_period:?} {removal:?} {now}");
        }
    }

    #[test]
    fn a_machine_without_a_pool_goes_once_it_is_expired_and_empty_or_else_overdue() {
        let volume = [Blocker::LocalVolume(LocalVolume { name: "v".into(), claim: "c".into() })];
        for (grace_period, is_empty, blockers, now, expected) in [
            (None, true, &[][..], 100, false),
            (None, true, &[], 101, true),
            (None, false, &[], 9999, false),
            (Some(50), false, &[], 150, false),
            (Some(50), false, &[], 151, true),
            (Some(50), true, &volume, 9999, false),
        ] {
            let is_spent = lifetime(Some(100), grace_period).is_spent(is_empty, blockers, at(now));
            assert_eq!(is_spent, expected, "{grace_period:?} {is_empty} {blockers:?} {now}");
        }
    }

    #[test]
    fn a_drain_ends_with_the_grace_period_which_for_an_expired_machine_began_at_its_expiry() {
        for (expire_after, grace_period, started, expected) in [
            (Some(100), None, 500, None),
            (None, Some(50), 500, Some(50)),
            (Some(100), Some(50), 10, Some(50)),
            (Some(100), Some(50), 121, Some(30)),
            (Some(100), Some(50), 500, Some(20)),
            (Some(100), Some(5), 500, Some(5)),
        ] {
            let timeout = lifetime(expire_after, grace_period).drain_timeout(at(started), seconds(20));
            assert_eq!(timeout, expected.map(seconds), "{expire_after:?} {grace_period:?} {started}");
        }
    }
}
