//! Reading and writing a Machine's status.

use engine::Reason;
use engine::lifecycle::deletion::DrainProgress;
use engine::lifecycle::{NodeView, Note, Progress, Stage};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{
    Condition, CrdSchema, DRAIN_BLOCKED, DeletionTimes, FAILED, HELD, Machine, MachineStatus, Reference, Severity,
    truncated,
};
use machinist::api::names as own;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Stored, patch};
use serde_json::{Value, json};

use super::conditions::{
    self, DELETING, DOES_NOT_EXIST, INFRASTRUCTURE_READY, NOT_READY, OWNER_REMEDIATED, PAUSED, UP_TO_DATE, flag,
};
use super::machine::{has_external_provider, is_updated_by_upstream};
use super::machine_readiness::{self, HEALTH_CHECK, NODE_HEALTHY};
use super::{CapiMachine, machine_deletion, v1beta1};
use crate::fleet::machine::{Hold, MachineReport, ObservedMachine, TerminalFailure};

pub const BOOTSTRAP_CONFIG_READY: &str = "BootstrapConfigReady";

const RUNNING: &str = "Running";
/// Upstream's CRD takes no longer failure reason or message.
const MAX_FAILURE_LENGTH: usize = 10_240;

/// With `has_upstream`, what we wrote before a hand-back is out of date, and so is ignored.
pub fn read(machine: &Stored<Machine>, has_upstream: bool) -> ObservedMachine<'_> {
    let status = &machine.status;
    let conditions = &status.conditions;
    let is_external = has_external_provider(machine);
    let held = conditions.get(HELD).filter(|_| !has_upstream);
    let rival = machine.annotation(own::OTHER_CONTROLLER).filter(|_| !has_upstream);
    let rival = rival.map(|message| Hold { reason: Reason::OtherController, message });
    let (stage, since) = stage(machine);
    // A machine that had failed long before its deletion has only just begun to leave.
    let is_leaving = status.phase.as_deref() == Some(if machine.deleted { DELETING } else { FAILED });
    ObservedMachine {
        progress: Progress { stage, since, held_since: held.and_then(Condition::since) },
        leaving_since: status.last_updated.as_ref().filter(|_| is_leaving).map(|time| time.0),
        drain: if machine.deleted { machine_deletion::drain_progress(status) } else { DrainProgress::default() },
        failing: !is_external && conditions.get(INFRASTRUCTURE_READY).is_some_and(|vm| is_failure(vm, false)),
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

/// Upstream has the phase `Updating` for a Machine that runs, and is being updated in place.
pub fn is_running(status: &MachineStatus) -> bool {
    matches!(status.phase.as_deref(), Some(RUNNING | "Updating"))
}

/// Returns the stage, and when it began.
fn stage(machine: &Stored<Machine>) -> (Stage, Option<Timestamp>) {
    let status = &machine.status;
    if let Some(leaving) = machine.deleted.then(|| machine_deletion::stage(status)).flatten() {
        return leaving;
    }
    let stage = if status.has_failed() {
        Stage::Failed
    } else if !status.has_vm() {
        Stage::Creating
    } else if is_running(status) || (machine.deleted && status.node_ref.is_some()) {
        Stage::Running
    } else {
        Stage::Joining
    };
    (stage, status.last_updated.as_ref().map(|time| time.0))
}

/// Whether the condition reports a failure rather than a wait. v1beta2 has no severities, so there the reason has to
/// tell, which for a condition that `is_mirrored` is a provider's own word.
pub fn is_failure(condition: &Condition, is_mirrored: bool) -> bool {
    let reason = condition.reason_and_message().0;
    match condition.severity {
        Some(_) => condition.is_bad(),
        None if condition.status != "False" => false,
        None if is_mirrored => ["Fail", "Error", "Invalid", DOES_NOT_EXIST].iter().any(|word| reason.contains(word)),
        None => ![NOT_READY, DELETING].contains(&reason),
    }
}

/// Returns the reason and the message of what keeps a `machine` with this `status` from getting on by itself.
pub fn failure<'a>(machine: &Stored<Machine>, status: &'a MachineStatus) -> Option<(&'a str, &'a str)> {
    if let Some((reason, message)) = status.terminal_failure() {
        return Some((conditions::valid_reason(reason, "MachineFailed"), message));
    }
    let steps = [
        (INFRASTRUCTURE_READY, has_external_provider(machine)),
        (BOOTSTRAP_CONFIG_READY, true),
        (v1beta1::DRAINED, false),
    ];
    let failed = |(kind, is_mirrored)| status.conditions.get(kind).filter(|found| is_failure(found, is_mirrored));
    status.conditions.get(HELD).or_else(|| steps.into_iter().find_map(failed)).map(Condition::reason_and_message)
}

/// Returns the machine's failure, or else what it waits for.
pub fn message(machine: &Stored<Machine>) -> Option<&str> {
    let stored = &machine.status.conditions;
    let deletion = stored.get(DELETING).filter(|deletion| deletion.status == "True");
    let kinds = [BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY, HEALTH_CHECK, NODE_HEALTHY];
    let unmet = || kinds.into_iter().filter_map(|kind| stored.get(kind)).find(|found| found.status != "True");
    let ready = || stored.get("Ready").filter(|ready| ready.status != "True");
    let awaited = deletion.or_else(unmet).or_else(ready).map(Condition::reason_and_message);
    let (reason, message) = failure(machine, &machine.status).or(awaited)?;
    Some(if message.is_empty() { reason } else { message.trim_start_matches("* ") })
}

pub fn updated(
    model: &CapiMachine,
    report: &MachineReport,
    node: Option<&Node>,
    view: NodeView,
    now: Timestamp,
) -> MachineStatus {
    let machine = &*model.wire;
    let schema = model.api.schema();
    let mut status = machine.status.clone();
    if let Some(addresses) = &report.addresses {
        status.addresses.clone_from(addresses);
    }
    for condition in &report.provider_conditions {
        status.conditions.set(condition.clone());
    }
    write_failure(&mut status, report.terminal_failure.as_ref(), schema);
    if machine.deleted {
        machine_deletion::write(machine, &mut status, report, schema, now);
    } else {
        status.conditions.set(flag(DELETING, false, ""));
    }
    if let Some((progress, note)) = &report.progress {
        write_progress(machine, &mut status, *progress, note);
    }
    let stage = report.progress.as_ref().map(|(progress, _)| progress.stage);
    write_initialization(machine, &mut status, matches!(stage, Some(Stage::Joining | Stage::Running)), schema);
    write_node(machine, &mut status, node, schema);
    let has_provider_id = machine.spec.as_ref().is_ok_and(|spec| spec.provider_id().is_some());
    machine_readiness::write_node_conditions(&mut status, has_provider_id, node, view);
    write_phase(machine, &mut status, now);

    let outdated = model.is_outdated().map(|is_outdated| is_outdated.then_some("Its deployment has another template"));
    status.conditions.put(UP_TO_DATE, outdated.map(|why| conditions::unless(UP_TO_DATE, why)));
    status.conditions.set(if is_updated_by_upstream(machine) {
        Condition::new("Updating", "True", "InPlaceUpdating", "")
    } else {
        flag("Updating", false, "")
    });
    status.conditions.set(flag(PAUSED, false, ""));
    if schema.has_v1beta1() {
        v1beta1::write_machine(machine, &mut status, report);
    }
    status.v1beta2 = None;
    status.observed_generation = machine.generation;
    model.summarise(&mut status, now);
    let unchanged = [INFRASTRUCTURE_READY, BOOTSTRAP_CONFIG_READY, HEALTH_CHECK, HELD, DRAIN_BLOCKED, FAILED];
    schema.conform(&mut status.conditions, machine.generation, &unchanged);
    status
}

/// Returns the patch between two statuses. The fields that only some releases of upstream's CRD have are written along
/// with others and never alone, since a write that is pruned would be repeated for ever.
pub fn patch_between(before: &MachineStatus, after: &MachineStatus) -> Option<Value> {
    let mut essential = MachineStatus {
        failure_domain: before.failure_domain.clone(),
        deprecated: before.deprecated.clone(),
        ..after.clone()
    };
    if let Some(times) = &mut essential.deletion {
        let stored = before.deletion.clone().unwrap_or_default();
        times.wait_for_pre_drain_hook_start_time = stored.wait_for_pre_drain_hook_start_time;
        times.wait_for_pre_terminate_hook_start_time = stored.wait_for_pre_terminate_hook_start_time;
    }
    essential.deletion.take_if(|times| before.deletion.is_none() && *times == DeletionTimes::default());
    (essential != *before).then(|| patch::between(before, after))?
}

/// Writes the `new` failure, or else the stored one, in each place where a client looks for it.
fn write_failure(status: &mut MachineStatus, new: Option<&TerminalFailure>, schema: CrdSchema) {
    let failure = new.map(|new| (&*new.reason, &*new.message)).or(status.terminal_failure());
    let Some((reason, message)) = failure.map(|(reason, message)| (reason.to_owned(), message.to_owned())) else {
        status.deprecated = None;
        return;
    };
    status.conditions.set(Condition::new(FAILED, "True", conditions::valid_reason(&reason, "MachineFailed"), &message));
    // The message is never left out, since the Cluster Autoscaler goes by that.
    let [reason, message] = [reason, message].map(|text| truncated(&text, MAX_FAILURE_LENGTH));
    if schema.has_v1beta2() {
        let fields = [("failureReason", &reason), ("failureMessage", &message)];
        let fields: Value = fields.into_iter().filter_map(|(field, text)| Some((field, text.as_deref()?))).collect();
        status.deprecated = Some(json!({"v1beta1": fields}));
    }
    if schema.has_v1beta1() {
        (status.failure_reason, status.failure_message) = (reason, message);
    }
}

fn write_progress(machine: &Stored<Machine>, status: &mut MachineStatus, progress: Progress, note: &Note) {
    let severity = if note.is_failure() { Severity::Warning } else { Severity::Info };
    let fails = |reason| Condition::fails(INFRASTRUCTURE_READY, severity, reason, &note.to_string());
    status.conditions.report_obstacles(progress, note);
    if progress.stage == Stage::Running {
        status.phase = Some(RUNNING.into());
    }
    let condition = match (progress.stage, note) {
        (Stage::Deleting, _) => fails(DELETING),
        (Stage::Draining, _) => return,
        // `InfrastructureReady` then mirrors the provider's own condition.
        _ if has_external_provider(machine) => return,
        (Stage::Creating, Note::Trouble(trouble)) => fails(trouble.reason.as_str()),
        (Stage::Creating, _) => fails(NOT_READY),
        (_, Note::Trouble(trouble)) if !trouble.holds() => fails(trouble.reason.as_str()),
        (Stage::Joining | Stage::Running, _) => conditions::ready(INFRASTRUCTURE_READY),
        _ => return,
    };
    status.conditions.set(condition);
}

/// Neither the user data nor the VM is ever reported as missing again.
fn write_initialization(machine: &Stored<Machine>, status: &mut MachineStatus, has_new_vm: bool, schema: CrdSchema) {
    let Ok(spec) = &machine.spec else { return };
    let bootstrap = &spec.bootstrap;
    let has_user_data = status.has_user_data() || bootstrap.config_ref.is_none() || bootstrap.data_secret().is_some();
    let has_vm = status.has_vm() || has_new_vm;
    if bootstrap.config_ref.is_none() {
        status.conditions.set(Condition::new(BOOTSTRAP_CONFIG_READY, "True", "DataSecretProvided", ""));
    }
    if schema.has_v1beta1() {
        (status.bootstrap_ready, status.infrastructure_ready) = (has_user_data, has_vm);
    }
    if schema.has_v1beta2() && (has_user_data || has_vm) {
        let done = status.initialization.get_or_insert_default();
        done.bootstrap_data_secret_created = has_user_data.then_some(true);
        done.infrastructure_provisioned = has_vm.then_some(true);
        status.failure_domain = spec.zone().filter(|_| has_vm).map(Into::into);
    }
}

fn write_node(machine: &Stored<Machine>, status: &mut MachineStatus, node: Option<&Node>, schema: CrdSchema) {
    // Without a cloud controller a Node never gets a provider ID, so a machine that runs needs none.
    let is_linked =
        |node: &&Node| machine.spec.is_ok() && status.has_vm() && (node.provider_id.is_some() || is_running(status));
    let Some(node) = node.filter(is_linked) else { return };
    let mut reference = Reference { name: node.name().into(), ..Reference::default() };
    if schema.has_v1beta1() {
        reference = Reference {
            api_version: "v1".into(),
            kind: "Node".into(),
            uid: Some(node.id.uid.to_string()),
            ..reference
        };
    }
    status.node_ref = Some(reference);
    status.node_info = node.info.as_ref().map(|info| json!(info));
}

fn write_phase(machine: &Stored<Machine>, status: &mut MachineStatus, now: Timestamp) {
    let phase = if machine.deleted {
        DELETING
    } else if status.has_failed() {
        FAILED
    } else if is_running(status) {
        RUNNING
    } else if status.has_vm() {
        "Provisioned"
    } else if status.has_user_data() {
        "Provisioning"
    } else {
        "Pending"
    };
    if machine.status.phase.as_deref() != Some(phase) {
        status.last_updated = Some(Time(now));
    }
    status.phase = Some(phase.into());
}
