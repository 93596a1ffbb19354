//! MachineTemplate as a resource of its own, which Cluster API's Machines refer to. Gardener's
//! machine-controller-manager has the Go type but no CRD for it.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::api::{Invalid, Kind, Quantity};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "machine.sapcloud.io", version = "v1alpha1", kind = "MachineTemplate", namespaced, no_spec)]
#[kube(status = "TemplateStatus")]
#[kube(
    doc = "A MachineTemplate is the infrastructureRef of Cluster API Machines whose VMs are made from a MachineClass."
)]
#[kube(printcolumn(name = "Class", type_ = "string", json_path = ".template.spec.class.name"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(validation = kube::core::Rule::new(super::template::TEMPLATE_HAS_CLASS)
    .message("template.spec.class.name must name a MachineClass"))]
pub struct TemplateSpec {
    /// Of a Gardener Machine's spec, class and nodeTemplate are applied. Another class reaches only new machines.
    pub template: super::MachineTemplate,
}

/// What a Node of the template looks like, for autoscalers.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateStatus {
    /// Its resources.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, Quantity>,
    /// Its platform.
    pub node_info: Option<Platform>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Platform {
    /// As in the label kubernetes.io/arch.
    pub architecture: String,
    /// As in the label kubernetes.io/os.
    pub operating_system: String,
}

impl Kind for MachineTemplate {
    type Spec = TemplateSpec;
    type Status = TemplateStatus;

    const SPEC_FIELD: Option<&'static str> = None;

    fn validate(spec: &TemplateSpec) -> Result<(), Invalid> {
        spec.template.spec.validate("template.spec")
    }
}
