//! The reconcile loops. Each observes, asks the engine, and acts.

mod classes;
mod gardener;
mod machine;
mod manager;
mod openstack;
pub mod rights;
mod sweep;

use std::sync::Arc;
use std::time::Duration;

use classes::Classes;
pub use manager::{Manager, ManagerError, Options};
pub use sweep::SweepSettings;

use crate::api::gardener::MachineDeployment;
use crate::cloud::openstack::OpenStack;
use crate::cluster::events::Recorder;
use crate::cluster::kinds::{Attachment, Budget, Node, Pod};
use crate::cluster::{self, Cache, Cluster, Lookup, Stored, patch};
use crate::engine::rollout::overshoot::Margins;

/// What applies where a machine says nothing.
#[derive(Clone, Debug)]
pub struct MachineDefaults {
    pub creation_timeout: Duration,
    pub drain_timeout: Duration,
    pub max_evict_retries: Option<u32>,
    pub health_timeout: Duration,
    pub update_timeout: Duration,
    pub preserve_timeout: Duration,
    /// The types of the conditions that must be False, separated by commas.
    pub node_conditions: String,
    /// The share of unhealthy machines at which healing stops.
    pub unhealthy_percent: u32,
    pub never_force_drain: bool,
    /// The groups that a bootstrap token is in, separated by commas.
    pub token_groups: String,
}

/// What only Gardener's loops are told.
#[derive(Clone, Copy, Debug)]
pub struct GardenerSettings {
    /// We stand in for machine-controller-manager, with its rights.
    pub take_over: bool,
    pub ignore_min_ready: bool,
    /// Keep an autoscaler from removing a deployment's Nodes during a rollout.
    pub pin_nodes: bool,
    pub overshoot: Margins,
    pub mcm_metrics: bool,
}

/// What the loops of every API share.
struct Context {
    installation: String,
    defaults: MachineDefaults,
    gardener: GardenerSettings,
    control: Cluster,
    /// The namespaces that are served, or none for all.
    namespaces: Vec<String>,
    classes: Classes,
    /// Gardener's, which Workers are made of.
    deployments: Arc<Cache<Stored<MachineDeployment>>>,
    openstack: Arc<OpenStack>,
    events: Recorder,
    target: Option<Target>,
}

/// The cluster that the machines join.
struct Target {
    cluster: Cluster,
    nodes: Arc<Cache<Node>>,
    pods: Arc<Cache<Pod>>,
    budgets: Arc<Cache<Budget>>,
    attachments: Arc<Cache<Attachment>>,
}

impl Target {
    async fn start(cluster: Cluster) -> Result<Self, cluster::Error> {
        let (nodes, pods, budgets, attachments) = tokio::try_join!(
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
        )?;
        Ok(Self { cluster, nodes, pods, budgets, attachments })
    }

    /// For a Node whose VM is gone.
    async fn remove_node(&self, node: &Node, finalizer: &str) -> Result<(), cluster::Error> {
        for attachment in self.attachments.find(&Lookup::OnNode(node.id.key.name.clone())) {
            self.attachments.delete_now(&attachment).await?;
        }
        if let Some(patch) = patch::finalizer(&node.finalizers, finalizer, false) {
            self.nodes.patch(node, patch).await?;
        }
        self.nodes.delete_now(node).await
    }
}
