//! Choosing nodes by their labels and taints, and pods by their labels and namespaces.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use serde::Serialize;

use super::problem::{InstanceType, Offering, Pool};
use crate::lifecycle::node::Taint;

pub type Labels = BTreeMap<String, String>;

pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// The key that stands for a node's name in a [`Requirement`]. No label can have this key.
pub const NODE_NAME: &str = "the Node's name";
/// The key of a label that only a planned or starting node has. Such a node lacks what its agents will add later.
pub const NOT_UP_YET: &str = "a node that is not up yet";
/// The name and host name of a node that is only planned. No requirement lists such a value.
const UNNAMED: &str = "(new)";
pub const PREFER_NO_SCHEDULE: &str = "PreferNoSchedule";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    Gt(i64),
    Lt(i64),
    Gte(i64),
    Lte(i64),
}

impl Test {
    pub fn passes(&self, value: Option<&str>) -> bool {
        let listed = |values: &[String]| values.iter().any(|listed| Some(listed.as_str()) == value);
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => listed(values),
            Self::NotIn(values) => !listed(values),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::Gt(bound) => number().is_some_and(|number| number > *bound),
            Self::Lt(bound) => number().is_some_and(|number| number < *bound),
            Self::Gte(bound) => number().is_some_and(|number| number >= *bound),
            Self::Lte(bound) => number().is_some_and(|number| number <= *bound),
        }
    }
}

/// Returns values of one label that pass all `tests`. With an `In` test, these are all of its values that pass.
/// Otherwise there is at most one: `None`, which leaves the label out, or a made-up number.
pub fn solutions(tests: &[&Test]) -> Vec<Option<String>> {
    let passes = |value: &Option<String>| tests.iter().all(|test| test.passes(value.as_deref()));
    let mut lowest = 0i64;
    let mut excluded = 0;
    for test in tests {
        match test {
            Test::In(values) => return values.iter().cloned().map(Some).filter(passes).collect(),
            Test::NotIn(values) => excluded += values.len(),
            Test::Gt(bound) => lowest = lowest.max(bound.saturating_add(1)),
            Test::Gte(bound) => lowest = lowest.max(*bound),
            _ => {}
        }
    }
    let numbers = (lowest..=i64::MAX).take(excluded + 1).map(|number| Some(number.to_string()));
    std::iter::once(None).chain(numbers).find(passes).into_iter().collect()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Requirement {
    pub key: String,
    pub test: Test,
}

impl Requirement {
    pub fn new(key: &str, test: Test) -> Self {
        Self { key: key.into(), test }
    }

    pub fn equal(key: &str, value: &str) -> Self {
        Self::new(key, Test::In(vec![value.into()]))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.test {
            Test::In(values) => write!(f, "{key} In [{}]", values.join(", ")),
            Test::NotIn(values) => write!(f, "{key} NotIn [{}]", values.join(", ")),
            Test::Exists => write!(f, "{key} Exists"),
            Test::DoesNotExist => write!(f, "{key} DoesNotExist"),
            Test::Gt(bound) => write!(f, "{key} Gt {bound}"),
            Test::Lt(bound) => write!(f, "{key} Lt {bound}"),
            Test::Gte(bound) => write!(f, "{key} Gte {bound}"),
            Test::Lte(bound) => write!(f, "{key} Lte {bound}"),
        }
    }
}

/// Requirements that must all hold.
pub type Term = Vec<Requirement>;

pub fn holds(term: &[Requirement], labels: &Labels) -> bool {
    term.iter().all(|Requirement { key, test }| test.passes(labels.get(key).map(String::as_str)))
}

/// A pod's toleration. A field that is `None` or empty matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Toleration {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        (self.key.is_empty() || self.key == taint.key)
            && self.value.as_ref().is_none_or(|value| *value == taint.value)
            && (self.effect.is_empty() || self.effect == taint.effect)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct PodSelector {
    /// The label selector. `None` selects no pod.
    pub labels: Option<Term>,
    pub namespaces: Vec<String>,
    /// Selects further namespaces by their labels.
    pub namespace_labels: Option<Term>,
}

impl PodSelector {
    pub(super) fn selects(&self, labels: &Labels, namespace: &str, namespace_labels: &Labels) -> bool {
        let by_label = || self.namespace_labels.as_ref().is_some_and(|term| holds(term, namespace_labels));
        (self.namespaces.iter().any(|listed| listed == namespace) || by_label())
            && self.labels.as_ref().is_some_and(|term| holds(term, labels))
    }
}

/// The name, labels and taints of an existing or planned node.
#[derive(Clone)]
pub(super) struct NodeAttributes<'a> {
    /// The node's name, or `None` for a planned node.
    pub name: Option<&'a str>,
    /// The node's labels. The first layer that has a key wins.
    pub layers: [&'a Labels; 3],
    pub chosen: Option<Rc<Labels>>,
    pub taints: &'a [Taint],
}

impl<'a> NodeAttributes<'a> {
    pub fn planned(
        pool: &'a Pool,
        instance_type: &'a InstanceType,
        offering: &'a Offering,
        chosen: Option<Rc<Labels>>,
    ) -> Self {
        Self {
            name: None,
            layers: [&offering.labels, &instance_type.labels, &pool.labels],
            chosen,
            taints: &pool.taints,
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        let found = self.layers.into_iter().chain(self.chosen.as_deref()).find_map(|layer| layer.get(key));
        found.map(String::as_str).or(match key {
            NODE_NAME => self.name.or(Some(UNNAMED)),
            HOSTNAME | NOT_UP_YET if self.name.is_none() => Some(UNNAMED),
            _ => None,
        })
    }

    pub fn meets(&self, requirement: &Requirement) -> bool {
        requirement.test.passes(self.label(&requirement.key))
    }
}

/// The constraints on a node that do not depend on its pods: node affinity and taints.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct NodeFilter<'a> {
    /// Lists of node selector terms. One term of each list must match.
    pub term_lists: Vec<&'a [Term]>,
    /// The label keys that the node must have.
    pub keys: Vec<&'a str>,
    /// The pod's tolerations, or `None` if taints are ignored.
    pub tolerations: Option<&'a [Toleration]>,
    pub respects_soft_taints: bool,
}

impl NodeFilter<'_> {
    pub fn admits(&self, attributes: &NodeAttributes) -> bool {
        self.untolerated(attributes.taints).is_none()
            && self
                .term_lists
                .iter()
                .all(|terms| terms.iter().any(|term| term.iter().all(|each| attributes.meets(each))))
            && self.keys.iter().all(|key| attributes.label(key).is_some())
    }

    pub fn untolerated<'t>(&self, taints: &'t [Taint]) -> Option<&'t Taint> {
        let tolerations = self.tolerations?;
        let mut relevant =
            taints.iter().filter(|taint| self.respects_soft_taints || taint.effect != PREFER_NO_SCHEDULE);
        relevant.find(|taint| !tolerations.iter().any(|toleration| toleration.tolerates(taint)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_found_that_passes_every_test() {
        let list = |values: &[&str]| values.iter().map(|&value| value.to_owned()).collect::<Vec<_>>();
        for (tests, expected) in [
            (vec![Test::In(list(&["a", "b", "c"])), Test::NotIn(list(&["b"]))], vec![Some("a"), Some("c")]),
            (vec![Test::NotIn(list(&["a"]))], vec![None]),
            (vec![Test::Exists, Test::NotIn(list(&["0", "1"]))], vec![Some("2")]),
            (vec![Test::Gt(4), Test::Lt(6)], vec![Some("5")]),
            (vec![Test::Gt(4), Test::Lt(5)], vec![]),
            (vec![Test::Gt(i64::MAX)], vec![]),
            (vec![Test::Gt(4), Test::In(list(&["x", "4", "7"]))], vec![Some("7")]),
            (vec![Test::Exists, Test::DoesNotExist], vec![]),
        ] {
            let found = solutions(&tests.iter().collect::<Vec<_>>());
            assert_eq!(found.iter().map(Option::as_deref).collect::<Vec<_>>(), expected, "{tests:?}");
        }
    }
}
