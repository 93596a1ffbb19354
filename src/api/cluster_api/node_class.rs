//! The `spec.clusterAPI` of a NodeClass.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::{Reference, VERSION_PATTERN};
use crate::api::Invalid;
use crate::api::labels::{self, DOMAIN_PATTERN};

pub const FIELD: &str = "spec.clusterAPI";
/// The name of the driver, in the metrics.
pub const PROVIDER: &str = "ClusterAPI";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterApiSpec {
    /// The Cluster that the Machines join, which must be the one whose pods the manager sees. The templates are in its
    /// namespace, and its failure domains are the zones.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "clusterRef cannot change, since its Machines could not be found: make another NodeClass"},
    ]))]
    pub cluster_ref: ClusterRef,
    /// The Kubernetes version of the Machines. Another one replaces them.
    #[schemars(length(max = 256), pattern(VERSION_PATTERN))]
    pub version: String,
    /// A bootstrap provider's template. Another one replaces the Machines.
    pub bootstrap_ref: TemplateRef,
    /// Infrastructure providers' templates. Each is an instance type of its name, and taking one out replaces its
    /// Machines.
    #[schemars(length(min = 1, max = 100))]
    pub infrastructure_refs: Vec<TemplateRef>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct ClusterRef {
    /// By default the manager's first --namespace, or else default.
    #[schemars(length(max = 63), pattern(DOMAIN_PATTERN))]
    pub namespace: Option<String>,
    /// The name of the Cluster.
    #[schemars(length(max = 63), pattern(DOMAIN_PATTERN))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateRef {
    /// The template's API group, with no version.
    #[schemars(length(max = 253), pattern(DOMAIN_PATTERN))]
    pub api_group: String,
    /// The template's kind.
    #[schemars(length(max = 63), pattern("Template$"))]
    pub kind: String,
    /// The template's name.
    #[schemars(length(max = 253), pattern(DOMAIN_PATTERN))]
    pub name: String,
}

impl TemplateRef {
    pub fn reference(&self) -> Reference {
        Reference::new(&self.api_group, &self.kind, &self.name)
    }
}

impl ClusterApiSpec {
    /// Returns the Kubernetes version with a leading `v`, as providers expect it.
    pub fn full_version(&self) -> String {
        super::with_leading_v(&self.version)
    }

    /// Returns the settings that all Machines of the class share, and that only a new Machine can change.
    pub fn machine_settings(&self) -> Value {
        json!([self.full_version(), self.bootstrap_ref])
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let ClusterRef { namespace, name } = &self.cluster_ref;
        labels::validate_reference(&format!("{FIELD}.clusterRef"), namespace.as_deref(), name)?;
        self.bootstrap_ref.reference().validate(&format!("{FIELD}.bootstrapRef"), true)?;
        for (index, template) in self.infrastructure_refs.iter().enumerate() {
            let field = format!("{FIELD}.infrastructureRefs[{index}]");
            template.reference().validate(&field, true)?;
            if !labels::is_value(&template.name) {
                return Err(Invalid::new(field + ".name", "must have at most 63 characters, since it becomes a label"));
            }
        }
        match self.infrastructure_refs.iter().map(|template| &template.name).duplicates().next() {
            Some(name) => Err(Invalid::new(format!("{FIELD}.infrastructureRefs"), format!("two have the name {name}"))),
            None => Ok(()),
        }
    }
}
