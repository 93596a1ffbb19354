//! Karpenter's events, as far as the loops do not record them for every API. Most follow from a change of a claim.

use std::sync::Arc;

use engine::Reason;
use machinist::api::condition::{DRAIN_BLOCKED, HELD};
use machinist::api::karpenter::names::{DO_NOT_DISRUPT, NODE_POOL, TERMINATION_TIMESTAMP};
use machinist::api::karpenter::v1::NodeClaim;
use machinist::cluster::kinds::{Pod, Protection};
use machinist::cluster::{Cached, Change, Key, Stored};

use super::claim_status::{CONSISTENT, LAUNCHED, reason_name};
use super::{NodePools, POOL_KIND};
use crate::adapters::karpenter::machine::STAYS;
use crate::fleet::machine::Machine;

const NORMAL: &str = "Normal";
const WARNING: &str = "Warning";

#[derive(Clone, Copy, PartialEq)]
enum About {
    Claim,
    Node,
    Both,
}

#[derive(PartialEq)]
struct Event {
    about: About,
    type_: &'static str,
    reason: &'static str,
    message: String,
}

pub fn watch(api: &Arc<NodePools>) {
    let this = api.clone();
    api.claims.subscribe(move |change| report_claim(&this, change));
    let this = api.clone();
    api.target.pods.subscribe(move |change| {
        if let (Some(_), Some(pod)) = (&change.old, &change.new)
            && pod.protection.is_some()
            && change.affects(|pod| (&pod.protection, &pod.node))
        {
            report_protection(&this, pod);
        }
    });
}

/// Records the events that hold for the new version of a claim, and did not for the old one.
fn report_claim(api: &NodePools, change: &Change<Stored<NodeClaim>>) {
    let (Some(old), Some(claim)) = (&change.old, &change.new) else { return };
    let due = events_of(claim);
    if due.is_empty() || !api.serves(claim) {
        return;
    }
    let earlier = events_of(old);
    let node = claim.status.node_name.as_ref().and_then(|name| api.target.nodes.get(&Key::global(name)));
    for Event { about, type_, reason, message } in due.iter().filter(|event| !earlier.contains(event)) {
        if *about != About::Node {
            api.context.events.record(claim.object_reference(), type_, reason, message);
        }
        if let Some(node) = node.as_ref().filter(|_| *about != About::Claim) {
            api.target_events.record(node.reference(), type_, reason, message);
        }
    }
}

fn events_of(claim: &Stored<NodeClaim>) -> Vec<Event> {
    let conditions = &claim.status.conditions;
    let condition = |kind| {
        let (reason, message) = conditions.get(kind)?.reason_and_message();
        Some((Reason::stored(reason), message))
    };
    let mut events = Vec::new();
    let mut add =
        |about, type_, reason, message: &str| events.push(Event { about, type_, reason, message: message.into() });

    if claim.state.replacement.is_some() && !conditions.is_empty() {
        add(About::Claim, NORMAL, "DisruptionLaunching", "Launching it as a replacement");
        if conditions.is(LAUNCHED, "True") {
            add(
                About::Claim,
                NORMAL,
                "DisruptionWaitingReadiness",
                "The nodes that it replaces wait until it is Ready",
            );
        }
    }
    if let Some(command) = claim.state.command.as_ref().filter(|command| command.draining) {
        add(
            About::Node,
            NORMAL,
            POOL_KIND.events.terminating,
            &format!("Disrupting Node: {}", reason_name(command.reason)),
        );
    }
    match condition(STAYS) {
        // A budget holds back a whole pool at once, so only its claims say that.
        None | Some((Reason::Waiting | Reason::NotEmpty | Reason::Needed | Reason::MoveUndone | Reason::Budget, _)) => {
        }
        Some((Reason::NoCheaperOption, message)) => add(About::Node, NORMAL, "Unconsolidatable", message),
        Some((_, message)) => add(About::Node, NORMAL, POOL_KIND.events.blocked, message),
    }
    match condition(DRAIN_BLOCKED) {
        Some((Reason::VolumeAttached, message)) => add(About::Node, NORMAL, "AwaitingVolumeDetachment", message),
        Some((_, message)) => add(About::Node, WARNING, "FailedDraining", message),
        None => {}
    }
    match condition(HELD) {
        Some((Reason::HealingHalted, message)) => add(About::Node, WARNING, "NodeRepairBlocked", message),
        Some((Reason::NodeClassNotFound | Reason::NodeClassTerminating, message)) => {
            add(About::Claim, WARNING, "NodeClassNotReady", message);
        }
        _ => {}
    }
    if let Some((_, message)) = condition(CONSISTENT).filter(|_| conditions.is(CONSISTENT, "False")) {
        add(About::Claim, WARNING, "FailedConsistencyCheck", message);
    }
    if let Some(deadline) = claim.annotation(TERMINATION_TIMESTAMP) {
        add(About::Both, WARNING, "TerminationGracePeriodExpiring", &format!("All pods will be deleted by {deadline}"));
    }
    events
}

/// Only the pods on the Nodes of our own pools get these events.
fn report_protection(api: &NodePools, pod: &Pod) {
    let node = pod.node.as_ref().and_then(|name| api.target.nodes.get(&Key::global(name)));
    let pool = node.and_then(|node| api.pools.get(&Key::global(node.label(NODE_POOL)?)));
    let (type_, reason, message) = match pod.protection.as_deref().filter(|_| pool.is_some_and(|pool| !pool.is_foreign))
    {
        Some(Protection::Until(Some(end))) => {
            (NORMAL, "DoNotDisruptUntil", format!("The pod is protected until {end:.0}"))
        }
        Some(Protection::Unreadable(text)) => (
            WARNING,
            "InvalidDoNotDisruptAnnotation",
            format!("{DO_NOT_DISRUPT}: {text:?} is not true, false or a duration such as 30m, and counts as true"),
        ),
        Some(Protection::Until(None)) | None => return,
    };
    api.target_events.record(pod.reference(), type_, reason, &message);
}

pub fn report_eviction(api: &NodePools, machine: &dyn Machine, pod: &Pod, is_forced: bool) {
    let cause = machine.state().command.as_ref().map_or("Forceful Termination", |command| reason_name(command.reason));
    let (reason, message) = if is_forced {
        ("Disrupted", format!("Deleting the pod by force, to drain {} in time", machine.title()))
    } else {
        ("Evicted", format!("Evicted pod: {cause}"))
    };
    if !pod.belongs_to_node() {
        api.target_events.record(pod.reference(), NORMAL, reason, &message);
    }
}
