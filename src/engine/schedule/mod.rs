//! Finding pods a place: on the nodes that there are, and on the cheapest that can be bought for the rest.
//!
//! A round drafts a place for each pod (`draft`), packs those that need new nodes (`pack`), and then seats every pod
//! again, one by one, on the nodes as they will be (`board`). So packing only proposes, and cannot make a plan wrong.

mod board;
mod classes;
mod draft;
pub mod estimate;
mod groups;
mod growth;
mod market;
mod obstacle;
mod pack;
mod problem;
#[cfg(test)]
mod properties;
pub mod resources;
mod round;
pub mod selection;
mod tally;
#[cfg(test)]
pub mod tests;
mod topology;
mod trial;

pub use growth::Growth;
pub use obstacle::Obstacle;
pub use problem::{
    Affinity, HostPort, InstanceType, Needs, Node, Offering, Place, Pod, PodTerm, Pool, Problem, Readiness, Shared,
    Spread,
};
pub use resources::Resources;
pub use trial::{Evacuation, Refusal, Simulator};

use self::round::Round;
use self::selection::Labels;

/// A node to buy, by its indexes in the [`Problem`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub pool: usize,
    pub instance_type: usize,
    pub offering: usize,
    pub price: u64,
    /// For the pool's [`choices`](Pool::choices).
    pub chosen: Labels,
    /// Of its pods and its daemons.
    pub requests: Resources,
    pub pods: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seat {
    Node(usize),
    Launch(usize),
}

/// Pods that get no place, for one reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unschedulable {
    pub pods: Vec<usize>,
    /// One for each pool.
    pub obstacles: Vec<Obstacle>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Pods, in an order in which kube-scheduler would admit them.
    pub seats: Vec<(usize, Seat)>,
    pub launches: Vec<Launch>,
    pub leftovers: Vec<Unschedulable>,
}

impl Plan {
    pub fn price(&self) -> u64 {
        self.launches.iter().fold(0, |sum, launch| sum.saturating_add(launch.price))
    }
}

pub fn plan(problem: &Problem) -> Plan {
    Round::new(problem).play()
}
