//! Drains a node: decides which pods to evict now, when to use force, and what the drain waits for.
//!
//! Pods are evicted by their order, and within one order the critical ones last.
//! DaemonSet pods follow once the volumes have detached.

use std::time::Duration;

use jiff::Timestamp;

use crate::keep::{self, Blocker, Controller, EvictionPreference, Phase, Removal};
use crate::time::{after, deadline};

#[cfg(test)]
mod tests;
mod wait;

pub use wait::{Forced, RoomWait, Wait};

/// How often a refused eviction is retried. A limit on retries is converted to a time at this rate.
const RETRY_INTERVAL: Duration = Duration::from_secs(20);
/// How soon a refused eviction is retried once the pod's PodDisruptionBudget has room.
const EAGER_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long past its grace period a pod may take before the drain reports that it waits for the pod.
const LINGERING_AFTER: Duration = Duration::from_secs(10);
/// How long past its grace period a pod may take before it is left to end with its VM.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// The limits that the user has set on a drain. With neither set, no budget or protection is broken merely because the
/// drain takes long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// After this time the drain ends by force, whatever is left on the node.
    pub timeout: Option<Duration>,
    /// After this time a pod whose eviction is refused is deleted instead.
    pub eviction_timeout: Option<Duration>,
    /// A pod that is still there is deleted so early that its own grace period ends with the `timeout`.
    pub ends_pods_in_time: bool,
}

impl Policy {
    /// Returns until when a drain may wait for room. The other half of its timeout is for the pods to end gracefully.
    pub fn waits_for_room_until(self, started: Timestamp) -> Option<Timestamp> {
        self.timeout.map(|timeout| after(started, timeout / 2))
    }

    pub const NEVER_FORCE: Self = Self { timeout: None, eviction_timeout: None, ends_pods_in_time: false };

    pub fn new(timeout: Option<Duration>, retries: Option<u32>) -> Self {
        Self { timeout, eviction_timeout: retries.map(|retries| RETRY_INTERVAL * retries), ends_pods_in_time: false }
    }
}

/// The API server's latest refusal to evict a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub at: Timestamp,
    pub message: String,
    /// The pod's PodDisruptionBudgets have changed since the refusal.
    pub outdated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodView {
    pub pod: keep::Pod,
    /// The pod has a system priority class, so other pods may depend on it.
    pub critical: bool,
    /// The pods of a lower order must be gone before this one is evicted.
    pub order: i32,
    pub created: Timestamp,
    pub grace_period: Duration,
    pub tolerates_cordon: bool,
    /// This drain has ended another pod of the same DaemonSet.
    pub replaces_daemon: bool,
    /// When the pod's grace period ends, if the pod is terminating.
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
    /// A blocker of the node as a whole. No pod is evicted while it is set.
    pub blocker: Option<&'a Blocker>,
    pub pods: &'a [PodView],
    /// Attached volumes that no staying pod uses.
    pub volumes: &'a [String],
}

/// What a drain does next. Pods are given as indexes into [`Drain::pods`].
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
    /// The pods to delete because their evictions were refused, or because their time is up.
    pub delete: Vec<usize>,
    pub wait: Option<Wait>,
    pub requeue_at: Timestamp,
}

/// The state of an unfinished drain, as a person on call needs to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainStatus {
    pub blocked: bool,
    /// When a timeout will force the drain, if nothing changes.
    pub forced_at: Option<Timestamp>,
}

/// The steps in which a drain removes pods and volumes. Each step waits for all earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum DrainStep {
    Pods { order: i32, critical: bool },
    Volumes,
    Daemons,
    CriticalDaemons,
}

/// Returns when a Node counts as dead, if it has not been Ready from `since` on. Without a health timeout it never
/// does.
pub fn dead_at(since: Timestamp, health_timeout: Option<Duration>) -> Option<Timestamp> {
    health_timeout.map(|timeout| deadline(since, timeout))
}

/// Whether a pod is so far past `ends_at`, the end of its grace period, that the drain no longer waits for the pod or
/// for its volumes.
pub fn is_abandoned(ends_at: Option<Timestamp>, now: Timestamp) -> bool {
    ends_at.is_some_and(|ends_at| after(ends_at, ABANDONED_AFTER) <= now)
}

pub fn plan(drain: &Drain, now: Timestamp) -> Plan {
    let mut leaving: Vec<(usize, &PodView)> = drain.pods.iter().enumerate().collect();
    leaving.retain(|(_, pod)| pod.holds_up(drain, now));
    let volumes = (!drain.volumes.is_empty()).then_some(DrainStep::Volumes);
    let step = leaving.iter().map(|(_, pod)| pod.step()).chain(volumes).min();
    if step.is_none() && drain.blocker.is_none() {
        return Plan::Done;
    }

    if let Some(why) = drain.force_reason(now) {
        leaving.retain(|(_, view)| !view.pod.belongs_to_node());
        // Leaving a daemon to end with its VM breaks nothing.
        let breaks_nothing = leaving.is_empty() && volumes.is_none() && drain.blocker.is_none();
        let pods = leaving.iter().map(|(index, _)| *index).collect();
        return if breaks_nothing { Plan::Done } else { Plan::Force { pods, why } };
    }

    let deadlines: Vec<_> =
        leaving.iter().filter_map(|&(index, pod)| Some((index, drain.deletion_time(pod)?))).collect();
    leaving.retain(|(_, pod)| drain.blocker.is_none() && Some(pod.step()) == step);
    let mut next = drain.plan_step(&leaving, now);
    for (index, due) in deadlines {
        if now < due {
            next.requeue_at = next.requeue_at.min(due);
        } else if !next.delete.contains(&index) {
            next.evict.retain(|other| *other != index);
            next.delete.push(index);
        }
    }
    if let Some(blocker) = drain.blocker {
        next.wait = Some(Wait::Blocked(blocker.clone()));
    } else if step == Some(DrainStep::Volumes)
        && let Some(volume) = drain.volumes.first()
    {
        next.wait = Some(Wait::Volume(volume.clone()));
    }
    Plan::Continue(next)
}

impl Drain<'_> {
    /// Returns the status of the drain under `plan`, or `None` if the plan ends the drain.
    pub fn status(&self, plan: &Plan) -> Option<DrainStatus> {
        let Plan::Continue(Continuation { wait, .. }) = plan else { return None };
        let refused = self.pods.iter().any(|pod| pod.ends_at.is_none() && pod.refusal.is_some());
        let eviction_timeout = if refused { self.policy.eviction_timeout } else { None };
        let limit = self.policy.timeout.into_iter().chain(eviction_timeout).min();
        Some(DrainStatus { blocked: wait.is_some(), forced_at: limit.map(|limit| after(self.started, limit)) })
    }

    fn deadline_of(&self, limit: Option<Duration>) -> Timestamp {
        limit.map_or(Timestamp::MAX, |limit| deadline(self.started, limit))
    }

    /// Returns when the pod has to be deleted to have ended by the timeout, if the policy asks for that.
    fn deletion_time(&self, pod: &PodView) -> Option<Timestamp> {
        let is_running = pod.ends_at.is_none() && !pod.pod.belongs_to_node();
        let timeout = self.policy.timeout.filter(|_| self.policy.ends_pods_in_time && is_running)?;
        Some(self.deadline_of(Some(timeout.saturating_sub(pod.grace_period))))
    }

    fn force_reason(&self, now: Timestamp) -> Option<Forced> {
        if self.force_requested {
            Some(Forced::Requested)
        } else if self.vm_is_down {
            Some(Forced::VmIsDown)
        } else if self.dead_at.is_some_and(|dead_at| dead_at <= now) {
            Some(Forced::NodeIsDead)
        } else if self.deadline_of(self.policy.timeout) <= now {
            Some(Forced::Timeout)
        } else {
            None
        }
    }

    /// Decides what to do now about the `pods` of the current step.
    fn plan_step(&self, pods: &[(usize, &PodView)], now: Timestamp) -> Continuation {
        let eviction_timeout = self.deadline_of(self.policy.eviction_timeout);
        // No event says that a VM has stopped, so the drain is reconciled at an interval in any case.
        let mut moments = vec![self.deadline_of(self.policy.timeout), eviction_timeout, after(now, RETRY_INTERVAL)];
        moments.extend(self.dead_at);
        let mut evict = Vec::new();
        let mut delete = Vec::new();
        for &(index, view) in pods {
            match (view.ends_at, &view.refusal) {
                (Some(ends_at), _) => {
                    moments.extend([after(ends_at, LINGERING_AFTER), after(ends_at, ABANDONED_AFTER)]);
                }
                (None, _) if view.must_not_be_evicted(self.removal) => {}
                (None, None) if view.arrived_during_drain(self) && now < after(view.created, RETRY_INTERVAL) => {
                    moments.push(after(view.created, RETRY_INTERVAL));
                }
                (None, None) => evict.push(index),
                // A daemon ends with its VM in any case, so no budget can save it.
                (None, Some(_)) if view.pod.belongs_to_node() => delete.push(index),
                // Only a refusal from after the eviction timeout justifies force.
                (None, Some(refusal)) if eviction_timeout <= refusal.at => delete.push(index),
                (None, Some(refusal)) => match view.retry_at(self.removal, refusal).min(eviction_timeout) {
                    due if due <= now => evict.push(index),
                    due => moments.push(due),
                },
            }
        }
        let waits = pods.iter().filter_map(|(_, pod)| pod.wait(self, now));
        Continuation {
            evict,
            delete,
            wait: waits.min_by_key(|wait| (!wait.needs_intervention(), !wait.needs_force())),
            requeue_at: moments.into_iter().filter(|&moment| moment > now).min().unwrap_or(Timestamp::MAX),
        }
    }
}

impl PodView {
    fn step(&self) -> DrainStep {
        match (self.pod.belongs_to_node(), self.critical) {
            (false, critical) => DrainStep::Pods { order: self.order, critical },
            (true, false) => DrainStep::Daemons,
            (true, true) => DrainStep::CriticalDaemons,
        }
    }

    /// Whether the pod tolerates the cordon and was created during the drain. The emptied node attracts the
    /// replacements of such pods, so evicting each as it comes would never end.
    fn arrived_during_drain(&self, drain: &Drain) -> bool {
        !self.pod.belongs_to_node() && self.tolerates_cordon && self.created >= drain.started
    }

    /// Whether the pod has a blocker that forbids even trying to evict it. A PodDisruptionBudget does not: the eviction
    /// is tried, since the API server has the last word on budgets.
    fn must_not_be_evicted(&self, removal: Removal) -> bool {
        self.pod.blocker(removal).is_some_and(|blocker| !blocker.is_budget())
    }

    /// Whether the drain cannot finish while this pod is on the node.
    fn holds_up(&self, drain: &Drain, now: Timestamp) -> bool {
        let evicted = self.ends_at.is_some();
        let finished = self.pod.phase == Phase::Finished;
        match self.pod.controller {
            Controller::Kubelet => false,
            _ if self.pod.eviction_preference == EvictionPreference::Skip || is_abandoned(self.ends_at, now) => false,
            Controller::DaemonSet => {
                let is_replacement = self.replaces_daemon || self.created > drain.started;
                drain.removal != Removal::Maintenance && !is_replacement && !finished
            }
            _ if self.must_not_be_evicted(drain.removal) => true,
            // Such a pod may end with the node, unless a PodDisruptionBudget is counting on it.
            _ if self.arrived_during_drain(drain) => self.pod.ready && !evicted && !self.pod.budgets.is_empty(),
            _ => !(finished && evicted),
        }
    }

    fn retry_at(&self, removal: Removal, refusal: &Refusal) -> Timestamp {
        let budget_has_room = refusal.outdated && self.pod.blocker(removal).is_none();
        after(refusal.at, if budget_has_room { EAGER_RETRY_INTERVAL } else { RETRY_INTERVAL })
    }

    fn wait(&self, drain: &Drain, now: Timestamp) -> Option<Wait> {
        let pod = self.pod.name.clone();
        if let Some(ends_at) = self.ends_at {
            return (after(ends_at, LINGERING_AFTER) <= now).then_some(Wait::Lingering { pod });
        }
        match (self.pod.blocker(drain.removal), &self.refusal) {
            (Some(blocker), refusal) if refusal.is_some() || !blocker.is_budget() => Some(Wait::Blocked(blocker)),
            (_, Some(refusal)) => Some(Wait::Refused { pod, message: refusal.message.clone() }),
            (_, None) => self.arrived_during_drain(drain).then_some(Wait::Returning { pod }),
        }
    }
}
