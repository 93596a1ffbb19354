//! Giving each pod a node that there is, or else the domains of one that is to be bought.
//!
//! Rules among zones depend only on how many pods each zone has. Once that is settled, packing has only the rules
//! within a node to keep.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::board::Board;
use super::classes::{ClassId, Classes, Stance, StanceId};
use super::market::{Cell, Market, SetId};
use super::pack::Demand;
use super::resources::Amounts;

/// The pods of one class that have no place yet.
#[derive(Clone)]
pub struct Line {
    pub class: ClassId,
    pub pods: Vec<usize>,
    /// How many steps of its ladder have proved of no use.
    pub given_up: usize,
}

#[derive(Clone)]
pub enum Spot {
    Host(usize),
    /// One of these cells, by its index.
    Cell(Rc<[Cell]>, usize),
}

pub struct Step {
    pub line: usize,
    pub pod: usize,
    pub stance: StanceId,
    pub spot: Spot,
}

/// What is to be packed, with the steps that it stands for: as many for each unit.
#[derive(Default)]
pub struct Order {
    pub demands: Vec<Demand>,
    pub steps: Vec<Vec<usize>>,
}

/// The cells that have an offer for a stance, each with its index and the lowest price there.
struct Options {
    cells: Rc<[Cell]>,
    open: Vec<(usize, u64)>,
    /// The groups of its companions that no daemon is in.
    seeks: Vec<usize>,
}

pub struct Draft<'s, 'a> {
    classes: &'s Classes<'a>,
    board: &'s mut Board<'a>,
    market: &'s mut Market<'a>,
    affordable: FixedBitSet,
    /// How many more pods may go to new nodes.
    quota: usize,
    options: HashMap<StanceId, Rc<Options>>,
    /// The groups that some pod wants to share a node with.
    sought: FixedBitSet,
    /// Demands of one unit, which such pods may join.
    parties: Vec<usize>,
    alike: HashMap<Demand, usize>,
    pub steps: Vec<Step>,
    pub order: Order,
}

impl<'s, 'a> Draft<'s, 'a> {
    /// The `hosts` to use are those that are up, and those that are starting. The board counts its pods
    /// until [`Self::retract`].
    pub fn new(
        classes: &'s Classes<'a>,
        board: &'s mut Board<'a>,
        market: &'s mut Market<'a>,
        hosts: &[Vec<usize>; 2],
        lines: &[Line],
        quota: usize,
    ) -> Self {
        let stances = lines.iter().flat_map(|line| &classes.all[line.class].ladder);
        let mut draft = Self {
            sought: stances.flat_map(|&stance| classes.stances[stance].companions.iter().copied()).collect(),
            affordable: market.within(&market.headroom),
            classes,
            board,
            market,
            quota,
            options: HashMap::new(),
            parties: Vec::new(),
            alike: HashMap::new(),
            steps: Vec::new(),
            order: Order::default(),
        };
        let mut served = vec![0; lines.len()];
        // A pod may need one that comes after it.
        loop {
            let before = draft.steps.len();
            for (index, line) in lines.iter().enumerate() {
                let mut hosts = hosts.each_ref().map(Vec::as_slice);
                while let Some(&pod) = line.pods.get(served[index])
                    && let Some((stance, spot)) = draft.find(line, &mut hosts)
                {
                    let step = Step { line: index, pod, stance, spot };
                    draft.count(&step, 1);
                    draft.steps.push(step);
                    served[index] += 1;
                }
            }
            if draft.steps.len() == before {
                return draft;
            }
        }
    }

    pub fn retract(mut self) -> (Vec<Step>, Order) {
        let steps = std::mem::take(&mut self.steps);
        for step in &steps {
            self.count(step, -1);
        }
        (steps, self.order)
    }

    fn count(&mut self, step: &Step, change: i32) {
        match &step.spot {
            Spot::Host(host) => self.board.seat(self.classes, *host, step.stance, change),
            Spot::Cell(cells, cell) => {
                let Cell { offers, domains, .. } = &cells[*cell];
                let passes = |filter| self.market.may_pass(*offers, filter);
                self.board.topology.count_pod(
                    self.classes,
                    &self.classes.stances[step.stance],
                    domains,
                    passes,
                    change,
                );
            }
        }
    }

    /// The hosts that are up, and those that are starting, lose those at their front that are of no more use.
    fn find(&mut self, line: &Line, hosts: &mut [&[usize]; 2]) -> Option<(StanceId, Spot)> {
        let (classes, class) = (self.classes, &self.classes.all[line.class]);
        for hosts in &mut *hosts {
            let useless = hosts.iter().take_while(|&&host| !self.board.hosts[host].suits(classes, class.bare)).count();
            *hosts = &hosts[useless..];
        }
        let among = |board: &Board, hosts: &[usize], stance| {
            hosts.iter().find(|&&host| board.admits(classes, host, stance)).map(|&host| (stance, Spot::Host(host)))
        };
        // kube-scheduler will use a node that is up, whatever the pod prefers.
        among(self.board, hosts[0], class.bare).or_else(|| {
            let mut ladder = class.ladder.iter().skip(line.given_up);
            ladder
                .find_map(|&stance| among(self.board, hosts[1], stance).or_else(|| Some((stance, self.order(stance)?))))
        })
    }

    fn order(&mut self, id: StanceId) -> Option<Spot> {
        let quota = self.quota.checked_sub(1)?;
        let (classes, options) = (self.classes, self.options(id));
        let (stance, topology) = (&classes.stances[id], &self.board.topology);
        let offered = options.open.iter().map(|&(cell, _)| &options.cells[cell].domains);
        let allowed = options.open.iter().filter(|&&(cell, _)| {
            topology.objection(classes, stance, &options.cells[cell].domains, &offered).is_none()
        });
        let ranked = allowed.sorted_by_key(|&&(cell, price)| {
            (Reverse(options.cells[cell].weight), topology.crowding(stance, &options.cells[cell].domains), price)
        });
        let seeks =
            options.seeks.iter().copied().filter(|&group| !topology.may_found(classes, stance, group)).collect_vec();
        let (cell, demand) = ranked.map(|&(cell, _)| cell).find_map(|cell| {
            let offers = options.cells[cell].offers;
            Some((
                cell,
                if seeks.is_empty() { self.demand(stance, offers) } else { self.join(stance, offers, &seeks)? },
            ))
        })?;
        self.order.steps[demand].push(self.steps.len());
        self.quota = quota;
        Some(Spot::Cell(options.cells.clone(), cell))
    }

    fn options(&mut self, id: StanceId) -> Rc<Options> {
        if let Some(known) = self.options.get(&id) {
            return known.clone();
        }
        let (classes, stance) = (self.classes, &self.classes.stances[id]);
        let (mut offers, mut seeks) = (self.market.admitted_by(classes, stance.filter), stance.companions.clone());
        if self.market.has_ruling_daemons {
            seeks.retain(|&group| self.market.offers.iter().all(|offer| offer.host.tally.count(group) == 0));
            let suited = self.market.those(|offer| {
                let has_company = |group| seeks.contains(group) || offer.host.tally.count(*group) > 0;
                offer.host.tally.room_for(&stance.tally) > 0 && stance.companions.iter().all(has_company)
            });
            offers = self.market.intern(&suited & self.market.set(offers));
        }
        let cells = self.market.cells(offers, classes.keys_of(stance));
        let price = |cell: &Cell| self.lowest_price(self.market.set(cell.offers), &classes.all[stance.class].requests);
        let open = cells.iter().enumerate().filter_map(|(index, cell)| Some((index, price(cell)?))).collect();
        self.options.entry(id).or_insert(Rc::new(Options { cells, open, seeks })).clone()
    }

    fn lowest_price(&self, offers: &FixedBitSet, requests: &Amounts) -> Option<u64> {
        let affordable = offers.ones().filter(|&offer| self.affordable[offer]).map(|offer| &self.market.offers[offer]);
        affordable.filter(|offer| requests.fits_in(&offer.host.free)).map(|offer| offer.price).next()
    }

    fn demand(&mut self, stance: &Stance, offers: SetId) -> usize {
        let requests = self.classes.all[stance.class].requests.clone();
        let demand = Demand { offers, requests, tally: stance.tally.clone(), count: 0 };
        let mut index = self.order.demands.len();
        if stance.tally.groups().any(|group| self.sought.contains(group)) {
            self.parties.push(index);
        } else {
            index = *self.alike.entry(demand.clone()).or_insert(index);
        }
        if index == self.order.demands.len() {
            self.order.demands.push(demand);
            self.order.steps.push(Vec::new());
        }
        self.order.demands[index].count += 1;
        index
    }

    /// Makes the pod one with the smallest party that has the company it `seeks`, and a node that fits them all.
    fn join(&mut self, stance: &Stance, offers: SetId, seeks: &[usize]) -> Option<usize> {
        let willing = self.parties.iter().copied().filter(|&party| {
            let tally = &self.order.demands[party].tally;
            seeks.iter().all(|&group| tally.count(group) > 0) && tally.room_for(&stance.tally) > 0
        });
        let (party, offers, requests) =
            willing.sorted_by_key(|&party| self.order.steps[party].len()).find_map(|party| {
                let demand = &self.order.demands[party];
                let (offers, mut requests) =
                    (self.market.set(demand.offers) & self.market.set(offers), demand.requests.clone());
                requests.add(&self.classes.all[stance.class].requests, 1);
                self.lowest_price(&offers, &requests).map(|_| (party, offers, requests))
            })?;
        let demand = &mut self.order.demands[party];
        (demand.offers, demand.requests) = (self.market.intern(offers), requests);
        demand.tally.add(&stance.tally, 1);
        Some(party)
    }
}
