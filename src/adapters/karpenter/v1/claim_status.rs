//! Writing a NodeClaim's status.

use engine::Reason;
use engine::disrupt::DisruptionReason;
use engine::lifecycle::Stage;
use engine::schedule::resources::{CPU, MEMORY, format_quantity};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{Condition, Conditions, DRAIN_BLOCKED, HELD};
use machinist::api::karpenter::names;
use machinist::api::karpenter::v1::{NodeClaim, NodeClaimStatus};
use machinist::api::resources;
use machinist::api::state::Launch;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use crate::adapters::karpenter::machine::report_stay;
use crate::adapters::karpenter::stages::{self, Achieved, Milestones, Unmet};
use crate::fleet::machine::{DisruptionStatus, MachineReport};

pub const MILESTONES: Milestones = Milestones {
    types: [LAUNCHED, "Registered", "Initialized"],
    pending: "Unknown",
    mark_failing: |stage| stage.status = "False".into(),
    reached: holds,
};
pub const DISRUPTION_TYPES: [&str; 3] = [EMPTY, EXPIRED, DRIFTED];

pub const LAUNCHED: &str = "Launched";
pub const EMPTY: &str = "Empty";
pub const EXPIRED: &str = "Expired";
pub const DRIFTED: &str = "Drifted";
pub const CONSOLIDATABLE: &str = "Consolidatable";
pub const CONSISTENT: &str = "ConsistentStateFound";
const DISRUPTION_REASON: &str = "DisruptionReason";
const DRAINED: &str = "Drained";
const VOLUMES_DETACHED: &str = "VolumesDetached";
const INSTANCE_TERMINATING: &str = "InstanceTerminating";

fn holds(kind: &str) -> Condition {
    Condition::new(kind, "True", kind, "")
}

/// Returns Karpenter's word for the reason.
pub fn reason_name(reason: DisruptionReason) -> &'static str {
    match reason {
        DisruptionReason::Expired => EXPIRED,
        DisruptionReason::Drifted => DRIFTED,
        DisruptionReason::Empty => EMPTY,
        DisruptionReason::Underutilized => "Underutilized",
    }
}

pub fn awaited_on(claim: &Stored<NodeClaim>, node: &Node) -> Option<Unmet> {
    let spec = claim.spec.as_ref().ok()?;
    stages::awaited_on(node, &spec.startup_taints, spec.resources.as_ref())
}

pub fn updated(
    claim: &Stored<NodeClaim>,
    report: &MachineReport,
    node: Option<&Node>,
    now: Timestamp,
) -> NodeClaimStatus {
    let mut status = claim.status.clone();
    let node = node.filter(|node| node.has_label(names::REGISTERED));
    let launch = claim.state.launch.as_deref();
    status.provider_id = claim.provider_id().map(Into::into);
    status.image_id = claim.state.vm.as_ref().and_then(|vm| vm.image_id.clone());
    status.node_name = node.map(|node| node.name().into()).or(status.node_name);
    if let Some(sizes) = stages::sizes(node, launch.filter(|_| status.node_name.is_none())) {
        (status.capacity, status.allocatable) = sizes;
    }
    let achieved = Achieved {
        has_vm: status.provider_id.is_some(),
        has_registered: status.node_name.is_some(),
        awaited: node.and_then(|node| awaited_on(claim, node)),
        node,
    };
    let conditions = &mut status.conditions;
    MILESTONES.report(conditions, report.progress.as_ref(), achieved);

    if let Some((node, launch)) = node.zip(launch).filter(|_| conditions.is(MILESTONES.initialized(), "True")) {
        conditions.set(consistency(node, launch));
    }
    let reason = claim.state.command.as_ref().map(|command| reason_name(command.reason));
    conditions.put(DISRUPTION_REASON, reason.map(|reason| Condition::new(DISRUPTION_REASON, "True", reason, reason)));
    let deadline = claim.parsed_annotation::<Timestamp>(names::TERMINATION_TIMESTAMP);
    report_termination(conditions, deadline.is_some_and(|deadline| deadline <= now));
    conditions.standardize(claim.generation);
    status
}

/// A Node is consistent with its claim if it has at least nine tenths of what its instance type promised.
fn consistency(node: &Node, launch: &Launch) -> Condition {
    let promised = resources(&launch.capacity);
    let short = [CPU, MEMORY].into_iter().find(|name| node.capacity.get(name) < promised.get(name) / 10 * 9);
    let Some(name) = short else { return holds(CONSISTENT) };
    let [expected, found] = [&promised, &node.capacity].map(|amounts| format_quantity(name, amounts.get(name)));
    let message = format!("The Node has {found} of {name}, and its instance type promised {expected}");
    Condition::new(CONSISTENT, "False", "ConsistencyCheckFailed", &message)
}

fn report_termination(conditions: &mut Conditions, is_past_deadline: bool) {
    let waiting = |kind, reason| Condition::new(kind, "Unknown", reason, "");
    match stages::stage(conditions) {
        Stage::Draining if conditions.reason(DRAIN_BLOCKED) == Some(Reason::VolumeAttached.as_str()) => {
            conditions.set(holds(DRAINED));
            conditions.set(waiting(VOLUMES_DETACHED, "AwaitingVolumeDetachment"));
        }
        Stage::Draining if conditions.get(HELD).is_none() && conditions.get(DRAINED).is_none() => {
            conditions.set(waiting(DRAINED, "Draining"));
        }
        Stage::Deleting if conditions.get(INSTANCE_TERMINATING).is_none() => {
            conditions.set(if is_past_deadline && conditions.is(VOLUMES_DETACHED, "Unknown") {
                Condition::new(VOLUMES_DETACHED, "False", "TerminationGracePeriodElapsed", "")
            } else {
                holds(VOLUMES_DETACHED)
            });
            conditions.set(holds(DRAINED));
            conditions.set(holds(INSTANCE_TERMINATING));
        }
        _ => {}
    }
}

pub fn with_disruption(claim: &Stored<NodeClaim>, disruption: &DisruptionStatus) -> NodeClaimStatus {
    let mut status = claim.status.clone();
    let conditions = &mut status.conditions;
    let is_consolidatable =
        matches!(disruption.reason, Some(DisruptionReason::Empty | DisruptionReason::Underutilized));
    let empty_since = |since| Condition { last_transition_time: Some(Time(since)), ..holds(EMPTY) };
    conditions.put(EMPTY, disruption.empty_since.map(empty_since));
    conditions.put(EXPIRED, (disruption.reason == Some(DisruptionReason::Expired)).then(|| holds(EXPIRED)));
    conditions.put(CONSOLIDATABLE, is_consolidatable.then(|| holds(CONSOLIDATABLE)));
    let drift = disruption.drift.as_ref();
    conditions.put(DRIFTED, drift.map(|drift| Condition::new(DRIFTED, "True", drift.reason.as_str(), &drift.message)));
    report_stay(conditions, disruption);
    conditions.standardize(claim.generation);
    // A write for every pod that comes or goes would be most of all writes, so the time only goes along with others.
    if status != claim.status {
        status.last_pod_event_time = disruption.quiet_since.map(Time);
    }
    status
}
