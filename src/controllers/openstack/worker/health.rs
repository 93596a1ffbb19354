//! What a Worker's deployments say of themselves.

use std::sync::Arc;

use crate::api::gardener::{Condition, MachineDeployment};
use crate::cloud::ErrorKind;
use crate::cluster::Stored;
use crate::controllers::openstack::problem::Problem;

/// What is still awaited, or `None` if all have rolled out.
///
/// While the Worker is `steady`, only a new rollout or a failure counts: an autoscaler's doings are no operation.
pub fn judge(deployments: &[Arc<Stored<MachineDeployment>>], steady: bool) -> Result<Option<String>, Problem> {
    first_failure(deployments)?;
    let is_done = |deployment: &Stored<MachineDeployment>| {
        let (status, spec) = (&deployment.status, deployment.spec.as_ref().ok());
        let replicas = spec.and_then(|spec| spec.replicas).unwrap_or(0);
        let at_rest = status.observed_generation == deployment.generation
            && [status.replicas, status.available_replicas] == [replicas; 2];
        !deployment.deleted && status.updated_replicas == status.replicas && (at_rest || steady)
    };
    let waiting: Vec<&str> =
        deployments.iter().filter(|deployment| !is_done(deployment)).map(|deployment| deployment.name()).collect();
    Ok((!waiting.is_empty())
        .then(|| format!("Waiting until these MachineDeployments have rolled out: {}", waiting.join(", "))))
}

pub fn first_failure(deployments: &[Arc<Stored<MachineDeployment>>]) -> Result<(), Problem> {
    deployments.iter().find_map(|deployment| failure(deployment)).map_or(Ok(()), Err)
}

/// A status about an earlier spec may show what has since been put right.
fn failure(deployment: &Stored<MachineDeployment>) -> Option<Problem> {
    let status = Some(&deployment.status).filter(|status| status.observed_generation == deployment.generation)?;
    let of_machine = status.failed_machines.iter().find_map(|machine| {
        let operation = machine.last_operation.as_ref()?;
        let kind = match operation.error_code.as_deref() {
            Some("ResourceExhausted") => ErrorKind::Exhausted,
            Some("InvalidArgument") => ErrorKind::BadClass,
            Some("Unauthenticated" | "PermissionDenied") => ErrorKind::NotAuthorised,
            _ => ErrorKind::Passing,
        };
        Some((kind, format!("Machine {}: {}", machine.name.as_deref()?, operation.description.as_deref()?)))
    });
    let of_deployment = || {
        let mut conditions = status.conditions.iter().map(|entry| &entry.condition);
        let failure = conditions.find(|condition| condition.r#type == Condition::REPLICA_FAILURE)?;
        Some((ErrorKind::Passing, format!("MachineDeployment {}: {}", deployment.name(), failure.message.as_deref()?)))
    };
    of_machine.or_else(of_deployment).map(|(kind, message)| Problem::of_kind(kind, message))
}
