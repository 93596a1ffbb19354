//! Where a pod and its successor must not run side by side.

use std::fmt;

use super::Failure;
use crate::keep;

/// What a Deployment's strategy says of one pod more than its replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Surges,
    NoSurge,
    Recreate,
}

#[derive(Clone, Debug)]
pub struct Facts<'a> {
    pub pod: &'a keep::Pod,
    /// This is `None` for a pod that is no Deployment's.
    pub strategy: Option<Strategy>,
    /// What the annotations of the pod, its Deployment and its budgets say.
    pub opt_ins: Vec<bool>,
    /// The name of a volume that only one node can mount.
    pub exclusive_volume: Option<&'a str>,
    /// The pod tolerates what closes its node, so its successor may land there too.
    pub tolerates_drain: bool,
    /// A budget selects the pod by the label that a release takes off.
    pub would_leave_budget: bool,
    pub recent_failure: Option<Failure>,
    /// The API server's words, if it has lately refused to release the pod.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoDeployment,
    OptedOut,
    Recreate,
    NoSurge,
    Volume(String),
    Protected,
    ToleratesDrain,
    BudgetAsksFirst(String),
    BudgetSelectsRevision,
    SeveralBudgets,
    Failed(Failure),
    Refused(String),
}

impl Facts<'_> {
    /// Returns why the pod's successor cannot start first, if it cannot.
    pub fn obstacle(self) -> Option<Obstacle> {
        let asks_first = self.pod.budgets.iter().find(|budget| budget.asks_first && self.opt_ins.is_empty());
        let by_strategy = match self.strategy {
            None => Some(Obstacle::NoDeployment),
            Some(Strategy::Recreate) => Some(Obstacle::Recreate),
            Some(Strategy::NoSurge) => Some(Obstacle::NoSurge),
            Some(Strategy::Surges) => None,
        };
        let is_protected = matches!(self.pod.eviction_preference, keep::EvictionPreference::Protected(_));
        let all = [
            by_strategy,
            self.opt_ins.contains(&false).then_some(Obstacle::OptedOut),
            self.exclusive_volume.map(|volume| Obstacle::Volume(volume.into())),
            is_protected.then_some(Obstacle::Protected),
            self.tolerates_drain.then_some(Obstacle::ToleratesDrain),
            (self.pod.budgets.len() > 1).then_some(Obstacle::SeveralBudgets),
            self.would_leave_budget.then_some(Obstacle::BudgetSelectsRevision),
            asks_first.map(|budget| Obstacle::BudgetAsksFirst(budget.name.clone())),
            self.recent_failure.map(Obstacle::Failed),
            self.refusal.map(Obstacle::Refused),
        ];
        all.into_iter().flatten().next()
    }
}

impl Obstacle {
    /// Returns how the obstacle bears on what keeps the pod's node.
    pub fn succession(&self) -> keep::Succession {
        match self {
            Self::Failed(Failure::NotCreated | Failure::NotReady) => keep::Succession::Failed,
            _ => keep::Succession::AfterEviction,
        }
    }

    /// Returns what the user can do, where the two pods may well be fit to overlap.
    pub fn remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::BudgetAsksFirst(_) => "Annotate the budget or the Deployment machinist/successor-first=true.",
            Self::OptedOut => "Remove the annotation machinist/successor-first.",
            Self::Recreate | Self::NoSurge => "Give the Deployment a RollingUpdate with a maxSurge above 0.",
            Self::Failed(_) => {
                "It is tried again after an hour, or once the pod's annotation machinist/successor is removed."
            }
            Self::Refused(_) => "Let the manager patch pods.",
            _ => return None,
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDeployment => write!(f, "it is no Deployment's"),
            Self::OptedOut => write!(f, "machinist/successor-first is not true"),
            Self::Recreate => write!(f, "its Deployment's strategy is Recreate"),
            Self::NoSurge => write!(f, "its Deployment's maxSurge is 0"),
            Self::Volume(volume) => write!(f, "only one node can mount its volume {volume}"),
            Self::Protected => write!(f, "it is protected"),
            Self::ToleratesDrain => write!(f, "it tolerates the taint that closes a node for its drain"),
            Self::BudgetAsksFirst(budget) => write!(f, "PodDisruptionBudget {budget} allows no disruption at all"),
            Self::BudgetSelectsRevision => write!(f, "its PodDisruptionBudget selects it by pod-template-hash"),
            Self::SeveralBudgets => write!(f, "it has several PodDisruptionBudgets"),
            Self::Failed(failure) => write!(f, "at the last try, {failure}"),
            Self::Refused(message) => write!(f, "the API server refused to release it: {message}"),
        }
    }
}
