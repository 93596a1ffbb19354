//! The drain that comes before a machine's deletion, so that a removal can still be taken back if a pod has no room.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::names;
use machinist::cluster::kinds::{Node, Pod};

use super::Target;
use super::machine::Machine;

/// Returns when the removal began, if it has come as far as evicting pods and the machine is not deleted yet.
pub fn since(machine: &dyn Machine, node: &Node) -> Option<Timestamp> {
    if machine.deleted {
        return None;
    }
    match &machine.state().command {
        Some(command) => (command.draining && node.has_taint(names::DISRUPTED)).then_some(command.since),
        None => node.annotation(names::DRAINING_SINCE).filter(|_| node.has_taint(TO_BE_DELETED))?.parse().ok(),
    }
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
    pod.is_workload() && !target.skips(pod) && !closing.any(|taint| pod.tolerates(taint))
}

/// Returns the pods that are still to be evicted before the Node's machine is deleted.
pub fn pods_left(target: &Target, node: &Node) -> Vec<Arc<Pod>> {
    target.pods_on(node).into_iter().filter(|pod| evicts(target, pod, node)).collect()
}

/// Whether only force or a long wait would get the drain further. It evicts pods in their order, and critical ones
/// last.
pub fn is_blocked(target: &Target, node: &Node) -> bool {
    let next = pods_left(target, node).into_iter().min_set_by_key(|pod| (target.drain_order(pod), pod.is_critical()));
    next.iter().map(|pod| target.eviction_view(pod)).all(|pod| pod.needs_intervention() || !pod.is_evictable())
}
