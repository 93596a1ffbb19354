//! Moves, launches and drains beside the real kube-scheduler.

mod daemon_sets;
mod filters;
mod headroom;
mod launches;
mod moves;
mod restarts;
mod rollouts;
mod schedules;
mod successors;
mod together;

use itertools::Itertools;
use machinist::api::crds::{Api, capacity_buffer};
use serde_json::{Value, json};

use crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
use crate::harness::node_pool::node_class;
use crate::harness::objects::{Merge, name, says};
use crate::harness::provisioner::{ZONE, label, one_of, workload};
use crate::harness::unfinished::until_none;
use crate::harness::{World, until};

const HOST: &str = "kubernetes.io/hostname";

fn deployment(name: &str, replicas: u32, cpu: &str, spec: Value) -> Value {
    workload("Deployment", name, cpu, spec).with(json!({"spec": {"replicas": replicas}}))
}

fn term(key: &str, app: &str) -> Value {
    json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}})
}

fn spread(key: &str, app: &str, when_unsatisfiable: &str) -> Value {
    term(key, app).with(json!({"maxSkew": 1, "whenUnsatisfiable": when_unsatisfiable}))
}

/// Returns a volume of a CSI driver, and the claim of the same name that is bound to it.
fn bound_volume(name: &str, access_mode: &str, volume: Value) -> [Value; 2] {
    let common = json!({"accessModes": [access_mode], "storageClassName": ""});
    let own = json!({"capacity": {"storage": "1Gi"}, "csi": {"driver": "disks.example.com", "volumeHandle": name}});
    let claim = json!({"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}});
    let object = |kind, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    [
        object("PersistentVolume", common.clone().with(own)).with(volume),
        object("PersistentVolumeClaim", common.with(claim)),
    ]
}

fn mounting(claim: &str) -> Value {
    json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]})
}

impl World {
    /// Starts a whole control plane and a manager for node groups and Provisioners, with the classes `a` and `b`.
    async fn with_both_kinds_of_pool(flags: &[&str]) -> Self {
        let mut world = Self::for_groups(Api::Gardener, &Api::Provisioner.manifests()).await;
        world.start_manager(flags).await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    /// Starts a whole control plane and a manager for pools of every kind and for buffers. Its loops remove a node as
    /// soon as it is unneeded.
    async fn with_buffers() -> Self {
        let crds = [Api::Provisioner, Api::NodePool].map(Api::manifests).concat() + &capacity_buffer().yaml;
        let mut world = Self::for_groups(Api::Gardener, &crds).await;
        world.create(node_class("a", json!({}))).await;
        world.start_eager_manager().await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    async fn start_eager_manager(&mut self) {
        let flags = ["--leader-elect=false", "--consolidate-after=1s", "--disruption-retry-after=1s"];
        self.start_manager(&[&flags[..], &NO_SCALE_DOWN_DELAY].concat()).await;
    }

    /// Waits until these are the sorted instance types of the live VMs, and each has an open Node.
    async fn until_vms(&self, types: &[&str]) {
        until(&format!("the VMs are {types:?}"), async || {
            let live = self.vms().await.into_iter().filter(|vm| !vm.deleted).map(|vm| vm.instance_type);
            let nodes = self.list("Node").await;
            let is_open = |node: &Value| !says(&node["spec"], "NoSchedule") && node["spec"]["unschedulable"] != true;
            live.sorted().eq(types.iter().copied()) && nodes.len() == types.len() && nodes.iter().all(is_open)
        })
        .await;
    }

    async fn until_printed(&self, command: &str, words: &str) {
        until_none(&format!("{command} says {words:?}"), async || {
            Some(self.inspect(command).await).filter(|printed| !printed.contains(words)).into_iter().collect()
        })
        .await;
    }

    /// Plays a CSI provisioner, which makes a volume in the zone of the node that kube-scheduler has chosen.
    async fn provision_volumes(&self) {
        for claim in self.list("PersistentVolumeClaim").await {
            let chosen = claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].as_str();
            let Some(node) = chosen.filter(|_| claim["spec"]["volumeName"].is_null()) else { continue };
            let here = one_of(ZONE, &[label(&self.get("Node", node).await, ZONE)]);
            let spec = json!({
                "storageClassName": claim["spec"]["storageClassName"],
                "accessModes": claim["spec"]["accessModes"],
                "capacity": claim["spec"]["resources"]["requests"],
                "claimRef": {"namespace": "default", "name": name(&claim), "uid": claim["metadata"]["uid"]},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            });
            let [volume, _] = bound_volume(&name(&claim), "", json!({"spec": spec}));
            self.apply(&volume).await;
        }
    }

    async fn pods_of(&self, app: &str) -> Vec<Value> {
        self.list("Pod").await.into_iter().filter(|pod| label(pod, "app") == app).collect()
    }

    async fn scale(&self, deployment: &str, replicas: u32) {
        self.patch("Deployment", deployment, json!({"spec": {"replicas": replicas}})).await;
    }

    /// Returns the names of the pods that the manager has evicted.
    fn evicted(&self) -> Vec<String> {
        let is_eviction =
            |write: &Value| write["objectRef"]["subresource"] == "eviction" && write["responseStatus"]["code"] == 201;
        let evictions = self.manager_writes().into_iter().filter(is_eviction);
        evictions.map(|write| write["objectRef"]["name"].as_str().unwrap().to_owned()).collect()
    }

    /// Returns the names of the pods that kube-scheduler has found no node for, or has preempted.
    async fn refused_or_preempted(&self) -> Vec<String> {
        let mut events = self.events_with_reason("FailedScheduling").await;
        events.extend(self.events_with_reason("Preempted").await);
        let mut names: Vec<String> = events.into_iter().map(|event| event.involved_object.name).collect();
        names.sort();
        names.dedup();
        names
    }

    async fn instance_types(&self) -> Vec<String> {
        self.vms().await.into_iter().map(|vm| vm.instance_type).collect()
    }
}
