//! Reading and writing a Machine's conditions and phase.

use engine::Reason;
use engine::drain::Wait;
use engine::lifecycle::deletion::{DrainProgress, Hook};
use engine::lifecycle::{NodeView, Note, Progress, Stage};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{Condition, HELD, Machine, MachineStatus, Reference, Severity, names, truncated};
use machinist::api::names as own;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;
use serde_json::json;

use super::machine::{has_external_provider, hooks};
use crate::fleet::machine::{Hold, MachineReport, ObservedMachine};

// The types of the conditions.
pub const BOOTSTRAP_READY: &str = "BootstrapReady";
pub const INFRASTRUCTURE_READY: &str = "InfrastructureReady";
pub const NODE_HEALTHY: &str = "NodeHealthy";
pub const HEALTH_CHECK: &str = "HealthCheckSucceeded";
pub const OWNER_REMEDIATED: &str = "OwnerRemediated";
const DRAINED: &str = "DrainingSucceeded";
const PRE_DRAIN: &str = "PreDrainDeleteHookSucceeded";
const PRE_TERMINATE: &str = "PreTerminateDeleteHookSucceeded";
const VOLUMES_DETACHED: &str = "VolumeDetachSucceeded";

const RUNNING: &str = "Running";
const FAILED: &str = "Failed";
/// This is a phase. With [`DELETED`], it is also a reason of `InfrastructureReady` which says that the drain is over.
pub const DELETING: &str = "Deleting";
pub const DELETED: &str = "Deleted";
pub const NODE_NOT_FOUND: &str = "NodeNotFound";

/// Upstream's CRD takes no longer failure reason or message.
const MAX_FAILURE_LENGTH: usize = 10_240;

pub fn read(machine: &Stored<Machine>) -> ObservedMachine<'_> {
    let status = &machine.status;
    let conditions = &status.conditions;
    let is_external = has_external_provider(machine);
    let held = conditions.get(HELD);
    let rival =
        machine.annotation(own::OTHER_CONTROLLER).map(|message| Hold { reason: Reason::OtherController, message });
    let (stage, since) = stage(machine);
    // A machine that had failed long before its deletion has only just begun to leave.
    let is_leaving = status.phase.as_deref() == Some(if machine.deleted { DELETING } else { FAILED });
    let volume_wait =
        status.deletion.as_ref().and_then(|deletion| deletion.wait_for_node_volume_detach_start_time.as_ref());
    ObservedMachine {
        progress: Progress { stage, since, held_since: held.and_then(Condition::since) },
        leaving_since: status.last_updated.as_ref().filter(|_| is_leaving).map(|time| time.0),
        drain: DrainProgress {
            pods_evicted: conditions.is(DRAINED, "True"),
            volumes_awaited_since: volume_wait.map(|time| time.0).or_else(|| conditions.get(VOLUMES_DETACHED)?.since()),
            is_complete: conditions.is(VOLUMES_DETACHED, "True"),
        },
        failing: !is_external && conditions.get(INFRASTRUCTURE_READY).is_some_and(Condition::is_bad),
        awaits_remediation: conditions.is(OWNER_REMEDIATED, "False"),
        hold: rival.or(held.map(|held| Hold::stored(held.reason_and_message()))),
        provider_id: machine.spec.as_ref().ok().and_then(|spec| spec.provider_id()),
        node_name: status.hostname().filter(|_| !is_external),
        last_node_name: status.node_ref.as_ref().map(|node| node.name.as_str()),
        has_registered: status.node_ref.is_some(),
        driver_state: machine.annotation(own::DRIVER_STATE),
        ..ObservedMachine::default()
    }
}

/// Returns the stage, and when it began.
fn stage(machine: &Stored<Machine>) -> (Stage, Option<Timestamp>) {
    let status = &machine.status;
    let phase_began = status.last_updated.as_ref().map(|time| time.0);
    match (status.conditions.get(INFRASTRUCTURE_READY), status.conditions.get(DRAINED)) {
        (Some(vm), _) if machine.deleted && [DELETING, DELETED].contains(&vm.reason_and_message().0) => {
            (Stage::Deleting, vm.since())
        }
        (_, Some(drain)) if machine.deleted => {
            let started = status.deletion.as_ref().and_then(|deletion| deletion.node_drain_start_time.as_ref());
            (Stage::Draining, started.map(|time| time.0).or(drain.since()))
        }
        _ if status.has_failed() => (Stage::Failed, phase_began),
        _ if !status.infrastructure_ready => (Stage::Creating, phase_began),
        _ if status.phase.as_deref() == Some(RUNNING) || (machine.deleted && status.node_ref.is_some()) => {
            (Stage::Running, phase_began)
        }
        _ => (Stage::Joining, phase_began),
    }
}

/// Returns the reason and the message of what keeps the machine from getting on by itself.
pub fn failure(status: &MachineStatus) -> Option<(&str, &str)> {
    if status.has_failed() {
        return Some((
            status.failure_reason.as_deref().unwrap_or("MachineFailed"),
            status.failure_message.as_deref().unwrap_or_default(),
        ));
    }
    let mut steps =
        [INFRASTRUCTURE_READY, BOOTSTRAP_READY, DRAINED].into_iter().filter_map(|kind| status.conditions.get(kind));
    status
        .conditions
        .get(HELD)
        .or_else(|| steps.find(|condition| condition.is_bad()))
        .map(Condition::reason_and_message)
}

/// Returns the machine's failure, or else what it waits for.
pub fn message(status: &MachineStatus) -> Option<&str> {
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
    let awaited =
        kinds.into_iter().filter_map(|kind| status.conditions.get(kind)).find(|condition| condition.status != "True");
    let (reason, message) = failure(status).or(awaited.map(Condition::reason_and_message))?;
    Some(if message.is_empty() { reason } else { message })
}

pub fn summarise(status: &mut MachineStatus) {
    status.conditions.summarise(&[INFRASTRUCTURE_READY, BOOTSTRAP_READY, HEALTH_CHECK, OWNER_REMEDIATED, DRAINED]);
}

pub fn updated(
    machine: &Stored<Machine>,
    report: &MachineReport,
    node: Option<&Node>,
    view: NodeView,
    now: Timestamp,
) -> MachineStatus {
    let mut status = machine.status.clone();
    if let Some(addresses) = &report.addresses {
        status.addresses.clone_from(addresses);
    }
    for condition in &report.provider_conditions {
        status.conditions.set(condition.clone());
    }
    if let Some(failure) = &report.terminal_failure {
        // The message is never left out, since the Cluster Autoscaler goes by that.
        status.failure_reason = truncated(&failure.reason, MAX_FAILURE_LENGTH);
        status.failure_message = truncated(&failure.message, MAX_FAILURE_LENGTH);
    }
    if let Some((progress, wait)) = &report.drain {
        write_drain(&mut status, *progress, wait.as_ref());
    }
    if let Some((progress, note)) = &report.progress {
        write_progress(machine, &mut status, *progress, note);
    }
    if machine.deleted {
        write_hooks(machine, &mut status, report);
    }
    write_node(machine, &mut status, node, view);
    summarise(&mut status);
    write_phase(machine, &mut status, now);
    status.observed_generation = machine.generation;
    status
}

/// Writes a drain that has come past the eviction of its pods.
fn write_drain(status: &mut MachineStatus, progress: DrainProgress, wait: Option<&Wait>) {
    status.conditions.set(Condition::holds(DRAINED));
    status.conditions.report_drain_wait(wait);
    if let Some(since) = progress.volumes_awaited_since {
        status.deletion.get_or_insert_default().wait_for_node_volume_detach_start_time.get_or_insert(Time(since));
    }
    status.conditions.set(if progress.is_complete {
        Condition::holds(VOLUMES_DETACHED)
    } else {
        let message = wait.map_or("DaemonSets' pods are ending".into(), ToString::to_string);
        Condition::fails(VOLUMES_DETACHED, Severity::Info, "WaitingForVolumeDetach", &message)
    });
}

fn write_progress(machine: &Stored<Machine>, status: &mut MachineStatus, progress: Progress, note: &Note) {
    let severity = if note.is_failure() { Severity::Warning } else { Severity::Info };
    let fails = |kind, reason| Condition::fails(kind, severity, reason, &note.to_string());
    status.conditions.report_obstacles(progress, note);
    status.infrastructure_ready |= matches!(progress.stage, Stage::Joining | Stage::Running);
    if progress.stage == Stage::Running {
        status.phase = Some(RUNNING.into());
    }
    let condition = match (progress.stage, note) {
        (Stage::Deleting, _) => fails(INFRASTRUCTURE_READY, DELETING),
        (Stage::Draining, _) if status.conditions.is(DRAINED, "True") => return,
        (Stage::Draining, _) => {
            status.deletion.get_or_insert_default().node_drain_start_time = progress.since.map(Time);
            fails(DRAINED, if note.is_failure() { "DrainingFailed" } else { "Draining" })
        }
        // `InfrastructureReady` then mirrors the provider's own condition.
        _ if has_external_provider(machine) => return,
        (Stage::Creating, Note::Trouble(trouble)) => fails(INFRASTRUCTURE_READY, trouble.reason.as_str()),
        (Stage::Creating, _) => fails(INFRASTRUCTURE_READY, "WaitingForInfrastructure"),
        (_, Note::Trouble(trouble)) if !trouble.holds() => fails(INFRASTRUCTURE_READY, trouble.reason.as_str()),
        (Stage::Joining | Stage::Running, _) => Condition::holds(INFRASTRUCTURE_READY),
        _ => return,
    };
    status.conditions.set(condition);
}

/// A hook's condition is False while the deletion waits for that hook, and True once it has passed the hook.
fn write_hooks(machine: &Stored<Machine>, status: &mut MachineStatus, report: &MachineReport) {
    let stage = report.progress.as_ref().map(|(progress, _)| progress.stage);
    for (hook, prefix, kind, stage_after) in [
        (Hook::PreDrain, names::PRE_DRAIN_HOOK, PRE_DRAIN, Stage::Draining),
        (Hook::PreTerminate, names::PRE_TERMINATE_HOOK, PRE_TERMINATE, Stage::Deleting),
    ] {
        let annotations = hooks(machine, prefix).join(", ");
        if report.awaited_hook == Some(hook) {
            let message = format!("Waiting until these annotations are removed: {annotations}");
            status.conditions.set(Condition::fails(kind, Severity::Info, "WaitingExternalHook", &message));
            status.conditions.remove(HELD);
        } else if annotations.is_empty() && (stage == Some(stage_after) || status.conditions.get(kind).is_some()) {
            status.conditions.set(Condition::holds(kind));
        }
    }
}

fn write_node(machine: &Stored<Machine>, status: &mut MachineStatus, node: Option<&Node>, view: NodeView) {
    let Ok(spec) = &machine.spec else { return };
    status.bootstrap_ready |= spec.bootstrap.config_ref.is_none() || spec.bootstrap.data_secret().is_some();
    if spec.bootstrap.config_ref.is_none() {
        status.conditions.set(Condition::holds(BOOTSTRAP_READY));
    }
    // Without a cloud controller a Node never gets a provider ID, so a machine that runs needs none.
    let is_running = status.phase.as_deref() == Some(RUNNING);
    if let Some(node) = node.filter(|node| status.infrastructure_ready && (node.provider_id.is_some() || is_running)) {
        status.node_ref = Some(Reference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: node.name().into(),
            uid: Some(node.id.uid.to_string()),
            ..Reference::default()
        });
        status.node_info = node.info.as_ref().map(|info| json!(info));
    }
    let fails = |severity, reason| Some(Condition::fails(NODE_HEALTHY, severity, reason, ""));
    let node_healthy = match (node, view) {
        (Some(node), _) => Some(node_health(node)),
        (None, NodeView::NotExpected) => None,
        (None, _) if spec.provider_id().is_none() => fails(Severity::Info, "WaitingForNodeRef"),
        (None, NodeView::Unseen) => {
            Some(Condition::new(NODE_HEALTHY, "Unknown", "NodeInspectionFailed", "The cluster cannot be reached."))
        }
        (None, _) if status.node_ref.is_some() => fails(Severity::Error, NODE_NOT_FOUND),
        (None, _) => fails(Severity::Warning, "NodeProvisioning"),
    };
    status.conditions.put(NODE_HEALTHY, node_healthy);
}

fn node_health(node: &Node) -> Condition {
    let mut statuses = vec![("Ready", "True", node.status_of("Ready").unwrap_or("Unknown"))];
    for pressure in ["MemoryPressure", "DiskPressure", "PIDPressure"] {
        statuses.extend(node.status_of(pressure).map(|status| (pressure, "False", status)));
    }
    let bad = statuses.iter().filter(|(_, good, status)| status != good);
    let bad = bad.map(|(kind, _, status)| format!("{kind} is {status}")).join(", ");
    let message = format!("Node condition {bad}.");
    if bad.is_empty() {
        Condition::holds(NODE_HEALTHY)
    } else if statuses.iter().all(|(.., status)| *status == "Unknown") {
        Condition::new(NODE_HEALTHY, "Unknown", "NodeConditionsFailed", &message)
    } else {
        Condition::fails(NODE_HEALTHY, Severity::Warning, "NodeConditionsFailed", &message)
    }
}

fn write_phase(machine: &Stored<Machine>, status: &mut MachineStatus, now: Timestamp) {
    let phase = match status.phase.as_deref() {
        _ if machine.deleted => DELETING,
        _ if status.has_failed() => FAILED,
        Some(RUNNING) => RUNNING,
        _ if status.infrastructure_ready => "Provisioned",
        _ if status.bootstrap_ready => "Provisioning",
        _ => "Pending",
    };
    if machine.status.phase.as_deref() != Some(phase) {
        status.last_updated = Some(Time(now));
    }
    status.phase = Some(phase.into());
}
