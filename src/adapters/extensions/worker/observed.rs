//! Reads what a Worker's existing classes and deployments say.

use engine::Reason;
use engine::worker_pool::DeploymentView;
use machinist::api::extensions::names::CINDER_ZONE;
use machinist::api::gardener::names::EXHAUSTED;
use machinist::api::gardener::{Condition, MachineClass, MachineDeployment, NodeTemplate};
use machinist::cloud::ErrorKind;
use machinist::cluster::Stored;

use crate::adapters::extensions::Problem;

pub fn deployment_view(deployment: &Stored<MachineDeployment>) -> DeploymentView {
    let status = &deployment.status;
    DeploymentView {
        is_deleted: deployment.deleted,
        is_observed: status.observed_generation == deployment.generation,
        desired: deployment.spec.as_ref().ok().and_then(|spec| spec.replicas).unwrap_or(0),
        replicas: status.replicas,
        updated: status.updated_replicas,
        available: status.available_replicas,
        preserved: status.preserved_failed_replicas.unwrap_or(0),
    }
}

/// Returns the region of the class's servers.
pub fn region(class: &Stored<MachineClass>) -> Option<&str> {
    class.spec.as_ref().ok()?.provider_spec.as_ref()?.get("spec")?["region"].as_str()
}

/// Returns the zone of the deployment's servers. An unreadable deployment is an error, since its replicas are then
/// unknown and must not be taken for zero.
pub fn zone(deployment: &Stored<MachineDeployment>) -> Result<Option<String>, Problem> {
    let unreadable = |invalid| Problem::misconfigured(format!("MachineDeployment {}: {invalid}", deployment.name()));
    let template = deployment.spec.as_ref().map_err(unreadable)?.template.spec.node_template.as_ref();
    Ok(template.map(NodeTemplate::settings).unwrap_or_default().labels.get(CINDER_ZONE).cloned())
}

/// Returns the failure of the first Machine that the deployment's status lists as failed.
pub fn machine_failure(deployment: &Stored<MachineDeployment>) -> Option<Problem> {
    deployment.status.failed_machines.iter().find_map(|machine| {
        let operation = machine.last_operation.as_ref()?;
        let kind = match operation.error_code.as_deref() {
            Some(EXHAUSTED) => ErrorKind::Exhausted,
            Some("InvalidArgument") => ErrorKind::BadClass,
            Some("Unauthenticated" | "PermissionDenied") => ErrorKind::NotAuthorised,
            _ => ErrorKind::Transient,
        };
        let message = format!("Machine {}: {}", machine.name.as_deref()?, operation.description.as_deref()?);
        Some(Problem::from_stored_text(kind, message))
    })
}

/// Returns the deployment's `ReplicaFailure` condition, if it has one.
pub fn replica_failure(deployment: &Stored<MachineDeployment>) -> Option<&Condition> {
    let mut conditions = deployment.status.conditions.iter().map(|entry| &entry.condition);
    conditions.find(|condition| condition.r#type == Condition::REPLICA_FAILURE)
}

/// Translates a `ReplicaFailure` condition. The condition has no error code, but it mostly repeats why the check of the
/// deployment's class fails, so the code comes from that `class_failure`.
pub fn replica_problem(deployment: &str, condition: &Condition, class_failure: Option<Reason>) -> Problem {
    let kind = match class_failure {
        Some(Reason::BadClass) => ErrorKind::BadClass,
        Some(Reason::NotAuthorised) => ErrorKind::NotAuthorised,
        _ => ErrorKind::Transient,
    };
    let message = format!("MachineDeployment {deployment}: {}", condition.message.as_deref().unwrap_or_default());
    Problem::from_stored_text(kind, message)
}
