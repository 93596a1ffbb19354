//! The things that block a node's removal, with the messages that conditions, events and CLI commands share.

use std::fmt;

use super::LocalVolume;
use crate::Reason;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocker {
    LocalVolume(LocalVolume),
    ProtectedNode { node: String, annotation: &'static str },
    ProtectedPod { pod: String, mark: &'static str },
    PodWithoutController { pod: String },
    RunningJob { pod: String },
    SuccessorNotReady { pod: String },
    Budget { pod: String, budget: String },
    ImpossibleBudget { pod: String, budget: String },
    SeveralBudgets { pod: String, budgets: Vec<String> },
}

impl Blocker {
    pub fn reason(&self) -> Reason {
        match self {
            Self::LocalVolume(_) => Reason::LocalVolume,
            Self::ProtectedNode { .. } => Reason::Protected,
            Self::ProtectedPod { .. } => Reason::ProtectedPod,
            Self::PodWithoutController { .. } => Reason::PodWithoutController,
            Self::RunningJob { .. } => Reason::RunningJob,
            Self::SuccessorNotReady { .. } => Reason::SuccessorNotReady,
            Self::Budget { .. } | Self::ImpossibleBudget { .. } | Self::SeveralBudgets { .. } => {
                Reason::PodDisruptionBudget
            }
        }
    }

    /// Returns what the user can do to lift the blocker.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::LocalVolume(_) => {
                "Move the data and delete the claim, or annotate the Machine machinist/discard-local-volumes=true."
            }
            Self::ProtectedNode { .. } => "Remove the annotation from the Node and its Machine.",
            Self::ProtectedPod { .. } => "Let the pod finish, or remove what protects it.",
            Self::PodWithoutController { .. } => {
                "Delete the pod, or annotate it cluster-autoscaler.kubernetes.io/safe-to-evict=true."
            }
            Self::RunningJob { .. } => {
                "Let the Job finish, or annotate its pod cluster-autoscaler.kubernetes.io/safe-to-evict=true."
            }
            Self::Budget { .. } | Self::ImpossibleBudget { .. } => {
                "Add replicas or make them ready, or loosen the budget."
            }
            Self::SuccessorNotReady { .. } => {
                "See why its Deployment's new pods do not start. It is tried again in an hour."
            }
            Self::SeveralBudgets { .. } => "Narrow their selectors until only one covers the pod.",
        }
    }

    /// Returns a message that names the blocker and says how to lift it.
    pub fn advice(&self) -> String {
        format!("{self}. {}", self.remedy())
    }

    /// Whether the blocker is a PodDisruptionBudget, which the eviction API enforces. Only machinist enforces the other
    /// blockers.
    pub fn is_budget(&self) -> bool {
        matches!(self, Self::Budget { .. } | Self::ImpossibleBudget { .. } | Self::SeveralBudgets { .. })
    }

    pub fn is_local_volume(&self) -> bool {
        matches!(self, Self::LocalVolume(_))
    }

    /// Whether the blocker usually ends without anyone's help.
    pub fn ends_by_itself(&self) -> bool {
        matches!(self, Self::RunningJob { .. } | Self::Budget { .. })
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LocalVolume(LocalVolume { name, claim }) => {
                write!(f, "PersistentVolume {name} of the claim {claim} lives on the node")
            }
            Self::ProtectedNode { node, annotation } => write!(f, "node {node} is protected by {annotation}"),
            Self::ProtectedPod { pod, mark } => write!(f, "pod {pod} is protected by {mark}"),
            Self::PodWithoutController { pod } => write!(f, "pod {pod} has no controller that would bring it back"),
            Self::RunningJob { pod } => write!(f, "pod {pod} belongs to a Job that is still running"),
            Self::SuccessorNotReady { pod } => write!(f, "the successor of pod {pod} did not become Ready in time"),
            Self::Budget { pod, budget } => write!(f, "PodDisruptionBudget {budget} allows no eviction of pod {pod}"),
            // Gardener looks for this phrase.
            Self::ImpossibleBudget { pod, budget } => write!(
                f,
                "pod {pod} cannot be evicted: PodDisruptionBudget {budget} is misconfigured and requires zero \
                 voluntary evictions"
            ),
            Self::SeveralBudgets { pod, budgets } => {
                write!(f, "pod {pod} cannot be evicted: it has several PodDisruptionBudgets ({})", budgets.join(", "))
            }
        }
    }
}
