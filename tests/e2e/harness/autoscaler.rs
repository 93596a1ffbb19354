//! Helpers for the autoscaler's tests: pods for node groups, and the status ConfigMap.

use serde_json::{Value, json};

use super::objects::Merge;
use super::provisioner::pending;

/// The ConfigMap in which the autoscaler reports its status.
pub const STATUS: &str = "kube-system/cluster-autoscaler-status";
pub const MIN: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
/// With these flags the autoscaler removes a node as soon as it is unneeded.
pub const NO_SCALE_DOWN_DELAY: [&str; 3] =
    ["--scale-down-unneeded-time=0s", "--scale-down-delay-after-add=0s", "--node-delete-delay-after-taint=0s"];

/// Parses the YAML in the status ConfigMap. Returns null if there is none.
pub fn read_status(map: &Value) -> Value {
    map["data"]["status"].as_str().map_or(Value::Null, |text| serde_saphyr::from_str(text).unwrap())
}

/// Returns the deployment's entry in the autoscaler's status, or null.
pub fn group_status<'a>(status: &'a Value, deployment: &str) -> &'a Value {
    let is_it = |group: &&Value| group["name"].as_str().unwrap().rsplit('/').next() == Some(deployment);
    status["nodeGroups"].as_array().and_then(|groups| groups.iter().find(is_it)).unwrap_or(&Value::Null)
}

/// Whether the value has every field of the pattern. A null in the pattern stands for a field that is absent.
pub fn matches_pattern(value: &Value, pattern: &Value) -> bool {
    pattern
        .as_object()
        .map_or(value == pattern, |fields| fields.iter().all(|(key, part)| matches_pattern(&value[key], part)))
}

/// Returns a ReplicaSet's pod that requests `cpu`. The ReplicaSet does not exist, which only a controller manager would
/// notice. Without one, a Node also keeps the taint that it is created with, so the pod tolerates that.
pub fn replica(name: &str, cpu: &str, spec: Value) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "set", "uid": "1", "controller": true});
    let tolerant = json!({"tolerations": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]});
    pending(name, cpu, tolerant.with(spec)).with(json!({"metadata": {"ownerReferences": [owner]}}))
}
