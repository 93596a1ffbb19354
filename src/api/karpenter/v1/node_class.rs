use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::api::cluster_api::node_class::ClusterApiSpec;
use crate::api::condition::Conditions;
use crate::api::karpenter::ClassRef;
use crate::api::labels::DOMAIN_PATTERN;
use crate::api::openstack::node_class::{OpenStackSpec, exactly_one_of, require_one};
use crate::api::{Invalid, Kind, KubeletConfiguration, Quantities, labels};

const ONE_SOURCE: &str = "give exactly one of machineClassRef, openstack and clusterAPI";

/// How VMs are made, and how their kubelets are set up. An edit replaces the NodeClaims that no longer match.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "machinist.dev",
    version = "v1alpha1",
    kind = "NodeClass",
    status = "NodeClassStatus",
    category = "karpenter"
)]
#[kube(
    doc = "A NodeClass says how the VMs of NodePools and NodeClaims are made. It cannot go while a NodeClaim uses it."
)]
#[kube(printcolumn(name = "MachineClass", type_ = "string", json_path = ".spec.machineClassRef.name"))]
#[kube(printcolumn(name = "Types", type_ = "integer", json_path = ".status.instanceTypeCount"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#,
    priority = 1
))]
#[kube(validation = kube::core::Rule::new("size(self.metadata.name) <= 63").message("the name must have at most 63 characters, since it becomes a label"))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    exactly_one_of(&["machineClassRef", "openstack", "clusterAPI"], ONE_SOURCE),
    {
        "rule": "!has(oldSelf.openstack) || has(self.openstack)",
        "message": "openstack cannot be removed, since its servers could not be deleted: make another NodeClass",
    },
    {
        "rule": "!has(oldSelf.clusterAPI) || has(self.clusterAPI)",
        "message": "clusterAPI cannot be removed, since its Machines could not be deleted: make another NodeClass",
    },
]))]
pub struct NodeClassSpec {
    /// The MachineClass whose driver makes the VMs. The instance type and the zone are chosen for each machine.
    pub machine_class_ref: Option<MachineClassRef>,
    /// The servers that the built-in OpenStack driver makes, with no MachineClass.
    pub openstack: Option<OpenStackSpec>,
    /// The templates from which Cluster API's providers make the VMs. Each NodeClaim gets a Machine.
    #[serde(rename = "clusterAPI")]
    pub cluster_api: Option<ClusterApiSpec>,
    /// Settings that the kubelet gets through the user data, and that decide what is allocatable.
    pub kubelet: Option<KubeletConfiguration>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct MachineClassRef {
    /// By default the manager's first --namespace, or else default.
    #[schemars(length(max = 63), pattern(DOMAIN_PATTERN))]
    pub namespace: Option<String>,
    /// The name of the MachineClass.
    #[schemars(length(max = 253), pattern(DOMAIN_PATTERN))]
    pub name: String,
}

impl MachineClassRef {
    /// Converts a Provisioner's reference. Errors are reported for the `field`.
    pub fn of(class: &ClassRef, field: &str) -> Result<Self, Invalid> {
        let (namespace, name) = class.resolve(field, "default")?;
        Ok(Self { namespace: class.name.contains('/').then(|| namespace.into()), name: name.into() })
    }
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeClassStatus {
    /// How many instance types the driver offers.
    pub instance_type_count: Option<u32>,
    /// The cheapest 200 of them, the cheapest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub instance_types: Vec<InstanceTypeSummary>,
    /// Ready says whether VMs can be made.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    #[schemars(schema_with = "Conditions::standard_schema")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceTypeSummary {
    /// The value of the label node.kubernetes.io/instance-type.
    pub name: String,
    /// The value of the label kubernetes.io/arch.
    pub architecture: String,
    /// What a VM has, before the kubelet reserves anything.
    pub capacity: Quantities,
    /// Where it is offered.
    pub zones: Vec<String>,
    /// How it is offered: on-demand, spot or reserved.
    pub capacity_types: Vec<String>,
    /// The driver's lowest price of an hour, before any NodeOverlay.
    pub price: String,
}

impl Kind for NodeClass {
    type Spec = NodeClassSpec;
    type Status = NodeClassStatus;

    fn validate(spec: &NodeClassSpec) -> Result<(), Invalid> {
        let sources = [spec.machine_class_ref.is_some(), spec.openstack.is_some(), spec.cluster_api.is_some()];
        require_one("spec", &sources, ONE_SOURCE)?;
        if let Some(MachineClassRef { namespace, name }) = &spec.machine_class_ref {
            labels::validate_reference("spec.machineClassRef", namespace.as_deref(), name)?;
        }
        spec.openstack.as_ref().map_or(Ok(()), OpenStackSpec::validate)?;
        spec.cluster_api.as_ref().map_or(Ok(()), ClusterApiSpec::validate)?;
        spec.kubelet.as_ref().map_or(Ok(()), |kubelet| kubelet.validate("spec.kubelet"))
    }
}
