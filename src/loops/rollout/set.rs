//! The reconcile of a set.

use std::sync::Arc;

use engine::keep::Removal;
use engine::rollout::overshoot::Count;
use engine::rollout::set::{self, Wait};
use engine::rollout::{Allowance, Bounds, ReplicaState, SetView, Strategy};
use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::removal::DELETED_BY;
use machinist::api::state::DeletedBy;
use machinist::cluster::{Error, Key, Requeue};
use serde_json::json;

use super::split_set::SplitSet;
use super::{RolloutLoop, dismissed, last_to_go, ownership};
use crate::fleet::deployment::{
    Deployment, Deployments, Failure, MachineBatch, MachineSet, Operation, SetReport, SetSnapshot,
};
use crate::fleet::machine::Machine;
use crate::fleet::numbering::{NewName, Numbering};
use crate::fleet::stand_back;

pub async fn reconcile(rollouts: Arc<RolloutLoop>, key: Key) -> Result<Requeue, Error> {
    let caches = &rollouts.caches;
    let deployment = rollouts.deployment_key_of(&key);
    let _turn = rollouts.turns.lock(deployment.as_ref().unwrap_or(&key)).await;
    caches.machines.settle(&key.namespace).await?;
    let Some(set) = caches.sets.get(&key) else { return Ok(Requeue::OnChange) };
    if set.suspension().is_some() {
        return stand_back(&caches.sets, &set).await;
    }
    if caches.deployments.controller_key(&set) != deployment {
        return Err(Error::conflict(&format!("act on {key}"), "it has another owner"));
    }

    let mut pass = Pass { rollouts: &rollouts, caches, set, now: Timestamp::now(), outcome: Outcome::default() };
    match pass.run().await {
        Ok(Status::Due) => {}
        Ok(Status::NotDue) => return Ok(Requeue::OnChange),
        Err(error) if error.is_permanent() => pass.outcome.failure = Some(Failure::new(Operation::Update, error)),
        Err(error) => return Err(error),
    }
    pass.write_status().await?;

    let Outcome { deleted, created, failure, requeue_at, .. } = pass.outcome;
    let needs_retry = deleted.error.is_some()
        || created.error.is_some()
        || failure.is_some_and(|failure| failure.operation != Operation::Validate);
    Ok(if needs_retry { Requeue::Backoff } else { Requeue::earliest(requeue_at) })
}

enum Status {
    Due,
    /// The set is gone, or its machines cannot be counted yet.
    NotDue,
}

#[derive(Default)]
struct Outcome {
    deleted: MachineBatch,
    created: MachineBatch,
    wait: Option<Wait>,
    failure: Option<Failure>,
    /// When time alone will change the plan.
    requeue_at: Option<Timestamp>,
}

/// What a set is to do now.
#[derive(Default)]
struct Decision {
    delete: Vec<Arc<dyn Machine>>,
    /// Those of them that a rollout replaces, whose drains wait for room.
    replaced: Vec<Arc<dyn Machine>>,
    /// These machines would be deleted, but for their local volumes.
    withheld: Vec<Arc<dyn Machine>>,
    create: u32,
    wait: Option<Wait>,
}

/// One reconcile of one set.
struct Pass<'a> {
    rollouts: &'a RolloutLoop,
    caches: &'a Deployments,
    /// The latest version of the set, which each write replaces.
    set: Arc<dyn MachineSet>,
    now: Timestamp,
    outcome: Outcome,
}

impl Pass<'_> {
    fn observe(&self, set: &Arc<dyn MachineSet>) -> SetSnapshot {
        SetSnapshot::observe(&self.rollouts.api, self.caches, set, self.now)
    }

    fn deployment(&self) -> Option<Arc<dyn Deployment>> {
        self.caches.deployments.controller_of(&self.set)
    }

    fn bounds(&self) -> Option<Bounds> {
        let deployment = self.deployment()?;
        Some(deployment.spec().ok()?.strategy.bounds(deployment.replicas()?))
    }

    async fn run(&mut self) -> Result<Status, Error> {
        let Deployments { kind, sets, machines, .. } = self.caches;
        if self.set.deleted {
            self.propagate_template().await?;
            let is_gone = ownership::delete_children(sets, &self.set, kind.set_finalizer, machines).await?;
            return Ok(if is_gone { Status::NotDue } else { Status::Due });
        }
        if let Some(invalid) = self.fill_in_and_claim().await? {
            self.outcome.failure = Some(invalid);
            return Ok(Status::Due);
        }
        let own = self.observe(&self.set);
        if own.is_connecting {
            return Ok(Status::NotDue);
        }
        let own = self.preserve_failed_machines(own).await?;
        self.resize(own).await?;
        self.propagate_template().await.map(|()| Status::Due)
    }

    /// Fills in the set's defaults, and adopts and releases machines. Returns the failure of a set that is invalid.
    async fn fill_in_and_claim(&mut self) -> Result<Option<Failure>, Error> {
        let Deployments { kind, sets, machines, .. } = self.caches;
        match self.set.defaults_patch() {
            Ok(patch) => self.set = sets.amend(&self.set, patch).await?,
            Err(invalid) => return Ok(Some(Failure::new(Operation::Validate, invalid))),
        }
        ownership::claim(sets, &*self.set, machines, kind.releases_children).await?;

        let (observed_generation, counted) = self.set.last_count();
        if self.set.replicas().is_none() {
            let staying = self.observe(&self.set).view.counts.staying();
            match self.set.default_replicas((observed_generation.is_some() || staying > 0).then_some(staying)) {
                Ok(replicas) => self.set = sets.patch(&*self.set, json!({"spec": {"replicas": replicas}})).await?,
                Err(invalid) => return Ok(Some(Failure::new(Operation::Validate, invalid))),
            }
        }
        if self.set.controller().is_none() && observed_generation != self.set.generation {
            dismissed::refresh_if_shrunk(machines, &*self.set, Some(counted)).await?;
        }
        Ok(None)
    }

    /// Begins and ends the preservations that the set makes of its own accord. Returns the set as it is afterwards.
    async fn preserve_failed_machines(&self, own: SetSnapshot) -> Result<SetSnapshot, Error> {
        let auto_preserve =
            set::plan_auto_preserve(self.set.spec().auto_preserve_max, own.view.replicas, &own.members());
        if auto_preserve == set::AutoPreservePlan::default() {
            return Ok(own);
        }
        for (indexes, preserve) in [(auto_preserve.preserve, true), (auto_preserve.release, false)] {
            for machine in own.machines_at(&indexes).collect_vec() {
                let patch = machine.preservable().and_then(|preservable| preservable.auto_preserve_patch(preserve));
                self.caches.machines.amend(&machine, patch).await?;
            }
        }
        Ok(self.observe(&self.set))
    }

    async fn resize(&mut self, own: SetSnapshot) -> Result<(), Error> {
        let context = &self.rollouts.api.context;
        let deployment = self.deployment();
        let mut siblings = deployment.as_ref().map(|deployment| self.caches.sets_of(deployment)).unwrap_or_default();
        siblings.retain(|sibling| sibling.key() != self.set.key());
        let siblings = siblings.iter().map(|sibling| self.observe(sibling)).collect_vec();
        self.outcome.requeue_at = siblings.iter().chain([&own]).filter_map(|set| set.requeue_at).min();
        let siblings = siblings.iter().map(|sibling| sibling.view).collect_vec();

        let class_key = deployment.as_ref().and_then(|deployment| deployment.spec().ok()?.class);
        let class = class_key.and_then(|key| context.classes.cache.get(&key));
        let split = match &deployment {
            Some(deployment) => self.sized_parts(&**deployment, &own, &siblings).await,
            None => None,
        };
        let is_split = split.is_some();
        let class = class.filter(|_| split.as_ref().is_some_and(|split| split.is_class_edit));
        let mut parts = split.map_or_else(|| vec![own], |split| vec![split.stale, split.fresh]);
        let replacer = deployment.as_deref().filter(|deployment| is_split || self.is_being_replaced(*deployment));
        for (index, part) in
            parts.iter_mut().enumerate().filter(|(_, part)| part.view.counts.staying() > part.view.replicas)
        {
            part.consider_pods(&self.rollouts.api);
            if let Some(deployment) = replacer.filter(|_| index == 0) {
                last_to_go::mark(self.rollouts, deployment, part, self.now).await?;
            }
        }
        let decision = self.decide(&parts, &siblings, replacer.is_some());

        self.outcome.wait = decision.wait;
        for machine in &decision.withheld {
            self.announce_withheld(&**machine);
        }
        // No size of a set stands behind these deletions, so the objects that do are read live.
        if let Some(deployment) = deployment.filter(|_| is_split && !decision.delete.is_empty()) {
            self.caches.deployments.confirm(&*deployment).await?;
            if let Some(class) = class {
                context.classes.cache.confirm(&class).await?;
            }
        }
        self.outcome.deleted = delete_machines(self.rollouts, &*self.set, &decision.delete, &decision.replaced).await?;
        if decision.create > 0 && self.set.spec().may_create {
            self.create_machines(decision.create).await
        } else {
            self.numbering().repair().await
        }
    }

    /// Whether the set is an old one, whose machines a rollout gives up for new ones while it keeps others in service.
    fn is_being_replaced(&self, deployment: &dyn Deployment) -> bool {
        let is_gradual = deployment.spec().is_ok_and(|spec| spec.strategy != Strategy::Recreate);
        let is_old = self.caches.newest_set(deployment).is_some_and(|newest| newest.id.uid != self.set.id.uid);
        is_gradual && is_old && self.caches.is_rolling(deployment) && deployment.replicas() > Some(0)
    }

    fn numbering(&self) -> Numbering<'_, dyn MachineSet> {
        Numbering {
            parents: &self.caches.sets,
            parent: &*self.set,
            next_ordinal: self.set.state().next_ordinal,
            machines: &self.caches.machines,
            own: self.caches.machines.find(&self.set.children()),
            name: |set, ordinal| set.machine_name(ordinal),
        }
    }

    /// Returns the set's two parts at the sizes that they should have now, if some machines are to be replaced.
    async fn sized_parts(
        &self,
        deployment: &dyn Deployment,
        own: &SetSnapshot,
        siblings: &[SetView],
    ) -> Option<SplitSet> {
        let mut split = SplitSet::of(&self.rollouts.api, deployment, own, siblings)?;
        let obstacle = deployment.check_template(false).await.err();
        let sizes = split.sizes(
            deployment.spec().ok()?.strategy,
            deployment.replicas()?,
            obstacle.as_ref().map(|trouble| &*trouble.message),
        );
        split.stale.view.replicas = sizes.old[0];
        split.fresh.view.replicas = sizes.current?;
        Some(split)
    }

    /// Plans for each of the set's `parts`, within the bounds that they share with the set's `siblings`. If the
    /// set `is_replaced`, then that holds for its first part.
    fn decide(&self, parts: &[SetSnapshot], siblings: &[SetView], is_replaced: bool) -> Decision {
        let all = parts.iter().map(|part| part.view).chain(siblings.iter().copied()).collect_vec();
        let has_deployment = self.caches.deployments.controller_key(&self.set).is_some();
        let mut decision = Decision::default();
        for (index, part) in parts.iter().enumerate() {
            let allowance = if has_deployment {
                Allowance::within(self.bounds(), part.view.replicas, &all)
            } else {
                Allowance::UNBOUNDED
            };
            let plan = set::plan(part.view.replicas, &part.members(), allowance);
            decision.delete.extend(part.machines_at(&plan.remove));
            if is_replaced && index == 0 {
                let chosen = plan.remove.iter().map(|&member| &part.machines[member]);
                let in_service = chosen
                    .filter(|(_, member)| !matches!(member.state, ReplicaState::Failed | ReplicaState::Dismissed));
                decision.replaced.extend(in_service.map(|(machine, _)| machine.clone()));
            }
            decision.withheld.extend(part.machines_at(&plan.withheld));
            // New machines are of the class as it is now, so only the last part, the fresh one, creates any.
            decision.create = plan.create;
            decision.wait = plan.wait.or(decision.wait);
        }
        decision
    }

    fn announce_withheld(&self, machine: &dyn Machine) {
        let api = &self.rollouts.api;
        let volume = api.occupancy(machine).and_then(|occupancy| occupancy.blocking_volume(Removal::Replacement));
        if let Some(volume) = volume.filter(|_| !machine.deleted) {
            api.context.events.warning(machine, volume.reason(), &format!("The machine is kept: {}", volume.advice()));
        }
    }

    async fn create_machines(&mut self, count: u32) -> Result<(), Error> {
        let set = self.set.clone();
        let factory = match set.machine_factory().await {
            Ok(factory) => factory,
            Err(trouble) => {
                self.outcome.failure = Some(Failure::new(Operation::CheckTemplate, trouble));
                return Ok(());
            }
        };
        let create = |NewName { name, ordinal, .. }| factory.create(name, ordinal).boxed();
        let outcomes = self.numbering().create(count as usize, &create).await?;
        self.outcome.created = summarise(self.rollouts, &*set, "Create", outcomes)?;
        Ok(())
    }

    /// Gives the machines all of the template that needs no new VM.
    async fn propagate_template(&self) -> Result<(), Error> {
        let machines = self.caches.machines.find(&self.set.children());
        let patches = {
            let patch_for = self.set.machine_patches();
            machines
                .iter()
                .filter_map(|machine| Some(self.caches.machines.patch(&**machine, patch_for(&**machine)?)))
                .collect_vec()
        };
        try_join_all(patches).await.map(drop)
    }

    async fn write_status(&mut self) -> Result<(), Error> {
        // No status may claim to have observed an edit that came after this reconcile began.
        let latest = self.caches.sets.get(self.set.key());
        let Some(latest) =
            latest.filter(|latest| latest.id.uid == self.set.id.uid && latest.generation == self.set.generation)
        else {
            return Ok(());
        };
        self.set = latest;
        let snapshot = self.observe(&self.set);
        let frozen = self.freeze_or_thaw(snapshot.view).await?;
        let Outcome { deleted, created, wait, failure, .. } = &self.outcome;
        let report =
            SetReport { snapshot: &snapshot, wait: *wait, deleted, created, failure: failure.as_ref(), frozen };
        let update = self.set.status_update(&report, self.now);
        update.apply(&self.caches.sets, &self.set, &self.rollouts.api.context.events).await.map(drop)
    }

    /// Freezes a set that has far too many machines, or thaws it. Returns the message of a set that is frozen.
    async fn freeze_or_thaw(&mut self, view: SetView) -> Result<Option<String>, Error> {
        let set = self.set.clone();
        let Some(freezable) = set.freezable() else { return Ok(None) };
        let context = &self.rollouts.api.context;
        let margins = context.settings.overshoot;
        let (observed_generation, counted) = set.last_count();
        let count = Count {
            replicas: view.replicas,
            ceiling: self.bounds().map(|bounds| bounds.ceiling),
            machines: view.counts.total,
            before: (observed_generation.or(Some(1)) == set.generation).then_some(counted),
        };
        let was_frozen = freezable.is_frozen();
        let is_frozen = !set.deleted && !freezable.is_thaw_requested() && count.is_frozen(was_frozen, margins);
        self.set = self.caches.sets.amend(&set, freezable.freeze_patch(is_frozen)).await?;

        let message = is_frozen.then(|| freezable.frozen_message(count.limit(margins)));
        match &message {
            Some(message) if !was_frozen => context.events.warning(&set, "FrozeMachineSet", message),
            None if was_frozen => context.events.normal(&set, "UnfrozeMachineSet", "The set may create machines again"),
            _ => {}
        }
        Ok(message)
    }
}

/// Deletes the `chosen` machines. Those that are also `replaced` are marked as a rollout's.
pub async fn delete_machines(
    rollouts: &RolloutLoop,
    set: &dyn MachineSet,
    chosen: &[Arc<dyn Machine>],
    replaced: &[Arc<dyn Machine>],
) -> Result<MachineBatch, Error> {
    let RolloutLoop { api, caches, .. } = rollouts;
    if !chosen.is_empty() {
        caches.sets.confirm(set).await?;
    }
    // A deletion that was cut short must not leave its mark, or a later deletion by the user would not count as theirs.
    for machine in caches.machines.find(&set.children()) {
        let is_marked =
            !machine.deleted && matches!(machine.state().deleted_by, Some(DeletedBy::Manager | DeletedBy::Rollout));
        if is_marked && chosen.iter().all(|other| other.key() != machine.key()) {
            caches.machines.annotate(&machine, DELETED_BY, None).await?;
        }
    }
    let mut deletions = Vec::new();
    for machine in chosen {
        let is_replaced = replaced.iter().any(|other| other.key() == machine.key());
        let by = if is_replaced { DeletedBy::Rollout } else { DeletedBy::Manager };
        deletions.push(async move { api.delete_machine(&**machine, by).await.map(|()| machine.name().to_owned()) });
    }
    summarise(rollouts, set, "Delete", join_all(deletions).await)
}

/// Records an event for the machines that were created or deleted. A batch that met only conflicts fails the reconcile.
fn summarise(
    rollouts: &RolloutLoop,
    set: &dyn MachineSet,
    verb: &str,
    outcomes: Vec<Result<String, Error>>,
) -> Result<MachineBatch, Error> {
    let (names, errors): (Vec<_>, Vec<_>) = outcomes.into_iter().partition_result();
    let done = match &names[..] {
        [] => None,
        [only] => Some(format!("{verb}d machine {only}")),
        all => Some(format!("{verb}d {} machines", all.len())),
    };
    if let Some(message) = &done {
        rollouts.api.context.events.normal(set, format!("Successful{verb}"), message);
    }
    match errors.into_iter().min_by_key(Error::is_conflict) {
        Some(error) if error.is_conflict() => Err(error),
        error => Ok(MachineBatch { done, error }),
    }
}
