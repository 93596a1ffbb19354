use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{MachineSpec, names};
use crate::api::labels::{self, Labels, Selector};
use crate::api::{Invalid, is_default};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct MachineTemplate {
    /// Labels, annotations and finalizers for each Machine. In a deployment, a change here replaces the machines.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    /// The spec of each Machine. In a deployment, another class replaces the machines; the rest changes in place.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spec: MachineSpec,
}

// Go clients write more fields here, such as a null creationTimestamp.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct TemplateMeta {
    /// The labels to set.
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    #[schemars(extend("additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub labels: Labels,
    /// The annotations to set.
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// Finalizers that each new Machine starts with. A Node gets none.
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub finalizers: Vec<String>,
}

// Upstream's CRDs keep whatever is written in a template's metadata, nulls too.
fn null_as_default<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

impl TemplateMeta {
    pub(super) fn validate(&self, field: &str) -> Result<(), Invalid> {
        labels::validate_all(field, &self.labels, &self.annotations)
    }
}

impl MachineTemplate {
    /// Returns, as text, the fields that can be changed only by replacing the machine. Two templates with the same
    /// identity share a MachineSet.
    pub fn identity(&self) -> String {
        let mut labels = self.metadata.labels.clone();
        labels.remove(names::TEMPLATE_HASH);
        let group = self.spec.class.as_ref().and_then(|class| class.api_group.as_deref()).unwrap_or_default();
        let class = self.spec.class_name();
        let provider_id = self.spec.provider_id().unwrap_or_default();
        json!([group, class, provider_id, labels, self.metadata.annotations, self.metadata.finalizers]).to_string()
    }

    pub(super) fn validate(&self, selector: &Selector, reserved: &[&str]) -> Result<(), Invalid> {
        self.metadata.validate("spec.template.metadata")?;
        if selector.is_empty() {
            return Err(Invalid::new("spec.selector", SELECTS_ALL));
        }
        if !selector.matches(&self.metadata.labels) {
            return Err(Invalid::new("spec.selector", MISSES_TEMPLATE));
        }
        // A selector that uses a reserved label would stop matching each new child, so children would be created for
        // ever.
        if let Some(label) = reserved.iter().find(|label| selector.uses(label)) {
            return Err(Invalid::new("spec.selector", format!("may not use a label that the manager sets: {label}")));
        }
        self.spec.validate("spec.template.spec")
    }
}

const SELECTS_ALL: &str = "must not be empty: it would select every machine";
const MISSES_TEMPLATE: &str = "must match spec.template.metadata.labels";

/// Returns the CEL rules for a spec with a selector and a template. `has_class` is the CEL expression that is true if
/// the spec names a class, and `reserved` lists the labels that the selector may not use.
pub(super) fn spec_rules(has_class: &str, reserved: &[&str]) -> Value {
    let has = |key: &str| {
        format!(
            "has(self.template) && has(self.template.metadata) && has(self.template.metadata.labels) \
             && {key} in self.template.metadata.labels"
        )
    };
    let label = |key: &str| format!("self.template.metadata.labels[{key}]");
    json!([
        {
            "rule": "has(self.selector) && (has(self.selector.matchLabels) && size(self.selector.matchLabels) > 0 \
                     || has(self.selector.matchExpressions) && size(self.selector.matchExpressions) > 0)",
            "fieldPath": ".selector",
            "message": SELECTS_ALL,
        },
        {
            "rule": format!(
                "!has(self.selector) || !has(self.selector.matchLabels) || self.selector.matchLabels.all(k, \
                 {} && {} == self.selector.matchLabels[k])",
                has("k"), label("k"),
            ),
            "fieldPath": ".selector.matchLabels",
            "message": MISSES_TEMPLATE,
        },
        {
            "rule": format!(
                "!has(self.selector) || !has(self.selector.matchExpressions) || self.selector.matchExpressions.all(e, \
                 (e.operator in ['In', 'Exists']) == ({} && (e.operator in ['Exists', 'DoesNotExist'] \
                 || has(e.values) && {} in e.values)))",
                has("e.key"), label("e.key"),
            ),
            "fieldPath": ".selector.matchExpressions",
            "message": MISSES_TEMPLATE,
        },
        {
            "rule": format!(
                "!has(self.selector) || !{reserved:?}.exists(k, \
                 has(self.selector.matchLabels) && k in self.selector.matchLabels \
                 || has(self.selector.matchExpressions) && self.selector.matchExpressions.exists(e, e.key == k))"
            ),
            "fieldPath": ".selector",
            "message": format!("may not use a label that the manager sets: {}", reserved.join(", ")),
        },
        {"rule": has_class, "fieldPath": ".template.spec.class.name", "message": "must name a MachineClass"},
    ])
}

pub(super) const TEMPLATE_HAS_CLASS: &str = "has(self.template) && has(self.template.spec) \
    && has(self.template.spec.class) && has(self.template.spec.class.name) && self.template.spec.class.name != ''";

#[cfg(test)]
mod tests {
    use engine::rollout::naming;

    use super::*;

    fn identity(template: Value) -> String {
        serde_json::from_value::<MachineTemplate>(template).unwrap().identity()
    }

    #[test]
    fn only_the_class_and_the_metadata_make_a_new_set() {
        let plain = identity(json!({"metadata": {"labels": {"a": "1"}}, "spec": {"class": {"name": "small"}}}));
        let same = json!({
            "metadata": {
                "labels": {"a": "1", "machine-template-hash": "7"},
                "annotations": null,
                "creationTimestamp": null,
            },
            "spec": {
                "class": {"name": "small", "kind": "MachineClass", "apiGroup": ""},
                "drainTimeout": "1h",
                "nodeTemplate": {"metadata": {"labels": {"b": "2"}}},
            },
        });
        assert_eq!(identity(same), plain);
        assert_ne!(identity(json!({"metadata": {"labels": {"a": "1"}}, "spec": {"class": {"name": "big"}}})), plain);
        assert_ne!(identity(json!({"metadata": {"labels": {"a": "2"}}, "spec": {"class": {"name": "small"}}})), plain);
    }

    #[test]
    fn names_are_the_same_in_every_release() {
        let template = identity(json!({"metadata": {"labels": {"a": "1"}}, "spec": {"class": {"name": "small"}}}));
        let set = naming::set_name("pool", naming::template_hash(&template, 0));
        assert_eq!(naming::machine_name(&set, "uid", 1), "pool-cqpkx-krgpm");
    }
}
