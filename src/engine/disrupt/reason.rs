//! Whether there is a reason for a Provisioner's node to go.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::{Lifetime, Spelling};
use crate::keep::{Blocker, Removal};
use crate::time::{after, deadline};
use crate::{Explanation, Reason};

/// The variants are in the order in which they get the budget. Commands store them, and a metric has them as a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Deserialize, Serialize)]
pub enum DisruptionReason {
    #[serde(rename = "expiration")]
    #[strum(serialize = "expiration")]
    Expired,
    #[serde(rename = "drift")]
    #[strum(serialize = "drift")]
    Drifted,
    #[serde(rename = "emptiness")]
    #[strum(serialize = "emptiness")]
    Empty,
    #[serde(rename = "consolidation")]
    #[strum(serialize = "consolidation")]
    Underutilized,
}

impl DisruptionReason {
    pub const ALL: [Self; 4] = [Self::Expired, Self::Drifted, Self::Empty, Self::Underutilized];

    pub fn removal(self) -> Removal {
        match self {
            Self::Expired | Self::Drifted => Removal::Replacement,
            Self::Empty => Removal::Emptiness,
            Self::Underutilized => Removal::Consolidation,
        }
    }

    /// Whether a node with these `blockers` is to take no new pods, so that its Jobs are its last.
    ///
    /// A node that `was_closed` stays closed while it waits for a budget, or the next Job would take it again.
    pub fn closes_node(self, blockers: &[Blocker], was_closed: bool) -> bool {
        let closed = if was_closed {
            blockers.iter().all(Blocker::ends_by_itself)
        } else {
            !blockers.is_empty() && blockers.iter().all(|blocker| matches!(blocker, Blocker::RunningJob { .. }))
        };
        closed && self.removal() == Removal::Replacement
    }

    /// Whether a pod on the node cancels a command that began at `since`.
    pub fn is_cancelled_by(self, pod_created: Timestamp, since: Timestamp) -> bool {
        self == Self::Empty || (self == Self::Underutilized && pod_created > since)
    }
}

/// When a Provisioner gives its nodes back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    pub empty_after: Option<Duration>,
    pub consolidate_after: Option<Duration>,
    /// A consolidation must also pass [`balanced`](super::balanced).
    pub is_balanced: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub lifetime: Lifetime,
    /// When a pod last came or went, or else when the node came up.
    pub quiet_since: Timestamp,
    /// When the node became empty, as its machine's status stores that.
    pub empty_since: Option<Timestamp>,
    pub drifted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eligibility {
    pub reason: Option<DisruptionReason>,
    /// The node's most urgent reason, if the budgets block it and [`Self::reason`] is therefore a less urgent one.
    pub held_back: Option<DisruptionReason>,
    /// When time alone will bring the next reason, and which that is.
    pub next: Option<(Timestamp, DisruptionReason)>,
}

impl Policy {
    /// Whether a command that has begun is still wanted. Its nodes need not wait for quiet again.
    pub fn still_wants(self, reason: DisruptionReason, lifetime: Lifetime, drifted: bool, now: Timestamp) -> bool {
        match reason {
            DisruptionReason::Expired => lifetime.is_expired(now),
            DisruptionReason::Drifted => drifted,
            DisruptionReason::Empty => self.empty_after.is_some(),
            DisruptionReason::Underutilized => self.consolidate_after.is_some(),
        }
    }

    /// A node goes for the first of its reasons that the budgets allow. So a drifted node that is empty is not kept by a
    /// budget that is only for drift.
    pub fn eligibility(
        self,
        facts: Facts,
        is_allowed: impl Fn(DisruptionReason) -> bool,
        now: Timestamp,
    ) -> Eligibility {
        let emptied = facts
            .empty_since
            .zip(self.empty_after)
            .map(|(since, ttl)| deadline(since, ttl).max(after(facts.quiet_since, ttl)));
        // An empty node goes under the budget for empty nodes, although it could be consolidated a moment sooner.
        let quiet = self.consolidate_after.filter(|_| emptied.is_none()).map(|wait| after(facts.quiet_since, wait));
        let due = [
            (facts.lifetime.expires_at(), DisruptionReason::Expired),
            (facts.drifted.then_some(now), DisruptionReason::Drifted),
            (emptied, DisruptionReason::Empty),
            (quiet, DisruptionReason::Underutilized),
        ];
        let due = || due.into_iter().filter_map(|(moment, reason)| Some((moment?, reason)));
        let mut reasons = due().filter(|(moment, _)| *moment <= now).map(|(_, reason)| reason);
        let first = reasons.clone().next();
        let reason = reasons.find(|reason| is_allowed(*reason)).or(first);
        Eligibility {
            reason,
            held_back: first.filter(|_| first != reason),
            next: due().filter(|(moment, _)| *moment > now).min(),
        }
    }

    /// Returns the reason that a node will have once its pods have been left alone for long enough.
    pub fn awaited_reason(self, is_empty: bool) -> Option<DisruptionReason> {
        let emptiness = self.empty_after.filter(|_| is_empty).map(|_| DisruptionReason::Empty);
        emptiness.or(self.consolidate_after.map(|_| DisruptionReason::Underutilized))
    }

    /// Says why a node has no reason to go yet, if its pods are what this policy goes by.
    pub fn why_not_yet(self, is_empty: bool, spelling: &Spelling) -> Option<Explanation> {
        let waiting = |message| Some(Explanation::new(Reason::Waiting, message));
        match (self.consolidate_after, self.empty_after) {
            (Some(_), _) => waiting(format!("Its pods have changed within {}", spelling.consolidate_after)),
            (None, Some(_)) if is_empty => waiting(format!("It has been empty for less than {}", spelling.empty_after)),
            (None, Some(_)) => Some(Explanation::new(Reason::NotEmpty, "It has pods")),
            (None, None) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_node_goes_for_its_first_reason_that_the_budgets_allow() {
        use DisruptionReason::{Drifted, Empty, Underutilized};
        let policy =
            Policy { empty_after: Some(Duration::ZERO), consolidate_after: Some(Duration::ZERO), is_balanced: false };
        let lifetime = Lifetime { born: at(0), expire_after: None, grace_period: None };
        for (is_empty, allowed, reason, held_back) in [
            (true, vec![Drifted, Empty], Drifted, None),
            (true, vec![Empty, Underutilized], Empty, Some(Drifted)),
            (true, vec![Underutilized], Drifted, None),
            (false, vec![Empty, Underutilized], Underutilized, Some(Drifted)),
            (false, vec![], Drifted, None),
        ] {
            let facts = Facts { lifetime, quiet_since: at(0), empty_since: is_empty.then(|| at(0)), drifted: true };
            let found = policy.eligibility(facts, |reason| allowed.contains(&reason), at(9));
            assert_eq!((found.reason, found.held_back), (Some(reason), held_back), "{allowed:?}");
        }
    }

    #[test]
    fn a_drifted_or_expired_node_that_only_jobs_keep_is_closed() {
        let job = || Blocker::RunningJob { pod: "job".into() };
        let bare = Blocker::PodWithoutController { pod: "bare".into() };
        let budget = || Blocker::Budget { pod: "web".into(), budget: "web".into() };
        for (reason, blockers, was_closed, closed) in [
            (DisruptionReason::Drifted, vec![job(), job()], false, true),
            (DisruptionReason::Expired, vec![job()], false, true),
            (DisruptionReason::Underutilized, vec![job()], true, false),
            (DisruptionReason::Drifted, vec![], false, false),
            (DisruptionReason::Drifted, vec![], true, true),
            (DisruptionReason::Drifted, vec![job(), budget()], false, false),
            (DisruptionReason::Drifted, vec![job(), budget()], true, true),
            (DisruptionReason::Drifted, vec![bare, job()], true, false),
        ] {
            assert_eq!(reason.closes_node(&blockers, was_closed), closed, "{reason:?} {blockers:?} {was_closed}");
        }
    }

    #[test]
    fn a_motive_comes_when_its_wait_is_over() {
        let wait = |seconds| Some(Duration::from_secs(seconds));
        let policy = Policy { empty_after: wait(30), ..Policy::default() };
        let lifetime = Lifetime { born: at(0), expire_after: wait(1000), grace_period: None };
        let busy = Facts { lifetime, quiet_since: at(0), empty_since: None, drifted: false };
        let empty = Facts { empty_since: Some(at(100)), ..busy };
        for (policy, facts, now, reason, next) in [
            (Policy::default(), Facts { lifetime: Lifetime::default(), ..empty }, 9999, None, None),
            (Policy { consolidate_after: wait(30), ..policy }, empty, 130, None, Some(131)),
            (policy, busy, 500, None, Some(1001)),
            (policy, empty, 130, None, Some(131)),
            (policy, empty, 131, Some(DisruptionReason::Empty), Some(1001)),
            // A pod came and went in the meantime.
            (policy, Facts { quiet_since: at(120), ..empty }, 131, None, Some(150)),
            (policy, Facts { drifted: true, ..empty }, 500, Some(DisruptionReason::Drifted), Some(1001)),
            (policy, Facts { drifted: true, ..busy }, 1001, Some(DisruptionReason::Expired), None),
            (
                Policy { consolidate_after: wait(10), ..Policy::default() },
                busy,
                10,
                Some(DisruptionReason::Underutilized),
                Some(1001),
            ),
        ] {
            let standing = policy.eligibility(facts, |_| true, at(now));
            assert_eq!(
                (standing.reason, standing.next.map(|(moment, _)| moment)),
                (reason, next.map(at)),
                "{facts:?} at {now}"
            );
        }
    }

    #[test]
    fn a_node_without_a_reason_to_go_says_what_it_waits_for() {
        let minute = Some(Duration::from_secs(60));
        let consolidating = Policy { consolidate_after: minute, ..Policy::default() };
        let emptying = Policy { empty_after: minute, ..Policy::default() };
        for (policy, is_empty, expected) in [
            (consolidating, false, Some(Reason::Waiting)),
            (emptying, true, Some(Reason::Waiting)),
            (emptying, false, Some(Reason::NotEmpty)),
            (Policy::default(), true, None),
        ] {
            assert_eq!(
                policy.why_not_yet(is_empty, &Spelling::PROVISIONER).map(|why| why.reason),
                expected,
                "{policy:?}"
            );
        }
    }
}
