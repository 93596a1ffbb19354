//! Which pods a rollout would leave without a node. `engine::rollout::room` works that out.

use std::collections::HashSet;
use std::sync::Arc;

use engine::autoscale::template::NodeTemplate;
use engine::rollout::room::RolloutProblem;
use engine::schedule::Resources;
use engine::schedule::selection::PREFER_NO_SCHEDULE;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::ZONE;
use machinist::api::names;
use machinist::cluster::kinds::{Node, Pod};

use crate::fleet::deployment::Deployment;
use crate::fleet::machine::Machine;
use crate::fleet::pool::describe_next_node;
use crate::fleet::snapshot::{Inputs, Scope, Snapshot, would_return};
use crate::fleet::{Context, Target};

/// The cluster in which a rollout is to replace some Nodes.
pub struct RolloutRoom {
    snapshot: Snapshot,
    old_nodes: Vec<usize>,
}

impl RolloutRoom {
    pub fn observe(target: &Target, inputs: &Inputs, old: &[Arc<Node>], next: &NodeTemplate) -> Self {
        let names: HashSet<&str> = old.iter().map(|node| node.name()).collect();
        let scope = Scope {
            pools: vec![next.pool()],
            serves: &|_| false,
            movable: Some(&|pod, host| would_return(pod) && names.contains(host.name())),
            ..Scope::of_nodes()
        };
        let snapshot = Snapshot::take(target, inputs, scope);
        Self { old_nodes: snapshot.hosts.iter().positions(|host| names.contains(host.name())).collect(), snapshot }
    }

    /// Returns the pods that fit neither a new node nor one that stays.
    pub fn misfits(&self) -> Vec<&Arc<Pod>> {
        self.pods(RolloutProblem { problem: &self.snapshot.problem(), old_nodes: &self.old_nodes }.misfits())
    }

    /// Returns the pods that would wait for a node, if the rollout makes so many `new_nodes`.
    pub fn waiting_pods(&self, new_nodes: u32, has_surge: bool) -> Vec<&Arc<Pod>> {
        let rollout = RolloutProblem { problem: &self.snapshot.problem(), old_nodes: &self.old_nodes };
        self.pods(rollout.waiting_pods(new_nodes, has_surge))
    }

    fn pods(&self, indexes: Vec<usize>) -> Vec<&Arc<Pod>> {
        indexes.into_iter().map(|pod| &self.snapshot.pods[pod]).collect()
    }
}

/// Whether the `next` Node could take all pods of the `old` one. That is the usual case, and spares a simulation.
pub fn can_stand_in(target: &Target, next: &NodeTemplate, old: &Node) -> bool {
    let has_room = target.requests_on(old, |_| true).iter().all(|(name, amount)| amount <= next.allocatable.get(name));
    let in_zone = old.label(ZONE) == next.labels.get(ZONE).map(String::as_str);
    let suits = |pod: &Arc<Pod>| {
        pod.needs.selects(&next.labels)
            && next.taints.iter().all(|taint| taint.effect == PREFER_NO_SCHEDULE || pod.tolerates(taint))
    };
    has_room && in_zone && target.workload_of(old).iter().all(suits)
}

/// Returns what the deployment's next Node will be like, if that is known. A `new` Node shows it best.
///
/// Else it is taken to have the labels of the `old` machine's Node that came from its kubelet or its cloud.
pub fn next_node(
    context: &Context,
    deployment: &dyn Deployment,
    new: Option<&Node>,
    old: &dyn Machine,
    now: Timestamp,
) -> Option<NodeTemplate> {
    let mut next = if let Some(node) = new {
        NodeTemplate {
            capacity: Resources::clone(&node.capacity),
            allocatable: Resources::clone(&node.allocatable),
            labels: node.settings.labels.clone(),
            taints: node.settings.taints.iter().filter(|taint| !names::is_transient(taint)).cloned().collect(),
        }
    } else {
        let declared = old.desired().ok()?.node.labels;
        let mut next = NodeTemplate { labels: old.node()?.settings.labels.clone(), ..NodeTemplate::default() };
        next.labels.retain(|key, _| !declared.contains_key(key));
        next.overlay(describe_next_node(context, deployment, &NodeTemplate::default(), now).template);
        next
    };
    next.labels.retain(|key, _| !names::PER_NODE_LABELS.contains(&key.as_str()));
    next.is_complete().then_some(next)
}
