//! Which fields of a deployment's template bring a change about.

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::cluster::patch;
use serde_json::{Value, json};

use crate::inspect::views::{DeploymentView, SetPart};

/// A value that is longer than this is not shown.
const MAX_VALUE_LENGTH: usize = 80;

/// The fields in which a deployment differs from one of its sets, each with its old and its new value.
#[derive(Default)]
pub struct Differences {
    /// These take new machines. There is always one, since something has made an old set old.
    pub replacing: Vec<String>,
    pub in_place: Vec<String>,
}

impl Differences {
    pub fn between(set: &SetPart, deployment: &DeploymentView) -> Self {
        let identity =
            |template: &Value| deployment.deployment.read_template(template).map(|template| template.identity);
        let mut leaves = Vec::new();
        if let Some(changed) = patch::between(&set.template, &deployment.template) {
            flatten(&[], changed, &mut leaves);
        }
        let mut differences = Self::default();
        for (path, new) in leaves {
            // A field takes new machines if changing it alone changes the template's identity.
            let mut edited = set.template.clone();
            json_patch::merge(&mut edited, &path.iter().rfold(new.clone(), |inner, field| json!({field: inner})));
            let old = path.iter().fold(&set.template, |value, field| &value[field]);
            if identity(&edited) == identity(&set.template) {
                differences.in_place.push(describe(&path, old, &new));
            } else {
                differences.replacing.push(describe(&path, old, &new));
            }
        }
        if let Some(class) = &set.predates {
            differences.replacing.push(format!("an edit of MachineClass {class}"));
        } else if set.is_restarted {
            differences.replacing.push(format!("the annotation {}", machinist::api::names::RESTART));
        } else if differences.replacing.is_empty() {
            let is_restarted = deployment.subject.api == Some(Api::ClusterApi);
            differences.replacing.push(if is_restarted {
                "spec.rollout.after".into()
            } else {
                format!("the surplus {}", set.subject)
            });
        }
        differences
    }
}

fn flatten(path: &[String], value: Value, leaves: &mut Vec<(Vec<String>, Value)>) {
    match value {
        Value::Object(fields) => {
            for (field, inner) in fields {
                flatten(&[path, &[field]].concat(), inner, leaves);
            }
        }
        leaf => leaves.push((path.to_vec(), leaf)),
    }
}

fn describe(path: &[String], old: &Value, new: &Value) -> String {
    let field = path
        .iter()
        .map(|field| if field.contains(['.', '/']) { format!("[{field}]") } else { format!(".{field}") })
        .join("");
    match (short_text(old), short_text(new)) {
        (Some(old), Some(new)) => format!("spec.template{field}: {old} → {new}"),
        _ => format!("spec.template{field}"),
    }
}

/// Returns `None` for a value that is too large to show.
fn short_text(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some("(none)".into()),
        Value::String(text) => (text.len() <= MAX_VALUE_LENGTH).then(|| text.clone()),
        Value::Array(_) | Value::Object(_) => None,
        other => Some(other.to_string()),
    }
}
