use std::collections::BTreeMap;
use std::sync::Arc;

use engine::autoscale::template::is_measured;
use engine::lifecycle::NodeView;
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::schedule::{Resources, Shared};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};

use super::needs;
use crate::api::gardener::names::CRITICAL_COMPONENTS_NOT_READY;
use crate::api::labels::UNINITIALIZED;
use crate::api::names::MAKING_ROOM;
use crate::cluster::{Cache, Cached, Error, Identity, Key, Lookup, patch};

#[derive(Debug)]
pub struct Node {
    pub id: Identity,
    pub provider_id: Option<String>,
    pub settings: NodeSettings,
    /// The taints as they are stored, so that writing the list back loses no taint's `timeAdded`.
    pub stored_taints: Vec<core::Taint>,
    pub finalizers: Vec<String>,
    pub created: Timestamp,
    pub deleted: bool,
    /// The capacity of each resource that the kubelet does not measure, and whether the allocatable amount equals it.
    pub extended_capacity: BTreeMap<String, (String, bool)>,
    /// The conditions, without their heartbeat times.
    pub conditions: Box<[core::NodeCondition]>,
    pub capacity: Shared<Resources>,
    pub allocatable: Shared<Resources>,
    pub attached_volumes: Vec<String>,
    pub info: Option<Box<core::NodeSystemInfo>>,
}

impl Node {
    pub fn name(&self) -> &str {
        &self.id.key.name
    }

    pub fn is(&self, condition: &str) -> bool {
        self.status_of(condition) == Some("True")
    }

    pub fn status_of(&self, condition: &str) -> Option<&str> {
        self.condition(condition).map(|found| found.status.as_str())
    }

    pub fn condition(&self, name: &str) -> Option<&core::NodeCondition> {
        self.conditions.iter().find(|condition| condition.type_ == name)
    }

    /// Returns each condition's type and status.
    pub fn statuses(&self) -> Vec<(&str, &str)> {
        self.conditions.iter().map(|condition| (&*condition.type_, &*condition.status)).collect()
    }

    pub fn has_label(&self, key: &str) -> bool {
        self.settings.labels.contains_key(key)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.settings.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.settings.annotations.get(key).map(String::as_str)
    }

    pub fn reason_of(&self, condition: &str) -> Option<&str> {
        self.condition(condition)?.reason.as_deref()
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.settings.taints.iter().any(|taint| taint.key == key)
    }

    /// Returns `settings` as the JSON fields of this Node. A taint that the Node already has keeps its stored form.
    fn to_wire(&self, settings: &NodeSettings) -> Value {
        let taint = |taint: &Taint| match self.settings.taints.iter().position(|stored| stored == taint) {
            Some(index) => self.stored_taints[index].clone(),
            None => core::Taint {
                key: taint.key.clone(),
                value: Some(taint.value.clone()).filter(|value| !value.is_empty()),
                effect: taint.effect.clone(),
                time_added: None,
            },
        };
        let taints: Vec<_> = settings.taints.iter().map(taint).collect();
        json!({
            "metadata": {"labels": settings.labels, "annotations": settings.annotations},
            "spec": {"taints": taints, "unschedulable": settings.unschedulable},
        })
    }

    pub fn view(&self) -> NodeView {
        if self.deleted || !self.is("Ready") {
            NodeView::NotReady
        } else if self.has_taint(UNINITIALIZED) || self.has_taint(CRITICAL_COMPONENTS_NOT_READY) {
            NodeView::Uninitialized
        } else {
            NodeView::Usable { since: self.ready_changed() }
        }
    }

    /// Returns when the status of the `Ready` condition last changed.
    pub fn ready_changed(&self) -> Option<Timestamp> {
        Some(self.condition("Ready")?.last_transition_time.as_ref()?.0)
    }
}

impl Cache<Node> {
    /// Patches the Node with the settings that differ from its current settings.
    pub async fn set(&self, node: &Node, settings: &NodeSettings) -> Result<(), Error> {
        if *settings == node.settings {
            return Ok(());
        }
        match patch::between(&node.to_wire(&node.settings), &node.to_wire(settings)) {
            None => Ok(()),
            // The list of taints is written whole, so the patch must fail if the Node has changed.
            Some(patch) if settings.taints != node.settings.taints => self.patch(node, patch).await.map(drop),
            Some(patch) => self.patch_any_version(node, patch).await.map(drop),
        }
    }

    /// Finds the Node on a VM by its provider ID. Failing that, a Node that has no provider ID yet is found by the name
    /// that the driver reported.
    pub fn of_vm(&self, provider_id: Option<&str>, node_name: Option<&str>) -> Option<Arc<Node>> {
        let by_id = provider_id.and_then(Lookup::vm).map(|vm| self.find(&vm)).unwrap_or_default();
        let by_name = || self.get(&Key::global(node_name?)).filter(|node| node.provider_id.is_none());
        by_id.into_iter().min_by_key(|node| Some(node.name()) != node_name).or_else(by_name)
    }
}

impl Cached for Node {
    type Wire = core::Node;

    fn from_wire(id: Identity, node: core::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let stored_taints = spec.taints.unwrap_or_default();
        let taint = |core::Taint { key, value, effect, .. }| Taint { key, value: value.unwrap_or_default(), effect };
        let without_heartbeat = |condition| core::NodeCondition { last_heartbeat_time: None, ..condition };
        let amounts = [&status.capacity, &status.allocatable].map(|list| Shared::new(needs::amounts(list.as_ref())));
        let allocatable = status.allocatable.unwrap_or_default();
        let extended = status.capacity.into_iter().flatten().filter(|(resource, _)| !is_measured(resource));
        let extended = extended.map(|(resource, amount)| {
            let is_allocatable = allocatable.get(&resource) == Some(&amount);
            (resource, (amount.0, is_allocatable))
        });
        Self {
            id,
            capacity: amounts[0].clone(),
            allocatable: amounts[1].clone(),
            extended_capacity: extended.collect(),
            created: node.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            provider_id: spec.provider_id.filter(|id| !id.is_empty()),
            settings: NodeSettings {
                labels: node.metadata.labels.unwrap_or_default(),
                annotations: node.metadata.annotations.unwrap_or_default(),
                taints: stored_taints.iter().cloned().map(taint).collect(),
                unschedulable: spec.unschedulable.unwrap_or_default(),
            },
            stored_taints,
            info: status.node_info.map(Box::new),
            finalizers: node.metadata.finalizers.unwrap_or_default(),
            deleted: node.metadata.deletion_timestamp.is_some(),
            conditions: status.conditions.into_iter().flatten().map(without_heartbeat).collect(),
            attached_volumes: status.volumes_attached.into_iter().flatten().map(|volume| volume.name).collect(),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        let making_room = self.annotation(MAKING_ROOM).map(|_| Lookup::MakingRoom);
        self.provider_id.as_deref().and_then(Lookup::vm).into_iter().chain(making_room).collect()
    }
}
