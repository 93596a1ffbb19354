//! The reconcile loops. Each observes, asks the engine, and acts.

mod autoscaler;
mod classes;
mod cluster_api;
mod family;
mod gardener;
mod in_use;
pub mod inspect;
mod loops;
mod machine;
mod manager;
mod metrics;
mod numbering;
mod occupancy;
mod openstack;
mod provisioner;
mod published;
mod scheduling;
mod sweep;
mod target;

use std::sync::Arc;
use std::time::Duration;

pub use autoscaler::{AutoscalerSettings, ScaleDownSettings};
use classes::Classes;
use engine::rollout::overshoot::Margins;
use machine::MachineKind;
use machinist::api::gardener::MachineDeployment;
use machinist::cloud::openstack::OpenStack;
use machinist::cluster::events::Recorder;
use machinist::cluster::{Cache, Cluster, Stored};
pub use manager::{LoopSettings, Manager, Options};
use occupancy::Occupancy;
pub use provisioner::{DisruptionSettings, ProvisionerSettings};
pub use published::Published;
pub use sweep::SweepSettings;
use target::{Reach, Target};

/// What applies where a machine says nothing.
#[derive(Clone, Debug)]
pub struct MachineDefaults {
    pub creation_timeout: Duration,
    pub drain_timeout: Option<Duration>,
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
pub struct Context {
    installation: String,
    defaults: MachineDefaults,
    gardener: GardenerSettings,
    autoscales: bool,
    control: Cluster,
    /// The namespaces that are served, or none for all.
    namespaces: Vec<String>,
    /// Where a class is that a Provisioner gives by its name alone.
    home: String,
    classes: Classes,
    /// Gardener's, which Workers are made of.
    deployments: Arc<Cache<Stored<MachineDeployment>>>,
    openstack: Arc<OpenStack>,
    events: Recorder,
    target: Option<Arc<Target>>,
}

impl Context {
    fn serves(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|served| served == namespace)
    }

    fn reach(&self) -> Reach {
        self.target.clone().map_or(Reach::Nowhere, Reach::Up)
    }
}
