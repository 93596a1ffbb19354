//! Writing a MachineSet's status.

use engine::count;
use engine::lifecycle::preserve::PreserveMode;
use engine::rollout::ReplicaState;
use engine::rollout::set::Wait;
use jiff::Timestamp;
use machinist::api::gardener::{Condition, FailedMachine, LastOperation, MachineSet, Operation, Outcome, SetStatus};
use machinist::cluster::{Stored, patch};

use super::GardenerMachine;
use crate::fleet::StatusUpdate;
use crate::fleet::deployment::{self, Failure, SetReport, SetSnapshot};

/// A status that listed every machine of a broken fleet would not fit into an object.
const MAX_FAILED_MACHINES: usize = 50;

pub fn update(set: &Stored<MachineSet>, report: &SetReport, now: Timestamp) -> StatusUpdate {
    let before = &set.status;
    let counts = report.snapshot.view.counts;
    let members = report.snapshot.machines.iter().map(|(_, member)| member);
    let auto_preserved = count(
        members.filter(|member| member.state == ReplicaState::Preserved && member.preserve == PreserveMode::Auto),
    );

    let old_failure = find(before, Condition::REPLICA_FAILURE);
    let failure = failure(report).map(|failure| failure.timestamped(old_failure, now));
    let frozen = report.frozen.clone().map(|message| {
        Condition::new(Condition::FROZEN, "True", "OverShootingReplicaCount", message)
            .timestamped(find(before, Condition::FROZEN), now)
    });
    let others = before
        .conditions
        .iter()
        .filter(|other| ![Condition::REPLICA_FAILURE, Condition::FROZEN].contains(&&*other.r#type));
    let old_operation = before.last_operation.as_ref();
    let operation = last_operation(report).or_else(|| settled(old_operation?));

    let status = SetStatus {
        observed_generation: set.generation,
        replicas: counts.total,
        fully_labeled_replicas: report.snapshot.fully_labelled(),
        ready_replicas: counts.ready,
        available_replicas: counts.available,
        conditions: others.chain(&failure).chain(&frozen).cloned().collect(),
        preserved_failed_replicas: Some(counts.preserved).filter(|&count| count > 0),
        auto_preserve_failed_machine_count: Some(auto_preserved).filter(|&count| count > 0),
        last_operation: operation.map(|operation| operation.timestamped(old_operation, now)).or(old_operation.cloned()),
        failed_machines: failed_machines([report.snapshot]),
    };
    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    update.warn_if_new(
        old_failure.and_then(Condition::reason_and_message),
        failure.as_ref().and_then(Condition::reason_and_message),
    );
    update
}

pub fn find<'a>(status: &'a SetStatus, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.r#type == kind)
}

pub fn replica_failure(failure: &Failure) -> Condition {
    let reason = match failure.operation {
        deployment::Operation::Validate => "InvalidSpec",
        deployment::Operation::Update | deployment::Operation::ReachCluster => "FailedUpdate",
        deployment::Operation::CreateSet | deployment::Operation::CheckTemplate => "FailedCreate",
    };
    Condition::replica_failure(reason, failure.trouble.to_string())
}

fn failure(report: &SetReport) -> Option<Condition> {
    match (&report.created.error, &report.deleted.error) {
        (Some(error), _) => Some(Condition::replica_failure("FailedCreate", error.to_string())),
        (_, Some(error)) => Some(Condition::replica_failure("FailedDelete", error.to_string())),
        (None, None) => report.failure.map(replica_failure),
    }
}

/// Returns the last thing that the reconcile did, or else what it waits for.
fn last_operation(report: &SetReport) -> Option<LastOperation> {
    for (operation, batch) in [(Operation::Create, report.created), (Operation::Delete, report.deleted)] {
        if let Some(error) = &batch.error {
            return Some(LastOperation::new(operation, Outcome::Failed, error.to_string()));
        }
        if let Some(done) = &batch.done {
            return Some(LastOperation::new(operation, Outcome::Successful, done.clone()));
        }
    }
    let wait = report.wait?;
    let operation = if wait == Wait::Ceiling { Operation::Create } else { Operation::Delete };
    Some(LastOperation::new(operation, Outcome::Processing, wait.to_string()))
}

/// Ends an operation that the set was waiting for or failing at, once the set has nothing more to do.
fn settled(last: &LastOperation) -> Option<LastOperation> {
    let settled = LastOperation::new(Operation::Create, Outcome::Successful, "Nothing to create or delete".into());
    (last.is(Outcome::Processing) || last.is(Outcome::Failed))
        .then(|| LastOperation { r#type: last.r#type.clone(), ..settled })
}

pub fn failed_machines<'a>(sets: impl IntoIterator<Item = &'a SetSnapshot>) -> Vec<FailedMachine> {
    let mut failed = Vec::new();
    for snapshot in sets {
        for (machine, _) in snapshot.machines.iter().filter(|(_, member)| member.state != ReplicaState::Preserved) {
            let last = GardenerMachine::from_model(&**machine).wire.status.last_operation.as_ref();
            if failed.len() < MAX_FAILED_MACHINES && last.is_some_and(|operation| operation.is(Outcome::Failed)) {
                failed.push(FailedMachine {
                    name: Some(machine.name().into()),
                    provider_id: machine.observed().provider_id.map(Into::into),
                    last_operation: last.cloned(),
                    owner_ref: Some(snapshot.set.name().into()),
                });
            }
        }
    }
    failed
}
