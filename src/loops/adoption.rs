//! The adoption loop: it gives a Provisioner's machines to the pool of another API that is annotated to take them over.
//!
//! No VM, Node or pod is touched. Each machine is handed over in three writes, and a new manager goes on after any:
//!
//! 1. The old machine is marked, so that no other loop acts on it any more.
//! 2. A machine of the new API is created, with the same name and the same records.
//! 3. The old machine loses its finalizer, and is deleted.

use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Stage;
use jiff::Timestamp;

use machinist::api::state::{Adopted, Launch, VerifiedVm};
use machinist::api::{names, removal};
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::Loop;
use crate::fleet::machine::{Machine, Provisioned};
use crate::fleet::pool::{Provisioner, Provisioners, ResolvedPool, adoptable_apis, adopts_from, is_adoptable};
use crate::fleet::{Context, Fleet, ServedApi, Suspension};

/// These annotations are about the machine's place in its old pool.
const LEFT_BEHIND: [&str; 4] = [names::HANDED_TO, names::ORDINAL, names::COMMAND, removal::DELETED_BY];

pub struct AdoptionLoop {
    fleet: Arc<Fleet>,
    reconciler: Reconciler,
}

/// A pool that takes over the machines of the Provisioner named `from`.
struct Adopter {
    api: Arc<ServedApi>,
    pool: Arc<dyn Provisioner>,
    from: Key,
    is_ready: bool,
}

impl AdoptionLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self { fleet: fleet.clone(), reconciler: Reconciler::new("adoption", Duration::from_millis(200)) })
    }

    fn adopters(&self, now: Timestamp) -> Vec<Adopter> {
        let describe = |(api, pool): (Arc<ServedApi>, Arc<dyn Provisioner>)| {
            let from = adopts_from(&api, &*pool)?;
            let resolved = ResolvedPool::of_spec(&api, &*pool, &pool.spec().ok()?, now);
            Some(Adopter { is_ready: resolved.is_ok(), api, pool, from })
        };
        Provisioners::served(&self.fleet).into_iter().filter_map(describe).collect()
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let adopters = self.adopters(Timestamp::now());
        // One machine that cannot be handed over must not hold up the others.
        let mut outcome = Ok(Requeue::OnChange);
        for source in adoptable_apis(&self.fleet) {
            for machine in source.machines.all() {
                let pool = machine.provisioned().and_then(Provisioned::provisioner);
                let adopter = adopters.iter().find(|adopter| Some(&adopter.from) == pool.as_ref());
                outcome = self.hand_over(source, machine, adopter).await.and(outcome);
            }
        }
        outcome
    }

    async fn hand_over(
        &self,
        source: &ServedApi,
        mut machine: Arc<dyn Machine>,
        adopter: Option<&Adopter>,
    ) -> Result<(), Error> {
        let is_marked = machine.annotation(names::HANDED_TO).is_some();
        let adopter = adopter.filter(|adopter| is_marked || adopter.may_take(source, &*machine));
        if machine.suspension() == Some(Suspension::OtherManager) || !(is_marked || adopter.is_some()) {
            return Ok(());
        }
        match (self.namesake(&*machine).await?, adopter) {
            (Some(namesake), _) if is_marked && namesake.observed().provider_id == machine.observed().provider_id => {}
            (None, Some(adopter)) => {
                machine = source.machines.annotate(&machine, names::HANDED_TO, Some(adopter.pool.name())).await?;
                adopter.create_successor(&*machine).await?;
            }
            (namesake, _) => {
                if let Some(namesake) = namesake {
                    let message = format!("It is not adopted, since there is a {} already", namesake.title());
                    self.fleet.context.events.warning(&machine, "AdoptionFailed", &message);
                }
                return source.machines.annotate(&machine, names::HANDED_TO, None).await.map(drop);
            }
        }
        let machine = source.machines.set_finalizer(&machine, source.machine_kind.finalizer, false).await?;
        source.machines.delete_any_version(&*machine).await
    }

    /// Reads live whether an adopting API has a machine with the name of this one.
    async fn namesake(&self, machine: &dyn Machine) -> Result<Option<Arc<dyn Machine>>, Error> {
        match self.fleet.provisioner_apis().find(|api| api.node_classes.is_some()) {
            Some(api) => api.machines.get_or_refresh(machine.key()).await,
            None => Ok(None),
        }
    }
}

impl Adopter {
    /// A machine that is starting or in a move is taken once that is over. One that was written by hand stays.
    fn may_take(&self, source: &ServedApi, machine: &dyn Machine) -> bool {
        let is_settled = matches!(machine.observed().progress.stage, Stage::Running | Stage::Unhealthy)
            && machine.invalid().is_none()
            && machine.verified_vm(&source.context.settings.installation).is_some()
            && !machine.is_in_command()
            && !machine.is_replacement();
        // A machine that was deleted along with its Provisioner has no other pool to wait in.
        is_adoptable(machine) && is_settled && (machine.deleted || self.is_ready)
    }

    async fn create_successor(&self, machine: &dyn Machine) -> Result<(), Error> {
        let wire = successor(&self.api.context, &*self.pool, machine);
        let wire =
            wire.ok_or_else(|| Error::permanent(&format!("adopt {}", machine.title()), "its records cannot be read"))?;
        let successor = self.api.machines.create_json(machine.key(), &wire).await?;
        let message = format!("{} has adopted it, with its VM, from Provisioner {}", self.pool.title(), self.from);
        self.api.context.events.normal(&successor, "Adopted", &message);
        Ok(())
    }
}

/// Returns the wire object that takes the `machine`'s place in the `pool`.
pub fn successor(context: &Context, pool: &dyn Provisioner, machine: &dyn Machine) -> Option<Value> {
    let state = machine.state();
    let kubelet = machine.provisioned()?.node_spec().ok()?.kubelet;
    let mut launch = Launch { kubelet: Launch::kubelet_record(&kubelet), ..state.launch.as_deref()?.clone() };
    // An inline class goes with its Provisioner, so the machine moves to the pool's class if that is a copy.
    let is_copy = |class: &Key| {
        let spec = |key: &Key| Some(json!(context.classes.cache.get(key)?.spec.as_ref().ok()?));
        *class.namespace == launch.class_namespace && spec(class).is_some() && spec(class) == spec(&launch.class_key())
    };
    if let Some(class) = pool.spec().ok()?.class.ok().filter(is_copy) {
        launch.class = class.name.to_string();
    }
    let records = [
        (names::LAUNCH, json!(launch)),
        (names::VERIFIED_VM, json!(VerifiedVm { adopted: true, ..state.vm.as_deref()?.clone() })),
        (names::ADOPTED, json!(Adopted { kind: machine.kind(), created: machine.created })),
    ];
    let mut annotations = machine.annotations.clone();
    annotations.retain(|key, _| !LEFT_BEHIND.contains(&key.as_str()));
    annotations.extend(records.map(|(key, record)| (key.into(), record.to_string())));
    pool.adopted_machine(machine, annotations)
}

#[async_trait::async_trait]
impl Loop for AdoptionLoop {
    fn watch(self: Arc<Self>) {
        self.reconciler.trigger(&Key::all());
        let this = self.clone();
        self.fleet.context.catalogues.changes.subscribe(move |_| this.reconciler.trigger(&Key::all()));
        for source in adoptable_apis(&self.fleet) {
            let this = self.clone();
            source.machines.subscribe(move |change| {
                if change.affects(|machine| (machine.intent(), machine.observed().progress.stage)) {
                    this.reconciler.trigger(&Key::all());
                }
            });
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_machines = |_: &Key| adoptable_apis(&self.fleet).map(|api| api.machines.count()).sum();
        self.reconciler.run_sized(&stop, count_machines, |_| self.clone().reconcile()).await;
    }
}
