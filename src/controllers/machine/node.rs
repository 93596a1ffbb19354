//! The steps that write a machine's Node.

use engine::lifecycle::node::NodeSettings;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use machinist::api::gardener::NodeTemplate;
use machinist::api::gardener::names::LAST_APPLIED;
use machinist::api::labels::UNINITIALIZED;
use machinist::api::removal::NO_LOAD_BALANCERS;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key};
use serde_json::json;

use super::pass::Pass;
use super::{MachineKind, Wishes};

/// One of ours on a Node.
pub struct Condition {
    pub kind: &'static str,
    pub status: bool,
    pub reason: &'static str,
    pub message: String,
}

impl<K: MachineKind> Pass<'_, K> {
    pub async fn tend_node(&self, wishes: &Wishes) -> Result<(), Error> {
        let Some((_, node)) = self.node() else { return Ok(()) };
        let mut wanted = wishes.node.clone();
        let mut previous = K::mark_node(&self.machine, self.role(), &node.settings, &mut wanted);
        self.advertise_capacity(wishes, &mut wanted, &mut previous).await?;
        // A cloud provider that has yet to set the Node up knows its labels best.
        let verified = self.verified_vm().filter(|_| !node.has_taint(UNINITIALIZED));
        let fallback = verified.map(|vm| vm.node_labels).unwrap_or_default();
        self.change_node(|settings| settings.following(&wanted, &previous, &fallback)).await
    }

    /// Writes what `change` makes different.
    pub async fn change_node(&self, change: impl FnOnce(&NodeSettings) -> NodeSettings) -> Result<(), Error> {
        let Some((target, node)) = self.node() else { return Ok(()) };
        target.nodes.set(&node, &change(&node.settings)).await
    }

    pub async fn cordon(&self, why: impl FnOnce(&Node) -> Option<Condition>) -> Result<(), Error> {
        self.change_node(|settings| NodeSettings { unschedulable: true, ..settings.clone() }).await?;
        match self.node().and_then(|(_, node)| why(&node)) {
            Some(condition) => self.set_condition(condition).await,
            None => Ok(()),
        }
    }

    /// For a Node that is going for good: it leaves its load balancers, and takes no new pods.
    pub async fn take_out_of_service(&self) -> Result<(), Error> {
        self.change_node(|settings| {
            let mut settings = NodeSettings { unschedulable: true, ..settings.clone() };
            settings.labels.insert(NO_LOAD_BALANCERS.into(), "true".into());
            settings
        })
        .await?;
        self.cordon(K::farewell).await
    }

    pub async fn set_condition(&self, Condition { kind, status, reason, message }: Condition) -> Result<(), Error> {
        let Some((target, node)) = self.node() else { return Ok(()) };
        let status = if status { "True" } else { "False" };
        let is_same = |old: &core::NodeCondition| {
            (&*old.status, old.reason.as_deref(), old.message.as_ref()) == (status, Some(reason), Some(&message))
        };
        if node.condition(kind).is_some_and(is_same) {
            return Ok(());
        }
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": kind,
            "status": status,
            "reason": reason,
            "message": message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        });
        target
            .nodes
            .patch_status(&node, Patch::Strategic(json!({"status": {"conditions": [condition]}})))
            .await
            .map(drop)
    }

    pub async fn remove_condition(&self, kind: &str) -> Result<(), Error> {
        let Some((target, node)) = self.node().filter(|(_, node)| node.condition(kind).is_some()) else {
            return Ok(());
        };
        let removal = json!({"status": {"conditions": [{"type": kind, "$patch": "delete"}]}});
        target.nodes.patch_status(&node, Patch::Strategic(removal)).await.map(drop)
    }

    /// Only once the VM is gone: a kubelet would register again, and a volume could still be written to.
    pub async fn delete_node(&self) -> Result<(), Error> {
        // It may have registered at the last moment.
        if let (None, Some(name), Some(target)) = (self.node(), self.node_name(), self.reach.target()) {
            target.nodes.refresh(&Key::global(name)).await?;
        }
        match self.node() {
            Some((target, node)) => target.remove_node(&node, K::NODE_FINALIZER).await,
            None => Ok(()),
        }
    }
}

/// Adds a record of the `template` to what is `wanted` on the `node`, and returns the template that was recorded before.
pub fn remember_template(template: &NodeTemplate, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
    let stored = node.annotations.get(LAST_APPLIED);
    let previous =
        stored.and_then(|text| serde_json::from_str::<NodeTemplate>(text).ok()).unwrap_or_default().settings();
    // Another spelling of the same template is left as it is.
    let applied =
        stored.filter(|_| previous == template.settings()).cloned().unwrap_or_else(|| json!(template).to_string());
    wanted.annotations.insert(LAST_APPLIED.into(), applied);
    previous
}
