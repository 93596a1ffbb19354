//! Reading and writing a Machine's status in the words of machine-controller-manager.

use engine::Reason;
use engine::lifecycle::{Note, Progress, Stage};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{DRAIN_BLOCKED, HELD};
use machinist::api::gardener::{
    LastOperation, Machine, MachineCondition, MachineStatus, Operation, Outcome, Phase, names,
};
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use crate::fleet::machine::{Hold, MachineReport, ObservedMachine, PreservationChange};

/// machine-controller-manager stores the step of a deletion at the end of `lastOperation.description`. We read and
/// write the same words, so that either manager can finish what the other began.
const DRAIN_MARKER: &str = "Initiate node drain";
const DRAINED_MARKERS: [&str; 3] =
    ["Initiate VM deletion", "Initiate node object deletion", "Initiate machine object finalizer removal"];
/// A drain for an update in place has no phase of its own, so it is stored in the same way.
const VACATING_MARKER: &str = "It is to be updated in place";

pub fn read(machine: &Stored<Machine>) -> ObservedMachine<'_> {
    let status = &machine.status;
    let stage = stage(machine);
    let since = status.current_status.as_ref().and_then(|current| current.last_update_time.as_ref()).map(|time| time.0);
    let held = status.conditions.iter().find(|condition| condition.r#type == HELD);
    let held_since = held.and_then(|held| held.last_transition_time.as_ref()).map(|time| time.0);
    ObservedMachine {
        progress: Progress { stage, since, held_since },
        leaving_since: since.filter(|_| !stage.is_in_service()),
        failing: status.last_operation.as_ref().is_some_and(|operation| operation.is(Outcome::Failed)),
        failed_health_check: is_about_health(status),
        // An older CRD has no field for the expiry.
        preserved_until: status.preserved_until().or(machine.state.preserved_until),
        hold: held.and_then(|held| {
            Some(Hold::stored((held.reason.as_deref()?, held.message.as_deref().unwrap_or_default())))
        }),
        provider_id: machine.spec.as_ref().ok().and_then(|spec| spec.provider_id()),
        node_name: status.node_name(),
        last_node_name: status.node_name(),
        driver_state: status.last_known_state.as_deref(),
        ..ObservedMachine::default()
    }
}

fn stage(machine: &Stored<Machine>) -> Stage {
    let description = description(&machine.status).unwrap_or_default();
    match machine.status.phase() {
        // The Machine was restored with the status of a deletion.
        Phase::Terminating if !machine.deleted => Stage::Creating,
        Phase::Terminating if DRAINED_MARKERS.iter().any(|marker| description.ends_with(marker)) => Stage::Deleting,
        Phase::Terminating => Stage::Draining,
        Phase::Empty | Phase::CrashLoopBackOff => Stage::Creating,
        Phase::Pending => Stage::Joining,
        Phase::Unknown => Stage::Unhealthy,
        Phase::InPlaceUpdating => Stage::Updating,
        Phase::InPlaceUpdateSuccessful => Stage::Updated,
        Phase::InPlaceUpdateFailed => Stage::UpdateFailed,
        Phase::Failed => Stage::Failed,
        Phase::Running if description.ends_with(VACATING_MARKER) => Stage::Vacating,
        Phase::Available | Phase::Running | Phase::Other(_) => Stage::Running,
    }
}

fn description(status: &MachineStatus) -> Option<&str> {
    status.last_operation.as_ref()?.description.as_deref()
}

/// Returns the description without the marker of a deletion's step.
pub fn message(status: &MachineStatus) -> Option<&str> {
    let text = description(status)?;
    let mut markers = DRAINED_MARKERS.into_iter().chain([DRAIN_MARKER]);
    Some(markers.find_map(|marker| text.strip_suffix(marker)).unwrap_or(text).trim_end_matches(['.', ' ']))
}

pub fn updated(
    mut status: MachineStatus,
    report: &MachineReport,
    node: Option<&Node>,
    now: Timestamp,
) -> MachineStatus {
    if let Some(addresses) = &report.addresses {
        status.addresses.clone_from(addresses);
    }
    if report.driver_state.is_some() {
        status.last_known_state.clone_from(&report.driver_state);
    }
    if let Some(change) = report.preservation {
        write_preservation(&mut status, change, now);
    }
    if let Some((progress, note)) = &report.progress {
        write_progress(&mut status, *progress, note, now);
        write_own_conditions(&mut status, *progress, note, now);
    }
    copy_node_conditions(&mut status, node);
    status
}

fn write_preservation(status: &mut MachineStatus, change: PreservationChange, now: Timestamp) {
    let current = status.current_status.get_or_insert_default();
    let PreservationChange::Begin { expiry } = change else {
        current.preserve_expiry_time = None;
        return;
    };
    current.preserve_expiry_time = Some(Time(expiry));
    if current.phase == Some(Phase::Failed) {
        // The timeout of the preserved machine's drain counts from here.
        current.last_update_time = Some(Time(now));
    }
}

fn write_progress(status: &mut MachineStatus, progress: Progress, note: &Note, now: Timestamp) {
    let phase = match (progress.stage, status.phase()) {
        (Stage::Creating, _) if note.is_failure() => Some(Phase::CrashLoopBackOff),
        (Stage::Creating, _) => None,
        (Stage::Joining, _) => Some(Phase::Pending),
        (Stage::Running, _) if *note == Note::Created => Some(Phase::Available),
        (Stage::Running, joined @ (Phase::Available | Phase::Other(_))) => Some(joined.clone()),
        (Stage::Running | Stage::Vacating, _) => Some(Phase::Running),
        (Stage::Updating, _) => Some(Phase::InPlaceUpdating),
        (Stage::Updated, _) => Some(Phase::InPlaceUpdateSuccessful),
        (Stage::UpdateFailed, _) => Some(Phase::InPlaceUpdateFailed),
        (Stage::Unhealthy, _) => Some(Phase::Unknown),
        (Stage::Failed, _) => Some(Phase::Failed),
        (Stage::Draining | Stage::Deleting, _) => Some(Phase::Terminating),
    };
    let current = status.current_status.get_or_insert_default();
    current.phase = phase;
    current.last_update_time = progress.since.map(Time);
    current.timeout_active = (progress.stage == Stage::Joining).then_some(true);

    let mut operation = last_operation(progress.stage, note);
    // Only a machine that failed for its health may come back, so the operation's type has to go on saying that.
    if let Some(last) =
        status.last_operation.as_ref().filter(|_| progress.stage == Stage::Failed && is_about_health(status))
    {
        operation.r#type.clone_from(&last.r#type);
    }
    status.last_operation = Some(operation.timestamped(status.last_operation.as_ref(), now));
}

fn write_own_conditions(status: &mut MachineStatus, progress: Progress, note: &Note, now: Timestamp) {
    let condition = |kind: &str, reason: Reason, message, since| MachineCondition {
        r#type: kind.into(),
        status: "True".into(),
        reason: Some(reason.to_string()),
        message: Some(message),
        last_heartbeat_time: None,
        last_transition_time: since,
    };
    let was_blocked = status.conditions.iter().find(|condition| condition.r#type == DRAIN_BLOCKED);
    let blocked_since = was_blocked.map_or(Some(Time(now)), |blocked| blocked.last_transition_time.clone());
    status.conditions.retain(|condition| !is_own(&condition.r#type));
    if let Some(trouble) = note.holds() {
        status.conditions.push(condition(HELD, trouble.reason, trouble.message.clone(), progress.held_since.map(Time)));
    }
    if let Some(wait) = note.drain_wait() {
        status.conditions.push(condition(DRAIN_BLOCKED, wait.reason(), wait.advice(), blocked_since));
    }
}

/// The conditions are copied anew when a type, a status or the step of an update changes, and not for a new message.
fn copy_node_conditions(status: &mut MachineStatus, node: Option<&Node>) {
    let originals = || node.into_iter().flat_map(|node| &node.conditions).filter(|condition| !is_own(&condition.type_));
    let copies = status.conditions.iter().filter(|condition| !is_own(&condition.r#type));
    let update_step = |kind: &str, reason: &Option<String>| (kind == names::IN_PLACE_UPDATE).then(|| reason.clone());
    let stored = copies.map(|copy| (&copy.r#type, &copy.status, update_step(&copy.r#type, &copy.reason)));
    let current =
        originals().map(|original| (&original.type_, &original.status, update_step(&original.type_, &original.reason)));
    if stored.eq(current) {
        return;
    }
    status.conditions.retain(|condition| is_own(&condition.r#type));
    let copies = originals().cloned().map(|condition| MachineCondition {
        r#type: condition.type_,
        status: condition.status,
        reason: condition.reason,
        message: condition.message,
        last_heartbeat_time: None,
        last_transition_time: condition.last_transition_time,
    });
    status.conditions.splice(..0, copies);
}

/// Every other condition is a copy of the Node's.
fn is_own(condition: &str) -> bool {
    [HELD, DRAIN_BLOCKED].contains(&condition)
}

fn is_about_health(status: &MachineStatus) -> bool {
    status.last_operation.as_ref().is_some_and(|operation| operation.is_about(Operation::HealthCheck))
}

fn last_operation(stage: Stage, note: &Note) -> LastOperation {
    let (operation, description) = match stage {
        Stage::Draining => (Operation::Delete, format!("{note}. {DRAIN_MARKER}")),
        Stage::Deleting => (Operation::Delete, format!("{note}. {}", DRAINED_MARKERS[0])),
        Stage::Vacating => (Operation::DrainNode, format!("{note}. {VACATING_MARKER}")),
        Stage::Updating | Stage::Updated | Stage::UpdateFailed => (Operation::InPlaceUpdate, note.to_string()),
        _ if stage == Stage::Unhealthy || matches!(note, Note::Rejoined | Note::HealthCheckFailed(_)) => {
            (Operation::HealthCheck, note.to_string())
        }
        _ => (Operation::Create, note.to_string()),
    };
    let outcome = match note {
        _ if note.is_failure() => Outcome::Failed,
        Note::Joined | Note::Created | Note::Rejoined | Note::Updated => Outcome::Successful,
        _ => Outcome::Processing,
    };
    let error_code = match note {
        Note::Trouble(trouble) | Note::TimedOut { last: Some(trouble), .. } => Some(error_code(trouble.reason).into()),
        _ => None,
    };
    LastOperation { error_code, ..LastOperation::new(operation, outcome, description) }
}

/// Returns the name of the gRPC code that machine-controller-manager would report.
fn error_code(reason: Reason) -> &'static str {
    match reason {
        Reason::Unsatisfiable | Reason::InvalidSpec | Reason::BadClass | Reason::ReferenceNotFound => "InvalidArgument",
        Reason::NotAuthorised => "Unauthenticated",
        Reason::DriverUnavailable | Reason::ClusterUnreachable => "Unavailable",
        Reason::OutOfCapacity => names::EXHAUSTED,
        Reason::LaunchFailed => "Internal",
        Reason::VmMissing => "NotFound",
        _ => "FailedPrecondition",
    }
}
