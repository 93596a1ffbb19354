//! Choosing machines and their fillings together, for the lowest price.
//!
//! This is a cutting-stock problem. Demands are taken a batch at a time (`batch`). Where there are few, a batch is
//! solved by its linear relaxation and rounded (`dive`); where there are thousands, by buying the best filling again
//! and again. Effort is counted in steps rather than time, so a problem always has the same plan.

#![allow(clippy::cast_precision_loss, reason = "floats only rank fillings; what fits is decided in integers")]

mod batch;
mod dive;
mod simplex;

use std::collections::HashMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use self::batch::{Batch, Filling, Kind};
use super::market::{Market, Offer, SetId};
use super::resources::{Amounts, Resources};
use super::tally::Tally;

/// How many demands a batch takes, beside those that the last one handed on. Together they are at most 64.
const BATCH: usize = 32;
/// With more demands than this there are too many batches to solve each well, and variety fills the gaps anyway.
const MOST_TO_OPTIMISE: usize = 8 * BATCH;
/// For all batches together: a few tenths of a second.
pub const EFFORT: u64 = 25_000_000;

/// Units that are all alike. A unit is a pod, or several that must be together.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Demand {
    pub offers: SetId,
    pub requests: Amounts,
    pub tally: Tally,
    pub count: u32,
}

#[derive(Clone)]
pub struct Purchase {
    pub offer: usize,
    /// Demands, and how many units of each.
    pub contents: Vec<(usize, u32)>,
}

#[derive(Clone, Copy)]
enum Aim {
    Price,
    /// To use up as little as can be of the pools' limits.
    MinSavings,
}

/// Units are left out only where limits allow no more.
pub fn pack(market: &Market, demands: &[Demand], effort: u64) -> Vec<Purchase> {
    let units =
        |purchases: &[Purchase]| purchases.iter().flat_map(|each| &each.contents).map(|(_, count)| count).sum::<u32>();
    let cheapest = Packer::new(market, demands, Aim::Price).run(effort);
    if units(&cheapest) == demands.iter().map(|demand| demand.count).sum::<u32>() {
        return cheapest;
    }
    let thriftiest = Packer::new(market, demands, Aim::MinSavings).run(effort);
    if units(&thriftiest) > units(&cheapest) { thriftiest } else { cheapest }
}

struct Packer<'p> {
    market: &'p Market<'p>,
    demands: &'p [Demand],
    aim: Aim,
    left: Vec<u32>,
    headroom: Vec<Resources>,
    affordable: FixedBitSet,
    /// For batches whose demands have these sets of offers.
    kinds: HashMap<Vec<SetId>, Rc<[Kind]>>,
    purchases: Vec<Purchase>,
}

impl<'p> Packer<'p> {
    fn new(market: &'p Market, demands: &'p [Demand], aim: Aim) -> Self {
        Self {
            market,
            demands,
            aim,
            left: demands.iter().map(|demand| demand.count).collect(),
            headroom: market.headroom.clone(),
            affordable: market.within(&market.headroom),
            kinds: HashMap::new(),
            purchases: Vec::new(),
        }
    }

    fn run(mut self, effort: u64) -> Vec<Purchase> {
        // Those that can share a machine are together, and reversing the bits of their rank mixes their sizes.
        let by_size = (0..self.demands.len()).sorted_by_key(|&demand| &self.demands[demand].requests).enumerate();
        let queue = by_size.sorted_by_key(|&(rank, demand)| (self.demands[demand].offers, rank.reverse_bits()));
        let queue = queue.map(|(_, demand)| demand).collect_vec();
        let batches = queue.len().div_ceil(BATCH);
        let effort = (queue.len() <= MOST_TO_OPTIMISE).then(|| effort / batches.max(1) as u64);
        let mut members = Vec::new();
        for (index, fresh) in queue.chunks(BATCH).enumerate() {
            members.extend(fresh);
            while !self.buy(&members, effort, index + 1 < batches) {
                self.affordable = self.market.within(&self.headroom);
                self.kinds.clear();
            }
            members.retain(|&demand| self.left[demand] > 0);
        }
        self.purchases
    }

    /// Whether the limits allowed it all. With `hand_on`, the worst machine is left for the next batch to fill better.
    fn buy(&mut self, members: &[usize], effort: Option<u64>, hand_on: bool) -> bool {
        let sets = members.iter().map(|&demand| self.demands[demand].offers).sorted().dedup().collect_vec();
        if !self.kinds.contains_key(&sets) {
            self.kinds.insert(sets.clone(), self.kinds_for(&sets));
        }
        let kinds = self.kinds[&sets].clone();
        let mut batch = Batch::new(members.iter().map(|&demand| &self.demands[demand]), &sets, &kinds);
        for (item, &demand) in members.iter().enumerate() {
            self.left[demand] *= u32::from(batch.worth[item] > 0.0);
        }
        let left = members.iter().map(|&demand| self.left[demand]).collect_vec();
        let mut fillings = match effort {
            Some(effort) => dive::solve(&mut batch, &left, effort),
            None => batch.greedy(left, None),
        };
        fillings.sort_by(|one, other| batch.merit(other, &batch.worth).total_cmp(&batch.merit(one, &batch.worth)));
        fillings.pop_if(|worst| hand_on && worst.contents().count() <= BATCH);
        let mut allowed = true;
        for filling @ Filling { kind, .. } in &fillings {
            let offer = &self.market.offers[kinds[*kind].offer];
            if self.headroom[offer.pool].broken_by(offer.capacity).is_some() {
                allowed = false;
                continue;
            }
            self.headroom[offer.pool].spend(offer.capacity, 1);
            let contents = filling.contents().map(|(item, count)| (members[item], count)).collect_vec();
            for &(demand, count) in &contents {
                self.left[demand] -= count;
            }
            self.purchases.push(Purchase { offer: kinds[*kind].offer, contents });
        }
        allowed
    }

    /// The offers that no cheaper one makes pointless, cheapest first.
    fn kinds_for(&self, sets: &[SetId]) -> Rc<[Kind]> {
        let offers = self.affordable.ones().map(|index| {
            let offer = &self.market.offers[index];
            let serves = sets.iter().positions(|&set| self.market.set(set)[index]).map(|bit| 1u64 << bit).sum();
            Kind { offer: index, cost: self.cost(offer), free: offer.host.free.clone(), serves }
        });
        let mut kinds: Vec<Kind> = Vec::new();
        for kind in offers.filter(|kind| kind.serves != 0).sorted_by(|one, other| one.cost.total_cmp(&other.cost)) {
            if !kinds.iter().rev().any(|cheaper| cheaper.holds(kind.serves, &kind.free)) {
                kinds.push(kind);
            }
        }
        kinds.into()
    }

    /// Where prices are equal, or all zero, fewer and smaller machines win.
    fn cost(&self, offer: &Offer) -> f64 {
        const LIMIT_IS_WORTH: f64 = 1e12;
        let size = offer.host.free.0[0].max(0) as f64 / 1e3 + offer.host.free.0[1].max(0) as f64 / 4e12;
        let price = offer.price as f64 + 0.001 * (1.0 + size);
        let shares = self.market.headroom[offer.pool]
            .iter()
            .map(|(name, left)| offer.capacity.get(name) as f64 / left.max(1) as f64);
        match self.aim {
            Aim::Price => price,
            Aim::MinSavings => price + LIMIT_IS_WORTH * shares.fold(0.0, f64::max),
        }
    }
}
