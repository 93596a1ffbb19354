//! Emptying a node: which pods to evict now, when to stop asking, and what the drain waits for.
//!
//! Ordinary pods go first, and then critical ones. Once their volumes have detached, DaemonSets' pods are ended.

use std::time::Duration;

use jiff::Timestamp;

use crate::keep::{self, Blocker, Controller, EvictionPreference, Phase, Removal};
use crate::time::{after, deadline};

#[cfg(test)]
mod tests;
mod wait;

pub use wait::{Forced, Wait};

/// How often a refused eviction is repeated, and so what one retry is worth as patience.
const RETRY_INTERVAL: Duration = Duration::from_secs(20);
/// The pause before the next try once the pod's budget has made room.
const EAGER_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long past its grace period a pod may take before the drain names it.
const LINGERING: Duration = Duration::from_secs(10);
/// How long past its grace period a pod may take before it is left to end with its VM.
const ABANDONED: Duration = Duration::from_secs(60);

/// The limits that the user has set. With none, no budget or protection is ever broken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// After this the drain is over, whatever is left.
    pub timeout: Option<Duration>,
    /// After this a pod whose eviction is refused is deleted instead.
    pub patience: Option<Duration>,
}

impl Policy {
    pub const NEVER_FORCE: Self = Self { timeout: None, patience: None };

    pub fn new(timeout: Option<Duration>, retries: Option<u32>) -> Self {
        Self { timeout, patience: retries.map(|retries| RETRY_INTERVAL * retries) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub at: Timestamp,
    pub message: String,
    /// The pod's budgets have changed since.
    pub outdated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodView {
    pub pod: keep::Pod,
    /// It has one of the system's priority classes, so other pods may depend on it.
    pub critical: bool,
    pub created: Timestamp,
    pub tolerates_cordon: bool,
    /// This drain has ended another pod of the same DaemonSet.
    pub replaces_daemon: bool,
    /// When the grace period ends, if it is being deleted.
    pub ends_at: Option<Timestamp>,
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Copy, Debug)]
pub struct Drain<'a> {
    pub removal: Removal,
    pub policy: Policy,
    pub started: Timestamp,
    pub force_requested: bool,
    pub vm_is_down: bool,
    /// When the Node counts as dead, if it is not Ready now and stays so.
    pub dead_at: Option<Timestamp>,
    /// What keeps the node as a whole. No pod is evicted while there is one.
    pub blocker: Option<&'a Blocker>,
    pub pods: &'a [PodView],
    /// Attached volumes that no staying pod uses.
    pub volumes: &'a [String],
}

/// Pods are given as indexes into [`Drain::pods`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    Done,
    /// Delete these pods, and end the drain.
    Force {
        pods: Vec<usize>,
        why: Forced,
    },
    Continue(Continuation),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Continuation {
    pub evict: Vec<usize>,
    /// Their evictions were refused.
    pub delete: Vec<usize>,
    pub wait: Option<Wait>,
    pub look_again: Timestamp,
}

/// What a person on call wants to know of a drain that goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainStatus {
    pub blocked: bool,
    /// When a timeout brings force, if nothing changes.
    pub forced_at: Option<Timestamp>,
}

/// The order in which a drain takes pods and volumes. Each waits for all that come before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    OrdinaryPods,
    CriticalPods,
    Volumes,
    Daemons,
    CriticalDaemons,
}

/// When a Node that has not been Ready `since` then counts as dead. With no health timeout it never does.
pub fn dead_at(since: Timestamp, health_timeout: Option<Duration>) -> Option<Timestamp> {
    health_timeout.map(|timeout| deadline(since, timeout))
}

/// Whether a pod whose grace period `ends_at` then is no longer waited for, and nor are its volumes.
pub fn is_abandoned(ends_at: Option<Timestamp>, now: Timestamp) -> bool {
    ends_at.is_some_and(|ends_at| after(ends_at, ABANDONED) <= now)
}

pub fn plan(drain: &Drain, now: Timestamp) -> Plan {
    let mut leaving: Vec<(usize, &PodView)> = drain.pods.iter().enumerate().collect();
    leaving.retain(|(_, pod)| pod.holds_up(drain, now));
    let volumes = (!drain.volumes.is_empty()).then_some(Turn::Volumes);
    let turn = leaving.iter().map(|(_, pod)| pod.turn()).chain(volumes).min();
    if turn.is_none() && drain.blocker.is_none() {
        return Plan::Done;
    }

    if let Some(why) = drain.forced(now) {
        leaving.retain(|(_, view)| !view.pod.belongs_to_node());
        // Leaving a daemon to end with its VM breaks nothing.
        let breaks_nothing = leaving.is_empty() && volumes.is_none() && drain.blocker.is_none();
        let pods = leaving.iter().map(|(index, _)| *index).collect();
        return if breaks_nothing { Plan::Done } else { Plan::Force { pods, why } };
    }

    leaving.retain(|(_, pod)| drain.blocker.is_none() && Some(pod.turn()) == turn);
    let mut next = drain.take_turn(&leaving, now);
    let volume = drain.volumes.first().filter(|_| turn == Some(Turn::Volumes));
    let of_node = drain.blocker.cloned().map(Wait::Kept).or(volume.cloned().map(Wait::Volume));
    next.wait = of_node.or(next.wait);
    Plan::Continue(next)
}

impl Drain<'_> {
    pub fn outlook(&self, plan: &Plan) -> Option<DrainStatus> {
        let Plan::Continue(Continuation { wait, .. }) = plan else { return None };
        let refused = self.pods.iter().any(|pod| pod.ends_at.is_none() && pod.refusal.is_some());
        let limit = self.policy.timeout.into_iter().chain(self.policy.patience.filter(|_| refused)).min();
        Some(DrainStatus { blocked: wait.is_some(), forced_at: limit.map(|limit| after(self.started, limit)) })
    }

    fn end_of(&self, limit: Option<Duration>) -> Timestamp {
        limit.map_or(Timestamp::MAX, |limit| deadline(self.started, limit))
    }

    fn forced(&self, now: Timestamp) -> Option<Forced> {
        let reasons = [
            (self.force_requested, Forced::Requested),
            (self.vm_is_down, Forced::VmIsDown),
            (self.dead_at.is_some_and(|dead_at| dead_at <= now), Forced::NodeIsDead),
            (self.end_of(self.policy.timeout) <= now, Forced::Timeout),
        ];
        reasons.into_iter().find_map(|(applies, why)| applies.then_some(why))
    }

    /// What to do now about the `pods` whose turn it is.
    fn take_turn(&self, pods: &[(usize, &PodView)], now: Timestamp) -> Continuation {
        let patience = self.end_of(self.policy.patience);
        // No event says that a VM has stopped, so the drain looks now and then in any case.
        let mut moments = vec![self.end_of(self.policy.timeout), patience, after(now, RETRY_INTERVAL)];
        moments.extend(self.dead_at);
        let (mut evict, mut delete) = (Vec::new(), Vec::new());
        for &(index, view) in pods {
            match (view.ends_at, &view.refusal) {
                (Some(ends_at), _) => moments.extend([after(ends_at, LINGERING), after(ends_at, ABANDONED)]),
                (None, _) if view.is_spared(self.removal) => {}
                (None, None) if view.came_back(self) && now < after(view.created, RETRY_INTERVAL) => {
                    moments.push(after(view.created, RETRY_INTERVAL));
                }
                (None, None) => evict.push(index),
                // A daemon ends with its VM in any case, so no budget can save it.
                (None, Some(_)) if view.pod.belongs_to_node() => delete.push(index),
                // Only a refusal from after the patience ran out justifies force.
                (None, Some(refusal)) if patience <= refusal.at => delete.push(index),
                (None, Some(refusal)) => match view.retry_at(self.removal, refusal).min(patience) {
                    due if due <= now => evict.push(index),
                    due => moments.push(due),
                },
            }
        }
        let waits = pods.iter().filter_map(|(_, pod)| pod.wait(self, now));
        Continuation {
            evict,
            delete,
            wait: waits.min_by_key(|wait| (!wait.is_hopeless(), !wait.needs_force())),
            look_again: moments.into_iter().filter(|&moment| moment > now).min().unwrap_or(Timestamp::MAX),
        }
    }
}

impl PodView {
    fn turn(&self) -> Turn {
        match (self.pod.belongs_to_node(), self.critical) {
            (false, false) => Turn::OrdinaryPods,
            (false, true) => Turn::CriticalPods,
            (true, false) => Turn::Daemons,
            (true, true) => Turn::CriticalDaemons,
        }
    }

    /// The emptied node attracts the replacements of such pods, so evicting each as it comes would never end.
    fn came_back(&self, drain: &Drain) -> bool {
        !self.pod.belongs_to_node() && self.tolerates_cordon && self.created >= drain.started
    }

    /// A pod under a budget is not spared: its eviction is tried, since the API server has the last word on that.
    fn is_spared(&self, removal: Removal) -> bool {
        self.pod.blocker(removal).is_some_and(|blocker| !blocker.is_budget())
    }

    fn holds_up(&self, drain: &Drain, now: Timestamp) -> bool {
        let (evicted, finished) = (self.ends_at.is_some(), self.pod.phase == Phase::Finished);
        match self.pod.controller {
            Controller::Kubelet => false,
            _ if self.pod.eviction_preference == EvictionPreference::Skip || is_abandoned(self.ends_at, now) => false,
            Controller::DaemonSet => {
                let is_replacement = self.replaces_daemon || self.created > drain.started;
                drain.removal != Removal::Maintenance && !is_replacement && !finished
            }
            _ if self.is_spared(drain.removal) => true,
            // It may end with the node, unless a budget is counting on it.
            _ if self.came_back(drain) => self.pod.ready && !evicted && !self.pod.budgets.is_empty(),
            _ => !(finished && evicted),
        }
    }

    fn retry_at(&self, removal: Removal, refusal: &Refusal) -> Timestamp {
        let hopeful = refusal.outdated && self.pod.blocker(removal).is_none();
        after(refusal.at, if hopeful { EAGER_RETRY_INTERVAL } else { RETRY_INTERVAL })
    }

    fn wait(&self, drain: &Drain, now: Timestamp) -> Option<Wait> {
        let pod = self.pod.name.clone();
        if let Some(ends_at) = self.ends_at {
            return (after(ends_at, LINGERING) <= now).then_some(Wait::Lingering { pod });
        }
        match (self.pod.blocker(drain.removal), &self.refusal) {
            (Some(blocker), refusal) if refusal.is_some() || !blocker.is_budget() => Some(Wait::Kept(blocker)),
            (_, Some(refusal)) => Some(Wait::Refused { pod, message: refusal.message.clone() }),
            (_, None) => self.came_back(drain).then_some(Wait::Returning { pod }),
        }
    }
}
