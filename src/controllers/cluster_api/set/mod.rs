//! The MachineSet loop.

mod create;
mod status;

use std::sync::Arc;

use engine::rollout::SetView;
use futures::future::try_join_all;
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::api::cluster_api::{self as api, MachineDeployment, MachineSet, Metadata, SetSpec, names};
use machinist::cluster::{Error, Key, Requeue, Stored, patch};

pub use self::status::MACHINES_CREATED;
use super::Management;
use super::family::Survey;
use super::metadata::Marks;
use crate::controllers::Reach;
use crate::controllers::family::ownership;

type Set = Arc<Stored<MachineSet>>;

/// Why machines could not be created or deleted.
pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

impl Failure {
    pub fn new(reason: &'static str, cause: &impl ToString) -> Self {
        Self { reason, message: cause.to_string() }
    }

    pub fn needs_an_edit(&self) -> bool {
        self.reason == "InvalidSpec"
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::new("InvalidSpec", &invalid)
    }
}

impl Management {
    pub(super) async fn reconcile_set(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some((mut set, _turn)) = self.families.turn_of_set(&key).await? else { return Ok(Requeue::OnChange) };
        if !self.serves(&set) || self.is_paused(&set, set.spec.as_ref().ok().map(|spec| &spec.cluster_name)) {
            return Ok(Requeue::OnChange);
        }
        if !set.deleted && self.is_connecting(&self.families.machines.find(&set.children())) {
            return Ok(Requeue::OnChange);
        }
        let (ripens, failure) = match self.tend_set(&mut set).await {
            Ok(outcome) => outcome.map_or_else(|failure| (None, Some(failure)), |ripens| (ripens, None)),
            Err(error) if error.is_permanent() => (None, Some(Failure::new("FailedUpdate", &error))),
            Err(error) => return Err(error),
        };
        let retry = failure.as_ref().is_some_and(|failure| !failure.needs_an_edit());
        if let Some(latest) = self.families.unedited(&set) {
            self.report_set(&latest, failure).await?;
        }
        Ok(if retry { Requeue::Backoff } else { Requeue::earliest(ripens) })
    }

    /// Its counts would say that no machine is ready, for the moment that it takes.
    pub(super) fn is_connecting(&self, machines: &[Arc<Stored<api::Machine>>]) -> bool {
        machines.iter().any(|machine| matches!(self.reach_of_machine(machine), Reach::Connecting))
    }

    /// Returns when time alone will change the plan.
    async fn tend_set(&self, set: &mut Set) -> Result<Result<Option<Timestamp>, Failure>, Error> {
        let (sets, machines) = (&self.families.sets, &self.families.machines);
        if set.deleted {
            if let Ok(spec) = &set.spec {
                self.propagate(set, spec).await?;
            }
            return ownership::dismantle(sets, set, machines).await.map(|_| Ok(None));
        }
        let (spec, marks) = match self.complete_set(set) {
            Ok(complete) => complete,
            Err(invalid) => return Ok(Err(invalid.into())),
        };
        let before = Marks::of(set).beside(&set.spec.as_ref().ok());
        *set = sets.amend(set, patch::between(&before, &marks.beside(&spec))).await?;
        self.families.claim_machines(set, set.status.observed_generation, set.status.replicas).await?;
        let outcome = self.resize(set, &spec).await?;
        self.propagate(set, &spec).await.map(|()| outcome)
    }

    /// With what upstream's webhook would have filled in.
    fn complete_set(&self, set: &Set) -> Result<(SetSpec, Marks), Invalid> {
        let (mut spec, mut marks) = (set.spec.clone()?, Marks::of(set));
        let cluster = set.key().sibling(&spec.cluster_name);
        if spec.replicas.is_none() {
            let before = set.status.observed_generation.map(|_| self.survey(set, Timestamp::now()).view.replicas);
            spec.replicas = Some(api::default_replicas(&set.annotations, before)?);
        }
        let autoscaled = set.annotation(names::MAX_SIZE).is_some();
        let own = (names::SET_NAME, set.name());
        spec.template.complete(&mut spec.selector, &cluster.name, own, autoscaled);
        spec.template.ensure_usable(&spec.selector, own, &cluster.namespace)?;
        marks.place(&cluster.name, self.cluster_as_owner(&cluster));
        marks.hold(names::SET_FINALIZER);
        Ok((spec, marks))
    }

    async fn resize(&self, set: &Set, spec: &SetSpec) -> Result<Result<Option<Timestamp>, Failure>, Error> {
        let now = Timestamp::now();
        let mut own = self.survey(set, now);
        let siblings: Vec<Survey> =
            self.families.siblings(set).iter().map(|sibling| self.survey(sibling, now)).collect();
        let family: Vec<SetView> = siblings.iter().chain([&own]).map(|survey| survey.view).collect();
        let bounds = self.families.deployment_of(set).and_then(|deployment| deployment.spec.as_ref().ok()?.bounds());
        let plan = own.plan::<MachineDeployment>(bounds, &family, &|machine| self.occupancy(machine));
        own.named(&plan.withheld).for_each(|machine| self.families.announce_kept(&machine, self.occupancy(&machine)));

        let doomed: Vec<_> = own.named(&plan.remove).collect();
        if let Some(refusal) = self.families.delete_machines(set, &doomed).await?.refusal {
            return Ok(Err(Failure::new("FailedDelete", &refusal)));
        }
        let count = if set.annotation(names::DISABLE_CREATE).is_some() { 0 } else { plan.create };
        let created = self.create_machines(&own, spec, count).await?;
        Ok(created.map(|()| siblings.iter().chain([&own]).filter_map(|survey| survey.ripens).min()))
    }

    /// Gives the machines all of the template that needs no new VM. One that is being deleted gets only the timeouts.
    async fn propagate(&self, set: &Set, spec: &SetSpec) -> Result<(), Error> {
        let (machines, flowing) = (self.families.machines.find(&set.children()), flowing(set, spec));
        let patches = machines.iter().filter_map(|machine| {
            let (before, marks) = (machine.spec.as_ref().ok()?, Marks::of(machine));
            let (after, mut wanted) = (before.following(&spec.template.spec), marks.clone());
            if !machine.deleted {
                wanted.receive(&flowing);
            }
            let differs = after != *before || wanted.metadata != marks.metadata;
            let patch = differs.then(|| patch::between(&marks.beside(before), &wanted.beside(&after)))??;
            Some(self.families.machines.patch(machine, patch))
        });
        try_join_all(patches).await.map(drop)
    }
}

/// What the set passes on to its Machines.
fn flowing(set: &Set, spec: &SetSpec) -> Metadata {
    let mut metadata = spec.template.metadata.clone();
    metadata.labels.insert(names::SET_NAME.into(), names::label_value(set.name()));
    metadata
        .labels
        .extend(set.labels.get_key_value(names::DEPLOYMENT_NAME).map(|(key, value)| (key.clone(), value.clone())));
    metadata
}
