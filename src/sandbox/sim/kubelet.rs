//! Simulates each VM's kubelet, which registers its Node and sends heartbeats.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::inventory::Inventory;
use super::pods::Pods;
use super::vm::{Power, Vm};
use super::{agent, node};
use crate::api::labels::UNINITIALIZED;
use crate::cluster::kinds::Node;
use crate::cluster::{Cache, Cluster, Error, Key, Requeue, vm_id};

pub struct Kubelets {
    inventory: Arc<Inventory>,
    cluster: Cluster,
    nodes: Arc<Cache<Node>>,
    pods: Arc<Pods>,
    heartbeat: Duration,
    /// When each running kubelet last renewed its Lease, by the VM's id.
    renewed: Mutex<HashMap<String, Timestamp>>,
}

impl Kubelets {
    pub async fn start(inventory: Arc<Inventory>, cluster: &Cluster, heartbeat: Duration) -> Result<(), Error> {
        let (nodes, pods) = tokio::try_join!(Cache::start(cluster, &[]), Pods::start(cluster, inventory.clone()))?;
        let this =
            Arc::new(Self { inventory, cluster: cluster.clone(), nodes, pods, heartbeat, renewed: Mutex::default() });
        let inventory = this.inventory.clone();
        this.nodes.subscribe(move |change| {
            let has_work =
                |node: &&Arc<Node>| agent::next_patch(node).is_some() || !not_yet_allocatable(node).is_empty();
            let provider_id = change.new.as_ref().filter(has_work).and_then(|node| node.provider_id.as_deref());
            if let Some(id) = provider_id {
                inventory.kubelets.trigger(&Key::global(vm_id(id)));
            }
        });
        tokio::spawn(async move {
            this.inventory.kubelets.run(&CancellationToken::new(), |key| this.clone().reconcile(key)).await;
        });
        Ok(())
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(kubelet_lock) = self.inventory.lock().kubelet_lock(&key.name) else { return Ok(Requeue::OnChange) };
        let _guard = kubelet_lock.lock().await;
        let Some(vm) = self.inventory.lock().get(&key.name) else { return Ok(Requeue::OnChange) };
        let now = Timestamp::now();
        match (vm.power, vm.joins_at) {
            (Power::On, Some(booted)) if booted <= now => {}
            (Power::On, boots) => return Ok(Requeue::earliest(boots)),
            _ => return self.shut_down(&vm, now).await.map(|()| Requeue::OnChange),
        }

        if !vm.registered && !self.register(&vm, now).await? {
            return Ok(Requeue::Backoff);
        }
        let Some(node) = self.node_of(&vm) else { return Ok(Requeue::OnChange) };
        self.pods.serve_node(&vm);
        let initializes_at = vm.initializes_at.filter(|&moment| now < moment);
        if initializes_at.is_none() && node.provider_id.is_none() {
            let taints: Vec<_> = node.stored_taints.iter().filter(|taint| taint.key != UNINITIALIZED).collect();
            self.nodes.patch(&node, json!({"spec": {"providerID": vm.provider_id, "taints": taints}})).await?;
        }

        if let Some(patch) = agent::next_patch(&node) {
            self.nodes.patch(&node, patch).await?;
        }
        let allocatable = not_yet_allocatable(&node);
        if !allocatable.is_empty() {
            self.nodes.patch_status(&node, Patch::Strategic(json!({"status": {"allocatable": allocatable}}))).await?;
        }

        let last = self.renewed.lock().get(vm.id()).copied();
        let mut due = last.map_or(now, |last| after(last, self.heartbeat));
        if due <= now {
            self.renew_lease(&node, now).await?;
            self.restore_ready(&node, now).await?;
            self.renewed.lock().insert(vm.id().to_owned(), now);
            due = after(now, self.heartbeat);
        }
        Ok(Requeue::earliest(initializes_at.into_iter().chain([due])))
    }

    fn node_of(&self, vm: &Vm) -> Option<Arc<Node>> {
        self.nodes.of_vm(Some(&vm.provider_id), Some(&vm.name))
    }

    /// Registers the VM's Node, and returns whether the VM now has one. It has none while another VM's Node has the
    /// same name.
    async fn register(&self, vm: &Vm, now: Timestamp) -> Result<bool, Error> {
        if self.nodes.get(&Key::global(&vm.name)).is_none() {
            self.nodes.create_json(&Key::global(&vm.name), &node::registration(vm, now)).await?;
        }
        let registered = self.node_of(vm).is_some();
        if registered && let Err(error) = self.inventory.lock().update(vm.id(), |vm| vm.registered = true) {
            warn!("{error}");
        }
        Ok(registered)
    }

    async fn renew_lease(&self, node: &Node, now: Timestamp) -> Result<(), Error> {
        let lease = Patch::Apply(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": node.name(),
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node.name(), "uid": node.id.uid}],
            },
            "spec": {"holderIdentity": node.name(), "leaseDurationSeconds": 40, "renewTime": MicroTime(now)},
        }));
        let leases = Api::<Lease>::namespaced(self.cluster.client(), "kube-node-lease");
        let params = PatchParams::apply("kubelet").force();
        self.cluster
            .write(|| format!("renew the Lease of {}", node.name()), leases.patch(node.name(), &params, &lease))
            .await
            .map(drop)
    }

    /// Makes the Node Ready again if the control plane marked it for missed heartbeats. If it is not Ready for any
    /// other reason, a test set that condition, and it stays.
    async fn restore_ready(&self, node: &Node, now: Timestamp) -> Result<(), Error> {
        if node.is("Ready") {
            return Ok(());
        }
        let nodes = Api::<core::Node>::all(self.cluster.client());
        let live = self.cluster.read(|| format!("get Node {}", node.name()), nodes.get(node.name())).await?;
        let mut conditions = live.status.and_then(|status| status.conditions).into_iter().flatten();
        let is_heartbeat_timeout = |condition: core::NodeCondition| {
            condition.type_ == "Ready" && condition.message.as_deref() == Some("Kubelet stopped posting node status.")
        };
        if conditions.any(is_heartbeat_timeout) {
            self.post_conditions(node, node::ready_conditions(now)).await
        } else {
            Ok(())
        }
    }

    /// Reports the Node of a VM that no longer runs as not ready, as a kubelet does on shutdown. This is skipped if the
    /// manager deleted the VM, since the manager deletes the Node anyway.
    async fn shut_down(&self, vm: &Vm, now: Timestamp) -> Result<(), Error> {
        let was_running = self.renewed.lock().contains_key(vm.id());
        if was_running
            && vm.power != Power::Deleted
            && let Some(node) = self.node_of(vm)
        {
            self.post_conditions(&node, node::shutdown_conditions(now)).await?;
        }
        self.renewed.lock().remove(vm.id());
        Ok(())
    }

    async fn post_conditions(&self, node: &Node, conditions: Vec<Value>) -> Result<(), Error> {
        self.nodes.patch_status(node, Patch::Strategic(json!({"status": {"conditions": conditions}}))).await.map(drop)
    }
}

/// Returns the extended resources that others have added to the Node's capacity, and that the kubelet has yet to make
/// allocatable.
fn not_yet_allocatable(node: &Node) -> BTreeMap<&String, &String> {
    let resources = node.extended_capacity.iter().filter(|(_, (_, is_allocatable))| !is_allocatable);
    resources.map(|(resource, (amount, _))| (resource, amount)).collect()
}
