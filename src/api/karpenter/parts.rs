//! What Karpenter's pools and machines have in common.

use engine::lifecycle::node;
use engine::schedule::selection;
use engine::schedule::selection::Test;
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::names::CAPACITY_TYPE;
use crate::api::gardener::names::GROUP;
use crate::api::labels::{ARCHITECTURE, INSTANCE_TYPE, OS, REGION, ZONE};
use crate::api::{Invalid, labels};

pub(super) const KEY: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
pub(super) const VALUE: &str = r"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$";
const EFFECTS: [&str; 4] = ["NoSchedule", "PreferNoSchedule", "NoExecute", ""];
/// The labels that instance types and their offerings give a Node, so that no pool can choose their values.
pub(super) const WELL_KNOWN: [&str; 6] = [CAPACITY_TYPE, ZONE, REGION, INSTANCE_TYPE, ARCHITECTURE, OS];
pub(super) const TAINT_TWICE: &str = "two taints have the same key and effect";
pub(super) const NEEDS_VALUE: &str = "In needs at least one value";
const NEEDS_NUMBER: &str = "Gt and Lt need exactly one value, a whole number of 0 or more";

pub(super) fn taint_rules() -> Value {
    json!([{"rule": "self.all(one, self.exists_one(other, one.key == other.key && one.effect == other.effect))", "message": TAINT_TWICE}])
}

/// Returns the rule for the object that has both lists of taints.
pub(super) fn startup_taint_rule() -> Value {
    json!({
        "rule": "!has(self.taints) || !has(self.startupTaints) \
            || self.taints.all(one, self.startupTaints.all(other, one.key != other.key || one.effect != other.effect))",
        "message": TAINT_TWICE,
    })
}

pub(super) fn validate_labels(field: &str, key: &str, values: &[String]) -> Result<(), Invalid> {
    // The empty value has the key validated even if there are no values.
    values.iter().map(String::as_str).chain([""]).try_for_each(|value| labels::validate(field, key, value))
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.operator != 'In' || has(self.values) && size(self.values) > 0", "message": NEEDS_VALUE},
    {
        "rule": "!(self.operator in ['Gt', 'Lt']) || has(self.values) && size(self.values) == 1 && self.values[0].matches('^[0-9]{1,18}$')",
        "message": NEEDS_NUMBER,
    },
]))]
pub struct Requirement {
    /// The Node's label to look at.
    #[schemars(length(max = 317), pattern(KEY))]
    pub key: String,
    /// In and NotIn compare the label with the values, and Gt and Lt with one whole number.
    pub operator: Operator,
    /// The values for In, NotIn, Gt and Lt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(length(max = 63), pattern(VALUE)))]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl Requirement {
    pub fn equal(key: &str, value: &str) -> Self {
        Self { key: key.into(), operator: Operator::In, values: vec![value.into()] }
    }

    /// Converts the requirement for the scheduler. Returns `None` if `Gt` or `Lt` does not have exactly one number.
    pub fn read(&self) -> Option<selection::Requirement> {
        let bound = || self.values.iter().exactly_one().ok()?.parse().ok();
        let test = match self.operator {
            Operator::In => Test::In(self.values.clone()),
            Operator::NotIn => Test::NotIn(self.values.clone()),
            Operator::Exists => Test::Exists,
            Operator::DoesNotExist => Test::DoesNotExist,
            Operator::Gt => Test::Gt(bound()?),
            Operator::Lt => Test::Lt(bound()?),
        };
        Some(selection::Requirement::new(labels::unaliased(&self.key), test))
    }

    pub(super) fn validate_all(requirements: &[Self]) -> Result<(), Invalid> {
        for (index, requirement) in requirements.iter().enumerate() {
            let field = format!("spec.requirements[{index}]");
            validate_labels(&field, &requirement.key, &requirement.values)?;
            match requirement.read().map(|read| read.test) {
                Some(Test::In(values)) if values.is_empty() => return Err(Invalid::new(field, NEEDS_VALUE)),
                None => return Err(Invalid::new(field, NEEDS_NUMBER)),
                Some(_) => {}
            }
        }
        Ok(())
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// What a pod's toleration must name.
    #[schemars(length(max = 317), pattern(KEY))]
    pub key: String,
    /// What a toleration with the Equal operator must match.
    #[schemars(length(max = 63), pattern(VALUE))]
    pub value: Option<String>,
    /// NoSchedule, PreferNoSchedule or NoExecute. Empty is NoSchedule.
    #[schemars(length(max = 16), extend("enum" = EFFECTS))]
    pub effect: String,
    /// Not applied.
    pub time_added: Option<Time>,
}

impl From<&node::Taint> for Taint {
    fn from(node::Taint { key, value, effect }: &node::Taint) -> Self {
        let value = Some(value.clone()).filter(|value| !value.is_empty());
        Self { key: key.clone(), value, effect: effect.clone(), time_added: None }
    }
}

impl Taint {
    pub fn read(&self) -> node::Taint {
        let effect = if self.effect.is_empty() { EFFECTS[0] } else { &self.effect };
        node::Taint::new(&self.key, self.value.as_deref().unwrap_or_default(), effect)
    }

    /// The lists are fields of the `parent`.
    pub(super) fn validate_all(parent: &str, taints: &[Self], startup_taints: &[Self]) -> Result<(), Invalid> {
        let mut seen: Vec<node::Taint> = Vec::new();
        for (list, taints) in [("taints", taints), ("startupTaints", startup_taints)] {
            for (index, taint) in taints.iter().map(Self::read).enumerate() {
                let field = format!("{parent}.{list}[{index}]");
                labels::validate(&field, &taint.key, &taint.value)?;
                if !EFFECTS.contains(&taint.effect.as_str()) {
                    return Err(Invalid::new(field, format!("the effect must be one of {}", EFFECTS[..3].join(", "))));
                }
                if seen.iter().any(|earlier| earlier.same_slot(&taint)) {
                    return Err(Invalid::new(field, "an earlier taint has the same key and effect"));
                }
                seen.push(taint);
            }
        }
        Ok(())
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassRef {
    /// A MachineClass, as NAMESPACE/NAME, or as NAME in the manager's first --namespace or else in default.
    pub name: String,
    /// MachineClass, or left out.
    pub kind: Option<String>,
    /// machine.sapcloud.io/v1alpha1, or left out.
    pub api_version: Option<String>,
}

impl ClassRef {
    /// Returns the class's namespace and name. Errors are reported for the `field`.
    pub fn resolve<'a>(&'a self, field: &str, default_namespace: &'a str) -> Result<(&'a str, &'a str), Invalid> {
        let differs =
            |given: &'a Option<String>, ours: &str| given.as_ref().filter(|given| !given.is_empty() && *given != ours);
        let version = format!("{GROUP}/v1alpha1");
        if let Some(other) = differs(&self.kind, "MachineClass").or(differs(&self.api_version, &version)) {
            return Err(Invalid::new(field, format!("only a MachineClass of {version} can be served, not {other}")));
        }
        let (namespace, name) = self.name.split_once('/').unwrap_or((default_namespace, &self.name));
        if !labels::is_domain(namespace) || !labels::is_domain(name) {
            return Err(Invalid::new(format!("{field}.name"), "must be NAME or NAMESPACE/NAME"));
        }
        Ok((namespace, name))
    }
}
