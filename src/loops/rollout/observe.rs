//! A deployment's rollout at one moment, and the sizes that the engine gives its sets. `inspect` previews with these.

use std::sync::Arc;

use engine::rollout::sizes::{self, Sizes};
use engine::rollout::{Bounds, SetView, history};
use jiff::Timestamp;
use machinist::api::Invalid;

use super::ownership;
use super::split_set::{self, SplitSet};
use crate::fleet::deployment::{ClassEdit, Deployment, DeploymentSets, DeploymentSpec, Deployments, MachineSet};
use crate::fleet::{ORPHAN_FINALIZER, ServedApi};

pub struct Rollout {
    pub deployment: Arc<dyn Deployment>,
    /// This is `None` if the deployment cannot be read.
    pub spec: Option<DeploymentSpec>,
    /// This is the default for a deployment that has no count, and 0 if that cannot be worked out.
    pub replicas: u32,
    pub sets: DeploymentSets,
    /// The set whose template a pending rollback is about to give the deployment.
    pub rollback_target: Option<Arc<dyn MachineSet>>,
    /// How many machines are in sets that the deployment is about to release. Those are not among the `sets`.
    pub released_machines: usize,
    /// This is there if some machines of the current set predate an edit of their class.
    pub class_edit: Option<ClassEdit>,
    /// The two parts of the current set, while some of its machines are being replaced.
    pub split: Option<SplitSet>,
    /// Why no set may be resized until someone edits something.
    pub invalid: Option<Invalid>,
}

/// Returns the count that the deployment has, or else is to be given.
pub fn replicas_or_default(caches: &Deployments, deployment: &dyn Deployment) -> Result<u32, Invalid> {
    match deployment.replicas() {
        Some(replicas) => Ok(replicas),
        None => deployment.default_replicas(caches.kind.annotations.former_replicas(&caches.sets_of(deployment))),
    }
}

/// Returns the set with this `revision`, where 0 is the one before the newest.
pub fn set_of_revision(
    caches: &Deployments,
    deployment: &dyn Deployment,
    revision: u64,
) -> Option<Arc<dyn MachineSet>> {
    let mut sets = caches.sets_of(deployment);
    let revisions: Vec<u64> = sets.iter().map(|set| caches.revision_of(set)).collect();
    Some(sets.swap_remove(history::rollback_target(revision, &revisions)?)).filter(|set| set.invalid().is_none())
}

/// Whether a deleted deployment keeps its machines for its protection. Orphaning its sets keeps them anyway.
pub fn keeps_machines(deployment: &dyn Deployment) -> bool {
    deployment.deleted && deployment.is_protected() && !deployment.has_finalizer(ORPHAN_FINALIZER)
}

impl Rollout {
    pub fn observe(api: &ServedApi, caches: &Deployments, deployment: Arc<dyn Deployment>, now: Timestamp) -> Self {
        let spec = deployment.spec().ok();
        let rollback = spec.as_ref().filter(|spec| !spec.paused).and_then(|spec| spec.rollback_to);
        let rollback_target = rollback.and_then(|revision| set_of_revision(caches, &*deployment, revision));
        let identity =
            rollback_target.as_ref().map_or_else(|| deployment.template_identity(), |set| set.template_identity());
        let restarted = spec.as_ref().and_then(|spec| spec.rollout_after).filter(|&time| time <= now);

        let is_released =
            |set: &Arc<dyn MachineSet>| caches.kind.releases_children && ownership::is_unselected(&*deployment, set);
        let (released, own): (Vec<_>, Vec<_>) = caches.sets_of(&deployment).into_iter().partition(is_released);
        let sets = DeploymentSets::observe(api, caches, own, identity.as_deref(), restarted, now);
        let split =
            sets.current.as_ref().and_then(|current| SplitSet::of(api, &*deployment, current, &sets.old_views()));
        let class_edit = sets
            .current
            .as_ref()
            .and_then(|current| split_set::class_edit(&api.context.classes, current, split.as_ref()));
        let replicas = replicas_or_default(caches, &*deployment);
        let lacks_nodes = spec.as_ref().is_some_and(|spec| spec.strategy.is_in_place())
            && !api.context.settings.machines_join_cluster
            && !sets.old_views().iter().all(SetView::is_empty);
        let invalid = [
            deployment.invalid().cloned(),
            replicas.clone().err(),
            sets.ensure_readable().err(),
            lacks_nodes.then(|| {
                Invalid::new("spec.strategy.type", "InPlaceUpdate needs Nodes, and the manager has no target cluster")
            }),
        ];
        Self {
            replicas: replicas.unwrap_or(0),
            released_machines: released.iter().map(|set| caches.machines.count_where(&set.children())).sum(),

            invalid: invalid.into_iter().flatten().next(),
            deployment,
            spec,
            sets,
            rollback_target,
            class_edit,
            split,
        }
    }

    pub fn bounds(&self) -> Option<Bounds> {
        Some(self.spec.as_ref()?.strategy.bounds(self.deployment.replicas()?))
    }

    /// Returns the machines that are as the deployment wants them, as one set.
    pub fn up_to_date(&self) -> Option<SetView> {
        self.split.as_ref().map(|split| &split.fresh).or(self.sets.current.as_ref()).map(|set| set.view)
    }

    /// Decides each set's size. An `obstacle` says why no new machine can be made, and keeps old ones from going.
    pub fn sizes(&self, spec: &DeploymentSpec, obstacle: Option<&str>) -> Sizes {
        let mut sizes = sizes::plan(&sizes::Rollout {
            replicas: self.replicas,
            strategy: spec.strategy,
            paused: spec.paused,
            obstacle,
            current: self.sets.current.as_ref().map(|current| current.view),
            old: &self.sets.old_views(),
        });
        if let Some(split) = self.split.as_ref() {
            sizes.wait = split.sizes(spec.strategy, self.replicas, obstacle).wait;
        }
        sizes
    }
}
