//! Simulates the removal of nodes: where their pods would go, and which nodes would have to be launched for them.

#![allow(clippy::cast_precision_loss, reason = "floats only rule out what is far too expensive")]

use std::cmp::Reverse;
use std::collections::HashMap;

use indexmap::IndexMap;
use itertools::Itertools;

use super::classes::{ClassId, ConstraintSetId};
use super::placeholders::{self, Placeholders};
use super::placer::PendingPods;
use super::price_bound::PriceBound;
use super::problem::{Place, Problem, Readiness};
use super::resources::{ResourceVector, Resources};
use super::room::{self, FreeRoom};
use super::scheduler::{Assignment, Scheduler};
use super::successor::{self, Successor};
use super::{Destination, Launch, Plan, Unschedulable, pack, refill};

/// Nodes to remove together.
#[derive(Clone, Copy)]
pub struct Evacuation<'d> {
    pub nodes: &'d [usize],
    /// The highest total price that the replacement nodes may have.
    pub max_price: u64,
    pub placement: Placement<'d>,
    /// The nodes that this evacuation may use although they are closed to others, such as its own replacements.
    pub own_nodes: &'d [usize],
    /// The nodes have to go. So a pod that has no other place loses its preferences, or goes to a node that is
    /// [set aside](Simulator::set_aside).
    pub is_forced: bool,
    /// This is launched even if the pods have room elsewhere, unless a limit forbids it. A static pool needs that to
    /// keep its size.
    pub replacement: Option<&'d Launch>,
}

impl<'d> Evacuation<'d> {
    /// Returns an optional evacuation, at any price, that puts each pod on the emptiest node.
    pub fn of(nodes: &'d [usize]) -> Self {
        Self {
            nodes,
            max_price: u64::MAX,
            placement: Placement::Emptiest,
            own_nodes: &[],
            is_forced: false,
            replacement: None,
        }
    }
}

/// How evicted pods get to the existing nodes.
#[derive(Clone, Copy)]
pub enum Placement<'d> {
    /// Each pod goes to the emptiest node, the largest pod first.
    Emptiest,
    /// Nothing steers the pods, and they come back in no known order. So several orders are tried, and a pod needs a new
    /// node if any of them leaves it pending.
    Unsteered,
    /// The nodes are filled as tightly as can be, the fullest first.
    Packed,
    /// Each pod goes where this plan has it, if it fits there, and else to the emptiest node.
    Proposed(&'d Plan),
    /// Like `Proposed`, for a plan that is being carried out. The plan has weighed the preferences against where the pods
    /// were then, so they are not checked again.
    Planned(&'d Plan),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooExpensive,
    NoPlace(Vec<Unschedulable>),
}

pub struct Simulator<'a> {
    scheduler: Scheduler<'a>,
    /// For each node, the pods that would have to move elsewhere.
    movable: Vec<Vec<Assignment>>,
    /// For each node, the pods that would end with the node.
    fixed: Vec<Vec<ConstraintSetId>>,
    needed: Vec<bool>,
    /// The nodes that only a forced evacuation may use, and only as a last resort.
    aside: Vec<usize>,
    room: FreeRoom,
    price_bound: PriceBound,
    floating: Placeholders,
    /// How many of those have no room as things are, unless that is yet to be counted.
    floating_without_room: Option<usize>,
    /// The placeholders that are bound to nodes.
    bound_placeholders: Vec<Assignment>,
}

impl<'a> Simulator<'a> {
    /// Creates a simulator in which the pending pods are already scheduled.
    pub fn new(problem: &'a Problem) -> Self {
        Self::avoiding(problem, &[])
    }

    /// Like [`Self::new`], but the `avoided` nodes get pods only if no other node has room, and the first of them last
    /// of all.
    pub fn avoiding(problem: &'a Problem, avoided: &[usize]) -> Self {
        Self::with_order(problem, avoided, avoided)
    }

    /// Like [`Self::avoiding`], but only the pending pods avoid the `spared` nodes. Evicted pods go where they would.
    pub fn sparing(problem: &'a Problem, spared: &[usize]) -> Self {
        Self::with_order(problem, spared, &[])
    }

    fn with_order(problem: &'a Problem, avoided_by_pending: &[usize], avoided_by_evicted: &[usize]) -> Self {
        let mut scheduler = Scheduler::new(problem);
        let nodes = problem.nodes.len();
        let penalties = room::penalties(nodes, avoided_by_pending);
        scheduler.usable_hosts[0].sort_by(|&one, &other| penalties[one].total_cmp(&penalties[other]));
        scheduler.effort = 0;
        scheduler.schedule_pending();
        scheduler.usable_hosts = Default::default();

        let mut movable = vec![Vec::new(); nodes];
        let mut fixed = vec![Vec::new(); nodes];
        let mut needed = vec![false; nodes];
        let mut bound_placeholders = Vec::new();
        for assignment in scheduler.assignments.iter().filter(|assignment| assignment.host < nodes) {
            needed[assignment.host] = true;
        }
        for (pod, given) in problem.pods.iter().enumerate() {
            let Some(host) = given.place.node() else { continue };
            let constraints = scheduler.classes.hard_of(pod);
            bound_placeholders.extend(given.needs.is_placeholder.then_some(Assignment { pod, host, constraints }));
            match given.place {
                Place::Movable(_) => movable[host].push(Assignment { pod, host, constraints }),
                Place::Preempting(_) => needed[host] = true,
                _ => fixed[host].push(constraints),
            }
        }
        let room = FreeRoom::new(&scheduler, avoided_by_evicted);
        let price_bound = PriceBound::new(&scheduler.catalogue);
        let floating = Placeholders::of(&scheduler);
        Self {
            scheduler,
            movable,
            fixed,
            needed,
            aside: Vec::new(),
            room,
            price_bound,
            floating,
            floating_without_room: None,
            bound_placeholders,
        }
    }

    /// Divides the bin-packing budget among this many simulations.
    pub fn expect(&mut self, simulations: usize) {
        self.scheduler.effort = pack::EFFORT / simulations.max(8) as u64;
    }

    /// Returns whether the node is to receive a pending pod, or a pod of a settled evacuation.
    pub fn is_needed(&self, node: usize) -> bool {
        self.needed[node]
    }

    /// Returns the pods that would have to move if the node went.
    pub fn pods_on(&self, node: usize) -> impl ExactSizeIterator<Item = usize> {
        self.movable[node].iter().map(|assignment| assignment.pod)
    }

    pub fn node_of(&self, pod: usize) -> Option<usize> {
        self.scheduler.problem.pods[pod].place.node()
    }

    /// Returns a number that two pods share if either could take the other's place in a plan.
    pub fn kind_of(&self, pod: usize) -> usize {
        self.scheduler.classes.of_pod[pod]
    }

    /// Returns for each of the `nodes` what its movable pods' share is of the lowest price of new machines for them all.
    pub fn worth(&self, nodes: &[usize]) -> Vec<f64> {
        let classes_on = |node: usize| self.pods_on(node).map(|pod| self.scheduler.classes.of_pod[pod]);
        let tariff = self.price_bound.tariff_for(&self.requests(nodes.iter().flat_map(|&node| classes_on(node))));
        nodes.iter().map(|&node| tariff.of(&self.requests(classes_on(node)))).collect()
    }

    fn requests(&self, pods: impl Iterator<Item = ClassId>) -> ResourceVector {
        let classes = &self.scheduler.classes;
        let mut total = classes.axes.measure(&Resources::default());
        for class in pods {
            total.add(&classes.all[class].requests, 1);
        }
        total
    }

    /// Returns where the evacuation's pods would go, and the replacement nodes that it would need. Changes nothing.
    pub fn consider(&mut self, evacuation: &Evacuation) -> Result<Plan, Refusal> {
        self.attempt(evacuation, false)
    }

    /// Like [`Self::consider`], but if the evacuation is possible, later simulations treat it as done.
    pub fn settle(&mut self, evacuation: &Evacuation) -> Result<Plan, Refusal> {
        self.attempt(evacuation, true)
    }

    /// Leaves the node its pods, and lets later simulations give it no more.
    pub fn close(&mut self, node: usize) {
        self.scheduler.cluster.hosts[node].readiness = Readiness::Closed;
        self.room.update(&self.scheduler, [node]);
        self.floating_without_room = None;
    }

    /// Closes a node that goes in a later wave. A forced evacuation may still use it, if a pod has no other place.
    pub fn set_aside(&mut self, node: usize) {
        if self.scheduler.cluster.hosts[node].readiness == Readiness::Up {
            self.close(node);
            self.aside.push(node);
        }
    }

    /// Takes [`Self::set_aside`] back for these nodes.
    pub fn put_back(&mut self, nodes: &[usize]) {
        let returned = self.aside.extract_if(.., |node| nodes.contains(node)).collect_vec();
        for &node in &returned {
            self.scheduler.cluster.hosts[node].readiness = Readiness::Up;
        }
        self.room.update(&self.scheduler, returned);
        self.floating_without_room = None;
        self.room.forget_shortlists();
    }

    fn attempt(&mut self, evacuation: &Evacuation, keep: bool) -> Result<Plan, Refusal> {
        let assignments = self.scheduler.assignments.len();
        let hosts = self.scheduler.cluster.hosts.len();
        let without_room = self.floating_without_room.unwrap_or_else(|| placeholders::count(&self.stranded_floating()));
        self.floating_without_room = Some(without_room);
        let pods = self.successors(evacuation.nodes);
        let before = evacuation.nodes.iter().map(|&node| self.vacate(node, Readiness::Closed, -1)).collect_vec();
        // Each pod would otherwise look at all these nodes before it finds that there is no other.
        let is_large = evacuation.nodes.len() > room::MAX_SCORED_HOSTS;
        if is_large {
            self.room.update(&self.scheduler, evacuation.nodes.iter().copied());
        }
        let mut outcome = self.reschedule(evacuation, pods);
        self.scheduler.usable_hosts[1].clear();
        if outcome.is_ok() && !evacuation.is_forced {
            let stranded = self.stranded_floating();
            if placeholders::count(&stranded) > without_room {
                let unschedulable = |pending: PendingPods| Unschedulable { pods: pending.pods, obstacles: Vec::new() };
                outcome = Err(Refusal::NoPlace(stranded.into_iter().map(unschedulable).collect()));
            }
        }
        if keep && outcome.is_ok() {
            self.floating_without_room = None;
            let used = self.scheduler.assignments[assignments..].iter().map(|assignment| assignment.host);
            let used = used.filter(|&host| host < self.fixed.len()).unique().collect_vec();
            for &node in &used {
                self.needed[node] = true;
            }
            self.aside.retain(|node| !evacuation.nodes.contains(node));
            self.room.update(&self.scheduler, used.into_iter().chain(evacuation.nodes.iter().copied()));
        } else {
            self.scheduler.rewind(assignments, hosts);
            for (&node, readiness) in evacuation.nodes.iter().zip(before) {
                self.vacate(node, readiness, 1);
            }
            if is_large {
                self.room.update(&self.scheduler, evacuation.nodes.iter().copied());
                self.room.forget_shortlists();
            }
        }
        outcome
    }

    /// Returns the floating placeholders that have no room beside the pods as they are now assigned. They are placed
    /// last, since kube-scheduler does not know of them.
    fn stranded_floating(&mut self) -> Vec<PendingPods> {
        let (assignments, hosts) = (self.scheduler.assignments.len(), self.scheduler.cluster.hosts.len());
        let stranded = self.floating.assign(&mut self.scheduler);
        self.scheduler.rewind(assignments, hosts);
        stranded
    }

    /// Removes the node's pods (`change` is -1) or restores them (1), sets its readiness, and returns the previous
    /// readiness. The node's domain still counts for spread, as it does until the Node is deleted.
    fn vacate(&mut self, node: usize, readiness: Readiness, change: i32) -> Readiness {
        let Scheduler { cluster, classes, .. } = &mut self.scheduler;
        for constraints in
            self.movable[node].iter().map(|assignment| assignment.constraints).chain(self.fixed[node].iter().copied())
        {
            cluster.add_pod(classes, node, constraints, change);
        }
        std::mem::replace(&mut cluster.hosts[node].readiness, readiness)
    }

    /// Returns the successors of these nodes' movable pods, largest first and placeholders last.
    fn successors(&mut self, nodes: &[usize]) -> Vec<Successor> {
        let evicted = nodes.iter().flat_map(|&node| &self.movable[node]).copied().collect_vec();
        // Of equal pods that leave one domain, the last has the fewest places, and so goes first.
        let mut pods = successor::of(&mut self.scheduler, &evicted);
        pods.reverse();
        let classes = &self.scheduler.classes.all;
        pods.sort_by_key(|pod| (classes[pod.class].needs.is_placeholder, Reverse(&classes[pod.class].requests)));
        pods
    }

    fn reschedule(&mut self, evacuation: &Evacuation, pods: Vec<Successor>) -> Result<Plan, Refusal> {
        let first = self.scheduler.assignments.len();
        let replacement = evacuation.replacement.and_then(|launch| self.scheduler.add_planned_host(launch));
        let pods = self.assign_among(pods, replacement.as_slice(), |pod| pod.on_new_node);
        let is_replacement_empty = replacement.is_some() && self.scheduler.assignments.len() == first;
        let pending = match evacuation.placement {
            Placement::Emptiest => self.assign_to_emptiest(pods),
            Placement::Unsteered => self.assign_unsteered(&pods),
            Placement::Packed => {
                let tariff = self.price_bound.tariff_for(&self.requests(pods.iter().map(|pod| pod.class)));
                let open = self
                    .room
                    .fullest_first()
                    .filter(|&node| self.scheduler.cluster.hosts[node].readiness == Readiness::Up);
                let hosts = evacuation.own_nodes.iter().copied().chain(open).collect_vec();
                refill::refill(&mut self.scheduler, hosts.into_iter(), &pods, tariff)
            }
            Placement::Proposed(plan) | Placement::Planned(plan) => {
                let unplanned = self.follow(plan, pods, evacuation);
                self.assign_to_emptiest(unplanned)
            }
        };
        let pending = self.assign_among(pending, evacuation.own_nodes, |pod| pod.on_existing_node);
        let min_price = || self.price_bound.of(&self.requests(pending.iter().map(|pod| pod.class)));
        if evacuation.max_price < u64::MAX && min_price() > evacuation.max_price as f64 {
            return Err(Refusal::TooExpensive);
        }

        let mut left = self.launch_for(&pending, evacuation);
        if evacuation.is_forced {
            // Headroom must not hold up a node that has to go.
            left.retain(|pending| !self.scheduler.classes.all[pending.class].needs.is_placeholder);
            self.assign_as_last_resort(&mut left, evacuation);
            self.displace_placeholders(&mut left);
        }
        let mut plan = self.scheduler.plan_since(first, left);
        plan.launches.extend(evacuation.replacement.filter(|_| is_replacement_empty).cloned());
        // Under `minValues`, the removal has to pay with enough different offers, and not only with the cheapest.
        let price_of =
            |launch: &Launch| launch.alternatives.as_ref().and_then(|all| all.price).unwrap_or(0).max(launch.price);
        let price = plan.launches.iter().fold(0u64, |sum, launch| sum.saturating_add(price_of(launch).max(1)));
        if !plan.unschedulable.is_empty() {
            Err(Refusal::NoPlace(plan.unschedulable))
        } else if price > evacuation.max_price {
            Err(Refusal::TooExpensive)
        } else {
            Ok(plan)
        }
    }

    /// Assigns each pod to the emptiest node that admits it, and returns the pods that no node admits.
    fn assign_to_emptiest(&mut self, mut pods: Vec<Successor>) -> Vec<Successor> {
        pods.retain(|&Successor { pod, on_existing_node: constraints, .. }| {
            let host = self.room.choose(&self.scheduler, constraints);
            if let Some(host) = host {
                self.scheduler.assign(Assignment { pod, host, constraints });
            }
            host.is_none()
        });
        pods
    }

    /// Assigns each pod to the first of the `hosts` that admits it, and returns the pods that none admits.
    fn assign_among(
        &mut self,
        mut pods: Vec<Successor>,
        hosts: &[usize],
        constraints: impl Fn(&Successor) -> ConstraintSetId,
    ) -> Vec<Successor> {
        pods.retain(|pod| !hosts.iter().any(|&host| self.scheduler.try_assign(pod.pod, host, constraints(pod))));
        pods
    }

    /// Returns the pods that some order leaves pending, and assigns the others.
    fn assign_unsteered(&mut self, pods: &[Successor]) -> Vec<Successor> {
        let first = self.scheduler.assignments.len();
        let hosts = self.scheduler.cluster.hosts.len();
        let mixed = pods.iter().enumerate().sorted_by_key(|(rank, _)| rank.reverse_bits()).map(|(_, pod)| *pod);
        let mut at_risk = HashMap::<ConstraintSetId, usize>::new();
        for order in [pods.to_vec(), mixed.collect()] {
            for order in [order.iter().rev().copied().collect(), order] {
                let left = self.assign_to_emptiest(order);
                self.scheduler.rewind(first, hosts);
                for (constraints, count) in left.iter().counts_by(|pod| pod.on_existing_node) {
                    at_risk.entry(constraints).and_modify(|max| *max = count.max(*max)).or_insert(count);
                }
            }
        }
        let is_at_risk = |pod: &Successor| match at_risk.get_mut(&pod.on_existing_node) {
            Some(left) if *left > 0 => {
                *left -= 1;
                true
            }
            _ => false,
        };
        let (mut pending, others): (Vec<_>, Vec<_>) = pods.iter().copied().partition(is_at_risk);
        pending.extend(self.assign_to_emptiest(others));
        pending
    }

    /// Assigns the pods as the `plan` has them, and returns those that it leaves out or that no longer fit.
    fn follow(&mut self, plan: &Plan, pods: Vec<Successor>, evacuation: &Evacuation) -> Vec<Successor> {
        let mut unplaced: IndexMap<usize, Successor> = pods.into_iter().map(|pod| (pod.pod, pod)).collect();
        // A static pool's launch is the evacuation's own replacement, and is not made twice.
        let pools = self.scheduler.catalogue.pools;
        let launch =
            |launch: &Launch| (!pools[launch.pool].is_static).then(|| self.scheduler.add_planned_host(launch))?;
        let launched = plan.launches.iter().map(launch).collect_vec();
        let first = self.scheduler.assignments.len();
        // A pod may have affinity to one that comes later.
        loop {
            let before = unplaced.len();
            for &(pod, destination) in &plan.placements {
                let is_open = |node: &usize| {
                    self.scheduler.cluster.hosts[*node].readiness == Readiness::Up
                        || evacuation.own_nodes.contains(node)
                };
                let host = match destination {
                    Destination::Node(node) => Some(node).filter(is_open),
                    Destination::Launch(launch) => launched[launch],
                };
                let Some((successor, host)) = unplaced.get(&pod).zip(host) else { continue };
                let constraints = match (evacuation.placement, destination) {
                    (Placement::Planned(_), _) => self.scheduler.classes.hard_of(pod),
                    (_, Destination::Node(_)) => successor.on_existing_node,
                    (_, Destination::Launch(_)) => successor.on_new_node,
                };
                if self.scheduler.try_assign(pod, host, constraints) {
                    unplaced.shift_remove(&pod);
                }
            }
            if unplaced.len() == before {
                break;
            }
        }
        for host in launched.into_iter().flatten() {
            if self.scheduler.assignments[first..].iter().any(|assignment| assignment.host == host) {
                self.scheduler.usable_hosts[1].push(host);
            } else {
                self.scheduler.remove_new_host(host);
            }
        }
        unplaced.into_values().collect()
    }

    /// Packs the `pods` onto new nodes, and returns those that get none.
    fn launch_for(&mut self, pods: &[Successor], evacuation: &Evacuation) -> Vec<PendingPods> {
        let mut kinds = IndexMap::<_, Vec<usize>>::new();
        for pod in pods {
            kinds.entry((pod.class, pod.on_new_node)).or_default().push(pod.pod);
        }
        let classes = &self.scheduler.classes;
        let pending = |((class, kept), pods): ((ClassId, ConstraintSetId), _)| {
            let has_preferences = classes.has_preferences(class);
            let mut relaxations = Vec::from_iter(has_preferences.then_some(kept));
            if evacuation.is_forced || !has_preferences {
                relaxations.extend(&classes.all[class].relaxations);
            }
            PendingPods { class, pods, relaxations }
        };
        let queue = kinds.into_iter().map(pending).collect();
        self.scheduler.schedule(queue)
    }

    /// Assigns the pods in the `queue` wherever their hard constraints allow, and leaves it those that fit nowhere.
    fn assign_as_last_resort(&mut self, queue: &mut Vec<PendingPods>, evacuation: &Evacuation) {
        let aside = self.aside.iter().filter(|node| !evacuation.nodes.contains(node));
        let closed = evacuation.own_nodes.iter().chain(aside).copied().collect_vec();
        for PendingPods { class, pods, .. } in &mut *queue {
            let hard = self.scheduler.classes.all[*class].hard;
            pods.retain(|&pod| {
                let open = self.room.choose(&self.scheduler, hard);
                !open.iter().chain(&closed).any(|&host| self.scheduler.try_assign(pod, host, hard))
            });
        }
        queue.retain(|pending| !pending.pods.is_empty());
    }

    /// Assigns the pods in the `queue` to the room that placeholders hold, and leaves it those that fit nowhere.
    fn displace_placeholders(&mut self, queue: &mut Vec<PendingPods>) {
        if queue.is_empty() {
            return;
        }
        let scheduler = &mut self.scheduler;
        let is_open = |held: &&Assignment| scheduler.cluster.hosts[held.host].readiness == Readiness::Up;
        let displaced = self.bound_placeholders.iter().filter(is_open).collect_vec();
        let count = |scheduler: &mut Scheduler, change| {
            for held in &displaced {
                scheduler.cluster.add_pod(&scheduler.classes, held.host, held.constraints, change);
            }
        };
        let hosts = displaced.iter().map(|held| held.host).unique().collect_vec();
        count(scheduler, -1);
        for PendingPods { class, pods, .. } in &mut *queue {
            let hard = scheduler.classes.all[*class].hard;
            pods.retain(|&pod| !hosts.iter().any(|&host| scheduler.try_assign(pod, host, hard)));
        }
        count(scheduler, 1);
        queue.retain(|pending| !pending.pods.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::tests::{labels, node, pods};

    #[test]
    fn a_pending_pod_needs_a_spared_node_only_if_no_other_has_room() {
        let none = labels(&[]);
        for (pending, spared, expected) in [
            (1, &[][..], [true, false, false]),
            (1, &[0], [false, true, false]),
            (1, &[0, 1], [false, false, true]),
            (2, &[0, 1], [false, true, true]),
        ] {
            let nodes = vec![node(&none, 4, Readiness::Up); 3];
            let problem = Problem { pods: pods(pending, "web", 3, |_| {}), nodes, ..Problem::default() };
            let simulator = Simulator::sparing(&problem, spared);
            assert_eq!([0, 1, 2].map(|node| simulator.is_needed(node)), expected, "{pending} pods, sparing {spared:?}");
        }
    }
}
