//! The reconcile of a deployment.

use std::sync::Arc;

use engine::lifecycle::Trouble;
use engine::rollout::sizes::{Sizes, Wait};
use engine::rollout::{Bounds, history};
use jiff::Timestamp;
use machinist::cluster::{Error, Key, Lookup, Requeue};
use serde_json::json;

use super::observe::{self, Rollout};
use super::status::{self, Outcome};
use super::{RolloutLoop, dismissed, in_place, ownership};
use crate::fleet::deployment::{Deployment, DeploymentSpec, Deployments, Failure, Operation, SetRole, SetUpdate};
use crate::fleet::{Suspension, stand_back};

pub async fn reconcile(rollouts: Arc<RolloutLoop>, key: Key) -> Result<Requeue, Error> {
    let caches = &rollouts.caches;
    let _turn = rollouts.turns.lock(&key).await;
    caches.sets.settle(&key.namespace).await?;
    let Some(deployment) = caches.deployments.get(&key) else { return Ok(Requeue::OnChange) };
    let now = Timestamp::now();
    match deployment.suspension() {
        Some(Suspension::Upstream) => return dismissed::follow_upstream(caches, &deployment, now).await,
        Some(_) => return stand_back(&caches.deployments, &deployment).await,
        None => {}
    }
    let mut pass = Pass { rollouts: &rollouts, caches, deployment, now };
    let outcome = match pass.run().await {
        Ok(Some(outcome)) => outcome,
        Ok(None) => return Ok(Requeue::OnChange),
        Err(error) if error.is_permanent() => Failure::new(Operation::Update, error).into(),
        Err(error) => return Err(error),
    };
    status::write(&rollouts, &pass.observe(), outcome, now).await
}

/// One reconcile of one deployment.
pub struct Pass<'a> {
    pub rollouts: &'a RolloutLoop,
    pub caches: &'a Deployments,
    /// The latest version of the deployment, which each write replaces.
    pub deployment: Arc<dyn Deployment>,
    pub now: Timestamp,
}

impl Pass<'_> {
    fn observe(&self) -> Rollout {
        Rollout::observe(&self.rollouts.api, self.caches, self.deployment.clone(), self.now)
    }

    /// Reconciles the deployment. Returns `None` if no status is due, since the deployment is gone, has just been
    /// edited, or cannot be counted yet.
    async fn run(&mut self) -> Result<Option<Outcome>, Error> {
        let Deployments { kind, deployments, sets, .. } = self.caches;
        if observe::keeps_machines(&*self.deployment) {
            return Ok(Some(Outcome::default()));
        }
        if self.deployment.deleted {
            let is_gone =
                ownership::delete_children(deployments, &self.deployment, kind.deployment_finalizer, sets).await?;
            return Ok((!is_gone).then(Outcome::default));
        }

        let invalid = |invalid| Ok(Some(Failure::new(Operation::Validate, invalid).into()));
        match self.deployment.defaults_patch() {
            Ok(patch) => self.deployment = deployments.amend(&self.deployment, patch).await?,
            Err(problem) => return invalid(problem),
        }
        self.claim_sets().await?;
        if self.deployment.replicas().is_none() {
            match observe::replicas_or_default(self.caches, &*self.deployment) {
                Ok(replicas) => {
                    self.deployment =
                        deployments.patch(&*self.deployment, json!({"spec": {"replicas": replicas}})).await?;
                }
                Err(problem) => return invalid(problem),
            }
        }

        let spec = self.deployment.spec().map_err(Clone::clone)?;
        let machines = self.caches.machines_of(&self.deployment);
        if self.deployment.connection().is_connecting()
            || machines.iter().any(|machine| machine.connection().is_connecting())
        {
            return Ok(None);
        }
        dismissed::delete(self).await?;
        let rollout = self.observe();
        if let Some(revision) = spec.rollback_to.filter(|_| !spec.paused) {
            return self.roll_back(&rollout, revision).await.map(|()| None);
        }
        in_place::move_updated_machines(self, &rollout).await?;

        let outcome = self.roll(&spec, &rollout).await?;
        // Until the sets have their new sizes, the next reconcile would take other machines in place of those that
        // went.
        if outcome.sizes.is_some() {
            dismissed::forget(self).await?;
        }
        Ok(Some(outcome))
    }

    /// Adopts sets, and their machines too, since a restored set must not be counted before it has its machines.
    async fn claim_sets(&self) -> Result<(), Error> {
        let Deployments { kind, deployments, sets, machines } = self.caches;
        ownership::claim(deployments, &*self.deployment, sets, kind.releases_children).await?;
        if !machines.any(&Lookup::OwnerlessIn(self.deployment.key().namespace.clone())) {
            return Ok(());
        }
        for set in self.caches.sets_of(&self.deployment).iter().filter(|set| !set.deleted) {
            match ownership::claim(sets, &**set, machines, kind.releases_children).await {
                // The set's own reconcile meets the same error, and reports it.
                Err(error) if error.is_permanent() => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// This only edits the deployment. The next reconcile finds an old set with that template, and rolls to it.
    async fn roll_back(&self, rollout: &Rollout, revision: u64) -> Result<(), Error> {
        let deployment = &*self.deployment;
        let events = &self.rollouts.api.context.events;
        let target = rollout.rollback_target.as_deref();
        let is_unchanged = target.is_some_and(|set| set.template() == deployment.template());
        let patch = deployment.rollback_patch(target.filter(|_| !is_unchanged));
        self.caches.deployments.amend(&self.deployment, patch).await?;

        let not_found = "DeploymentRollbackRevisionNotFound";
        match target.map(|set| self.caches.revision_of(set)) {
            None if revision == 0 => events.warning(deployment, not_found, "There is no earlier revision"),
            None => events.warning(deployment, not_found, &format!("There is no revision {revision}")),
            Some(found) if is_unchanged => {
                events.warning(
                    deployment,
                    "DeploymentRollbackTemplateUnchanged",
                    &format!("Revision {found} has the same template"),
                );
            }
            Some(found) => events.normal(deployment, "DeploymentRollback", &format!("Rolled back to revision {found}")),
        }
        Ok(())
    }

    /// Checks the template if the rollout, as it was `before`, still needs new machines.
    async fn check_template(&self, before: &Rollout) -> Result<(), Trouble> {
        let is_due = match before.up_to_date() {
            Some(set) => set.counts.available < before.replicas,
            None => before.replicas > 0 || self.caches.kind.validates_template_first,
        };
        if is_due { self.deployment.check_template(before.sets.current.is_none()).await } else { Ok(()) }
    }

    async fn roll(&self, spec: &DeploymentSpec, before: &Rollout) -> Result<Outcome, Error> {
        let bad_template = self.check_template(before).await.err();
        let outage =
            self.deployment.connection().outage().or(before.sets.all().find_map(|set| set.outage.as_ref())).cloned();

        // That check may have taken a while, so the decision is made on a new observation.
        let rollout = self.observe();
        if let Some(invalid) = &rollout.invalid {
            return Ok(Failure::new(Operation::Validate, invalid.clone()).into());
        }
        let sizes = rollout.sizes(spec, bad_template.as_ref().or(outage.as_ref()).map(|trouble| &*trouble.message));
        let bounds = spec.strategy.bounds(rollout.replicas);

        let may_create_set = bad_template.is_none() || !self.caches.kind.validates_template_first;
        let set_created = rollout.sets.current.is_none() && sizes.current.is_some() && may_create_set;
        if set_created {
            let update = SetUpdate { role: self.current_role(&rollout), replicas: sizes.current, bounds };
            match self.deployment.create_set(&update, self.now).await {
                Err(error) if error.is_permanent() => return Ok(Failure::new(Operation::CreateSet, error).into()),
                outcome => outcome?,
            }
        }
        self.update_sets(&rollout, &sizes, bounds).await?;
        in_place::select_nodes(self, &rollout, sizes.select).await?;
        if matches!(sizes.wait, None | Some(Wait::Paused)) {
            self.prune_history(spec.history_limit).await?;
        }

        let is_unreachable = outage.is_some();
        let failure = bad_template.map(|trouble| Failure::new(Operation::CheckTemplate, trouble));
        let failure = failure.or(outage.map(|trouble| Failure::new(Operation::ReachCluster, trouble)));
        Ok(Outcome { sizes: Some(sizes), set_created, is_unreachable, failure })
    }

    fn current_role(&self, rollout: &Rollout) -> SetRole {
        SetRole::Current {
            newest_other_revision: rollout.sets.old.iter().map(|old| self.caches.revision_of(&old.set)).max(),
        }
    }

    /// The old sets are written first, since they shrink and so make the room that the current one grows into.
    async fn update_sets(&self, rollout: &Rollout, sizes: &Sizes, bounds: Bounds) -> Result<(), Error> {
        let mut updates = Vec::new();
        for (old, &size) in rollout.sets.old.iter().zip(&sizes.old) {
            let role = match sizes.current {
                _ if old.view.is_empty() => SetRole::Empty,
                Some(_) => SetRole::Replaced,
                None => SetRole::Old,
            };
            updates.push((old, size, role));
        }
        if let Some((current, size)) = rollout.sets.current.as_ref().zip(sizes.current) {
            updates.push((current, size, self.current_role(rollout)));
        }
        updates.retain(|(snapshot, ..)| !snapshot.set.deleted && snapshot.set.invalid().is_none());
        if updates.iter().any(|(snapshot, size, _)| *size < snapshot.view.replicas) {
            self.caches.deployments.confirm(&*self.deployment).await?;
        }

        for (snapshot, size, role) in updates {
            let before = snapshot.view.replicas;
            let update = SetUpdate { role, replicas: (size > 0 || before > 0).then_some(size), bounds };
            self.caches.sets.amend(&snapshot.set, self.deployment.set_patch(&*snapshot.set, &update)).await?;
            self.caches.kind.announce_size(
                &self.rollouts.api.context.events,
                &self.deployment,
                snapshot.set.name(),
                before,
                size,
            );
        }
        Ok(())
    }

    /// Deletes the empty old sets beyond the `limit`.
    async fn prune_history(&self, limit: Option<u32>) -> Result<(), Error> {
        // Observing is not cheap, and a deployment rarely has more sets than it may keep.
        if limit.is_none_or(|limit| self.caches.sets.count_where(&self.deployment.children()) <= limit as usize) {
            return Ok(());
        }
        let sets = self.observe().sets;
        for index in history::expired(&sets.old_views(), limit) {
            let set = &sets.old[index].set;
            if !set.deleted {
                self.caches.sets.delete(&**set).await?;
            }
        }
        Ok(())
    }
}
