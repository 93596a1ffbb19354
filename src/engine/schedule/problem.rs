//! The scheduler's input: pods, existing nodes, and the pools that can launch new nodes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::quota::Quota;
use super::resources::Resources;
use super::selection::{Labels, PodSelector, Term, Toleration, holds};
use crate::lifecycle::node::Taint;

/// An interned value. Equal values share one allocation, and are compared and hashed by address.
pub type Shared<T> = internment::ArcIntern<T>;

/// A pod's scheduling requirements and preferences. Replicas share one value.
///
/// Pools store a hash of its JSON, so a new field must be left out of that while it has its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Needs {
    pub namespace: String,
    pub priority: i32,
    pub requests: Resources,
    pub selector: Term,
    /// The required node affinity terms. If there are any, one must match. A new node is chosen for the first term that
    /// can be satisfied.
    pub terms: Vec<Term>,
    /// For each of the pod's volumes, the node affinity terms under which the volume can be reached.
    pub volumes: Vec<Vec<Term>>,
    /// The preferred node affinity terms, highest weight first.
    pub preferred_terms: Vec<Term>,
    pub tolerations: Vec<Toleration>,
    pub spreads: Vec<Spread>,
    pub affinity: Affinity,
    pub anti_affinity: Affinity,
    pub ports: Vec<HostPort>,
    /// The pod stands for a buffer's headroom, and exists only in our plans. Real pods may take its room.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_placeholder: bool,
}

impl Needs {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.tolerates(taint))
    }

    /// Whether a node with these `labels` meets the node selector and the required node affinity.
    pub fn selects(&self, labels: &Labels) -> bool {
        holds(&self.selector, labels) && (self.terms.is_empty() || self.terms.iter().any(|term| holds(term, labels)))
    }
}

/// Lets [`Shared::from_ref`] clone only the values that are not interned yet. A clone has no spare capacity.
impl From<&Self> for Needs {
    fn from(needs: &Self) -> Self {
        needs.clone()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Affinity {
    pub required: Vec<PodTerm>,
    /// The preferred terms, highest weight first.
    pub preferred: Vec<PodTerm>,
}

/// A topology key, and the pods that are counted in its domains.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct PodTerm {
    pub key: String,
    pub pods: PodSelector,
}

/// A topology spread constraint.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Spread {
    pub over: PodTerm,
    pub max_skew: u32,
    pub min_domains: u32,
    pub required: bool,
    /// Whether only the nodes that match the pod's node affinity count (`nodeAffinityPolicy: Honor`).
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct HostPort {
    /// The host IP, or `None` for every address.
    pub address: Option<String>,
    pub protocol: String,
    pub port: i32,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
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

/// A pod's scheduling state. Nodes are indexes into [`Problem::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The pod is pending.
    Wanted,
    /// The pod is pending, and an earlier plan nominated this node for it.
    Nominated(usize),
    Bound(usize),
    /// The pod is bound, and a [simulation](super::Simulator) may evict it.
    Movable(usize),
    /// The pod is terminating. It holds its resources and ports, but no longer counts for spread or affinity.
    Leaving(usize),
    /// Like `Leaving`, but anti-affinity still counts the pod, as it does in kube-scheduler until the pod is gone.
    Terminating(usize),
    /// kube-scheduler keeps room for the pod on this node, where it has preempted others. It satisfies no affinity yet.
    Preempting(usize),
    /// A placeholder that gets the room which all real pods leave. It was last planned for this node, if for any.
    Floating(Option<usize>),
    /// A DaemonSet's pod, which is expected on every starting or new node that admits it.
    Everywhere,
}

impl Place {
    /// Returns the node on which the pod takes up room.
    pub fn node(self) -> Option<usize> {
        match self {
            Self::Wanted | Self::Nominated(_) | Self::Floating(_) | Self::Everywhere => None,
            Self::Bound(node)
            | Self::Movable(node)
            | Self::Leaving(node)
            | Self::Terminating(node)
            | Self::Preempting(node) => Some(node),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Up,
    /// The node is not ready yet. Its DaemonSet pods are still to come, and only its permanent taints are listed.
    Starting,
    /// The node takes no new pods. The pods that it already has still count.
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
    /// A pod goes to the pool with the highest weight that can take it. Among equal weights the price decides.
    pub weight: u32,
    pub labels: Labels,
    /// Requirements on the labels of instance types and offerings.
    pub requirements: Term,
    /// Requirements on the labels that only this pool sets, whose values pods may choose.
    pub choices: Term,
    pub taints: Vec<Taint>,
    /// The capacity that the pool may still add, for each resource that has a limit.
    pub headroom: Resources,
    pub quotas: Vec<Quota>,
    pub types: Vec<InstanceType>,
    pub min_values: Vec<MinValues>,
    /// The pool has a fixed size. It launches nothing for pods, but only in place of one of its own nodes.
    pub is_static: bool,
}

/// A new node is launched only if the offers that could take its place have `count` different values of this label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MinValues {
    pub key: String,
    pub count: usize,
}

#[derive(Clone, Debug, Default)]
pub struct InstanceType {
    pub name: String,
    pub labels: Labels,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// How much of each of its pool's quotas a VM takes, by the quota's ID.
    pub quota_use: Resources,
    pub offerings: Vec<Offering>,
}

#[derive(Clone, Debug)]
pub struct Offering {
    /// The labels that depend on the offering, such as the zone.
    pub labels: Shared<Labels>,
    /// The hourly price, in millionths of the currency.
    pub price: u64,
    pub available: bool,
    pub reservation: Option<CapacityReservation>,
}

/// Capacity that a cloud holds ready for a number of VMs. All pools that offer it share that number.
#[derive(Clone, Debug)]
pub struct CapacityReservation {
    pub id: Shared<str>,
    /// How many more VMs it has room for.
    pub left: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Problem<'a> {
    /// All pods. Among pods with equal needs, the earlier ones are scheduled first.
    pub pods: Vec<Pod>,
    pub nodes: Vec<Node<'a>>,
    pub pools: Vec<Pool>,
    pub namespaces: BTreeMap<&'a str, &'a Labels>,
    /// The nodes that no real pod keeps in service. They get placeholders last, so that they can go.
    pub idle_nodes: Vec<usize>,
}
