//! The writes to a machine's Node.

use engine::lifecycle::node::NodeSettings;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use machinist::api::labels::{Labels, UNINITIALIZED};
use machinist::api::removal::NO_LOAD_BALANCERS;
use machinist::cluster::{Error, Key};
use serde_json::json;

use super::capacity;
use super::pass::Pass;
use crate::fleet::machine::NodeCondition;

/// Gives the Node the labels, annotations, taints and capacity that the machine wants there.
pub async fn sync(pass: &Pass<'_>) -> Result<(), Error> {
    let Some(node) = pass.node() else { return Ok(()) };
    let mut managed = pass.machine.node_settings(&pass.desired, &node.settings);
    capacity::advertise(pass, &mut managed).await?;
    // A cloud controller that has yet to initialize the Node knows its topology labels better than we do.
    let vm = pass.machine.verified_vm(&pass.context.settings.installation).filter(|_| !node.has_taint(UNINITIALIZED));
    let no_labels = Labels::new();
    let fallback = vm.map_or(&no_labels, |vm| &vm.node_labels);
    change(pass, |settings| *settings = settings.following(&managed.wanted, &managed.owned, fallback)).await
}

/// Writes whatever the `edit` changes, and nothing if it changes nothing.
pub async fn change(pass: &Pass<'_>, edit: impl FnOnce(&mut NodeSettings)) -> Result<(), Error> {
    let Some((target, node)) = pass.target_and_node() else { return Ok(()) };
    let mut settings = node.settings.clone();
    edit(&mut settings);
    target.nodes.set(&node, &settings).await
}

/// Cordons a Node that is going for good, and takes it out of its load balancers.
pub async fn take_out_of_service(pass: &Pass<'_>) -> Result<(), Error> {
    change(pass, |settings| {
        settings.unschedulable = true;
        settings.labels.insert(NO_LOAD_BALANCERS.into(), "true".into());
    })
    .await?;
    match pass.node().and_then(|node| pass.machine.terminating_condition(&node)) {
        Some(condition) => set_condition(pass, condition).await,
        None => Ok(()),
    }
}

pub async fn set_condition(pass: &Pass<'_>, condition: NodeCondition) -> Result<(), Error> {
    let Some((target, node)) = pass.target_and_node() else { return Ok(()) };
    let NodeCondition { kind, status, reason, message } = condition;
    let status = if status { "True" } else { "False" };
    let is_same = |stored: &core::NodeCondition| {
        stored.status == status && stored.reason.as_deref() == Some(reason) && stored.message.as_ref() == Some(&message)
    };
    if node.condition(kind).is_some_and(is_same) {
        return Ok(());
    }
    let condition = json!({
        "type": kind,
        "status": status,
        "reason": reason,
        "message": message,
        "lastHeartbeatTime": Time(pass.now),
        "lastTransitionTime": Time(pass.now),
    });
    target.nodes.patch_status(&node, Patch::Strategic(json!({"status": {"conditions": [condition]}}))).await.map(drop)
}

pub async fn remove_condition(pass: &Pass<'_>, kind: &str) -> Result<(), Error> {
    let Some((target, node)) = pass.target_and_node().filter(|(_, node)| node.condition(kind).is_some()) else {
        return Ok(());
    };
    let removal = json!({"status": {"conditions": [{"type": kind, "$patch": "delete"}]}});
    target.nodes.patch_status(&node, Patch::Strategic(removal)).await.map(drop)
}

/// Call this only once the VM is gone. Before that a kubelet would register again, and a volume could still be written.
pub async fn delete(pass: &Pass<'_>) -> Result<(), Error> {
    // The Node may have registered at the last moment.
    if let (None, Some(name), Some(target)) = (pass.node(), pass.node_name(), pass.connection.target()) {
        target.nodes.refresh(&Key::global(name)).await?;
    }
    match pass.target_and_node() {
        Some((target, node)) => target.remove_node(&node, pass.api.machine_kind.node_finalizer).await,
        None => Ok(()),
    }
}
