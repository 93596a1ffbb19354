//! Reading and writing a MachineDeployment's counts, phase and conditions.

use std::time::Duration;

use engine::rollout::progress::{Progress, State};
use engine::rollout::sizes::Wait;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{self as wire, Condition, MachineDeployment, READY, Severity};
use machinist::cluster::{Stored, patch};
use serde_json::Value;

use super::set_status::{MACHINES_CREATED, failure_reason};
use super::{CapiMachine, CapiSet, machine_status};
use crate::fleet::StatusUpdate;
use crate::fleet::deployment::{
    DeploymentReport, DeploymentSets, DeploymentStatus, PROGRESSING, StatusCounts, progressing_condition,
    progressing_state,
};

const AVAILABLE: &str = "Available";
const SET_READY: &str = "MachineSetReady";
const REPLICA_FAILURE: &str = "ReplicaFailure";

pub fn read(deployment: &Stored<MachineDeployment>) -> DeploymentStatus {
    let status = &deployment.status;
    let message = |condition: &Condition| condition.reason_and_message().1.to_owned();
    DeploymentStatus {
        is_current: status.observed_generation == deployment.generation,
        counts: StatusCounts {
            replicas: status.replicas,
            updated: status.updated_replicas,
            ready: status.ready_replicas,
            available: status.available_replicas,
            unavailable: status.unavailable_replicas,
        },
        progress: progress(status),
        progress_message: status.conditions.get(PROGRESSING).map(message).unwrap_or_default(),
        failure: status.conditions.get(REPLICA_FAILURE).map(|failure| (message(failure), failure.since())),
        is_rolling_class_edit: false,
    }
}

/// The condition's `lastTransitionTime` is the time of the last progress, since it has no other field for that.
fn progress(status: &wire::DeploymentStatus) -> Option<Progress> {
    let stored = status.conditions.get(PROGRESSING)?;
    Some(Progress { state: progressing_state(stored.reason_and_message().0)?, since: stored.since()? })
}

pub fn pause_patch(deployment: &Stored<MachineDeployment>, now: Timestamp) -> Option<Value> {
    let has_running_deadline = progress(&deployment.status)?.due(Some(Duration::MAX)).is_some();
    let mut status = deployment.status.clone();
    if has_running_deadline {
        status.conditions.set(progressing(Progress { state: State::Paused, since: now }, "", None));
    }
    patch::between(&deployment.status, &status)
}

pub fn update(deployment: &Stored<MachineDeployment>, report: &DeploymentReport) -> StatusUpdate {
    let before = &deployment.status;
    let mut status = wire::DeploymentStatus {
        observed_generation: deployment.generation,
        selector: deployment
            .spec
            .as_ref()
            .ok()
            .map(|spec| spec.selector.to_string())
            .filter(|selector| !selector.is_empty()),
        replicas: report.counts.replicas,
        updated_replicas: report.counts.updated,
        ready_replicas: report.counts.ready,
        available_replicas: report.counts.available,
        unavailable_replicas: report.counts.unavailable,
        ..before.clone()
    };
    let current = report.sets.current.as_ref().map(|current| CapiSet::from_model(&*current.set));

    if let Some(progress) = report.progress {
        status.conditions.set(progressing(progress, current.map(|set| set.name()).unwrap_or_default(), report.wait));
    }
    if let Some(bounds) = report.bounds {
        status.phase = Some(if report.is_unreachable { "Unknown" } else { phase(&status, bounds.replicas) }.into());
        status.conditions.set(availability(bounds.healthy, status.available_replicas));
    }
    status.conditions.set(match current.and_then(|set| set.wire.status.conditions.get(READY)) {
        Some(ready) => ready.renamed(SET_READY),
        None => Condition::fails(SET_READY, Severity::Info, "WaitingForMachineSet", ""),
    });
    let failure = report.failure.map(|failure| replica_failure(failure_reason(failure), &failure.trouble.message));
    status.conditions.put(REPLICA_FAILURE, failure.or_else(|| failure_of_a_child(report.sets)));
    status.conditions.summarise(&[AVAILABLE]);

    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    for (kind, bad_value) in [(REPLICA_FAILURE, "True"), (PROGRESSING, "False")] {
        let [old, new] =
            [before, &status].map(|status| status.conditions.get(kind).filter(|found| found.status == bad_value));
        update.warn_if_new(old.map(Condition::reason_and_message), new.map(Condition::reason_and_message));
    }
    update
}

fn phase(status: &wire::DeploymentStatus, desired: u32) -> &'static str {
    let state = progress(status).map(|progress| progress.state);
    let is_paused = state == Some(State::Paused);
    let is_rolling = status.updated_replicas < status.replicas && !is_paused;
    let has_only_one_revision =
        status.updated_replicas == status.replicas || (is_paused && status.updated_replicas == 0);
    if state == Some(State::Overdue) {
        "Failed"
    } else if status.replicas > desired && (desired == 0 || has_only_one_revision) {
        "ScalingDown"
    } else if is_rolling || status.ready_replicas < desired {
        "ScalingUp"
    } else {
        "Running"
    }
}

fn availability(needed: u32, available: u32) -> Condition {
    if available >= needed {
        return Condition::holds(AVAILABLE);
    }
    let message = format!("Minimum availability requires {needed} replicas, current {available} available");
    Condition::fails(AVAILABLE, Severity::Warning, "WaitingForAvailableMachines", &message)
}

fn progressing(Progress { state, since }: Progress, set: &str, wait: Option<&Wait>) -> Condition {
    let (status, reason, message) = progressing_condition(state, set, wait);
    Condition {
        severity: (state == State::Overdue).then(|| format!("{:?}", Severity::Error)),
        last_transition_time: Some(Time(since)),
        ..Condition::new(PROGRESSING, status, reason, &message)
    }
}

fn replica_failure(reason: &str, message: &str) -> Condition {
    Condition::new(REPLICA_FAILURE, "True", reason, message)
}

/// Returns the failure of the first set that cannot get on, or else of the first such Machine.
fn failure_of_a_child(sets: &DeploymentSets) -> Option<Condition> {
    let of_set = sets.all().find_map(|snapshot| {
        let (reason, message) = CapiSet::from_model(&*snapshot.set).wire.status.conditions.problem(MACHINES_CREATED)?;
        Some(replica_failure(reason, &format!("MachineSet {}: {message}", snapshot.set.name())))
    });
    of_set.or_else(|| {
        sets.all().flat_map(|snapshot| &snapshot.machines).find_map(|(machine, _)| {
            let (reason, message) = machine_status::failure(&CapiMachine::from_model(&**machine).wire.status)?;
            Some(replica_failure(reason, &format!("Machine {}: {message}", machine.name())))
        })
    })
}
