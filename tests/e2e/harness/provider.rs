//! A small bootstrap and infrastructure provider for Cluster API, which follows the provider contract.
//!
//! A BootConfig is ready once a Machine controls it. A BoxMachine then gets a Node, once its Machine has a bootstrap
//! Secret, unless its spec says `fail`. A BoxCluster is ready once a Cluster owns it.

use http::Method;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::cluster_api::{self, deployment, open_crd};
use super::objects::{Merge, is_deleted, name};
use super::{World, rest};

const BOOTSTRAP: &str = "bootstrap.cluster.x-k8s.io";
const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

#[derive(Clone, Copy)]
pub enum Contract {
    V1beta1,
    V1beta2,
}

impl Contract {
    pub fn crds(self) -> String {
        let labels = json!({format!("cluster.x-k8s.io/{}", self.name()): "v1alpha1_v1"});
        let kinds = [
            (BOOTSTRAP, "BootConfig"),
            (INFRASTRUCTURE, "BoxMachine"),
            (INFRASTRUCTURE, "BoxRemediation"),
            (INFRASTRUCTURE, "BoxCluster"),
        ];
        let kinds =
            kinds.into_iter().flat_map(|(group, kind)| [(group, kind.into()), (group, format!("{kind}Template"))]);
        kinds
            .map(|(group, kind)| "\n---\n".to_owned() + &open_crd(group, &kind, &["v1", "v1alpha1"], labels.clone()))
            .collect()
    }

    fn name(self) -> &'static str {
        match self {
            Self::V1beta1 => "v1beta1",
            Self::V1beta2 => "v1beta2",
        }
    }

    fn ready(self, newer_field: &str) -> Value {
        match self {
            Self::V1beta1 => json!({"ready": true}),
            Self::V1beta2 => json!({"initialization": {newer_field: true}}),
        }
    }

    fn failure_domains(self) -> Value {
        match self {
            Self::V1beta1 => json!({"rack-1": {"controlPlane": true}, "rack-2": {}}),
            Self::V1beta2 => json!([{"name": "rack-1", "controlPlane": true}, {"name": "rack-2"}]),
        }
    }

    fn failed(self, message: &Value) -> Value {
        let failure = json!({"failureReason": "CreateError", "failureMessage": message});
        match self {
            Self::V1beta1 => failure,
            Self::V1beta2 => json!({"deprecated": {"v1beta1": failure}}),
        }
    }
}

/// Returns a reference to a provider's object, in an API version other than the one that the contract label selects.
pub fn reference(kind: &str, name: &str) -> Value {
    let group = if kind.starts_with("Boot") { BOOTSTRAP } else { INFRASTRUCTURE };
    cluster_api::reference(&format!("{group}/v1alpha1"), kind, name)
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    let group = if kind.starts_with("Boot") { BOOTSTRAP } else { INFRASTRUCTURE };
    json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn template(kind: &str, name: &str, spec: Value) -> Value {
    object(kind, name, json!({"template": {"metadata": {"labels": {"from": "template"}}, "spec": spec}}))
}

/// Returns a MachineDeployment of the provider's templates `boot` and `small`.
pub fn provider_deployment(name: &str, cluster: &str, replicas: u32) -> Value {
    let machine = json!({
        "clusterName": cluster,
        "bootstrap": {"configRef": reference("BootConfigTemplate", "boot")},
        "infrastructureRef": reference("BoxMachineTemplate", "small"),
    });
    deployment(name, replicas).with(json!({"spec": {"clusterName": cluster, "template": {"spec": machine}}}))
}

pub struct Provider<'a> {
    pub contract: Contract,
    pub management: &'a World,
    pub workloads: &'a [(&'a str, &'a World)],
}

impl Provider<'_> {
    /// Reconciles the provider's objects for as long as the `test` runs.
    pub async fn during(&self, test: impl Future<Output = ()>) {
        let work = async {
            loop {
                for kind in ["BoxCluster", "BootConfig", "BoxMachine"] {
                    for object in self.management.list(kind).await {
                        // A write fails if the object has changed meanwhile. The next round tries again.
                        drop(self.reconcile(kind, &object).await);
                    }
                }
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        };
        tokio::select! { () = Box::pin(test) => {}, () = Box::pin(work) => {} }
    }

    async fn reconcile(&self, kind: &str, object: &Value) -> kube::Result<()> {
        let own = name(object);
        let path = rest::path(Api::ClusterApi, kind, &name(object));
        let send_patch = async |part: &str, patch: Value| {
            self.management.send(Method::PATCH, &format!("{path}{part}"), &patch).await.map(drop)
        };
        let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        if kind == "BoxCluster" {
            if is_deleted(object) {
                assert_eq!(self.management.names("BoxMachine").await, [""; 0], "the infrastructure went first");
                return send_patch("", json!({"metadata": {"finalizers": null}})).await;
            } else if object["status"].is_null() && owners.any(|owner| owner["kind"] == "Cluster") {
                let spec = json!({"controlPlaneEndpoint": object["spec"]["willServeAt"]});
                send_patch("", json!({"metadata": {"finalizers": ["box/network"]}, "spec": spec})).await?;
                let status =
                    self.contract.ready("provisioned").with(json!({"failureDomains": self.contract.failure_domains()}));
                send_patch("/status", json!({"status": status})).await?;
            }
            return Ok(());
        }
        let Some(owner) = owners.find(|owner| owner["kind"] == "Machine" && owner["controller"] == true) else {
            return Ok(());
        };
        if is_deleted(object) {
            assert!(!self.management.get("BootConfig", &own).await.is_null(), "the bootstrap object went first");
            return send_patch("", json!({"metadata": {"finalizers": null}})).await;
        }
        if !object["status"].is_null() {
            return Ok(());
        }
        if kind == "BootConfig" {
            let status =
                self.contract.ready("dataSecretCreated").with(json!({"dataSecretName": format!("{own}-data")}));
            return send_patch("/status", json!({"status": status})).await;
        }
        if !object["spec"]["fail"].is_null() {
            return send_patch("/status", json!({"status": self.contract.failed(&object["spec"]["fail"])})).await;
        }
        let machine = rest::path(Api::ClusterApi, "Machine", owner["name"].as_str().unwrap());
        let machine = self.management.send(Method::GET, &machine, &Value::Null).await?;
        if machine["spec"]["bootstrap"]["dataSecretName"].is_null() {
            return Ok(());
        }
        let id = format!("box:///{own}");
        let zone = machine["spec"]["failureDomain"].as_str().unwrap_or("rack-1");
        send_patch(
            "",
            json!({"metadata": {"finalizers": ["box/vm"]}, "spec": {"providerID": id, "failureDomain": zone}}),
        )
        .await?;
        let addresses = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]});
        send_patch("/status", json!({"status": self.contract.ready("provisioned").with(addresses)})).await?;

        let cluster = &object["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"];
        if let Some((_, workload)) = self.workloads.iter().find(|(name, _)| cluster == name) {
            let spec = json!({"providerID": id, "taints": [{"key": "node.cluster.x-k8s.io/uninitialized", "effect": "NoSchedule"}]});
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            let metadata = json!({"name": format!("host-{own}")});
            workload
                .create(
                    json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}),
                )
                .await;
        }
        Ok(())
    }
}
