//! How many pods of each group are in each domain, and what the rules make of that.

use indexmap::IndexMap;

use super::classes::{Classes, Relation, Rule, Stance};
use super::groups::{Domains, FilterId, GroupId, KeyId};
use super::selection::Site;

#[derive(Clone, Copy, Default)]
struct Count {
    members: u32,
    /// Pods that no member may come near.
    repellers: u32,
}

pub struct Topology {
    /// By group and domain.
    counts: Vec<Vec<Count>>,
    totals: Vec<u32>,
    /// How many nodes each domain has that a spread counts.
    nodes: IndexMap<(FilterId, KeyId), Vec<u32>>,
    /// For each group that is spread, its entry in `nodes`.
    spread_over: Vec<Option<usize>>,
}

impl Topology {
    /// Every node and offer must have been located.
    pub fn new(classes: &Classes) -> Self {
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

    pub fn count_node(&mut self, classes: &Classes, site: &Site, domains: &Domains, change: i32) {
        for (&(filter, key), nodes) in &mut self.nodes {
            if let Some(domain) = domains[key].filter(|_| classes.groups.filters[filter].admits(site)) {
                nodes[domain] = nodes[domain].saturating_add_signed(change);
            }
        }
    }

    /// `passes` says whether the pod's node passes a filter.
    pub fn count_pod(
        &mut self,
        classes: &Classes,
        stance: &Stance,
        domains: &Domains,
        passes: impl Fn(FilterId) -> bool,
        change: i32,
    ) {
        let apply = |count: &mut u32| *count = count.saturating_add_signed(change);
        stance.tally.groups().for_each(|group| apply(&mut self.totals[group]));
        for &id in &classes.all[stance.class].groups {
            let group = &classes.groups.all[id];
            if let Some(domain) = group.key.and_then(|key| domains[key]).filter(|_| group.nodes.is_none_or(&passes)) {
                apply(&mut self.counts[id][domain].members);
                apply(&mut self.totals[id]);
            }
        }
        for (key, rule) in &stance.rules {
            if let (Relation::Apart { required: true }, Some(domain)) = (rule.relation, domains[*key]) {
                apply(&mut self.counts[rule.group][domain].repellers);
            }
        }
    }

    /// A pod that wants to be near its own kind may be the first.
    pub fn may_found(&self, classes: &Classes, stance: &Stance, group: GroupId) -> bool {
        self.totals[group] == 0 && classes.all[stance.class].is_in(group)
    }

    /// The key in whose domain the pod may not be. Domains that it could be `offered` count as if they had a node.
    pub fn objection<'d>(
        &self,
        classes: &Classes,
        stance: &Stance,
        domains: &Domains,
        offered: &(impl Iterator<Item = &'d Domains> + Clone),
    ) -> Option<KeyId> {
        let class = &classes.all[stance.class];
        let allows = |key: KeyId, Rule { group, relation }: Rule| {
            let members = domains[key].map(|domain| self.counts[group][domain].members);
            match relation {
                Relation::Apart { .. } => members.unwrap_or(0) == 0,
                Relation::Near => members.is_some_and(|members| members > 0 || self.may_found(classes, stance, group)),
                Relation::Spread { max_skew, min_domains } => members.is_some_and(|members| {
                    let is_offered = |domain| offered.clone().any(|domains| domains[key] == Some(domain));
                    members + u32::from(class.is_in(group))
                        <= self.emptiest(group, min_domains, is_offered).saturating_add(max_skew)
                }),
            }
        };
        let repelled = |&group: &GroupId| {
            classes.groups.all[group]
                .key
                .filter(|&key| domains[key].is_some_and(|domain| self.counts[group][domain].repellers > 0))
        };
        let broken = stance.rules.iter().find(|(key, rule)| !allows(*key, *rule));
        broken.map(|(key, _)| *key).or_else(|| class.groups.iter().find_map(repelled))
    }

    fn emptiest(&self, group: GroupId, min_domains: u32, is_offered: impl Fn(usize) -> bool) -> u32 {
        let has_node = |domain: usize| self.spread_over[group].is_some_and(|over| self.nodes[over][domain] > 0);
        let counts = self.counts[group].iter().map(|count| count.members).enumerate();
        let existing = counts.filter(|&(domain, members)| members > 0 || has_node(domain) || is_offered(domain));
        let (domains, least) =
            existing.fold((0, u32::MAX), |(domains, least), (_, members)| (domains + 1, least.min(members)));
        if domains < min_domains.max(1) { 0 } else { least }
    }

    /// How many pods the stance's spreads count there.
    pub fn crowding(&self, stance: &Stance, domains: &Domains) -> u32 {
        let spreads = stance.rules.iter().filter(|(_, rule)| matches!(rule.relation, Relation::Spread { .. }));
        spreads.filter_map(|(key, rule)| Some(self.counts[rule.group][domains[*key]?].members)).sum()
    }
}
