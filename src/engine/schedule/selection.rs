//! Choosing nodes by their labels and taints, and pods by their labels and namespaces.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use super::problem::{InstanceType, Offering, Pool};
use crate::lifecycle::node::Taint;

pub type Labels = BTreeMap<String, String>;

pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// Stands for a node's name in a [`Requirement`]. No label has such a key.
pub const NODE_NAME: &str = "the Node's name";
/// The name and host name of a node that is only planned. No requirement lists such a value.
const UNNAMED: &str = "(new)";
pub(super) const SOFT: &str = "PreferNoSchedule";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    Gt(i64),
    Lt(i64),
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
        }
    }
}

/// The ways to pass all of the tests with one label: each listed value that does, or else one that is made up, where
/// `None` is to leave the label out.
pub fn solutions(tests: &[&Test]) -> Vec<Option<String>> {
    let passes = |value: &Option<String>| tests.iter().all(|test| test.passes(value.as_deref()));
    let (mut least, mut excluded) = (0i64, 0);
    for test in tests {
        match test {
            Test::In(values) => return values.iter().cloned().map(Some).filter(passes).collect(),
            Test::NotIn(values) => excluded += values.len(),
            Test::Gt(bound) => least = least.max(bound.saturating_add(1)),
            _ => {}
        }
    }
    let numbers = (least..=i64::MAX).take(excluded + 1).map(|number| Some(number.to_string()));
    std::iter::once(None).chain(numbers).find(passes).into_iter().collect()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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
        }
    }
}

/// Requirements that must all hold.
pub type Term = Vec<Requirement>;

pub fn holds(term: &[Requirement], labels: &Labels) -> bool {
    term.iter().all(|Requirement { key, test }| test.passes(labels.get(key).map(String::as_str)))
}

/// What is `None` or empty matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodSelector {
    /// `None` selects no pod.
    pub labels: Option<Term>,
    pub namespaces: Vec<String>,
    /// More namespaces, by their labels.
    pub namespace_labels: Option<Term>,
}

impl PodSelector {
    pub(super) fn selects(&self, labels: &Labels, namespace: &str, namespace_labels: &Labels) -> bool {
        let by_label = || self.namespace_labels.as_ref().is_some_and(|term| holds(term, namespace_labels));
        (self.namespaces.iter().any(|listed| listed == namespace) || by_label())
            && self.labels.as_ref().is_some_and(|term| holds(term, labels))
    }
}

/// A node, or one that could be bought, as a selector sees it.
#[derive(Clone)]
pub(super) struct Site<'a> {
    /// `None` until it is bought.
    pub name: Option<&'a str>,
    /// The first that has a key wins.
    pub layers: [&'a Labels; 3],
    pub chosen: Option<Rc<Labels>>,
    pub taints: &'a [Taint],
}

impl<'a> Site<'a> {
    pub fn planned(pool: &'a Pool, kind: &'a InstanceType, offering: &'a Offering, chosen: Option<Rc<Labels>>) -> Self {
        Self { name: None, layers: [&offering.labels, &kind.labels, &pool.labels], chosen, taints: &pool.taints }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        let found = self.layers.into_iter().chain(self.chosen.as_deref()).find_map(|layer| layer.get(key));
        found.map(String::as_str).or(match key {
            NODE_NAME => self.name.or(Some(UNNAMED)),
            HOSTNAME if self.name.is_none() => Some(UNNAMED),
            _ => None,
        })
    }

    pub fn meets(&self, requirement: &Requirement) -> bool {
        requirement.test.passes(self.label(&requirement.key))
    }
}

/// What rules a node in or out, whichever pods are there.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Filter<'a> {
    /// Of each list, one term must hold.
    pub choices: Vec<&'a [Term]>,
    /// Labels that must be there.
    pub keys: Vec<&'a str>,
    /// `None` if taints do not matter.
    pub tolerations: Option<&'a [Toleration]>,
    pub minds_soft_taints: bool,
}

impl Filter<'_> {
    pub fn admits(&self, site: &Site) -> bool {
        self.untolerated(site.taints).is_none()
            && self.choices.iter().all(|terms| terms.iter().any(|term| term.iter().all(|each| site.meets(each))))
            && self.keys.iter().all(|key| site.label(key).is_some())
    }

    pub fn untolerated<'t>(&self, taints: &'t [Taint]) -> Option<&'t Taint> {
        let tolerations = self.tolerations?;
        let mut minded = taints.iter().filter(|taint| self.minds_soft_taints || taint.effect != SOFT);
        minded.find(|taint| !tolerations.iter().any(|toleration| toleration.tolerates(taint)))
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
