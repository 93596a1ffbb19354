//! What the pod that follows an evicted one asks of its node.
//!
//! It has its predecessor's hard constraints, and keeps each preference as far as that holds now.

use super::classes::{ClassId, ConstraintSetId, PodClasses, Relation, Rule};
use super::cluster_state::ClusterState;
use super::groups::{FilterId, GroupId};
use super::scheduler::{Assignment, Scheduler};

#[derive(Clone, Copy)]
pub struct Successor {
    pub pod: usize,
    pub class: ClassId,
    pub on_existing_node: ConstraintSetId,
    pub on_new_node: ConstraintSetId,
}

/// Returns the successors of the `evicted` pods, which are still counted on their nodes.
///
/// Of three pods that leave one domain, the first may join two of its kind, the second one, and the third none. So the
/// number of pairs that share a domain never grows. Bin-packing knows no order of pods, so a new node may instead take
/// as many as shared their old node.
pub fn of(scheduler: &mut Scheduler, evicted: &[Assignment]) -> Vec<Successor> {
    let Scheduler { cluster, classes, .. } = scheduler;
    let mut successors = Vec::with_capacity(evicted.len());
    let mut with_preferences = Vec::new();
    for &assignment @ Assignment { pod, constraints, .. } in evicted {
        let class = classes.constraint_sets[constraints].class;
        if classes.has_preferences(class) {
            with_preferences.push((successors.len(), assignment, held_preferences(cluster, classes, assignment)));
        }
        successors.push(Successor { pod, class, on_existing_node: constraints, on_new_node: constraints });
    }

    for &(index, Assignment { host, constraints, .. }, ref held) in &with_preferences {
        let successor = &mut successors[index];
        cluster.add_pod(classes, host, constraints, -1);
        let in_turn = |rule: &Rule| match rule.relation {
            Relation::NoWorse { max_skew, .. } if classes.all[successor.class].is_in(rule.group) => {
                let peers = members_beside(cluster, classes, host, rule.group).unwrap_or(0);
                Rule { relation: Relation::NoWorse { peers, max_skew }, ..*rule }
            }
            _ => *rule,
        };
        let is_by_host = |rule: &Rule| classes.groups.all[rule.group].key.is_none();
        let on_existing: Vec<Rule> = held.iter().map(in_turn).collect();
        let on_new: Vec<Rule> = held.iter().map(|rule| if is_by_host(rule) { *rule } else { in_turn(rule) }).collect();
        let filter = held_filter(cluster, classes, successor.class, host);
        successor.on_existing_node = classes.with_preferences(successor.class, filter, &on_existing);
        successor.on_new_node = classes.with_preferences(successor.class, filter, &on_new);
    }
    for (_, Assignment { host, constraints, .. }, _) in with_preferences {
        cluster.add_pod(classes, host, constraints, 1);
    }
    successors
}

/// Returns how many of the group's pods are in the host's domain, or `None` if the host is in none.
fn members_beside(cluster: &ClusterState, classes: &PodClasses, host: usize, group: GroupId) -> Option<u32> {
    let host = &cluster.hosts[host];
    match classes.groups.all[group].key {
        None => Some(host.topology.count(group)),
        Some(key) => Some(cluster.topology.members(group, host.domains[key]?)),
    }
}

/// Returns the pod's preferences about other pods, each as far as it holds where the pod is.
fn held_preferences(cluster: &ClusterState, classes: &PodClasses, placed: Assignment) -> Vec<Rule> {
    let class = classes.constraint_sets[placed.constraints].class;
    let held = |&Rule { group, relation }: &Rule| {
        let members = members_beside(cluster, classes, placed.host, group)?;
        let peers = members.saturating_sub(classes.all[class].is_in(group).into());
        let relation = match relation {
            Relation::Affinity if peers == 0 => return None,
            Relation::Affinity => relation,
            Relation::Spread { max_skew, .. } => Relation::NoWorse { peers, max_skew: Some(max_skew) },
            _ => Relation::NoWorse { peers, max_skew: None },
        };
        Some(Rule { group, relation })
    };
    classes.preferences(class).iter().filter_map(held).collect()
}

/// Returns the class's node filter, with the preferences about nodes that this `host` meets.
fn held_filter(cluster: &ClusterState, classes: &mut PodClasses, class: ClassId, host: usize) -> FilterId {
    let attributes = &cluster.hosts[host].attributes;
    let class = &classes.all[class];
    let mut filter = classes.groups.filters[classes.constraint_sets[class.hard].filter].clone();
    let met = class.needs.preferred_terms.chunks(1).filter(|term| term[0].iter().all(|each| attributes.meets(each)));
    filter.term_lists.extend(met);
    filter.respects_soft_taints = classes.soft_taints;
    filter.respects_soft_taints &= filter.untolerated(attributes.taints).is_none();
    classes.groups.filter(filter)
}
