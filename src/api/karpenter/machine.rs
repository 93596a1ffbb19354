use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{ClassRef, Requirement, Taint};
use crate::api::condition::Conditions;
use crate::api::{Invalid, Kind, KubeletConfiguration, Quantities};

/// What the Node must be like. The cheapest instance type that will do is launched.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "karpenter.sh",
    version = "v1alpha5",
    kind = "Machine",
    status = "MachineStatus",
    category = "karpenter"
)]
#[kube(doc = "A Machine is one VM and the Node on it. Deleting either drains the Node first.")]
#[kube(printcolumn(
    name = "Type",
    type_ = "string",
    json_path = r".metadata.labels.node\.kubernetes\.io/instance-type"
))]
#[kube(printcolumn(name = "Zone", type_ = "string", json_path = r".metadata.labels.topology\.kubernetes\.io/zone"))]
#[kube(printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Capacity",
    type_ = "string",
    json_path = r".metadata.labels.karpenter\.sh/capacity-type",
    priority = 1
))]
#[kube(printcolumn(
    name = "Provisioner",
    type_ = "string",
    json_path = r".metadata.labels.karpenter\.sh/provisioner-name",
    priority = 1
))]
#[kube(printcolumn(name = "Template", type_ = "string", json_path = ".spec.machineTemplateRef.name", priority = 1))]
#[kube(printcolumn(name = "Stage", type_ = "string", json_path = r#".status.conditions[?(@.type=="Stage")].reason"#))]
#[serde(rename_all = "camelCase")]
pub struct MachineSpec {
    /// Taints that the Node gets when it registers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
    /// More of them, which something else removes. The Machine is not initialized until then.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub startup_taints: Vec<Taint>,
    /// What the Node's labels must be. Where nothing is said of them, it is on-demand, amd64 and linux.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub requirements: Vec<Requirement>,
    /// What must be allocatable.
    pub resources: Option<Requests>,
    /// Settings that the kubelet gets through the user data, and that decide what is allocatable.
    pub kubelet: Option<KubeletConfiguration>,
    /// The MachineClass that says how to make the VM.
    pub machine_template_ref: Option<ClassRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Requests {
    /// By resource, for all of its pods together, those of DaemonSets included.
    #[serde(default)]
    pub requests: Quantities,
}

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    /// The cloud's name for the VM.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The Node, once it has registered.
    pub node_name: Option<String>,
    /// The instance type's, and then the Node's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: Quantities,
    /// An estimate, and then the Node's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub allocatable: Quantities,
    /// MachineLaunched, MachineRegistered, MachineInitialized and Ready; Stage, which says what is going on; Held,
    /// while something outside the Machine stops it; MachineEmpty, MachineExpired and MachineDrifted; and Stays, which
    /// says why it is not removed.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl Kind for Machine {
    type Spec = MachineSpec;
    type Status = MachineStatus;

    fn validate(spec: &MachineSpec) -> Result<(), Invalid> {
        Requirement::validate_all(&spec.requirements)?;
        Taint::validate_all("spec", &spec.taints, &spec.startup_taints)?;
        if let Some(kubelet) = &spec.kubelet {
            kubelet.validate("spec.kubelet")?;
        }
        Ok(())
    }
}
