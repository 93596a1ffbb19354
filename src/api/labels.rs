//! Labels: the well-known ones, their syntax, and selecting by them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Invalid;

pub type Labels = BTreeMap<String, String>;

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const REGION: &str = "topology.kubernetes.io/region";
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const ARCHITECTURE: &str = "kubernetes.io/arch";
pub const OS: &str = "kubernetes.io/os";
/// The label by which each ReplicaSet of a Deployment tells its own pods.
pub const POD_TEMPLATE_HASH: &str = "pod-template-hash";
/// The annotation that `kubectl rollout restart` writes into a template.
pub const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// The deprecated label keys, each with the key that replaces it.
pub const ALIASES: [(&str, &str); 5] = [
    ("failure-domain.beta.kubernetes.io/zone", ZONE),
    ("failure-domain.beta.kubernetes.io/region", REGION),
    ("beta.kubernetes.io/instance-type", INSTANCE_TYPE),
    ("beta.kubernetes.io/arch", ARCHITECTURE),
    ("beta.kubernetes.io/os", OS),
];
/// The taint that a Node has until the cloud provider has set it up.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The pattern of an object's name in a CRD.
pub const DOMAIN_PATTERN: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

/// Validates a reference to another object.
pub fn validate_reference(field: &str, namespace: Option<&str>, name: &str) -> Result<(), Invalid> {
    if namespace.into_iter().chain([name]).all(is_domain) {
        return Ok(());
    }
    Err(Invalid::new(field, "the namespace and the name must be of a-z, 0-9, '-' and '.'"))
}

pub fn unaliased(key: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == key).map_or(key, |(_, current)| current)
}

/// Whether a kubelet may register its Node with this label. A kubelet refuses to start with any other label.
pub fn is_for_kubelets(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let within = |parent: &str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    ALIASES.iter().any(|(_, known)| *known == unaliased(key))
        || within("kubelet.kubernetes.io")
        || within("node.kubernetes.io")
        || !(within("kubernetes.io") || within("k8s.io"))
}

pub fn is_value(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    let well_formed = text.starts_with(is_edge) && text.ends_with(is_edge);
    text.is_empty() || (text.len() <= 63 && well_formed && text.chars().all(|c| is_edge(c) || "-_.".contains(c)))
}

/// Whether the text is a DNS subdomain, as a Node's name and the prefix of a label key must be.
pub fn is_domain(text: &str) -> bool {
    static DOMAIN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$").expect("the pattern is valid")
    });
    text.len() <= 253 && DOMAIN.is_match(text)
}

fn is_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_domain) && !name.is_empty() && is_value(name)
}

/// Checks one label or taint, as the API server will when it is put on an object.
pub fn validate(field: &str, key: &str, value: &str) -> Result<(), Invalid> {
    let rule = "up to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";
    if !is_key(key) {
        Err(Invalid::new(field, format!("the key {key:?} must be {rule}, after an optional domain and '/'")))
    } else if !is_value(value) {
        Err(Invalid::new(field, format!("the value {value:?} of {key} must be {rule}")))
    } else {
        Ok(())
    }
}

/// Checks the labels and the annotations' keys of the metadata at `field`.
pub fn validate_all(field: &str, labels: &Labels, annotations: &BTreeMap<String, String>) -> Result<(), Invalid> {
    for (key, value) in labels {
        validate(&format!("{field}.labels"), key, value)?;
    }
    for key in annotations.keys() {
        validate(&format!("{field}.annotations"), &key.to_lowercase(), "")?;
    }
    Ok(())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct Selector {
    /// Labels that must all be present, with these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    pub match_labels: Labels,
    /// Further requirements, which must all hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "atomic"))]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct Requirement {
    /// The label to look at.
    #[schemars(length(max = 317))]
    pub key: String,
    /// In and NotIn compare the label with the values; Exists and DoesNotExist take none.
    pub operator: Operator,
    /// The values for In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 63)), extend("x-kubernetes-list-type" = "atomic"))]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    pub fn uses(&self, key: &str) -> bool {
        self.match_labels.contains_key(key) || self.match_expressions.iter().any(|requirement| requirement.key == key)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        let holds = |requirement: &Requirement| {
            let value = labels.get(&requirement.key);
            let listed = value.is_some_and(|value| requirement.values.contains(value));
            match requirement.operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}

/// Formats the selector in the syntax of kubectl's `--selector`.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requirement = |Requirement { key, operator, values }: &Requirement| match operator {
            Operator::In => format!("{key} in ({})", values.join(",")),
            Operator::NotIn => format!("{key} notin ({})", values.join(",")),
            Operator::Exists => key.clone(),
            Operator::DoesNotExist => format!("!{key}"),
        };
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        f.write_str(&labels.chain(self.match_expressions.iter().map(requirement)).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn label_syntax_is_the_api_servers() {
        for (key, value) in [("a", ""), ("example.com/A_b", "x.Y-1")] {
            assert_eq!(validate("f", key, value), Ok(()));
        }
        for (key, value) in [("", "a"), ("a/", ""), ("A.com/a", ""), ("a/b/c", ""), ("a", "b c"), ("a", "-b")] {
            assert!(validate("f", key, value).is_err(), "{key}={value}");
        }
    }

    #[test]
    fn every_operator_selects() {
        let labels = Labels::from([("tier".into(), "web".into())]);
        for (key, operator, selected) in [
            ("tier", "In", true),
            ("other", "In", false),
            ("tier", "NotIn", false),
            ("other", "NotIn", true),
            ("tier", "Exists", true),
            ("tier", "DoesNotExist", false),
        ] {
            let selector = json!({"matchExpressions": [{"key": key, "operator": operator, "values": ["web"]}]});
            assert_eq!(from_value::<Selector>(selector).unwrap().matches(&labels), selected, "{key} {operator}");
        }
    }
}
