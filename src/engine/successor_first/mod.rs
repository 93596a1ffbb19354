//! Starts a pod's successor before a voluntary drain evicts the pod, where its Deployment cannot do without it.
//!
//! The pod is *released* from its ReplicaSet, which therefore makes another, and runs on with its Services and its
//! PodDisruptionBudget. It is evicted once the successor is Ready, or else given back.

mod obstacle;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
pub use obstacle::{Facts, Obstacle, Strategy};
use serde::{Deserialize, Serialize};

use crate::time::after;

/// A successor gets its Deployment's progress deadline, but at most this long, since that deadline may be turned off.
const MAX_TIMEOUT: Duration = Duration::from_mins(30);
/// A ReplicaSet that has made no successor by then is being refused, as by a ResourceQuota.
const CREATION_TIMEOUT: Duration = Duration::from_mins(1);
/// After a failure, the pod is not released again for this long.
pub const RETRY_AFTER: Duration = Duration::from_hours(1);

/// A Deployment whose pods the drains are asking to evict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replicas {
    /// How many of its pods are Ready, and neither released nor cleared for eviction.
    pub available: u32,
    /// How many evictions its budget has to spare, if a successor would give it one more.
    pub budget_room: Option<u32>,
    /// One of its pods is released. They go one at a time, so that it never has more than one pod too many.
    pub has_released_pod: bool,
}

/// How one available pod leaves its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Evict,
    /// The pod is released, and evicted once its Deployment has so many other pods available.
    Release {
        needed: u32,
    },
    Wait,
}

impl Replicas {
    /// Whether the Deployment cannot do without its next pod.
    pub fn has_none_to_spare(self) -> bool {
        self.available <= 1 || self.budget_room == Some(0)
    }

    /// Returns how the next of its pods leaves, and counts that as done.
    pub fn next_departure(&mut self) -> Departure {
        if self.has_released_pod {
            Departure::Wait
        } else if self.has_none_to_spare() {
            self.has_released_pod = true;
            Departure::Release { needed: self.available.max(1) }
        } else {
            self.count_eviction();
            Departure::Evict
        }
    }

    pub fn count_eviction(&mut self) {
        self.available = self.available.saturating_sub(1);
        self.budget_room = self.budget_room.map(|room| room.saturating_sub(1));
    }
}

/// Why a pod's successor did not start first. Pods store this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Failure {
    /// Spread or pod affinity leaves the successor no node for as long as the pod runs.
    NoPlace,
    NotCreated,
    NotReady,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoPlace => "spread or pod affinity left the successor no node while the pod runs",
            Self::NotCreated => "its ReplicaSet could not create another pod",
            Self::NotReady => "the successor was not Ready in time",
        })
    }
}

/// A released pod.
#[derive(Clone, Copy, Debug)]
pub struct Released {
    pub since: Timestamp,
    /// See [`Departure::Release`].
    pub needed: u32,
    pub is_ready: bool,
    pub drain: DrainState,
    pub budget_has_room: bool,
    /// This is `None` once the Deployment is gone.
    pub deployment: Option<Progress>,
}

/// Whether a released pod's node is still being drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainState {
    Running,
    Over,
    /// The node is not this manager's, so another manager may be waiting for the successor.
    Unknown,
}

/// How the other pods of a released pod's Deployment stand.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Its strategy and the annotations still let two of its pods run side by side.
    pub may_overlap: bool,
    pub replicas: u32,
    pub existing: u32,
    pub available: u32,
    /// When the last of the available pods was first seen to be Ready.
    pub available_since: Timestamp,
    pub min_ready: Duration,
    pub progress_deadline: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The pod waits, at most until this time.
    Wait(Timestamp),
    Evict,
    /// The pod goes back to its ReplicaSet. Without a failure, it is only no longer worth replacing.
    GiveBack(Option<Failure>),
}

impl Released {
    pub fn next(self, now: Timestamp) -> Step {
        let is_wanted =
            |deployment: &Progress| deployment.may_overlap && deployment.replicas > 0 && self.drain != DrainState::Over;
        let Some(deployment) = self.deployment.filter(is_wanted) else { return Step::GiveBack(None) };
        let deadline = after(self.since, deployment.progress_deadline.min(MAX_TIMEOUT));
        let until = |end, failure| if now < end { Step::Wait(end) } else { Step::GiveBack(failure) };
        let needed = self.needed.min(deployment.replicas);
        let settled_at = after(deployment.available_since, deployment.min_ready);

        if self.drain == DrainState::Unknown {
            until(after(self.since, MAX_TIMEOUT * 2), None)
        } else if deployment.existing < needed {
            until(after(self.since, CREATION_TIMEOUT).min(deadline), Some(Failure::NotCreated))
        } else if !self.is_ready {
            Step::Evict
        } else if deployment.available < needed || !self.budget_has_room {
            until(deadline, Some(Failure::NotReady))
        } else if now < settled_at {
            Step::Wait(settled_at)
        } else {
            Step::Evict
        }
    }
}
