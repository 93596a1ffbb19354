//! Reading and writing a MachineDeployment's counts, phase and conditions.

use std::time::Duration;

use engine::rollout::progress::{Progress, State};
use engine::rollout::sizes::Wait;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{self as wire, Condition, Conditions, Severity};
use machinist::cluster::patch;

use super::conditions::{AVAILABLE, DELETING, Members, PAUSED, REPLICA_FAILURE, flag};
use super::set_status::{failure_condition, replica_failure};
use super::{CapiDeployment, CapiMachine, CapiSet, machine_status, v1beta1};
use crate::fleet::StatusUpdate;
use crate::fleet::deployment::{
    DeploymentReport, DeploymentSets, DeploymentStatus, PROGRESSING, StatusCounts, progressing_condition,
    progressing_state,
};

pub fn read(deployment: &CapiDeployment) -> DeploymentStatus {
    let status = &deployment.wire.status;
    // After a hand-back, upstream leaves our conditions as they last were.
    let stale = Conditions::default();
    let own = if deployment.api.installation.has_upstream() { &stale } else { &status.conditions };
    let message = |condition: &Condition| condition.reason_and_message().1.to_owned();
    let available = status.available_replicas.unwrap_or(0);
    let wanted = deployment.wire.spec.as_ref().ok().and_then(|spec| spec.replicas).unwrap_or(0);
    let has_v1beta1 = deployment.api.schema().has_v1beta1();
    DeploymentStatus {
        is_current: status.observed_generation == deployment.generation,
        counts: StatusCounts {
            replicas: status.replicas.unwrap_or(0),
            updated: status.up_to_date_replicas.unwrap_or(status.updated_replicas),
            ready: status.ready_replicas.unwrap_or(0),
            available,
            unavailable: if has_v1beta1 { status.unavailable_replicas } else { wanted.saturating_sub(available) },
        },
        progress: progress(own),
        progress_message: own.get(PROGRESSING).map(message).unwrap_or_default(),
        failure: own.get(REPLICA_FAILURE).map(|failure| (message(failure), failure.since())),
        is_rolling_class_edit: false,
    }
}

/// The condition's `lastTransitionTime` is the time of the last progress, since it has no other field for that.
fn progress(conditions: &Conditions) -> Option<Progress> {
    let stored = conditions.get(PROGRESSING)?;
    Some(Progress { state: progressing_state(stored.reason_and_message().0)?, since: stored.since()? })
}

/// Returns the `conditions` with the progress deadline stopped.
pub fn with_deadline_stopped(conditions: &Conditions, now: Timestamp) -> Conditions {
    let mut conditions = conditions.clone();
    if progress(&conditions).is_some_and(|progress| progress.due(Some(Duration::MAX)).is_some()) {
        conditions.set(progressing(Progress { state: State::Paused, since: now }, "", None));
    }
    conditions
}

pub fn update(deployment: &CapiDeployment, report: &DeploymentReport) -> StatusUpdate {
    let before = &deployment.wire.status;
    let spec = deployment.wire.spec.as_ref().ok();
    let schema = deployment.api.schema();
    let counts = report.counts;
    let mut status = wire::DeploymentStatus {
        observed_generation: deployment.generation,
        selector: spec.map(|spec| spec.selector.to_string()).filter(|selector| !selector.is_empty()),
        replicas: Some(counts.replicas),
        ready_replicas: Some(counts.ready),
        available_replicas: Some(counts.available),
        up_to_date_replicas: schema.has_v1beta2().then_some(counts.updated),
        deprecated: None,
        v1beta2: None,
        ..before.clone()
    };
    let machines =
        report.sets.all().flat_map(|set| &set.machines).map(|(machine, _)| CapiMachine::from_model(&**machine));
    let wanted = if deployment.deleted { 0 } else { report.bounds.map_or(counts.replicas, |bounds| bounds.replicas) };
    let members = Members { machines: machines.collect(), wanted };

    let conditions = &mut status.conditions;
    if let Some(progress) = report.progress {
        let current = report.sets.current.as_ref().map(|current| current.set.name());
        conditions.set(progressing(progress, current.unwrap_or_default(), report.wait));
    }
    members.summarise(conditions, "");
    let old = counts.replicas.saturating_sub(counts.updated);
    conditions.set(flag("RollingOut", old > 0, &format!("{old} of {} replicas are not up to date", counts.replicas)));
    conditions.set(flag(DELETING, deployment.deleted, ""));
    conditions.set(flag(PAUSED, spec.is_some_and(wire::DeploymentSpec::is_paused), "spec.paused is true"));
    conditions.put(REPLICA_FAILURE, report.failure.map(failure_condition).or_else(|| failure_of_a_child(report.sets)));
    conditions.set(availability(deployment.deleted, report));
    if let Some(bounds) = report.bounds {
        let state = progress(conditions).map(|progress| progress.state);
        status.phase =
            Some(if report.is_unreachable { "Unknown" } else { phase(counts, state, bounds.replicas) }.into());
    }
    if schema.has_v1beta1() {
        v1beta1::write_deployment(&mut status, report);
    }
    schema.conform(&mut status.conditions, deployment.generation, &[]);
    // Upstream's CRDs before 1.14 prune this field, so it is written only along with others.
    if schema.has_v1beta2() && status != *before {
        status.versions = members.versions();
    }

    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    for (kind, bad_value) in [(REPLICA_FAILURE, "True"), (PROGRESSING, "False")] {
        let [old, new] =
            [before, &status].map(|status| status.conditions.get(kind).filter(|found| found.status == bad_value));
        update.warn_if_new(old.map(Condition::reason_and_message), new.map(Condition::reason_and_message));
    }
    update
}

fn phase(counts: StatusCounts, state: Option<State>, desired: u32) -> &'static str {
    let is_paused = state == Some(State::Paused);
    let is_rolling = counts.updated < counts.replicas && !is_paused;
    let has_only_one_revision = counts.updated == counts.replicas || (is_paused && counts.updated == 0);
    if state == Some(State::Overdue) {
        "Failed"
    } else if counts.replicas > desired && (desired == 0 || has_only_one_revision) {
        "ScalingDown"
    } else if is_rolling || counts.ready < desired {
        "ScalingUp"
    } else {
        "Running"
    }
}

fn availability(is_deleted: bool, report: &DeploymentReport) -> Condition {
    let available = report.counts.available;
    let problem = match report.bounds.map(|bounds| bounds.healthy) {
        _ if is_deleted => "Deletion in progress".into(),
        None => return Condition::new(AVAILABLE, "Unknown", "InvalidSpec", "See the condition ReplicaFailure"),
        Some(needed) if available >= needed => return flag(AVAILABLE, true, ""),
        Some(needed) => format!("Minimum availability requires {needed} replicas, current {available} available"),
    };
    Condition::fails(AVAILABLE, Severity::Warning, "NotAvailable", &problem)
}

fn progressing(Progress { state, since }: Progress, set: &str, wait: Option<&Wait>) -> Condition {
    let (status, reason, message) = progressing_condition(state, set, wait);
    Condition {
        severity: (state == State::Overdue).then(|| format!("{:?}", Severity::Error)),
        last_transition_time: Some(Time(since)),
        ..Condition::new(PROGRESSING, status, reason, &message)
    }
}

/// Returns the failure of the first set that cannot get on, or else of the first such Machine.
fn failure_of_a_child(sets: &DeploymentSets) -> Option<Condition> {
    let of_set = sets.all().find_map(|snapshot| {
        let failure = CapiSet::from_model(&*snapshot.set).wire.status.conditions.get(REPLICA_FAILURE)?;
        let (reason, message) = failure.reason_and_message();
        Some(replica_failure(reason, &format!("MachineSet {}: {message}", snapshot.set.name())))
    });
    of_set.or_else(|| {
        sets.all().flat_map(|snapshot| &snapshot.machines).find_map(|(machine, _)| {
            let stored = &CapiMachine::from_model(&**machine).wire;
            let (reason, message) = machine_status::failure(stored, &stored.status)?;
            Some(replica_failure(reason, &format!("Machine {}: {message}", machine.name())))
        })
    })
}
