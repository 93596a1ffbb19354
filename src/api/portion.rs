//! A count or a percentage, such as `2` or `"25%"`.

use std::borrow::Cow;

use engine::rollout::Portion;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct IntOrPercent(pub Portion);

impl TryFrom<Value> for IntOrPercent {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let count = value.as_u64().and_then(|count| count.try_into().ok()).map(Portion::Count);
        let percent = value.as_str().and_then(|text| text.strip_suffix('%')?.parse().ok()).map(Portion::Percent);
        count
            .or(percent)
            .map(Self)
            .ok_or_else(|| format!("{value} is not a count such as 2 or a percentage such as \"25%\""))
    }
}

impl std::str::FromStr for IntOrPercent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse::<u64>().map_or_else(|_| Value::from(text.trim()), Value::from).try_into()
    }
}

impl From<IntOrPercent> for Value {
    fn from(IntOrPercent(portion): IntOrPercent) -> Self {
        match portion {
            Portion::Count(count) => count.into(),
            Portion::Percent(percent) => format!("{percent}%").into(),
        }
    }
}

impl IntOrPercent {
    /// Reads the field of a built-in kind, which the API server has validated.
    pub fn of(given: &IntOrString) -> Option<Portion> {
        Self::try_from(serde_json::json!(given)).ok().map(|portion| portion.0)
    }

    /// Returns the `given` portion, or the default `count` if it is unset.
    pub fn or(given: Option<Self>, count: u32) -> Portion {
        given.map_or(Portion::Count(count), |given| given.0)
    }

    /// Returns a schema without a CEL rule, for a field within a list, where the API server rejects the rule as too
    /// costly.
    pub(super) fn cheap_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true, "minimum": 0, "pattern": "^[0-9]{1,9}%$"})
    }
}

impl JsonSchema for IntOrPercent {
    fn schema_name() -> Cow<'static, str> {
        "IntOrPercent".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "x-kubernetes-validations": [{
                "rule": "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^[0-9]{1,9}%$')",
                "message": "must be a count such as 2 or a percentage such as \"25%\"",
            }],
        })
    }
}
