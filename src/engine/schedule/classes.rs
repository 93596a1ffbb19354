//! Pods that no rule tells apart, and the stances that they take as they give up their preferences.

use std::collections::HashMap;
use std::slice;

use indexmap::IndexMap;

use super::groups::{FilterId, GroupId, Groups, KeyId, Members};
use super::problem::{Needs, Place, PodTerm, Problem, Spread};
use super::resources::{Amounts, Axes};
use super::selection::{Filter, HOSTNAME, Labels, SOFT, Term};
use super::tally::Tally;

pub type ClassId = usize;
pub type StanceId = usize;

#[derive(Clone, Copy, Debug)]
pub enum Relation {
    Spread {
        max_skew: u32,
        min_domains: u32,
    },
    Near,
    /// A wish to be apart binds no other pod.
    Apart {
        required: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub group: GroupId,
    pub relation: Relation,
}

/// The hard constraints of a class, with some of its preferences made hard too.
pub struct Stance {
    pub class: ClassId,
    pub filter: FilterId,
    /// Among the pods of a domain.
    pub rules: Vec<(KeyId, Rule)>,
    pub tally: Tally,
    /// It must share a node with a pod of each of these.
    pub companions: Vec<GroupId>,
}

pub struct Class<'a> {
    pub needs: &'a Needs,
    pub requests: Amounts,
    /// Those that its pods are in, in order.
    pub groups: Vec<GroupId>,
    /// What kube-scheduler holds it to.
    pub bare: StanceId,
    /// For a node that is yet to come: each is tried in turn.
    pub ladder: Vec<StanceId>,
}

impl Class<'_> {
    pub fn is_in(&self, group: GroupId) -> bool {
        self.groups.binary_search(&group).is_ok()
    }
}

pub struct Classes<'a> {
    pub all: Vec<Class<'a>>,
    pub stances: Vec<Stance>,
    pub of_pod: Vec<ClassId>,
    pub groups: Groups<'a>,
    pub axes: Axes<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Seeking,
    /// It only keeps others away.
    Settled,
    Leaving,
}

/// A stance before it is known which groups the pod is in.
#[derive(Clone)]
struct Outline {
    filter: FilterId,
    rules: Vec<Rule>,
}

impl<'a> Classes<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        static NO_LABELS: Labels = Labels::new();
        let soft_taints = problem.pools.iter().flat_map(|pool| &pool.taints).any(|taint| taint.effect == SOFT);
        let (mut groups, mut outlines, mut kinds) = (Groups::default(), IndexMap::new(), IndexMap::new());
        let mut kind_of_pod = Vec::with_capacity(problem.pods.len());
        for pod in &problem.pods {
            let role = match pod.place {
                Place::Bound(_) => Role::Settled,
                Place::Leaving(_) => Role::Leaving,
                _ => Role::Seeking,
            };
            let kind = kinds.entry((&pod.needs, role, &pod.labels));
            kind_of_pod.push(kind.index());
            kind.or_insert_with(|| {
                let entry = outlines.entry((&pod.needs, role));
                let index = entry.index();
                entry.or_insert_with(|| outline(&mut groups, &pod.needs, role, soft_taints));
                index
            });
        }
        let seeking = outlines.keys().filter(|(_, role)| *role == Role::Seeking);
        let axes = Axes::of(seeking.map(|&(needs, _)| &needs.requests));
        let mut this = Self { all: Vec::new(), stances: Vec::new(), of_pod: Vec::new(), groups, axes };
        let mut known = HashMap::new();
        let mut class_of_kind = Vec::new();
        for (&(needs, role, labels), &outline) in &kinds {
            let namespace = problem.namespaces.get(needs.namespace.as_str()).copied().unwrap_or(&NO_LABELS);
            let groups = this.groups.of(needs, (role != Role::Leaving).then_some(labels), namespace);
            let class = known.entry((outline, groups));
            class_of_kind.push(*class.or_insert_with_key(|(_, groups)| this.add(needs, groups, &outlines[outline])));
        }
        this.of_pod = kind_of_pod.into_iter().map(|kind| class_of_kind[kind]).collect();
        this
    }

    fn add(&mut self, needs: &'a Needs, groups: &[GroupId], outlines: &[Outline]) -> ClassId {
        let (class, bare) = (self.all.len(), self.stances.len());
        for Outline { filter, rules } in outlines {
            let tally = Tally::member_of(groups.iter().copied().filter(|&group| self.groups.all[group].key.is_none()));
            let mut stance = Stance { class, filter: *filter, rules: Vec::new(), tally, companions: Vec::new() };
            for &rule in rules {
                match (self.groups.all[rule.group].key, rule.relation) {
                    (Some(key), _) => stance.rules.push((key, rule)),
                    // There can always be one more node, with none of these pods.
                    (None, Relation::Spread { max_skew, .. }) => stance.tally.cap(rule.group, max_skew),
                    (None, Relation::Near) => stance.companions.push(rule.group),
                    (None, Relation::Apart { .. }) => stance.tally.shun(rule.group),
                }
            }
            self.stances.push(stance);
        }
        let ladder = (bare + usize::from(outlines.len() > 1)..self.stances.len()).collect();
        self.all.push(Class {
            needs,
            requests: self.axes.measure(&needs.requests),
            groups: groups.into(),
            bare,
            ladder,
        });
        class
    }

    /// The topology keys whose domains matter to a pod in this stance, or to others because of it.
    pub fn keys_of(&self, stance: &Stance) -> Vec<KeyId> {
        let counted = self.all[stance.class].groups.iter().filter_map(|&group| self.groups.all[group].key);
        let mut keys: Vec<KeyId> = counted.chain(stance.rules.iter().map(|(key, _)| *key)).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

/// The bare stance, and then the ladder unless that is the same.
fn outline<'a>(groups: &mut Groups<'a>, needs: &'a Needs, role: Role, soft_taints: bool) -> Vec<Outline> {
    let ports = needs.ports.iter().map(|port| groups.intern(Members::Using(port), HOSTNAME, None));
    let mut rules: Vec<Rule> =
        ports.map(|group| Rule { group, relation: Relation::Apart { required: true } }).collect();
    if role != Role::Leaving {
        rules.extend(
            needs.anti_affinity.required.iter().map(|term| relate(groups, term, Relation::Apart { required: true })),
        );
    }
    if role != Role::Seeking {
        return vec![Outline { filter: groups.filter(Filter::default()), rules }];
    }
    for term in &needs.affinity.required {
        // kube-scheduler counts only the pods that every term selects.
        let members = Members::SelectedByAll(needs.affinity.required.iter().map(|term| &term.pods).collect());
        rules.push(Rule { group: groups.intern(members, &term.key, None), relation: Relation::Near });
    }
    rules.extend(spreads(groups, needs, true));

    let filter = |terms: [&'a [Term]; 2], minds_soft_taints| {
        let mut choices = node_affinity(needs, terms[0]);
        choices.extend(needs.volumes.iter().map(Vec::as_slice).chain([terms[1]]).filter(|terms| !terms.is_empty()));
        Filter { choices, keys: Vec::new(), tolerations: Some(&needs.tolerations), minds_soft_taints }
    };
    let mut outlines =
        vec![Outline { filter: groups.filter(filter([&needs.terms, &[]], false)), rules: rules.clone() }];

    // In the order in which they are given up.
    let mut wishes: Vec<Rule> =
        needs.affinity.preferred.iter().map(|term| relate(groups, term, Relation::Near)).collect();
    wishes.extend(
        needs.anti_affinity.preferred.iter().map(|term| relate(groups, term, Relation::Apart { required: false })),
    );
    let (of_pods, of_nodes) = (wishes.len(), needs.preferred_terms.len());
    wishes.extend(spreads(groups, needs, false));
    let steps = wishes.len() + of_nodes + usize::from(soft_taints);
    if steps == 0 && needs.terms.len() < 2 {
        return outlines;
    }
    for step in 0..=steps {
        let nodes_dropped = step.saturating_sub(of_pods).min(of_nodes);
        let preferred = needs.preferred_terms.get(nodes_dropped).map_or(&[][..], slice::from_ref);
        let rules = [&rules, wishes.get(step - nodes_dropped..).unwrap_or_default()].concat();
        for term in needs.terms.chunks(1).chain(needs.terms.is_empty().then_some(&[][..])) {
            let filter = groups.filter(filter([term, preferred], soft_taints && step < steps));
            outlines.push(Outline { filter, rules: rules.clone() });
        }
    }
    outlines
}

fn node_affinity<'a>(needs: &'a Needs, terms: &'a [Term]) -> Vec<&'a [Term]> {
    let selector = (!needs.selector.is_empty()).then(|| slice::from_ref(&needs.selector));
    selector.into_iter().chain((!terms.is_empty()).then_some(terms)).collect()
}

fn relate<'a>(groups: &mut Groups<'a>, term: &'a PodTerm, relation: Relation) -> Rule {
    Rule { group: groups.intern(Members::SelectedByAll(vec![&term.pods]), &term.key, None), relation }
}

fn spreads<'a>(groups: &mut Groups<'a>, needs: &'a Needs, required: bool) -> Vec<Rule> {
    let alike = || needs.spreads.iter().filter(|spread| spread.required == required);
    let rule = |spread: &'a Spread| {
        let nodes = groups.filter(Filter {
            choices: if spread.honours_affinity { node_affinity(needs, &needs.terms) } else { Vec::new() },
            keys: alike().map(|spread| spread.over.key.as_str()).filter(|key| *key != HOSTNAME).collect(),
            tolerations: spread.honours_taints.then_some(&needs.tolerations),
            minds_soft_taints: false,
        });
        let group = groups.intern(Members::SelectedByAll(vec![&spread.over.pods]), &spread.over.key, Some(nodes));
        Rule { group, relation: Relation::Spread { max_skew: spread.max_skew, min_domains: spread.min_domains } }
    };
    alike().map(rule).collect()
}
