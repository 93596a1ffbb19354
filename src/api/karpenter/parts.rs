//! What a Provisioner and a Machine have in common.

use engine::lifecycle::node;
use engine::schedule::selection;
use engine::schedule::selection::Test;
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::api::gardener::names::GROUP;
use crate::api::{Invalid, labels};

pub(super) const KEY: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
pub(super) const VALUE: &str = r"^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$";
const EFFECTS: [&str; 4] = ["NoSchedule", "PreferNoSchedule", "NoExecute", ""];
const NEEDS_VALUE: &str = "In needs at least one value";
const NEEDS_NUMBER: &str = "Gt and Lt need exactly one value, a whole number of 0 or more";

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
            // The empty value has the key validated even if there are no values.
            for value in requirement.values.iter().map(String::as_str).chain([""]) {
                labels::validate(&field, &requirement.key, value)?;
            }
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

impl Taint {
    pub fn read(&self) -> node::Taint {
        let effect = if self.effect.is_empty() { EFFECTS[0] } else { &self.effect };
        node::Taint::new(&self.key, self.value.as_deref().unwrap_or_default(), effect)
    }

    pub(super) fn validate_all(taints: &[Self], startup_taints: &[Self]) -> Result<(), Invalid> {
        let mut seen: Vec<node::Taint> = Vec::new();
        for (list, taints) in [("taints", taints), ("startupTaints", startup_taints)] {
            for (index, taint) in taints.iter().map(Self::read).enumerate() {
                let field = format!("spec.{list}[{index}]");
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
