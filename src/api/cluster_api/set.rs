use std::time::Duration;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Conditions, DeletePolicy, DeletionOrder, Naming, Template, Unread, VersionCount, one_spelling, same_cluster,
    seconds, unread_schema,
};
use crate::api::labels::Selector;
use crate::api::{Invalid, Kind};

/// How many machines are wanted, and of what kind.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "MachineSet", namespaced, status = "SetStatus")]
#[kube(shortname = "ms", category = "cluster-api")]
#[kube(doc = "A MachineSet keeps a number of like Machines. A MachineDeployment usually makes it.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Current", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(name = "Available", type_ = "integer", json_path = ".status.availableReplicas"))]
#[kube(printcolumn(name = "Up-to-date", type_ = "integer", json_path = ".status.upToDateReplicas"))]
#[kube(printcolumn(
    name = "Paused",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Paused")].status"#,
    priority = "10"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.template.spec.version"))]
#[kube(validation = same_cluster())]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    one_spelling("deletePolicy", Some("'Random'"), "deletion.order"),
    one_spelling("machineNamingStrategy", None, "machineNaming"),
    one_spelling("minReadySeconds", Some("0"), "template.spec.minReadySeconds"),
]))]
pub struct SetSpec {
    /// The cluster that the machines join.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// The number of machines. The manager fills in 1, or with an autoscaler's size annotations, a number within those.
    pub replicas: Option<u32>,
    /// Which ownerless Machines the set adopts. The manager adds the cluster's name, and the set's if it is empty.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-map-type" = "granular"))]
    pub selector: Selector,
    /// What each new Machine is made from.
    pub template: Template,
    /// Which machines go first.
    pub deletion: Option<DeletionOrder>,
    /// How new Machines are named.
    pub machine_naming: Option<Naming>,
    /// In v1beta1, in place of template.spec.minReadySeconds.
    pub min_ready_seconds: Option<u32>,
    /// In v1beta1, in place of deletion.order.
    #[schemars(extend("default" = "Random"))]
    pub delete_policy: Option<DeletePolicy>,
    /// In v1beta1, in place of machineNaming.
    pub machine_naming_strategy: Option<Naming>,
}

impl SetSpec {
    pub fn min_ready(&self) -> Duration {
        seconds(self.template.spec.min_ready_seconds.or(self.min_ready_seconds).unwrap_or(0))
    }

    pub fn deletion_order(&self) -> DeletePolicy {
        self.deletion.and_then(|deletion| deletion.order).or(self.delete_policy).unwrap_or_default()
    }

    pub fn name_template(&self) -> Option<&str> {
        self.machine_naming.as_ref().or(self.machine_naming_strategy.as_ref())?.template.as_deref()
    }
}

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SetStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// The selector, as text.
    pub selector: Option<String>,
    /// All of the set's machines, those being deleted included.
    pub replicas: Option<u32>,
    /// The machines that are Ready.
    pub ready_replicas: Option<u32>,
    /// The machines that have been Ready for minReadySeconds.
    pub available_replicas: Option<u32>,
    /// All machines, unless the set is an old one of its deployment.
    pub up_to_date_replicas: Option<u32>,
    /// How many of the machines run each version of the kubelet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<VersionCount>,
    /// Upstream's, and ReplicaFailure while machines cannot be made or deleted.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// In v1beta1, the machines that have every label of the template.
    pub fully_labeled_replicas: u32,
    /// Not written.
    pub failure_reason: Option<String>,
    /// Not written.
    pub failure_message: Option<String>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub deprecated: Option<Unread>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub v1beta2: Option<Unread>,
}

impl Kind for MachineSet {
    type Spec = SetSpec;
    type Status = SetStatus;

    const OLDER_VERSIONS: &[&str] = super::OLDER_VERSIONS;

    fn validate(spec: &SetSpec) -> Result<(), Invalid> {
        crate::api::check_replicas(spec.replicas)?;
        spec.template
            .validate(&spec.cluster_name, [spec.machine_naming.as_ref(), spec.machine_naming_strategy.as_ref()])
    }
}
