//! Equivalence classes of pods, and the constraint sets that a class goes through as its preferences are relaxed.

use std::collections::HashMap;
use std::slice;

use indexmap::IndexMap;

use super::groups::{FilterId, GroupId, KeyId, Members, TopologyGroups};
use super::host_topology::HostTopology;
use super::problem::{Needs, Place, PodTerm, Problem, Spread};
use super::resources::{Axes, ResourceVector};
use super::selection::{HOSTNAME, Labels, NodeFilter, PREFER_NO_SCHEDULE, Term};

pub type ClassId = usize;
pub type ConstraintSetId = usize;

#[derive(Clone, Copy, Debug)]
pub enum Relation {
    Spread {
        max_skew: u32,
        min_domains: u32,
    },
    Affinity,
    /// Only required anti-affinity also constrains the pods that it selects.
    AntiAffinity {
        required: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub group: GroupId,
    pub relation: Relation,
}

/// The hard constraints of a class, plus any preferences that are treated as hard.
pub struct ConstraintSet {
    pub class: ClassId,
    pub filter: FilterId,
    /// The spread and pod affinity rules for topology keys other than the host name.
    pub rules: Vec<(KeyId, Rule)>,
    pub host_topology: HostTopology,
    /// The pod must share a node with a pod of each of these groups.
    pub host_affinity: Vec<GroupId>,
}

/// Pods that no constraint tells apart.
pub struct PodClass<'a> {
    pub needs: &'a Needs,
    pub requests: ResourceVector,
    /// The groups that the class's pods are in, sorted.
    pub groups: Vec<GroupId>,
    /// The constraints that kube-scheduler enforces, without any preference.
    pub hard: ConstraintSetId,
    /// The constraint sets to try in turn for a starting or new node, strictest first.
    pub relaxations: Vec<ConstraintSetId>,
}

impl PodClass<'_> {
    pub fn is_in(&self, group: GroupId) -> bool {
        self.groups.binary_search(&group).is_ok()
    }
}

pub struct PodClasses<'a> {
    pub all: Vec<PodClass<'a>>,
    pub constraint_sets: Vec<ConstraintSet>,
    pub of_pod: Vec<ClassId>,
    pub groups: TopologyGroups<'a>,
    pub axes: Axes<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Schedulable,
    /// The pod stays on its node, so only its host ports and required anti-affinity constrain other pods.
    Bound,
    Terminating,
}

/// A constraint set before the pod's groups are known.
#[derive(Clone)]
struct ConstraintTemplate {
    filter: FilterId,
    rules: Vec<Rule>,
}

impl<'a> PodClasses<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        static NO_LABELS: Labels = Labels::new();
        let soft_taints =
            problem.pools.iter().flat_map(|pool| &pool.taints).any(|taint| taint.effect == PREFER_NO_SCHEDULE);
        let mut groups = TopologyGroups::default();
        let mut templates = IndexMap::new();
        let mut pod_kinds = IndexMap::new();
        let mut kind_of_pod = Vec::with_capacity(problem.pods.len());
        for pod in &problem.pods {
            let role = match pod.place {
                Place::Bound(_) => Role::Bound,
                Place::Leaving(_) => Role::Terminating,
                _ => Role::Schedulable,
            };
            let kind = pod_kinds.entry((&pod.needs, role, &pod.labels));
            kind_of_pod.push(kind.index());
            kind.or_insert_with(|| {
                let entry = templates.entry((&pod.needs, role));
                let index = entry.index();
                entry.or_insert_with(|| constraint_templates(&mut groups, &pod.needs, role, soft_taints));
                index
            });
        }
        let schedulable = templates.keys().filter(|(_, role)| *role == Role::Schedulable);
        let axes = Axes::of(schedulable.map(|&(needs, _)| &needs.requests));
        let mut this = Self { all: Vec::new(), constraint_sets: Vec::new(), of_pod: Vec::new(), groups, axes };
        let mut known = HashMap::new();
        let mut class_of_kind = Vec::new();
        for (&(needs, role, labels), &template) in &pod_kinds {
            let namespace = problem.namespaces.get(needs.namespace.as_str()).copied().unwrap_or(&NO_LABELS);
            let groups = this.groups.of(needs, (role != Role::Terminating).then_some(labels), namespace);
            let class = known.entry((template, groups));
            class_of_kind.push(*class.or_insert_with_key(|(_, groups)| this.add(needs, groups, &templates[template])));
        }
        this.of_pod = kind_of_pod.into_iter().map(|kind| class_of_kind[kind]).collect();
        this
    }

    fn add(&mut self, needs: &'a Needs, groups: &[GroupId], templates: &[ConstraintTemplate]) -> ClassId {
        let class = self.all.len();
        let hard = self.constraint_sets.len();
        for ConstraintTemplate { filter, rules } in templates {
            let host_topology =
                HostTopology::member_of(groups.iter().copied().filter(|&group| self.groups.all[group].key.is_none()));
            let mut constraints =
                ConstraintSet { class, filter: *filter, rules: Vec::new(), host_topology, host_affinity: Vec::new() };
            for &rule in rules {
                match (self.groups.all[rule.group].key, rule.relation) {
                    (Some(key), _) => constraints.rules.push((key, rule)),
                    // A new node without any of these pods is always possible, so the global minimum is zero.
                    (None, Relation::Spread { max_skew, .. }) => constraints.host_topology.cap(rule.group, max_skew),
                    (None, Relation::Affinity) => constraints.host_affinity.push(rule.group),
                    (None, Relation::AntiAffinity { .. }) => constraints.host_topology.exclude(rule.group),
                }
            }
            self.constraint_sets.push(constraints);
        }
        let relaxations = (hard + usize::from(templates.len() > 1)..self.constraint_sets.len()).collect();
        self.all.push(PodClass {
            needs,
            requests: self.axes.measure(&needs.requests),
            groups: groups.into(),
            hard,
            relaxations,
        });
        class
    }

    /// Returns the topology keys whose domains matter to a pod with these constraints, or to other pods that count it.
    pub fn keys_of(&self, constraints: &ConstraintSet) -> Vec<KeyId> {
        let counted = self.all[constraints.class].groups.iter().filter_map(|&group| self.groups.all[group].key);
        let mut keys: Vec<KeyId> = counted.chain(constraints.rules.iter().map(|(key, _)| *key)).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

/// Returns the hard constraints, followed by the relaxations unless those would be the same.
fn constraint_templates<'a>(
    groups: &mut TopologyGroups<'a>,
    needs: &'a Needs,
    role: Role,
    soft_taints: bool,
) -> Vec<ConstraintTemplate> {
    let ports = needs.ports.iter().map(|port| groups.intern(Members::Using(port), HOSTNAME, None));
    let mut rules: Vec<Rule> =
        ports.map(|group| Rule { group, relation: Relation::AntiAffinity { required: true } }).collect();
    if role != Role::Terminating {
        rules.extend(
            needs
                .anti_affinity
                .required
                .iter()
                .map(|term| affinity_rule(groups, term, Relation::AntiAffinity { required: true })),
        );
    }
    if role != Role::Schedulable {
        return vec![ConstraintTemplate { filter: groups.filter(NodeFilter::default()), rules }];
    }
    for term in &needs.affinity.required {
        // kube-scheduler counts only the pods that every term selects.
        let members = Members::SelectedByAll(needs.affinity.required.iter().map(|term| &term.pods).collect());
        rules.push(Rule { group: groups.intern(members, &term.key, None), relation: Relation::Affinity });
    }
    rules.extend(spreads(groups, needs, true));

    let filter = |terms: [&'a [Term]; 2], respects_soft_taints| {
        let mut term_lists = node_affinity(needs, terms[0]);
        term_lists.extend(needs.volumes.iter().map(Vec::as_slice).chain([terms[1]]).filter(|terms| !terms.is_empty()));
        NodeFilter { term_lists, keys: Vec::new(), tolerations: Some(&needs.tolerations), respects_soft_taints }
    };
    let mut templates =
        vec![ConstraintTemplate { filter: groups.filter(filter([&needs.terms, &[]], false)), rules: rules.clone() }];

    // Preferences are relaxed in this order: pod affinity, pod anti-affinity, node affinity, spread, and last
    // `PreferNoSchedule` taints.
    let mut preferences: Vec<Rule> =
        needs.affinity.preferred.iter().map(|term| affinity_rule(groups, term, Relation::Affinity)).collect();
    preferences.extend(
        needs
            .anti_affinity
            .preferred
            .iter()
            .map(|term| affinity_rule(groups, term, Relation::AntiAffinity { required: false })),
    );
    let pod_preferences = preferences.len();
    let node_preferences = needs.preferred_terms.len();
    preferences.extend(spreads(groups, needs, false));
    let steps = preferences.len() + node_preferences + usize::from(soft_taints);
    if steps == 0 && needs.terms.len() < 2 {
        return templates;
    }
    let alternatives: Vec<&[Term]> = if needs.terms.is_empty() { vec![&[]] } else { needs.terms.chunks(1).collect() };
    for step in 0..=steps {
        let nodes_dropped = step.saturating_sub(pod_preferences).min(node_preferences);
        let preferred = needs.preferred_terms.get(nodes_dropped).map_or(&[][..], slice::from_ref);
        let rules = [&rules, preferences.get(step - nodes_dropped..).unwrap_or_default()].concat();
        for &term in &alternatives {
            let filter = groups.filter(filter([term, preferred], soft_taints && step < steps));
            templates.push(ConstraintTemplate { filter, rules: rules.clone() });
        }
    }
    templates
}

fn node_affinity<'a>(needs: &'a Needs, terms: &'a [Term]) -> Vec<&'a [Term]> {
    let mut term_lists = Vec::new();
    if !needs.selector.is_empty() {
        term_lists.push(slice::from_ref(&needs.selector));
    }
    if !terms.is_empty() {
        term_lists.push(terms);
    }
    term_lists
}

fn affinity_rule<'a>(groups: &mut TopologyGroups<'a>, term: &'a PodTerm, relation: Relation) -> Rule {
    Rule { group: groups.intern(Members::SelectedByAll(vec![&term.pods]), &term.key, None), relation }
}

fn spreads<'a>(groups: &mut TopologyGroups<'a>, needs: &'a Needs, required: bool) -> Vec<Rule> {
    let alike = || needs.spreads.iter().filter(|spread| spread.required == required);
    let rule = |spread: &'a Spread| {
        let nodes = groups.filter(NodeFilter {
            term_lists: if spread.honours_affinity { node_affinity(needs, &needs.terms) } else { Vec::new() },
            keys: alike().map(|spread| spread.over.key.as_str()).filter(|key| *key != HOSTNAME).collect(),
            tolerations: spread.honours_taints.then_some(&needs.tolerations),
            respects_soft_taints: false,
        });
        let group = groups.intern(Members::SelectedByAll(vec![&spread.over.pods]), &spread.over.key, Some(nodes));
        Rule { group, relation: Relation::Spread { max_skew: spread.max_skew, min_domains: spread.min_domains } }
    };
    alike().map(rule).collect()
}
