//! The objects that tests start from.

use serde_json::{Value, json};

fn gardener(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "machine.sapcloud.io/v1alpha1", "kind": kind, "metadata": {"name": name}})
}

pub trait Merge {
    /// Returns the value with the JSON merge patch applied.
    fn with(self, patch: Value) -> Value;
}

impl Merge for Value {
    fn with(self, patch: Value) -> Value {
        let Value::Object(patch) = patch else { return patch };
        let mut object = self.as_object().cloned().unwrap_or_default();
        for (key, value) in patch {
            let old = object.remove(&key).unwrap_or_default();
            if !value.is_null() {
                object.insert(key, old.with(value));
            }
        }
        object.into()
    }
}

pub fn class(name: &str, provider_spec: Value) -> Value {
    gardener("MachineClass", name).with(json!({"provider": "sim", "providerSpec": provider_spec}))
}

pub fn machine(name: &str, class: &str) -> Value {
    gardener("Machine", name).with(json!({"spec": {"class": {"kind": "MachineClass", "name": class}}}))
}

fn replicated(kind: &str, name: &str, replicas: u32) -> Value {
    gardener(kind, name).with(json!({"spec": {
        "replicas": replicas,
        "selector": {"matchLabels": {"name": name}},
        "template": {"metadata": {"labels": {"name": name}}, "spec": {"class": {"kind": "MachineClass", "name": "a"}}},
    }}))
}

/// Returns a MachineSet of the class `a`.
pub fn set(name: &str, replicas: u32) -> Value {
    replicated("MachineSet", name, replicas)
}

/// Returns a MachineDeployment of the class `a`, with the default strategy.
pub fn deployment(name: &str, replicas: u32) -> Value {
    replicated("MachineDeployment", name, replicas)
}

/// Returns the MachineDeployment `pool` of the class `a`, with these bounds for a rolling update.
pub fn pool(replicas: u32, surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
    let bounds = json!({"maxSurge": surge.into(), "maxUnavailable": unavailable.into()});
    deployment("pool", replicas).with(json!({"spec": {"strategy": {"type": "RollingUpdate", "rollingUpdate": bounds}}}))
}

pub fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

/// Returns a pod that is bound to the `node` and labelled `app: NAME`.
pub fn pod(name: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]},
    })
}

/// Returns a [`pod`] that is annotated as safe to evict, although no controller would replace it.
pub fn evictable_pod(name: &str, node: &str) -> Value {
    pod(name, node)
        .with(json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}}}))
}

/// Returns a PodDisruptionBudget for the pods of the `app`.
pub fn budget(name: &str, app: &str, min_available: u32) -> Value {
    json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name},
        "spec": {"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}},
    })
}

pub fn name(object: &Value) -> String {
    object["metadata"]["name"].as_str().unwrap().to_owned()
}

pub fn is_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Returns the object's condition of this type, or null if it has none.
pub fn condition(object: &Value, kind: &str) -> Value {
    let lists = ["conditions", "machineSetCondition"].into_iter().filter_map(|list| object["status"][list].as_array());
    lists.flatten().find(|condition| condition["type"] == kind).cloned().unwrap_or_default()
}

/// Whether the value's JSON text contains the `words`.
pub fn says(value: &Value, words: &str) -> bool {
    value.to_string().contains(words)
}

/// Returns the name of the class or template that a Machine's spec refers to, in either API.
pub fn class_of(spec: &Value) -> &str {
    spec["class"]["name"].as_str().or(spec["infrastructureRef"]["name"].as_str()).unwrap()
}
