//! The labels, annotations and taints that Gardener's API puts on a Node.

use engine::lifecycle::node::{NodeSettings, Taint};
use machinist::api::gardener::{Machine, Phase, names};
use machinist::api::labels;
use machinist::cluster::Stored;

use crate::controllers::machine::{Role, remember_template};

/// Adds to what is `wanted` on the `node`, and returns what is ours to remove.
pub fn mark(machine: &Stored<Machine>, role: Role, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
    let template = machine.spec.as_ref().ok().and_then(|spec| spec.node_template.clone()).unwrap_or_default();
    let mut ours = remember_template(&template, node, wanted);
    if labels::is_value(machine.name()) {
        wanted.labels.insert(names::MACHINE_NAME.into(), machine.name().into());
    }
    ours.annotations.insert(names::NOT_MANAGED.into(), String::new());
    if role.candidate {
        wanted.labels.insert(names::CANDIDATE_FOR_UPDATE.into(), "true".into());
    }

    // A user's own annotation must outlast ours.
    let preserved = super::preserve::expiry(machine).is_some();
    let has = |key| node.annotations.get(key).is_some_and(|value| value == "true");
    if has(names::SCALE_DOWN_DISABLED_BY_US) || !has(names::SCALE_DOWN_DISABLED) {
        let both =
            [names::SCALE_DOWN_DISABLED, names::SCALE_DOWN_DISABLED_BY_US].map(|key| (key.into(), "true".into()));
        if role.pinned || preserved {
            wanted.annotations.extend(both);
        } else if has(names::SCALE_DOWN_DISABLED_BY_US) {
            ours.annotations.extend(both);
        }
    }

    for (taint, applies) in [
        (Taint::new(names::PREFER_NO_SCHEDULE, "True", "PreferNoSchedule"), role.outdated),
        (Taint::new(names::PRESERVED, "", "NoSchedule"), preserved && *machine.status.phase() == Phase::Failed),
    ] {
        if applies { &mut wanted.taints } else { &mut ours.taints }.push(taint);
    }
    ours
}
