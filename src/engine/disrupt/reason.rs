//! Whether there is a reason for a node to go.

use std::time::Duration;

use jiff::Timestamp;

use crate::keep::{Blocker, Removal};
use crate::time::{after, deadline};

/// In the order in which they get the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DisruptionReason {
    Expired,
    Drifted,
    Empty,
    Cheaper,
}

/// What becomes of a node that has a motive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict<'a> {
    /// While there is one, the node is in no move.
    pub blocker: Option<&'a Blocker>,
    /// The node takes no new pods, so that its Jobs are its last.
    pub closed: bool,
}

impl DisruptionReason {
    pub fn removal(self) -> Removal {
        match self {
            Self::Expired | Self::Drifted => Removal::Replacement,
            Self::Empty => Removal::Emptiness,
            Self::Cheaper => Removal::Consolidation,
        }
    }

    /// A node that `was_closed` stays so while it waits for a budget, or the next Job would take it again.
    pub fn verdict(self, blockers: &[Blocker], was_closed: bool) -> Verdict<'_> {
        let closed = if was_closed {
            blockers.iter().all(Blocker::ends_by_itself)
        } else {
            !blockers.is_empty() && blockers.iter().all(|blocker| matches!(blocker, Blocker::RunningJob { .. }))
        };
        Verdict { blocker: blockers.first(), closed: closed && self.removal() == Removal::Replacement }
    }

    /// Whether a pod on its node spoils a move that began at `since`.
    pub fn is_spoilt_by(self, pod_created: Timestamp, since: Timestamp) -> bool {
        self == Self::Empty || (self == Self::Cheaper && pod_created > since)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    pub empty_after: Option<Duration>,
    pub expire_after: Option<Duration>,
    pub consolidate_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub created: Timestamp,
    /// When a pod last came or went, or the node came up.
    pub quiet_since: Timestamp,
    /// As it is stored.
    pub empty_since: Option<Timestamp>,
    pub drifted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eligibility {
    pub motive: Option<DisruptionReason>,
    /// When there will be another, if nothing changes, and which.
    pub next: Option<(Timestamp, DisruptionReason)>,
}

impl Policy {
    /// Whether a move that has begun is still wanted. It need not wait for quiet again.
    pub fn still_calls_for(self, motive: DisruptionReason, created: Timestamp, drifted: bool, now: Timestamp) -> bool {
        match motive {
            DisruptionReason::Expired => self.expire_after.is_some_and(|ttl| deadline(created, ttl) <= now),
            DisruptionReason::Drifted => drifted,
            DisruptionReason::Empty => self.empty_after.is_some(),
            DisruptionReason::Cheaper => self.consolidate_after.is_some(),
        }
    }

    pub fn judge(self, facts: Facts, now: Timestamp) -> Eligibility {
        let emptied = facts
            .empty_since
            .zip(self.empty_after)
            .map(|(since, ttl)| deadline(since, ttl).max(after(facts.quiet_since, ttl)));
        let due = [
            (self.expire_after.map(|ttl| deadline(facts.created, ttl)), DisruptionReason::Expired),
            (facts.drifted.then_some(now), DisruptionReason::Drifted),
            (emptied, DisruptionReason::Empty),
            (self.consolidate_after.map(|wait| after(facts.quiet_since, wait)), DisruptionReason::Cheaper),
        ];
        let due = || due.into_iter().filter_map(|(moment, motive)| Some((moment?, motive)));
        Eligibility {
            motive: due().find(|(moment, _)| *moment <= now).map(|(_, motive)| motive),
            next: due().filter(|(moment, _)| *moment > now).min(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_drifted_or_expired_node_that_only_jobs_keep_is_closed() {
        let job = || Blocker::RunningJob { pod: "job".into() };
        let bare = Blocker::PodWithoutController { pod: "bare".into() };
        let budget = || Blocker::Budget { pod: "web".into(), budget: "web".into() };
        for (motive, blockers, was_closed, closed) in [
            (DisruptionReason::Drifted, vec![job(), job()], false, true),
            (DisruptionReason::Expired, vec![job()], false, true),
            (DisruptionReason::Cheaper, vec![job()], true, false),
            (DisruptionReason::Drifted, vec![], false, false),
            (DisruptionReason::Drifted, vec![], true, true),
            (DisruptionReason::Drifted, vec![job(), budget()], false, false),
            (DisruptionReason::Drifted, vec![job(), budget()], true, true),
            (DisruptionReason::Drifted, vec![bare, job()], true, false),
        ] {
            assert_eq!(motive.verdict(&blockers, was_closed).closed, closed, "{motive:?} {blockers:?} {was_closed}");
        }
    }

    #[test]
    fn a_motive_comes_when_its_wait_is_over() {
        let wait = |seconds| Some(Duration::from_secs(seconds));
        let policy = Policy { empty_after: wait(30), expire_after: wait(1000), consolidate_after: None };
        let busy = Facts { created: at(0), quiet_since: at(0), empty_since: None, drifted: false };
        let empty = Facts { empty_since: Some(at(100)), ..busy };
        for (policy, facts, now, motive, next) in [
            (Policy::default(), empty, 9999, None, None),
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
                Some(DisruptionReason::Cheaper),
                None,
            ),
        ] {
            let standing = policy.judge(facts, at(now));
            assert_eq!(
                (standing.motive, standing.next.map(|(moment, _)| moment)),
                (motive, next.map(at)),
                "{facts:?} at {now}"
            );
        }
    }
}
