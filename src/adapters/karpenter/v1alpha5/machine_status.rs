//! Reading and writing a Machine's status.

use engine::disrupt::DisruptionReason;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::Condition;
use machinist::api::karpenter::{Machine, MachineStatus, names};
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use crate::adapters::karpenter::machine::report_stay;
use crate::adapters::karpenter::stages::{self, Achieved, Milestones, Unmet};
use crate::fleet::machine::{DisruptionStatus, MachineReport};

pub const MILESTONES: Milestones = Milestones {
    types: ["MachineLaunched", "MachineRegistered", "MachineInitialized"],
    pending: "False",
    mark_failing: |stage| stage.severity = Some("Warning".into()),
    reached: Condition::holds,
};
pub const DISRUPTION_TYPES: [&str; 3] = ["MachineEmpty", "MachineExpired", "MachineDrifted"];

pub fn awaited_on(machine: &Stored<Machine>, node: &Node) -> Option<Unmet> {
    let spec = machine.spec.as_ref().ok()?;
    stages::awaited_on(node, &spec.startup_taints, spec.resources.as_ref())
}

pub fn updated(machine: &Stored<Machine>, report: &MachineReport, node: Option<&Node>) -> MachineStatus {
    let mut status = machine.status.clone();
    let node = node.filter(|node| node.has_label(names::REGISTERED));
    status.provider_id = machine.provider_id().map(Into::into);
    status.node_name = node.map(|node| node.name().into()).or(status.node_name);
    let launch = machine.state.launch.as_deref().filter(|_| status.node_name.is_none());
    if let Some(sizes) = stages::sizes(node, launch) {
        (status.capacity, status.allocatable) = sizes;
    }
    let achieved = Achieved {
        has_vm: status.provider_id.is_some(),
        has_registered: status.node_name.is_some(),
        awaited: node.and_then(|node| awaited_on(machine, node)),
        node,
    };
    MILESTONES.report(&mut status.conditions, report.progress.as_ref(), achieved);
    status
}

pub fn with_disruption(before: &MachineStatus, disruption: &DisruptionStatus) -> MachineStatus {
    let [empty, expired, drifted] = DISRUPTION_TYPES;
    let warning = |kind, reason, message| Condition {
        severity: Some("Warning".into()),
        ..Condition::new(kind, "True", reason, message)
    };
    let mut status = before.clone();
    let conditions = &mut status.conditions;
    let empty_since = |since| Condition { last_transition_time: Some(Time(since)), ..warning(empty, "", "") };
    conditions.put(empty, disruption.empty_since.map(empty_since));
    conditions.put(expired, (disruption.reason == Some(DisruptionReason::Expired)).then(|| warning(expired, "", "")));
    conditions
        .put(drifted, disruption.drift.as_ref().map(|drift| warning(drifted, drift.reason.as_str(), &drift.message)));
    report_stay(conditions, disruption);
    status
}
