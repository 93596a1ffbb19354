//! Reads and writes a world's objects as JSON, as the administrator.
//!
//! A name is in the namespace `default` unless it has the form `namespace/name`.

use http::{Method, Request};
use machinist::api::crds::Api;
use serde::Deserialize;
use serde_json::{Value, json};

use super::autoscaler::{MAX, MIN};
use super::objects::{self, Merge, budget, evictable_pod, name, secret};
use super::openstack::gateway::Gateway;
use super::openstack::rig::Tenant;
use super::provisioner::{OWNER, label};
use super::{World, cluster_api, openstack, until};

/// Returns the URL path of an object, or of its collection if the name is empty. `api` decides for a kind that several
/// APIs have.
pub fn path(api: Api, kind: &str, name: &str) -> String {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    let kind = match (api, kind) {
        (Api::NodePool, "Machine") => "NodeClaim",
        (Api::NodePool, "Provisioner") => "NodePool",
        _ => kind,
    };
    let cluster_api = format!("apis/{}", cluster_api::api_version());
    let group = match kind {
        "NodePool" | "NodeClaim" => "apis/karpenter.sh/v1",
        "NodeOverlay" => "apis/karpenter.sh/v1alpha1",
        "NodeClass" => "apis/machinist.dev/v1alpha1",
        "CapacityBuffer" => "apis/autoscaling.x-k8s.io/v1beta1",
        "EndpointSlice" => "apis/discovery.k8s.io/v1",
        "Machine" | "MachineSet" | "MachineDeployment" | "MachineHealthCheck" | "Cluster" if api == Api::ClusterApi => {
            &cluster_api
        }
        "MachineDrainRule" => &cluster_api,
        "KubeadmConfig" | "KubeadmConfigTemplate" => "apis/bootstrap.cluster.x-k8s.io/v1beta2",
        "OpenStackServer" => "apis/infrastructure.cluster.x-k8s.io/v1alpha1",
        _ if kind.starts_with("OpenStack") => "apis/infrastructure.cluster.x-k8s.io/v1beta1",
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
    let global = ["Node", "NodeClass", "Namespace", "PersistentVolume", "CertificateSigningRequest"].contains(&kind)
        || group.contains("karpenter")
        || group.contains("storage")
        || (kind.starts_with("Cluster") && !group.contains("x-k8s.io"));
    let scope = if global { String::new() } else { format!("/namespaces/{namespace}") };
    let plural = kind.to_lowercase() + if kind.ends_with('s') { "es" } else { "s" };
    format!("/{group}{scope}/{plural}/{name}").trim_end_matches('/').to_owned()
}

/// The fields of a Kubernetes Event that tests look at.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub involved_object: InvolvedObject,
    #[serde(rename = "type", default)]
    pub severity: String,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub message: String,
}

#[derive(Debug, Deserialize)]
pub struct InvolvedObject {
    pub name: String,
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

    /// Returns the object, or null if it does not exist.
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

    /// Removes the Machine without running its finalizer, so that its VM stays.
    pub async fn remove_machine_only(&self, machine: &str) {
        self.patch("Machine", machine, json!({"metadata": {"finalizers": null}})).await;
        self.delete("Machine", machine).await;
    }

    /// Removes the Machine without its VM, and marks its Node not Ready, so that the sweep may delete the VM.
    pub async fn orphan_vm(&self, machine: &str) {
        self.remove_machine_only(machine).await;
        self.set_condition(machine, "Ready", "False").await;
    }

    /// Runs the pod `guest` on the node, under the PodDisruptionBudget `keep`, which allows no eviction.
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

    /// Installs an admission policy that refuses the `operation` with the message "forbidden".
    pub async fn forbid(&self, operation: &str, resource: &str, probe: &str) {
        self.refuse_with(operation, resource, "'forbidden'", probe).await;
    }

    /// Edits the spec of the deployment `pool`.
    pub async fn edit_pool(&self, spec: Value) {
        self.patch("MachineDeployment", "pool", json!({"spec": spec})).await;
    }

    pub async fn roll_to(&self, class: &str) {
        self.edit_pool(self.of_class(class)).await;
    }

    /// Returns a MachineDeployment that is annotated as a node group.
    pub fn group(&self, name: &str, class: &str, [min, replicas, max]: [u32; 3]) -> Value {
        let deployment = if self.api == Api::Gardener { objects::deployment } else { cluster_api::deployment };
        let annotations = json!({MIN: min.to_string(), MAX: max.to_string()});
        deployment(name, replicas).with(json!({"metadata": {"annotations": annotations}, "spec": self.of_class(class)}))
    }

    /// Creates the pod, and marks it as kube-scheduler would if it found no Node.
    pub async fn create_unschedulable(&self, pod: Value) {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let name = objects::name(&self.create(pod).await);
        self.patch("Pod", &name, json!({"status": {"conditions": [condition]}})).await;
    }

    /// Creates the classes, and for Cluster API a MachineTemplate for each, so that deployments can use them.
    pub async fn create_classes(&self, classes: impl IntoIterator<Item = Value>) {
        for class in classes {
            if self.api == Api::ClusterApi {
                self.create(cluster_api::template(&name(&class))).await;
            }
            self.create(class).await;
        }
    }

    /// Returns the MachineDeployment `pool` of the class `a`, in this world's API.
    pub fn pool(&self, replicas: u32, surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
        let mut gardeners = objects::pool(replicas, surge, unavailable);
        if self.api == Api::Gardener {
            return gardeners;
        }
        cluster_api::deployment("pool", replicas)
            .with(json!({"spec": {"strategy": gardeners["spec"]["strategy"].take()}}))
    }

    /// Returns the patch of a deployment's spec that rolls it to the `class`.
    pub fn of_class(&self, class: &str) -> Value {
        let field = if self.api == Api::Gardener { "class" } else { "infrastructureRef" };
        json!({"template": {"spec": {field: {"name": class}}}})
    }

    /// Returns a revision annotation of a set or a deployment. The `key` is without the API's prefix.
    pub fn revision_annotation<'a>(&self, object: &'a Value, key: &str) -> &'a Value {
        let prefix =
            if self.api == Api::Gardener { "deployment.kubernetes.io" } else { "machinedeployment.clusters.x-k8s.io" };
        &object["metadata"]["annotations"][format!("{prefix}/{key}")]
    }

    /// Returns the Secret through which the manager of another world reaches this world as the `cluster`.
    pub async fn kubeconfig_secret(&self, cluster: &str, user: &str) -> Value {
        let flattened = self.kubectl(&format!("config view --raw --flatten --kubeconfig={user}.kubeconfig")).await;
        secret(&format!("{cluster}-kubeconfig"), json!({"value": flattened}))
    }

    /// Lists the Events of all namespaces that match the field selector.
    async fn events(&self, selector: &str) -> Vec<Event> {
        let path = format!("/api/v1/events?fieldSelector={selector}");
        let mut list = self.send(Method::GET, &path, &Value::Null).await.unwrap();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    pub async fn events_with_reason(&self, reason: &str) -> Vec<Event> {
        self.events(&format!("reason={reason}")).await
    }

    pub async fn events_about(&self, object: &str) -> Vec<Event> {
        self.events(&format!("involvedObject.name={object}")).await
    }

    pub async fn machines_of(&self, provisioner: &str) -> Vec<Value> {
        self.list("Machine").await.into_iter().filter(|machine| label(machine, OWNER) == provisioner).collect()
    }

    /// Creates the Secrets `cloudprovider` and `user-data`, and the Cluster.
    pub async fn create_openstack_inputs(&self, tenant: &Tenant, gateway: &Gateway) {
        let filled = openstack::objects::user_data("kubeadm", "192.0.2.1:6443", "00");
        let user_data = secret("user-data", json!({"userData": filled}));
        let login = secret("cloudprovider", tenant.credentials());
        self.create_all([login, user_data, openstack::objects::cluster(&gateway.keystone())]).await;
    }
}
