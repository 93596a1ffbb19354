//! `cluster.x-k8s.io/v1beta1`, the core of Cluster API.

mod deployment;
mod deployment_status;
mod health_check;
mod machine;
mod machine_status;
mod machine_template;
mod metadata;
mod providers;
mod references;
mod set;
mod set_status;
mod templates;
mod workload_clusters;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::cluster_api::{self as wire, names};
use machinist::api::crds::Api;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::{gardener, names as own};
use machinist::cluster::{Cache, Error, Externals, Key, Lookup, Meta, Stored, Subscribers};

use self::workload_clusters::WorkloadClusters;
use crate::fleet::deployment::{DeploymentKind, Deployments, RevisionAnnotations};
use crate::fleet::machine::MachineKind;
use crate::fleet::{Adapted, Adapter, Affected, Connection, Context, ServedApi, Suspension};

type CapiMachine = Adapted<Stored<wire::Machine>, ClusterApi>;
type CapiSet = Adapted<Stored<wire::MachineSet>, ClusterApi>;
type CapiDeployment = Adapted<Stored<wire::MachineDeployment>, ClusterApi>;
type CapiHealthCheck = Adapted<Stored<wire::MachineHealthCheck>, ClusterApi>;
type CapiTemplate = Adapted<Stored<MachineTemplate>, ClusterApi>;

static MACHINE_KIND: MachineKind = MachineKind {
    loop_name: "cluster-api-machine",
    is_namespaced: true,
    finalizer: names::MACHINE_FINALIZER,
    node_finalizer: gardener::names::NODE_FINALIZER,
    crds: &["machines.cluster.x-k8s.io", "machinesets.cluster.x-k8s.io", "machinedeployments.cluster.x-k8s.io"],
    has_driver_state_field: false,
    rival_controller: Some("Cluster API's own controller"),
};

static DEPLOYMENT_KIND: DeploymentKind = DeploymentKind {
    deployment_loop_name: "cluster-api-machinedeployment",
    set_loop_name: "cluster-api-machineset",
    deployment_finalizer: names::DEPLOYMENT_FINALIZER,
    set_finalizer: names::SET_FINALIZER,
    annotations: RevisionAnnotations {
        revision: names::REVISION,
        history: names::REVISION_HISTORY,
        desired_replicas: names::DESIRED_REPLICAS,
        max_replicas: names::MAX_REPLICAS,
    },
    scaled_reason: "SuccessfulScale",
    releases_children: false,
    validates_template_first: true,
};

/// The caches hold the objects of every watch filter, so that those may be relabelled in any order.
pub struct ClusterApi {
    context: Arc<Context>,
    machines: Arc<Cache<Stored<wire::Machine>>>,
    sets: Arc<Cache<Stored<wire::MachineSet>>>,
    pub deployments: Arc<Cache<Stored<wire::MachineDeployment>>>,
    health_checks: Arc<Cache<Stored<wire::MachineHealthCheck>>>,
    clusters: Arc<Cache<Stored<wire::Cluster>>>,
    pub templates: Arc<Cache<Stored<MachineTemplate>>>,
    /// The objects of bootstrap and infrastructure providers, whose kinds are found at run time.
    pub externals: Externals,
    workload_clusters: Arc<WorkloadClusters>,
}

impl ClusterApi {
    pub async fn start(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        let control = &context.control;
        let namespaces = &context.settings.namespaces;
        let (deployments, sets, machines, health_checks, clusters, templates) = tokio::try_join!(
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start_as(control, namespaces, true),
            Cache::start_as(control, namespaces, true),
        )?;
        Ok(Arc::new(Self {
            context: context.clone(),
            machines,
            sets,
            deployments,
            health_checks,
            clusters,
            templates,
            externals: Externals::new(control, namespaces),
            workload_clusters: WorkloadClusters::new(context.clone()),
        }))
    }

    pub fn served_api(self: &Arc<Self>) -> ServedApi {
        let machines = CapiMachine::view(&self.machines, self, |machine| machine as _);
        let deployments = Deployments {
            kind: &DEPLOYMENT_KIND,
            deployments: CapiDeployment::view(&self.deployments, self, |deployment| deployment as _),
            sets: CapiSet::view(&self.sets, self, |set| set as _),
            machines: machines.clone(),
        };
        ServedApi {
            deployments: Some(deployments),
            health_checks: Some(CapiHealthCheck::view(&self.health_checks, self, |check| check as _)),
            templates: Some(CapiTemplate::view(&self.templates, self, |template| template as _)),
            ..ServedApi::new(Api::ClusterApi, &self.context, self.clone(), &MACHINE_KIND, machines)
        }
    }

    /// Returns why an `object` of the cluster with this name must be left as it is, if it must.
    fn suspension(&self, object: &Meta, cluster_name: Option<&str>) -> Option<Suspension> {
        let filter = self.context.settings.watch_filter.as_ref();
        let cluster = || self.clusters.get(&object.key().sibling(cluster_name?));
        // A Cluster that cannot be read may be paused.
        let is_paused = |cluster: Arc<Stored<wire::Cluster>>| {
            cluster.spec.as_ref().map_or(true, |spec| spec.as_ref().is_some_and(|spec| spec.paused == Some(true)))
        };
        if object.annotation(own::OTHER_CONTROLLER).is_some() {
            Some(Suspension::OtherController)
        } else if filter.is_some() && object.labels.get(names::WATCH_FILTER) != filter {
            Some(Suspension::OtherManager)
        } else if object.annotation(names::PAUSED).is_some() || cluster().is_some_and(is_paused) {
            Some(Suspension::Paused)
        } else {
            None
        }
    }

    /// Returns a reference to the Cluster as an owner that is no controller, if there is such a Cluster.
    fn cluster_as_owner(&self, cluster: &Key) -> Option<OwnerReference> {
        let cluster = self.clusters.get(cluster).filter(|cluster| !cluster.deleted)?;
        Some(OwnerReference { controller: None, block_owner_deletion: None, ..cluster.as_controller() })
    }

    /// Asks the API server before it says no, since what is decided by the answer is decided for good.
    async fn has_cluster(&self, cluster: &Key) -> Result<bool, Error> {
        Ok(self.clusters.get_or_refresh(cluster).await?.is_some())
    }

    fn connection(&self, cluster: &Key, joins_target: bool) -> Connection {
        if joins_target {
            self.context.connection()
        } else if !self.context.control.is_read_only() {
            self.workload_clusters.connection(cluster)
        } else if self.has_node_in_target(cluster) {
            self.context.connection()
        } else {
            Connection::NoCluster
        }
    }

    /// A person's command reads no Secret, so it can see a workload cluster only if that is its own target.
    fn has_node_in_target(&self, cluster: &Key) -> bool {
        let has_joined = |machine: Arc<Stored<wire::Machine>>| machine.status.node_ref.is_some().then_some(machine);
        let machine = self.machines.find_map(&Lookup::InCluster(cluster.clone()), has_joined);
        machine.is_some_and(|machine| self.context.connection().node(&machine_status::read(&machine)).is_some())
    }

    /// Returns the spec of the MachineTemplate that a `machine` in the namespace of `user` is made of, if it is of one.
    fn own_template(&self, user: &Key, machine: &wire::MachineSpec) -> Option<gardener::MachineSpec> {
        let reference = Some(&machine.infrastructure_ref).filter(|reference| reference.is_ours())?;
        let template = self.templates.get(&user.sibling(&reference.name))?;
        Some(template.spec.as_ref().ok()?.template.spec.clone())
    }
}

#[async_trait::async_trait]
impl Adapter for ClusterApi {
    fn watch_references(self: Arc<Self>, affected: &Arc<Subscribers<Affected>>) {
        references::watch(&self, affected);
    }

    fn workload_clusters(&self, namespace: &str) -> Vec<Connection> {
        let clusters = self.clusters.all().into_iter().filter(|cluster| *cluster.key().namespace == *namespace);
        clusters.map(|cluster| self.workload_clusters.connection(cluster.key())).collect()
    }

    async fn catch_up(&self) -> Result<(), Error> {
        self.clusters.catch_up().await
    }
}
