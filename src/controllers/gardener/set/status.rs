//! A set's status.

use std::sync::Arc;

use engine::count;
use engine::lifecycle::preserve::PreserveMode;
use engine::rollout::ReplicaState;
use engine::rollout::set::{self};
use jiff::Timestamp;
use machinist::api::gardener::{Condition, LastOperation, MachineSet, Operation, Outcome, SetStatus};
use machinist::cluster::{Error, Stored};

use super::freeze;
use crate::controllers::family::Batch;
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::failed_machines;

/// What a pass has to say, beside the counts.
#[derive(Default)]
pub struct Report {
    pub operation: Option<LastOperation>,
    pub failure: Option<Condition>,
}

impl Report {
    pub fn note(&mut self, operation: Operation, Batch { done, refusal }: Batch) {
        if let Some(message) = done {
            self.operation = Some(LastOperation::new(operation, Outcome::Successful, message));
        }
        if let Some(error) = refusal {
            self.operation = Some(LastOperation::new(operation, Outcome::Failed, error.to_string()));
            self.failure = Some(Condition::replica_failure(&format!("Failed{operation:?}"), error.to_string()));
        }
    }
}

impl Gardener {
    pub(super) async fn report_set(&self, set: Arc<Stored<MachineSet>>, report: Report) -> Result<(), Error> {
        let now = Timestamp::now();
        let mut survey = self.survey(&set, now);
        let frozen =
            self.follow_overshoot(&mut survey).await?.map(|frozen| frozen.dated(freeze::condition(&survey.set), now));
        let (set, before, counts) = (&survey.set, &survey.set.status, survey.view.counts);
        let by_the_set = |(_, member): &&(_, set::Member)| {
            (member.state, member.preserve) == (ReplicaState::Preserved, PreserveMode::Auto)
        };
        let auto_preserved = count(survey.machines.iter().filter(by_the_set));

        let is_failure = |condition: &&Condition| condition.r#type == Condition::REPLICA_FAILURE;
        let old_failure = before.conditions.iter().find(is_failure);
        let failure = report.failure.map(|failure| failure.dated(old_failure, now));
        let old_operation = before.last_operation.as_ref();
        let operation = report.operation.or_else(|| {
            // What it was waiting for or failing at has come about, or is no longer needed.
            let unfinished = old_operation.filter(|last| last.is(Outcome::Processing) || last.is(Outcome::Failed))?;
            let settled =
                LastOperation::new(Operation::Create, Outcome::Successful, "Nothing to create or delete".into());
            Some(LastOperation { r#type: unfinished.r#type.clone(), ..settled })
        });
        let status = SetStatus {
            observed_generation: set.generation,
            replicas: counts.total,
            fully_labeled_replicas: set
                .spec
                .as_ref()
                .map_or(counts.total, |spec| survey.labelled(&spec.template.metadata.labels)),
            ready_replicas: counts.ready,
            available_replicas: counts.available,
            conditions: before
                .conditions
                .iter()
                .filter(|other| !is_failure(other) && other.r#type != Condition::FROZEN)
                .chain(&failure)
                .chain(&frozen)
                .cloned()
                .collect(),
            preserved_failed_replicas: Some(counts.preserved).filter(|&count| count > 0),
            auto_preserve_failed_machine_count: Some(auto_preserved).filter(|&count| count > 0),
            last_operation: operation.map(|operation| operation.dated(old_operation, now)).or(old_operation.cloned()),
            failed_machines: failed_machines([&survey]),
        };
        self.sets.set_status(set, &status).await?;
        self.families.warn_if_new(
            set,
            old_failure.and_then(Condition::reason_and_message),
            failure.as_ref().and_then(Condition::reason_and_message),
        );
        Ok(())
    }
}
