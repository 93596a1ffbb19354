//! The MachineSet loop.

mod create;

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use serde_json::json;

use super::family::{Survey, failed_machines};
use super::{Gardener, ownership};
use crate::api::gardener::{
    Condition, LastOperation, Machine, MachineDeployment, MachineSet, MachineSpec, MachineTemplate, Operation, Outcome,
    SetStatus, names,
};
use crate::cluster::{Error, Key, Next, Stored, patch};
use crate::engine::rollout::set::{self, Member, Wait};
use crate::engine::rollout::{Allowance, Standing};

/// What a pass has to say, beside the counts.
#[derive(Default)]
struct Report {
    operation: Option<LastOperation>,
    failure: Option<Condition>,
}

impl Gardener {
    pub(super) async fn reconcile_set(self: Arc<Self>, key: Key) -> Result<Next, Error> {
        let head = self.sets.get(&key).and_then(|set| set.parent::<MachineDeployment>());
        let _turn = self.families.lock(head.as_ref().unwrap_or(&key)).await;
        self.machines.settle(&key.namespace).await?;
        let Some(set) = self.sets.get(&key) else { return Ok(Next::OnChange) };
        if set.parent::<MachineDeployment>() != head {
            return Ok(Next::NOW);
        }

        let mut report = Report::default();
        let outcome = match &set.spec {
            _ if set.deleted => match ownership::dismantle(&self.sets, &set, &self.machines).await {
                Ok(true) => return Ok(Next::OnChange),
                outcome => outcome.map(|_| Next::OnChange),
            },
            Err(invalid) => {
                report.failure = Some(Condition::replica_failure("InvalidSpec", invalid.to_string()));
                Ok(Next::OnChange)
            }
            Ok(spec) => self.tend_set(&set, &spec.effective_template(), &mut report).await,
        };
        let next = match outcome {
            Err(error) if error.is_lasting() => {
                report.failure.get_or_insert(Condition::replica_failure("FailedUpdate", error.to_string()));
                Next::Backoff
            }
            outcome => outcome?,
        };
        // No status may claim to have observed an edit that came meanwhile. That edit brings another pass.
        match self.sets.get(&key).filter(|latest| (&latest.id.uid, latest.generation) == (&set.id.uid, set.generation))
        {
            Some(latest) => self.report_set(latest, report).await.map(|()| next),
            None => Ok(next),
        }
    }

    async fn tend_set(
        &self,
        set: &Arc<Stored<MachineSet>>,
        template: &MachineTemplate,
        report: &mut Report,
    ) -> Result<Next, Error> {
        let set = self.sets.set_finalizer(set, names::FINALIZER, true).await?;
        ownership::claim(&self.sets, &set, &self.machines).await?;
        let ripens = self.resize(set.clone(), template, report).await?;
        self.propagate(&set, template).await?;
        Ok(if report.failure.is_some() { Next::Backoff } else { Next::earliest(ripens) })
    }

    /// Returns when time alone will change the plan.
    async fn resize(
        &self,
        set: Arc<Stored<MachineSet>>,
        template: &MachineTemplate,
        report: &mut Report,
    ) -> Result<Option<Timestamp>, Error> {
        let now = Timestamp::now();
        let own = self.survey(set, now);
        let (allowance, ripens) = self.allowance(&own, now);
        let members: Vec<Member> = own.machines.iter().map(|(machine, standing)| member(machine, *standing)).collect();
        let plan = set::plan(own.view.replicas, &members, allowance);

        report.operation = plan.wait.map(|wait| {
            let operation = if wait == Wait::Ceiling { Operation::Create } else { Operation::Delete };
            LastOperation::new(operation, Outcome::Processing, wait.to_string())
        });
        if !plan.remove.is_empty() {
            self.sets.confirm(&own.set).await?;
            let doomed: Vec<_> = plan.remove.iter().map(|&index| &own.machines[index].0).collect();
            let deletes = doomed
                .iter()
                .map(async |machine| self.machines.delete(machine).await.map(|()| machine.name().to_owned()));
            self.account(&own.set, Operation::Delete, join_all(deletes).await, report)?;
        }
        let created = self.create_machines(&own, template, plan.create).await?;
        self.account(&own.set, Operation::Create, created, report)?;
        Ok(ripens)
    }

    fn allowance(&self, own: &Survey, now: Timestamp) -> (Allowance, Option<Timestamp>) {
        let (Some(head), Some(owner)) = (own.set.parent::<MachineDeployment>(), own.set.controller()) else {
            return (Allowance::UNBOUNDED, own.ripens);
        };
        let deployment = self.deployments.get(&head).filter(|deployment| *deployment.id.uid == *owner.uid);
        let bounds = deployment.as_ref().and_then(|deployment| Some(deployment.spec.as_ref().ok()?.bounds()));
        let mut siblings = deployment.map(|deployment| self.sets.find(&deployment.children())).unwrap_or_default();
        siblings.retain(|sibling| sibling.key() != own.set.key());
        let siblings: Vec<Survey> = siblings.into_iter().map(|sibling| self.survey(sibling, now)).collect();
        let family = || siblings.iter().chain([own]);
        let views: Vec<_> = family().map(|survey| survey.view).collect();
        (Allowance::within(bounds, own.view.replicas, &views), family().filter_map(|survey| survey.ripens).min())
    }

    /// Says what became of a batch of creates or deletes. One that met a stale cache fails the pass, to be made anew.
    fn account(
        &self,
        set: &Stored<MachineSet>,
        operation: Operation,
        outcomes: Vec<Result<String, Error>>,
        report: &mut Report,
    ) -> Result<(), Error> {
        let done: Vec<&str> = outcomes.iter().flatten().map(String::as_str).collect();
        if let Some(first) = done.first() {
            let message = match done.len() {
                1 => format!("{operation:?}d machine {first}"),
                count => format!("{operation:?}d {count} machines"),
            };
            self.context.events.normal(set, &format!("Successful{operation:?}"), &message);
            report.operation = Some(LastOperation::new(operation, Outcome::Successful, message));
        }
        match outcomes.into_iter().filter_map(Result::err).min_by_key(Error::is_stale) {
            Some(error) if error.is_stale() => return Err(error),
            Some(error) => {
                report.operation = Some(LastOperation::new(operation, Outcome::Failed, error.to_string()));
                report.failure = Some(Condition::replica_failure(&format!("Failed{operation:?}"), error.to_string()));
            }
            None => {}
        }
        Ok(())
    }

    /// Gives the machines that stay all of the template that needs no new VM.
    async fn propagate(&self, set: &Stored<MachineSet>, template: &MachineTemplate) -> Result<(), Error> {
        let machines = self.machines.find(&set.children());
        let patches = machines.iter().filter(|machine| !machine.deleted).filter_map(|machine| {
            let spec = machine.spec.as_ref().ok()?;
            let mut class = spec.class.clone()?;
            class.kind.clone_from(&template.spec.class.as_ref()?.kind);
            let wanted =
                MachineSpec { class: Some(class), provider_id: spec.provider_id.clone(), ..template.spec.clone() };
            let patch = (wanted != *spec).then(|| patch::between(spec, &wanted))??;
            Some(self.machines.patch(machine, json!({"spec": patch})))
        });
        try_join_all(patches).await.map(drop)
    }

    async fn report_set(&self, set: Arc<Stored<MachineSet>>, report: Report) -> Result<(), Error> {
        let now = Timestamp::now();
        let survey = self.survey(set, now);
        let (set, before, census) = (&survey.set, &survey.set.status, survey.view.census);
        let labels = || set.spec.iter().flat_map(|spec| &spec.template.metadata.labels);
        let fully_labeled = survey
            .machines
            .iter()
            .filter(|(machine, _)| labels().all(|(key, value)| machine.labels.get(key) == Some(value)));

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
            replicas: census.total,
            fully_labeled_replicas: fully_labeled.count().try_into().unwrap_or(u32::MAX),
            ready_replicas: census.ready,
            available_replicas: census.available,
            conditions: before.conditions.iter().filter(|other| !is_failure(other)).chain(&failure).cloned().collect(),
            last_operation: operation.map(|operation| operation.dated(old_operation, now)).or(old_operation.cloned()),
            failed_machines: failed_machines([&survey]),
            ..before.clone()
        };
        self.sets.set_status(set, &status).await?;
        self.warn_if_new(set, old_failure, failure.as_ref());
        Ok(())
    }
}

fn member(machine: &Stored<Machine>, standing: Standing) -> Member {
    Member {
        standing,
        priority: machine.parsed_annotation(names::PRIORITY).unwrap_or(names::DEFAULT_PRIORITY),
        marked: machine.parsed_annotation(names::MARKED_FOR_DELETION),
        created: machine.created,
    }
}
