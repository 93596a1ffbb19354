//! Whether a machine is still what its Provisioner would make.
//!
//! What the machine was made from is compared with what the user has written now, field by field. No default and no
//! hash of a whole spec takes part, so no new release can make a difference appear.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::lifecycle::node::Taint;
use crate::schedule::selection::{Labels, Requirement, holds};
use crate::{Explanation, Reason};

/// The fields of a Provisioner that a running machine cannot follow.
#[derive(Clone, Copy, Debug)]
pub struct Template<'a> {
    pub labels: &'a Labels,
    pub annotations: &'a Labels,
    pub taints: &'a [Taint],
    pub startup_taints: &'a [Taint],
    /// The kubelet's settings, each in one canonical spelling.
    pub kubelet: &'a BTreeMap<String, String>,
    pub class_hash: &'a str,
}

/// Says how a machine that was `made_from` a template, and has these `labels`, differs from what is `wanted` now.
pub fn of(wanted: Template, requirements: &[Requirement], made_from: Template, labels: &Labels) -> Option<Explanation> {
    let fields = [
        ("labels", differing_keys(wanted.labels, made_from.labels)),
        ("annotations", differing_keys(wanted.annotations, made_from.annotations)),
        ("taints", differing_taints(wanted.taints, made_from.taints)),
        ("startupTaints", differing_taints(wanted.startup_taints, made_from.startup_taints)),
        ("kubeletConfiguration", differing_keys(wanted.kubelet, made_from.kubelet)),
    ];
    let changed = fields.iter().filter(|(_, keys)| !keys.is_empty());
    let changed = changed.map(|(field, keys)| format!("spec.{field} ({keys})")).join(", ");
    if !changed.is_empty() {
        return Some(Explanation::new(Reason::ProvisionerDrifted, format!("Its Provisioner has other {changed}")));
    }
    if let Some(unmet) = requirements.iter().find(|requirement| !holds(std::slice::from_ref(requirement), labels)) {
        return Some(Explanation::new(Reason::RequirementsDrifted, format!("It does not meet {unmet}")));
    }
    let message = "The MachineClass has another provider, providerSpec or secretRef.name";
    (wanted.class_hash != made_from.class_hash).then(|| Explanation::new(Reason::MachineClassDrifted, message))
}

fn differing_keys<T: PartialEq>(one: &BTreeMap<String, T>, other: &BTreeMap<String, T>) -> String {
    one.keys().chain(other.keys()).filter(|key| one.get(*key) != other.get(*key)).unique().join(", ")
}

fn differing_taints(one: &[Taint], other: &[Taint]) -> String {
    let by_text = |taints: &[Taint]| taints.iter().map(|taint| (taint.to_string(), true)).collect();
    differing_keys::<bool>(&by_text(one), &by_text(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(entries: &[(&str, &str)]) -> Labels {
        entries.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
    }

    #[test]
    fn each_field_that_a_machine_cannot_follow_is_drift() {
        let none = Labels::new();
        let team = labels(&[("team", "a")]);
        let other_team = labels(&[("team", "b")]);
        let max_pods = labels(&[("maxPods", "20")]);
        let taints = [Taint::new("a", "", "NoSchedule"), Taint::new("b", "", "NoSchedule")];
        let reordered = [taints[1].clone(), taints[0].clone()];
        let made_from = Template {
            labels: &team,
            annotations: &none,
            taints: &taints,
            startup_taints: &[],
            kubelet: &none,
            class_hash: "1",
        };
        let edited =
            |fields| Some(Explanation::new(Reason::ProvisionerDrifted, format!("Its Provisioner has other {fields}")));
        for (wanted, expected) in [
            (made_from, None),
            (Template { taints: &reordered, ..made_from }, None),
            (Template { labels: &other_team, ..made_from }, edited("spec.labels (team)")),
            (
                Template { labels: &none, annotations: &team, ..made_from },
                edited("spec.labels (team), spec.annotations (team)"),
            ),
            (Template { taints: &taints[..1], ..made_from }, edited("spec.taints (b:NoSchedule)")),
            (Template { startup_taints: &taints[..1], ..made_from }, edited("spec.startupTaints (a:NoSchedule)")),
            (
                Template { kubelet: &max_pods, class_hash: "2", ..made_from },
                edited("spec.kubeletConfiguration (maxPods)"),
            ),
        ] {
            assert_eq!(of(wanted, &[], made_from, &team), expected);
        }
        let reason =
            |wanted, requirements: &[Requirement]| of(wanted, requirements, made_from, &team).map(|drift| drift.reason);
        assert_eq!(reason(made_from, &[Requirement::equal("team", "a")]), None);
        assert_eq!(reason(made_from, &[Requirement::equal("team", "b")]), Some(Reason::RequirementsDrifted));
        assert_eq!(reason(Template { class_hash: "2", ..made_from }, &[]), Some(Reason::MachineClassDrifted));
    }
}
