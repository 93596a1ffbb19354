//! The types that MachineDeployments and MachineSets share.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{MachineSpec, names, validate_cluster_name};
use crate::api::autoscaler::Sizes;
use crate::api::autoscaler::names::MAX_SIZE;
use crate::api::labels::{self, Labels, Selector};
use crate::api::{Invalid, is_default};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Template {
    /// Labels and annotations for each Machine and its provider's objects. They change in place.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: Metadata,
    /// The spec of each Machine. The timeouts, minReadySeconds, readinessGates and taints change in place; the rest
    /// takes new machines.
    pub spec: MachineSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Metadata {
    /// The labels to set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Labels,
    /// The annotations to set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum DeletePolicy {
    #[default]
    Random,
    Newest,
    Oldest,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct DeletionOrder {
    /// Which of the healthy machines go first. Random, the default, goes by name.
    pub order: Option<DeletePolicy>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct VersionCount {
    /// A version of the kubelet.
    pub version: String,
    /// How many machines run it.
    #[serde(default)]
    pub replicas: u32,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Naming {
    /// Text with {{ .random }} in it, and optionally {{ .cluster.name }} and {{ .machineSet.name }}.
    #[schemars(length(min = 1, max = 256), pattern(r"\{\{ *\.random *\}\}"))]
    pub template: Option<String>,
}

impl Naming {
    /// Renders a Machine's name from a naming template.
    pub fn render(template: &str, cluster: &str, set: &str, random: &str) -> String {
        static FIELD: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"\{\{ *\.(cluster\.name|machineSet\.name|random) *\}\}").expect("the pattern is valid")
        });
        let value = |field: &Captures| match &field[1] {
            "cluster.name" => cluster,
            "machineSet.name" => set,
            _ => random,
        };
        FIELD.replace_all(template, value).into_owned()
    }

    fn validate(field: &str, template: &str) -> Result<(), Invalid> {
        let [one, other] = ["a", "b"].map(|random| Self::render(template, "cluster", "set", random));
        let problem =
            "must have {{ .random }}, and else only a-z, 0-9, '-', '.', {{ .cluster.name }} and {{ .machineSet.name }}";
        if one == other || !labels::is_domain(&one) {
            return Err(Invalid::new(format!("spec.{field}.template"), problem));
        }
        Ok(())
    }
}

impl Template {
    /// Adds to the selector and the template the labels that Cluster API's defaulting webhook would. `own` is the label
    /// that selects only the children of the object that has this template.
    pub fn complete(&mut self, selector: &mut Selector, cluster: &str, own: (&str, &str), autoscaled: bool) {
        // An autoscaler counts every Machine that a node group's selector matches as a member of that group.
        let selects_whole_cluster =
            selector.match_expressions.is_empty() && selector.match_labels.keys().eq([names::CLUSTER_NAME]);
        let own = (selector.is_empty() || (autoscaled && selects_whole_cluster)).then_some(own);
        // Reapplying a manifest may have removed this label from the template while the selector has kept it.
        let kept =
            own.or(selector.match_labels.get_key_value(names::DEPLOYMENT_NAME).map(|(key, value)| (&**key, &**value)));
        let added: Labels = kept
            .into_iter()
            .chain([(names::CLUSTER_NAME, cluster)])
            .map(|(key, value)| (key.into(), names::label_value(value)))
            .collect();
        selector.match_labels.extend(added.clone());
        self.metadata.labels.extend(added);
    }

    /// Checks the selector and the references. Call it after [`Self::complete`] has added the default labels.
    pub fn ensure_usable(&self, selector: &Selector, own: (&str, &str), namespace: &str) -> Result<(), Invalid> {
        // An object that was copied from another may still have the other object's name in its selector.
        let key = own.0;
        let value = names::label_value(own.1);
        if selector.match_labels.get(key).is_some_and(|given| *given != value) {
            return Err(Invalid::new(
                format!("spec.selector.matchLabels[{key}]"),
                format!("must be {value}, or be left out"),
            ));
        }
        if !selector.matches(&self.metadata.labels) {
            return Err(Invalid::new("spec.selector", "must match spec.template.metadata.labels"));
        }
        self.spec.ensure_within("spec.template.spec", namespace)
    }

    /// `namings` are the values of `machineNaming` and `machineNamingStrategy`.
    pub(super) fn validate(&self, cluster: &str, namings: [Option<&Naming>; 2]) -> Result<(), Invalid> {
        validate_cluster_name(cluster)?;
        labels::validate_all("spec.template.metadata", &self.metadata.labels, &self.metadata.annotations)?;
        for (field, naming) in ["machineNaming", "machineNamingStrategy"].into_iter().zip(namings) {
            if let Some(template) = naming.and_then(|naming| naming.template.as_deref()) {
                Naming::validate(field, template)?;
            }
        }
        self.spec.validate("spec.template.spec", true)
    }
}

/// Returns the default replicas for an object that has none. `before` is the count that the object last had, if known.
pub fn default_replicas(annotations: &BTreeMap<String, String>, before: Option<u32>) -> Result<u32, Invalid> {
    // A pool that was scaled to zero through its maximum size stays at zero.
    let fallback = u32::from(annotations.get(MAX_SIZE).is_none_or(|max| max.trim() != "0"));
    Ok(match Sizes::annotated(annotations)? {
        // A pool above its maximum size is not cut down here: it shrinks only as its nodes become unneeded.
        Some(sizes) => before.unwrap_or(0).max(sizes.min),
        None => before.unwrap_or(fallback),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::api::autoscaler::names::MIN_SIZE;

    #[test]
    fn a_selector_is_completed_once_and_for_all() {
        let cluster = "cluster.x-k8s.io/cluster-name=c";
        let own = "cluster.x-k8s.io/deployment-name=d";
        for (given, autoscaled, expected) in [
            (json!({}), false, format!("{cluster},{own}")),
            (json!({"matchLabels": {names::CLUSTER_NAME: "c"}}), false, cluster.to_owned()),
            (json!({"matchLabels": {names::CLUSTER_NAME: "c"}}), true, format!("{cluster},{own}")),
            (json!({"matchExpressions": [{"key": "a", "operator": "DoesNotExist"}]}), true, format!("{cluster},!a")),
        ] {
            let mut selector: Selector = from_value(given).unwrap();
            for _ in 0..2 {
                let mut template = Template::default();
                template.complete(&mut selector, "c", (names::DEPLOYMENT_NAME, "d"), autoscaled);
                assert_eq!(
                    (selector.to_string(), template.ensure_usable(&selector, (names::DEPLOYMENT_NAME, "d"), "")),
                    (expected.clone(), Ok(()))
                );
            }
        }
    }

    #[test]
    fn a_pool_without_replicas_keeps_its_size() {
        let sizes = |min: &str, max: &str| [(MIN_SIZE.into(), min.into()), (MAX_SIZE.into(), max.into())].into();
        assert_eq!(
            [None, Some(0), Some(4), Some(9)].map(|before| default_replicas(&sizes("2", "5"), before).unwrap()),
            [2, 2, 4, 9]
        );
        assert_eq!(
            [None, Some(0), Some(4)].map(|before| default_replicas(&BTreeMap::new(), before).unwrap()),
            [1, 0, 4]
        );
        assert!(default_replicas(&sizes("two", "5"), Some(4)).is_err());
    }

    #[test]
    fn only_what_needs_a_new_machine_makes_a_new_set() {
        let identity = |version: &str, api_version: &str, name: &str| {
            let reference = json!({"apiVersion": api_version, "kind": "ATemplate", "name": name});
            from_value::<MachineSpec>(json!({"clusterName": "c", "version": version, "infrastructureRef": reference}))
                .unwrap()
                .identity()
        };
        assert_eq!(identity("1.2.3", "a.io/v1", "x"), r#"["v1.2.3",null,null,null,["a.io","ATemplate","x","","",""]]"#);
        assert_eq!(identity("1.2.3", "a.io/v1", "x"), identity("v1.2.3", "a.io/v2", "x"));
        assert_ne!(identity("1.2.3", "a.io/v1", "x"), identity("1.2.3", "a.io/v1", "y"));
    }

    #[test]
    fn timeouts_follow_in_the_templates_spelling_and_a_default_stays() {
        let spec = |mut fields: serde_json::Value| {
            json_patch::merge(&mut fields, &json!({"clusterName": "c", "infrastructureRef": {}}));
            from_value::<MachineSpec>(fields).unwrap()
        };
        let older = |timeout: &str| json!({"nodeDeletionTimeout": timeout});
        let newer = |seconds: u32| json!({"deletion": {"nodeDeletionTimeoutSeconds": seconds}});
        for (own, template, expected) in [
            (older("10s"), json!({}), older("10s")),
            (newer(10), json!({}), newer(10)),
            (older("1m"), json!({}), json!({})),
            (older("1m"), newer(60), older("1m")),
            (older("1m"), newer(0), newer(0)),
            (newer(10), older("1m"), older("1m")),
        ] {
            let mut own = spec(own);
            own.follow(&spec(template));
            assert_eq!(own, spec(expected));
        }
    }

    #[test]
    fn a_template_is_the_same_in_both_versions() {
        let identity = |key: &str, value: &str| {
            let reference = json!({key: value, "kind": "ATemplate", "name": "x"});
            from_value::<MachineSpec>(json!({"clusterName": "c", "infrastructureRef": reference})).unwrap().identity()
        };
        assert_eq!(identity("apiVersion", "a.io/v1"), identity("apiGroup", "a.io"));
    }
}
