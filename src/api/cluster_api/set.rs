use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Conditions, DeletePolicy, Naming, Successor, Template, same_cluster};
use crate::api::labels::Selector;
use crate::api::{Invalid, Kind};

/// How many machines are wanted, and of what kind.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta1", kind = "MachineSet", namespaced, status = "SetStatus")]
#[kube(shortname = "ms", category = "cluster-api")]
#[kube(doc = "A MachineSet keeps a number of like Machines. A MachineDeployment usually makes it.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas", priority = "10"))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(name = "Available", type_ = "integer", json_path = ".status.availableReplicas"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.template.spec.version"))]
#[kube(validation = same_cluster())]
#[serde(rename_all = "camelCase")]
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
    /// How long a machine's Node must have been able to take pods before the machine counts as available.
    pub min_ready_seconds: Option<u32>,
    /// Which of the healthy machines go first. Random goes by name.
    #[schemars(extend("default" = "Random"))]
    pub delete_policy: Option<DeletePolicy>,
    /// How new Machines are named.
    pub machine_naming_strategy: Option<Naming>,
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
    pub replicas: u32,
    /// The machines that have every label of the template.
    pub fully_labeled_replicas: u32,
    /// The machines whose Nodes can take pods.
    pub ready_replicas: u32,
    /// The machines that have been ready for minReadySeconds.
    pub available_replicas: u32,
    /// Not written.
    pub failure_reason: Option<String>,
    /// Not written.
    pub failure_message: Option<String>,
    /// MachinesCreated, Resized and MachinesReady, and Ready, which is the worst of them.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Not written.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub v1beta2: Option<Successor>,
}

impl Kind for MachineSet {
    type Spec = SetSpec;
    type Status = SetStatus;

    fn validate(spec: &SetSpec) -> Result<(), Invalid> {
        crate::api::check_replicas(spec.replicas)?;
        spec.template.validate(&spec.cluster_name, spec.machine_naming_strategy.as_ref())
    }
}
