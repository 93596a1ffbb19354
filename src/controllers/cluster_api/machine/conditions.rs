//! A Machine's conditions and phase.

use engine::lifecycle::NodeView;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{Condition, Machine, MachineStatus, Reference, Severity};
use machinist::api::condition::HELD;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;
use serde_json::json;

pub const BOOTSTRAP_READY: &str = "BootstrapReady";
pub const INFRASTRUCTURE_READY: &str = "InfrastructureReady";
pub const NODE_HEALTHY: &str = "NodeHealthy";
pub const HEALTH_CHECK: &str = "HealthCheckSucceeded";
pub const OWNER_REMEDIATED: &str = "OwnerRemediated";
pub const DRAINED: &str = "DrainingSucceeded";
pub const PRE_DRAIN: &str = "PreDrainDeleteHookSucceeded";
pub const PRE_TERMINATE: &str = "PreTerminateDeleteHookSucceeded";
pub const VOLUMES_DETACHED: &str = "VolumeDetachSucceeded";

pub const RUNNING: &str = "Running";
/// The phase, and the reason of `INFRASTRUCTURE_READY` once the VM may be going by our hand.
pub const DELETING: &str = "Deleting";
pub const DELETED: &str = "Deleted";

pub fn summarise(status: &mut MachineStatus) {
    status.conditions.summarise(&[INFRASTRUCTURE_READY, BOOTSTRAP_READY, HEALTH_CHECK, OWNER_REMEDIATED, DRAINED]);
}

/// The reason and the message of what keeps the machine from getting on by itself.
pub fn failure(status: &MachineStatus) -> Option<(&str, &str)> {
    let reported = (
        status.failure_reason.as_deref().unwrap_or("MachineFailed"),
        status.failure_message.as_deref().unwrap_or_default(),
    );
    let mut bad =
        [INFRASTRUCTURE_READY, BOOTSTRAP_READY, DRAINED].into_iter().filter_map(|kind| status.conditions.get(kind));
    let stuck = status.conditions.get(HELD).or_else(|| bad.find(|condition| condition.is_bad()));
    status.has_failed().then_some(reported).or(stuck.map(Condition::reason_and_message))
}

/// Its failure, or else what it waits for.
pub fn account(status: &MachineStatus) -> Option<&str> {
    let kinds = [
        PRE_TERMINATE,
        VOLUMES_DETACHED,
        DRAINED,
        PRE_DRAIN,
        BOOTSTRAP_READY,
        INFRASTRUCTURE_READY,
        HEALTH_CHECK,
        NODE_HEALTHY,
    ];
    let open =
        kinds.into_iter().filter_map(|kind| status.conditions.get(kind)).find(|condition| condition.status != "True");
    failure(status)
        .or(open.map(Condition::reason_and_message))
        .map(|(reason, message)| if message.is_empty() { reason } else { message })
}

/// Fills in all that follows from the rest of the status, and from the Node.
pub fn complete(machine: &Stored<Machine>, status: &mut MachineStatus, node: Option<&Node>, view: NodeView) {
    status.observed_generation = machine.generation;
    if let Ok(spec) = &machine.spec {
        status.bootstrap_ready |= spec.bootstrap.config_ref.is_none() || spec.bootstrap.data_secret().is_some();
        if spec.bootstrap.config_ref.is_none() {
            status.conditions.set(Condition::holds(BOOTSTRAP_READY));
        }
        // With no cloud controller, a Node never gets a provider ID.
        let is_running = status.phase.as_deref() == Some(RUNNING);
        if let Some(node) =
            node.filter(|node| (node.provider_id.is_some() || is_running) && status.infrastructure_ready)
        {
            let (name, uid) = (node.name().into(), Some(node.id.uid.to_string()));
            status.node_ref =
                Some(Reference { api_version: "v1".into(), kind: "Node".into(), name, uid, ..Reference::default() });
            status.node_info = node.info.as_ref().map(|info| json!(info));
        }
        status.conditions.put(NODE_HEALTHY, node_healthy(status, spec.provider_id().is_some(), node, view));
    }
    summarise(status);

    let phase = match status.phase.as_deref() {
        _ if machine.deleted => DELETING,
        _ if status.has_failed() => "Failed",
        Some(RUNNING) => RUNNING,
        _ if status.infrastructure_ready => "Provisioned",
        _ if status.bootstrap_ready => "Provisioning",
        _ => "Pending",
    };
    if machine.status.phase.as_deref() != Some(phase) {
        status.last_updated = Some(Time(Timestamp::now()));
    }
    status.phase = Some(phase.into());
}

fn node_healthy(status: &MachineStatus, has_vm: bool, node: Option<&Node>, view: NodeView) -> Option<Condition> {
    let fails = |severity, reason, message: &str| Condition::fails(NODE_HEALTHY, severity, reason, message);
    let Some(node) = node else {
        return Some(match view {
            NodeView::NotExpected => return None,
            _ if !has_vm => fails(Severity::Info, "WaitingForNodeRef", ""),
            NodeView::Unseen => {
                Condition::new(NODE_HEALTHY, "Unknown", "NodeInspectionFailed", "The cluster cannot be reached.")
            }
            _ if status.node_ref.is_some() => fails(Severity::Error, "NodeNotFound", ""),
            _ => fails(Severity::Warning, "NodeProvisioning", ""),
        });
    };
    let wanted = [("Ready", "True"), ("MemoryPressure", "False"), ("DiskPressure", "False"), ("PIDPressure", "False")];
    let found = wanted.iter().filter_map(|(kind, good)| {
        Some((kind, good, node.status_of(kind).or((*kind == "Ready").then_some("Unknown"))?))
    });
    let bad: Vec<String> = found
        .clone()
        .filter(|(_, good, status)| status != *good)
        .map(|(kind, _, status)| format!("{kind} is {status}"))
        .collect();
    let message = format!("Node condition {}.", bad.join(", "));
    Some(match found.clone().all(|(.., status)| status == "Unknown") {
        _ if bad.is_empty() => Condition::holds(NODE_HEALTHY),
        true => Condition::new(NODE_HEALTHY, "Unknown", "NodeConditionsFailed", &message),
        false => fails(Severity::Warning, "NodeConditionsFailed", &message),
    })
}
