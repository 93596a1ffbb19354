//! What the scheduler is told: the pods, the nodes that there are, and those that can be had.

use std::collections::BTreeMap;

use super::resources::Resources;
use super::selection::{Labels, PodSelector, Term, Toleration};
use crate::lifecycle::node::Taint;

/// Equal values share one allocation, and are compared and hashed by its address.
pub type Shared<T> = internment::ArcIntern<T>;

/// All that a pod asks of its place. Replicas share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs {
    pub namespace: String,
    pub priority: i32,
    pub requests: Resources,
    pub selector: Term,
    /// One must hold, if there are any. New nodes are for the first that can.
    pub terms: Vec<Term>,
    /// Where each of its volumes can be reached.
    pub volumes: Vec<Vec<Term>>,
    /// The heaviest first.
    pub preferred_terms: Vec<Term>,
    pub tolerations: Vec<Toleration>,
    pub spreads: Vec<Spread>,
    pub affinity: Affinity,
    pub anti_affinity: Affinity,
    pub ports: Vec<HostPort>,
}

/// For [`Shared::from_ref`], which copies only what is new to it. A copy has no spare capacity.
impl From<&Self> for Needs {
    fn from(needs: &Self) -> Self {
        needs.clone()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affinity {
    pub required: Vec<PodTerm>,
    /// The heaviest first.
    pub preferred: Vec<PodTerm>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    pub key: String,
    pub pods: PodSelector,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub over: PodTerm,
    pub max_skew: u32,
    pub min_domains: u32,
    pub required: bool,
    /// Only the nodes count that the pod's node affinity admits.
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// `None` for every address.
    pub address: Option<String>,
    pub protocol: String,
    pub port: i32,
}

impl HostPort {
    pub(super) fn clashes(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub needs: Shared<Needs>,
    pub labels: Shared<Labels>,
    pub place: Place,
}

/// Nodes are given as indexes into [`Problem::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Wanted,
    /// It still wants one, and an earlier plan gave it this node.
    Promised(usize),
    Bound(usize),
    /// Bound, and a [trial](super::Simulator) may evict it.
    Movable(usize),
    /// It holds its resources and ports, and no longer counts for spread or affinity.
    Leaving(usize),
    /// A DaemonSet's, which is to run on every node that is not yet up and admits it.
    Everywhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Up,
    /// Its daemons are expected, and its taints are those that it will keep.
    Starting,
    /// It takes no pod. Those that are there still count.
    Closed,
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    pub name: &'a str,
    pub labels: &'a Labels,
    pub taints: Vec<Taint>,
    pub allocatable: Shared<Resources>,
    pub readiness: Readiness,
}

/// A source of new nodes.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    pub name: String,
    /// The heaviest that can take a pod does. Among equals the price decides.
    pub weight: u32,
    pub labels: Labels,
    /// On the labels that instance types and offerings have.
    pub requirements: Term,
    /// On labels that only this pool gives, whose values pods may choose.
    pub choices: Term,
    pub taints: Vec<Taint>,
    /// How much more capacity it may have, of the resources that are limited.
    pub headroom: Resources,
    pub types: Vec<InstanceType>,
}

#[derive(Clone, Debug, Default)]
pub struct InstanceType {
    pub name: String,
    pub labels: Labels,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub offerings: Vec<Offering>,
}

#[derive(Clone, Debug)]
pub struct Offering {
    /// Such as its zone.
    pub labels: Shared<Labels>,
    /// Millionths of the currency, for an hour.
    pub price: u64,
    pub available: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Problem<'a> {
    /// Of pods with equal needs, the earlier are served first.
    pub pods: Vec<Pod>,
    pub nodes: Vec<Node<'a>>,
    pub pools: Vec<Pool>,
    pub namespaces: BTreeMap<&'a str, &'a Labels>,
}
