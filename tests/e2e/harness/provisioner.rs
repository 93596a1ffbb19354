//! Provisioners, and pods for them.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::objects::Merge;

pub const TYPE: &str = "node.kubernetes.io/instance-type";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const OWNER: &str = "karpenter.sh/provisioner-name";

pub fn crds() -> String {
    [Api::Gardener, Api::Provisioner].map(Api::manifests).concat()
}

pub fn karpenter(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "karpenter.sh/v1alpha5", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Returns a Provisioner of the class `a`, unless the `spec` names another class.
pub fn provisioner(name: &str, spec: Value) -> Value {
    karpenter("Provisioner", name, json!({"providerRef": {"name": "a"}}).with(spec))
}

pub fn one_of(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

/// Returns the part of a spec that allows only these instance `types`.
pub fn of_types(types: &[&str]) -> Value {
    json!({"requirements": [one_of(TYPE, types)]})
}

pub fn containers(cpu: &str, memory: &str) -> Value {
    json!([{"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu, "memory": memory}}}])
}

/// Returns an unbound pod. Its label `app` is the part of its name before the first `-`.
pub fn pending(name: &str, cpu: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"app": name.split('-').next()}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": json!({"containers": containers(cpu, "100Mi")}).with(spec)})
}

pub fn workload(kind: &str, name: &str, cpu: &str, spec: Value) -> Value {
    let pod = pending(name, cpu, spec);
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod["spec"]});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"app": name}}, "template": template}})
}

/// Returns the part of a pod's spec with which it takes so many `seconds` to become Ready.
pub fn starting_in(seconds: u32, cpu: &str) -> Value {
    let mut containers = containers(cpu, "100Mi");
    containers[0]["readinessProbe"] = json!({"exec": {"command": ["true"]}, "initialDelaySeconds": seconds});
    json!({"containers": containers})
}

pub fn pod_template(name: &str, cpu: &str, spec: Value) -> Value {
    let template = workload("Deployment", name, cpu, spec)["spec"]["template"].take();
    json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}, "template": template})
}

/// Returns a CapacityBuffer of the PodTemplate of the same name, unless the `spec` has another source.
pub fn buffer(name: &str, spec: Value) -> Value {
    let source = if spec["scalableRef"].is_null() { json!({"podTemplateRef": {"name": name}}) } else { json!({}) };
    let kind = json!({"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer"});
    kind.with(json!({"metadata": {"name": name}, "spec": source.with(spec)}))
}

pub fn label<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"]["labels"][key].as_str().unwrap_or_default()
}
