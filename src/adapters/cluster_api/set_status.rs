//! Writing a MachineSet's counts and conditions.

use engine::rollout::SetView;
use machinist::api::cluster_api::{Condition, MachineSet, READY, SetStatus, Severity};
use machinist::cluster::{Stored, patch};

use super::CapiMachine;
use crate::fleet::StatusUpdate;
use crate::fleet::deployment::{Failure, Operation, SetReport, SetSnapshot};

pub const MACHINES_CREATED: &str = "MachinesCreated";
const RESIZED: &str = "Resized";
const MACHINES_READY: &str = "MachinesReady";

pub fn failure_reason(failure: &Failure) -> &'static str {
    match failure.operation {
        Operation::Validate => "InvalidSpec",
        Operation::Update | Operation::CreateSet => "FailedUpdate",
        Operation::CheckTemplate | Operation::ReachCluster => failure.trouble.reason.as_str(),
    }
}

pub fn update(set: &Stored<MachineSet>, report: &SetReport) -> StatusUpdate {
    let before = &set.status;
    let view = report.snapshot.view;
    let mut status = SetStatus {
        observed_generation: set.generation,
        selector: set.spec.as_ref().ok().map(|spec| spec.selector.to_string()).filter(|selector| !selector.is_empty()),
        replicas: view.counts.total,
        fully_labeled_replicas: report.snapshot.fully_labelled(),
        ready_replicas: view.counts.ready,
        available_replicas: view.counts.available,
        ..before.clone()
    };
    status.conditions.set(machines_created(report));
    status.conditions.set(resized(view, before.conditions.is(RESIZED, "True")));
    status.conditions.put(MACHINES_READY, machines_ready(report.snapshot));
    status.conditions.summarise(&[MACHINES_CREATED, RESIZED, MACHINES_READY]);

    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    update.warn_if_new(before.conditions.problem(MACHINES_CREATED), status.conditions.problem(MACHINES_CREATED));
    update
}

fn machines_created(report: &SetReport) -> Condition {
    let fails = |reason, message: String| Condition::fails(MACHINES_CREATED, Severity::Error, reason, &message);
    match (report.failure, &report.deleted.error, &report.created.error) {
        (Some(failure), ..) => fails(failure_reason(failure), failure.trouble.to_string()),
        (_, Some(error), _) => fails("FailedDelete", error.to_string()),
        (.., Some(error)) => fails(error.reason().as_str(), error.to_string()),
        (None, None, None) => Condition::holds(MACHINES_CREATED),
    }
}

/// Once the set `was_resized`, a machine that stops being ready does not make the condition False again.
fn resized(SetView { replicas, counts }: SetView, was_resized: bool) -> Condition {
    if counts.total > replicas {
        Condition::fails(
            RESIZED,
            Severity::Warning,
            "ScalingDown",
            &format!("Scaling down MachineSet to {replicas} replicas"),
        )
    } else if counts.total < replicas || (counts.ready < replicas && !was_resized) {
        Condition::fails(
            RESIZED,
            Severity::Warning,
            "ScalingUp",
            &format!("Scaling up MachineSet to {replicas} replicas"),
        )
    } else {
        Condition::holds(RESIZED)
    }
}

/// Mirrors the worst of the Machines' Ready conditions.
fn machines_ready(snapshot: &SetSnapshot) -> Option<Condition> {
    let all = || {
        let machines = snapshot.machines.iter().map(|(machine, _)| CapiMachine::from_model(&**machine));
        machines.filter_map(|machine| Some((machine.name(), machine.wire.status.conditions.get(READY)?)))
    };
    let (name, worst) = all().min_by_key(|(_, ready)| ready.rank())?;
    if worst.status == "True" {
        return Some(Condition::holds(MACHINES_READY));
    }
    let ready = all().filter(|(_, ready)| ready.status == "True").count();
    let reason = format!("{} @ Machine/{name}", worst.reason_and_message().0);
    let message = format!("{ready} of {} completed", snapshot.machines.len());
    Some(Condition {
        severity: worst.severity.clone(),
        ..Condition::new(MACHINES_READY, &worst.status, &reason, &message)
    })
}
