use std::collections::BTreeMap;
use std::sync::LazyLock;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use regex_lite::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use serde_with::skip_serializing_none;

use super::names::CAPACITY_TYPE;
use super::parts::{KEY, VALUE, WELL_KNOWN, startup_taint_rule, taint_rules};
use super::{ClassRef, Requirement, Taint};
use crate::api::condition::Conditions;
use crate::api::labels::{self, ALIASES, Labels};
use crate::api::{Invalid, Kind, KubeletConfiguration, Quantities};

const RESTRICTED: &str = "^[^/]*(kubernetes[.]io|k8s[.]io|karpenter[.]sh)/";
const EXEMPT: &str = "^(kops[.]k8s|node[.]kubernetes|node-restriction[.]kubernetes)[.]io/";
const IS_RESTRICTED: &str = "a key in kubernetes.io, k8s.io or karpenter.sh is restricted, unless it is a well-known label \
    or in node.kubernetes.io, node-restriction.kubernetes.io or kops.k8s.io";
const ONE_PROVIDER: &str = "needs exactly one of provider and providerRef";
const ONE_WAY_TO_EMPTY: &str = "ttlSecondsAfterEmpty cannot be set together with consolidation.enabled";

/// Returns a CEL expression that is true if the label `key` is not restricted, or is one of `also`.
fn unrestricted(key: &str, also: &[&str]) -> String {
    let known = [&WELL_KNOWN, also].concat();
    format!("({key} in {known:?} || !{key}.matches('{RESTRICTED}') || {key}.matches('{EXEMPT}'))")
}

fn label_rules() -> Value {
    json!([
        {"rule": format!("self.all(key, key.matches(r'{KEY}'))"), "message": "every key must be that of a label"},
        {"rule": format!("self.all(key, {})", unrestricted("key", &[])), "message": IS_RESTRICTED},
    ])
}

fn requirement_rules() -> Value {
    json!([{"rule": format!("self.all(each, {})", unrestricted("each.key", &ALIASES.map(|(alias, _)| alias))), "message": IS_RESTRICTED}])
}

/// Which machines may be launched for pods that fit nowhere.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "karpenter.sh",
    version = "v1alpha5",
    kind = "Provisioner",
    status = "ProvisionerStatus",
    category = "karpenter"
)]
#[kube(
    doc = "A Provisioner launches the cheapest machines that pending pods need. Deleting it drains and deletes them all."
)]
#[kube(printcolumn(name = "Template", type_ = "string", json_path = ".spec.providerRef.name"))]
#[kube(printcolumn(name = "Weight", type_ = "string", json_path = ".spec.weight", priority = 1))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(name = "CPU", type_ = "string", json_path = ".status.resources.cpu"))]
#[kube(printcolumn(name = "Memory", type_ = "string", json_path = ".status.resources.memory"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#,
    priority = 1
))]
#[kube(validation = kube::core::Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')").message("the name must be at most 63 of a-z, 0-9 and '-', and start with a letter"))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.provider) != has(self.providerRef)", "message": ONE_PROVIDER},
    {
        "rule": "!has(self.ttlSecondsAfterEmpty) || !has(self.consolidation) || !has(self.consolidation.enabled) || !self.consolidation.enabled",
        "message": ONE_WAY_TO_EMPTY,
    },
    startup_taint_rule(),
]))]
pub struct ProvisionerSpec {
    /// Annotations for each Machine and its Node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// Labels for each Machine and its Node. A well-known one is also a requirement.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100, "x-kubernetes-validations" = label_rules()))]
    #[schemars(extend("additionalProperties" = {"type": "string", "maxLength": 63, "pattern": VALUE}))]
    pub labels: Labels,
    /// Taints for each Node. Only pods that tolerate them get a machine. None is derived from a pod's tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = taint_rules()))]
    pub taints: Vec<Taint>,
    /// Taints that a Node starts with, and that something else removes. Pods need not tolerate them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = taint_rules()))]
    pub startup_taints: Vec<Taint>,
    /// What each Node's labels must be. Where nothing is said of them, it is on-demand, amd64 and linux.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = requirement_rules()))]
    pub requirements: Vec<Requirement>,
    /// Settings that the kubelet gets through the user data, and that decide what is allocatable.
    pub kubelet_configuration: Option<KubeletConfiguration>,
    /// The fields of a MachineClass, instead of a providerRef.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub provider: Option<Map<String, Value>>,
    /// The MachineClass that says how to make a VM. The instance type and the zone are chosen for each machine.
    pub provider_ref: Option<ClassRef>,
    /// How long a Node may be empty before it is removed.
    pub ttl_seconds_after_empty: Option<u64>,
    /// How old a Node may get before it is replaced.
    pub ttl_seconds_until_expired: Option<u64>,
    /// Whether Nodes are removed or replaced to lower the price.
    pub consolidation: Option<Consolidation>,
    /// The most that its machines may have together.
    pub limits: Option<Limits>,
    /// The Provisioner with the highest weight that can serve a pod does. Among equals the price decides.
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<u32>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Consolidation {
    /// It is off by default.
    pub enabled: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Limits {
    /// By resource, of the instance types' capacity. A Machine counts from when it is planned until it is gone.
    #[serde(default)]
    pub resources: Quantities,
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ProvisionerStatus {
    /// The capacity of its Machines, which is what counts against the limits.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: Quantities,
    /// When that last changed.
    pub last_scale_time: Option<Time>,
    /// Ready and Active say whether it can be used. LaunchesFailing is there while a VM cannot be made.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl ProvisionerSpec {
    /// A Node gets these labels where no requirement speaks of their keys.
    pub const DEFAULT_LABELS: [(&str, &str); 3] =
        [(CAPACITY_TYPE, "on-demand"), (labels::ARCHITECTURE, "amd64"), (labels::OS, "linux")];
    pub fn is_well_known(key: &str) -> bool {
        WELL_KNOWN.contains(&key)
    }
}

impl Kind for Provisioner {
    type Spec = ProvisionerSpec;
    type Status = ProvisionerStatus;

    fn validate(spec: &ProvisionerSpec) -> Result<(), Invalid> {
        static DOMAINS: LazyLock<[Regex; 2]> =
            LazyLock::new(|| [RESTRICTED, EXEMPT].map(|pattern| Regex::new(pattern).expect("the pattern is valid")));
        labels::validate_all("spec", &spec.labels, &spec.annotations)?;
        Requirement::validate_all(&spec.requirements)?;
        Taint::validate_all("spec", &spec.taints, &spec.startup_taints)?;
        if let Some(kubelet) = &spec.kubelet_configuration {
            kubelet.validate("spec.kubeletConfiguration")?;
        }
        let required =
            spec.requirements.iter().map(|requirement| ("spec.requirements", labels::unaliased(&requirement.key)));
        let mut keys = spec.labels.keys().map(|key| ("spec.labels", key.as_str())).chain(required);
        if let Some((field, key)) =
            keys.find(|(_, key)| !WELL_KNOWN.contains(key) && DOMAINS[0].is_match(key) && !DOMAINS[1].is_match(key))
        {
            return Err(Invalid::new(field, format!("{key}: {IS_RESTRICTED}")));
        }
        let consolidates = spec.consolidation.as_ref().is_some_and(|consolidation| consolidation.enabled == Some(true));
        if spec.provider.is_some() == spec.provider_ref.is_some() {
            Err(Invalid::new("spec", ONE_PROVIDER))
        } else if consolidates && spec.ttl_seconds_after_empty.is_some() {
            Err(Invalid::new("spec", ONE_WAY_TO_EMPTY))
        } else {
            Ok(())
        }
    }
}
