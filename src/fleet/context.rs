//! What every adapter and every loop is given.

use std::sync::Arc;
use std::time::Duration;

use engine::orphans;
use engine::rollout::overshoot::Margins;
use machinist::cloud::Classes;
use machinist::cloud::catalogue::Catalogues;
use machinist::cluster::Cluster;
use machinist::cluster::events::Recorder;

use super::pool::{AutoscalerSettings, ProvisionerSettings, UnavailableOfferings};
use super::{Connection, Target};

/// What applies where a machine says nothing.
#[derive(Clone, Debug)]
pub struct MachineDefaults {
    pub creation_timeout: Duration,
    pub drain_timeout: Option<Duration>,
    pub max_evict_retries: Option<u32>,
    pub health_timeout: Duration,
    pub update_timeout: Duration,
    pub preserve_timeout: Duration,
    /// The types of the Node conditions that must be False, separated by commas.
    pub node_conditions: String,
    /// The share of unhealthy machines at which healing stops.
    pub unhealthy_percent: u32,
    pub never_force_drain: bool,
    /// The groups that a bootstrap token is in, separated by commas.
    pub token_groups: String,
}

#[derive(Clone, Copy, Debug)]
pub struct OrphanSettings {
    /// How often the clouds are swept for orphans. Zero turns that off.
    pub period: Duration,
    pub policy: orphans::Policy,
}

/// The flags of `machinist run`.
pub struct Settings {
    /// The name that marks this installation's VMs.
    pub installation: String,
    /// The namespaces that are served. An empty list means all.
    pub namespaces: Vec<String>,
    /// The namespace of a class that a Provisioner gives by its name alone.
    pub default_class_namespace: String,
    /// The machines join a cluster. That is so for the manager even where a person's command does not read that
    /// cluster.
    pub machines_join_cluster: bool,
    pub defaults: MachineDefaults,
    /// The manager stands in for machine-controller-manager, and has only its rights.
    pub take_over: bool,
    pub ignore_min_ready: bool,
    /// Keep an autoscaler from removing a deployment's Nodes during a rollout.
    pub pin_nodes: bool,
    /// How far a set may exceed its size before it is frozen, and how far it must come back to be thawed.
    pub overshoot: Margins,
    pub mcm_metrics: bool,
    /// Karpenter's metrics include a series for each pod.
    pub pod_metrics: bool,
    /// The user has named Cluster API, so its objects are ours even where its CRDs are not.
    pub names_cluster_api: bool,
    pub provisioner: ProvisionerSettings,
    /// This is `None` unless the user has turned node groups on.
    pub autoscaler: Option<AutoscalerSettings>,
    pub orphans: OrphanSettings,
    /// How often an Infrastructure is compared with the cloud.
    pub openstack_resync: Duration,
    /// The flags that were given and that decide what becomes of machines, as the user typed them.
    pub published_flags: Vec<String>,
}

impl Settings {
    pub fn serves(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|served| served == namespace)
    }
}

pub struct Context {
    pub settings: Settings,
    /// The cluster that stores the machines' objects.
    pub control: Cluster,
    /// The cluster that the machines join, unless they join none or have a workload cluster of their own.
    pub target: Option<Arc<Target>>,
    pub classes: Classes,
    pub catalogues: Catalogues,
    pub unavailable_offerings: UnavailableOfferings,
    /// Records events in the control cluster.
    pub events: Recorder,
}

impl Context {
    pub fn connection(&self) -> Connection {
        self.target.clone().map_or(Connection::NoCluster, Connection::Up)
    }
}
