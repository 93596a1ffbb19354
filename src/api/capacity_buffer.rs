//! The CapacityBuffer of the Cluster Autoscaler and Karpenter.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::condition::Conditions;
use super::{Invalid, Kind, Quantities};

pub const GROUP: &str = "autoscaling.x-k8s.io";
/// The one strategy that we serve.
pub const ACTIVE_CAPACITY: &str = "buffer.x-k8s.io/active-capacity";

// The types of the conditions. The last is our own.
pub const READY_FOR_PROVISIONING: &str = "ReadyForProvisioning";
pub const PROVISIONING: &str = "Provisioning";
pub const LIMITED: &str = "Limited";

const NEEDS_SIZE: &str = "If podTemplateRef is set, replicas or limits must also be set";
const ONE_SHAPE: &str = "You must define either PodTemplateRef or ScalableRef, but not both";

/// The shape of the pods to keep room for, and their number.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "autoscaling.x-k8s.io", version = "v1beta1", kind = "CapacityBuffer", namespaced)]
#[kube(status = "CapacityBufferStatus", category = "autoscaling", shortname = "cb")]
#[kube(doc = "A CapacityBuffer keeps room on the nodes, so that pods that do not exist yet need not wait for a VM.")]
#[kube(printcolumn(name = "Strategy", type_ = "string", json_path = ".spec.provisioningStrategy"))]
#[kube(printcolumn(name = "PodTemplate", type_ = "string", json_path = ".status.podTemplateRef.name"))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "ConditionsType", type_ = "string", json_path = ".status.conditions[*].type"))]
#[kube(printcolumn(name = "ConditionsStatus", type_ = "string", json_path = ".status.conditions[*].status"))]
#[kube(printcolumn(name = "ConditionsReason", type_ = "string", json_path = ".status.conditions[*].reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Provisioning",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Provisioning")].reason"#
))]
#[kube(printcolumn(
    name = "Limited",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Limited")].reason"#
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.podTemplateRef) || has(self.replicas) || has(self.limits)", "message": NEEDS_SIZE},
    {"rule": "!(has(self.podTemplateRef) && has(self.scalableRef))", "message": ONE_SHAPE},
]))]
pub struct CapacityBufferSpec {
    /// A PodTemplate in the same namespace, which has the pods' shape.
    pub pod_template_ref: Option<NameRef>,
    /// Instead, a Deployment, StatefulSet or ReplicaSet in the same namespace, whose template has it.
    pub scalable_ref: Option<ScalableRef>,
    /// How many pods to keep room for.
    pub replicas: Option<u32>,
    /// A share of the scalableRef's replicas, rounded up. Beside replicas, the larger of the two holds.
    pub percentage: Option<u32>,
    /// The most that the pods may ask for together. Without replicas or percentage, it is as many pods as fit in this.
    pub limits: Option<Quantities>,
    /// A buffer of any strategy but the default is left to another controller.
    #[serde(default = "active_capacity")]
    pub provisioning_strategy: String,
}

fn active_capacity() -> String {
    ACTIVE_CAPACITY.into()
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct NameRef {
    /// The name of the object.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScalableRef {
    /// The group of the workload, which is apps.
    pub api_group: Option<String>,
    /// Deployment, StatefulSet or ReplicaSet.
    #[schemars(length(min = 1))]
    pub kind: String,
    /// The name of the workload.
    #[schemars(length(min = 1))]
    pub name: String,
}

/// What the manager last planned.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CapacityBufferStatus {
    /// How many pods have room, or are getting it.
    pub replicas: Option<u32>,
    /// The PodTemplate that the pods have their shape from.
    pub pod_template_ref: Option<NameRef>,
    /// The generation of that PodTemplate.
    pub pod_template_generation: Option<i64>,
    /// The strategy that is in use.
    pub provisioning_strategy: Option<String>,
    /// ReadyForProvisioning says whether the spec is resolved, and Provisioning whether all pods have room on ready
    /// nodes. Limited is there while some get none, and says why.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    #[schemars(schema_with = "Conditions::standard_schema")]
    pub conditions: Conditions,
}

impl Kind for CapacityBuffer {
    type Spec = CapacityBufferSpec;
    type Status = CapacityBufferStatus;

    fn validate(spec: &CapacityBufferSpec) -> Result<(), Invalid> {
        if spec.pod_template_ref.is_some() == spec.scalable_ref.is_some() {
            return Err(Invalid::new("spec", "exactly one of podTemplateRef and scalableRef must be set"));
        }
        match spec.limits.iter().flatten().find(|(_, amount)| amount.millis() < 0) {
            Some((resource, _)) => Err(Invalid::new(format!("spec.limits[{resource}]"), "must not be negative")),
            None => Ok(()),
        }
    }

    fn is_foreign(spec: &serde_json::Value) -> bool {
        spec["provisioningStrategy"].as_str().is_some_and(|strategy| strategy != ACTIVE_CAPACITY)
    }
}
