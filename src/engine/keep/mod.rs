//! What keeps a node: the things on it that could not come back, or that their owners have protected.
//!
//! Every remover asks [`keepers`], so that no two of them can disagree.

mod blocker;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use blocker::Blocker;

/// The annotation with which a user lets a machine go together with its local volumes.
pub const DISCARD_LOCAL_VOLUMES: &str = "machinist/discard-local-volumes";

/// Why a node would be drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    /// Consolidation or the autoscaler would save its price.
    Consolidation,
    Emptiness,
    /// Expiry, drift, healing, a rollout, a lower `replicas`, or the deletion of its pool calls for it.
    Replacement,
    /// Its pods have to leave, but its VM and disks stay.
    Maintenance,
    /// The user deleted this very Node.
    NodeDeletion,
    /// The user deleted this very Machine.
    MachineDeletion,
}

impl Removal {
    fn is_of_this_very_node(self) -> bool {
        matches!(self, Self::NodeDeletion | Self::MachineDeletion)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: String,
    pub marks: Vec<Mark>,
    /// The Bound volumes that live on it, whether or not a pod uses them now.
    pub local_volumes: Vec<LocalVolume>,
    /// The user has agreed to lose them, or they are lost already.
    pub may_discard_volumes: bool,
    pub pods: Vec<Pod>,
}

/// An annotation that protects a Node or its Machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub annotation: &'static str,
    pub forbids: Forbids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forbids {
    Consolidation,
    /// Consolidation and emptiness.
    ScaleDown,
    Disruption,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalVolume {
    pub name: String,
    pub claim: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    pub controller: Controller,
    pub eviction_preference: EvictionPreference,
    pub phase: Phase,
    pub terminating: bool,
    pub ready: bool,
    pub budgets: Vec<Arc<Budget>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Controller {
    None,
    Job,
    DaemonSet,
    /// It is a static pod.
    Kubelet,
    /// Something else brings it back, such as a ReplicaSet.
    #[default]
    Other,
}

/// What a pod's annotations and labels say about evicting it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EvictionPreference {
    #[default]
    Unsaid,
    SafeToEvict,
    /// It is not to be evicted, and ends with its node.
    Skip,
    /// It is protected by this annotation or label.
    Protected(&'static str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    Pending,
    #[default]
    Running,
    Finished,
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    pub name: String,
    /// How many evictions it allows.
    pub room: u32,
    /// It allows no disruption although all of its pods are healthy.
    pub never_has_room: bool,
    /// Its policy is `AlwaysAllow`, or it has the healthy pods that it needs.
    pub lets_unready_pods_go: bool,
}

/// All that forbids the `removal`. Those that only a person can lift come first.
pub fn blockers(node: &Node, removal: Removal) -> Vec<Blocker> {
    let loses_disks = !matches!(removal, Removal::Maintenance | Removal::MachineDeletion);
    let volumes = node.local_volumes.iter().filter(|_| loses_disks && !node.may_discard_volumes);
    let marks = node.marks.iter().filter(|mark| mark.forbids.covers(removal));

    let mut blockers: Vec<Blocker> = volumes.cloned().map(Blocker::LocalVolume).collect();
    blockers.extend(marks.map(|mark| Blocker::ProtectedNode { node: node.name.clone(), annotation: mark.annotation }));
    blockers.extend(node.pods.iter().filter_map(|pod| pod.blocker(removal)));
    blockers.sort_by_key(Blocker::ends_by_itself);
    blockers
}

impl Forbids {
    fn covers(self, removal: Removal) -> bool {
        match self {
            Self::Consolidation => removal == Removal::Consolidation,
            Self::ScaleDown => matches!(removal, Removal::Consolidation | Removal::Emptiness),
            Self::Disruption => !removal.is_of_this_very_node(),
        }
    }
}

impl Pod {
    pub fn belongs_to_node(&self) -> bool {
        matches!(self.controller, Controller::DaemonSet | Controller::Kubelet)
    }

    /// Whether a drain that the manager has begun tries to evict it.
    pub fn is_evictable(&self) -> bool {
        self.blocker(Removal::Replacement).is_none_or(|blocker| blocker.is_budget())
    }

    /// This pod's part in [`keepers`].
    pub(crate) fn blocker(&self, removal: Removal) -> Option<Blocker> {
        if self.belongs_to_node() || self.terminating || self.phase == Phase::Finished {
            return None;
        }
        let pod = || self.name.clone();
        match (self.eviction_preference, self.controller) {
            (EvictionPreference::Protected(mark), _) => Some(Blocker::ProtectedPod { pod: pod(), mark }),
            (EvictionPreference::Skip, _) => None,
            _ if removal.is_of_this_very_node() => self.refusal(),
            (EvictionPreference::Unsaid, Controller::None) => Some(Blocker::PodWithoutController { pod: pod() }),
            (EvictionPreference::Unsaid, Controller::Job) => Some(Blocker::RunningJob { pod: pod() }),
            _ => self.refusal(),
        }
    }

    /// The budget from which the eviction API would take one disruption for this pod.
    pub fn charged_budget(&self) -> Option<&Budget> {
        let [budget] = self.heeded_budgets() else { return None };
        (self.ready || !budget.lets_unready_pods_go).then_some(budget)
    }

    /// The eviction API looks at no budget for a pod that does not run.
    fn heeded_budgets(&self) -> &[Arc<Budget>] {
        if self.phase == Phase::Running && !self.terminating { &self.budgets } else { &[] }
    }

    /// Why the eviction API would refuse this pod now.
    fn refusal(&self) -> Option<Blocker> {
        if let several @ [_, _, ..] = self.heeded_budgets() {
            let budgets = several.iter().map(|budget| budget.name.clone()).collect();
            return Some(Blocker::SeveralBudgets { pod: self.name.clone(), budgets });
        }
        let spent = self.charged_budget().filter(|budget| budget.room == 0)?;
        let (pod, budget) = (self.name.clone(), spent.name.clone());
        Some(if spent.never_has_room {
            Blocker::ImpossibleBudget { pod, budget }
        } else {
            Blocker::Budget { pod, budget }
        })
    }
}
