//! The loops for `karpenter.sh`, and which change wakes which.

mod disruption;
mod hosts;
mod inline;
mod inspect;
mod launch;
mod machine;
mod planner;
mod setbacks;
mod status;
mod supply;

use std::sync::Arc;
use std::time::Duration;

use engine::batch;
use engine::lifecycle::Stage;
use jiff::Timestamp;
use machinist::api::karpenter::{Machine, Provisioner, names, resources};
use machinist::api::removal;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Cache, Error, Key, Lookup, Reconciler, Stored};
use tokio_util::sync::CancellationToken;

pub use self::disruption::DisruptionSettings;
use self::disruption::Disruptor;
use self::planner::Planner;
use self::setbacks::Setbacks;
use super::machine::{MachineKind, MachineLoop};
use super::metrics::{Gauges, Reporter};
use super::scheduling::{Host, Scheduling};
use super::sweep::Roster;
use super::{Context, Target};

#[derive(Clone, Copy, Debug)]
pub struct ProvisionerSettings {
    pub batch: batch::Limits,
    pub reserve: bool,
    pub reserve_for: Duration,
    pub disruption: DisruptionSettings,
}

/// What the loops share.
pub struct Provisioning {
    context: Arc<Context>,
    settings: ProvisionerSettings,
    target: Arc<Target>,
    provisioners: Arc<Cache<Stored<Provisioner>>>,
    machines: Arc<Cache<Stored<Machine>>>,
    scheduling: Arc<Scheduling>,
    setbacks: Setbacks,
    planner: Planner,
    disruptor: Disruptor,
    status_queue: Reconciler,
}

impl Provisioning {
    /// Where a class is that is given by its name alone.
    fn home(&self) -> &str {
        &self.context.home
    }

    /// These kinds have no namespace, so several managers may see one object. It goes with its class.
    fn serves(&self, class_namespace: Option<&str>) -> bool {
        class_namespace.is_none_or(|namespace| self.context.serves(namespace))
    }

    fn served(&self) -> Vec<Arc<Stored<Provisioner>>> {
        let mut all = self.provisioners.all();
        all.retain(|provisioner| self.serves(provisioner.annotation(names::SERVED_FROM)));
        all.sort_by_key(|provisioner| provisioner.key().clone());
        all
    }

    fn machines_of(&self, provisioner: &Key) -> Vec<Arc<Stored<Machine>>> {
        self.machines.find(&Lookup::ProvisionedBy(provisioner.name.clone()))
    }

    fn node_of(&self, machine: &Stored<Machine>) -> Option<Arc<Node>> {
        self.target.nodes.of_vm(machine.provider_id(), machine.annotation(names::NODE_NAME))
    }

    fn wake_provisioners(&self) {
        self.provisioners.all().iter().for_each(|provisioner| self.status_queue.trigger(provisioner.key()));
        self.planner.wake();
        self.disruptor.wake();
    }
}

pub struct Karpenter {
    shared: Arc<Provisioning>,
    machine_loop: Arc<MachineLoop<Machine>>,
}

impl Karpenter {
    pub async fn start(
        context: Arc<Context>,
        scheduling: Arc<Scheduling>,
        settings: ProvisionerSettings,
    ) -> Result<Arc<Self>, Error> {
        let (provisioners, machines) =
            tokio::try_join!(Cache::start(&context.control, &[]), Cache::start(&context.control, &[]))?;
        let shared = Arc::new(Provisioning {
            context: context.clone(),
            planner: Planner::new(&scheduling),
            machines: machines.clone(),
            setbacks: Setbacks::default(),
            disruptor: Disruptor::new(),
            status_queue: Reconciler::new("provisioner", Duration::from_millis(200)),
            settings,
            target: scheduling.target.clone(),
            provisioners,
            scheduling,
        });
        Ok(Arc::new(Self {
            machine_loop: MachineLoop::new("provisioner-machine", context, machines, shared.clone()),
            shared,
        }))
    }

    pub fn roster(&self) -> Arc<dyn Roster> {
        self.machine_loop.clone()
    }

    pub fn machines(&self) -> Arc<Cache<Stored<Machine>>> {
        self.shared.machines.clone()
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.shared.hosts()
    }

    /// For when a catalogue has changed.
    pub fn wake(&self) {
        self.shared.wake_provisioners();
    }

    pub fn wake_planner(&self) {
        self.shared.planner.wake();
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        tokio::try_join!(self.shared.provisioners.catch_up(), self.shared.machines.catch_up()).map(drop)
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        let shared = &self.shared;
        self.subscribe_to_supply();
        self.subscribe_to_demand();
        shared.subscribe_to_disruption();
        tokio::join!(
            self.machine_loop.run(stop),
            shared.status_queue.run_sized(
                stop,
                |key| shared.machines_of(key).len(),
                |key| shared.clone().reconcile_provisioner(key)
            ),
            shared.planner.queue.run(stop, |_| shared.clone().provision()),
            shared.disruptor.queue.run_sized(stop, |_| shared.machines.count(), |_| shared.clone().disrupt()),
        );
    }

    fn subscribe_to_supply(self: &Arc<Self>) {
        let shared = self.shared.clone();
        self.shared.provisioners.subscribe(move |change| {
            if change.affects(Stored::intent) {
                change.versions().take(1).for_each(|provisioner| shared.status_queue.trigger(provisioner.key()));
                shared.planner.wake();
            }
        });
        let this = self.clone();
        self.shared.provisioners.subscribe(move |change| {
            if change.affects(|provisioner| removal::consent(&provisioner.annotations)) {
                let machines =
                    change.versions().take(1).flat_map(|provisioner| this.shared.machines_of(provisioner.key()));
                machines.for_each(|machine| this.machine_loop.wake(machine.key()));
            }
        });
        let this = self.clone();
        self.shared.machines.subscribe(move |change| {
            let provisioners = change.versions().filter_map(Stored::provisioner);
            provisioners.for_each(|name| this.shared.status_queue.trigger(&Key::global(name)));
            if change.affects(|machine| {
                (
                    machine.deleted,
                    machine.generation,
                    machine.annotation(names::LAUNCH),
                    machine.annotation(names::REPLACES),
                    Machine::record(machine).failing,
                )
            }) {
                this.shared.planner.wake();
            }
            // Nothing else would, since only its status has changed.
            let is_lost = |machine: &&Arc<Stored<Machine>>| {
                let is_unlaunched = machine.planned_pods().next().is_some()
                    && machine::launch_failure(machine, Timestamp::now()).is_some();
                !machine.deleted && (is_unlaunched || machine::stage(&machine.status) == Stage::Failed)
            };
            let opens_or_closes = change.affects(|machine| machine.status.conditions.is(disruption::CLOSED, "True"));
            let due = change.new.iter().filter(|machine| opens_or_closes || is_lost(machine));
            due.for_each(|machine| this.machine_loop.wake(machine.key()));
        });
    }

    fn subscribe_to_demand(self: &Arc<Self>) {
        let this = self.clone();
        self.shared.target.pods.subscribe(move |change| {
            let waits =
                |pod: &Option<Arc<_>>| pod.as_deref().is_some_and(machinist::cluster::kinds::Pod::is_unschedulable);
            match (waits(&change.old), waits(&change.new)) {
                (false, true) => this.shared.planner.count_arrival(),
                (true, false) => {
                    let reservations =
                        change.old.iter().flat_map(|pod| &pod.pending).flat_map(|pending| &pending.reservations);
                    reservations.for_each(|machine| this.machine_loop.wake_soon(&Key::global(machine)));
                }
                _ => {}
            }
        });
        let shared = self.shared.clone();
        self.shared.target.nodes.subscribe(move |change| {
            if change.affects(|node| (node.view(), &node.settings.taints, &node.allocatable)) {
                shared.planner.wake_later();
            }
        });
    }
}

impl Reporter for Karpenter {
    fn report(&self, gauges: &mut Gauges) {
        gauges.machines(&self.machine_loop);
        for provisioner in self.shared.served() {
            let mut limits =
                provisioner.spec.iter().flat_map(|spec| &spec.limits).map(|limits| resources(&limits.resources));
            let launches =
                self.shared.machines_of(provisioner.key()).into_iter().filter_map(|machine| machine.launch());
            gauges.price(provisioner.key(), launches.fold(0, |sum, launch| launch.price_micros.saturating_add(sum)));
            gauges.provisioner(
                provisioner.key(),
                &resources(&provisioner.status.resources),
                &limits.next_back().unwrap_or_default(),
            );
        }
        gauges.unplaced_pods(self.shared.planner.notices.unplaced());
    }
}
