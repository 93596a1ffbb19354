//! The labels, annotations and taints that Cluster API puts on a Node.

use engine::lifecycle::node::{Entries, NodeSettings, Taint};
use machinist::api::cluster_api::{Machine, names};
use machinist::cluster::Stored;

use super::blueprint;
use crate::controllers::machine::{Role, remember_template};

/// Adds to what is `wanted` on the `node`, and returns what is ours to remove.
pub fn mark(machine: &Stored<Machine>, role: Role, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
    let mut ours = blueprint(machine)
        .map(|blueprint| remember_template(&blueprint.node_template, node, wanted))
        .unwrap_or_default();
    let synced = |entries: &Entries, reaches: fn(&str) -> bool| -> Entries {
        entries.iter().filter(|(key, _)| reaches(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
    };
    let (labels, annotations) =
        (synced(&machine.labels, names::is_node_label), synced(&machine.annotations, names::is_node_annotation));
    let listed = |record| {
        node.annotations.get(record).into_iter().flat_map(|list| list.split(',')).map(|key| (key.into(), String::new()))
    };
    ours.labels.extend(listed(names::LABELS_FROM_MACHINE));
    ours.annotations.extend(listed(names::ANNOTATIONS_FROM_MACHINE));

    let list = |entries: &Entries| Some(entries.keys().cloned().collect::<Vec<_>>().join(","));
    let (owner, key) = (machine.controller(), machine.key());
    for (annotation, value) in [
        (names::LABELS_FROM_MACHINE, list(&labels)),
        (names::ANNOTATIONS_FROM_MACHINE, list(&annotations)),
        (names::CLUSTER_NAME, machine.spec.as_ref().ok().map(|spec| spec.cluster_name.clone())),
        (names::CLUSTER_NAMESPACE, Some(key.namespace.to_string())),
        (names::MACHINE, Some(key.name.to_string())),
        (names::OWNER_KIND, owner.map(|owner| owner.kind.clone())),
        (names::OWNER_NAME, owner.map(|owner| owner.name.clone())),
    ] {
        ours.annotations.insert(annotation.into(), String::new());
        wanted.annotations.extend(value.map(|value| (annotation.into(), value)));
    }
    wanted.labels.extend(labels);
    wanted.annotations.extend(annotations);

    // It keeps pods away until the labels are there.
    ours.taints.push(Taint::new(names::UNINITIALIZED, "", "NoSchedule"));
    if role.outdated { &mut wanted.taints } else { &mut ours.taints }.push(Taint::new(
        names::OUTDATED,
        "",
        "PreferNoSchedule",
    ));
    ours
}
