//! The model of a Provisioner.

use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::{Budget, MinSavings, Policy, drift};
use engine::lifecycle::Trouble;
use engine::lifecycle::node::Taint;
use engine::rollout::Portion;
use engine::schedule::Resources;
use engine::{Explanation, Reason, batch};
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::state::{Launch, PoolState, Reservation};
use machinist::api::{Invalid, names, resources};
use machinist::cluster::{Error, Key};
use serde_json::Value;

use crate::fleet::Object;
use crate::fleet::machine::{Machine, NodeSpec};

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

/// Returns the taint that keeps other pods off the machine's Node, if the machine is reserved.
pub fn reservation_taint(machine: &dyn Machine) -> Option<Taint> {
    let is_reserved = machine.state().reservation == Some(Reservation::ForPlannedPods);
    is_reserved.then(|| Taint::new(names::RESERVED, machine.name(), "NoSchedule"))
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
