//! A batch of a few dozen demands, and the heuristics that fill one machine with the most valuable of them.

use itertools::Itertools;
use smallvec::SmallVec;

use super::Demand;
use crate::schedule::catalogue::OfferSetId;
use crate::schedule::host_topology::HostTopology;
use crate::schedule::resources::ResourceVector;

/// The number of bin types that the greedy search samples for each machine.
const SAMPLE_SIZE: usize = 12;

/// An offer as bin-packing sees it.
pub struct BinType {
    pub offer: usize,
    pub cost: f64,
    pub free: ResourceVector,
    /// A bit for each of the batch's offer sets that contains this offer.
    pub serves: u64,
}

impl BinType {
    pub fn holds(&self, sets: u64, used: &ResourceVector) -> bool {
        self.serves & sets == sets && used.fits_in(&self.free)
    }
}

/// A cutting-stock pattern: one machine and the units in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub bin_type: usize,
    /// The number of units of each item.
    pub counts: Vec<u32>,
}

impl Pattern {
    pub fn contents(&self) -> impl Iterator<Item = (usize, u32)> {
        self.counts.iter().copied().enumerate().filter(|(_, count)| *count > 0)
    }

    pub fn value(&self, values: &[f64]) -> f64 {
        self.counts.iter().zip(values).map(|(count, value)| f64::from(*count) * value).sum()
    }

    /// Returns how many copies of this pattern the units that are `left` can fill.
    pub fn times_in(&self, left: &[u32]) -> u32 {
        self.contents().map(|(item, count)| left[item] / count).min().unwrap_or(0)
    }

    pub fn take_from(&self, left: &mut [u32], times: u32) -> impl Iterator<Item = Self> + use<> {
        for (item, count) in self.contents() {
            left[item] -= count * times;
        }
        std::iter::repeat_n(self.clone(), times as usize)
    }
}

struct Item<'b> {
    requests: &'b ResourceVector,
    host_topology: &'b HostTopology,
    set: u64,
}

pub struct Batch<'b> {
    items: Vec<Item<'b>>,
    pub bin_types: &'b [BinType],
    /// For each item, the cost of one unit on a machine full of that item, or zero if no machine holds it.
    pub unit_cost: Vec<f64>,
    /// The number of steps spent so far.
    pub effort: u64,
}

impl<'b> Batch<'b> {
    pub fn new(demands: impl Iterator<Item = &'b Demand>, sets: &[OfferSetId], bin_types: &'b [BinType]) -> Self {
        let item = |demand: &'b Demand| Item {
            requests: &demand.requests,
            host_topology: &demand.host_topology,
            set: 1 << sets.partition_point(|&set| set < demand.offers),
        };
        let items = demands.map(item).collect_vec();
        let unit_cost = |item: &Item| {
            let min_share = 1.0 / f64::from(HostTopology::default().room_for(item.host_topology));
            let share = |bin_type: &BinType| {
                item.requests
                    .zip(&bin_type.free)
                    .map(|(wanted, free)| wanted as f64 / free.max(1) as f64)
                    .fold(min_share, f64::max)
            };
            let holding = bin_types.iter().filter(|bin_type| bin_type.holds(item.set, item.requests));
            holding.map(|bin_type| bin_type.cost * share(bin_type)).reduce(f64::min).unwrap_or(0.0)
        };
        Self { unit_cost: items.iter().map(unit_cost).collect(), items, bin_types, effort: 0 }
    }

    pub fn cost(&self, patterns: &[Pattern]) -> f64 {
        patterns.iter().map(|pattern| self.bin_types[pattern.bin_type].cost).sum()
    }

    pub fn value_per_cost(&self, pattern: &Pattern, values: &[f64]) -> f64 {
        pattern.value(values) / self.bin_types[pattern.bin_type].cost
    }

    pub fn holds(&self, bin_type: usize, item: usize) -> bool {
        self.bin_types[bin_type].holds(self.items[item].set, self.items[item].requests)
    }

    /// Returns the pattern that puts these units in the cheapest bin type that holds them. Returns `None` if no bin
    /// type does, or if there are no units.
    pub fn cheapest_pattern(&mut self, counts: Vec<u32>) -> Option<Pattern> {
        let mut contents = counts.iter().zip(&self.items).filter(|(count, _)| **count > 0).peekable();
        let mut used = ResourceVector(SmallVec::from_elem(0, contents.peek()?.1.requests.0.len()));
        let mut sets = 0;
        for (count, item) in contents {
            used.add(item.requests, (*count).into());
            sets |= item.set;
        }
        let bin_type = self.bin_types.iter().position(|bin_type| bin_type.holds(sets, &used))?;
        self.effort += (bin_type + counts.len()) as u64 / 2;
        Some(Pattern { bin_type, counts })
    }

    /// Fills one machine, starting with the `seed` item, and going on with the item that has the most value for its
    /// share of the remaining room. A scarce resource weighs more, which keeps the resources in balance.
    pub fn fill(&mut self, bin_type: usize, seed: Option<usize>, values: &[f64], left: &[u32]) -> Option<Pattern> {
        let mut free = self.bin_types[bin_type].free.clone();
        let mut host_topology = HostTopology::default();
        let mut counts = vec![0; left.len()];
        let wanted = |&item: &usize| {
            left[item] > 0 && values[item] > 0.0 && self.bin_types[bin_type].serves & self.items[item].set != 0
        };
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
                .min(host_topology.room_for(item.host_topology));
            if count == 0 {
                candidates.retain(|item| *item != next);
                continue;
            }
            counts[next] += count;
            free.add(item.requests, -i64::from(count));
            host_topology.add(item.host_topology, count.cast_signed());
        }
        self.cheapest_pattern(counts)
    }

    /// Packs greedily: repeatedly takes the best pattern that holds the most valuable remaining unit.
    pub fn greedy(&mut self, mut left: Vec<u32>, values: Option<&[f64]>) -> Vec<Pattern> {
        // A unit that is in surplus in the linear relaxation has no value there, but must still be packed.
        let values = self
            .unit_cost
            .iter()
            .enumerate()
            .map(|(item, unit_cost)| values.map_or(*unit_cost, |values| values[item].max(unit_cost / 100.0)));
        let values = values.collect_vec();
        let mut patterns = Vec::new();
        let mut winners = Vec::new();
        while let Some(seed) =
            (0..left.len()).filter(|&item| left[item] > 0).max_by(|&one, &other| values[one].total_cmp(&values[other]))
        {
            let holding = (0..self.bin_types.len()).filter(|&bin_type| self.holds(bin_type, seed)).collect_vec();
            // Each machine samples a different part of a long list, plus the last two winners.
            let stride = holding.len().div_ceil(SAMPLE_SIZE).max(1);
            let sample = holding.iter().skip(patterns.len() % stride).step_by(stride).chain(holding.first());
            let tried = sample
                .chain(winners.iter().rev().take(2))
                .copied()
                .filter(|&bin_type| self.holds(bin_type, seed))
                .unique()
                .collect_vec();
            let filled =
                tried.into_iter().filter_map(|bin_type| self.fill(bin_type, Some(seed), &values, &left)).collect_vec();
            let Some(best) = filled
                .into_iter()
                .max_by(|one, other| self.value_per_cost(one, &values).total_cmp(&self.value_per_cost(other, &values)))
            else {
                break;
            };
            winners.push(best.bin_type);
            let times = best.times_in(&left);
            patterns.extend(best.take_from(&mut left, times));
        }
        patterns
    }
}
