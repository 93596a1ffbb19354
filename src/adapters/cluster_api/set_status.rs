//! Writing a MachineSet's counts and conditions.

use machinist::api::cluster_api::{Condition, SetStatus};
use machinist::cluster::patch;

use super::conditions::{DELETING, Members, PAUSED, REPLICA_FAILURE, UP_TO_DATE, flag};
use super::{CapiMachine, CapiSet, v1beta1};
use crate::fleet::StatusUpdate;
use crate::fleet::deployment::{Failure, Operation, SetReport};

pub fn failure_condition(failure: &Failure) -> Condition {
    let reason = match failure.operation {
        Operation::Validate => "InvalidSpec",
        Operation::Update | Operation::CreateSet => "FailedUpdate",
        Operation::CheckTemplate | Operation::ReachCluster => failure.trouble.reason.as_str(),
    };
    replica_failure(reason, &failure.trouble.message)
}

pub fn replica_failure(reason: &str, message: &str) -> Condition {
    Condition::new(REPLICA_FAILURE, "True", reason, message)
}

pub fn update(set: &CapiSet, report: &SetReport) -> StatusUpdate {
    let before = &set.wire.status;
    let schema = set.api.schema();
    let view = report.snapshot.view;
    let machines = report.snapshot.machines.iter().map(|(machine, _)| CapiMachine::from_model(&**machine));
    let members = Members { machines: machines.collect(), wanted: view.replicas };
    let mut status = SetStatus {
        observed_generation: set.generation,
        selector: set.wire.spec.as_ref().ok().map(|spec| spec.selector.to_string()).filter(|text| !text.is_empty()),
        replicas: Some(view.counts.total),
        ready_replicas: Some(view.counts.ready),
        available_replicas: Some(view.counts.available),
        deprecated: None,
        v1beta2: None,
        ..before.clone()
    };
    members.summarise(&mut status.conditions, "");
    status.conditions.set(flag(DELETING, set.deleted, ""));
    status.conditions.set(flag(PAUSED, false, ""));
    status.conditions.put(REPLICA_FAILURE, failure(report));
    if schema.has_v1beta1() {
        v1beta1::write_set(&mut status, report.snapshot);
    }
    schema.conform(&mut status.conditions, set.generation, &[]);
    if schema.has_v1beta2() {
        status.up_to_date_replicas =
            Some(if set.controller().is_some() { members.count(UP_TO_DATE) } else { view.counts.total });
        // Upstream's CRDs before 1.14 prune this field, so it is written only along with others.
        if status != *before {
            status.versions = members.versions();
        }
    }

    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    let [old, new] =
        [before, &status].map(|status| status.conditions.get(REPLICA_FAILURE).map(Condition::reason_and_message));
    update.warn_if_new(old, new);
    update
}

fn failure(report: &SetReport) -> Option<Condition> {
    match (report.failure, &report.deleted.error, &report.created.error) {
        (Some(failure), ..) => Some(failure_condition(failure)),
        (_, Some(error), _) => Some(replica_failure("FailedDelete", &error.to_string())),
        (.., Some(error)) => Some(replica_failure(error.reason().as_str(), &error.to_string())),
        (None, None, None) => None,
    }
}
