//! The pods that kube-scheduler is about to place, and whether one more is sure to find a node beside them.
//!
//! kube-scheduler takes pods in any order, and may give each any node that admits it. A pod is safe if the others are too
//! few to fill all nodes that admit it. The simplest case is one node that has room for them all.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::claims::Claims;
use super::classes::ConstraintSetId;
use super::problem::{Place, Readiness};
use super::scheduler::Scheduler;

/// No pod is added while this many are on their way. kube-scheduler has enough to do, and the check grows costly.
const MAX_ARRIVALS: usize = 200;

#[derive(Clone)]
struct Arrival {
    constraints: ConstraintSetId,
    /// The ready nodes that admit the pod.
    admitting: Rc<FixedBitSet>,
    /// Those of them on which the pod is meant to land.
    meant: Rc<FixedBitSet>,
}

pub struct Arrivals<'a> {
    scheduler: Scheduler<'a>,
    /// A pod that no node admits is not among these, since it takes no room.
    on_their_way: Vec<Arrival>,
    /// Caches the admitting nodes of the pods that only their own node bears on.
    admitting: HashMap<ConstraintSetId, Rc<FixedBitSet>>,
}

impl<'a> Arrivals<'a> {
    /// Begins with the problem's pending pods. Returns the places that were claimed too.
    pub fn after(mut claims: Claims<'a>) -> (Self, HashMap<usize, usize>) {
        let places = claims.withdraw();
        let mut this = Self { scheduler: claims.scheduler, on_their_way: Vec::new(), admitting: HashMap::new() };
        let pods = &this.scheduler.problem.pods;
        for pod in pods.iter().positions(|pod| matches!(pod.place, Place::Wanted | Place::Nominated(_))) {
            let arrival = this.arrival(pod);
            if !arrival.admitting.is_clear() && this.on_their_way.len() < MAX_ARRIVALS {
                this.on_their_way.push(arrival);
            }
        }
        (this, places)
    }

    pub fn is_empty(&self) -> bool {
        self.on_their_way.is_empty()
    }

    /// Adds the successor of this movable pod if it is sure to find a node, and puts no other arrival at risk. Returns
    /// whether that is so. The `closed` nodes do not count for it.
    pub fn try_add(&mut self, pod: usize, closed: &[usize]) -> bool {
        if self.on_their_way.len() >= MAX_ARRIVALS {
            return false;
        }
        let mut new = self.arrival(pod);
        if !closed.is_empty() {
            let meant = Rc::make_mut(&mut new.meant);
            for &node in closed {
                meant.remove(node);
            }
        }
        if self.on_their_way.iter().any(|other| self.are_entangled(new.constraints, other.constraints)) {
            return false;
        }
        self.on_their_way.push(new.clone());
        let affected = self.on_their_way.iter().positions(|other| !other.meant.is_disjoint(&new.admitting));
        let kinds =
            affected.rev().unique_by(|&index| (self.on_their_way[index].constraints, &self.on_their_way[index].meant));
        let is_safe = !new.meant.is_clear() && kinds.collect_vec().into_iter().all(|index| self.is_safe(index));
        if !is_safe {
            self.on_their_way.pop();
        }
        is_safe
    }

    /// Whether a ready node admits the successor of this movable pod while the pod itself still runs.
    pub fn has_place_beside(&self, pod: usize) -> bool {
        let Scheduler { cluster, classes, .. } = &self.scheduler;
        let mut ready = cluster.hosts.iter().positions(|host| host.readiness == Readiness::Up);
        ready.any(|host| cluster.admits(classes, host, classes.hard_of(pod)))
    }

    fn arrival(&mut self, pod: usize) -> Arrival {
        let Scheduler { cluster, classes, problem, .. } = &mut self.scheduler;
        let constraints = classes.hard_of(pod);
        if let Some(known) = self.admitting.get(&constraints) {
            return Arrival { constraints, admitting: known.clone(), meant: known.clone() };
        }
        let own_node = problem.pods[pod].place.node();
        if let Some(node) = own_node {
            cluster.add_pod(classes, node, constraints, -1);
        }
        let mut admitting = FixedBitSet::with_capacity(cluster.hosts.len());
        let ready = cluster.hosts.iter().positions(|host| host.readiness == Readiness::Up);
        admitting.extend(ready.filter(|&host| cluster.admits(classes, host, constraints)));
        if let Some(node) = own_node {
            cluster.add_pod(classes, node, constraints, 1);
        }
        let admitting = Rc::new(admitting);
        if !classes.depends_on_other_pods(classes.of_pod[pod]) {
            self.admitting.insert(constraints, admitting.clone());
        }
        Arrival { constraints, meant: admitting.clone(), admitting }
    }

    /// Whether the leaving or the landing of either pod bears on the other beyond one node. Such pods go one at a time.
    fn are_entangled(&self, one: ConstraintSetId, other: ConstraintSetId) -> bool {
        let classes = &self.scheduler.classes;
        let counts = |one: ConstraintSetId, other: ConstraintSetId| {
            let one = &classes.constraint_sets[one];
            let mut groups = one.rules.iter().map(|(_, rule)| &rule.group).chain(&one.host_affinity);
            groups.any(|&group| classes.all[classes.constraint_sets[other].class].is_in(group))
        };
        counts(one, other) || counts(other, one)
    }

    /// Whether the other arrivals, wherever they land, leave the one with this index a node that it is meant for.
    fn is_safe(&self, index: usize) -> bool {
        let Scheduler { cluster, classes, .. } = &self.scheduler;
        let own = &self.on_their_way[index];
        if own.meant.count_ones(..) >= self.on_their_way.len() {
            return true;
        }
        let others = self.on_their_way.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, other)| other);
        let rivals = others.filter(|other| !other.admitting.is_disjoint(&own.meant)).map(|other| other.constraints);
        let rivals = rivals.collect_vec();

        let groups = |pod: ConstraintSetId| classes.constraint_sets[pod].host_topology.all_groups();
        let may_exclude =
            rivals.iter().any(|&rival| groups(rival).any(|group| groups(own.constraints).contains(&group)));
        // For each resource, the most that one rival takes of it, that two take, and so on.
        let most_taken = |axis: usize| {
            let amounts =
                rivals.iter().map(|&rival| classes.requests(rival).0[axis]).sorted_by_key(|&amount| Reverse(amount));
            let add = |total: &mut i64, amount| {
                *total = total.saturating_add(amount);
                Some(*total)
            };
            amounts.scan(0, add).collect_vec()
        };
        let requests = classes.requests(own.constraints).0.iter().enumerate().filter(|(_, wanted)| **wanted > 0);
        let requests = requests.map(|(axis, &wanted)| (axis, wanted, most_taken(axis))).collect_vec();
        let rivals_to_fill = |host: usize| {
            let free = &cluster.hosts[host].free.0;
            let fitting = requests
                .iter()
                .map(|(axis, wanted, taken)| taken.partition_point(|&taken| taken <= free[*axis] - wanted));
            1 + if may_exclude { 0 } else { fitting.min().unwrap_or(rivals.len()) }
        };
        own.meant.ones().map(rivals_to_fill).sum::<usize>() > rivals.len()
    }
}
