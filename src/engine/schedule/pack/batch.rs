//! A few dozen demands, and filling one machine with the most valuable of them.

use itertools::Itertools;
use smallvec::SmallVec;

use super::Demand;
use crate::schedule::market::SetId;
use crate::schedule::resources::Amounts;
use crate::schedule::tally::Tally;

/// How many kinds are tried for each machine of a greedy plan.
const TRIED: usize = 12;

pub struct Kind {
    pub offer: usize,
    pub cost: f64,
    pub free: Amounts,
    /// A bit for each of the batch's sets of offers that it is in.
    pub serves: u64,
}

impl Kind {
    pub fn holds(&self, sets: u64, used: &Amounts) -> bool {
        self.serves & sets == sets && used.fits_in(&self.free)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Filling {
    pub kind: usize,
    /// Of each item.
    pub counts: Vec<u32>,
}

impl Filling {
    pub fn contents(&self) -> impl Iterator<Item = (usize, u32)> {
        self.counts.iter().copied().enumerate().filter(|(_, count)| *count > 0)
    }

    pub fn value(&self, values: &[f64]) -> f64 {
        self.counts.iter().zip(values).map(|(count, value)| f64::from(*count) * value).sum()
    }

    /// How often it can be bought from what is `left`.
    pub fn times_in(&self, left: &[u32]) -> u32 {
        self.contents().map(|(item, count)| left[item] / count).min().unwrap_or(0)
    }

    pub fn take_from(&self, left: &mut [u32], times: u32) -> impl Iterator<Item = Self> + use<> {
        self.contents().for_each(|(item, count)| left[item] -= count * times);
        std::iter::repeat_n(self.clone(), times as usize)
    }
}

struct Item<'b> {
    requests: &'b Amounts,
    tally: &'b Tally,
    set: u64,
}

pub struct Batch<'b> {
    items: Vec<Item<'b>>,
    pub kinds: &'b [Kind],
    /// What a unit would cost among its own kind, or zero if no machine holds it.
    pub worth: Vec<f64>,
    /// Steps so far.
    pub effort: u64,
}

impl<'b> Batch<'b> {
    pub fn new(demands: impl Iterator<Item = &'b Demand>, sets: &[SetId], kinds: &'b [Kind]) -> Self {
        let item = |demand: &'b Demand| Item {
            requests: &demand.requests,
            tally: &demand.tally,
            set: 1 << sets.partition_point(|&set| set < demand.offers),
        };
        let items = demands.map(item).collect_vec();
        let worth = |item: &Item| {
            let least = 1.0 / f64::from(Tally::default().room_for(item.tally));
            let share = |kind: &Kind| {
                item.requests
                    .along(&kind.free)
                    .map(|(wanted, free)| wanted as f64 / free.max(1) as f64)
                    .fold(least, f64::max)
            };
            let holding = kinds.iter().filter(|kind| kind.holds(item.set, item.requests));
            holding.map(|kind| kind.cost * share(kind)).reduce(f64::min).unwrap_or(0.0)
        };
        Self { worth: items.iter().map(worth).collect(), items, kinds, effort: 0 }
    }

    pub fn cost(&self, fillings: &[Filling]) -> f64 {
        fillings.iter().map(|filling| self.kinds[filling.kind].cost).sum()
    }

    pub fn merit(&self, filling: &Filling, values: &[f64]) -> f64 {
        filling.value(values) / self.kinds[filling.kind].cost
    }

    pub fn holds(&self, kind: usize, item: usize) -> bool {
        self.kinds[kind].holds(self.items[item].set, self.items[item].requests)
    }

    /// In the cheapest kind that holds them. `None` if there is none, or nothing to hold.
    pub fn house(&mut self, counts: Vec<u32>) -> Option<Filling> {
        let mut contents = counts.iter().zip(&self.items).filter(|(count, _)| **count > 0).peekable();
        let (mut used, mut sets) = (Amounts(SmallVec::from_elem(0, contents.peek()?.1.requests.0.len())), 0);
        for (count, item) in contents {
            used.add(item.requests, (*count).into());
            sets |= item.set;
        }
        let kind = self.kinds.iter().position(|kind| kind.holds(sets, &used))?;
        self.effort += (kind + counts.len()) as u64 / 2;
        Some(Filling { kind, counts })
    }

    /// Starts with the `seed`, and goes on with whatever is worth most for its share of the room that is left. A
    /// resource that runs short weighs more, which keeps them in balance.
    pub fn fill(&mut self, kind: usize, seed: Option<usize>, values: &[f64], left: &[u32]) -> Option<Filling> {
        let (mut free, mut tally, mut counts) = (self.kinds[kind].free.clone(), Tally::default(), vec![0; left.len()]);
        let wanted =
            |&item: &usize| left[item] > 0 && values[item] > 0.0 && self.kinds[kind].serves & self.items[item].set != 0;
        let mut candidates: SmallVec<[usize; 64]> = (0..left.len()).filter(wanted).collect();
        let mut seed = seed;
        loop {
            self.effort += candidates.len() as u64 + 1;
            candidates.retain(|item| counts[*item] < left[*item] && self.items[*item].requests.fits_in(&free));
            let weights: SmallVec<[f64; 4]> = free.0.iter().map(|&free| 1.0 / free.max(1) as f64).collect();
            let density = |&item: &usize| {
                let shares =
                    self.items[item].requests.0.iter().zip(&weights).map(|(wanted, weight)| *wanted as f64 * weight);
                (item, values[item] / shares.sum::<f64>())
            };
            let densest =
                || candidates.iter().map(density).max_by(|one, other| one.1.total_cmp(&other.1)).map(|(item, _)| item);
            let Some(next) = seed.take().or_else(densest) else { break };
            let item = &self.items[next];
            let count = item
                .requests
                .times_in(&free)
                .div_ceil(3)
                .min(left[next] - counts[next])
                .min(tally.room_for(item.tally));
            if count == 0 {
                candidates.retain(|item| *item != next);
                continue;
            }
            counts[next] += count;
            free.add(item.requests, -i64::from(count));
            tally.add(item.tally, count.cast_signed());
        }
        self.house(counts)
    }

    /// Again and again, the best machine that holds the most valuable unit.
    pub fn greedy(&mut self, mut left: Vec<u32>, values: Option<&[f64]>) -> Vec<Filling> {
        // A unit that is in surplus for the relaxation still has to be housed.
        let values = self
            .worth
            .iter()
            .enumerate()
            .map(|(item, worth)| values.map_or(*worth, |values| values[item].max(worth / 100.0)));
        let (values, mut fillings, mut winners) = (values.collect_vec(), Vec::new(), Vec::new());
        while let Some(seed) =
            (0..left.len()).filter(|&item| left[item] > 0).max_by(|&one, &other| values[one].total_cmp(&values[other]))
        {
            let holding = (0..self.kinds.len()).filter(|&kind| self.holds(kind, seed)).collect_vec();
            // Of a long list, each machine tries another part, along with what has done well before.
            let stride = holding.len().div_ceil(TRIED).max(1);
            let sample = holding.iter().skip(fillings.len() % stride).step_by(stride).chain(holding.first());
            let tried = sample
                .chain(winners.iter().rev().take(2))
                .copied()
                .filter(|&kind| self.holds(kind, seed))
                .unique()
                .collect_vec();
            let filled = tried.into_iter().filter_map(|kind| self.fill(kind, Some(seed), &values, &left)).collect_vec();
            let Some(best) =
                filled.into_iter().max_by(|one, other| self.merit(one, &values).total_cmp(&self.merit(other, &values)))
            else {
                break;
            };
            winners.push(best.kind);
            let times = best.times_in(&left);
            fillings.extend(best.take_from(&mut left, times));
        }
        fillings
    }
}
