//! What a Machine and a NodeClaim have in common, beside their stages.

use engine::disrupt::DisruptionReason;
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::{Explanation, Reason};
use jiff::Timestamp;
use machinist::api::condition::{Condition, Conditions};
use machinist::api::karpenter::{self as wire, names};
use machinist::api::{KubeletConfiguration, gardener, names as own};
use machinist::cloud::protocol::Placement;
use machinist::cluster::{Key, Meta};
use serde_json::{Value, json};

use crate::fleet::machine::{DesiredMachine, DisruptionStatus, FoundVm, Machine};
use crate::fleet::pool::reservation_taint;

// The types of the conditions.
const CLOSED: &str = "Closed";
pub const STAYS: &str = "Stays";

pub fn read_taints(taints: &[wire::Taint]) -> Vec<Taint> {
    taints.iter().map(wire::Taint::read).collect()
}

/// The `taints` are all that the machine's spec has, its startup taints included.
pub fn desired(machine: &dyn Machine, mut taints: Vec<Taint>, kubelet: &KubeletConfiguration) -> DesiredMachine {
    taints.extend(reservation_taint(machine));
    taints.push(Taint::new(own::UNREGISTERED, "", "NoSchedule"));
    let mut annotations = machine.annotations.clone();
    annotations.retain(|key, _| !own::is_own(key) && key != names::INLINE_PROVIDER);
    DesiredMachine {
        placement: machine.state().launch.as_ref().map(|launch| Placement {
            instance_type: launch.instance_type.clone(),
            zone: launch.zone.clone(),
            capacity_type: launch.capacity_type.clone(),
            reservation_id: launch.reservation_id.clone().unwrap_or_default(),
        }),
        force_deletion: gardener::names::forces_deletion(&machine.labels),
        node: NodeSettings { labels: machine.labels.clone(), annotations, taints, unschedulable: false },
        kubelet: Some(kubelet.completed()),
        ..DesiredMachine::default()
    }
}

pub fn vm_patch(vm: &FoundVm) -> Value {
    json!({"metadata": {"annotations": {own::PROVIDER_ID: vm.provider_id, own::NODE_NAME: vm.node_name}}})
}

pub fn owner_of_kind(machine: &Meta, kind: &str) -> Option<Key> {
    machine.owners.iter().find(|owner| owner.kind == kind).map(|owner| Key::global(&owner.name))
}

pub fn is_closed(conditions: &Conditions) -> bool {
    conditions.is(CLOSED, "True")
}

pub fn stays_since(conditions: &Conditions) -> Option<Timestamp> {
    conditions.get(STAYS)?.since()
}

/// Reads the conditions about a machine's removal. Three of them have other types in each API.
pub fn disruption_status(conditions: &Conditions, [empty, expired, drifted]: [&str; 3]) -> DisruptionStatus {
    let explanation = |kind| {
        let (reason, message) = conditions.get(kind)?.reason_and_message();
        Some(Explanation::new(Reason::stored(reason), message))
    };
    DisruptionStatus {
        empty_since: conditions.get(empty).and_then(Condition::since),
        quiet_since: None,
        reason: conditions.get(expired).map(|_| DisruptionReason::Expired),
        drift: explanation(drifted),
        is_closed: is_closed(conditions),
        stays: explanation(STAYS),
    }
}

/// Stores why the machine stays, and whether its Node is closed meanwhile.
pub fn report_stay(conditions: &mut Conditions, status: &DisruptionStatus) {
    let closed =
        || Condition::new(CLOSED, "True", "RunningJob", "Its Node takes no new pods, so that its Jobs are its last");
    conditions.put(CLOSED, status.is_closed.then(closed));
    conditions
        .put(STAYS, status.stays.as_ref().map(|why| Condition::new(STAYS, "True", why.reason.as_str(), &why.message)));
}
