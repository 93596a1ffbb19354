//! What a machine's deployment has to say: whether `machinist/protect` keeps it, its part in a rollout, and who
//! is healed alongside it.

use std::sync::Arc;

use engine::lifecycle::{Cascade, DeletionGuard};
use machinist::api::gardener::{Machine, MachineDeployment, MachineSet, names};
use machinist::cluster::{Cache, Error, Key, Stored};

use super::class_edits;
use crate::controllers::family::ownership;
use crate::controllers::machine::{Role, Safeguard};
use crate::controllers::{Context, Reach};

pub fn is_protected(deployment: &Stored<MachineDeployment>) -> bool {
    deployment.is_marked(names::PROTECT)
}

pub struct Protection {
    pub context: Arc<Context>,
    pub machines: Arc<Cache<Stored<Machine>>>,
    pub sets: Arc<Cache<Stored<MachineSet>>>,
    pub deployments: Arc<Cache<Stored<MachineDeployment>>>,
}

impl Protection {
    /// The newest set of the machine's deployment.
    pub fn newest_set(&self, machine: &Stored<Machine>) -> Option<Arc<Stored<MachineSet>>> {
        let deployment =
            self.deployments.get(&self.sets.get(&machine.parent::<MachineSet>()?)?.parent::<MachineDeployment>()?)?;
        self.sets
            .find(&deployment.children())
            .into_iter()
            .max_by_key(|set| set.parsed_annotation::<u64>(names::REVISION))
    }
}

#[async_trait::async_trait]
impl Safeguard<Machine> for Protection {
    fn reach(&self, _: &Stored<Machine>) -> Reach {
        self.context.reach()
    }

    fn pool(&self, machine: &Stored<Machine>) -> Option<Key> {
        let set = machine.parent::<MachineSet>()?;
        self.sets.get(&set).and_then(|set| set.parent::<MachineDeployment>()).or(Some(set))
    }

    fn pool_consent(&self, machine: &Stored<Machine>) -> Option<bool> {
        ownership::consent(machine, &self.sets, &self.deployments)
    }

    fn is_removed_by_pool(&self, machine: &Stored<Machine>) -> bool {
        ownership::has_lost_parent(machine, &self.sets)
    }

    async fn refresh_owner(&self, machine: &Stored<Machine>) -> Result<(), Error> {
        ownership::refresh_parent(machine, &self.sets).await
    }

    fn role(&self, machine: &Stored<Machine>) -> Role {
        let Some(set) = machine.parent::<MachineSet>().and_then(|key| self.sets.get(&key)) else {
            return Role::default();
        };
        let Some(deployment) = set.parent::<MachineDeployment>().and_then(|key| self.deployments.get(&key)) else {
            return Role::default();
        };
        let is_old = |set: &Stored<MachineSet>| set.annotation(names::PREFER_NO_SCHEDULE).is_some();
        let renewing = class_edits::is_renewing(&deployment);
        let rolling = || {
            self.sets.find(&deployment.children()).iter().any(|set| is_old(set) && self.machines.any(&set.children()))
        };
        let class_hash = |class: &str| self.context.classes.hash(&machine.key().sibling(class));
        Role {
            pinned: self.context.gardener.pin_nodes && (renewing || rolling()),
            outdated: is_old(&set) || (renewing && class_edits::predates(machine, class_hash)),
            candidate: is_old(&set) && set.labels.contains_key(names::SCALE_UP_DISABLED),
        }
    }

    fn peers(&self, machine: &Stored<Machine>) -> Option<(u32, Vec<Arc<Stored<Machine>>>)> {
        let own = self.sets.get(&machine.parent::<MachineSet>()?)?;
        let (replicas, sets) = match own.parent::<MachineDeployment>().and_then(|key| self.deployments.get(&key)) {
            Some(deployment) => {
                (deployment.spec.as_ref().map(|spec| spec.replicas).ok(), self.sets.find(&deployment.children()))
            }
            None => (own.spec.as_ref().map(|spec| spec.replicas).ok(), vec![own]),
        };
        let machines = sets.iter().flat_map(|set| self.machines.find(&set.children())).collect();
        // A pool that cannot be read replaces nothing, so it is never full.
        Some((replicas.map_or(u32::MAX, Option::unwrap_or_default), machines))
    }

    async fn guard(&self, machine: &Stored<Machine>, deleted_with: Option<Cascade>) -> Result<DeletionGuard, Error> {
        let head = machine.parent::<MachineSet>().and_then(|set| self.sets.get(&set)?.parent::<MachineDeployment>());
        let Some(mut deployment) = head.and_then(|key| self.deployments.get(&key)) else {
            return Ok(DeletionGuard::None);
        };
        // The Machine's deletion may have reached us before that of its deployment.
        if is_protected(&deployment) && !deployment.deleted {
            deployment = self.deployments.refresh(deployment.key()).await?.unwrap_or(deployment);
        }
        let objects = is_protected(&deployment) && (deployment.deleted || deleted_with.is_some());
        Ok(if objects {
            DeletionGuard::Objects { name: deployment.name().to_owned() }
        } else {
            DeletionGuard::Consents
        })
    }
}
