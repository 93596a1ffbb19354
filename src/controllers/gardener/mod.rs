//! The loops for `machine.sapcloud.io`, and which change wakes which.

mod class_edits;
mod deployment;
mod family;
mod in_use;
mod machine;
mod mcm_metrics;
mod metrics;
mod ownership;
mod safeguard;
mod set;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Context;
use super::machine::MachineLoop;
use super::sweep::Roster;
use crate::api::Kind;
use crate::api::gardener::{Condition, Machine, MachineDeployment, MachineSet, names};
use crate::cluster::kinds::Node;
use crate::cluster::metrics::METRICS;
use crate::cluster::{Cache, Error, Key, Locks, Lookup, Next, Queue, Stored};

/// A set or a deployment counts all of its machines on each pass, and writes what it counted.
const PACE: Duration = Duration::from_millis(100);

pub struct Gardener {
    context: Arc<Context>,
    machines: Arc<Cache<Stored<Machine>>>,
    sets: Arc<Cache<Stored<MachineSet>>>,
    deployments: Arc<Cache<Stored<MachineDeployment>>>,
    /// A deployment and its sets take turns, so that no two of them spend the same allowance.
    families: Locks<Key>,
    machine_loop: Arc<MachineLoop<Machine>>,
    set_queue: Queue,
    deployment_queue: Queue,
    class_queue: Queue,
    secret_queue: Queue,
}

impl Gardener {
    pub async fn start(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        let (control, namespaces) = (&context.control, &context.namespaces);
        let (machines, deployments) = (context.classes.machines.clone(), context.deployments.clone());
        let sets = Cache::start(control, namespaces).await?;
        let safeguard = safeguard::Protection {
            context: context.clone(),
            machines: machines.clone(),
            sets: sets.clone(),
            deployments: deployments.clone(),
        };
        Ok(Arc::new(Self {
            machine_loop: MachineLoop::new(context.clone(), machines.clone(), safeguard),
            context,
            machines,
            sets,
            deployments,
            families: Locks::default(),
            set_queue: Queue::new("machineset", PACE),
            deployment_queue: Queue::new("machinedeployment", PACE),
            class_queue: Queue::new("machineclass", Duration::ZERO),
            secret_queue: Queue::new("secret", Duration::ZERO),
        }))
    }

    pub fn roster(&self) -> Arc<dyn Roster> {
        self.machine_loop.clone()
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        self.sets.catch_up().await
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        // Not before now: a standby's queues would only fill.
        self.subscribe_rollouts();
        self.subscribe_in_use();
        METRICS.collect(metrics::Fleet(self.clone()));
        if self.context.gardener.mcm_metrics {
            METRICS.collect_unprefixed(mcm_metrics::Exporter::start(self));
        }
        tokio::join!(
            self.machine_loop.run(stop),
            self.serve(&self.set_queue, stop, Self::reconcile_set),
            self.serve(&self.deployment_queue, stop, Self::reconcile_deployment),
            self.serve(&self.class_queue, stop, Self::reconcile_class),
            self.serve(&self.secret_queue, stop, Self::reconcile_secret),
        );
    }

    async fn serve<F>(self: &Arc<Self>, queue: &Queue, stop: &CancellationToken, reconcile: fn(Arc<Self>, Key) -> F)
    where
        F: Future<Output = Result<Next, Error>> + Send + 'static,
    {
        queue.run(stop, |key| reconcile(self.clone(), key)).await;
    }

    /// Sends a Warning event for a bad condition, unless it was there `before`.
    fn warn_if_new<K: Kind>(&self, object: &Stored<K>, before: Option<&Condition>, now: Option<&Condition>) {
        let words = |condition: &Condition| Some((condition.reason.clone()?, condition.message.clone()?));
        if let Some((reason, message)) = now.and_then(words).filter(|now| before.and_then(words).as_ref() != Some(now))
        {
            self.context.events.warning(object, &reason, &message);
        }
    }

    fn subscribe_rollouts(self: &Arc<Self>) {
        let this = self.clone();
        self.machines.subscribe(move |change| {
            change.versions().for_each(|machine| this.wake_above(machine));
            let left = change.old.as_ref().filter(|_| change.affects(|machine| &machine.owners));
            let set = left.and_then(|machine| this.sets.get(&machine.parent::<MachineSet>()?));
            set.filter(|set| !this.machines.any(&set.children())).inspect(|emptied| this.wake_peers(emptied));
        });

        let this = self.clone();
        self.sets.subscribe(move |change| {
            for set in change.versions() {
                if change.affects(Stored::intent) {
                    this.set_queue.add(set.key());
                }
                ownership::suitors(set, &this.deployments).for_each(|key| this.deployment_queue.add(&key));
            }
            let marks = |set: &Stored<MachineSet>| {
                (set.annotation(names::PREFER_NO_SCHEDULE).is_some(), set.labels.contains_key(names::SCALE_UP_DISABLED))
            };
            if let (Some(old), Some(new)) = (&change.old, &change.new)
                && (marks(old) != marks(new) || old.owners != new.owners)
            {
                this.wake_peers(new);
            }
        });

        let this = self.clone();
        self.deployments.subscribe(move |change| {
            if change.affects(Stored::intent) {
                change.versions().for_each(|deployment| this.wake_family(deployment));
            }
            if change.affects(|deployment| (safeguard::is_protected(deployment), class_edits::is_renewing(deployment)))
            {
                change.versions().take(1).for_each(|deployment| this.wake_machines(&deployment.children()));
            }
        });

        let this = self.clone();
        self.context.classes.subscribe(move |class| {
            this.deployments.find(&Lookup::UsesClass(class.clone())).iter().for_each(|user| this.wake_family(user));
            // Machines that were updated in place have another class than their deployment.
            let sets: HashSet<Key> = this
                .machines
                .find(&Lookup::UsesClass(class.clone()))
                .iter()
                .filter_map(|machine| machine.parent::<MachineSet>())
                .collect();
            for set in &sets {
                this.wake_set(set);
            }
        });

        let Some(target) = &self.context.target else { return };
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.affects(|node: &Node| {
                (
                    node.view(),
                    &node.provider_id,
                    node.has_label(names::SELECTED_FOR_UPDATE),
                    node.annotation(names::PRESERVE),
                )
            }) {
                change
                    .versions()
                    .flat_map(|node| this.machine_loop.near(node))
                    .for_each(|machine| this.wake_above(&machine));
            }
        });
    }

    fn wake_above(&self, machine: &Stored<Machine>) {
        ownership::suitors(machine, &self.sets).for_each(|set| self.wake_set(&set));
    }

    fn wake_set(&self, key: &Key) {
        self.set_queue.add(key);
        let deployment = self.sets.get(key).and_then(|set| self.deployments.get(&set.parent::<MachineDeployment>()?));
        deployment.inspect(|deployment| self.wake_family(deployment));
    }

    /// The set has changed what a rollout asks of the Nodes, its own and its siblings'.
    fn wake_peers(&self, set: &Stored<MachineSet>) {
        match set.controller() {
            Some(owner) => self.wake_machines(&Lookup::OwnedBy(owner.uid.as_str().into())),
            None => {
                self.machines.find(&set.children()).iter().for_each(|machine| self.machine_loop.wake(machine.key()));
            }
        }
    }

    fn wake_machines(&self, sets: &Lookup) {
        let machines = self.sets.find(sets).into_iter().flat_map(|set| self.machines.find(&set.children()));
        machines.for_each(|machine| self.machine_loop.wake(machine.key()));
    }

    /// Any machine changes what every set of its deployment is allowed to do.
    fn wake_family(&self, deployment: &Stored<MachineDeployment>) {
        self.deployment_queue.add(deployment.key());
        for set in self.sets.find(&deployment.children()) {
            if set.spec.as_ref().is_ok_and(|spec| spec.replicas > Some(0)) || self.machines.any(&set.children()) {
                self.set_queue.add(set.key());
            }
        }
    }
}
