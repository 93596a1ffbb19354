//! How a rollout counts machines.

use std::time::Duration;

use jiff::Timestamp;

use super::set::{Kept, Member};
use crate::lifecycle::{NodeView, Progress, Stage};
use crate::time::deadline;

/// A machine's state as its set sees it. The states are ordered by what the machine is worth to the set, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReplicaState {
    /// The machine would have been removed, but a local volume or a stuck drain holds it. It counts towards no bound,
    /// so that a replacement is created beside it.
    SetAside,
    /// The machine is terminating. It counts towards the ceiling, and towards nothing else.
    Going,
    /// An autoscaler has chosen the machine. It is removed whether or not the set has a surplus.
    Dismissed,
    New,
    Failed,
    /// Creating the machine's VM has failed so far.
    Erroring,
    /// The machine has failed, and is preserved for debugging. It fills a replica.
    Preserved,
    UpdateFailed,
    /// The machine has joined, but pods cannot use its Node now.
    Unhealthy,
    Joining,
    /// The Node is usable, but has not been so for `minReadySeconds` yet.
    Ready,
    Available,
    /// The machine is out of service for an in-place update, which removing it would waste.
    Updating,
    /// The machine or its Node cannot be read. The machine fills a replica, never counts as available, and is never
    /// removed.
    Unreadable,
}

impl ReplicaState {
    pub fn is_going(self) -> bool {
        matches!(self, Self::Going | Self::Dismissed)
    }

    /// Returns the state of a machine that is not being deleted, and the moment when time alone will change that state.
    pub fn of(
        progress: Progress,
        erroring: bool,
        node: NodeView,
        min_ready: Duration,
        now: Timestamp,
    ) -> (Self, Option<Timestamp>) {
        let usable_since = match (progress.stage, node) {
            (Stage::Draining | Stage::Deleting, _) => return (Self::Going, None),
            (Stage::Failed, _) => return (Self::Failed, None),
            (Stage::Creating, _) => return (if erroring { Self::Erroring } else { Self::New }, None),
            (Stage::Joining, _) => return (Self::Joining, None),
            (Stage::Vacating | Stage::Updating | Stage::Updated, _) => return (Self::Updating, None),
            (Stage::UpdateFailed, _) => return (Self::UpdateFailed, None),
            (Stage::Running | Stage::Unhealthy, NodeView::Unseen) => return (Self::Unreadable, None),
            (Stage::Running, NodeView::NotExpected) => progress.since,
            (Stage::Running, NodeView::Usable { since }) => progress.since.max(since),
            (Stage::Running | Stage::Unhealthy, _) => return (Self::Unhealthy, None),
        };
        match usable_since.map(|since| deadline(since, min_ready)) {
            Some(available_at) if now < available_at => (Self::Ready, Some(available_at)),
            _ => (Self::Available, None),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaCounts {
    /// The number of machines, including terminating ones and excluding those that are set aside.
    pub total: u32,
    pub set_aside: u32,
    /// The available machines whose nodes have a blocker.
    pub blocked: u32,
    /// The available machines whose nodes are blocked by a local volume. They are part of `blocked`.
    pub blocked_by_volumes: u32,
    pub going: u32,
    pub ready: u32,
    pub available: u32,
    pub preserved: u32,
    pub updating: u32,
    pub update_failed: u32,
}

impl ReplicaCounts {
    pub fn staying(self) -> u32 {
        self.total - self.going
    }
}

impl FromIterator<Member> for ReplicaCounts {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Self {
        let mut counts = Self::default();
        for Member { state, kept, .. } in members {
            let is_available = state == ReplicaState::Available;
            counts.total += u32::from(state != ReplicaState::SetAside);
            counts.set_aside += u32::from(state == ReplicaState::SetAside);
            counts.blocked += u32::from(is_available && kept != Kept::No);
            counts.blocked_by_volumes += u32::from(is_available && kept == Kept::ByLocalVolume);
            counts.going += u32::from(state.is_going());
            counts.ready += u32::from(is_available || state == ReplicaState::Ready);
            counts.available += u32::from(is_available);
            counts.preserved += u32::from(state == ReplicaState::Preserved);
            counts.updating += u32::from(state == ReplicaState::Updating);
            counts.update_failed += u32::from(state == ReplicaState::UpdateFailed);
        }
        counts
    }
}

/// A set as its deployment sees it: the size asked of it, and what it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SetView {
    pub replicas: u32,
    pub counts: ReplicaCounts,
}

impl SetView {
    pub fn sum(sets: &[Self], count: impl Fn(&Self) -> u32) -> u32 {
        sets.iter().map(count).fold(0, u32::saturating_add)
    }

    pub fn is_empty(&self) -> bool {
        self.replicas == 0 && self.counts.total == 0
    }

    /// Counts the available machines that remain once the set has shrunk to the size already asked of it.
    pub(super) fn staying_available(&self) -> u32 {
        self.counts.available.min(self.replicas)
    }

    /// Counts the staying available machines that have no blocker.
    pub(super) fn unblocked(&self) -> u32 {
        self.staying_available().saturating_sub(self.counts.blocked)
    }

    /// Counts the staying available machines that no local volume blocks, so that a drain can remove them in the end.
    pub(super) fn without_volumes(&self) -> u32 {
        self.staying_available().saturating_sub(self.counts.blocked_by_volumes)
    }

    /// Counts the replicas that no available machine fills.
    pub(super) fn unfilled(&self) -> u32 {
        self.replicas - self.staying_available()
    }

    /// Returns the most machines that the set can come to have without being resized.
    pub(super) fn footprint(&self) -> u32 {
        self.counts.total.max(self.replicas.saturating_add(self.counts.going))
    }
}

#[cfg(test)]
impl SetView {
    /// Builds a set from one letter for each machine: `A` available, `j` joining, `g` going, `u` updating, `f` failed
    /// to update, and `P` and `V` available but blocked by a pod or a volume.
    pub fn of(replicas: u32, machines: &str) -> Self {
        let member = |letter| match letter {
            'A' => Member::of(ReplicaState::Available),
            'P' => Member::of(ReplicaState::Available).kept(Kept::ByPods),
            'V' => Member::of(ReplicaState::Available).kept(Kept::ByLocalVolume),
            'j' => Member::of(ReplicaState::Joining),
            'g' => Member::of(ReplicaState::Going),
            'u' => Member::of(ReplicaState::Updating),
            'f' => Member::of(ReplicaState::UpdateFailed),
            other => panic!("no replica state is written {other}"),
        };
        Self { replicas, counts: machines.chars().map(member).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_running_machine_is_available_once_its_node_was_usable_for_long_enough() {
        let running = Progress { stage: Stage::Running, since: Some(at(100)), held_since: None };
        let usable = |since| NodeView::Usable { since: Some(at(since)) };
        for (node, min_ready, now, expected) in [
            (usable(90), 0, 100, (ReplicaState::Available, None)),
            (usable(90), 10, 105, (ReplicaState::Ready, Some(at(111)))),
            (usable(90), 10, 111, (ReplicaState::Available, None)),
            (usable(200), 10, 205, (ReplicaState::Ready, Some(at(211)))),
            (NodeView::NotExpected, 0, 100, (ReplicaState::Available, None)),
            (NodeView::Uninitialized, 0, 500, (ReplicaState::Unhealthy, None)),
            (NodeView::NotReady, 0, 500, (ReplicaState::Unhealthy, None)),
            (NodeView::Absent, 0, 500, (ReplicaState::Unhealthy, None)),
        ] {
            assert_eq!(ReplicaState::of(running, false, node, Duration::from_secs(min_ready), at(now)), expected);
        }
    }
}
