//! The model of a Provisioner or a NodePool.

use std::sync::Arc;
use std::time::Duration;

use engine::calendar::Timetable;
use engine::disrupt::{Budget, MinSavings, Policy};
use engine::lifecycle::Trouble;
use engine::lifecycle::node::Taint;
use engine::rollout::Portion;
use engine::schedule::Resources;
use engine::schedule::resources::NODES;
use engine::{Reason, batch};
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::schedules;
use machinist::api::state::{Launch, PoolState, Reservation};
use machinist::api::{Invalid, names, resources};
use machinist::cluster::{Error, Key};
use serde_json::Value;

use crate::fleet::machine::{Machine, NodeSpec};
use crate::fleet::{Object, PoolKind};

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

    fn pool_kind(&self) -> &'static PoolKind;

    /// Fails if the Provisioner may not launch although its spec and its class are in order.
    fn ensure_usable(&self) -> Result<(), Trouble> {
        Ok(())
    }

    /// Stores a class that the spec has inline as a MachineClass, so that it is protected and swept like any other.
    async fn write_inline_class(&self) -> Result<(), Error> {
        Ok(())
    }

    fn budget(&self) -> Result<Budget, Invalid>;

    /// Returns the wire object of a new machine.
    fn new_machine(&self, machine: NewMachine) -> Value;

    /// Returns the wire object that takes the place of another API's `machine`, if this kind can adopt one. It has these
    /// `annotations` and the machine's name.
    fn adopted_machine(&self, _machine: &dyn Machine, _annotations: Labels) -> Option<Value> {
        None
    }

    fn status(&self) -> ProvisionerStatus;

    fn status_patch(&self, report: &ProvisionerReport, now: Timestamp) -> Option<Value>;

    /// Returns the patch that has every machine replaced.
    fn restart_patch(&self, now: Timestamp) -> Value;
}

impl dyn Provisioner + '_ {
    /// Returns a static pool's size by the hour, if it has one.
    pub fn size_schedule(&self, spec: &ProvisionerSpec) -> Result<Option<Timetable>, Invalid> {
        if spec.replicas.is_some() { schedules::of_pool(&self.annotations) } else { Ok(None) }
    }

    /// Returns the size that a static pool is to have now.
    pub fn scheduled_replicas(&self, spec: &ProvisionerSpec, now: Timestamp) -> Result<Option<u32>, Invalid> {
        let timetable = self.size_schedule(spec)?;
        Ok(spec.replicas.map(|usual| timetable.map_or(usual, |timetable| timetable.count(usual, now))))
    }
}

pub struct ProvisionerSpec {
    pub node: NodeSpec,
    /// The MachineClass that the machines are made of.
    pub class: Result<Key, Trouble>,
    /// The labels that say of a Node that it is this Provisioner's.
    pub own_labels: Labels,
    /// The Provisioner keeps this many machines, and launches none for pods.
    pub replicas: Option<u32>,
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
    /// This is there if the Provisioner has `minValues`.
    pub alternatives: Option<Alternatives>,
    /// An overlay has set the offering's price.
    pub is_repriced: bool,
    /// An overlay has added to the instance type's capacity.
    pub is_extended: bool,
}

/// The instance types that would have done for a machine's pods, the cheapest first.
pub struct Alternatives {
    pub instance_types: Vec<String>,
    pub meet_min_values: bool,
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
    /// How many machines are not deleted.
    pub machines: u32,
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
        total.add(&launch_usage(launch));
    }
    total
}

/// Returns what one machine counts for against its Provisioner's limits.
pub fn launch_usage(launch: &Launch) -> Resources {
    let mut usage = resources(&launch.capacity);
    usage.set(NODES, 1000);
    usage
}
