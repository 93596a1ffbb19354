//! The steps that write a machine's Node.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::api::Patch;
use serde_json::{Value, json};

use super::pass::Pass;
use super::{MachineKind, Wishes};
use crate::api::labels::UNINITIALIZED;
use crate::cluster::kinds::Node;
use crate::cluster::{Error, Key, Lookup, patch};
use crate::controllers::Target;
use crate::engine::lifecycle::node::{NodeSettings, Taint};

impl<K: MachineKind> Pass<'_, K> {
    pub async fn tend_node(&self, wishes: &Wishes) -> Result<(), Error> {
        let Some((target, node)) = self.node() else { return Ok(()) };
        let mut wanted = wishes.node.clone();
        let previous = K::mark_node(&self.machine, &node.settings, &mut wanted);
        // A cloud provider that has yet to set the Node up knows its labels best.
        let verified = self.verified_vm().filter(|_| !node.has_taint(UNINITIALIZED));
        let fallback = verified.map(|vm| vm.node_labels).unwrap_or_default();
        let settings = node.settings.following(&wanted, &previous, &fallback);

        match patch::between(&spell(&node, &node.settings), &spell(&node, &settings)) {
            None => Ok(()),
            // The list of taints is written whole, so it must not have changed.
            Some(patch) if settings.taints != node.settings.taints => target.nodes.patch(&node, patch).await.map(drop),
            Some(patch) => target.nodes.patch_any_version(&node, patch).await.map(drop),
        }
    }

    pub async fn cordon(target: &Target, node: &Node) -> Result<(), Error> {
        if !node.settings.unschedulable {
            target.nodes.patch_any_version(node, json!({"spec": {"unschedulable": true}})).await?;
        }
        if let Some(condition) = K::farewell(node, Timestamp::now()) {
            target.nodes.patch_status(node, Patch::Strategic(json!({"status": {"conditions": [condition]}}))).await?;
        }
        Ok(())
    }

    /// Only once the VM is gone: a kubelet would register again, and a volume could still be written to.
    pub async fn delete_node(&self) -> Result<(), Error> {
        // It may have registered at the last moment.
        if let (None, Some(name), Some(target)) = (self.node(), self.node_name(), &self.context.target) {
            target.nodes.refresh(&Key::global(name)).await?;
        }
        let Some((target, node)) = self.node() else { return Ok(()) };
        for attachment in target.attachments.find(&Lookup::OnNode(node.id.key.name.clone())) {
            target.attachments.delete_now(&attachment).await?;
        }
        if let Some(patch) = patch::finalizer(&node.finalizers, K::NODE_FINALIZER, false) {
            target.nodes.patch(&node, patch).await?;
        }
        target.nodes.delete_now(&node).await
    }
}

/// The `settings` as they would stand on the `node`.
fn spell(node: &Node, settings: &NodeSettings) -> Value {
    let taint = |taint: &Taint| match node.settings.taints.iter().position(|stored| stored == taint) {
        Some(index) => node.stored_taints[index].clone(),
        None => core::Taint {
            key: taint.key.clone(),
            value: Some(taint.value.clone()).filter(|value| !value.is_empty()),
            effect: taint.effect.clone(),
            time_added: None,
        },
    };
    json!({
        "metadata": {"labels": settings.labels, "annotations": settings.annotations},
        "spec": {"taints": settings.taints.iter().map(taint).collect::<Vec<_>>(), "unschedulable": settings.unschedulable},
    })
}
