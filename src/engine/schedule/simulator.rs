//! Simulates the removal of nodes.
//!
//! Evicted pods come back in no known order, and kube-scheduler spreads them over the free room. A simulation therefore
//! spreads them in several orders, and launches nodes for every pod that any of the orders leaves pending.

#![allow(clippy::cast_precision_loss, reason = "floats only rank hosts, and rule out what is far too expensive")]

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use indexmap::IndexMap;
use itertools::Itertools;

use super::classes::{ClassId, ConstraintSetId};
use super::cluster_state::Host;
use super::placer::PendingPods;
use super::problem::{Place, Problem, Readiness};
use super::resources::ResourceVector;
use super::scheduler::{Assignment, Scheduler};
use super::{Launch, Unschedulable, pack};

/// The number of hosts that are scored for a pod, taken from the emptiest hosts that fit it.
const MAX_SCORED_HOSTS: usize = 16;
/// Exchange rates between CPU and memory, as powers of two around 4 GiB for a core.
const EXCHANGE_RATES: std::ops::RangeInclusive<i32> = -6..=6;

/// Nodes to remove together.
pub struct Evacuation<'d> {
    pub nodes: &'d [usize],
    /// The highest total price that the replacement nodes may have.
    pub max_price: u64,
    /// Whether to try several orders of the evicted pods. If false, only the easiest is tried: largest first.
    pub tries_several_orders: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooExpensive,
    NoPlace(Unschedulable),
}

#[derive(Clone, Copy)]
struct EvictedPod {
    pod: usize,
    class: ClassId,
    /// The pod's constraints, including the preferences that its current node satisfies.
    constraints: ConstraintSetId,
    relaxation_level: usize,
}

/// A sort key that puts the emptiest node first: the node's free share in billionths, and its index.
type Rank = (Reverse<i64>, usize);

pub struct Simulator<'a> {
    scheduler: Scheduler<'a>,
    /// For each node, the pods that would have to move elsewhere.
    movable: Vec<Vec<Assignment>>,
    /// For each node, the pods that would end with the node.
    fixed: Vec<Vec<ConstraintSetId>>,
    needed: Vec<bool>,
    /// The reciprocals of each node's allocatable CPU and memory.
    scales: Vec<[f64; 2]>,
    /// The amount subtracted from each node's free share, so that candidates for removal are the last to get pods.
    penalties: Vec<f64>,
    /// The ready nodes, emptiest first, with their free resources between simulations.
    free_by_rank: BTreeMap<Rank, ResourceVector>,
    /// Each node's latest key in `free_by_rank`.
    ranks: Vec<Option<Rank>>,
    /// For each constraint set, the emptiest nodes that fit it, and whether that list is complete.
    shortlists: HashMap<ConstraintSetId, (Vec<usize>, bool)>,
    /// For each exchange rate, the lowest price of one unit of capacity.
    unit_prices: Vec<f64>,
}

/// Combines CPU and memory into one number at this exchange rate.
fn units(amounts: &ResourceVector, rate: i32) -> f64 {
    amounts.0[0].max(0) as f64 + amounts.0[1].max(0) as f64 * 2f64.powi(rate - 32)
}

/// Returns each node's penalty. The first of the `avoided` nodes has the highest.
fn penalties(problem: &Problem, avoided: &[usize]) -> Vec<f64> {
    let mut penalties = vec![0.0; problem.nodes.len()];
    for (rank, &node) in avoided.iter().rev().enumerate() {
        // A node's free shares of CPU and memory add up to at most 2, so the penalty always outweighs them.
        penalties[node] = 4.0 * (rank + 1) as f64;
    }
    penalties
}

impl<'a> Simulator<'a> {
    /// Creates a simulator in which the pending pods are already scheduled.
    pub fn new(problem: &'a Problem) -> Self {
        Self::avoiding(problem, &[])
    }

    /// Like [`Self::new`], but the `avoided` nodes get pods only if no other node has room, and the first of them last
    /// of all.
    pub fn avoiding(problem: &'a Problem, avoided: &[usize]) -> Self {
        let penalties = penalties(problem, avoided);
        Self::with_penalties(problem, &penalties.clone(), penalties)
    }

    /// Like [`Self::avoiding`], but only the pending pods avoid the `spared` nodes. Evicted pods go where they would.
    pub fn sparing(problem: &'a Problem, spared: &[usize]) -> Self {
        Self::with_penalties(problem, &penalties(problem, spared), penalties(problem, &[]))
    }

    fn with_penalties(problem: &'a Problem, for_pending: &[f64], penalties: Vec<f64>) -> Self {
        let mut scheduler = Scheduler::new(problem);
        let nodes = problem.nodes.len();
        scheduler.usable_hosts[0].sort_by(|&one, &other| for_pending[one].total_cmp(&for_pending[other]));
        scheduler.effort = 0;
        scheduler.schedule_pending();
        let mut movable = vec![Vec::new(); nodes];
        let mut fixed = vec![Vec::new(); nodes];
        let mut needed = vec![false; nodes];
        for assignment in scheduler.assignments.iter().filter(|assignment| assignment.host < nodes) {
            needed[assignment.host] = true;
        }
        for (pod, given) in problem.pods.iter().enumerate() {
            let constraints = scheduler.classes.all[scheduler.classes.of_pod[pod]].hard;
            match given.place {
                Place::Movable(host) => movable[host].push(Assignment { pod, host, constraints }),
                Place::Bound(host) | Place::Leaving(host) => fixed[host].push(constraints),
                _ => {}
            }
        }
        let scale = |node: &super::Node| {
            let allocatable = scheduler.classes.axes.measure(&node.allocatable);
            [0, 1].map(|axis| 1.0 / allocatable.0[axis].max(1) as f64)
        };
        let unit_price = |rate| {
            let offers = scheduler.catalogue.offers.iter().filter(|offer| offer.available);
            offers.map(|offer| offer.price as f64 / units(&offer.host.free, rate).max(1.0)).fold(f64::MAX, f64::min)
        };
        let scales = problem.nodes.iter().map(scale).collect();
        let unit_prices = EXCHANGE_RATES.map(unit_price).collect();
        let [up, _] = std::mem::take(&mut scheduler.usable_hosts);
        let ranks = vec![None; nodes];
        let free_by_rank = BTreeMap::new();
        let shortlists = HashMap::new();
        let mut simulator =
            Self { scheduler, movable, fixed, needed, scales, penalties, free_by_rank, ranks, shortlists, unit_prices };
        simulator.update_ranks(up);
        simulator
    }

    /// Divides the bin-packing budget among this many simulations.
    pub fn expect(&mut self, simulations: usize) {
        self.scheduler.effort = pack::EFFORT / simulations.max(8) as u64;
    }

    /// Returns whether the node is to receive a pending pod, or a pod of a settled evacuation.
    pub fn is_needed(&self, node: usize) -> bool {
        self.needed[node]
    }

    pub fn is_overfull(&self, node: usize) -> bool {
        self.scheduler.cluster.hosts[node].free.0.iter().any(|free| *free < 0)
    }

    pub fn pods_on(&self, node: usize) -> usize {
        self.movable[node].len()
    }

    /// Returns a lower bound on the price of new machines for the node's movable pods alone.
    pub fn min_replacement_price(&self, node: usize) -> f64 {
        self.min_price(
            self.movable[node]
                .iter()
                .map(|assignment| self.scheduler.classes.constraint_sets[assignment.constraints].class),
        )
    }

    fn min_price(&self, pods: impl Iterator<Item = ClassId>) -> f64 {
        let mut requests = pods.map(|class| &self.scheduler.classes.all[class].requests);
        let Some(mut total) = requests.next().cloned() else { return 0.0 };
        for more in requests {
            total.add(more, 1);
        }
        EXCHANGE_RATES.zip(&self.unit_prices).map(|(rate, price)| units(&total, rate) * price).fold(0.0, f64::max)
    }

    /// Returns the replacement nodes that the evacuation would need. Changes nothing.
    pub fn consider(&mut self, evacuation: &Evacuation) -> Result<Vec<Launch>, Refusal> {
        self.attempt(evacuation, false)
    }

    /// Like [`Self::consider`], but if the evacuation is possible, later simulations treat it as done.
    pub fn settle(&mut self, evacuation: &Evacuation) -> Result<Vec<Launch>, Refusal> {
        self.attempt(evacuation, true)
    }

    /// Leaves the node its pods, and lets later simulations give it no more.
    pub fn close(&mut self, node: usize) {
        self.scheduler.cluster.hosts[node].readiness = Readiness::Closed;
        self.update_ranks([node]);
    }

    fn attempt(&mut self, evacuation: &Evacuation, keep: bool) -> Result<Vec<Launch>, Refusal> {
        let assignments = self.scheduler.assignments.len();
        let hosts = self.scheduler.cluster.hosts.len();
        let pods = self.evicted_pods(evacuation.nodes);
        let before = evacuation.nodes.iter().map(|&node| self.vacate(node, Readiness::Closed, -1)).collect_vec();
        let outcome = self.reschedule(evacuation, &pods);
        self.scheduler.usable_hosts[1].clear();
        if keep && outcome.is_ok() {
            let used = self.scheduler.assignments[assignments..]
                .iter()
                .map(|assignment| assignment.host)
                .filter(|&host| host < self.fixed.len());
            let used = used.unique().collect_vec();
            for &node in &used {
                self.needed[node] = true;
            }
            self.update_ranks(used.into_iter().chain(evacuation.nodes.iter().copied()));
        } else {
            self.scheduler.rewind(assignments, hosts);
            for (&node, readiness) in evacuation.nodes.iter().zip(before) {
                self.vacate(node, readiness, 1);
            }
        }
        outcome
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

    /// Returns the movable pods of these nodes, largest first.
    fn evicted_pods(&mut self, nodes: &[usize]) -> Vec<EvictedPod> {
        let Scheduler { cluster, classes, .. } = &mut self.scheduler;
        let mut evicted_pods = Vec::new();
        for &Assignment { pod, host, constraints } in nodes.iter().flat_map(|&node| &self.movable[node]) {
            let class = classes.constraint_sets[constraints].class;
            let hard = classes.all[class].hard;
            let relaxations = &classes.all[class].relaxations;
            let mut level = None;
            if relaxations.len() > 1 {
                cluster.add_pod(classes, host, constraints, -1);
                level = relaxations.iter().position(|&constraints| cluster.admits(classes, host, constraints));
                cluster.add_pod(classes, host, constraints, 1);
            }
            evicted_pods.push(EvictedPod {
                pod,
                class,
                constraints: level.map_or(hard, |level| relaxations[level]),
                relaxation_level: level.unwrap_or(0),
            });
        }
        evicted_pods.sort_by(|one, other| classes.all[other.class].requests.cmp(&classes.all[one.class].requests));
        evicted_pods
    }

    fn reschedule(&mut self, evacuation: &Evacuation, pods: &[EvictedPod]) -> Result<Vec<Launch>, Refusal> {
        let first = self.scheduler.assignments.len();
        let hosts = self.scheduler.cluster.hosts.len();
        let mut orders = vec![pods.to_vec()];
        if evacuation.tries_several_orders {
            let mixed = pods
                .iter()
                .enumerate()
                .sorted_by_key(|(rank, _)| rank.reverse_bits())
                .map(|(_, pod)| *pod)
                .collect_vec();
            orders.extend([pods.iter().rev().copied().collect(), mixed.iter().rev().copied().collect(), mixed]);
        }
        let mut at_risk = HashMap::<ConstraintSetId, usize>::new();
        for order in orders {
            let left = self.assign_to_existing(order);
            self.scheduler.rewind(first, hosts);
            if evacuation.max_price < u64::MAX
                && self.min_price(left.iter().map(|pod| pod.class)) > evacuation.max_price as f64
            {
                return Err(Refusal::TooExpensive);
            }
            for (constraints, count) in left.iter().counts_by(|pod| pod.constraints) {
                at_risk.entry(constraints).and_modify(|max| *max = count.max(*max)).or_insert(count);
            }
        }
        let is_at_risk = |pod: &EvictedPod| match at_risk.get_mut(&pod.constraints) {
            Some(left) if *left > 0 => {
                *left -= 1;
                true
            }
            _ => false,
        };
        let (mut pending, others): (Vec<_>, Vec<_>) = pods.iter().copied().partition(is_at_risk);
        pending.extend(self.assign_to_existing(others));
        let mut queue = IndexMap::<_, Vec<usize>>::new();
        for EvictedPod { pod, class, relaxation_level, .. } in pending {
            queue.entry((class, relaxation_level)).or_default().push(pod);
        }
        let left = self.scheduler.schedule(
            queue
                .into_iter()
                .map(|((class, relaxation_level), pods)| PendingPods { class, pods, relaxation_level })
                .collect(),
        );
        let mut plan = self.scheduler.plan_since(first, left.into_iter().take(1).collect());
        let price = plan.launches.iter().fold(0u64, |sum, launch| sum.saturating_add(launch.price.max(1)));
        match plan.unschedulable.pop() {
            Some(unschedulable) => Err(Refusal::NoPlace(unschedulable)),
            None if price > evacuation.max_price => Err(Refusal::TooExpensive),
            None => Ok(plan.launches),
        }
    }

    /// Assigns each pod to the emptiest node that admits it, and returns the pods that no node admits.
    fn assign_to_existing(&mut self, mut pods: Vec<EvictedPod>) -> Vec<EvictedPod> {
        pods.retain(|&EvictedPod { pod, constraints, .. }| {
            let host = self.choose(constraints);
            if let Some(host) = host {
                self.scheduler.assign(Assignment { pod, host, constraints });
            }
            host.is_none()
        });
        pods
    }

    fn choose(&mut self, constraints: ConstraintSetId) -> Option<usize> {
        let Scheduler { cluster, classes, .. } = &self.scheduler;
        let scales = &self.scales;
        let penalties = &self.penalties;
        let requests = &classes.all[classes.constraint_sets[constraints].class].requests;
        let admits = |&host: &usize| {
            cluster.hosts[host].readiness == Readiness::Up && cluster.admits(classes, host, constraints)
        };
        let room = |host: usize| {
            (0..2)
                .map(|axis| (cluster.hosts[host].free.0[axis] - requests.0[axis]) as f64 * scales[host][axis])
                .sum::<f64>()
                - penalties[host]
        };
        let with_room =
            || self.free_by_rank.iter().filter(|(_, free)| requests.fits_in(free)).map(|((_, host), _)| *host);
        let (shortlist, is_complete) = self.shortlists.entry(constraints).or_insert_with(|| {
            let filter = &classes.groups.filters[classes.constraint_sets[constraints].filter];
            let shortlist = with_room()
                .filter(|&host| filter.admits(&cluster.hosts[host].attributes))
                .take(MAX_SCORED_HOSTS)
                .collect_vec();
            let is_complete = shortlist.len() < MAX_SCORED_HOSTS;
            (shortlist, is_complete)
        });
        let mut best = None;
        for (room, host) in shortlist.iter().map(|&host| (room(host), host)) {
            if best.is_none_or(|(best_room, _)| room > best_room) && admits(&host) {
                best = Some((room, host));
            }
        }
        best.map(|(_, host)| host).or_else(|| if *is_complete { None } else { with_room().find(admits) })
    }

    /// Updates the ranks of the `changed` nodes. Ranking all nodes each time would make simulating every node
    /// quadratic.
    fn update_ranks(&mut self, changed: impl IntoIterator<Item = usize>) {
        for node in changed {
            let Host { free, readiness, .. } = &self.scheduler.cluster.hosts[node];
            let shares = [0, 1].map(|axis| free.0[axis] as f64 * self.scales[node][axis]);
            #[expect(clippy::cast_possible_truncation, reason = "a billionth of a node makes no difference")]
            let room = ((shares[0] + shares[1] - self.penalties[node]) * 1e9) as i64;
            let rank = (Reverse(room), node);
            if let Some(old) = self.ranks[node].replace(rank) {
                self.free_by_rank.remove(&old);
            }
            if *readiness == Readiness::Up {
                self.free_by_rank.insert(rank, free.clone());
            }
        }
        // Free room only shrinks, so a complete list stays complete.
        self.shortlists.retain(|_, (_, is_complete)| *is_complete);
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
