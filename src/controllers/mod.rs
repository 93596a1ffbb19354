//! The reconcile loops. Each observes, asks the engine, and acts.

mod classes;
mod gardener;
mod machine;
mod manager;
mod openstack;
pub mod rights;

use std::sync::Arc;
use std::time::Duration;

use classes::Classes;
pub use manager::{Manager, ManagerError, Options};

use crate::api::gardener::MachineDeployment;
use crate::cloud::openstack::OpenStack;
use crate::cluster::events::Recorder;
use crate::cluster::kinds::{Attachment, Budget, Node, Pod};
use crate::cluster::{self, Cache, Cluster, Stored};

/// What applies where a machine says nothing.
#[derive(Clone, Debug)]
pub struct MachineDefaults {
    pub creation_timeout: Duration,
    pub drain_timeout: Duration,
    pub max_evict_retries: Option<u32>,
    pub health_timeout: Duration,
    /// The types of the conditions that must be False, separated by commas.
    pub node_conditions: String,
    /// The share of unhealthy machines at which healing stops.
    pub unhealthy_percent: u32,
    pub never_force_drain: bool,
    /// The groups that a bootstrap token is in, separated by commas.
    pub token_groups: String,
}

/// What the loops of every API share.
struct Context {
    installation: String,
    defaults: MachineDefaults,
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
}
