//! Provisioners, and pods for them.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::objects::{Merge, class, name};
use super::{World, until, until_some};

pub const TYPE: &str = "node.kubernetes.io/instance-type";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const OWNER: &str = "karpenter.sh/provisioner-name";

pub fn crds() -> String {
    [Api::Gardener, Api::Provisioner].map(Api::manifests).concat()
}

pub fn karpenter(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "karpenter.sh/v1alpha5", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Of class `a`, unless the spec says otherwise.
pub fn provisioner(name: &str, spec: Value) -> Value {
    karpenter("Provisioner", name, json!({"providerRef": {"name": "a"}}).with(spec))
}

pub fn one_of(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

pub fn containers(cpu: &str, memory: &str) -> Value {
    json!([{"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu, "memory": memory}}}])
}

/// Labelled `app` with what comes before the first `-` of its name.
pub fn pending(name: &str, cpu: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"app": name.split('-').next()}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": json!({"containers": containers(cpu, "100Mi")}).with(spec)})
}

pub fn workload(kind: &str, name: &str, cpu: &str, spec: Value) -> Value {
    let pod = pending(name, cpu, spec);
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod["spec"]});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"app": name}}, "template": template}})
}

pub fn label<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"]["labels"][key].as_str().unwrap_or_default()
}

impl World {
    /// A whole control plane, with the class `a` of this providerSpec.
    pub async fn provisioning(provider_spec: Value, flags: &[&str]) -> Self {
        let mut world = Self::bare(&crds()).await;
        world.api = Api::Provisioner;
        world.start_cloud(&[]).await;
        world.create(class("a", provider_spec)).await;
        world.start_manager(flags).await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    /// The pod's Node.
    pub async fn until_placed(&self, pod: &str) -> Value {
        let pod = self.until_object("Pod", pod, |pod| pod["spec"]["nodeName"].is_string()).await;
        self.get("Node", pod["spec"]["nodeName"].as_str().unwrap()).await
    }

    pub async fn until_all_run(&self, app: &str, count: usize) {
        until(&format!("{count} pods of {app} run"), async || {
            let runs = |pod: &&Value| {
                label(pod, "app") == app
                    && pod["status"]["phase"] == "Running"
                    && pod["metadata"]["deletionTimestamp"].is_null()
            };
            self.list("Pod").await.iter().filter(runs).count() == count
        })
        .await;
    }

    pub async fn machines_of(&self, provisioner: &str) -> Vec<Value> {
        self.list("Machine").await.into_iter().filter(|machine| label(machine, OWNER) == provisioner).collect()
    }

    pub async fn first_machine_of(&self, provisioner: &str) -> String {
        until_some(&format!("{provisioner} has a Machine"), async || {
            self.machines_of(provisioner).await.first().map(name)
        })
        .await
    }

    /// Returns once a plan has been made that saw all that happened before.
    pub async fn let_the_planner_work(&self) {
        let name = format!("canary-{}", rand::random::<u32>());
        self.create(pending(&name, "9999", json!({}))).await;
        self.until_warning(&name, "No machine is launched").await;
        self.delete("Pod", &name).await;
    }
}
