//! What one machine is worth to its set, and where it stands in the order of deletion.

use std::time::Duration;

use jiff::Timestamp;

use super::ReplicaState;
use super::set::{Kept, Member};
use crate::lifecycle::preserve::Preservation;
use crate::lifecycle::{NodeView, Progress, Stage};

/// Which of its equal machines a set deletes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeletePolicy {
    Any,
    Oldest,
    Newest,
}

/// What an API asks of a ready machine beyond a Node that pods can use, such as its readiness gates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gates {
    #[default]
    None,
    Closed,
    OpenSince(Timestamp),
}

impl Gates {
    /// Returns the `node` as it counts for its set.
    fn apply(self, node: NodeView) -> NodeView {
        match (self, node) {
            (Self::Closed, NodeView::Usable { .. } | NodeView::NotExpected) => NodeView::Uninitialized,
            (Self::OpenSince(opened), NodeView::Usable { since }) => {
                NodeView::Usable { since: since.max(Some(opened)) }
            }
            _ => node,
        }
    }
}

/// What a machine's API says of the machine as a replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaFacts {
    /// An autoscaler has chosen the machine, and has lowered the count for it.
    pub is_dismissed: bool,
    /// A health check has asked the machine's owner to replace it.
    pub awaits_remediation: bool,
    /// The machine has failed for good, and stays until a health check gives it up.
    pub has_terminal_failure: bool,
    /// The last try to make the VM failed.
    pub is_erroring: bool,
    pub is_selected_for_update: bool,
    pub has_unknown_phase: bool,
    pub gates: Gates,
    pub preservation: Option<Preservation>,
    /// These four become the fields of the same name in [`Member`].
    pub priority: i64,
    pub marked: Option<Timestamp>,
    pub chosen: u64,
    pub arriving: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Replica {
    pub facts: ReplicaFacts,
    /// The machine or its set is being deleted.
    pub is_deleted: bool,
    pub is_unreadable: bool,
    pub created: Timestamp,
    pub progress: Progress,
    pub node: NodeView,
}

impl Replica {
    /// Returns the machine as a member of its set, and the moment at which time alone will change that.
    pub fn member(self, policy: DeletePolicy, min_ready: Duration, now: Timestamp) -> (Member, Option<Timestamp>) {
        let facts = self.facts;
        let preservation = facts.preservation.filter(|preservation| preservation.keeps(now));
        let preserved_until = preservation.map(|preservation| preservation.expiry.unwrap_or(Timestamp::MAX));
        let (state, changes_at) = match self.progress.stage {
            _ if self.is_deleted => (ReplicaState::Going, None),
            _ if self.is_unreadable => (ReplicaState::Unreadable, None),
            _ if facts.is_dismissed => (ReplicaState::Dismissed, None),
            _ if facts.awaits_remediation => (ReplicaState::Failed, None),
            _ if facts.has_terminal_failure => (ReplicaState::Erroring, None),
            _ if facts.has_unknown_phase => (ReplicaState::Unhealthy, None),
            _ if facts.is_selected_for_update => (ReplicaState::Updating, None),
            Stage::Failed if preserved_until.is_some() => (ReplicaState::Preserved, preserved_until),
            _ => ReplicaState::of(self.progress, facts.is_erroring, facts.gates.apply(self.node), min_ready, now),
        };
        let member = Member {
            state,
            priority: facts.priority,
            marked: facts.marked,
            chosen: facts.chosen,
            order: match policy {
                DeletePolicy::Any => 0,
                DeletePolicy::Oldest => self.created.as_second(),
                DeletePolicy::Newest => -self.created.as_second(),
            },
            arriving: facts.arriving,
            preserve: facts.preservation.map(|preservation| preservation.mode).unwrap_or_default(),
            preserved_until,
            kept: Kept::No,
        };
        (member, changes_at)
    }
}

/// A machine that has joined and stays, of a deployment that may have more than it wants.
#[derive(Clone, Copy, Debug)]
pub struct JoinedMachine {
    pub is_outdated: bool,
    /// The share of its node that its pods ask for.
    pub utilisation: u64,
}

/// Returns the indexes of the machines that are there only as surge, beyond the deployment's `replicas`.
///
/// Which machines the rollout takes is not settled yet, so these are the worst case: the fullest of the old ones.
pub fn surge(replicas: u32, machines: &[JoinedMachine]) -> Vec<usize> {
    let mut indexes: Vec<usize> = (0..machines.len()).collect();
    indexes.sort_by_key(|&index| (machines[index].is_outdated, machines[index].utilisation));
    indexes.into_iter().skip(replicas as usize).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::preserve::PreserveMode;
    use crate::rollout::{Allowance, set};
    use crate::time::at;

    fn replica(stage: Stage, created: i64, facts: ReplicaFacts) -> Replica {
        Replica {
            facts,
            is_deleted: false,
            is_unreadable: false,
            created: at(created),
            progress: Progress { stage, since: Some(at(0)), held_since: None },
            node: NodeView::Usable { since: None },
        }
    }

    #[test]
    fn what_an_api_says_of_a_machine_goes_before_its_stage() {
        let plain = ReplicaFacts::default();
        let preservation = Some(Preservation { mode: PreserveMode::Now, failed: true, expiry: Some(at(500)) });
        let running = |facts| replica(Stage::Running, 0, facts);
        let dismissed = running(ReplicaFacts { is_dismissed: true, ..plain });
        for (replica, expected) in [
            (running(plain), ReplicaState::Available),
            (dismissed, ReplicaState::Dismissed),
            (Replica { is_unreadable: true, ..dismissed }, ReplicaState::Unreadable),
            (Replica { is_deleted: true, is_unreadable: true, ..dismissed }, ReplicaState::Going),
            (running(ReplicaFacts { awaits_remediation: true, ..plain }), ReplicaState::Failed),
            (running(ReplicaFacts { is_selected_for_update: true, ..plain }), ReplicaState::Updating),
            (running(ReplicaFacts { has_unknown_phase: true, ..plain }), ReplicaState::Unhealthy),
            (replica(Stage::Failed, 0, plain), ReplicaState::Failed),
            (replica(Stage::Failed, 0, ReplicaFacts { has_terminal_failure: true, ..plain }), ReplicaState::Erroring),
            (replica(Stage::Failed, 0, ReplicaFacts { preservation, ..plain }), ReplicaState::Preserved),
        ] {
            assert_eq!(replica.member(DeletePolicy::Any, Duration::ZERO, at(100)).0.state, expected, "{replica:?}");
        }
    }

    #[test]
    fn a_machine_is_available_only_once_its_gates_have_been_open_for_long_enough() {
        for (gates, expected, changes_at) in [
            (Gates::None, ReplicaState::Available, None),
            (Gates::Closed, ReplicaState::Unhealthy, None),
            (Gates::OpenSince(at(10)), ReplicaState::Available, None),
            (Gates::OpenSince(at(90)), ReplicaState::Ready, Some(at(121))),
        ] {
            let machine = replica(Stage::Running, 0, ReplicaFacts { gates, ..ReplicaFacts::default() });
            let (member, moment) = machine.member(DeletePolicy::Any, Duration::from_secs(30), at(100));
            assert_eq!((member.state, moment), (expected, changes_at), "{gates:?}");
        }
    }

    #[test]
    fn a_set_deletes_by_its_policy_unless_a_machine_was_chosen() {
        for (policy, chosen, expected) in [
            (DeletePolicy::Oldest, None, 1),
            (DeletePolicy::Newest, None, 2),
            (DeletePolicy::Newest, Some(0), 0),
            (DeletePolicy::Oldest, Some(2), 2),
        ] {
            let member = |(index, created)| {
                let facts = ReplicaFacts { chosen: (Some(index) == chosen).into(), ..ReplicaFacts::default() };
                replica(Stage::Running, created, facts).member(policy, Duration::ZERO, at(100)).0
            };
            let members: Vec<Member> = [20, 10, 30].into_iter().enumerate().map(member).collect();
            assert_eq!(set::plan(2, &members, Allowance::UNBOUNDED).remove, [expected], "{policy:?} {chosen:?}");
        }
    }

    #[test]
    fn the_fullest_old_machines_count_as_surge() {
        let machines = [(true, 10), (false, 90), (true, 50), (false, 0)];
        let machines = machines.map(|(is_outdated, utilisation)| JoinedMachine { is_outdated, utilisation });
        for (replicas, expected) in [(5, &[][..]), (4, &[]), (3, &[2]), (2, &[0, 2]), (1, &[1, 0, 2])] {
            assert_eq!(surge(replicas, &machines), expected);
        }
    }
}
