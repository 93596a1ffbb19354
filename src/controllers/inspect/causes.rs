//! Which fields bring a change about, and which edits do less than one might think.

use std::collections::{BTreeSet, HashSet};

use engine::rollout::sizes;
use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::api::gardener::names::ROLL_ON_CLASS_EDIT;
use machinist::cluster::{Key, patch};
use serde_json::Value;

use super::Change;
use super::model::{Deployment, Set};

pub fn unknown_types(change: &Change) -> impl Iterator<Item = String> {
    let unknown =
        change.new_machines.iter().filter(|new| new.shape.price.is_none() && !new.shape.instance_type.is_empty());
    unknown.map(|new| format!("{} asks for {}, which is not on offer.", change.object, new.shape))
}

/// A warning of what one might expect to be rolled, and is not.
pub fn kept_back(deployment: &Deployment, change: Option<&Change>, edited: &BTreeSet<Key>) -> Option<String> {
    let subject = &deployment.subject;
    let going: HashSet<&str> =
        change.iter().flat_map(|change| change.replaced.iter().chain(&change.removed)).map(String::as_str).collect();
    let staying = deployment
        .machines()
        .map(|(machine, _)| machine)
        .filter(|machine| !machine.deleted && !going.contains(&*machine.subject.key.name));
    let classes = staying
        .clone()
        .filter_map(|machine| machine.class.as_ref())
        .filter(|class| edited.contains(class))
        .map(|class| &class.name)
        .collect_vec();
    let remedy = match subject.api {
        Some(Api::Gardener) => format!("Annotate it {ROLL_ON_CLASS_EDIT}=true, or run `machinist rollout restart`"),
        _ => "Run `machinist rollout restart` afterwards".into(),
    };
    let ailing = staying.filter(|machine| machine.stage.is_ailing()).count();
    match (classes.first(), change, deployment.pool().sizes().wait) {
        (Some(class), ..) => Some(format!(
            "The edit of MachineClass {class} will not roll the {} machines of {subject}. {remedy}.",
            classes.len()
        )),
        _ if deployment.outdated_by_class > 0 && going.is_empty() => Some(format!(
            "{} machines of {subject} predate an edit of their class, and stay. {remedy}.",
            deployment.outdated_by_class
        )),
        (
            _,
            None,
            Some(
                wait @ (sizes::Wait::Paused
                | sizes::Wait::Deletions(_)
                | sizes::Wait::Updates { .. }
                | sizes::Wait::Obstacle(_)),
            ),
        ) if deployment.current().is_none_or(|current| current.machines.len() < deployment.machines().count()) => {
            Some(format!("{subject} has old machines, but {wait}."))
        }
        _ => {
            (ailing > 0).then(|| format!("{ailing} machines of {subject} are unhealthy, and healing may replace them."))
        }
    }
}

/// The fields in which the deployment differs from the set: those that take new machines, and the others.
pub fn differences(deployment: &Deployment, set: &Set) -> (Vec<String>, Vec<String>) {
    let (mut leaves, identity) = (Vec::new(), (deployment.identity)(&set.template));
    flatten(
        Vec::new(),
        patch::between(&set.template, &deployment.template).unwrap_or(serde_json::json!({})),
        &mut leaves,
    );
    let (mut replacing, others): (Vec<_>, Vec<_>) = leaves.into_iter().partition_map(|(path, new)| {
        let old = path.iter().fold(&set.template, |value, field| &value[field]);
        let mut edited = set.template.clone();
        json_patch::merge(
            &mut edited,
            &path.iter().rfold(new.clone(), |inner, field| serde_json::json!({field: inner})),
        );
        let field = path
            .iter()
            .map(|field| if field.contains(['.', '/']) { format!("[{field}]") } else { format!(".{field}") })
            .join("");
        let text = match [old, &new].map(spell) {
            [Some(old), Some(new)] => format!("spec.template{field}: {old} → {new}"),
            _ => format!("spec.template{field}"),
        };
        if (deployment.identity)(&edited) == identity {
            itertools::Either::Right(text)
        } else {
            itertools::Either::Left(text)
        }
    });
    if let Some(class) = &set.predates {
        replacing.push(format!("an edit of MachineClass {class}"));
    } else if replacing.is_empty() {
        replacing.push(if deployment.subject.api == Some(Api::ClusterApi) {
            "spec.rolloutAfter".into()
        } else {
            format!("the surplus {}", set.subject)
        });
    }
    (replacing, others)
}

fn flatten(path: Vec<String>, value: Value, leaves: &mut Vec<(Vec<String>, Value)>) {
    match value {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(field, inner)| flatten([&path[..], &[field]].concat(), inner, leaves));
        }
        leaf => leaves.push((path, leaf)),
    }
}

/// `None` for what is too large to show.
fn spell(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some("(none)".into()),
        Value::String(text) => Some(text.clone()).filter(|text| text.len() <= 80),
        Value::Array(_) | Value::Object(_) => None,
        other => Some(other.to_string()),
    }
}
