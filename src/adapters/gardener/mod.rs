//! `machine.sapcloud.io/v1alpha1`, the API of Gardener's machine-controller-manager.

mod deployment;
mod deployment_status;
mod in_place;
mod machine;
mod machine_status;
mod mcm_metrics;
mod omitted_replicas;
mod preserve;
mod scaler;
mod set;
mod set_status;

use std::sync::Arc;

use machinist::api::crds::Api;
use machinist::api::gardener::{self as wire, names};
use machinist::cluster::kinds::Node;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Cache, Error, Meta, Stored, Subscribers, patch};
use serde_json::{Value, json};

use self::omitted_replicas::Omissions;
use crate::fleet::deployment::{DeploymentKind, Deployments, MachineSet, RevisionAnnotations};
use crate::fleet::machine::MachineKind;
use crate::fleet::{Adapted, Adapter, Affected, Context, ServedApi};

type GardenerMachine = Adapted<Stored<wire::Machine>, Gardener>;
type GardenerSet = Adapted<Stored<wire::MachineSet>, Gardener>;
type GardenerDeployment = Adapted<Stored<wire::MachineDeployment>, Gardener>;

static MACHINE_KIND: MachineKind = MachineKind {
    loop_name: "machine",
    is_namespaced: true,
    finalizer: names::FINALIZER,
    node_finalizer: names::NODE_FINALIZER,
    crds: &[
        "machines.machine.sapcloud.io",
        "machinesets.machine.sapcloud.io",
        "machinedeployments.machine.sapcloud.io",
    ],
    has_driver_state_field: true,
    rival_controller: None,
};

static DEPLOYMENT_KIND: DeploymentKind = DeploymentKind {
    deployment_loop_name: "machinedeployment",
    set_loop_name: "machineset",
    deployment_finalizer: names::FINALIZER,
    set_finalizer: names::FINALIZER,
    annotations: RevisionAnnotations {
        revision: names::REVISION,
        history: names::REVISION_HISTORY,
        desired_replicas: names::DESIRED_REPLICAS,
        max_replicas: names::MAX_REPLICAS,
    },
    scaled_reason: "ScalingMachineSet",
    releases_children: true,
    validates_template_first: false,
};

pub struct Gardener {
    context: Arc<Context>,
    machines: Arc<Cache<Stored<wire::Machine>>>,
    sets: Arc<Cache<Stored<wire::MachineSet>>>,
    pub deployments: Arc<Cache<Stored<wire::MachineDeployment>>>,
    omissions: Arc<Omissions>,
}

impl Gardener {
    pub async fn start(
        context: &Arc<Context>,
        deployments: Arc<Cache<Stored<wire::MachineDeployment>>>,
    ) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            context: context.clone(),
            machines: context.classes.gardener_machines.clone(),
            sets: Cache::start(&context.control, &context.settings.namespaces).await?,
            deployments,
            omissions: Arc::default(),
        }))
    }

    pub fn served_api(self: &Arc<Self>) -> ServedApi {
        let machines = GardenerMachine::view(&self.machines, self, |machine| machine as _);
        let deployments = Deployments {
            kind: &DEPLOYMENT_KIND,
            deployments: GardenerDeployment::view(&self.deployments, self, |deployment| deployment as _),
            sets: GardenerSet::view(&self.sets, self, |set| set as _),
            machines: machines.clone(),
        };
        let api = ServedApi::new(Api::Gardener, &self.context, self.clone(), &MACHINE_KIND, machines);
        ServedApi { deployments: Some(deployments), ..api }
    }

    fn sets_of(self: &Arc<Self>, deployment: &Meta) -> Vec<Arc<dyn MachineSet>> {
        let sets = self.sets.find(&deployment.children());
        sets.into_iter().map(|set| Arc::new(GardenerSet::new(set, self)) as _).collect()
    }
}

impl Adapter for Gardener {
    fn watch_references(self: Arc<Self>, _: &Arc<Subscribers<Affected>>) {
        self.omissions.watch(&self.deployments, |spec| spec.replicas);
        self.omissions.watch(&self.sets, |spec| spec.replicas);
        if self.context.settings.mcm_metrics {
            METRICS.collect_unprefixed(mcm_metrics::Exporter::start(&self));
        }
    }

    /// Gardener's health checks go by this mark, and machine-controller-manager's finalizer would hold such a Node.
    fn unmanaged_node_patch(&self, node: &Node) -> Option<Value> {
        let release = patch::finalizer(&node.finalizers, names::NODE_FINALIZER, false);
        if !self.context.settings.take_over || (release.is_none() && node.annotation(names::NOT_MANAGED).is_some()) {
            return None;
        }
        let mut patch = release.unwrap_or_default();
        patch["metadata"]["annotations"] = json!({names::NOT_MANAGED: "1"});
        Some(patch)
    }
}
