//! `cluster.x-k8s.io`, the core of Cluster API.
//!
//! We either run these kinds instead of upstream's core, or leave them to it and build on top. [`installation`] finds
//! out which.

mod cluster;
mod cluster_status;
mod conditions;
mod deployment;
mod deployment_status;
mod drain_rules;
mod health_check;
mod installation;
mod machine;
mod machine_deletion;
mod machine_readiness;
mod machine_status;
mod machine_template;
mod metadata;
mod node_class;
mod providers;
mod references;
mod set;
mod set_status;
mod templates;
mod v1beta1;
mod workload_clusters;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::cluster_api::{self as wire, Conditions, CrdSchema, Reference, names};
use machinist::api::crds::Api;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::{gardener, names as own};
use machinist::cluster::{Cache, Error, Externals, Key, Lookup, Meta, Stored, Subscribers};
use serde_json::{Value, json};

use self::drain_rules::MachineDrainRules;
use self::installation::{Installation, MACHINE_CRD};
use self::node_class::MachineDriver;
use self::workload_clusters::WorkloadClusters;
use crate::fleet::deployment::{DeploymentKind, Deployments, RevisionAnnotations};
use crate::fleet::machine::MachineKind;
use crate::fleet::{Adapted, Adapter, Affected, Connection, Context, ServedApi, Suspension};

type CapiCluster = Adapted<Stored<wire::Cluster>, ClusterApi>;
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
    crds: &[MACHINE_CRD, "machinesets.cluster.x-k8s.io", "machinedeployments.cluster.x-k8s.io"],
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

pub struct ClusterApi {
    context: Arc<Context>,
    installation: Arc<Installation>,
    machines: Arc<Cache<Stored<wire::Machine>>>,
    sets: Arc<Cache<Stored<wire::MachineSet>>>,
    pub deployments: Arc<Cache<Stored<wire::MachineDeployment>>>,
    health_checks: Arc<Cache<Stored<wire::MachineHealthCheck>>>,
    clusters: Arc<Cache<Stored<wire::Cluster>>>,
    drain_rules: Arc<MachineDrainRules>,
    pub templates: Arc<Cache<Stored<MachineTemplate>>>,
    /// The objects of bootstrap and infrastructure providers, whose kinds are found at run time.
    pub externals: Externals,
    workload_clusters: Arc<WorkloadClusters>,
}

impl ClusterApi {
    pub async fn start(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        let control = &context.control;
        let namespaces = &context.settings.namespaces;
        let (deployments, sets, machines, health_checks, clusters, rules, templates, installation) = tokio::try_join!(
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start(control, namespaces),
            Cache::start_as(control, namespaces, true),
            Cache::start_as(control, namespaces, true),
            Cache::start_as(control, namespaces, true),
            Installation::start(context),
        )?;
        let installation = Arc::new(installation);
        let drain_rules = Arc::new(MachineDrainRules { rules, machines: machines.clone(), clusters: clusters.clone() });
        if let Some(target) = &context.target {
            target.drain_rules.get_or_init(|| drain_rules.clone());
        }
        let api = Arc::new(Self {
            context: context.clone(),
            workload_clusters: WorkloadClusters::new(context.clone(), installation.clone(), drain_rules.clone()),
            installation,
            machines,
            sets,
            deployments,
            health_checks,
            clusters,
            drain_rules,
            templates,
            externals: Externals::new(control, namespaces),
        });
        context.classes.drivers.set_cluster_api(Arc::new(MachineDriver { api: api.clone() }));
        Ok(api)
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
            clusters: Some(CapiCluster::view(&self.clusters, self, |cluster| cluster as _)),
            templates: Some(CapiTemplate::view(&self.templates, self, |template| template as _)),
            ..ServedApi::new(Api::ClusterApi, &self.context, self.clone(), &MACHINE_KIND, machines)
        }
    }

    /// Returns which fields the CRDs of all kinds but the Cluster store.
    fn schema(&self) -> CrdSchema {
        self.installation.schema(self.machines.resource())
    }

    /// Returns why an `object` of this `cluster` must be left as it is, if it must.
    fn suspension(&self, object: &Meta, cluster: Option<&Key>) -> Option<Suspension> {
        if self.installation.has_upstream() {
            Some(Suspension::Upstream)
        } else if object.annotation(own::OTHER_CONTROLLER).is_some() {
            Some(Suspension::OtherController)
        } else {
            self.why_paused(object, cluster).map(|_| Suspension::Paused)
        }
    }

    fn why_paused(&self, object: &Meta, cluster: Option<&Key>) -> Option<&'static str> {
        if object.annotation(names::PAUSED).is_some() {
            return Some("It has the annotation cluster.x-k8s.io/paused");
        }
        let cluster = self.clusters.get(cluster?)?;
        if cluster.spec.is_err() {
            Some("Its Cluster cannot be read, and may be paused")
        } else if cluster::spec_of(&cluster).is_some_and(|spec| spec.paused == Some(true)) {
            Some("Its Cluster has spec.paused")
        } else if cluster::is_refused(&cluster) && !self.installation.has_upstream() {
            Some("Its Cluster is refused, as the Cluster's condition Available says")
        } else {
            None
        }
    }

    /// Returns the patch that adds `Paused` to the `stored` conditions of an `object` of this `cluster`.
    fn paused_patch(&self, object: &Meta, cluster: Option<&Key>, stored: &Conditions) -> Option<Value> {
        let paused = conditions::paused(stored, object, self.schema(), self.why_paused(object, cluster)?);
        (paused != *stored).then(|| json!({"conditions": paused}))
    }

    /// Gives the `reference` the fields of both versions, since a provider reads it in either and no webhook converts.
    async fn spell_both_ways(&self, reference: &mut Reference, namespace: &str) {
        // A kind that cannot be found is reported where the reference is followed.
        if reference.api_version.is_empty()
            && let Ok(resource) = self.externals.resolve(reference).await
        {
            reference.api_version = resource.api_version;
        }
        reference.api_group = reference.group().into();
        reference.namespace.get_or_insert_with(|| namespace.into());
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
        machine.is_some_and(|machine| self.context.connection().node(&machine_status::read(&machine, false)).is_some())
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
        // On top of upstream's core, our own drivers make no VM for any of these clusters.
        let is_ours = !self.installation.has_upstream();
        let clusters =
            self.clusters.all().into_iter().filter(|cluster| is_ours && *cluster.key().namespace == *namespace);
        clusters.map(|cluster| self.workload_clusters.connection(cluster.key())).collect()
    }

    async fn catch_up(&self) -> Result<(), Error> {
        self.clusters.catch_up().await
    }
}
