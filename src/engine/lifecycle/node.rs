//! Keeps a Node in sync with its machine's template, without touching what others have put on the Node.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A new node has this long to lose the taints, and to get the labels, that its agents see to.
pub const SETTLE_TIME: Duration = Duration::from_secs(60);

pub type Entries = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Taint {
    pub fn new(key: &str, value: &str, effect: &str) -> Self {
        Self { key: key.into(), value: value.into(), effect: effect.into() }
    }

    /// Whether the two taints have the same key and effect. A Node can have only one such taint.
    pub fn same_slot(&self, other: &Self) -> bool {
        self.key == other.key && self.effect == other.effect
    }
}

/// Formats the taint as `key=value:effect`, the syntax of kubectl and the kubelet.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, effect } = self;
        write!(f, "{key}{}{value}:{effect}", if value.is_empty() { "" } else { "=" })
    }
}

/// The parts of a Node that a template can set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeSettings {
    pub labels: Entries,
    pub annotations: Entries,
    pub taints: Vec<Taint>,
    pub unschedulable: bool,
}

impl NodeSettings {
    /// Returns the Node's settings with `template` applied. Only what the `previous` template set is ever removed. A
    /// `fallback` label is added only where the key is otherwise missing.
    #[must_use]
    pub fn following(&self, template: &Self, previous: &Self, fallback: &Entries) -> Self {
        let overlay = |part: fn(&Self) -> &Entries| -> Entries {
            let others = part(self).iter().filter(|(key, _)| !part(previous).contains_key(*key));
            others.chain(part(template)).map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        let mut labels = fallback.clone();
        labels.extend(overlay(|settings| &settings.labels));

        // Taints keep their order, because a reordered list would cause a needless write.
        let listed = |list: &Self, taint: &Taint| list.taints.iter().any(|other| other.same_slot(taint));
        let mut taints = self.taints.clone();
        taints.retain(|taint| listed(template, taint) || !listed(previous, taint));
        for wanted in &template.taints {
            match taints.iter_mut().find(|taint| taint.same_slot(wanted)) {
                Some(taint) => taint.clone_from(wanted),
                None => taints.push(wanted.clone()),
            }
        }

        Self {
            labels,
            annotations: overlay(|settings| &settings.annotations),
            taints,
            unschedulable: template.unschedulable || (self.unschedulable && !previous.unschedulable),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(entries: &[(&str, &str)]) -> NodeSettings {
        let map: Entries = entries.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let taint = |&(key, value): &(&str, &str)| Taint { key: key.into(), value: value.into(), effect: "E".into() };
        let taints = entries.iter().map(taint).collect();
        NodeSettings { labels: map.clone(), annotations: map, taints, unschedulable: false }
    }

    #[test]
    fn drift_is_undone_and_only_our_own_entries_are_removed() {
        let node = settings(&[("theirs", "1"), ("drifted", "x"), ("dropped", "1")]);
        let previous = settings(&[("drifted", "1"), ("dropped", "1")]);
        let template = settings(&[("added", "1"), ("drifted", "1")]);
        let after = node.following(&template, &previous, &Entries::new());
        assert_eq!(after, settings(&[("theirs", "1"), ("drifted", "1"), ("added", "1")]));
        assert_eq!(after.following(&template, &template, &Entries::new()), after);
    }

    #[test]
    fn fallback_labels_only_fill_gaps() {
        let none = NodeSettings::default();
        let fallback = settings(&[("zone", "ours"), ("region", "ours")]).labels;
        let labels = settings(&[("zone", "theirs")]).following(&none, &none, &fallback).labels;
        assert_eq!(labels, settings(&[("zone", "theirs"), ("region", "ours")]).labels);
    }

    #[test]
    fn a_cordon_is_lifted_only_if_the_template_made_it() {
        let cordon = |unschedulable| NodeSettings { unschedulable, ..Default::default() };
        for (node, template, previous, after) in
            [(false, true, true, true), (true, false, true, false), (true, false, false, true)]
        {
            assert_eq!(cordon(node).following(&cordon(template), &cordon(previous), &Entries::new()), cordon(after));
        }
    }
}
