use std::collections::BTreeMap;

use engine::schedule::resources::NODES;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::parts::{IS_RESTRICTED, is_restricted, unrestricted};
use super::{Disruption, NodeClassRef, Period, PeriodOrNever, Requirement};
use crate::api::condition::Conditions;
use crate::api::karpenter::Taint;
use crate::api::karpenter::names::NODE_POOL;
use crate::api::karpenter::parts::{KEY, VALUE, startup_taint_rule, taint_rules};
use crate::api::labels::{self, Labels};
use crate::api::{Invalid, Kind, MAX_REPLICA_COUNT, Quantities, check_replicas};

const STATIC_LIMITS: &str = "a NodePool with replicas may limit only nodes";
const STATIC_WEIGHT: &str = "a NodePool with replicas may have no weight";

fn label_rules() -> Value {
    json!([
        {"rule": format!("self.all(key, key.matches(r'{KEY}'))"), "message": "every key must be that of a label"},
        {"rule": format!("self.all(key, {})", unrestricted("key")), "message": IS_RESTRICTED},
    ])
}

/// Which machines may be launched, and when they are given back.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "karpenter.sh", version = "v1", kind = "NodePool", status = "NodePoolStatus", category = "karpenter")]
#[kube(
    doc = "A NodePool launches the cheapest machines that pending pods need, or keeps a fixed number. Deleting it drains and deletes them all."
)]
#[kube(scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.nodes"))]
#[kube(printcolumn(name = "NodeClass", type_ = "string", json_path = ".spec.template.spec.nodeClassRef.name"))]
#[kube(printcolumn(name = "Nodes", type_ = "string", json_path = ".status.nodes"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Weight", type_ = "integer", json_path = ".spec.weight", priority = 1))]
#[kube(printcolumn(name = "CPU", type_ = "string", json_path = ".status.resources.cpu", priority = 1))]
#[kube(printcolumn(name = "Memory", type_ = "string", json_path = ".status.resources.memory", priority = 1))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#,
    priority = 1
))]
#[kube(validation = kube::core::Rule::new("size(self.metadata.name) <= 63").message("the name must have at most 63 characters, since it becomes a label"))]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.replicas) == has(oldSelf.replicas)", "message": "replicas cannot be added or removed later"},
    {
        "rule": "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)",
        "message": STATIC_LIMITS,
    },
    {"rule": "!has(self.replicas) || !has(self.weight)", "message": STATIC_WEIGHT},
]))]
pub struct NodePoolSpec {
    /// What each NodeClaim and its Node are like. An edit that a machine no longer matches replaces it.
    pub template: Template,
    /// When nodes are removed or replaced, and how many at once.
    #[serde(default)]
    pub disruption: Disruption,
    /// The most capacity that its machines may have together, by resource. The resource nodes counts the machines. Each
    /// counts from when it is planned until it is gone.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: Quantities,
    /// The pool with the highest weight that can serve a pod does. Among equals the price decides.
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<u32>,
    /// Makes the pool static: it keeps this many machines, whatever pods there are.
    #[schemars(range(max = MAX_REPLICA_COUNT))]
    pub replicas: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Template {
    /// What each NodeClaim and its Node are labelled and annotated with.
    #[serde(default, skip_serializing_if = "crate::api::is_default")]
    pub metadata: TemplateMetadata,
    /// The spec of each NodeClaim.
    pub spec: TemplateSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct TemplateMetadata {
    /// A label that instance types have too is also a requirement.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100, "x-kubernetes-validations" = label_rules()))]
    #[schemars(extend("additionalProperties" = {"type": "string", "maxLength": 63, "pattern": VALUE}))]
    pub labels: Labels,
    /// Any annotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [startup_taint_rule()]))]
pub struct TemplateSpec {
    /// The NodeClass that says how to make a VM.
    pub node_class_ref: NodeClassRef,
    /// What each Node's labels must be. Where nothing is said of the capacity type, spot capacity may be bought.
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = [
        {"rule": format!("self.all(each, each.key != '{NODE_POOL}')"), "message": IS_RESTRICTED},
    ]))]
    pub requirements: Vec<Requirement>,
    /// Taints for each Node. Only pods that tolerate them get a machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = taint_rules()))]
    pub taints: Vec<Taint>,
    /// Taints that a Node starts with, and that something else removes. Pods need not tolerate them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = taint_rules()))]
    pub startup_taints: Vec<Taint>,
    /// How old a machine may get before it is replaced, within the budgets.
    #[serde(default = "PeriodOrNever::default_expiry")]
    pub expire_after: PeriodOrNever,
    /// How long a drain may take before it overrides PodDisruptionBudgets and do-not-disrupt. By default it never does.
    pub termination_grace_period: Option<Period>,
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePoolStatus {
    /// How many NodeClaims it has that are not being deleted.
    pub nodes: u32,
    /// The capacity of its NodeClaims, which is what counts against the limits.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: Quantities,
    /// The generation of the NodeClass that the conditions are about.
    pub node_class_observed_generation: Option<i64>,
    /// ValidationSucceeded, NodeClassReady and Ready say whether it can be used, and NodeRegistrationHealthy whether its
    /// machines join. LaunchesFailing is there while a VM cannot be made.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    #[schemars(schema_with = "Conditions::standard_schema")]
    pub conditions: Conditions,
}

impl Kind for NodePool {
    type Spec = NodePoolSpec;
    type Status = NodePoolStatus;

    fn validate(spec: &NodePoolSpec) -> Result<(), Invalid> {
        const SPEC: &str = "spec.template.spec";
        let Template { metadata, spec: template } = &spec.template;
        labels::validate_all("spec.template.metadata", &metadata.labels, &metadata.annotations)?;
        template.node_class_ref.validate(SPEC)?;
        Requirement::validate_all(SPEC, &template.requirements)?;
        Taint::validate_all(SPEC, &template.taints, &template.startup_taints)?;
        spec.disruption.limits()?;
        check_replicas(spec.replicas)?;

        let required = template.requirements.iter().map(|each| ("spec.template.spec.requirements", &each.key));
        let mut keys = metadata.labels.keys().map(|key| ("spec.template.metadata.labels", key)).chain(required);
        if let Some((field, key)) = keys.find(|(_, key)| is_restricted(key)) {
            Err(Invalid::new(field, format!("{key}: {IS_RESTRICTED}")))
        } else if spec.replicas.is_some() && spec.limits.keys().any(|resource| resource != NODES) {
            Err(Invalid::new("spec.limits", STATIC_LIMITS))
        } else if spec.weight.is_some_and(|weight| !(1..=100).contains(&weight)) {
            Err(Invalid::new("spec.weight", "must be from 1 to 100"))
        } else if spec.replicas.is_some() && spec.weight.is_some() {
            Err(Invalid::new("spec.weight", STATIC_WEIGHT))
        } else {
            Ok(())
        }
    }

    fn is_foreign(spec: &Value) -> bool {
        NodeClassRef::is_foreign_in(&spec["template"]["spec"])
    }
}
