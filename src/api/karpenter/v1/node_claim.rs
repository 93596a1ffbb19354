use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{NodeClassRef, Period, PeriodOrNever, Requirement};
use crate::api::condition::Conditions;
use crate::api::karpenter::{Requests, Taint};
use crate::api::{Invalid, Kind, Quantities};

/// What the Node must be like. The cheapest instance type that will do is launched.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "karpenter.sh", version = "v1", kind = "NodeClaim", status = "NodeClaimStatus", category = "karpenter")]
#[kube(doc = "A NodeClaim is one VM and the Node on it. Deleting either drains the Node first.")]
#[kube(printcolumn(
    name = "Type",
    type_ = "string",
    json_path = r".metadata.labels.node\.kubernetes\.io/instance-type"
))]
#[kube(printcolumn(name = "Capacity", type_ = "string", json_path = r".metadata.labels.karpenter\.sh/capacity-type"))]
#[kube(printcolumn(name = "Zone", type_ = "string", json_path = r".metadata.labels.topology\.kubernetes\.io/zone"))]
#[kube(printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "ImageID", type_ = "string", json_path = ".status.imageID", priority = 1))]
#[kube(printcolumn(name = "ID", type_ = "string", json_path = ".status.providerID", priority = 1))]
#[kube(printcolumn(
    name = "NodePool",
    type_ = "string",
    json_path = r".metadata.labels.karpenter\.sh/nodepool",
    priority = 1
))]
#[kube(printcolumn(name = "NodeClass", type_ = "string", json_path = ".spec.nodeClassRef.name", priority = 1))]
#[kube(printcolumn(
    name = "Drifted",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Drifted")].status"#,
    priority = 1
))]
#[kube(printcolumn(
    name = "Stage",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Stage")].reason"#,
    priority = 1
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "spec is immutable"}]))]
pub struct NodeClaimSpec {
    /// The NodeClass that says how to make the VM.
    pub node_class_ref: NodeClassRef,
    /// What the Node's labels must be.
    #[schemars(length(max = 100))]
    pub requirements: Vec<Requirement>,
    /// What must be allocatable.
    pub resources: Option<Requests>,
    /// Taints that the Node gets when it registers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
    /// More of them, which something else removes. The NodeClaim is not initialized until then.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub startup_taints: Vec<Taint>,
    /// How old it may get before its NodePool replaces it. Without a NodePool it then goes once it is empty.
    #[serde(default = "PeriodOrNever::default_expiry")]
    pub expire_after: PeriodOrNever,
    /// How long its drain may take before it overrides PodDisruptionBudgets and do-not-disrupt. By default it never does.
    pub termination_grace_period: Option<Period>,
}

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeClaimStatus {
    /// The cloud's name for the VM.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The Node, once it has registered.
    pub node_name: Option<String>,
    /// The image that the VM was made from, if its driver says.
    #[serde(rename = "imageID")]
    pub image_id: Option<String>,
    /// The instance type's, and then the Node's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: Quantities,
    /// An estimate, and then the Node's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub allocatable: Quantities,
    /// When a pod had last come or gone, as of the last change of a condition about its removal.
    pub last_pod_event_time: Option<Time>,
    /// Karpenter's conditions, and ours: Stage, which says what is going on; Held, while something outside the NodeClaim
    /// stops it; Empty and Expired; and Stays, which says why it is not removed.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    #[schemars(schema_with = "Conditions::standard_schema")]
    pub conditions: Conditions,
}

impl Kind for NodeClaim {
    type Spec = NodeClaimSpec;
    type Status = NodeClaimStatus;

    fn validate(spec: &NodeClaimSpec) -> Result<(), Invalid> {
        spec.node_class_ref.validate("spec")?;
        Requirement::validate_all("spec", &spec.requirements)?;
        Taint::validate_all("spec", &spec.taints, &spec.startup_taints)
    }

    fn is_foreign(spec: &Value) -> bool {
        NodeClassRef::is_foreign_in(spec)
    }
}
