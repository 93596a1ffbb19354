//! Trying what would follow if some nodes went.
//!
//! Their pods come back in no known order, and kube-scheduler spreads them over the room that there is. So a trial
//! spreads them in several orders, and buys for every pod that any of those leaves over.

#![allow(clippy::cast_precision_loss, reason = "floats only rank hosts, and rule out what is far too dear")]

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use indexmap::IndexMap;
use itertools::Itertools;

use super::board::Host;
use super::classes::{ClassId, StanceId};
use super::draft::Line;
use super::problem::{Place, Problem, Readiness};
use super::resources::Amounts;
use super::round::{Round, Seating};
use super::{Launch, Unschedulable, pack};

/// How many of the emptiest hosts that suit a pod are compared for it.
const LIKELY: usize = 16;
/// Rates of exchange between CPU and memory, as powers of two around 4 GiB for a core.
const RATES: std::ops::RangeInclusive<i32> = -6..=6;

pub struct Evacuation<'d> {
    pub nodes: &'d [usize],
    /// What their replacements may cost together.
    pub most: u64,
    /// Otherwise only the kindest order is tried, which has the largest pods first.
    pub wary: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooDear,
    NoPlace(Unschedulable),
}

#[derive(Clone, Copy)]
struct Evictee {
    pod: usize,
    class: ClassId,
    /// It keeps the preferences that hold where it is now.
    stance: StanceId,
    given_up: usize,
}

/// A node's room, in billionths, and the node.
type Rank = (Reverse<i64>, usize);

pub struct Simulator<'a> {
    round: Round<'a>,
    /// Of each node: the pods that would have to go elsewhere, and those that would end with it.
    movable: Vec<Vec<Seating>>,
    fixed: Vec<Vec<StanceId>>,
    needed: Vec<bool>,
    /// One over each node's allocatable CPU and memory.
    scales: Vec<[f64; 2]>,
    /// What is taken off each node's room, so that those which had better go are the last to get pods.
    handicaps: Vec<f64>,
    /// The nodes that are up, the emptiest first, with what they have free between trials.
    rooms: BTreeMap<Rank, Amounts>,
    /// Each node's latest key in that.
    ranks: Vec<Option<Rank>>,
    /// The first of those that suit a stance, and whether they are all.
    likely: HashMap<StanceId, (Vec<usize>, bool)>,
    /// For each rate, the lowest price of a unit of room.
    unit_prices: Vec<f64>,
}

fn units(amounts: &Amounts, rate: i32) -> f64 {
    amounts.0[0].max(0) as f64 + amounts.0[1].max(0) as f64 * 2f64.powi(rate - 32)
}

impl<'a> Simulator<'a> {
    /// The pods that wait are served first.
    pub fn new(problem: &'a Problem) -> Self {
        Self::sparing(problem, &[])
    }

    /// The `spared` nodes get pods only where no other has room, and the first of them last of all.
    pub fn sparing(problem: &'a Problem, spared: &[usize]) -> Self {
        let (mut round, nodes) = (Round::new(problem), problem.nodes.len());
        let mut handicaps = vec![0.0f64; nodes];
        for (rank, &node) in spared.iter().rev().enumerate() {
            // No node has more room than 2.
            handicaps[node] = 4.0 * (rank + 1) as f64;
        }
        round.open[0].sort_by(|&one, &other| handicaps[one].total_cmp(&handicaps[other]));
        round.effort = 0;
        round.serve_waiting();
        let (mut movable, mut fixed, mut needed) =
            (vec![Vec::new(); nodes], vec![Vec::new(); nodes], vec![false; nodes]);
        round.seats.iter().filter(|seat| seat.host < nodes).for_each(|seat| needed[seat.host] = true);
        for (pod, given) in problem.pods.iter().enumerate() {
            let stance = round.classes.all[round.classes.of_pod[pod]].bare;
            match given.place {
                Place::Movable(host) => movable[host].push(Seating { pod, host, stance }),
                Place::Bound(host) | Place::Leaving(host) => fixed[host].push(stance),
                _ => {}
            }
        }
        let scale = |node: &super::Node| {
            let whole = round.classes.axes.measure(&node.allocatable);
            [0, 1].map(|axis| 1.0 / whole.0[axis].max(1) as f64)
        };
        let unit_price = |rate| {
            let offers = round.market.offers.iter().filter(|offer| offer.available);
            offers.map(|offer| offer.price as f64 / units(&offer.host.free, rate).max(1.0)).fold(f64::MAX, f64::min)
        };
        let (scales, unit_prices) = (problem.nodes.iter().map(scale).collect(), RATES.map(unit_price).collect());
        let [up, _] = std::mem::take(&mut round.open);
        let (ranks, (rooms, likely)) = (vec![None; nodes], Default::default());
        let mut trials = Self { round, movable, fixed, needed, scales, handicaps, rooms, ranks, likely, unit_prices };
        trials.rank(up);
        trials
    }

    /// Shares the effort of packing among so many trials.
    pub fn expect(&mut self, trials: usize) {
        self.round.effort = pack::EFFORT / trials.max(8) as u64;
    }

    /// Whether a pod that waits, or one of a settled departure, is to go there.
    pub fn is_needed(&self, node: usize) -> bool {
        self.needed[node]
    }

    pub fn is_overfull(&self, node: usize) -> bool {
        self.round.board.hosts[node].free.0.iter().any(|free| *free < 0)
    }

    pub fn pods_on(&self, node: usize) -> usize {
        self.movable[node].len()
    }

    /// No machines for the node's pods alone could cost less.
    pub fn worth(&self, node: usize) -> f64 {
        self.least_price(self.movable[node].iter().map(|seat| self.round.classes.stances[seat.stance].class))
    }

    fn least_price(&self, pods: impl Iterator<Item = ClassId>) -> f64 {
        let mut requests = pods.map(|class| &self.round.classes.all[class].requests);
        let Some(mut total) = requests.next().cloned() else { return 0.0 };
        requests.for_each(|more| total.add(more, 1));
        RATES.zip(&self.unit_prices).map(|(rate, price)| units(&total, rate) * price).fold(0.0, f64::max)
    }

    /// The machines that it would take. Nothing changes.
    pub fn consider(&mut self, departure: &Evacuation) -> Result<Vec<Launch>, Refusal> {
        self.attempt(departure, false)
    }

    /// The same, and if it can be done, later trials take it as done.
    pub fn settle(&mut self, departure: &Evacuation) -> Result<Vec<Launch>, Refusal> {
        self.attempt(departure, true)
    }

    fn attempt(&mut self, departure: &Evacuation, keep: bool) -> Result<Vec<Launch>, Refusal> {
        let (seats, hosts) = (self.round.seats.len(), self.round.board.hosts.len());
        let pods = self.evictees(departure.nodes);
        let before = departure.nodes.iter().map(|&node| self.vacate(node, Readiness::Closed, -1)).collect_vec();
        let outcome = self.rehouse(departure, &pods);
        self.round.open[1].clear();
        if keep && outcome.is_ok() {
            let used = self.round.seats[seats..].iter().map(|seat| seat.host).filter(|&host| host < self.fixed.len());
            let used = used.unique().collect_vec();
            for &node in &used {
                self.needed[node] = true;
            }
            self.rank(used.into_iter().chain(departure.nodes.iter().copied()));
        } else {
            self.round.rewind(seats, hosts);
            for (&node, readiness) in departure.nodes.iter().zip(before) {
                self.vacate(node, readiness, 1);
            }
        }
        outcome
    }

    /// Its domain goes on counting for spread, as it does until its Node is gone. Returns how it was.
    fn vacate(&mut self, node: usize, readiness: Readiness, change: i32) -> Readiness {
        let Round { board, classes, .. } = &mut self.round;
        for stance in self.movable[node].iter().map(|seat| seat.stance).chain(self.fixed[node].iter().copied()) {
            board.seat(classes, node, stance, change);
        }
        std::mem::replace(&mut board.hosts[node].readiness, readiness)
    }

    /// The largest first.
    fn evictees(&mut self, nodes: &[usize]) -> Vec<Evictee> {
        let (Round { board, classes, .. }, mut evictees) = (&mut self.round, Vec::new());
        for &Seating { pod, host, stance } in nodes.iter().flat_map(|&node| &self.movable[node]) {
            let class = classes.stances[stance].class;
            let (bare, ladder) = (classes.all[class].bare, &classes.all[class].ladder);
            let mut step = None;
            if ladder.len() > 1 {
                board.seat(classes, host, stance, -1);
                step = ladder.iter().position(|&stance| board.admits(classes, host, stance));
                board.seat(classes, host, stance, 1);
            }
            evictees.push(Evictee {
                pod,
                class,
                stance: step.map_or(bare, |step| ladder[step]),
                given_up: step.unwrap_or(0),
            });
        }
        evictees.sort_by(|one, other| classes.all[other.class].requests.cmp(&classes.all[one.class].requests));
        evictees
    }

    fn rehouse(&mut self, departure: &Evacuation, pods: &[Evictee]) -> Result<Vec<Launch>, Refusal> {
        let (first, hosts) = (self.round.seats.len(), self.round.board.hosts.len());
        let mut orders = vec![pods.to_vec()];
        if departure.wary {
            let mixed = pods
                .iter()
                .enumerate()
                .sorted_by_key(|(rank, _)| rank.reverse_bits())
                .map(|(_, pod)| *pod)
                .collect_vec();
            orders.extend([pods.iter().rev().copied().collect(), mixed.iter().rev().copied().collect(), mixed]);
        }
        let mut unsure = HashMap::<StanceId, usize>::new();
        for order in orders {
            let left = self.spread(order);
            self.round.rewind(first, hosts);
            if departure.most < u64::MAX && self.least_price(left.iter().map(|pod| pod.class)) > departure.most as f64 {
                return Err(Refusal::TooDear);
            }
            for (stance, count) in left.iter().counts_by(|pod| pod.stance) {
                unsure.entry(stance).and_modify(|most| *most = count.max(*most)).or_insert(count);
            }
        }
        let is_unsure = |pod: &Evictee| {
            unsure.get_mut(&pod.stance).is_some_and(|left| left.checked_sub(1).map(|less| *left = less).is_some())
        };
        let (mut homeless, others): (Vec<_>, Vec<_>) = pods.iter().copied().partition(is_unsure);
        homeless.extend(self.spread(others));
        let mut lines = IndexMap::<_, Vec<usize>>::new();
        for Evictee { pod, class, given_up, .. } in homeless {
            lines.entry((class, given_up)).or_default().push(pod);
        }
        let left = self
            .round
            .serve(lines.into_iter().map(|((class, given_up), pods)| Line { class, pods, given_up }).collect());
        let mut plan = self.round.plan_since(first, left.into_iter().take(1).collect());
        let price = plan.launches.iter().fold(0u64, |sum, launch| sum.saturating_add(launch.price.max(1)));
        match plan.leftovers.pop() {
            Some(leftover) => Err(Refusal::NoPlace(leftover)),
            None if price > departure.most => Err(Refusal::TooDear),
            None => Ok(plan.launches),
        }
    }

    /// Seats each pod on the emptiest node that admits it, and returns those for which there is none.
    fn spread(&mut self, mut pods: Vec<Evictee>) -> Vec<Evictee> {
        pods.retain(|&Evictee { pod, stance, .. }| {
            let host = self.choose(stance);
            host.map(|host| self.round.seat(Seating { pod, host, stance })).is_none()
        });
        pods
    }

    fn choose(&mut self, stance: StanceId) -> Option<usize> {
        let (Round { board, classes, .. }, scales, handicaps) = (&self.round, &self.scales, &self.handicaps);
        let requests = &classes.all[classes.stances[stance].class].requests;
        let admits =
            |&host: &usize| board.hosts[host].readiness == Readiness::Up && board.admits(classes, host, stance);
        let room = |host: usize| {
            (0..2)
                .map(|axis| (board.hosts[host].free.0[axis] - requests.0[axis]) as f64 * scales[host][axis])
                .sum::<f64>()
                - handicaps[host]
        };
        let roomy = || self.rooms.iter().filter(|(_, free)| requests.fits_in(free)).map(|((_, host), _)| *host);
        let (likely, are_all) = self.likely.entry(stance).or_insert_with(|| {
            let filter = &classes.groups.filters[classes.stances[stance].filter];
            let likely = roomy().filter(|&host| filter.admits(&board.hosts[host].site)).take(LIKELY).collect_vec();
            let are_all = likely.len() < LIKELY;
            (likely, are_all)
        });
        let mut best = None;
        for (room, host) in likely.iter().map(|&host| (room(host), host)) {
            if best.is_none_or(|(most, _)| room > most) && admits(&host) {
                best = Some((room, host));
            }
        }
        best.map(|(_, host)| host).or_else(|| if *are_all { None } else { roomy().find(admits) })
    }

    /// Only the nodes that have changed, or a trial of every node would cost the square of their number.
    fn rank(&mut self, changed: impl IntoIterator<Item = usize>) {
        for node in changed {
            let Host { free, readiness, .. } = &self.round.board.hosts[node];
            let shares = [0, 1].map(|axis| free.0[axis] as f64 * self.scales[node][axis]);
            #[expect(clippy::cast_possible_truncation, reason = "a billionth of a node makes no difference")]
            let room = ((shares[0] + shares[1] - self.handicaps[node]) * 1e9) as i64;
            let rank = (Reverse(room), node);
            if let Some(old) = self.ranks[node].replace(rank) {
                self.rooms.remove(&old);
            }
            if *readiness == Readiness::Up {
                self.rooms.insert(rank, free.clone());
            }
        }
        // Room only shrinks, so a list that is complete stays so.
        self.likely.retain(|_, (_, are_all)| *are_all);
    }
}
