//! Reading and writing a MachineDeployment's counts and conditions.

use engine::rollout::progress::Progress;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::gardener::{self as wire, Condition, DeploymentCondition, MachineDeployment, names};
use machinist::api::names::ROLL_ON_CLASS_EDIT;
use machinist::cluster::{Stored, patch};

use super::{GardenerSet, set, set_status};
use crate::fleet::StatusUpdate;
use crate::fleet::deployment::{
    ClassEdit, DeploymentReport, DeploymentSets, DeploymentStatus, Operation, PROGRESSING, StatusCounts,
    progressing_condition, progressing_state,
};

const AVAILABLE: &str = "Available";
const PROTECTED: &str = "Protected";
/// The reason of the condition about a class's edit while the machines that predate it are being replaced.
const REPLACING: &str = "Replacing";

pub fn read(deployment: &Stored<MachineDeployment>) -> DeploymentStatus {
    let status = &deployment.status;
    let progressing = find(status, PROGRESSING);
    let progress = |stored: &DeploymentCondition| {
        let state = progressing_state(stored.condition.reason.as_deref()?)?;
        Some(Progress { state, since: stored.last_update_time.as_ref()?.0 })
    };
    let failure =
        find(status, Condition::REPLICA_FAILURE).or(find(status, Condition::FROZEN)).map(|found| &found.condition);
    DeploymentStatus {
        is_current: status.observed_generation == deployment.generation,
        counts: StatusCounts {
            replicas: status.replicas,
            updated: status.updated_replicas,
            ready: status.ready_replicas,
            available: status.available_replicas,
            unavailable: status.unavailable_replicas,
        },
        progress: progressing.and_then(progress),
        progress_message: progressing.and_then(|found| found.condition.message.clone()).unwrap_or_default(),
        failure: failure
            .and_then(|found| Some((found.message.clone()?, found.last_transition_time.as_ref().map(|time| time.0)))),
        is_rolling_class_edit: is_rolling_class_edit(status),
    }
}

pub fn is_rolling_class_edit(status: &wire::DeploymentStatus) -> bool {
    find(status, Condition::CLASS_EDITED).is_some_and(|found| found.condition.reason.as_deref() == Some(REPLACING))
}

pub fn update(deployment: &Stored<MachineDeployment>, report: &DeploymentReport, now: Timestamp) -> StatusUpdate {
    let before = &deployment.status;
    let preserved = report.sets.sum(|set| set.counts.preserved);
    let mut status = wire::DeploymentStatus {
        observed_generation: deployment.generation,
        replicas: report.counts.replicas,
        updated_replicas: report.counts.updated,
        ready_replicas: report.counts.ready,
        available_replicas: report.counts.available,
        unavailable_replicas: report.counts.unavailable,
        preserved_failed_replicas: Some(preserved).filter(|&count| count > 0),
        failed_machines: set_status::failed_machines(report.sets.all()),
        ..before.clone()
    };

    put(&mut status, Condition::CLASS_EDITED, report.class_edit.as_ref().map(class_edited), None, now);
    put(&mut status, Condition::FROZEN, frozen(report.sets), None, now);
    if let Some(bounds) = report.bounds {
        put(&mut status, AVAILABLE, Some(availability(bounds.healthy, report.counts.available + preserved)), None, now);
    }
    if let Some(progress) = report.progress {
        let set = report.sets.current.as_ref().map(|current| current.set.name()).unwrap_or_default();
        let (value, reason, message) = progressing_condition(progress.state, set, report.wait);
        put(
            &mut status,
            PROGRESSING,
            Some(Condition::new(PROGRESSING, value, reason, message)),
            Some(progress.since),
            now,
        );
    } else if let Some(failure) = report.failure.filter(|failure| failure.operation == Operation::CreateSet) {
        let refused = Condition::new(PROGRESSING, "False", "MachineSetCreateError", failure.trouble.to_string());
        put(&mut status, PROGRESSING, Some(refused), None, now);
    }
    let failure = report.failure.map(set_status::replica_failure);
    let failure = failure.or_else(|| failure_of_a_set(report.sets)).or_else(|| capacity_shortage(&status));
    put(&mut status, Condition::REPLICA_FAILURE, failure, None, now);
    put(&mut status, PROTECTED, report.keeps_machines.then(deletion_held), None, now);

    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    for (kind, bad_value) in [(Condition::REPLICA_FAILURE, "True"), (PROTECTED, "True"), (PROGRESSING, "False")] {
        let problem = |status| {
            find(status, kind).filter(|found| found.condition.status == bad_value)?.condition.reason_and_message()
        };
        update.warn_if_new(problem(before), problem(&status));
    }
    update
}

fn class_edited(edit: &ClassEdit) -> Condition {
    let subject = if edit.machines == 1 { "machine predates" } else { "machines predate" };
    let message = format!("{} {subject} the last edit of MachineClass {}.", edit.machines, edit.classes.join(", "));
    if edit.is_rolling {
        return Condition::new(Condition::CLASS_EDITED, "True", REPLACING, message);
    }
    let message = format!("{message} The annotation {ROLL_ON_CLASS_EDIT}=true replaces them, unless paused.");
    Condition::new(Condition::CLASS_EDITED, "True", "NotReplacing", message)
}

fn availability(needed: u32, available: u32) -> Condition {
    if available >= needed {
        Condition::new(AVAILABLE, "True", "MinimumReplicasAvailable", "Deployment has minimum availability.".into())
    } else {
        Condition::new(
            AVAILABLE,
            "False",
            "MinimumReplicasUnavailable",
            format!("Deployment needs {needed} available machines."),
        )
    }
}

fn deletion_held() -> Condition {
    let message =
        "The deployment is deleted, and keeps its machines until its machinist/protect annotation is removed.";
    Condition::new(PROTECTED, "True", "DeletionHeld", message.into())
}

fn frozen(sets: &DeploymentSets) -> Option<Condition> {
    let mut frozen = sets.all().filter(|snapshot| set::is_frozen_and_stays_so(&snapshot.set));
    frozen
        .find_map(|snapshot| set_status::find(&GardenerSet::from_model(&*snapshot.set).wire.status, Condition::FROZEN))
        .cloned()
}

fn failure_of_a_set(sets: &DeploymentSets) -> Option<Condition> {
    let mut statuses = sets.all().map(|snapshot| &GardenerSet::from_model(&*snapshot.set).wire.status);
    statuses.find_map(|status| set_status::find(status, Condition::REPLICA_FAILURE)).cloned()
}

/// No check of the class can foresee that the cloud is out of capacity or quota, so the Machines have to tell.
fn capacity_shortage(status: &wire::DeploymentStatus) -> Option<Condition> {
    let mut operations = status.failed_machines.iter().filter_map(|machine| machine.last_operation.as_ref());
    let refused = operations.find(|operation| operation.error_code.as_deref() == Some(names::EXHAUSTED))?;
    Some(Condition::replica_failure("FailedCreate", refused.description.clone()?))
}

fn find<'a>(status: &'a wire::DeploymentStatus, kind: &str) -> Option<&'a DeploymentCondition> {
    status.conditions.iter().find(|found| found.condition.r#type == kind)
}

/// Sets or removes a condition, and keeps its place in the list.
///
/// Its `lastUpdateTime` is `updated` if that is given, and otherwise moves only when its reason changes.
fn put(
    status: &mut wire::DeploymentStatus,
    kind: &str,
    condition: Option<Condition>,
    updated: Option<Timestamp>,
    now: Timestamp,
) {
    let index = status.conditions.iter().position(|found| found.condition.r#type == kind);
    let old = index.map(|index| status.conditions.remove(index));
    let Some(condition) = condition else { return };
    let last_update_time = match (updated, &old) {
        (Some(updated), _) => Some(Time(updated)),
        (None, Some(old)) if old.condition.reason == condition.reason => old.last_update_time.clone(),
        (None, _) => Some(Time(now)),
    };
    let condition = condition.timestamped(old.as_ref().map(|old| &old.condition), now);
    status
        .conditions
        .insert(index.unwrap_or(status.conditions.len()), DeploymentCondition { condition, last_update_time });
}
