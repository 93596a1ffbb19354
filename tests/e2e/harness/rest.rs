//! Reading and writing objects as JSON, as the administrator. A name is in `default` unless it says `namespace/name`.

use http::{Method, Request};
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::objects::{budget, condition, evictable_pod, name, says};
use super::{World, until};

/// Where two APIs have a kind of one name, it is that of `api`.
pub fn path(api: Api, kind: &str, name: &str) -> String {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    let group = match kind {
        "Machine" | "MachineSet" | "MachineDeployment" | "MachineHealthCheck" | "Cluster" if api == Api::ClusterApi => {
            "apis/cluster.x-k8s.io/v1beta1"
        }
        "Machine" | "Provisioner" if api == Api::Provisioner => "apis/karpenter.sh/v1alpha5",
        "Machine" | "MachineSet" | "MachineDeployment" | "MachineClass" | "MachineTemplate" => {
            "apis/machine.sapcloud.io/v1alpha1"
        }
        _ if kind.starts_with("Boot") => "apis/bootstrap.cluster.x-k8s.io/v1",
        _ if kind.starts_with("Box") => "apis/infrastructure.cluster.x-k8s.io/v1",
        "Cluster" | "Infrastructure" | "ControlPlane" | "Worker" => "apis/extensions.gardener.cloud/v1alpha1",
        "PodDisruptionBudget" => "apis/policy/v1",
        "Deployment" | "ReplicaSet" | "DaemonSet" | "StatefulSet" => "apis/apps/v1",
        "VolumeAttachment" | "StorageClass" | "CSINode" => "apis/storage.k8s.io/v1",
        "Role" | "RoleBinding" | "ClusterRole" | "ClusterRoleBinding" => "apis/rbac.authorization.k8s.io/v1",
        "Lease" => "apis/coordination.k8s.io/v1",
        "CertificateSigningRequest" => "apis/certificates.k8s.io/v1",
        _ => "api/v1",
    };
    let global = ["Node", "Namespace", "PersistentVolume", "CertificateSigningRequest"].contains(&kind)
        || group.contains("karpenter")
        || group.contains("storage")
        || (kind.starts_with("Cluster") && !group.contains("x-k8s.io"));
    let scope = if global { String::new() } else { format!("/namespaces/{namespace}") };
    let plural = kind.to_lowercase() + if kind.ends_with('s') { "es" } else { "s" };
    format!("/{group}{scope}/{plural}/{name}").trim_end_matches('/').to_owned()
}

impl World {
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> kube::Result<Value> {
        let media = match method {
            Method::PATCH if path.contains("fieldManager") => "application/apply-patch+yaml",
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let request = Request::builder().method(method).uri(path).header("Content-Type", media).body(body).unwrap();
        self.cluster.client().request(request).await
    }

    pub async fn create(&self, object: Value) -> Value {
        self.try_create(&object).await.unwrap()
    }

    pub async fn try_create(&self, object: &Value) -> kube::Result<Value> {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let path = path(self.api, object["kind"].as_str().unwrap(), &format!("{namespace}/"));
        self.send(Method::POST, &path, object).await
    }

    pub async fn apply(&self, object: &Value) {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let path = path(self.api, object["kind"].as_str().unwrap(), &format!("{namespace}/{}", name(object)));
        self.send(Method::PATCH, &format!("{path}?fieldManager=test&force=true"), object).await.unwrap();
    }

    pub async fn create_all(&self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            self.create(object).await;
        }
    }

    /// Null if it does not exist.
    pub async fn get(&self, kind: &str, name: &str) -> Value {
        match self.send(Method::GET, &path(self.api, kind, name), &Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            answer => answer.unwrap(),
        }
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        self.list_in("default", kind).await
    }

    pub async fn list_of(&self, api: Api, kind: &str) -> Vec<Value> {
        let list = self.send(Method::GET, &path(api, kind, ""), &Value::Null).await.unwrap();
        list["items"].as_array().unwrap().clone()
    }

    pub async fn list_in(&self, namespace: &str, kind: &str) -> Vec<Value> {
        self.get(kind, &format!("{namespace}/")).await["items"].as_array().unwrap().clone()
    }

    pub async fn names(&self, kind: &str) -> Vec<String> {
        self.list(kind).await.iter().map(name).collect()
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        let subresource = if patch["status"].is_null() { "" } else { "/status" };
        self.send(Method::PATCH, &(path(self.api, kind, name) + subresource), &patch).await.unwrap()
    }

    pub async fn annotate(&self, kind: &str, name: &str, key: &str, value: impl Into<Value>) {
        self.patch(kind, name, json!({"metadata": {"annotations": {key: value.into()}}})).await;
    }

    pub async fn label(&self, kind: &str, name: &str, key: &str, value: impl Into<Value>) {
        self.patch(kind, name, json!({"metadata": {"labels": {key: value.into()}}})).await;
    }

    pub async fn set_condition(&self, node: &str, kind: &str, status: &str) {
        let patch = json!({"status": {"conditions": [{"type": kind, "status": status, "reason": "Test"}]}});
        self.sandbox
            .kubectl(&["patch", "node", node, "--subresource=status", "--patch", &patch.to_string()], "")
            .await
            .unwrap();
    }

    /// Takes the Machine away behind the manager's back, so that its VM stays.
    pub async fn lose(&self, machine: &str) {
        self.patch("Machine", machine, json!({"metadata": {"finalizers": null}})).await;
        self.delete("Machine", machine).await;
    }

    /// And its Node stops being Ready, so that the sweep may take its VM.
    pub async fn abandon(&self, machine: &str) {
        self.lose(machine).await;
        self.set_condition(machine, "Ready", "False").await;
    }

    /// Puts a pod on the node, under the budget `keep`, which allows no eviction.
    pub async fn pin_pod(&self, node: &str) {
        self.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
        self.create_all([evictable_pod("guest", node), budget("keep", "guest", 1)]).await;
        self.until_object("Pod", "guest", |pod| pod["status"]["phase"] == "Running").await;
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.send(Method::DELETE, &path(self.api, kind, name), &Value::Null).await.unwrap();
    }

    /// Installs an admission policy whose refusals carry the message of the `expression`, and waits until it refuses
    /// the kubectl command `probe`. The `resource` may be followed by a space and one object's name.
    pub async fn refuse_with(&self, operation: &str, resource: &str, expression: &str, probe: &str) {
        let object = |kind, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "no"}, "spec": spec});
        let words: Vec<&str> = resource.split(' ').collect();
        let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": [words[0]], "resourceNames": words[1..]});
        let validation = json!({"expression": "false", "messageExpression": expression});
        let policy = object(
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
        );
        let binding =
            object("ValidatingAdmissionPolicyBinding", json!({"policyName": "no", "validationActions": ["Deny"]}));
        self.sandbox.kubectl(&["create", "--filename=-"], &format!("{policy}{binding}")).await.unwrap();
        let probe: Vec<&str> = probe.split(' ').chain(["--dry-run=server"]).collect();
        let refused = |error: anyhow::Error| error.to_string().contains("ValidatingAdmissionPolicy");
        until("the policy is in force", async || self.sandbox.kubectl(&probe, "").await.is_err_and(refused)).await;
    }

    pub async fn forbid(&self, operation: &str, resource: &str, probe: &str) {
        self.refuse_with(operation, resource, "'forbidden'", probe).await;
    }

    /// Edits the spec of the deployment `pool`.
    pub async fn edit(&self, spec: Value) {
        self.patch("MachineDeployment", "pool", json!({"spec": spec})).await;
    }

    pub async fn roll_to(&self, class: &str) {
        self.edit(self.of_class(class)).await;
    }

    pub async fn until_object(&self, kind: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        /// Shows what it last saw if the wait fails.
        struct Last(Value);
        impl Drop for Last {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0["metadata"]["managedFields"].take();
                    eprintln!("last seen: {}", self.0);
                }
            }
        }
        let mut last = Last(Value::Null);
        until(&format!("{kind} {name} is as expected"), async || {
            last.0 = self.get(kind, name).await;
            holds(&last.0)
        })
        .await;
        last.0.take()
    }

    pub async fn until_gone(&self, kind: &str, name: &str) {
        self.until_object(kind, name, Value::is_null).await;
    }

    pub async fn until_phase(&self, machine: &str, phase: &str) -> Value {
        self.until_object("Machine", machine, |machine| {
            machine["status"]["currentStatus"]["phase"] == phase || machine["status"]["phase"] == phase
        })
        .await
    }

    /// Waits for a condition with these words in it.
    pub async fn until_condition(&self, kind: &str, name: &str, which: &str, words: &str) -> Value {
        self.until_object(kind, name, |object| says(&condition(object, which), words)).await
    }

    pub async fn until_it_says(&self, machine: &str, words: &str) -> Value {
        self.until_object("Machine", machine, |machine| machine["status"]["lastOperation"].to_string().contains(words))
            .await
    }

    /// Waits until the status of the deployment `pool` is about its present spec, and `holds`.
    pub async fn until_pool(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let current = |pool: &Value| pool["status"]["observedGeneration"] == pool["metadata"]["generation"];
        self.until_object("MachineDeployment", "pool", |pool| current(pool) && holds(pool)).await
    }

    pub async fn until_rolled_out(&self) -> Value {
        self.until_pool(|pool| {
            let counts = ["replicas", "updatedReplicas", "availableReplicas"]
                .map(|count| pool["status"][count].as_u64().unwrap_or(0));
            condition(pool, "Progressing")["reason"] == "NewMachineSetAvailable"
                && counts == [pool["spec"]["replicas"].as_u64().unwrap_or(0); 3]
        })
        .await
    }
}
