//! Schedules pods onto existing nodes, and chooses the cheapest new nodes for the pods that do not fit.
//!
//! The scheduler places each pod tentatively (`placer`), bin-packs the pods that need new nodes (`pack`), and then
//! assigns every pod again, one by one, to the nodes as they will be (`cluster_state`). Packing therefore only
//! proposes, and cannot make a plan wrong.

mod catalogue;
mod classes;
mod cluster_state;
pub mod estimate;
mod groups;
mod growth;
mod host_topology;
mod obstacle;
mod pack;
mod placer;
mod problem;
#[cfg(test)]
mod properties;
pub mod resources;
mod scheduler;
pub mod selection;
mod simulator;
#[cfg(test)]
pub mod tests;
mod topology;

pub use growth::Growth;
pub use obstacle::Obstacle;
pub use problem::{
    Affinity, HostPort, InstanceType, Needs, Node, Offering, Place, Pod, PodTerm, Pool, Problem, Readiness, Shared,
    Spread,
};
pub use resources::Resources;
pub use simulator::{Evacuation, Refusal, Simulator};

use self::scheduler::Scheduler;
use self::selection::Labels;

/// A node to launch. Its pool, instance type, offering and pods are indexes into the [`Problem`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub pool: usize,
    pub instance_type: usize,
    pub offering: usize,
    pub price: u64,
    /// The label values that were chosen for the pool's [`choices`](Pool::choices).
    pub chosen: Labels,
    /// The total requests of the node's pods, DaemonSet pods included.
    pub requests: Resources,
    pub pods: Vec<usize>,
}

/// The node that a pod is assigned to: an index into [`Problem::nodes`] or into [`Plan::launches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Node(usize),
    Launch(usize),
}

/// Pods that cannot be scheduled, all for the same reasons.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unschedulable {
    pub pods: Vec<usize>,
    /// The reason that each pool has no node for these pods, in the order of [`Problem::pools`].
    pub obstacles: Vec<Obstacle>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The scheduled pods and their nodes, in an order in which kube-scheduler would admit them.
    pub placements: Vec<(usize, Destination)>,
    pub launches: Vec<Launch>,
    pub unschedulable: Vec<Unschedulable>,
}

impl Plan {
    pub fn price(&self) -> u64 {
        self.launches.iter().fold(0, |sum, launch| sum.saturating_add(launch.price))
    }
}

pub fn plan(problem: &Problem) -> Plan {
    Scheduler::new(problem).solve()
}
