//! Counts the pods of each group in each topology domain, and checks spread and pod affinity against the counts.

use indexmap::IndexMap;

use super::classes::{ConstraintSet, PodClasses, Relation, Rule};
use super::groups::{Domains, FilterId, GroupId, KeyId};
use super::selection::NodeAttributes;

#[derive(Clone, Copy, Default)]
struct Count {
    members: u32,
    /// The number of pods whose required anti-affinity keeps the group's members out of the domain.
    anti_affinity_owners: u32,
}

pub struct Topology {
    /// The pod counts, indexed by group and then by domain.
    counts: Vec<Vec<Count>>,
    totals: Vec<u32>,
    /// For each node filter and topology key that a spread uses, the number of eligible nodes in each domain.
    nodes: IndexMap<(FilterId, KeyId), Vec<u32>>,
    /// For each group that a spread counts, the index of its entry in `nodes`.
    spread_over: Vec<Option<usize>>,
}

impl Topology {
    /// Creates empty counts. Every node and offer must already have registered its domains.
    pub fn new(classes: &PodClasses) -> Self {
        let groups = &classes.groups;
        let mut this = Self {
            counts: Vec::new(),
            totals: vec![0; groups.all.len()],
            nodes: IndexMap::new(),
            spread_over: Vec::new(),
        };
        for group in &groups.all {
            let domains = group.key.map_or(0, |key| groups.keys[key].len());
            this.counts.push(vec![Count::default(); domains]);
            this.spread_over
                .push(group.nodes.zip(group.key).map(|over| this.nodes.insert_full(over, vec![0; domains]).0));
        }
        this
    }

    pub fn count_node(&mut self, classes: &PodClasses, attributes: &NodeAttributes, domains: &Domains, change: i32) {
        for (&(filter, key), nodes) in &mut self.nodes {
            if let Some(domain) = domains[key]
                && classes.groups.filters[filter].admits(attributes)
            {
                nodes[domain] = nodes[domain].saturating_add_signed(change);
            }
        }
    }

    /// Counts a pod, or removes it if `change` is -1. `passes` says whether the pod's node passes a filter.
    pub fn count_pod(
        &mut self,
        classes: &PodClasses,
        constraints: &ConstraintSet,
        domains: &Domains,
        passes: impl Fn(FilterId) -> bool,
        change: i32,
    ) {
        let apply = |count: &mut u32| *count = count.saturating_add_signed(change);
        for group in constraints.host_topology.groups() {
            apply(&mut self.totals[group]);
        }
        for &id in &classes.all[constraints.class].groups {
            let group = &classes.groups.all[id];
            if let Some(domain) = group.key.and_then(|key| domains[key])
                && group.nodes.is_none_or(&passes)
            {
                apply(&mut self.counts[id][domain].members);
                apply(&mut self.totals[id]);
            }
        }
        for (key, rule) in &constraints.rules {
            if let (Relation::AntiAffinity { required: true }, Some(domain)) = (rule.relation, domains[*key]) {
                apply(&mut self.counts[rule.group][domain].anti_affinity_owners);
            }
        }
    }

    /// Returns whether the pod would be the group's first member. As in kube-scheduler, such a pod satisfies its own
    /// affinity to the group.
    pub fn is_first_member(&self, classes: &PodClasses, constraints: &ConstraintSet, group: GroupId) -> bool {
        self.totals[group] == 0 && classes.all[constraints.class].is_in(group)
    }

    /// Returns the topology key of a constraint that the pod would violate in these `domains`, if there is one. For
    /// spread, the `offered` domains count as if they already had a node.
    pub fn violated_key<'d>(
        &self,
        classes: &PodClasses,
        constraints: &ConstraintSet,
        domains: &Domains,
        offered: &(impl Iterator<Item = &'d Domains> + Clone),
    ) -> Option<KeyId> {
        let class = &classes.all[constraints.class];
        let allows = |key: KeyId, Rule { group, relation }: Rule| {
            let members = domains[key].map(|domain| self.counts[group][domain].members);
            let is_within = |max_skew, min_domains, members: u32| {
                let is_offered = |domain| offered.clone().any(|domains| domains[key] == Some(domain));
                members + u32::from(class.is_in(group))
                    <= self.global_minimum(group, min_domains, is_offered).saturating_add(max_skew)
            };
            match relation {
                Relation::AntiAffinity { .. } => members.unwrap_or(0) == 0,
                Relation::Affinity => {
                    members.is_some_and(|members| members > 0 || self.is_first_member(classes, constraints, group))
                }
                Relation::Spread { max_skew, min_domains } => {
                    members.is_some_and(|members| is_within(max_skew, min_domains, members))
                }
                Relation::NoWorse { peers, max_skew: None } => members.unwrap_or(0) <= peers,
                Relation::NoWorse { peers, max_skew: Some(max_skew) } => {
                    members.is_some_and(|members| members <= peers || is_within(max_skew, 1, members))
                }
            }
        };
        let excluded = |&group: &GroupId| {
            classes.groups.all[group]
                .key
                .filter(|&key| domains[key].is_some_and(|domain| self.counts[group][domain].anti_affinity_owners > 0))
        };
        let broken = constraints.rules.iter().find(|(key, rule)| !allows(*key, *rule));
        broken.map(|(key, _)| *key).or_else(|| class.groups.iter().find_map(excluded))
    }

    /// Returns the lowest pod count of any eligible domain, or zero if there are fewer than `min_domains` of them.
    fn global_minimum(&self, group: GroupId, min_domains: u32, is_offered: impl Fn(usize) -> bool) -> u32 {
        let has_node = |domain: usize| self.spread_over[group].is_some_and(|over| self.nodes[over][domain] > 0);
        let counts = self.counts[group].iter().map(|count| count.members).enumerate();
        let existing = counts.filter(|&(domain, members)| members > 0 || has_node(domain) || is_offered(domain));
        let (domains, min_count) =
            existing.fold((0, u32::MAX), |(domains, min_count), (_, members)| (domains + 1, min_count.min(members)));
        if domains < min_domains.max(1) { 0 } else { min_count }
    }

    /// Returns the number of the group's pods in one domain.
    pub fn members(&self, group: GroupId, domain: usize) -> u32 {
        self.counts[group][domain].members
    }

    /// Returns the number of pods that the pod's spread constraints count in these `domains`.
    pub fn spread_count(&self, constraints: &ConstraintSet, domains: &Domains) -> u32 {
        let spreads = constraints
            .rules
            .iter()
            .filter(|(_, rule)| matches!(rule.relation, Relation::Spread { .. } | Relation::NoWorse { .. }));
        spreads.filter_map(|(key, rule)| Some(self.counts[rule.group][domains[*key]?].members)).sum()
    }
}
