//! `machinist/protect`: keeping a deployment's machines when it, or its namespace, is deleted by mistake.

use std::sync::Arc;

use crate::api::gardener::{Machine, MachineDeployment, MachineSet, names};
use crate::cluster::kinds::namespace;
use crate::cluster::{Cache, Cluster, Error, Stored};
use crate::controllers::machine::Safeguard;
use crate::engine::lifecycle::Guardian;

pub fn is_protected(deployment: &Stored<MachineDeployment>) -> bool {
    deployment.annotation(names::PROTECT).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
}

pub struct Protection {
    pub cluster: Cluster,
    pub sets: Arc<Cache<Stored<MachineSet>>>,
    pub deployments: Arc<Cache<Stored<MachineDeployment>>>,
}

#[async_trait::async_trait]
impl Safeguard<Machine> for Protection {
    async fn guardian(&self, machine: &Stored<Machine>) -> Result<Guardian, Error> {
        let head = machine.parent::<MachineSet>().and_then(|set| self.sets.get(&set)?.parent::<MachineDeployment>());
        let Some(mut deployment) = head.and_then(|key| self.deployments.get(&key)) else { return Ok(Guardian::None) };
        // The Machine's deletion may have reached us before that of its deployment, or of the whole namespace.
        if is_protected(&deployment) && !deployment.deleted {
            deployment = self.deployments.refresh(deployment.key()).await?.unwrap_or(deployment);
        }
        if !is_protected(&deployment) {
            return Ok(Guardian::Consents);
        }
        let deleted = deployment.deleted
            || namespace(&self.cluster, &deployment.key().namespace).await?.deletion_timestamp.is_some();
        Ok(if deleted { Guardian::Objects { name: deployment.name().to_owned() } } else { Guardian::Consents })
    }
}
