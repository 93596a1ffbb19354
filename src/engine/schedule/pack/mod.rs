//! Bin-packing: chooses machines and their pods together, for the lowest price.
//!
//! This is a cutting-stock problem. Demands are packed a batch at a time (`batch`). With few demands, a batch is solved
//! by rounding its linear relaxation (`dive`); with thousands, by repeatedly taking the best pattern. Effort is counted
//! in steps rather than time, so a problem always has the same plan.

#![allow(clippy::cast_precision_loss, reason = "floats only rank fillings; what fits is decided in integers")]

mod batch;
mod dive;
mod merge;
mod simplex;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use self::batch::{Batch, BinType, Pattern};
use self::merge::Merged;
use super::catalogue::{Offer, OfferCatalogue, OfferSetId};
use super::headroom::Headroom;
use super::host_topology::HostTopology;
use super::resources::ResourceVector;

/// The number of demands that a batch takes, besides those carried over from the last batch. The total is at most 64.
const BATCH_SIZE: usize = 32;
/// With more demands than this there are too many batches to solve each well, and variety fills the gaps anyway.
const MAX_DEMANDS_TO_OPTIMISE: usize = 8 * BATCH_SIZE;
/// A batch tops up at most this many earlier nodes, so that packing takes linear time.
const MAX_OPEN_NODES: usize = 64;
/// The number of items that [`fill`] tries as the first in the room.
const MAX_SEEDS: usize = 8;
/// The step budget of all batches together, which takes a few tenths of a second.
pub const EFFORT: u64 = 25_000_000;

/// A number of identical units to pack. A unit is a pod, or several pods that must share a node.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Demand {
    pub offers: OfferSetId,
    pub requests: ResourceVector,
    pub host_topology: HostTopology,
    pub count: u32,
}

#[derive(Clone)]
pub struct PackedNode {
    pub offer: usize,
    /// The demands on this node, each with its number of units.
    pub contents: Vec<(usize, u32)>,
}

#[derive(Clone, Copy)]
enum Objective {
    Price,
    /// Use as little of the pools' limits as possible.
    LimitUsage,
}

/// Packs the demands onto new nodes. Units are left out only if the pools' limits allow no more nodes.
pub fn pack(catalogue: &OfferCatalogue, demands: &[Demand], effort: u64) -> Vec<PackedNode> {
    let units = |packed_nodes: &[PackedNode]| {
        packed_nodes.iter().flat_map(|each| &each.contents).map(|(_, count)| count).sum::<u32>()
    };
    let merged = Merged::new(demands);
    let pack_for = |objective| merged.deal_out(Packer::new(catalogue, &merged.demands, objective).run(effort));
    let cheapest = pack_for(Objective::Price);
    if units(&cheapest) == demands.iter().map(|demand| demand.count).sum::<u32>() {
        return cheapest;
    }
    let most_compact = pack_for(Objective::LimitUsage);
    if units(&most_compact) > units(&cheapest) { most_compact } else { cheapest }
}

/// Returns how many units of each of the `demands`, at most 64, fill the `free` room with the most of these `values`.
/// Their offers are ignored.
pub fn fill(free: &ResourceVector, demands: &[Demand], values: &[f64]) -> Vec<u32> {
    let room = [BinType { offer: 0, cost: 1.0, free: free.clone(), serves: u64::MAX }];
    let mut batch = Batch::new(demands.iter(), &[], &room);
    let left = demands.iter().map(|demand| demand.count).collect_vec();
    let seeds = (0..demands.len()).step_by(demands.len().div_ceil(MAX_SEEDS).max(1));
    let patterns = seeds.filter_map(|seed| batch.fill(0, Some(seed), values, &left));
    patterns
        .max_by(|one, other| one.value(values).total_cmp(&other.value(values)))
        .map(|best| best.counts)
        .unwrap_or_default()
}

struct Packer<'p> {
    catalogue: &'p OfferCatalogue<'p>,
    demands: &'p [Demand],
    objective: Objective,
    left: Vec<u32>,
    headroom: Headroom,
    launchable: FixedBitSet,
    /// Caches the bin types for batches whose demands have these offer sets.
    bin_types: HashMap<Vec<OfferSetId>, Rc<[BinType]>>,
    packed_nodes: Vec<PackedNode>,
    /// The packed nodes that later batches may still add to, the newest last.
    open_nodes: VecDeque<OpenNode>,
}

struct OpenNode {
    /// The node's index in [`Packer::packed_nodes`].
    index: usize,
    free: ResourceVector,
    host_topology: HostTopology,
}

impl<'p> Packer<'p> {
    fn new(catalogue: &'p OfferCatalogue, demands: &'p [Demand], objective: Objective) -> Self {
        Self {
            catalogue,
            demands,
            objective,
            left: demands.iter().map(|demand| demand.count).collect(),
            headroom: catalogue.headroom.clone(),
            launchable: catalogue.within(&catalogue.headroom),
            bin_types: HashMap::new(),
            packed_nodes: Vec::new(),
            open_nodes: VecDeque::new(),
        }
    }

    fn run(mut self, effort: u64) -> Vec<PackedNode> {
        // Demands with the same offers are adjacent, and reversing the bits of their rank mixes their sizes.
        let by_size = (0..self.demands.len()).sorted_by_key(|&demand| &self.demands[demand].requests).enumerate();
        let queue = by_size.sorted_by_key(|&(rank, demand)| (self.demands[demand].offers, rank.reverse_bits()));
        let queue = queue.map(|(_, demand)| demand).collect_vec();
        let batches = queue.len().div_ceil(BATCH_SIZE);
        let effort = if queue.len() <= MAX_DEMANDS_TO_OPTIMISE { Some(effort / batches.max(1) as u64) } else { None };
        let mut members = Vec::new();
        for (index, fresh) in queue.chunks(BATCH_SIZE).enumerate() {
            members.extend(fresh);
            self.top_up(&members);
            while !self.pack_batch(&members, effort, index + 1 < batches) {
                self.launchable = self.catalogue.within(&self.headroom);
                self.bin_types.clear();
            }
            members.retain(|&demand| self.left[demand] > 0);
        }
        self.packed_nodes
    }

    /// Packs one batch, and returns whether the limits allowed every node. With `carry_over`, the units of the worst
    /// node are left for the next batch to pack better.
    fn pack_batch(&mut self, members: &[usize], effort: Option<u64>, carry_over: bool) -> bool {
        let sets = members.iter().map(|&demand| self.demands[demand].offers).sorted().dedup().collect_vec();
        if !self.bin_types.contains_key(&sets) {
            self.bin_types.insert(sets.clone(), self.bin_types_for(&sets));
        }
        let bin_types = self.bin_types[&sets].clone();
        let mut batch = Batch::new(members.iter().map(|&demand| &self.demands[demand]), &sets, &bin_types);
        for (item, &demand) in members.iter().enumerate() {
            let fits_somewhere = batch.unit_cost[item] > 0.0;
            if !fits_somewhere {
                self.left[demand] = 0;
            }
        }
        let left = members.iter().map(|&demand| self.left[demand]).collect_vec();
        let mut patterns = match effort {
            Some(effort) => dive::solve(&mut batch, &left, effort),
            None => batch.greedy(left, None),
        };
        patterns.sort_by(|one, other| {
            batch.value_per_cost(other, &batch.unit_cost).total_cmp(&batch.value_per_cost(one, &batch.unit_cost))
        });
        patterns.pop_if(|worst| carry_over && worst.contents().count() <= BATCH_SIZE);
        let mut allowed = true;
        for pattern @ Pattern { bin_type, .. } in &patterns {
            let offer = &self.catalogue.offers[bin_types[*bin_type].offer];
            if !self.headroom.allows(offer) {
                allowed = false;
                continue;
            }
            self.headroom.spend(offer, 1);
            let index = self.packed_nodes.len();
            self.open_nodes.push_back(OpenNode {
                index,
                free: offer.host.free.clone(),
                host_topology: HostTopology::default(),
            });
            self.packed_nodes.push(PackedNode { offer: bin_types[*bin_type].offer, contents: Vec::new() });
            for (item, count) in pattern.contents() {
                self.put(self.open_nodes.len() - 1, members[item], count);
            }
        }
        self.open_nodes.drain(..self.open_nodes.len().saturating_sub(MAX_OPEN_NODES));
        allowed
    }

    /// Fills the room that earlier batches have left. A batch of small services with anti-affinity needs as many nodes
    /// as a service has replicas, and leaves most of each empty.
    fn top_up(&mut self, members: &[usize]) {
        let demands = self.demands;
        for &demand in members.iter().sorted_by_key(|&&demand| &demands[demand].requests).rev() {
            let Demand { offers, requests, host_topology, .. } = &demands[demand];
            for open in 0..self.open_nodes.len() {
                let node = &self.open_nodes[open];
                let count = requests.times_in(&node.free).min(self.left[demand]);
                if count > 0 && self.catalogue.set(*offers)[self.packed_nodes[node.index].offer] {
                    self.put(open, demand, count.min(node.host_topology.room_for(host_topology)));
                }
            }
        }
    }

    /// Puts `count` units of the `demand` on the open node with this index.
    fn put(&mut self, open: usize, demand: usize, count: u32) {
        if count == 0 {
            return;
        }
        let node = &mut self.open_nodes[open];
        node.free.add(&self.demands[demand].requests, -i64::from(count));
        node.host_topology.add(&self.demands[demand].host_topology, count.cast_signed());
        self.packed_nodes[node.index].contents.push((demand, count));
        self.left[demand] -= count;
    }

    /// Returns the offers that no cheaper offer dominates, cheapest first.
    fn bin_types_for(&self, sets: &[OfferSetId]) -> Rc<[BinType]> {
        let offers = self.launchable.ones().map(|index| {
            let offer = &self.catalogue.offers[index];
            let serves = sets.iter().positions(|&set| self.catalogue.set(set)[index]).map(|bit| 1u64 << bit).sum();
            BinType { offer: index, cost: self.cost(offer), free: offer.host.free.clone(), serves }
        });
        let mut bin_types: Vec<BinType> = Vec::new();
        for bin_type in
            offers.filter(|bin_type| bin_type.serves != 0).sorted_by(|one, other| one.cost.total_cmp(&other.cost))
        {
            if !bin_types.iter().rev().any(|cheaper| cheaper.holds(bin_type.serves, &bin_type.free)) {
                bin_types.push(bin_type);
            }
        }
        bin_types.into()
    }

    /// Returns the cost to minimise for an offer. Where prices are equal, or all zero, fewer and smaller machines win.
    fn cost(&self, offer: &Offer) -> f64 {
        const LIMIT_WEIGHT: f64 = 1e12;
        let size = offer.host.free.0[0].max(0) as f64 / 1e3 + offer.host.free.0[1].max(0) as f64 / 4e12;
        let price = offer.price as f64 + 0.001 * (1.0 + size);
        let headroom = &self.catalogue.headroom;
        let limits = [(&headroom.pools[offer.pool], offer.capacity), (&headroom.quotas, offer.quota_use)];
        let shares = limits
            .into_iter()
            .flat_map(|(limits, taken)| limits.iter().map(|(name, left)| taken.get(name) as f64 / left.max(1) as f64));
        match self.objective {
            Objective::Price => price,
            Objective::LimitUsage => price + LIMIT_WEIGHT * shares.fold(0.0, f64::max),
        }
    }
}
