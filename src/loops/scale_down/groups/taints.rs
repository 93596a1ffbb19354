//! The Cluster Autoscaler's two taints: a soft one on a node that is unneeded, and a hard one on a node about to go.
//!
//! The value of each is the second since when the node has been so, which lets a new manager carry on its wait.

use std::collections::{HashMap, HashSet};

use engine::autoscale::down::Verdict;
use engine::lifecycle::node::Taint;
use engine::time::deadline;
use jiff::Timestamp;
use machinist::api::autoscaler::names::{CANDIDATE, DELAY_DELETION, TO_BE_DELETED};
use machinist::api::names::DRAINING_SINCE;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Cached, Error};

use super::Findings;
use crate::fleet::pool::{Autoscaler, NodeGroup, ScaleDownSettings};
use crate::fleet::{Fleet, Suspension};

/// Returns the time that the Node's taint with this `key` gives.
pub fn tainted_at(node: &Node, key: &str) -> Option<Timestamp> {
    let taint = node.settings.taints.iter().find(|taint| taint.key == key)?;
    let time = taint.value.parse().ok().and_then(|second| Timestamp::from_second(second).ok());
    Some(time.unwrap_or(Timestamp::UNIX_EPOCH))
}

/// Returns when a Node with the hard taint has had it for long enough to be removed.
pub fn removable_at(settings: &ScaleDownSettings, node: &Node, now: Timestamp) -> Option<Timestamp> {
    let asks_for_delay = node.settings.annotations.keys().any(|key| key.starts_with(DELAY_DELETION));
    let wait = if asks_for_delay {
        settings.max_deletion_delay.max(settings.delay_after_taint)
    } else {
        settings.delay_after_taint
    };
    tainted_at(node, TO_BE_DELETED).map(|since| deadline(since.min(now), wait))
}

/// Whether the Node is that of a deployment's machine which stays, so that its taints are ours to write.
fn is_ours(fleet: &Fleet, node: &Node) -> bool {
    let mut machines = fleet.apis.iter().filter(|api| api.deployments.is_some()).flat_map(|api| api.machines_on(node));
    machines.any(|machine| !machine.deleted && !machine.suspension().is_some_and(Suspension::is_disowned))
}

/// Gives every Node of our machines the taints that it should have. Returns whether there is more to do at once.
pub async fn update(
    fleet: &Fleet,
    autoscaler: &Autoscaler,
    findings: &Findings,
    now: Timestamp,
) -> Result<bool, Error> {
    let nodes = &autoscaler.scheduling.target.nodes;
    let max_soft_changes = autoscaler.settings.down.soft_taints_at_once;
    let by_name: HashMap<_, _> = findings.nodes.iter().map(|finding| (finding.node.name(), finding)).collect();
    let going = findings.groups.groups.iter().flat_map(NodeGroup::nodes).filter(|(_, member, _)| member.going);
    let going: HashSet<_> = going.map(|(.., node)| node.name()).collect();

    let mut soft_changes = 0;
    let mut has_more_to_do = false;
    let mut failure = None;
    for node in nodes.all().into_iter().filter(|node| !going.contains(node.name())) {
        let finding = by_name.get(node.name());
        let soft = finding.and_then(|finding| finding.unneeded_since(now)).filter(|_| max_soft_changes > 0);
        let is_to_go = finding.is_some_and(|finding| {
            matches!(finding.verdict, Ok(Verdict::Taint | Verdict::Drain | Verdict::Remove { .. }))
        });
        let hard = is_to_go.then(|| tainted_at(&node, TO_BE_DELETED).unwrap_or(now));
        let hard_changes = is_to_go != node.has_taint(TO_BE_DELETED);
        let soft_changes_here =
            soft.map(Timestamp::as_second) != tainted_at(&node, CANDIDATE).map(Timestamp::as_second);
        if !(hard_changes || soft_changes_here) || !is_ours(fleet, &node) {
            continue;
        }
        if hard_changes {
            has_more_to_do = true;
        } else {
            soft_changes += 1;
            if soft_changes > max_soft_changes.max(1) {
                has_more_to_do = true;
                continue;
            }
        }

        let mut settings = node.settings.clone();
        settings.taints.retain(|taint| ![CANDIDATE, TO_BE_DELETED].contains(&taint.key.as_str()));
        for (key, since, effect) in [(CANDIDATE, soft, "PreferNoSchedule"), (TO_BE_DELETED, hard, "NoSchedule")] {
            settings.taints.extend(since.map(|since| Taint::new(key, &since.as_second().to_string(), effect)));
        }
        if hard_changes {
            settings.annotations.remove(DRAINING_SINCE);
        }
        if let Err(error) = nodes.set(&node, &settings).await {
            failure.get_or_insert(error);
        } else if hard_changes && is_to_go {
            autoscaler.events.record(
                node.reference(),
                "Normal",
                "ScaleDown",
                "marked the node as toBeDeleted/unschedulable",
            );
        } else if hard_changes {
            autoscaler.events.record(
                node.reference(),
                "Normal",
                "ClusterAutoscalerCleanup",
                "marking the node as schedulable",
            );
        }
    }
    failure.map_or(Ok(has_more_to_do), Err)
}
