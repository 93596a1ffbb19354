//! What blocks a node's removal: the things on the node that could not come back, or that their owners have protected.
//!
//! Everything that removes nodes calls [`blockers`], so that no two removers can disagree.

mod blocker;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use blocker::Blocker;

/// The annotation with which a user lets a machine go together with its local volumes.
pub const DISCARD_LOCAL_VOLUMES: &str = "machinist/discard-local-volumes";

/// Why a node would be drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    /// Consolidation or the autoscaler would remove the node to save its cost.
    Consolidation,
    Emptiness,
    /// Expiry, drift, healing, a rollout, a lower `replicas`, or the deletion of the node's pool calls for the removal.
    Replacement,
    /// The node's pods have to leave, but its VM and disks stay.
    Maintenance,
    /// The user deleted this specific Node.
    NodeDeletion,
    /// The user deleted this specific Machine.
    MachineDeletion,
}

impl Removal {
    fn is_explicit_deletion(self) -> bool {
        matches!(self, Self::NodeDeletion | Self::MachineDeletion)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: String,
    pub marks: Vec<Mark>,
    /// The Bound PersistentVolumes that live on the node, whether or not a pod uses them now.
    pub local_volumes: Vec<LocalVolume>,
    /// The user has agreed to lose the local volumes, or they are lost already.
    pub may_discard_volumes: bool,
    pub pods: Vec<Pod>,
}

/// An annotation that protects a Node or its Machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub annotation: &'static str,
    pub forbids: Forbids,
}

/// The removals that a protecting annotation forbids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forbids {
    Consolidation,
    /// Both consolidation and the removal of an empty node are forbidden.
    ScaleDown,
    /// Every removal is forbidden, unless the user deletes the Node or its Machine.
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
    pub succession: Succession,
}

/// When the drain in question starts a pod's successor. See [`crate::successor_first`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Succession {
    #[default]
    AfterEviction,
    MayStartFirst,
    Started,
    /// The successor was started first, and did not become Ready.
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Controller {
    None,
    Job,
    DaemonSet,
    /// The pod is a static pod.
    Kubelet,
    /// Another controller, such as a ReplicaSet, recreates the pod.
    #[default]
    Other,
}

/// What a pod's annotations and labels say about evicting it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EvictionPreference {
    #[default]
    Unspecified,
    SafeToEvict,
    /// The pod is not evicted, and ends with its node.
    Skip,
    /// The pod is protected by this annotation or label.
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
    /// How many evictions the budget allows now.
    pub room: u32,
    /// The budget allows no disruption although all of its pods are healthy.
    pub never_has_room: bool,
    /// The budget's `unhealthyPodEvictionPolicy` is `AlwaysAllow`, or the budget has the healthy pods that it needs.
    pub lets_unready_pods_go: bool,
    /// The budget asks for a number of healthy pods and has them, so one more would give it room. A `maxUnavailable`
    /// above 0 does not, since it limits how fast pods go.
    pub yields_to_surge: bool,
    /// The budget is `maxUnavailable: 0` or `minAvailable: 100%`, with which its owner asks to be asked first.
    pub asks_first: bool,
}

/// Returns everything that blocks the `removal` of the node. Blockers that only a person can lift come first.
pub fn blockers(node: &Node, removal: Removal) -> Vec<Blocker> {
    let loses_disks = !matches!(removal, Removal::Maintenance | Removal::MachineDeletion);
    let mut blockers = Vec::new();
    if loses_disks && !node.may_discard_volumes {
        blockers.extend(node.local_volumes.iter().cloned().map(Blocker::LocalVolume));
    }
    let marks = node.marks.iter().filter(|mark| mark.forbids.covers(removal));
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
            Self::Disruption => !removal.is_explicit_deletion(),
        }
    }
}

impl Pod {
    pub fn belongs_to_node(&self) -> bool {
        matches!(self.controller, Controller::DaemonSet | Controller::Kubelet)
    }

    /// Whether a drain that the manager itself has begun tries to evict the pod.
    pub fn is_evictable(&self) -> bool {
        self.blocker(Removal::Replacement).is_none_or(|blocker| blocker.is_budget())
    }

    /// Whether a drain would wait for the pod until a person does something.
    pub fn needs_intervention(&self) -> bool {
        self.blocker(Removal::Replacement).is_some_and(|blocker| !blocker.ends_by_itself())
    }

    /// Returns the blocker that this pod contributes to [`blockers`], if any.
    pub(crate) fn blocker(&self, removal: Removal) -> Option<Blocker> {
        if self.belongs_to_node() || self.terminating || self.phase == Phase::Finished {
            return None;
        }
        let pod = || self.name.clone();
        match (self.eviction_preference, self.controller) {
            (EvictionPreference::Protected(mark), _) => Some(Blocker::ProtectedPod { pod: pod(), mark }),
            (EvictionPreference::Skip, _) => None,
            _ if removal.is_explicit_deletion() => self.budget_blocker(),
            (EvictionPreference::Unspecified, Controller::None) => Some(Blocker::PodWithoutController { pod: pod() }),
            (EvictionPreference::Unspecified, Controller::Job) => Some(Blocker::RunningJob { pod: pod() }),
            _ if self.succession == Succession::Failed && removal == Removal::Consolidation => {
                Some(Blocker::SuccessorNotReady { pod: pod() })
            }
            _ => self.budget_blocker(),
        }
    }

    /// Returns the budget from which the pod's eviction would take one disruption that no successor has made up for.
    pub fn charged_budget(&self) -> Option<&Budget> {
        let [budget] = self.enforced_budgets() else { return None };
        let is_paid_by_successor = match self.succession {
            Succession::MayStartFirst => budget.yields_to_surge,
            Succession::Started => true,
            Succession::AfterEviction | Succession::Failed => false,
        };
        ((self.ready || !budget.lets_unready_pods_go) && !is_paid_by_successor).then_some(budget)
    }

    /// Returns the budgets that the eviction API checks for this pod. It checks none for a pod that is not running.
    fn enforced_budgets(&self) -> &[Arc<Budget>] {
        if self.phase == Phase::Running && !self.terminating { &self.budgets } else { &[] }
    }

    /// Returns the blocker for which the eviction API would refuse to evict this pod now, if any.
    fn budget_blocker(&self) -> Option<Blocker> {
        if let several @ [_, _, ..] = self.enforced_budgets() {
            let budgets = several.iter().map(|budget| budget.name.clone()).collect();
            return Some(Blocker::SeveralBudgets { pod: self.name.clone(), budgets });
        }
        let exhausted = self.charged_budget().filter(|budget| budget.room == 0)?;
        let pod = self.name.clone();
        let budget = exhausted.name.clone();
        Some(if exhausted.never_has_room {
            Blocker::ImpossibleBudget { pod, budget }
        } else {
            Blocker::Budget { pod, budget }
        })
    }
}
