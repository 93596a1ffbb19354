//! Schedules pods onto existing nodes, and chooses the cheapest new nodes for the pods that do not fit.
//!
//! The scheduler places each pod tentatively (`placer`), bin-packs the pods that need new nodes (`pack`), and then
//! assigns every pod again, one by one, to the nodes as they will be (`cluster_state`). Packing therefore only
//! proposes, and cannot make a plan wrong.

mod arrivals;
mod catalogue;
mod claims;
mod classes;
mod cluster_state;
mod daemon_room;
pub mod estimate;
mod groups;
mod growth;
mod headroom;
mod host_topology;
mod min_values;
mod obstacle;
pub mod overlay;
mod pack;
mod placeholders;
mod placer;
mod price_bound;
mod problem;
#[cfg(test)]
mod properties;
mod quota;
mod refill;
pub mod resources;
mod room;
mod scheduler;
pub mod selection;
mod simulator;
pub mod size_labels;
mod successor;
#[cfg(test)]
pub mod tests;
mod topology;

pub use arrivals::Arrivals;
pub use claims::{Claims, Standard};
pub use daemon_room::{DaemonRoom, shortage};
pub use growth::Growth;
pub use min_values::Alternatives;
pub use obstacle::Obstacle;
pub use problem::{
    Affinity, CapacityReservation, HostPort, InstanceType, MinValues, Needs, Node, Offering, Place, Pod, PodTerm, Pool,
    Problem, Readiness, Shared, Spread,
};
pub use quota::Quota;
pub use resources::Resources;
pub use simulator::{Evacuation, Placement, Refusal, Simulator};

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
    /// This is there if the pool has [`min_values`](Pool::min_values).
    pub alternatives: Option<Alternatives>,
}

/// The node that a pod is assigned to: an index into [`Problem::nodes`] or into [`Plan::launches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// Returns the existing nodes that get pods. A node may be returned more than once.
    pub fn used_nodes(&self) -> impl Iterator<Item = usize> {
        self.placements.iter().filter_map(|(_, destination)| match destination {
            Destination::Node(node) => Some(*node),
            Destination::Launch(_) => None,
        })
    }

    pub fn price(&self) -> u64 {
        self.launches.iter().fold(0, |sum, launch| sum.saturating_add(launch.price))
    }
}

pub fn plan(problem: &Problem) -> Plan {
    let preferred = Scheduler::new(problem).solve();
    let is_at_limit = |pods: &Unschedulable| pods.obstacles.iter().any(|each| matches!(each, Obstacle::Limit(_)));
    if !preferred.unschedulable.iter().any(is_at_limit) {
        return preferred;
    }
    // Preferences may have spent the limit on more and smaller machines than the pods need.
    let mut scheduler = Scheduler::new(problem);
    if !scheduler.classes.drop_preferences() {
        return preferred;
    }
    let is_real = |(pod, _): &&(usize, Destination)| !problem.pods[*pod].needs.is_placeholder;
    let placed = |plan: &Plan| (plan.placements.iter().filter(is_real).count(), plan.placements.len());
    Some(scheduler.solve()).filter(|plain| placed(plain) > placed(&preferred)).unwrap_or(preferred)
}
