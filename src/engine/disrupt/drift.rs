//! Whether a machine is still what its Provisioner would make.
//!
//! What the machine was made from is compared with what the user has written now, field by field. No default and no
//! hash of a whole spec takes part, so no new release can make a difference appear.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Spelling;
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
    /// The further fields whose change is drift, such as `expireAfter`. Each value has one canonical spelling.
    pub others: &'a BTreeMap<&'static str, String>,
    pub class_hash: &'a str,
    /// The image, if the driver names it.
    pub image: Option<&'a str>,
}

/// Says how a machine that was `made_from` a template, and has these `labels`, differs from what is `wanted` now.
pub fn of(
    wanted: Template,
    requirements: &[Requirement],
    made_from: Template,
    labels: &Labels,
    spelling: &Spelling,
) -> Option<Explanation> {
    let Spelling { pool, node_metadata, node_spec, has_node_class, .. } = *spelling;
    let kubelet = differing_keys(wanted.kubelet, made_from.kubelet);
    let fields = [
        (node_metadata, "labels", differing_keys(wanted.labels, made_from.labels)),
        (node_metadata, "annotations", differing_keys(wanted.annotations, made_from.annotations)),
        (node_spec, "taints", differing_taints(wanted.taints, made_from.taints)),
        (node_spec, "startupTaints", differing_taints(wanted.startup_taints, made_from.startup_taints)),
        (node_spec, "kubeletConfiguration", if has_node_class { String::new() } else { kubelet.clone() }),
    ];
    let changed = fields.iter().filter(|(.., keys)| !keys.is_empty());
    let changed = changed.map(|(parent, field, keys)| format!("{parent}.{field} ({keys})"));
    let others = wanted.others.iter().filter(|(field, value)| made_from.others.get(*field) != Some(value));
    let changed = changed.chain(others.map(|(field, _)| format!("{node_spec}.{field}"))).join(", ");
    let (by_pool, by_class) = if has_node_class {
        (Reason::NodePoolDrifted, Reason::NodeClassDrifted)
    } else {
        (Reason::ProvisionerDrifted, Reason::MachineClassDrifted)
    };
    if !changed.is_empty() {
        return Some(Explanation::new(by_pool, format!("Its {pool} has other {changed}")));
    }
    if let Some(unmet) = requirements.iter().find(|requirement| !holds(std::slice::from_ref(requirement), labels)) {
        return Some(Explanation::new(Reason::RequirementsDrifted, format!("It does not meet {unmet}")));
    }
    if !kubelet.is_empty() {
        return Some(Explanation::new(by_class, format!("Its NodeClass has other spec.kubelet ({kubelet})")));
    }
    if wanted.class_hash != made_from.class_hash {
        let message = if spelling.has_node_class {
            "Its NodeClass has another spec.openstack or spec.clusterAPI, or its MachineClass another provider, \
             providerSpec or secretRef.name"
        } else {
            "The MachineClass has another provider, providerSpec or secretRef.name"
        };
        return Some(Explanation::new(by_class, message));
    }
    let (new, old) = wanted.image.zip(made_from.image).filter(|(new, old)| new != old)?;
    Some(Explanation::new(Reason::ImageDrifted, format!("It has the image {old}, and new machines get {new}")))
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
            others: &BTreeMap::new(),
            class_hash: "1",
            image: Some("old"),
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
            assert_eq!(of(wanted, &[], made_from, &team, &Spelling::PROVISIONER), expected);
        }
        let reason = |wanted, requirements: &[Requirement]| {
            of(wanted, requirements, made_from, &team, &Spelling::PROVISIONER).map(|drift| drift.reason)
        };
        assert_eq!(reason(made_from, &[Requirement::equal("team", "a")]), None);
        assert_eq!(reason(made_from, &[Requirement::equal("team", "b")]), Some(Reason::RequirementsDrifted));
        assert_eq!(reason(Template { class_hash: "2", ..made_from }, &[]), Some(Reason::MachineClassDrifted));

        let expiry = BTreeMap::from([("expireAfter", "1h0m0s".to_owned())]);
        for (wanted, expected) in [
            (Template { others: &expiry, ..made_from }, Some(Reason::NodePoolDrifted)),
            (Template { labels: &none, ..made_from }, Some(Reason::NodePoolDrifted)),
            (Template { kubelet: &max_pods, ..made_from }, Some(Reason::NodeClassDrifted)),
            (Template { class_hash: "2", ..made_from }, Some(Reason::NodeClassDrifted)),
            (Template { image: Some("new"), ..made_from }, Some(Reason::ImageDrifted)),
            (Template { image: None, ..made_from }, None),
        ] {
            let drift = of(wanted, &[], made_from, &team, &Spelling::NODE_POOL);
            assert_eq!(drift.map(|drift| drift.reason), expected, "{wanted:?}");
        }
    }
}
