//! Counts nodes by state, and decides when too many are unready.

use std::time::Duration;

use jiff::Timestamp;

use super::WHOLE;
use crate::time::after;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    BeingDeleted,
    Ready,
    /// The node is still starting, and counts as unready from this time on.
    NotStarted(Timestamp),
    Unready {
        lacks_resource: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct NodeFacts {
    pub going: bool,
    pub usable: bool,
    /// Whether the node does not yet report a resource that it should have, such as its GPU.
    pub lacks_resource: bool,
    pub created: Timestamp,
}

impl NodeFacts {
    pub fn state(self, startup_time: Duration, now: Timestamp) -> NodeState {
        let startup_deadline = after(self.created, startup_time);
        if self.going {
            NodeState::BeingDeleted
        } else if self.usable && !self.lacks_resource {
            NodeState::Ready
        } else if now < startup_deadline {
            NodeState::NotStarted(startup_deadline)
        } else {
            NodeState::Unready { lacks_resource: self.lacks_resource }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub ready: u32,
    pub not_started: u32,
    pub being_deleted: u32,
    pub unready: u32,
    pub resource_unready: u32,
    pub unregistered: u32,
    pub long_unregistered: u32,
    /// The next time at which the counts change without any event.
    pub changes_at: Option<Timestamp>,
}

impl Counts {
    pub fn add(&mut self, state: NodeState) {
        match state {
            NodeState::BeingDeleted => self.being_deleted += 1,
            NodeState::Ready => self.ready += 1,
            NodeState::NotStarted(until) => {
                self.not_started += 1;
                self.expect_change(until);
            }
            NodeState::Unready { lacks_resource } => {
                self.unready += 1;
                self.resource_unready += u32::from(lacks_resource);
            }
        }
    }

    pub fn expect_change(&mut self, moment: Timestamp) {
        self.changes_at = self.changes_at.into_iter().chain([moment]).min();
    }

    pub fn registered(self) -> u32 {
        self.ready + self.not_started + self.being_deleted + self.unready
    }
}

/// How many nodes may be unready or missing. A cluster or group is unhealthy only above both the count and the share.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub count: u32,
    pub share: u64,
}

impl Tolerance {
    pub fn admits_cluster(self, counts: Counts) -> bool {
        self.admits(counts.unready, counts.registered())
    }

    /// Returns whether a group is healthy. `floor` is the number of its nodes that should be ready by now.
    pub fn admits_group(self, counts: Counts, floor: u32) -> bool {
        self.admits(floor.saturating_sub(counts.ready), counts.ready + counts.unready + counts.not_started)
    }

    fn admits(self, missing: u32, all: u32) -> bool {
        missing <= self.count || u64::from(missing) * WHOLE <= self.share * u64::from(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_node_is_in_the_first_state_that_fits() {
        let fine = NodeFacts { going: false, usable: true, lacks_resource: false, created: at(0) };
        for (facts, now, expected) in [
            (NodeFacts { going: true, ..fine }, 0, NodeState::BeingDeleted),
            (fine, 0, NodeState::Ready),
            (NodeFacts { lacks_resource: true, ..fine }, 59, NodeState::NotStarted(at(60))),
            (NodeFacts { lacks_resource: true, ..fine }, 60, NodeState::Unready { lacks_resource: true }),
            (NodeFacts { usable: false, ..fine }, 60, NodeState::Unready { lacks_resource: false }),
        ] {
            assert_eq!(facts.state(Duration::from_secs(60), at(now)), expected);
        }
    }

    #[test]
    fn it_takes_both_the_count_and_the_share_to_be_unhealthy() {
        let tolerance = Tolerance { count: 3, share: 450_000 };
        for (ready, unready, healthy) in [(0, 3, true), (0, 4, false), (5, 4, true), (4, 4, false), (55, 45, true)] {
            let counts = Counts { ready, unready, ..Counts::default() };
            assert_eq!(tolerance.admits_cluster(counts), healthy, "{counts:?}");
            assert_eq!(tolerance.admits_group(counts, ready + unready), healthy, "{counts:?}");
        }
    }
}
