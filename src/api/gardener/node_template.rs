use engine::lifecycle::node::{self, NodeSettings};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::TemplateMeta;
use crate::api::{Invalid, labels};

pub const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct NodeTemplate {
    /// Labels and annotations for the Node. One that is taken out here is removed there.
    pub metadata: Option<TemplateMeta>,
    /// Of a Node's spec, taints and unschedulable are applied.
    pub spec: Option<NodeSpec>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSpec {
    /// Taints for the Node, beside those that others put there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub taints: Vec<Taint>,
    /// If true, the Node is kept cordoned.
    pub unschedulable: Option<bool>,
    /// Not applied: a Node's provider ID comes from its cloud.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// Not applied: an older name for the provider ID.
    #[serde(rename = "externalID")]
    pub external_id: Option<String>,
    /// Not applied: the cluster gives each Node its pod range.
    #[serde(rename = "podCIDR")]
    pub pod_cidr: Option<String>,
    /// Not applied: the cluster gives each Node its pod ranges.
    #[serde(rename = "podCIDRs")]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub pod_cidrs: Option<Vec<String>>,
    /// Not applied: kubelets no longer read their configuration this way.
    pub config_source: Option<ConfigSource>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// What a pod's toleration must name.
    pub key: String,
    /// What a toleration with the Equal operator must match.
    pub value: Option<String>,
    /// What happens to pods without a toleration: NoSchedule, PreferNoSchedule or NoExecute.
    #[schemars(extend("enum" = EFFECTS))]
    pub effect: String,
    /// Not applied.
    pub time_added: Option<Time>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigSource {
    /// The ConfigMap that held a kubelet's configuration.
    pub config_map: Option<ConfigMapSource>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigMapSource {
    /// The ConfigMap's name.
    pub name: String,
    /// The ConfigMap's namespace.
    pub namespace: String,
    /// The key that holds the configuration.
    pub kubelet_config_key: String,
    /// The ConfigMap's uid.
    pub uid: Option<String>,
    /// The ConfigMap's resource version.
    pub resource_version: Option<String>,
}

impl NodeTemplate {
    /// Adds a record of this template to what is `wanted` on the `node`, and returns the template recorded there
    /// before.
    pub fn record_as_last_applied(&self, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
        let stored = node.annotations.get(super::names::LAST_APPLIED);
        let previous = stored.and_then(|text| serde_json::from_str::<Self>(text).ok()).unwrap_or_default().settings();
        // Another spelling of the same template is left as it is.
        let record = stored
            .filter(|_| previous == self.settings())
            .cloned()
            .unwrap_or_else(|| serde_json::json!(self).to_string());
        wanted.annotations.insert(super::names::LAST_APPLIED.into(), record);
        previous
    }

    pub fn settings(&self) -> NodeSettings {
        let metadata = self.metadata.clone().unwrap_or_default();
        let spec = self.spec.clone().unwrap_or_default();
        let taint = |Taint { key, value, effect, .. }| node::Taint { key, value: value.unwrap_or_default(), effect };
        NodeSettings {
            labels: metadata.labels,
            annotations: metadata.annotations,
            taints: spec.taints.into_iter().map(taint).collect(),
            unschedulable: spec.unschedulable.unwrap_or_default(),
        }
    }

    pub fn validate(&self, field: &str) -> Result<(), Invalid> {
        if let Some(metadata) = &self.metadata {
            metadata.validate(&format!("{field}.metadata"))?;
        }
        for (index, taint) in self.spec.iter().flat_map(|spec| &spec.taints).enumerate() {
            let field = format!("{field}.spec.taints[{index}]");
            labels::validate(&field, &taint.key, taint.value.as_deref().unwrap_or_default())?;
            if !EFFECTS.contains(&taint.effect.as_str()) {
                return Err(Invalid::new(format!("{field}.effect"), format!("must be one of {}", EFFECTS.join(", "))));
            }
        }
        Ok(())
    }
}
