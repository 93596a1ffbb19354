//! The model of a Provisioner and of its machines.

use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::{Budget, MinSavings, Policy, drift};
use engine::lifecycle::Trouble;
use engine::lifecycle::node::Taint;
use engine::rollout::Portion;
use engine::schedule::Resources;
use engine::schedule::selection::Requirement;
use engine::{Explanation, Reason, batch};
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::state::{Launch, PoolState, Reservation};
use machinist::api::{Invalid, KubeletConfiguration, names, resources};
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Error, Key, Lookup};
use serde_json::Value;

use crate::fleet::machine::Machine;
use crate::fleet::{Object, Target};

#[derive(Clone, Copy, Debug)]
pub struct ProvisionerSettings {
    /// How long to wait for the rest of a burst of pending pods.
    pub batch: batch::Limits,
    /// New nodes are reserved for the pods that they were planned for.
    pub reserve: bool,
    pub reserve_for: Duration,
    pub disruption: DisruptionSettings,
}

#[derive(Clone, Copy, Debug)]
pub struct DisruptionSettings {
    pub drift: bool,
    pub consolidate_after: Duration,
    pub min_savings: MinSavings,
    /// How long a machine is left alone after its command was undone.
    pub retry_after: Duration,
    /// How many of the cluster's Nodes may be leaving at once.
    pub max_disrupted_nodes: Portion,
}

#[async_trait::async_trait]
pub trait Provisioner: Object {
    fn state(&self) -> &PoolState;

    fn spec(&self) -> Result<ProvisionerSpec, &Invalid>;

    /// Returns the key of the MachineClass that the Provisioner's machines are made of.
    fn class(&self) -> Result<Key, Invalid>;

    /// Fails if the class is inline, and another class has taken the name that it needs.
    fn ensure_class_is_its_own(&self) -> Result<(), Invalid>;

    /// Stores a class that the spec has inline as a MachineClass, so that it is protected and swept like any other.
    async fn write_inline_class(&self) -> Result<(), Error>;

    fn budget(&self) -> Result<Budget, Invalid>;

    /// Returns the label that says of a Node that it is this Provisioner's.
    fn node_label(&self) -> (String, String);

    /// Returns the wire object of a new machine.
    fn new_machine(&self, machine: NewMachine) -> Value;

    fn status(&self) -> ProvisionerStatus;

    fn status_patch(&self, report: &ProvisionerReport, now: Timestamp) -> Option<Value>;

    /// Returns the patch that has every machine replaced.
    fn restart_patch(&self, now: Timestamp) -> Value;
}

pub struct ProvisionerSpec {
    pub node: NodeSpec,
    pub weight: u32,
    /// The most capacity that the machines may have together, of the resources that are listed.
    pub limits: Option<Resources>,
    pub disruption: Policy,
}

/// What a Provisioner wants of its Nodes, or a machine of its own Node.
pub struct NodeSpec {
    pub labels: Labels,
    pub annotations: Labels,
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub requirements: Vec<Requirement>,
    pub kubelet: KubeletConfiguration,
    /// Says whether instance types give a label with this key, as opposed to the pool choosing it.
    pub is_well_known_label: fn(&str) -> bool,
}

pub struct NewMachine<'a> {
    pub name: &'a str,
    pub class: &'a Key,
    pub labels: Labels,
    /// These are our own annotations. The Provisioner adds those that it passes on.
    pub annotations: Labels,
    pub requests: &'a Resources,
}

/// What a Provisioner's stored status says.
pub struct ProvisionerStatus {
    /// Why it launches nothing, or not all that it should, and since when.
    pub problems: Vec<(String, Option<Timestamp>)>,
    pub usage: Resources,
}

pub struct ProvisionerReport {
    /// This is `None` while the class's instance types are being fetched for the first time.
    pub ready: Option<Result<(), Trouble>>,
    pub last_launch_failure: Option<Trouble>,
    pub invalid_budget: Option<Invalid>,
    pub usage: Resources,
}

/// Returns the reason of the event and the condition that report a failed launch.
pub fn launch_failure_reason(trouble: &Trouble) -> Reason {
    if trouble.reason == Reason::OutOfCapacity { Reason::InsufficientCapacityError } else { Reason::LaunchFailed }
}

/// A machine of a Provisioner's API. A Provisioner has launched it, or a user has written it by hand.
pub trait Provisioned: Send + Sync {
    /// Returns the Provisioner that the machine counts against.
    fn provisioner(&self) -> Option<Key>;

    /// Returns the Provisioner whose deletion deletes the machine.
    fn owner(&self) -> Option<Key>;

    fn node_spec(&self) -> Result<NodeSpec, &Invalid>;

    /// Returns the class that a handwritten machine names, and what must be allocatable on its Node.
    fn request(&self) -> Result<(Key, Resources), Invalid>;

    /// Whether the Node is to take no new pods, so that it comes free of its Jobs.
    fn is_closed(&self) -> bool;

    fn disruption_status(&self) -> DisruptionStatus;

    /// Returns when the status came to give its present reason for the machine to stay.
    fn stays_since(&self) -> Option<Timestamp>;

    /// Returns the patch of the status that stores this `status`.
    fn disruption_patch(&self, status: &DisruptionStatus) -> Option<Value>;
}

/// What a machine's status says of its removal.
#[derive(Clone, Debug, Default)]
pub struct DisruptionStatus {
    pub empty_since: Option<Timestamp>,
    pub is_expired: bool,
    pub drift: Option<Explanation>,
    pub is_closed: bool,
    pub stays: Option<Explanation>,
}

/// Returns the taint that keeps other pods off the machine's Node, if the machine is reserved.
pub fn reservation_taint(machine: &dyn Machine) -> Option<Taint> {
    let is_reserved =
        matches!(machine.state().reservation, Some(Reservation::ForPlannedPods | Reservation::ForCommand));
    is_reserved.then(|| Taint::new(names::RESERVED, machine.name(), "NoSchedule"))
}

/// Returns the pods that the machine was launched for, as far as they still have no node.
pub fn awaited_pods(machine: &dyn Machine, target: &Target) -> Vec<Arc<Pod>> {
    machine.planned_pods().flat_map(|tag| target.pods.find(&Lookup::UnboundPod(tag.into()))).collect()
}

/// Returns the capacity of these machines. A machine counts from when it is planned until it is gone.
pub fn usage(machines: &[Arc<dyn Machine>]) -> Resources {
    let mut total = Resources::default();
    for launch in machines.iter().filter_map(|machine| machine.state().launch.as_ref()) {
        total.add(&resources(&launch.capacity));
    }
    total
}

/// Says how a `machine` with this `launch` differs from what is `wanted` now. One that was written by hand never does.
pub fn drift(wanted: &NodeSpec, class_hash: &str, machine: &NodeSpec, launch: &Launch) -> Option<Explanation> {
    let inherited = launch.inherited.as_ref()?;
    let template = drift::Template {
        labels: &wanted.labels,
        annotations: &wanted.annotations,
        taints: &wanted.taints,
        startup_taints: &wanted.startup_taints,
        kubelet: &wanted.kubelet.canonical(),
        class_hash,
    };
    let made_from = drift::Template {
        labels: &inherited.labels,
        annotations: &inherited.annotations,
        taints: &machine.taints,
        startup_taints: &machine.startup_taints,
        kubelet: &machine.kubelet.canonical(),
        class_hash: &launch.class_hash,
    };
    drift::of(template, &wanted.requirements, made_from, &machine.labels)
}
