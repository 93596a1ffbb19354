//! What NodePools, NodeClaims and NodeOverlays have in common.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use engine::schedule::MinValues;
use engine::schedule::selection::{self, HOSTNAME, Test};
use itertools::Itertools;
use regex_lite::Regex;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::{DeserializeFromStr, SerializeDisplay, skip_serializing_none};

use crate::api::karpenter::names::{CAPACITY_TYPE, GROUP, NODE_CLASS_GROUP, NODE_POOL};
use crate::api::karpenter::parts::{KEY, NEEDS_VALUE, VALUE, WELL_KNOWN, validate_labels};
use crate::api::{GoDuration, Invalid, labels};

const NEEDS_NUMBER: &str = "Gt, Lt, Gte and Lte need exactly one value, a whole number of 0 or more";
const TOO_FEW_VALUES: &str = "In needs at least as many values as minValues";
const MAX_MIN_VALUES: u8 = 50;
pub(super) const IS_RESTRICTED: &str =
    "kubernetes.io/hostname and the keys in karpenter.sh are restricted, except for karpenter.sh/capacity-type";
const NODE_CLASS_KIND: &str = "NodeClass";
const PERIOD: &str = "^([0-9]+[smh])+$";
const NEVER: &str = "Never";

/// Whether instance types give a label with this key, as opposed to the pool choosing it.
pub fn is_well_known(key: &str) -> bool {
    WELL_KNOWN.contains(&key)
}

/// Returns a CEL expression that is true if a NodePool may use the label `key`. [`is_restricted`] is its opposite.
pub(super) fn unrestricted(key: &str) -> String {
    format!("({key} == '{CAPACITY_TYPE}' || {key} != '{HOSTNAME}' && !{key}.matches('^[^/]*karpenter[.]sh(/|$)'))")
}

/// Whether a NodePool may not use the label `key`.
pub fn is_restricted(key: &str) -> bool {
    let domain = key.split('/').next().unwrap_or_default();
    key != CAPACITY_TYPE && (key == HOSTNAME || domain.ends_with(GROUP))
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": format!("self.key == '{NODE_POOL}' || {}", unrestricted("self.key")), "message": IS_RESTRICTED},
    {"rule": "self.operator != 'In' || has(self.values) && size(self.values) > 0", "message": NEEDS_VALUE},
    {
        "rule": "!(self.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(self.values) && size(self.values) == 1 && self.values[0].matches('^[0-9]{1,18}$')",
        "message": NEEDS_NUMBER,
    },
    {
        "rule": "self.operator != 'In' || !has(self.minValues) || has(self.values) && size(self.values) >= self.minValues",
        "message": TOO_FEW_VALUES,
    },
]))]
pub struct Requirement {
    /// The Node's label to look at.
    #[schemars(length(max = 316), pattern(KEY))]
    pub key: String,
    /// In and NotIn compare the label with the values, and Gt, Lt, Gte and Lte with one whole number.
    pub operator: Operator,
    /// The values to compare with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(length(max = 63), pattern(VALUE)))]
    pub values: Vec<String>,
    /// A machine is launched only if the instance types that would do for its pods have this many different values.
    #[schemars(range(min = 1, max = MAX_MIN_VALUES))]
    pub min_values: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

impl Requirement {
    pub fn among(key: &str, values: Vec<String>) -> Self {
        Self { key: key.into(), operator: Operator::In, values, min_values: None }
    }

    /// Converts the requirement for the scheduler. Returns `None` if a comparison does not have exactly one number.
    pub fn read(&self) -> Option<selection::Requirement> {
        let bound = || self.values.iter().exactly_one().ok()?.parse().ok().filter(|bound| *bound >= 0);
        let test = match self.operator {
            Operator::In => Test::In(self.values.clone()),
            Operator::NotIn => Test::NotIn(self.values.clone()),
            Operator::Exists => Test::Exists,
            Operator::DoesNotExist => Test::DoesNotExist,
            Operator::Gt => Test::Gt(bound()?),
            Operator::Lt => Test::Lt(bound()?),
            Operator::Gte => Test::Gte(bound()?),
            Operator::Lte => Test::Lte(bound()?),
        };
        Some(selection::Requirement::new(labels::unaliased(&self.key), test))
    }

    pub fn read_min_values(&self) -> Option<MinValues> {
        Some(MinValues { key: labels::unaliased(&self.key).into(), count: self.min_values? as usize })
    }

    /// The list is a field of the `parent`.
    pub(super) fn validate_all(parent: &str, requirements: &[Self]) -> Result<(), Invalid> {
        for (index, requirement) in requirements.iter().enumerate() {
            let field = format!("{parent}.requirements[{index}]");
            validate_labels(&field, &requirement.key, &requirement.values)?;
            let min_values = requirement.min_values.unwrap_or(1);
            let problem = match requirement.read().map(|read| read.test) {
                _ if requirement.key != NODE_POOL && is_restricted(&requirement.key) => IS_RESTRICTED,
                _ if !(1..=MAX_MIN_VALUES.into()).contains(&min_values) => "minValues must be from 1 to 50",
                None => NEEDS_NUMBER,
                Some(Test::In(values)) if values.is_empty() => NEEDS_VALUE,
                Some(Test::In(values)) if values.len() < min_values as usize => TOO_FEW_VALUES,
                Some(_) => continue,
            };
            return Err(Invalid::new(field, problem));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.group == oldSelf.group", "message": "nodeClassRef.group is immutable"},
    {"rule": "self.kind == oldSelf.kind", "message": "nodeClassRef.kind is immutable"},
    {
        "rule": format!("self.group != '{NODE_CLASS_GROUP}' || self.kind == '{NODE_CLASS_KIND}'"),
        "message": format!("the only kind of {NODE_CLASS_GROUP} is {NODE_CLASS_KIND}"),
    },
]))]
pub struct NodeClassRef {
    /// machinist.dev. An object with any other group is left to the Karpenter that serves it.
    #[schemars(length(min = 1, max = 253), pattern("^[^/]*$"))]
    pub group: String,
    /// NodeClass.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The name of the class.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

impl NodeClassRef {
    pub fn ours(name: &str) -> Self {
        Self { group: NODE_CLASS_GROUP.into(), kind: NODE_CLASS_KIND.into(), name: name.into() }
    }

    /// Whether this `spec`, which need not be valid, has a reference to a class of another provider.
    pub fn is_foreign_in(spec: &Value) -> bool {
        spec["nodeClassRef"]["group"] != NODE_CLASS_GROUP
    }

    /// The reference is a field of the `parent`.
    pub(super) fn validate(&self, parent: &str) -> Result<(), Invalid> {
        let invalid = |field, problem: String| Err(Invalid::new(format!("{parent}.nodeClassRef.{field}"), problem));
        if self.group != NODE_CLASS_GROUP {
            Ok(())
        } else if self.kind != NODE_CLASS_KIND {
            invalid("kind", format!("the only kind of {NODE_CLASS_GROUP} is {NODE_CLASS_KIND}"))
        } else if !labels::is_domain(&self.name) || !labels::is_value(&self.name) {
            invalid("name", "must be at most 63 of a-z, 0-9, '-' and '.'".into())
        } else {
            Ok(())
        }
    }
}

/// A duration in whole hours, minutes and seconds. It is stricter than Go's, in which `-1h` would read as no time at
/// all.
#[derive(Clone, Debug, PartialEq, Eq, DeserializeFromStr, SerializeDisplay)]
pub struct Period(GoDuration);

impl Period {
    pub fn get(&self) -> Duration {
        self.0.get()
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| Regex::new(PERIOD).expect("the pattern is valid"));
        if !GRAMMAR.is_match(text) {
            return Err(format!("{text:?} is not a duration such as 30s or 1h30m"));
        }
        text.parse().map(Self)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// CEL's `duration` is Go's own parser, so the rule also fails on a duration that overflows.
pub(super) fn period_schema(exception: &str, pattern: &str, message: &str) -> Schema {
    let rule = format!("{exception}self.matches('{pattern}') && duration(self) == duration(self)");
    json_schema!({"type": "string", "maxLength": 64, "x-kubernetes-validations": [{"rule": rule, "message": message}]})
}

impl JsonSchema for Period {
    fn schema_name() -> Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        period_schema("", PERIOD, "must be a duration such as 30s or 1h30m")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, DeserializeFromStr, SerializeDisplay)]
pub struct PeriodOrNever(Option<Period>);

impl PeriodOrNever {
    pub fn get(&self) -> Option<Duration> {
        self.0.as_ref().map(Period::get)
    }

    pub(super) fn of(text: &str) -> Self {
        text.parse().expect("a default is valid")
    }

    pub(super) fn default_expiry() -> Self {
        Self::of("720h")
    }
}

impl FromStr for PeriodOrNever {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (text != NEVER).then(|| text.parse()).transpose().map(Self).map_err(|problem| format!("{problem}, or {NEVER}"))
    }
}

impl fmt::Display for PeriodOrNever {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(period) => period.fmt(f),
            None => f.write_str(NEVER),
        }
    }
}

impl JsonSchema for PeriodOrNever {
    fn schema_name() -> Cow<'static, str> {
        "PeriodOrNever".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        period_schema("self == 'Never' || ", PERIOD, "must be a duration such as 30s or 1h30m, or Never")
    }
}
