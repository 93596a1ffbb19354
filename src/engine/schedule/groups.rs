//! The sets of pods that some rule counts, and the domains that they are counted in.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

use super::problem::{HostPort, Needs};
use super::selection::{Filter, HOSTNAME, Labels, PodSelector, Site, Test};

pub type GroupId = usize;
pub type FilterId = usize;
/// A topology key other than the host name.
pub type KeyId = usize;
/// The domain that a node is in, for each [`KeyId`].
pub type Domains = SmallVec<[Option<usize>; 2]>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Members<'a> {
    SelectedByAll(Vec<&'a PodSelector>),
    Using(&'a HostPort),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Group<'a> {
    pub members: Members<'a>,
    /// `None` where each node is a domain.
    pub key: Option<KeyId>,
    /// Only members on such nodes count.
    pub nodes: Option<FilterId>,
}

#[derive(Default)]
pub struct Groups<'a> {
    pub all: IndexSet<Group<'a>>,
    pub filters: IndexSet<Filter<'a>>,
    /// With the values that each has.
    pub keys: IndexMap<&'a str, IndexSet<String>>,
    /// Groups whose members must have this label, so that a pod is not held against every selector.
    by_label: HashMap<(&'a str, &'a str), Vec<GroupId>>,
    others: Vec<GroupId>,
}

impl<'a> Groups<'a> {
    pub fn filter(&mut self, filter: Filter<'a>) -> FilterId {
        self.filters.insert_full(filter).0
    }

    pub fn intern(&mut self, members: Members<'a>, key: &'a str, nodes: Option<FilterId>) -> GroupId {
        let key = (key != HOSTNAME).then(|| {
            let entry = self.keys.entry(key);
            let id = entry.index();
            entry.or_default();
            id
        });
        let telling = match &members {
            Members::SelectedByAll(selectors) => selectors
                .iter()
                .flat_map(|selector| selector.labels.iter().flatten())
                .find_map(|each| match &each.test {
                    Test::In(values) => Some((each.key.as_str(), values)),
                    _ => None,
                }),
            Members::Using(_) => None,
        };
        let (id, is_new) = self.all.insert_full(Group { members, key, nodes: key.and(nodes) });
        match telling {
            _ if !is_new => {}
            Some((label, values)) => {
                for value in values {
                    self.by_label.entry((label, value)).or_default().push(id);
                }
            }
            None => self.others.push(id),
        }
        id
    }

    /// The groups that a pod is in. Without `labels`, it is only in those of its ports.
    pub fn of(&self, needs: &Needs, labels: Option<&Labels>, namespace: &Labels) -> Vec<GroupId> {
        let labelled =
            labels.into_iter().flatten().filter_map(|(key, value)| self.by_label.get(&(key.as_str(), value.as_str())));
        let mut groups: Vec<GroupId> = labelled.flatten().chain(&self.others).copied().collect();
        groups.retain(|&group| match &self.all[group].members {
            Members::SelectedByAll(selectors) => labels
                .is_some_and(|labels| selectors.iter().all(|each| each.selects(labels, &needs.namespace, namespace))),
            Members::Using(port) => needs.ports.iter().any(|own| own.clashes(port)),
        });
        groups.sort_unstable();
        groups.dedup();
        groups
    }

    pub fn locate(&mut self, site: &Site) -> Domains {
        let domain = |(key, values): (&&str, &mut IndexSet<String>)| {
            let value = site.label(key)?;
            Some(values.get_index_of(value).unwrap_or_else(|| values.insert_full(value.into()).0))
        };
        self.keys.iter_mut().map(domain).collect()
    }
}
