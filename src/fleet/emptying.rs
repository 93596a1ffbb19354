//! The drain that comes before a machine's deletion, so that a removal can still be taken back if a pod has no room.
//! The same drain moves the few pods that make way for a DaemonSet's.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::names;
use machinist::api::state::MakingRoom;
use machinist::cluster::Lookup;
use machinist::cluster::kinds::{Node, Pod};

use super::machine::Machine;
use super::{Target, successors};

/// Returns when the removal began, if it has come as far as evicting pods and the machine is not deleted yet.
pub fn since(machine: &dyn Machine, node: &Node) -> Option<Timestamp> {
    if machine.deleted {
        return None;
    }
    match &machine.state().command {
        Some(command) => (command.draining && node.has_taint(names::DISRUPTED)).then_some(command.since),
        None => scale_down_since(node).or_else(|| Some(making_room(node)?.since)),
    }
}

/// Returns when the autoscaler began to evict the Node's pods, if it has.
pub fn scale_down_since(node: &Node) -> Option<Timestamp> {
    node.annotation(names::DRAINING_SINCE).filter(|_| node.has_taint(TO_BE_DELETED))?.parse().ok()
}

/// Returns the record of a Node on which room is being made for a DaemonSet, unless all of its pods are to go anyway.
pub fn making_room(node: &Node) -> Option<MakingRoom> {
    let record = node.annotation(names::MAKING_ROOM)?;
    let is_emptied = node.has_taint(names::DISRUPTED) || node.has_taint(TO_BE_DELETED);
    serde_json::from_str(record).ok().filter(|_| node.settings.unschedulable && !is_emptied)
}

/// Returns the uids of the pods that are to make way for a DaemonSet's, and so need room elsewhere.
pub fn pods_making_way(target: &Target) -> HashSet<Arc<str>> {
    let nodes = target.nodes.find(&Lookup::MakingRoom).into_iter().filter(|node| making_room(node).is_some());
    nodes
        .flat_map(|node| pods_left(target, &node))
        .filter(|pod| pod.release().is_none())
        .map(|pod| pod.id.uid.clone())
        .collect()
}

/// Whether the machine's pods may be evicted before it is deleted. Its API may have a say in the drain first.
pub fn is_possible(machine: &dyn Machine, node: &Node) -> bool {
    let has_plain_drain = machine.desired().is_ok_and(|desired| {
        !desired.hooks.is_some_and(|hooks| hooks.pre_drain)
            && !desired.drain.phases.is_some_and(|phases| phases.skips_pods)
    });
    has_plain_drain && node.is("Ready")
}

/// Whether the pod is evicted before its machine is deleted. One that tolerates the Node's taint could come back, and
/// so waits for the cordon.
pub fn evicts(target: &Target, pod: &Pod, node: &Node) -> bool {
    let mut closing =
        node.settings.taints.iter().filter(|taint| [names::DISRUPTED, TO_BE_DELETED].contains(&&*taint.key));
    let stays = making_room(node).is_some_and(|record| !record.pods.iter().any(|uid| **uid == *pod.id.uid));
    pod.is_workload() && !stays && !target.skips(pod) && !closing.any(|taint| pod.tolerates(taint))
}

/// Returns the pods that are still to be evicted before the Node's machine is deleted.
pub fn pods_left(target: &Target, node: &Node) -> Vec<Arc<Pod>> {
    target.pods_on(node).into_iter().filter(|pod| evicts(target, pod, node)).collect()
}

/// Whether only force or a long wait would get the drain further. It evicts pods in their order, and critical ones
/// last.
pub fn is_blocked(target: &Target, node: &Node) -> bool {
    let next = pods_left(target, node).into_iter().min_set_by_key(|pod| (target.drain_order(pod), pod.is_critical()));
    next.iter()
        .map(|pod| successors::eviction_view(target, pod))
        .all(|pod| pod.needs_intervention() || !pod.is_evictable())
}
