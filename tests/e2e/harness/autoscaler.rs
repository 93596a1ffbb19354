//! Node groups of either API, and the autoscaler's status.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::World;
use super::cluster_api::{self, crds};
use super::objects::{self, Merge};
use super::provisioner::pending;

pub const STATUS: &str = "kube-system/cluster-autoscaler-status";
pub const MIN: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
/// A node goes as soon as it is unneeded.
pub const HASTY: [&str; 3] =
    ["--scale-down-unneeded-time=0s", "--scale-down-delay-after-add=0s", "--node-delete-delay-after-taint=0s"];

pub fn read_status(map: &Value) -> Value {
    map["data"]["status"].as_str().map_or(Value::Null, |text| serde_saphyr::from_str(text).unwrap())
}

/// The part of the status that is about the deployment.
pub fn part<'a>(status: &'a Value, deployment: &str) -> &'a Value {
    let is_it = |group: &&Value| group["name"].as_str().unwrap().rsplit('/').next() == Some(deployment);
    status["nodeGroups"].as_array().and_then(|groups| groups.iter().find(is_it)).unwrap_or(&Value::Null)
}

/// Whether the value has all of the pattern. Null stands for a field that is absent.
pub fn has(value: &Value, pattern: &Value) -> bool {
    pattern.as_object().map_or(value == pattern, |fields| fields.iter().all(|(key, part)| has(&value[key], part)))
}

/// A ReplicaSet's pod that asks for so much CPU. Without a controller manager, nothing misses the ReplicaSet.
pub fn replica(name: &str, cpu: &str, spec: Value) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "set", "uid": "1", "controller": true});
    pending(name, cpu, spec).with(json!({"metadata": {"ownerReferences": [owner]}}))
}

impl World {
    /// With the classes `a` and `b`, the autoscaler's rights, and no manager yet.
    pub async fn for_groups(api: Api, more_crds: &str) -> Self {
        let mut world = Self::plain(&(if api == Api::Gardener { api.manifests() } else { crds() } + more_crds)).await;
        world.api = api;
        world.configure("controllers={*,autoscaler}").await;
        world.start_cloud(&[]).await;
        world.offer([objects::class("a", json!({})), objects::class("b", json!({}))]).await;
        world.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
        world
    }

    pub fn group(&self, name: &str, class: &str, [min, replicas, max]: [u32; 3]) -> Value {
        let deployment = if self.api == Api::Gardener { objects::deployment } else { cluster_api::deployment };
        let annotations = json!({MIN: min.to_string(), MAX: max.to_string()});
        deployment(name, replicas).with(json!({"metadata": {"annotations": annotations}, "spec": self.of_class(class)}))
    }

    pub async fn until_status(&self, holds: impl Fn(&Value) -> bool) -> Value {
        read_status(&self.until_object("ConfigMap", STATUS, |map| holds(&read_status(map))).await)
    }

    pub async fn until_group(&self, deployment: &str, pattern: Value) -> Value {
        self.until_status(|status| has(part(status, deployment), &pattern)).await
    }

    pub async fn until_replicas(&self, deployment: &str, replicas: u32) {
        self.until_object("MachineDeployment", deployment, |stored| stored["spec"]["replicas"] == replicas).await;
    }

    /// Creates the pod, and marks it as kube-scheduler would if it found no Node.
    pub async fn strand(&self, pod: Value) {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let name = objects::name(&self.create(pod).await);
        self.patch("Pod", &name, json!({"status": {"conditions": [condition]}})).await;
    }
}
