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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// A soft spread or anti-affinity that a move must not make worse. The pod may go to a domain that has at most
    /// `peers` of the group's pods, or else to one where a spread's `max_skew` holds.
    NoWorse {
        peers: u32,
        max_skew: Option<u32>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// The index of the class's entry in [`PodClasses::templates`].
    templates: usize,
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
    /// Whether any pool has a `PreferNoSchedule` taint.
    pub soft_taints: bool,
    templates: Vec<Templates>,
    /// The constraint sets that [`Self::with_preferences`] has added.
    derived: HashMap<(ClassId, ConstraintTemplate), ConstraintSetId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Schedulable,
    /// The pod stays on its node, so only its host ports and required anti-affinity constrain other pods.
    Bound,
    Leaving,
    Terminating,
    Preempting,
}

impl Role {
    fn of(place: Place) -> Self {
        match place {
            Place::Bound(_) => Self::Bound,
            Place::Leaving(_) => Self::Leaving,
            Place::Terminating(_) => Self::Terminating,
            Place::Preempting(_) => Self::Preempting,
            Place::Wanted | Place::Nominated(_) | Place::Movable(_) | Place::Floating(_) | Place::Everywhere => {
                Self::Schedulable
            }
        }
    }

    fn counts_among(self, members: &Members) -> bool {
        match members {
            Members::Using(_) => true,
            Members::Avoided(_) => self != Self::Leaving,
            Members::Spread(_) => !matches!(self, Self::Leaving | Self::Terminating),
            Members::Sought(_) => matches!(self, Self::Schedulable | Self::Bound),
        }
    }
}

/// A constraint set before the pod's groups are known.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ConstraintTemplate {
    filter: FilterId,
    rules: Vec<Rule>,
}

/// What pods with the same needs share, whatever their labels.
struct Templates {
    /// The hard constraints, followed by the relaxations unless those would be the same.
    sets: Vec<ConstraintTemplate>,
    /// The preferred pod affinity and anti-affinity, and the soft spread constraints.
    preferences: Vec<Rule>,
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
            let role = Role::of(pod.place);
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
        let mut this = Self {
            all: Vec::new(),
            constraint_sets: Vec::new(),
            of_pod: Vec::new(),
            groups,
            axes,
            soft_taints,
            templates: templates.into_values().collect(),
            derived: HashMap::new(),
        };
        let mut known = HashMap::new();
        let mut class_of_kind = Vec::new();
        for (&(needs, role, labels), &template) in &pod_kinds {
            let namespace = problem.namespaces.get(needs.namespace.as_str()).copied().unwrap_or(&NO_LABELS);
            let mut groups = this.groups.of(needs, labels, namespace);
            groups.retain(|&group| role.counts_among(&this.groups.all[group].members));
            let class = known.entry((template, groups));
            class_of_kind.push(*class.or_insert_with_key(|(_, groups)| this.add(needs, groups, template)));
        }
        this.of_pod = kind_of_pod.into_iter().map(|kind| class_of_kind[kind]).collect();
        this
    }

    fn add(&mut self, needs: &'a Needs, groups: &[GroupId], templates: usize) -> ClassId {
        let class = self.all.len();
        let hard = self.constraint_sets.len();
        let sets = self.templates[templates].sets.len();
        self.all.push(PodClass {
            needs,
            requests: self.axes.measure(&needs.requests),
            groups: groups.into(),
            hard,
            relaxations: (hard + usize::from(sets > 1)..hard + sets).collect(),
            templates,
        });
        for template in &self.templates[templates].sets {
            self.constraint_sets.push(self.constraint_set(class, template));
        }
        class
    }

    fn constraint_set(
        &self,
        class: ClassId,
        ConstraintTemplate { filter, rules }: &ConstraintTemplate,
    ) -> ConstraintSet {
        let by_host = self.all[class].groups.iter().copied().filter(|&group| self.groups.all[group].key.is_none());
        let mut constraints = ConstraintSet {
            class,
            filter: *filter,
            rules: Vec::new(),
            host_topology: HostTopology::member_of(by_host),
            host_affinity: Vec::new(),
        };
        let on_host = &mut constraints.host_topology;
        for &rule in rules {
            match (self.groups.all[rule.group].key, rule.relation) {
                (Some(key), _) => constraints.rules.push((key, rule)),
                // A new node without any of these pods is always possible, so the global minimum is zero.
                (None, Relation::Spread { max_skew, .. }) => on_host.cap(rule.group, max_skew),
                (None, Relation::Affinity) => constraints.host_affinity.push(rule.group),
                (None, Relation::AntiAffinity { .. }) => on_host.exclude(rule.group),
                (None, Relation::NoWorse { peers, max_skew }) => {
                    on_host.cap(rule.group, (peers + on_host.count(rule.group)).max(max_skew.unwrap_or(0)));
                }
            }
        }
        constraints
    }

    pub fn hard_of(&self, pod: usize) -> ConstraintSetId {
        self.all[self.of_pod[pod]].hard
    }

    pub fn requests(&self, constraints: ConstraintSetId) -> &ResourceVector {
        &self.all[self.constraint_sets[constraints].class].requests
    }

    pub fn has_preferences(&self, class: ClassId) -> bool {
        self.soft_taints || !self.preferences(class).is_empty() || !self.all[class].needs.preferred_terms.is_empty()
    }

    /// Returns the class's preferred pod affinity and anti-affinity, and its soft spread constraints.
    pub fn preferences(&self, class: ClassId) -> &[Rule] {
        &self.templates[self.all[class].templates].preferences
    }

    /// Returns the class's hard constraints with this `filter` in place of their own, and with these further `rules`.
    pub fn with_preferences(&mut self, class: ClassId, filter: FilterId, rules: &[Rule]) -> ConstraintSetId {
        let hard = &self.templates[self.all[class].templates].sets[0];
        let key = (class, ConstraintTemplate { filter, rules: [&hard.rules, rules].concat() });
        if let Some(&known) = self.derived.get(&key) {
            return known;
        }
        self.constraint_sets.push(self.constraint_set(class, &key.1));
        self.derived.insert(key, self.constraint_sets.len() - 1);
        self.constraint_sets.len() - 1
    }

    /// Leaves every class only its hard constraints. Returns whether any had more.
    pub fn drop_preferences(&mut self) -> bool {
        let had_some = self.all.iter().any(|class| class.relaxations != [class.hard]);
        for class in &mut self.all {
            class.relaxations = vec![class.hard];
        }
        had_some
    }

    /// Whether the pods on other nodes bear on which nodes admit a pod of this class.
    pub fn depends_on_other_pods(&self, class: ClassId) -> bool {
        let constraints = &self.constraint_sets[self.all[class].hard];
        !constraints.host_affinity.is_empty() || !self.keys_of(constraints).is_empty()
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

fn constraint_templates<'a>(
    groups: &mut TopologyGroups<'a>,
    needs: &'a Needs,
    role: Role,
    soft_taints: bool,
) -> Templates {
    let ports = needs.ports.iter().map(|port| groups.intern(Members::Using(port), HOSTNAME, None));
    let mut rules: Vec<Rule> =
        ports.map(|group| Rule { group, relation: Relation::AntiAffinity { required: true } }).collect();
    if role != Role::Leaving {
        rules.extend(
            needs
                .anti_affinity
                .required
                .iter()
                .map(|term| affinity_rule(groups, term, Relation::AntiAffinity { required: true })),
        );
    }
    if role != Role::Schedulable {
        let sets = vec![ConstraintTemplate { filter: groups.filter(NodeFilter::default()), rules }];
        return Templates { sets, preferences: Vec::new() };
    }
    for term in &needs.affinity.required {
        // kube-scheduler counts only the pods that every term selects.
        let members = Members::Sought(needs.affinity.required.iter().map(|term| &term.pods).collect());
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
        return Templates { sets: templates, preferences };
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
    Templates { sets: templates, preferences }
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
    let members =
        if relation == Relation::Affinity { Members::Sought(vec![&term.pods]) } else { Members::Avoided(&term.pods) };
    Rule { group: groups.intern(members, &term.key, None), relation }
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
        let group = groups.intern(Members::Spread(&spread.over.pods), &spread.over.key, Some(nodes));
        Rule { group, relation: Relation::Spread { max_skew: spread.max_skew, min_domains: spread.min_domains } }
    };
    alike().map(rule).collect()
}
