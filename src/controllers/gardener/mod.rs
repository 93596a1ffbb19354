//! The loops for `machine.sapcloud.io`, and which change wakes which.

mod class_edits;
mod deployment;
mod family;
mod inspect;
mod machine;
mod mcm_metrics;
mod replicas;
mod safeguard;
mod scalable;
mod set;

use std::collections::HashSet;
use std::sync::Arc;

use machinist::api::gardener::{Machine, MachineDeployment, MachineSet, names};
use machinist::api::removal;
use machinist::cluster::kinds::Node;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Cache, Error, Key, Lookup, Stored};
use tokio_util::sync::CancellationToken;

use super::Context;
use super::family::Families;
use super::machine::MachineLoop;
use super::metrics::{Gauges, Reporter};
use super::sweep::Roster;

pub struct Gardener {
    context: Arc<Context>,
    machines: Arc<Cache<Stored<Machine>>>,
    sets: Arc<Cache<Stored<MachineSet>>>,
    deployments: Arc<Cache<Stored<MachineDeployment>>>,
    families: Arc<Families<MachineDeployment, MachineSet, Machine>>,
    machine_loop: Arc<MachineLoop<Machine>>,
    omissions: Arc<replicas::Omissions>,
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
        let machine_loop = MachineLoop::new("machine", context.clone(), machines.clone(), safeguard);
        let queues = ["machinedeployment", "machineset"];
        let families = Families::new(&context, queues, deployments.clone(), sets.clone(), machines.clone());
        Ok(Arc::new(Self { context, machines, sets, deployments, families, machine_loop, omissions: Arc::default() }))
    }

    pub fn roster(&self) -> Arc<dyn Roster> {
        self.machine_loop.clone()
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        self.sets.catch_up().await
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        self.omissions.follow(&self.deployments);
        self.omissions.follow(&self.sets);
        // Not before now: a standby's queues would only fill.
        self.families.subscribe();
        self.subscribe();
        if self.context.gardener.mcm_metrics {
            METRICS.collect_unprefixed(mcm_metrics::Exporter::start(self));
        }
        tokio::join!(
            self.machine_loop.run(stop),
            self.families.run(
                stop,
                |key| self.clone().reconcile_deployment(key),
                |key| self.clone().reconcile_set(key)
            ),
        );
    }

    /// What wakes a loop here, beside what does in every API.
    fn subscribe(self: &Arc<Self>) {
        let this = self.clone();
        self.machines.subscribe(move |change| {
            let left = change.old.as_ref().filter(|_| change.affects(|machine| &machine.owners));
            let set = left.and_then(|machine| this.families.set_of(machine));
            set.filter(|set| !this.machines.any(&set.children())).inspect(|emptied| this.wake_peers(emptied));
        });

        let this = self.clone();
        self.sets.subscribe(move |change| {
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
            if change.affects(|deployment| {
                let consent = removal::consent(&deployment.annotations);
                (safeguard::is_protected(deployment), class_edits::is_renewing(deployment), consent)
            }) {
                change.versions().take(1).for_each(|deployment| this.wake_machines(&deployment.children()));
            }
        });

        let this = self.clone();
        self.context.classes.subscribe(move |class| {
            this.deployments
                .find(&Lookup::UsesClass(class.clone()))
                .iter()
                .for_each(|user| this.families.wake_family(user));
            // Machines that were updated in place have another class than their deployment.
            let sets: HashSet<Key> = this
                .machines
                .find(&Lookup::UsesClass(class.clone()))
                .iter()
                .filter_map(|machine| machine.parent::<MachineSet>())
                .collect();
            for set in &sets {
                this.families.wake_set(set);
            }
        });

        let Some(target) = &self.context.target else { return };
        let this = self.clone();
        target.subscribe_to_local_volumes(move |node| {
            this.machine_loop.near(node).iter().for_each(|machine| this.families.wake_above(machine));
        });
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.affects(|node: &Node| {
                (
                    node.view(),
                    &node.provider_id,
                    node.has_label(names::SELECTED_FOR_UPDATE),
                    node.annotation(names::PRESERVE),
                    removal::consent(&node.settings.annotations),
                )
            }) {
                change
                    .versions()
                    .flat_map(|node| this.machine_loop.near(node))
                    .for_each(|machine| this.families.wake_above(&machine));
            }
        });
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
        self.families.machines_of(sets).iter().for_each(|machine| self.machine_loop.wake(machine.key()));
    }
}

impl Reporter for Gardener {
    fn report(&self, gauges: &mut Gauges) {
        gauges.machines(&self.machine_loop);
        for stored in self.deployments.all() {
            let (desired, status) = (stored.spec.as_ref().ok().map(|spec| spec.replicas.unwrap_or(0)), &stored.status);
            let counted = [status.replicas, status.updated_replicas, status.ready_replicas, status.available_replicas];
            gauges.deployment(stored.key(), desired, counted, deployment::recorded_progress(status));
        }
    }
}
