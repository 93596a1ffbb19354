use std::time::Duration;

use engine::health_check::Limit;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Conditions, Reference, Successor, same_cluster, validate_cluster_name};
use crate::api::labels::Selector;
use crate::api::{GoDuration, IntOrPercent, Invalid, Kind};

/// Which machines are watched, and when one is given up.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta1", kind = "MachineHealthCheck", namespaced)]
#[kube(status = "CheckStatus", shortname = "mhc", shortname = "mhcs", category = "cluster-api")]
#[kube(doc = "A MachineHealthCheck has unhealthy Machines replaced. Nothing else does.")]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "ExpectedMachines", type_ = "integer", json_path = ".status.expectedMachines"))]
#[kube(printcolumn(name = "MaxUnhealthy", type_ = "string", json_path = ".spec.maxUnhealthy"))]
#[kube(printcolumn(name = "CurrentHealthy", type_ = "integer", json_path = ".status.currentHealthy"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(validation = same_cluster())]
#[serde(rename_all = "camelCase")]
pub struct CheckSpec {
    /// The cluster whose machines are watched.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// Which of its Machines are watched. It may not be empty.
    pub selector: Selector,
    /// A Node is unhealthy once any of these has lasted for its timeout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub unhealthy_conditions: Vec<UnhealthyCondition>,
    /// How long a Machine may be without a Node. The default is 10m, and 0s is for ever.
    pub node_startup_timeout: Option<GoDuration>,
    /// Nothing is remediated while more machines than this count or percentage are not healthy. Without it, the
    /// manager's own limit on machines that fail together applies.
    pub max_unhealthy: Option<IntOrPercent>,
    /// Like [1-3]: remediate only while the number of machines that are not healthy is within it. It wins over maxUnhealthy.
    #[schemars(length(max = 32), pattern(r"^\[[0-9]+-[0-9]+\]$"))]
    pub unhealthy_range: Option<String>,
    /// A provider's template. A clone of it is made for each unhealthy Machine, instead of replacing that.
    pub remediation_template: Option<Reference>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct UnhealthyCondition {
    /// The type of a Node's condition.
    pub r#type: String,
    /// The status that is unhealthy.
    pub status: String,
    /// How long it may last.
    pub timeout: GoDuration,
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CheckStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// How many Machines are watched.
    pub expected_machines: u32,
    /// How many of them are healthy.
    pub current_healthy: u32,
    /// How many more may turn unhealthy before remediation stops.
    pub remediations_allowed: u32,
    /// The Machines' names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<String>,
    /// RemediationAllowed says why nothing is remediated, if that is so.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Not written.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub v1beta2: Option<Successor>,
}

impl CheckSpec {
    /// Returns how long a Machine may be without a Node, or `None` if there is no limit.
    pub fn startup_timeout(&self) -> Option<Duration> {
        match &self.node_startup_timeout {
            Some(given) => GoDuration::unless_zero(Some(given)),
            None => Some(Duration::from_secs(600)),
        }
    }

    /// Returns the limit from `unhealthyRange`, or else from `maxUnhealthy`, or `None` if the spec sets neither.
    pub fn limit(&self) -> Result<Option<Limit>, Invalid> {
        let Some(range) = &self.unhealthy_range else { return Ok(self.max_unhealthy.map(|max| Limit::Max(max.0))) };
        let ends = range.strip_prefix('[').and_then(|range| range.strip_suffix(']')?.split_once('-'));
        let range =
            ends.and_then(|(low, high)| Some(low.parse().ok()?..=high.parse().ok()?)).filter(|range| !range.is_empty());
        range
            .map(|range| Some(Limit::Range(range)))
            .ok_or_else(|| Invalid::new("spec.unhealthyRange", "must be like [1-3], lowest first"))
    }
}

impl Kind for MachineHealthCheck {
    type Spec = CheckSpec;
    type Status = CheckStatus;

    fn validate(spec: &CheckSpec) -> Result<(), Invalid> {
        validate_cluster_name(&spec.cluster_name)?;
        if spec.selector.is_empty() {
            return Err(Invalid::new("spec.selector", "must not be empty"));
        }
        if let Some(template) = &spec.remediation_template {
            template.validate("spec.remediationTemplate", true)?;
        }
        spec.limit().map(drop)
    }
}
