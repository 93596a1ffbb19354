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
use crate::fleet::pool::{Provisioner, Provisioners, ResolvedPool};
use crate::fleet::{Fleet, ServedApi, Suspension};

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
    /// The pool's class, if the pool is Ready.
    class: Option<Key>,
}

impl AdoptionLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self { fleet: fleet.clone(), reconciler: Reconciler::new("adoption", Duration::from_millis(200)) })
    }

    fn adopters(&self, now: Timestamp) -> Vec<Adopter> {
        let describe = |(api, pool): (Arc<ServedApi>, Arc<dyn Provisioner>)| {
            let from =
                Key::global(pool.annotation(names::ADOPTS).filter(|_| !pool.deleted && api.node_classes.is_some())?);
            let resolved = ResolvedPool::of_spec(&api, &*pool, &pool.spec().ok()?, now);
            Some(Adopter { class: resolved.ok().map(|resolved| resolved.catalogue.class.clone()), api, pool, from })
        };
        Provisioners::served(&self.fleet).into_iter().filter_map(describe).collect()
    }

    /// Returns the APIs whose machines can be adopted.
    fn sources(&self) -> impl Iterator<Item = &Arc<ServedApi>> {
        self.fleet.provisioner_apis().filter(|api| api.node_classes.is_none())
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let adopters = self.adopters(Timestamp::now());
        // One machine that cannot be handed over must not hold up the others.
        let mut outcome = Ok(Requeue::OnChange);
        for source in self.sources() {
            for adopter in &adopters {
                adopter.release_class(source).await?;
            }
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
        let is_its_pools = machine.was_planned() || machine.provisioned().is_some_and(|own| own.owner().is_some());
        let is_settled = matches!(machine.observed().progress.stage, Stage::Running | Stage::Unhealthy)
            && machine.invalid().is_none()
            && machine.verified_vm(&source.context.settings.installation).is_some()
            && !machine.is_in_command()
            && !machine.is_replacement();
        // A machine that was deleted along with its Provisioner has no other pool to wait in.
        let is_due =
            if machine.deleted { machine.suspension() == Some(Suspension::HandedOver) } else { self.class.is_some() };
        is_its_pools && is_settled && is_due
    }

    /// Keeps a class that the Provisioner had inline from being deleted along with it.
    async fn release_class(&self, source: &ServedApi) -> Result<(), Error> {
        let classes = &source.context.classes.cache;
        let class = self.class.as_ref().and_then(|class| classes.get(class));
        let provisioner = source.provisioners.as_ref().and_then(|all| all.get(&self.from));
        let Some((class, provisioner)) = class.zip(provisioner).filter(|(class, owner)| class.is_owned_by(owner))
        else {
            return Ok(());
        };
        let others: Vec<_> = class.owners.iter().filter(|owner| *owner.uid != *provisioner.id.uid).collect();
        classes.patch(&class, json!({"metadata": {"ownerReferences": others}})).await.map(drop)
    }

    async fn create_successor(&self, machine: &dyn Machine) -> Result<(), Error> {
        let wire = successor(&*self.pool, machine);
        let wire =
            wire.ok_or_else(|| Error::permanent(&format!("adopt {}", machine.title()), "its records cannot be read"))?;
        let successor = self.api.machines.create_json(machine.key(), &wire).await?;
        let message = format!("{} has adopted it, with its VM, from Provisioner {}", self.pool.title(), self.from);
        self.api.context.events.normal(&successor, "Adopted", &message);
        Ok(())
    }
}

/// Returns the wire object that takes the `machine`'s place in the `pool`.
pub fn successor(pool: &dyn Provisioner, machine: &dyn Machine) -> Option<Value> {
    let state = machine.state();
    let kubelet = machine.provisioned()?.node_spec().ok()?.kubelet;
    let records = [
        (
            names::LAUNCH,
            json!(Launch { kubelet: Launch::kubelet_record(&kubelet), ..state.launch.as_deref()?.clone() }),
        ),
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
        for source in self.sources() {
            let this = self.clone();
            source.machines.subscribe(move |change| {
                if change.affects(|machine| (machine.intent(), machine.observed().progress.stage)) {
                    this.reconciler.trigger(&Key::all());
                }
            });
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_machines = |_: &Key| self.sources().map(|api| api.machines.count()).sum();
        self.reconciler.run_sized(&stop, count_machines, |_| self.clone().reconcile()).await;
    }
}
