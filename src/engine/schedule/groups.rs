//! Topology groups: the sets of pods that a constraint counts, and the domains in which they are counted.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

use super::problem::{HostPort, Needs};
use super::selection::{HOSTNAME, Labels, NodeAttributes, NodeFilter, PodSelector, Test};

pub type GroupId = usize;
pub type FilterId = usize;
/// A topology key other than the host name.
pub type KeyId = usize;
/// The domain that a node is in, for each [`KeyId`].
pub type Domains = SmallVec<[Option<usize>; 2]>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Members<'a> {
    /// The pods that a topology spread constraint counts.
    Spread(&'a PodSelector),
    /// The pods that pod anti-affinity keeps away from.
    Avoided(&'a PodSelector),
    /// The pods that pod affinity looks for. Every selector must select them.
    Sought(Vec<&'a PodSelector>),
    Using(&'a HostPort),
}

impl<'a> Members<'a> {
    fn selectors(&self) -> &[&'a PodSelector] {
        match self {
            Self::Spread(selector) | Self::Avoided(selector) => std::slice::from_ref(selector),
            Self::Sought(selectors) => selectors,
            Self::Using(_) => &[],
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TopologyGroup<'a> {
    pub members: Members<'a>,
    /// The topology key, or `None` for the host name, where each node is a domain.
    pub key: Option<KeyId>,
    /// If set, only the members on nodes that pass this filter count.
    pub nodes: Option<FilterId>,
}

#[derive(Default)]
pub struct TopologyGroups<'a> {
    pub all: IndexSet<TopologyGroup<'a>>,
    pub filters: IndexSet<NodeFilter<'a>>,
    /// The topology keys, each with its known values. A domain is an index into those values.
    pub keys: IndexMap<&'a str, IndexSet<String>>,
    /// Groups indexed by a label that their members must have, so that a pod is not matched against every selector.
    by_label: HashMap<(&'a str, &'a str), Vec<GroupId>>,
    unindexed: Vec<GroupId>,
}

impl<'a> TopologyGroups<'a> {
    pub fn filter(&mut self, filter: NodeFilter<'a>) -> FilterId {
        self.filters.insert_full(filter).0
    }

    pub fn intern(&mut self, members: Members<'a>, key: &'a str, nodes: Option<FilterId>) -> GroupId {
        let key = if key == HOSTNAME {
            None
        } else {
            let entry = self.keys.entry(key);
            let id = entry.index();
            entry.or_default();
            Some(id)
        };
        let mut requirements = members.selectors().iter().flat_map(|&selector| selector.labels.iter().flatten());
        let index_label = requirements.find_map(|each| match &each.test {
            Test::In(values) => Some((each.key.as_str(), values)),
            _ => None,
        });
        let (id, is_new) = self.all.insert_full(TopologyGroup { members, key, nodes: key.and(nodes) });
        if !is_new {
            return id;
        }
        match index_label {
            Some((label, values)) => {
                for value in values {
                    self.by_label.entry((label, value)).or_default().push(id);
                }
            }
            None => self.unindexed.push(id),
        }
        id
    }

    /// Returns the groups that a pod is in, sorted.
    pub fn of(&self, needs: &Needs, labels: &Labels, namespace: &Labels) -> Vec<GroupId> {
        let labelled = labels.iter().filter_map(|(key, value)| self.by_label.get(&(key.as_str(), value.as_str())));
        let mut groups: Vec<GroupId> = labelled.flatten().chain(&self.unindexed).copied().collect();
        groups.retain(|&group| match &self.all[group].members {
            Members::Using(port) => needs.ports.iter().any(|own| own.conflicts_with(port)),
            members => members.selectors().iter().all(|each| each.selects(labels, &needs.namespace, namespace)),
        });
        groups.sort_unstable();
        groups.dedup();
        groups
    }

    /// Returns a node's domains, and registers any that are new.
    pub fn register_domains(&mut self, attributes: &NodeAttributes) -> Domains {
        let domain = |(key, values): (&&str, &mut IndexSet<String>)| {
            let value = attributes.label(key)?;
            Some(values.get_index_of(value).unwrap_or_else(|| values.insert_full(value.into()).0))
        };
        self.keys.iter_mut().map(domain).collect()
    }
}
