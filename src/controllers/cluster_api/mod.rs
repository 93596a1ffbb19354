//! The loops for `cluster.x-k8s.io`, and which change wakes which.

mod capacity;
mod deployment;
mod family;
mod health_check;
mod inspect;
mod kit;
mod machine;
mod metadata;
mod other_controller;
mod scalable;
mod set;
mod workloads;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::Kind;
use machinist::api::cluster_api::{Cluster, Machine, MachineDeployment, MachineHealthCheck, MachineSet, names};
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::removal;
use machinist::cluster::{Cache, Error, Externals, Key, Lookup, Reconciler, Stored};
use tokio_util::sync::CancellationToken;

use self::health_check::Checks;
use self::workloads::Workloads;
use super::family::{Families, revisions};
use super::machine::{MachineKind, MachineLoop};
use super::metrics::{Gauges, Reporter};
use super::sweep::Roster;
use super::{Context, Reach, Target};

/// What the loops share.
pub struct Management {
    context: Arc<Context>,
    /// Every object is watched and counted all the same, so that they may be relabelled in any order.
    watch_filter: Option<String>,
    families: Arc<Families<MachineDeployment, MachineSet, Machine>>,
    clusters: Arc<Cache<Stored<Cluster>>>,
    health_checks: Arc<Cache<Stored<MachineHealthCheck>>>,
    templates: Arc<Cache<Stored<MachineTemplate>>>,
    externals: Externals,
    workloads: Arc<Workloads>,
    /// The objects on which another controller has just been seen.
    contested: Reconciler,
}

impl Management {
    fn serves<K: Kind>(&self, object: &Stored<K>) -> bool {
        let is_chosen = |wanted| object.labels.get(names::WATCH_FILTER) == Some(wanted);
        self.watch_filter.as_ref().is_none_or(is_chosen) && object.annotation(names::OTHER_CONTROLLER).is_none()
    }

    fn is_paused<K: Kind>(&self, object: &Stored<K>, cluster: Option<&String>) -> bool {
        let cluster = cluster.and_then(|name| self.clusters.get(&object.key().sibling(name)));
        let stops = |cluster: Arc<Stored<Cluster>>| {
            cluster.spec.as_ref().map_or(true, |spec| spec.as_ref().is_some_and(|spec| spec.paused == Some(true)))
        };
        object.annotation(names::PAUSED).is_some() || cluster.is_some_and(stops)
    }

    /// The Cluster as an owner that does not control, if there is one.
    fn cluster_as_owner(&self, cluster: &Key) -> Option<OwnerReference> {
        let cluster = self.clusters.get(cluster).filter(|cluster| !cluster.deleted)?;
        Some(OwnerReference { controller: None, block_owner_deletion: None, ..cluster.as_controller() })
    }

    fn reach_of(&self, cluster: &Key, joins_target: bool) -> Reach {
        match self.context.control.is_read_only() {
            false if !joins_target => self.workloads.reach(cluster),
            true if !joins_target && !self.has_node_in_target(cluster) => Reach::Nowhere,
            _ => self.context.reach(),
        }
    }

    /// For an onlooker, which reads no Secret and so connects to no workload cluster.
    fn has_node_in_target(&self, cluster: &Key) -> bool {
        let joined = |machine: Arc<Stored<Machine>>| machine.status.node_ref.is_some().then_some(machine);
        let machine = self.families.machines.find_map(&Lookup::InCluster(cluster.clone()), joined);
        machine.is_some_and(|machine| self.context.reach().node(&Machine::record(&machine)).is_some())
    }
}

pub struct ClusterApi {
    management: Arc<Management>,
    machine_loop: Arc<MachineLoop<Machine>>,
    checks: Arc<Checks>,
    template_queue: Reconciler,
}

impl ClusterApi {
    pub async fn start(context: Arc<Context>, watch_filter: Option<String>) -> Result<Arc<Self>, Error> {
        let (control, namespaces) = (&context.control, &context.namespaces);
        let (deployments, sets, machines, health_checks, clusters, templates) = tokio::try_join!(
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start_as(control, namespaces, true),
            Cache::start_as(control, namespaces, true),
        )?;
        let queues = ["cluster-api-machinedeployment", "cluster-api-machineset"];
        let management = Arc::new(Management {
            families: Families::new(&context, queues, deployments, sets, machines.clone()),
            externals: Externals::new(control, namespaces),
            workloads: Workloads::new(context.clone()),
            context: context.clone(),
            contested: Reconciler::new("other-controller", Duration::ZERO),
            watch_filter,
            clusters,
            health_checks,
            templates,
        });
        Ok(Arc::new(Self {
            machine_loop: MachineLoop::new("cluster-api-machine", context, machines, management.clone()),
            checks: Checks::new(management.clone()),
            template_queue: Reconciler::new("machinetemplate", Duration::ZERO),
            management,
        }))
    }

    pub fn roster(&self) -> Arc<dyn Roster> {
        self.machine_loop.clone()
    }

    pub fn machines(&self) -> Arc<Cache<Stored<Machine>>> {
        self.machine_loop.machines.clone()
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        let Management { families, clusters, .. } = &*self.management;
        let (deployments, sets, machines) = (&families.deployments, &families.sets, &families.machines);
        tokio::try_join!(deployments.catch_up(), sets.catch_up(), machines.catch_up(), clusters.catch_up()).map(drop)
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        let management = &self.management;
        self.subscribe_clusters();
        self.subscribe_references();
        self.subscribe_families();
        tokio::join!(
            self.machine_loop.run(stop),
            self.checks.run(stop),
            management.watch_for_other_controller(stop),
            management.families.run(
                stop,
                |key| management.clone().reconcile_deployment(key),
                |key| management.clone().reconcile_set(key),
            ),
            self.template_queue.run(stop, |key| management.clone().reconcile_template(key)),
        );
    }

    fn subscribe_families(self: &Arc<Self>) {
        let (families, this) = (&self.management.families, self.clone());
        families.subscribe();
        families.deployments.subscribe(move |change| {
            if change.affects(|deployment| (revisions::of(deployment), removal::consent(&deployment.annotations))) {
                let machines =
                    change.versions().take(1).flat_map(|head| this.management.families.machines_of(&head.children()));
                machines.for_each(|machine| this.machine_loop.wake(machine.key()));
            }
        });
    }

    fn subscribe_clusters(self: &Arc<Self>) {
        let (management, this) = (&self.management, self.clone());
        let families = management.families.clone();
        management.workloads.subscribe(
            move |cluster| families.machines.any(cluster) || families.deployments.any(cluster),
            move |cluster, target| {
                if let Some(target) = target {
                    this.machine_loop.watch(target);
                    this.watch(target);
                }
                this.wake_all(&Lookup::InCluster(cluster.clone()));
            },
        );
        management.context.target.as_ref().inspect(|target| self.watch(target));

        let this = self.clone();
        management.clusters.subscribe(move |change| {
            if change.affects(Stored::intent) {
                change.versions().take(1).for_each(|cluster| this.wake_all(&Lookup::InCluster(cluster.key().clone())));
            }
        });
    }

    fn subscribe_references(self: &Arc<Self>) {
        let (management, this) = (&self.management, self.clone());
        management.externals.subscribe(move |object| {
            let (key, mut owners) = (Key::of(object), object.owner_references.iter().flatten());
            match owners.find(|owner| owner.kind == "Machine" || owner.kind == "MachineSet") {
                Some(owner) if owner.kind == "Machine" => this.machine_loop.wake(&key.sibling(&owner.name)),
                Some(_) => this.machine_loop.wake(&key),
                // It may be a template, or the object of a Machine that came first.
                None => this.wake_users(&key),
            }
        });

        let this = self.clone();
        management.templates.subscribe(move |change| {
            for template in change.versions().take(1).filter(|_| change.affects(Stored::intent)) {
                this.template_queue.trigger(template.key());
                this.wake_users(template.key());
            }
        });
        let this = self.clone();
        management.context.classes.subscribe(move |class| {
            for template in this.management.templates.find(&Lookup::UsesClass(class.clone())) {
                this.template_queue.trigger(template.key());
                this.wake_pools(&Lookup::InNamespace(class.namespace.clone()));
            }
        });
        let this = self.clone();
        management.context.classes.secrets.subscribe(move |change| {
            let uses = change.versions().take(1).map(|secret| Lookup::UsesSecret(secret.id.key.clone()));
            uses.flat_map(|uses| this.machine_loop.machines.find(&uses))
                .for_each(|machine| this.machine_loop.wake(machine.key()));
        });
    }

    fn watch(self: &Arc<Self>, target: &Target) {
        let this = self.clone();
        target.subscribe_to_local_volumes(move |node| {
            this.machine_loop.near(node).iter().for_each(|machine| this.management.families.wake_above(machine));
        });
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            let counts =
                change.affects(|node| (node.view(), &node.provider_id, removal::consent(&node.settings.annotations)));
            if counts || change.affects(|node| (&node.conditions, &node.info)) {
                for machine in change.versions().flat_map(|node| this.machine_loop.near(node)) {
                    this.checks.wake_for(&machine);
                    this.machine_loop.wake(machine.key());
                    if counts {
                        this.management.families.wake_above(&machine);
                    }
                }
            }
        });
    }

    /// Those that refer to an object of this name, of whichever kind.
    fn wake_users(&self, object: &Key) {
        let refers = |machine: &Arc<Stored<Machine>>| {
            let spec = machine.spec.iter().filter(|_| machine.key().namespace == object.namespace);
            spec.flat_map(|spec| spec.bootstrap.config_ref.iter().chain([&spec.infrastructure_ref]))
                .any(|to| *to.name == *object.name)
        };
        self.machine_loop
            .machines
            .all()
            .into_iter()
            .filter(refers)
            .for_each(|machine| self.machine_loop.wake(machine.key()));
        self.wake_pools(&Lookup::InNamespace(object.namespace.clone()));
    }

    fn wake_pools(&self, lookup: &Lookup) {
        let families = &self.management.families;
        families
            .deployments
            .find(lookup)
            .iter()
            .for_each(|deployment| families.deployment_queue.trigger(deployment.key()));
        families.sets.find(lookup).iter().for_each(|set| families.set_queue.trigger(set.key()));
    }

    fn wake_all(&self, cluster: &Lookup) {
        self.wake_pools(cluster);
        self.checks.wake(cluster);
        self.machine_loop.machines.find(cluster).iter().for_each(|machine| self.machine_loop.wake(machine.key()));
    }
}

impl Reporter for ClusterApi {
    fn report(&self, gauges: &mut Gauges) {
        gauges.machines(&self.machine_loop);
        for stored in self.management.families.deployments.all() {
            let (desired, status) = (stored.spec.as_ref().ok().and_then(|spec| spec.replicas), &stored.status);
            let counted = [status.replicas, status.updated_replicas, status.ready_replicas, status.available_replicas];
            gauges.deployment(stored.key(), desired, counted, deployment::recorded_progress(status));
        }
    }
}
