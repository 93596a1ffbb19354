//! The MachineSet loop.

mod create;
pub mod freeze;
mod status;

use std::sync::Arc;

use engine::rollout::SetView;
use engine::rollout::set::{self, Wait};
use futures::future::try_join_all;
use jiff::Timestamp;
use machinist::api::gardener::{
    Condition, LastOperation, MachineDeployment, MachineSet, MachineSpec, MachineTemplate, Operation, Outcome, names,
};
use machinist::cluster::{Error, Key, Requeue, Stored, patch};
use serde_json::json;

use self::status::Report;
use super::family::Survey;
use super::{Gardener, class_edits};
use crate::controllers::family::ownership;

impl Gardener {
    pub(super) async fn reconcile_set(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some((set, _turn)) = self.families.turn_of_set(&key).await? else { return Ok(Requeue::OnChange) };
        let mut report = Report::default();
        let outcome = match &set.spec {
            _ if set.deleted => match ownership::dismantle(&self.sets, &set, &self.machines).await {
                Ok(true) => return Ok(Requeue::OnChange),
                outcome => outcome.map(|_| Requeue::OnChange),
            },
            Err(invalid) => {
                report.failure = Some(Condition::replica_failure("InvalidSpec", invalid.to_string()));
                Ok(Requeue::OnChange)
            }
            Ok(spec) => self.tend_set(&set, &spec.effective_template(), &mut report).await,
        };
        let next = match outcome {
            Err(error) if error.is_permanent() => {
                report.failure.get_or_insert(Condition::replica_failure("FailedUpdate", error.to_string()));
                Requeue::Backoff
            }
            outcome => outcome?,
        };
        match self.families.unedited(&set) {
            Some(latest) => self.report_set(latest, report).await.map(|()| next),
            None => Ok(next),
        }
    }

    async fn tend_set(
        &self,
        set: &Arc<Stored<MachineSet>>,
        template: &MachineTemplate,
        report: &mut Report,
    ) -> Result<Requeue, Error> {
        let set = self.sets.set_finalizer(set, names::FINALIZER, true).await?;
        self.families.claim_machines(&set, set.status.observed_generation, set.status.replicas).await?;
        let set = self.restore_replicas(set).await?;
        let ripens = self.resize(set.clone(), template, report).await?;
        self.propagate(&set, template).await?;
        Ok(if report.failure.is_some() { Requeue::Backoff } else { Requeue::earliest(ripens) })
    }

    /// Returns when time alone will change the plan.
    async fn resize(
        &self,
        set: Arc<Stored<MachineSet>>,
        template: &MachineTemplate,
        report: &mut Report,
    ) -> Result<Option<Timestamp>, Error> {
        let now = Timestamp::now();
        let mut own = self.preserve_failed(self.survey(&set, now)).await?;
        let deployment = self.families.deployment_of(&own.set);
        let siblings: Vec<Survey> =
            self.families.siblings(&own.set).iter().map(|sibling| self.survey(sibling, now)).collect();
        let ripens = siblings.iter().chain([&own]).filter_map(|survey| survey.ripens).min();
        let others: Vec<SetView> = siblings.iter().map(|survey| survey.view).collect();

        let class = self.context.classes.cache.get(&own.set.key().sibling(template.spec.class_name()));
        let mut renewal = match &deployment {
            Some(deployment)
                if class_edits::may_renew(deployment, &own, &others) && !self.has_lost_replicas(deployment) =>
            {
                self.renewal(deployment, &own).await
            }
            _ => None,
        };
        let is_renewing = renewal.is_some();
        let parts = renewal.as_mut().map_or(vec![&mut own], |split| vec![&mut split.stale, &mut split.fresh]);
        let family: Vec<SetView> = parts.iter().map(|part| part.view).chain(others).collect();
        let bounds = deployment.as_ref().filter(|deployment| !self.has_lost_replicas(deployment));
        let bounds = bounds.and_then(|deployment| Some(deployment.spec.as_ref().ok()?.bounds()));
        let (mut doomed, mut create, mut wait) = (Vec::new(), 0, None);
        for part in parts {
            let plan = part.plan::<MachineDeployment>(bounds, &family, &|machine| self.occupancy(machine));
            doomed.extend(part.named(&plan.remove));
            part.named(&plan.withheld)
                .for_each(|machine| self.families.announce_kept(&machine, self.occupancy(&machine)));
            (create, wait) = (plan.create, plan.wait.or(wait));
        }
        if own.is_closed() || freeze::is_frozen(&own.set) {
            create = 0;
        }

        report.operation = wait.map(|wait| {
            let operation = if wait == Wait::Ceiling { Operation::Create } else { Operation::Delete };
            LastOperation::new(operation, Outcome::Processing, wait.to_string())
        });
        if let (Some(deployment), Some(class), true) = (&deployment, &class, is_renewing && !doomed.is_empty()) {
            self.deployments.confirm(deployment).await?;
            self.context.classes.cache.confirm(class).await?;
        }
        report.note(Operation::Delete, self.families.delete_machines(&own.set, &doomed).await?);
        report.note(Operation::Create, self.create_machines(&own, template, create).await?);
        Ok(ripens)
    }

    /// The set's two parts at the sizes that they should have now, if some of its machines predate their class.
    async fn renewal(&self, deployment: &Stored<MachineDeployment>, own: &Survey) -> Option<class_edits::Split> {
        let (mut split, spec) = (self.split(own)?, deployment.spec.as_ref().ok()?);
        let obstacle = self.context.classes.check(&own.set.key().sibling(spec.template.spec.class_name())).await.err();
        let sizes = split.sizes(spec, obstacle.as_ref().map(|trouble| trouble.message.as_str()));
        (split.stale.view.replicas, split.fresh.view.replicas) = (sizes.old[0], sizes.current?);
        Some(split)
    }

    /// Returns the set as it is afterwards.
    async fn preserve_failed(&self, own: Survey) -> Result<Survey, Error> {
        let limit = own.set.spec.as_ref().ok().and_then(|spec| spec.auto_preserve_failed_machine_max);
        let keeping = set::keeping(limit.unwrap_or(0), own.view.replicas, &own.members());
        if keeping == set::Keeping::default() {
            return Ok(own);
        }
        for (chosen, value) in [(keeping.preserve, Some(names::AUTO_PRESERVED)), (keeping.release, None)] {
            for index in chosen {
                self.machines.annotate(&own.machines[index].0, names::PRESERVE, value).await?;
            }
        }
        Ok(self.survey(&own.set, Timestamp::now()))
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
}
