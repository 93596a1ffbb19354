//! What a Worker's deployments say of themselves.

use std::sync::Arc;

use engine::Reason;
use machinist::api::gardener::names::EXHAUSTED;
use machinist::api::gardener::{Condition, MachineDeployment};
use machinist::cloud::ErrorKind;
use machinist::cluster::Stored;

use crate::controllers::Classes;
use crate::controllers::openstack::problem::Problem;

type Deployment = Arc<Stored<MachineDeployment>>;

/// What is still awaited, or `None` if all have rolled out.
///
/// While the Worker is `steady`, only a new rollout counts: an autoscaler's doings are no operation.
pub fn awaited(deployments: &[Deployment], steady: bool) -> Option<String> {
    let is_done = |deployment: &Deployment| {
        let (status, spec) = (&deployment.status, deployment.spec.as_ref().ok());
        let replicas = spec.and_then(|spec| spec.replicas).unwrap_or(0);
        let at_rest = status.observed_generation == deployment.generation
            && [status.replicas, status.available_replicas + status.preserved_failed_replicas.unwrap_or(0)]
                == [replicas; 2];
        !deployment.deleted && status.updated_replicas == status.replicas && (at_rest || steady)
    };
    let waiting: Vec<&str> =
        deployments.iter().filter(|deployment| !is_done(deployment)).map(|deployment| deployment.name()).collect();
    (!waiting.is_empty())
        .then(|| format!("Waiting until these MachineDeployments have rolled out: {}", waiting.join(", ")))
}

/// Fails with the first failure of a Machine or a deployment.
pub(crate) async fn ensure_sound(deployments: &[Deployment], classes: &Classes) -> Result<(), Problem> {
    // A status about an earlier spec may show what has since been put right.
    for deployment in deployments.iter().filter(|each| each.status.observed_generation == each.generation) {
        if let Some(problem) = failure_of_a_machine(deployment) {
            return Err(problem);
        }
        let mut conditions = deployment.status.conditions.iter().map(|entry| &entry.condition);
        if let Some(failure) = conditions.find(|condition| condition.r#type == Condition::REPLICA_FAILURE) {
            let message =
                format!("MachineDeployment {}: {}", deployment.name(), failure.message.as_deref().unwrap_or_default());
            return Err(Problem::of_kind(kind_of_failure(deployment, classes).await, message));
        }
    }
    Ok(())
}

fn failure_of_a_machine(deployment: &Deployment) -> Option<Problem> {
    deployment.status.failed_machines.iter().find_map(|machine| {
        let operation = machine.last_operation.as_ref()?;
        let kind = match operation.error_code.as_deref() {
            Some(EXHAUSTED) => ErrorKind::Exhausted,
            Some("InvalidArgument") => ErrorKind::BadClass,
            Some("Unauthenticated" | "PermissionDenied") => ErrorKind::NotAuthorised,
            _ => ErrorKind::Passing,
        };
        Some(Problem::of_kind(
            kind,
            format!("Machine {}: {}", machine.name.as_deref()?, operation.description.as_deref()?),
        ))
    })
}

/// A deployment's condition has no code. Mostly it repeats what the check of its class says, which has.
async fn kind_of_failure(deployment: &Deployment, classes: &Classes) -> ErrorKind {
    let Ok(spec) = &deployment.spec else { return ErrorKind::BadClass };
    match classes
        .check(&deployment.key().sibling(spec.template.spec.class_name()))
        .await
        .map_err(|trouble| trouble.reason)
    {
        Err(Reason::BadClass) => ErrorKind::BadClass,
        Err(Reason::NotAuthorised) => ErrorKind::NotAuthorised,
        _ => ErrorKind::Passing,
    }
}
