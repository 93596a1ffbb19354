//! Emptying a node: which pods to evict now, when to stop asking, and what the drain waits for.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use crate::time::{after, deadline};

#[cfg(test)]
mod tests;

/// How often a refused eviction is repeated, and so what one retry is worth as patience.
const RETRY_INTERVAL: Duration = Duration::from_secs(20);
/// The pause before the next try once the pod's budget has made room.
const EAGER_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long past its grace period a pod may take before the drain names it.
const LINGERING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// After this the drain is over, whatever is left. `None` waits for ever.
    pub timeout: Option<Duration>,
    /// After this a pod whose eviction is refused is deleted instead.
    pub patience: Option<Duration>,
}

impl Policy {
    pub const NEVER_FORCE: Self = Self { timeout: None, patience: None };

    pub fn new(timeout: Duration, retries: Option<u32>) -> Self {
        Self { timeout: Some(timeout), patience: retries.map(|retries| RETRY_INTERVAL * retries) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub name: String,
    pub has_room: bool,
    /// It allows no disruption although all of its pods are healthy.
    pub never_has_room: bool,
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
    pub name: String,
    /// A DaemonSet's or a static pod, which ends with its node.
    pub stays: bool,
    /// It is left to run to its end.
    pub spared: bool,
    pub created: Timestamp,
    pub tolerates_cordon: bool,
    pub ready: bool,
    /// It has run to its end, so it is evicted but not awaited.
    pub finished: bool,
    /// When the grace period ends, if it is being deleted.
    pub ends_at: Option<Timestamp>,
    pub budgets: Vec<Budget>,
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Copy, Debug)]
pub struct Drain<'a> {
    pub policy: Policy,
    pub started: Timestamp,
    pub force_requested: bool,
    pub vm_is_down: bool,
    /// An evicted pod is not awaited: no kubelet is there to end it.
    pub unattended: bool,
    pub pods: &'a [PodView],
    /// Attached volumes that no staying pod uses.
    pub volumes: &'a [String],
}

/// Pods are given as indexes into [`Drain::pods`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    Done,
    /// Delete these pods at once, and end the drain.
    Force {
        pods: Vec<usize>,
        why: Forced,
    },
    Continue {
        evict: Vec<usize>,
        delete: Vec<usize>,
        wait: Option<Wait>,
        look_again: Timestamp,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forced {
    Requested,
    VmIsDown,
    Timeout,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Budget { pod: String, budget: String },
    ImpossibleBudget { pod: String, budget: String },
    SeveralBudgets { pod: String, budgets: Vec<String> },
    Refused { pod: String, message: String },
    Lingering { pod: String },
    Returning { pod: String },
    Running { pod: String },
    Volume(String),
}

/// What a person on call wants to know of a drain that goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlook {
    pub blocked: bool,
    /// When force comes, if nothing changes.
    pub forced_at: Option<Timestamp>,
}

impl Drain<'_> {
    pub fn outlook(&self, plan: &Plan) -> Option<Outlook> {
        let Plan::Continue { wait, .. } = plan else { return None };
        let refused = self.pods.iter().any(|pod| pod.refused().is_some());
        let limit = self.policy.timeout.into_iter().chain(self.policy.patience.filter(|_| refused)).min();
        Some(Outlook { blocked: wait.is_some(), forced_at: limit.map(|limit| after(self.started, limit)) })
    }
}

pub fn plan(drain: &Drain, now: Timestamp) -> Plan {
    let leaving: Vec<(usize, &PodView)> =
        drain.pods.iter().enumerate().filter(|(_, pod)| pod.holds_up(drain)).collect();
    if leaving.is_empty() && drain.volumes.is_empty() {
        return Plan::Done;
    }

    let limit = |span: Option<Duration>| span.map_or(Timestamp::MAX, |span| deadline(drain.started, span));
    let (timeout, patience) = (limit(drain.policy.timeout), limit(drain.policy.patience));
    let forced = [
        (drain.force_requested, Forced::Requested),
        (drain.vm_is_down, Forced::VmIsDown),
        (timeout <= now, Forced::Timeout),
    ];
    if let Some((_, why)) = forced.into_iter().find(|(applies, _)| *applies) {
        return Plan::Force { pods: leaving.iter().map(|(index, _)| *index).collect(), why };
    }

    // No event says that a VM has stopped, so the drain looks now and then in any case.
    let mut moments = vec![timeout, patience, after(now, RETRY_INTERVAL)];
    let (mut evict, mut delete) = (Vec::new(), Vec::new());
    for &(index, pod) in &leaving {
        match (pod.ends_at, &pod.refusal) {
            (Some(ends_at), _) => moments.push(after(ends_at, LINGERING)),
            (None, _) if pod.spared => {}
            (None, None) if pod.came_back(drain) && now < after(pod.created, RETRY_INTERVAL) => {
                moments.push(after(pod.created, RETRY_INTERVAL));
            }
            (None, None) => evict.push(index),
            // Only a refusal from after the patience ran out justifies force.
            (None, Some(refusal)) if patience <= refusal.at => delete.push(index),
            (None, Some(refusal)) => match pod.retry_at(refusal).min(patience) {
                due if due <= now => evict.push(index),
                due => moments.push(due),
            },
        }
    }

    let pods = || leaving.iter().map(|(_, pod)| *pod);
    let refused = pods().filter_map(PodView::refused).min_by_key(|wait| !wait.is_hopeless());
    let lingering = pods().find(|pod| pod.ends_at.is_some_and(|ends_at| after(ends_at, LINGERING) <= now));
    let returning = pods().find(|pod| pod.came_back(drain));
    let volume = drain.volumes.first().filter(|_| leaving.is_empty());
    Plan::Continue {
        evict,
        delete,
        wait: refused
            .or(lingering.map(|pod| Wait::Lingering { pod: pod.name.clone() }))
            .or(returning.map(|pod| Wait::Returning { pod: pod.name.clone() }))
            .or(pods().find(|pod| pod.spared).map(|pod| Wait::Running { pod: pod.name.clone() }))
            .or(volume.cloned().map(Wait::Volume)),
        look_again: moments.into_iter().filter(|&moment| moment > now).min().unwrap_or(Timestamp::MAX),
    }
}

impl PodView {
    /// The emptied node attracts the replacements of such pods, so evicting each as it comes would never end.
    fn came_back(&self, drain: &Drain) -> bool {
        self.tolerates_cordon && self.created >= drain.started
    }

    fn holds_up(&self, drain: &Drain) -> bool {
        let evicted = self.ends_at.is_some();
        match (self.stays, self.came_back(drain)) {
            (true, _) => false,
            _ if evicted && drain.unattended => false,
            _ if self.spared => !self.finished,
            // It may end with the node, unless a budget is counting on it.
            (_, true) => self.ready && !evicted && !self.budgets.is_empty(),
            _ => !(self.finished && evicted),
        }
    }

    fn retry_at(&self, refusal: &Refusal) -> Timestamp {
        let hopeful = refusal.outdated && matches!(self.budgets[..], [] | [Budget { has_room: true, .. }]);
        after(refusal.at, if hopeful { EAGER_RETRY_INTERVAL } else { RETRY_INTERVAL })
    }

    fn refused(&self) -> Option<Wait> {
        let refusal = self.refusal.as_ref().filter(|_| self.ends_at.is_none() && !self.spared)?;
        self.by_budget().or_else(|| Some(Wait::Refused { pod: self.name.clone(), message: refusal.message.clone() }))
    }

    /// What a drain would wait for if it came to this pod now.
    pub fn foreseen(&self, now: Timestamp) -> Option<Wait> {
        let pod = self.name.clone();
        match self.ends_at {
            _ if self.stays || self.finished => None,
            Some(ends_at) => (after(ends_at, LINGERING) <= now).then_some(Wait::Lingering { pod }),
            None if self.spared => Some(Wait::Running { pod }),
            None => self.by_budget().filter(|_| !matches!(self.budgets[..], [Budget { has_room: true, .. }])),
        }
    }

    fn by_budget(&self) -> Option<Wait> {
        let pod = self.name.clone();
        Some(match &self.budgets[..] {
            [] => return None,
            [only] if only.never_has_room => Wait::ImpossibleBudget { pod, budget: only.name.clone() },
            [only] => Wait::Budget { pod, budget: only.name.clone() },
            all => Wait::SeveralBudgets { pod, budgets: all.iter().map(|budget| budget.name.clone()).collect() },
        })
    }
}

impl Wait {
    /// Whether waiting alone will never help.
    pub fn is_hopeless(&self) -> bool {
        matches!(self, Self::ImpossibleBudget { .. } | Self::SeveralBudgets { .. })
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Budget { pod, budget } => write!(f, "pod {pod} waits for room in PodDisruptionBudget {budget}"),
            // Gardener looks for this phrase.
            Self::ImpossibleBudget { pod, budget } => write!(
                f,
                "pod {pod} cannot be evicted: PodDisruptionBudget {budget} is misconfigured and requires zero \
                 voluntary evictions"
            ),
            Self::SeveralBudgets { pod, budgets } => {
                write!(f, "pod {pod} cannot be evicted: it has several PodDisruptionBudgets ({})", budgets.join(", "))
            }
            Self::Refused { pod, message } => write!(f, "the eviction of pod {pod} was refused: {message}"),
            Self::Lingering { pod } => write!(f, "pod {pod} has outlived its grace period"),
            Self::Returning { pod } => write!(f, "pod {pod} tolerates the cordon, and came after it"),
            Self::Running { pod } => write!(f, "pod {pod} is left to run to its end"),
            Self::Volume(volume) => write!(f, "waiting for volume {volume} to detach"),
        }
    }
}

impl fmt::Display for Forced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "forced deletion was asked for",
            Self::VmIsDown => "the VM is stopped or gone",
            Self::Timeout => "the drain timeout has passed",
        })
    }
}
