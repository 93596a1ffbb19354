//! One run of the scheduler, from a problem to its plan.

use std::cmp::Reverse;
use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;

use super::board::{Board, Host};
use super::classes::{Classes, StanceId};
use super::draft::{Draft, Line, Order, Spot, Step};
use super::market::Market;
use super::pack::{self, Purchase};
use super::problem::{Place, Problem, Readiness};
use super::resources::Resources;
use super::selection::{Labels, Site};
use super::tally::Tally;
use super::topology::Topology;
use super::{Launch, Plan, Seat, Unschedulable, obstacle};

#[derive(Clone, Copy)]
pub struct Seating {
    pub pod: usize,
    pub host: usize,
    pub stance: StanceId,
}

pub struct Round<'a> {
    pub problem: &'a Problem<'a>,
    pub classes: Classes<'a>,
    pub board: Board<'a>,
    pub market: Market<'a>,
    /// The hosts that a draft may use: those that are up, and those that are starting.
    pub open: [Vec<usize>; 2],
    /// For each packing.
    pub effort: u64,
    pub seats: Vec<Seating>,
    /// The offer behind each host that is not one of the problem's nodes.
    bought: Vec<usize>,
}

impl<'a> Round<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        static NONE: Labels = Labels::new();
        let mut classes = Classes::new(problem);
        let bare = |classes: &Classes, pod: usize| classes.all[classes.of_pod[pod]].bare;
        let daemons = problem.pods.iter().positions(|pod| pod.place == Place::Everywhere);
        let daemons: Vec<StanceId> = daemons.map(|pod| bare(&classes, pod)).collect();
        let mut market = Market::new(&problem.pools, &mut classes, &daemons);
        for filter in classes.groups.all.iter().filter_map(|group| group.nodes) {
            market.admitted_by(&classes, filter);
        }
        let mut hosts = Vec::new();
        for node in &problem.nodes {
            let site =
                Site { name: Some(node.name), layers: [node.labels, &NONE, &NONE], chosen: None, taints: &node.taints };
            let (domains, free) = (classes.groups.locate(&site), classes.axes.measure(&node.allocatable));
            hosts.push(Host { site, domains, free, tally: Tally::default(), readiness: node.readiness });
        }
        let mut board = Board { hosts: Vec::new(), topology: Topology::new(&classes) };
        for mut host in hosts {
            let expected = host.expect(&classes, if host.readiness == Readiness::Starting { &daemons } else { &[] });
            board.open(&classes, host, &expected);
        }
        for (index, pod) in problem.pods.iter().enumerate() {
            if let Place::Bound(node) | Place::Movable(node) | Place::Leaving(node) = pod.place {
                board.seat(&classes, node, bare(&classes, index), 1);
            }
        }
        let open = [Readiness::Up, Readiness::Starting]
            .map(|wanted| board.hosts.iter().positions(|host| host.readiness == wanted).collect());
        Self { problem, classes, board, market, open, effort: pack::EFFORT, bought: Vec::new(), seats: Vec::new() }
    }

    pub fn play(mut self) -> Plan {
        let left = self.serve_waiting();
        self.plan_since(0, left)
    }

    /// Returns those that are left.
    pub fn serve_waiting(&mut self) -> Vec<Line> {
        let mut waiting = IndexMap::<_, Vec<usize>>::new();
        for (index, pod) in self.problem.pods.iter().enumerate() {
            match pod.place {
                Place::Promised(node) if self.keep_promise(index, node) => {}
                Place::Promised(_) | Place::Wanted => {
                    waiting.entry(self.classes.of_pod[index]).or_default().push(index);
                }
                _ => {}
            }
        }
        self.serve(waiting.into_iter().map(|(class, pods)| Line { class, pods, given_up: 0 }).collect())
    }

    pub fn serve(&mut self, mut lines: Vec<Line>) -> Vec<Line> {
        lines.sort_by_key(|line| {
            let class = &self.classes.all[line.class];
            let follows = !(class.needs.affinity.required.is_empty() && class.needs.affinity.preferred.is_empty());
            (Reverse(class.needs.priority), follows, Reverse(&class.requests))
        });
        while !lines.is_empty() && self.advance(&mut lines) {
            lines.retain(|line| !line.pods.is_empty());
        }
        lines
    }

    pub fn seat(&mut self, seating: Seating) {
        self.board.seat(&self.classes, seating.host, seating.stance, 1);
        self.seats.push(seating);
    }

    /// Takes back all but so many seats, and all but so many hosts.
    pub fn rewind(&mut self, seats: usize, hosts: usize) {
        for Seating { host, stance, .. } in self.seats.drain(seats..) {
            self.board.seat(&self.classes, host, stance, -1);
        }
        for host in hosts..self.board.hosts.len() {
            if self.board.hosts[host].readiness != Readiness::Closed {
                self.give_back(host);
            }
        }
        self.board.hosts.truncate(hosts);
        self.bought.truncate(hosts - self.problem.nodes.len());
    }

    /// Packing afresh would not find the same tight fit. A node that is still starting was checked against the rules
    /// among domains in an order that is lost.
    fn keep_promise(&mut self, pod: usize, node: usize) -> bool {
        let (stance, host) = (self.classes.all[self.classes.of_pod[pod]].bare, &self.board.hosts[node]);
        let kept = match host.readiness {
            Readiness::Starting => host.suits(&self.classes, stance),
            Readiness::Up => self.board.admits(&self.classes, node, stance),
            Readiness::Closed => false,
        };
        if kept {
            self.seat(Seating { pod, host: node, stance });
        }
        kept
    }

    /// Whether another go could get further.
    fn advance(&mut self, lines: &mut [Line]) -> bool {
        let (mut steps, order, purchases) = self.propose(lines);
        let first_new = self.board.hosts.len();
        let mut units: Vec<_> = order
            .demands
            .iter()
            .zip(&order.steps)
            .map(|(demand, steps)| steps.chunks(steps.len() / demand.count as usize))
            .collect();
        for Purchase { offer, contents } in purchases {
            let host = self.buy(offer);
            for (demand, count) in contents {
                units[demand]
                    .by_ref()
                    .take(count as usize)
                    .flatten()
                    .for_each(|&step| steps[step].spot = Spot::Host(host));
            }
        }
        let first_seat = self.seats.len();
        let refused = self.seat_all(steps);
        let (seated, used): (HashSet<_>, HashSet<_>) =
            self.seats[first_seat..].iter().map(|seat| (seat.pod, seat.host)).unzip();
        for host in first_new..self.board.hosts.len() {
            if used.contains(&host) { self.open[1].push(host) } else { self.give_back(host) }
        }
        for line in &mut *lines {
            line.pods.retain(|&pod| !seated.contains(&pod));
        }
        if self.seats.len() > first_seat {
            return true;
        }
        let mut relaxed = false;
        for line in refused.iter().map(|step| step.line).unique() {
            if lines[line].given_up + 1 < self.classes.all[lines[line].class].ladder.len() {
                lines[line].given_up += 1;
                relaxed = true;
            }
        }
        relaxed
    }

    /// Where limits leave pods over, fewer are drafted: the first in line, whose spread does not count on the rest.
    fn propose(&mut self, lines: &[Line]) -> (Vec<Step>, Order, Vec<Purchase>) {
        let mut quota = usize::MAX;
        loop {
            let (steps, order) =
                Draft::new(&self.classes, &mut self.board, &mut self.market, &self.open, lines, quota).retract();
            let purchases = pack::pack(&self.market, &order.demands, self.effort);
            let pods_in = |&(demand, count): &(usize, u32)| {
                order.steps[demand].len() / order.demands[demand].count as usize * count as usize
            };
            let packed: usize = purchases.iter().flat_map(|purchase| &purchase.contents).map(pods_in).sum();
            let ordered: usize = order.steps.iter().map(Vec::len).sum();
            if packed == ordered {
                return (steps, order, purchases);
            }
            // The first in line are the largest, so as many of them may not fit either.
            quota = if quota == usize::MAX { packed } else { packed.min(ordered * 4 / 5) };
        }
    }

    /// Returns the steps that the nodes, as they will be, do not admit.
    fn seat_all(&mut self, mut steps: Vec<Step>) -> Vec<Step> {
        loop {
            let before = steps.len();
            steps.retain(|&Step { pod, stance, ref spot, .. }| match *spot {
                Spot::Host(host) if self.board.admits(&self.classes, host, stance) => {
                    self.seat(Seating { pod, host, stance });
                    false
                }
                _ => true,
            });
            if steps.len() == before {
                return steps;
            }
        }
    }

    fn buy(&mut self, index: usize) -> usize {
        let offer = &self.market.offers[index];
        self.market.headroom[offer.pool].spend(offer.capacity, 1);
        self.bought.push(index);
        self.board.open(&self.classes, offer.host.clone(), &offer.daemons)
    }

    fn give_back(&mut self, host: usize) {
        let offer = &self.market.offers[self.bought[host - self.problem.nodes.len()]];
        self.market.headroom[offer.pool].spend(offer.capacity, -1);
        self.board.withdraw(&self.classes, host, &offer.daemons);
    }

    /// Of the seats from this one on.
    pub fn plan_since(&self, first: usize, lines: Vec<Line>) -> Plan {
        let (classes, mut launches) = (&self.classes, IndexMap::new());
        let mut seat = |pod: usize, host: usize| {
            let Some(bought) = host.checked_sub(self.problem.nodes.len()) else { return Seat::Node(host) };
            let entry = launches.entry(bought);
            let index = entry.index();
            let launch = entry.or_insert_with(|| self.launch(self.bought[bought]));
            launch.requests.add(&self.problem.pods[pod].needs.requests);
            launch.pods.push(pod);
            Seat::Launch(index)
        };
        let seats = self.seats[first..].iter().map(|&Seating { pod, host, .. }| (pod, seat(pod, host))).collect();
        let leftover = |Line { class, pods, .. }| {
            let obstacle = |pool| obstacle::find(classes, &self.board.topology, &self.market, class, pool);
            Unschedulable { pods, obstacles: (0..self.problem.pools.len()).map(obstacle).collect() }
        };
        Plan { seats, launches: launches.into_values().collect(), leftovers: lines.into_iter().map(leftover).collect() }
    }

    fn launch(&self, offer: usize) -> Launch {
        let (offer, mut requests) = (&self.market.offers[offer], Resources::default());
        for &daemon in &offer.daemons {
            requests.add(&self.classes.all[self.classes.stances[daemon].class].needs.requests);
        }
        Launch {
            pool: offer.pool,
            instance_type: offer.instance_type,
            offering: offer.offering,
            price: offer.price,
            chosen: offer.host.site.chosen.as_deref().cloned().unwrap_or_default(),
            requests,
            pods: Vec::new(),
        }
    }
}
