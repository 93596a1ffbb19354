//! The labels and the Node condition through which we talk to the agent that updates a node in place.

use engine::lifecycle::UnhealthyReason;
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::lifecycle::update::Update;
use machinist::api::gardener::{Phase, names};
use machinist::api::{GoDuration, names as own};
use machinist::cluster::Meta;
use machinist::cluster::kinds::Node;
use serde_json::{Value, json};

use super::{GardenerMachine, GardenerSet};
use crate::fleet::deployment::MachineSet;
use crate::fleet::machine::{DesiredMachine, InPlaceUpdatable, NodeCondition, UpdateStatus};

// The reasons of the Node's condition.
const CANDIDATE: &str = "CandidateForUpdate";
const SELECTED: &str = "SelectedForUpdate";
const FAILED: &str = "UpdateFailed";

const MAX_AGENT_MESSAGE: usize = 1024;

/// The condition is removed after the label, in a write of its own, so either of them counts.
fn is_announced(node: &Node) -> bool {
    node.has_label(names::CANDIDATE_FOR_UPDATE)
        || matches!(node.reason_of(names::IN_PLACE_UPDATE), Some(CANDIDATE | SELECTED))
}

fn read(node: &Node) -> Update {
    let agent_message = || node.annotation(names::UPDATE_FAILED_REASON).unwrap_or("the node's agent gave no reason");
    Update {
        closed: node.reason_of(names::IN_PLACE_UPDATE) == Some(SELECTED),
        announced: is_announced(node),
        selected: node.has_label(names::SELECTED_FOR_UPDATE),
        result: match node.label(names::UPDATE_RESULT) {
            Some(names::UPDATE_SUCCESSFUL) => Some(Ok(())),
            Some(names::UPDATE_FAILED) => Some(Err(agent_message().chars().take(MAX_AGENT_MESSAGE).collect())),
            _ => None,
        },
        ..Update::default()
    }
}

/// A machine whose update has failed is not healthy again just because its Node is Ready.
pub fn failure(phase: &Phase, node: &Node) -> Option<UnhealthyReason> {
    let has_failed = *phase == Phase::InPlaceUpdateFailed
        || (*phase == Phase::Failed && node.reason_of(names::IN_PLACE_UPDATE) == Some(FAILED));
    let update = has_failed.then(|| read(node))?;
    (update.selected && update.result != Some(Ok(()))).then(|| update.failure())
}

pub fn forces_drain(machine: &Meta) -> bool {
    machine.labels.get(names::FORCE_DRAIN).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

impl InPlaceUpdatable for GardenerMachine {
    fn update(&self, desired: &DesiredMachine, node: Option<&Node>) -> Update {
        let given = self.wire.spec.as_ref().ok().and_then(|spec| spec.in_place_update_timeout.as_ref());
        let mut update = node.map(read).unwrap_or_default();
        update.timeout = GoDuration::unless_zero(given).unwrap_or(self.api.context.settings.defaults.update_timeout);
        // A label that the machine's own template puts on the Node announces no update.
        update.announced &= !desired.node.labels.contains_key(names::CANDIDATE_FOR_UPDATE);
        update
    }

    fn is_announced_on(&self, node: &Node) -> bool {
        is_announced(node)
    }

    fn forces_drain(&self) -> bool {
        forces_drain(self)
    }

    fn condition(&self, status: UpdateStatus) -> NodeCondition {
        let (reason, message) = match status {
            UpdateStatus::Candidate => (CANDIDATE, "Node is a candidate for in-place update".into()),
            UpdateStatus::Draining => (SELECTED, "Node is selected for in-place update".into()),
            UpdateStatus::Drained => ("DrainSuccessful", "Node draining successful".into()),
            UpdateStatus::Ready => (names::READY_FOR_UPDATE, "Node is ready for in-place update".into()),
            UpdateStatus::Succeeded => ("UpdateSuccessful", "Node in-place update successful".into()),
            UpdateStatus::Failed(why) => (FAILED, format!("Node is unhealthy: {why}")),
        };
        NodeCondition { kind: names::IN_PLACE_UPDATE, status: true, reason, message }
    }

    fn without_marks(&self, node: &NodeSettings, has_succeeded: bool) -> NodeSettings {
        let mut settings = node.clone();
        for label in [names::CANDIDATE_FOR_UPDATE, names::SELECTED_FOR_UPDATE, names::UPDATE_RESULT] {
            settings.labels.remove(label);
        }
        settings.annotations.remove(names::UPDATE_FAILED_REASON);
        // Gardener removes this taint once the node's critical pods are back.
        let not_ready = Taint::new(names::CRITICAL_COMPONENTS_NOT_READY, "", "NoSchedule");
        if has_succeeded && !settings.taints.iter().any(|taint| taint.same_slot(&not_ready)) {
            settings.taints.push(not_ready);
        }
        settings
    }

    fn select_node_patch(&self) -> Value {
        json!({"metadata": {"labels": {names::CANDIDATE_FOR_UPDATE: "true", names::SELECTED_FOR_UPDATE: "true"}}})
    }

    fn arrived_patch(&self) -> Value {
        json!({"metadata": {"labels": {names::UPDATE_RESULT: null}}})
    }
}

/// Returns the patch that moves an updated machine to another set, with that set's labels and annotations.
pub(super) fn move_patch(machine: &Meta, from: &dyn MachineSet, to: &dyn MachineSet) -> Value {
    let other_owners = machine.owners.iter().filter(|owner| *owner.uid != *from.id.uid).cloned();
    let owners: Vec<_> = std::iter::once(to.as_controller()).chain(other_owners).collect();
    let mut metadata = json!({"ownerReferences": owners});

    let template_of = |set: &dyn MachineSet| {
        GardenerSet::from_model(set).wire.spec.as_ref().map(|spec| spec.template.metadata.clone()).unwrap_or_default()
    };
    let old = template_of(from);
    let new = template_of(to);
    for (field, old, new) in [("labels", old.labels, new.labels), ("annotations", old.annotations, new.annotations)] {
        let removed = old.into_keys().map(|key| (key, Value::Null));
        metadata[field] = removed.chain(new.into_iter().map(|(key, value)| (key, json!(value)))).collect();
    }
    metadata["labels"][names::UPDATE_RESULT] = names::UPDATE_SUCCESSFUL.into();
    metadata["annotations"][own::UPDATING_TO] = to.name().into();
    json!({"metadata": metadata})
}
