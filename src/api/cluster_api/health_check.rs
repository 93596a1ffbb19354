use std::time::Duration;

use engine::health_check::{Limit, Rule};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Conditions, Reference, Unread, one_spelling, same_cluster, seconds, unread_schema, validate_cluster_name};
use crate::api::labels::Selector;
use crate::api::{GoDuration, IntOrPercent, Invalid, Kind};

/// A check of one of these conditions of a Machine would feed on its own verdicts.
const DERIVED_CONDITIONS: [&str; 5] =
    ["Ready", "Available", "HealthCheckSucceeded", "OwnerRemediated", "ExternallyRemediated"];
const RANGE: &str = r"^\[[0-9]+-[0-9]+\]$";

/// Which machines are watched, and when one is given up.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "MachineHealthCheck", namespaced)]
#[kube(status = "CheckStatus", shortname = "mhc", shortname = "mhcs", category = "cluster-api")]
#[kube(doc = "A MachineHealthCheck has unhealthy Machines replaced. Nothing else does.")]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.expectedMachines"))]
#[kube(printcolumn(name = "Healthy", type_ = "integer", json_path = ".status.currentHealthy"))]
#[kube(printcolumn(
    name = "Paused",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Paused")].status"#,
    priority = "10"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(validation = same_cluster())]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    one_spelling("unhealthyConditions", None, "checks.unhealthyNodeConditions"),
    one_spelling("unhealthyMachineConditions", None, "checks.unhealthyMachineConditions"),
    one_spelling("nodeStartupTimeout", None, "checks.nodeStartupTimeoutSeconds"),
    one_spelling("maxUnhealthy", None, "remediation.triggerIf"),
    one_spelling("unhealthyRange", None, "remediation.triggerIf"),
    one_spelling("remediationTemplate", None, "remediation.templateRef"),
]))]
pub struct CheckSpec {
    /// The cluster whose machines are watched.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// Which of its Machines are watched. It may not be empty.
    pub selector: Selector,
    /// When a Machine is unhealthy.
    pub checks: Option<Checks>,
    /// When and how unhealthy Machines are remediated.
    pub remediation: Option<CheckRemediation>,
    /// In v1beta1, in place of checks.unhealthyNodeConditions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub unhealthy_conditions: Vec<V1beta1UnhealthyCondition>,
    /// In v1beta1, in place of checks.unhealthyMachineConditions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub unhealthy_machine_conditions: Vec<V1beta1UnhealthyCondition>,
    /// In v1beta1, in place of checks.nodeStartupTimeoutSeconds.
    pub node_startup_timeout: Option<GoDuration>,
    /// In v1beta1, in place of remediation.triggerIf.unhealthyLessThanOrEqualTo.
    pub max_unhealthy: Option<IntOrPercent>,
    /// In v1beta1, in place of remediation.triggerIf.unhealthyInRange.
    #[schemars(length(max = 32), pattern(RANGE))]
    pub unhealthy_range: Option<String>,
    /// In v1beta1, in place of remediation.templateRef.
    pub remediation_template: Option<Reference>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Checks {
    /// How long a Machine may be without a Node. The default is 600, and 0 is for ever.
    pub node_startup_timeout_seconds: Option<u32>,
    /// A Machine is unhealthy once any of these conditions of its Node has lasted for its timeout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub unhealthy_node_conditions: Vec<UnhealthyCondition>,
    /// A Machine is unhealthy once any of its own conditions has lasted for its timeout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub unhealthy_machine_conditions: Vec<UnhealthyCondition>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnhealthyCondition {
    /// The type of a condition.
    pub r#type: String,
    /// The status that is unhealthy.
    pub status: String,
    /// How long it may last.
    pub timeout_seconds: u32,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckRemediation {
    /// A limit on the unhealthy machines. Without it, the manager's own limit on machines that fail together applies.
    pub trigger_if: Option<Trigger>,
    /// A provider's template. A clone of it is made for each unhealthy Machine, instead of replacing that.
    pub template_ref: Option<Reference>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Trigger {
    /// Nothing is remediated while more machines than this count or percentage are not healthy.
    pub unhealthy_less_than_or_equal_to: Option<IntOrPercent>,
    /// Like [1-3]: remediate only while the number of machines that are not healthy is within it. It wins over the
    /// other limit.
    #[schemars(length(max = 32), pattern(RANGE))]
    pub unhealthy_in_range: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct V1beta1UnhealthyCondition {
    /// The type of a condition.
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
    pub expected_machines: Option<u32>,
    /// How many of them are healthy.
    pub current_healthy: Option<u32>,
    /// How many more may turn unhealthy before remediation stops.
    pub remediations_allowed: Option<u32>,
    /// The Machines' names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<String>,
    /// RemediationAllowed says why nothing is remediated, if that is so.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub deprecated: Option<Unread>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub v1beta2: Option<Unread>,
}

impl UnhealthyCondition {
    fn rule(&self) -> Rule<'_> {
        Rule { condition: &self.r#type, status: &self.status, timeout: seconds(self.timeout_seconds) }
    }
}

impl V1beta1UnhealthyCondition {
    fn rule(&self) -> Rule<'_> {
        Rule { condition: &self.r#type, status: &self.status, timeout: self.timeout.get() }
    }
}

impl CheckSpec {
    pub fn node_rules(&self) -> Vec<Rule<'_>> {
        let newer = self.checks.iter().flat_map(|checks| &checks.unhealthy_node_conditions);
        let older = self.unhealthy_conditions.iter().map(V1beta1UnhealthyCondition::rule);
        newer.map(UnhealthyCondition::rule).chain(older).collect()
    }

    pub fn machine_rules(&self) -> Vec<Rule<'_>> {
        let newer = self.checks.iter().flat_map(|checks| &checks.unhealthy_machine_conditions);
        let older = self.unhealthy_machine_conditions.iter().map(V1beta1UnhealthyCondition::rule);
        newer.map(UnhealthyCondition::rule).chain(older).collect()
    }

    /// Returns how long a Machine may be without a Node, or `None` if there is no limit.
    pub fn startup_timeout(&self) -> Option<Duration> {
        let newer = self.checks.as_ref().and_then(|checks| checks.node_startup_timeout_seconds).map(seconds);
        let timeout = newer.or(self.node_startup_timeout.as_ref().map(GoDuration::get)).unwrap_or(seconds(600));
        Some(timeout).filter(|timeout| !timeout.is_zero())
    }

    /// Returns the template of an external remediation, with the field that names it.
    pub fn remediation_template(&self) -> Option<(&'static str, &Reference)> {
        let newer = self.remediation.as_ref().and_then(|remediation| remediation.template_ref.as_ref());
        let older = self.remediation_template.as_ref().map(|template| ("spec.remediationTemplate", template));
        newer.map(|template| ("spec.remediation.templateRef", template)).or(older)
    }

    /// Returns the limit on unhealthy machines, or `None` if the spec sets none.
    pub fn limit(&self) -> Result<Option<Limit>, Invalid> {
        let (max, range, field) = match self.remediation.as_ref().and_then(|own| own.trigger_if.as_ref()) {
            Some(Trigger { unhealthy_less_than_or_equal_to: max, unhealthy_in_range: range }) => {
                (max, range, "spec.remediation.triggerIf.unhealthyInRange")
            }
            None => (&self.max_unhealthy, &self.unhealthy_range, "spec.unhealthyRange"),
        };
        let Some(range) = range else { return Ok(max.map(|max| Limit::Max(max.0))) };
        let ends = range.strip_prefix('[').and_then(|range| range.strip_suffix(']')?.split_once('-'));
        let range =
            ends.and_then(|(low, high)| Some(low.parse().ok()?..=high.parse().ok()?)).filter(|range| !range.is_empty());
        range
            .map(|range| Some(Limit::Range(range)))
            .ok_or_else(|| Invalid::new(field, "must be like [1-3], lowest first"))
    }
}

impl Kind for MachineHealthCheck {
    type Spec = CheckSpec;
    type Status = CheckStatus;

    const OLDER_VERSIONS: &[&str] = super::OLDER_VERSIONS;

    fn validate(spec: &CheckSpec) -> Result<(), Invalid> {
        validate_cluster_name(&spec.cluster_name)?;
        if spec.selector.is_empty() {
            return Err(Invalid::new("spec.selector", "must not be empty"));
        }
        if let Some(index) = spec.machine_rules().iter().position(|rule| DERIVED_CONDITIONS.contains(&rule.condition)) {
            let parent = if spec.unhealthy_machine_conditions.is_empty() { "spec.checks" } else { "spec" };
            let field = format!("{parent}.unhealthyMachineConditions[{index}].type");
            return Err(Invalid::new(field, format!("must not be one of {}", DERIVED_CONDITIONS.join(", "))));
        }
        if let Some((field, template)) = spec.remediation_template() {
            template.validate(field, true)?;
        }
        spec.limit().map(drop)
    }
}
