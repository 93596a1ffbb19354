//! A pool's `minValues`: no node is launched unless enough different offers could take its place.
//!
//! Each pod is checked by itself before it is packed, and packing fills a node only as far as those other offers would
//! hold. Whether they are out of capacity at the moment does not count, since that is what the choice is kept for.

#![allow(clippy::cast_precision_loss, reason = "floats only rank offers")]

use std::collections::HashMap;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::catalogue::Offer;
use super::problem::{MinValues, Pool};
use super::resources::ResourceVector;

/// What could be launched in place of a new node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alternatives {
    /// The indexes of the pool's instance types that would hold the node's pods, the cheapest first.
    pub instance_types: Vec<usize>,
    /// The lowest price up to which the offers have enough values. This is `None` where they have not at any price,
    /// which only pods with different selectors can bring about.
    pub price: Option<u64>,
}

impl Alternatives {
    /// The `offers` are those that would hold the pods, the cheapest first.
    pub(super) fn among(offers: &[&Offer], rules: &[MinValues]) -> Self {
        let prices: Option<Vec<u64>> =
            rules.iter().map(|rule| Some(offer_that_completes(offers.iter().copied(), rule)?.price)).collect();
        Self {
            instance_types: offers.iter().map(|offer| offer.instance_type).unique().collect(),
            price: prices.and_then(|prices| prices.into_iter().max()),
        }
    }
}

/// Returns the first of the `offers` with which there are enough values.
fn offer_that_completes<'o, 'a>(
    offers: impl Iterator<Item = &'o Offer<'a>>,
    rule: &MinValues,
) -> Option<&'o Offer<'a>> {
    let labelled = offers.filter_map(|offer| Some((offer.host.attributes.label(&rule.key)?, offer)));
    labelled.unique_by(|(value, _)| *value).nth(rule.count.saturating_sub(1)).map(|(_, offer)| offer)
}

/// Returns the first of the pool's rules for which the `offers` have too few values.
pub(super) fn unmet<'p>(pool: &'p Pool, offers: &[&Offer]) -> Option<&'p MinValues> {
    pool.min_values.iter().find(|rule| offer_that_completes(offers.iter().copied(), rule).is_none())
}

/// Returns the `admitted` offers, less those of each pool that has too few values for a pod with these `requests`.
pub(super) fn restrict(
    pools: &[Pool],
    offers: &[Offer],
    admitted: &FixedBitSet,
    requests: &ResourceVector,
) -> FixedBitSet {
    let mut kept = admitted.clone();
    for (index, pool) in pools.iter().enumerate().filter(|(_, pool)| !pool.min_values.is_empty()) {
        let own = || admitted.ones().filter(|&offer| offers[offer].pool == index);
        let fitting = own().map(|offer| &offers[offer]).filter(|offer| requests.fits_in(&offer.room));
        if unmet(pool, &fitting.collect_vec()).is_some() {
            own().for_each(|offer| kept.remove(offer));
        }
    }
    kept
}

/// Lowers what packing may put on each of one pool's `offers` to what offers with enough values would hold too.
pub(super) fn cap(offers: &mut [Offer], rules: &[MinValues]) {
    for rule in rules {
        let rooms = largest_rooms(offers, &rule.key);
        let mut capped = HashMap::new();
        for offer in &mut *offers {
            let free = &mut offer.host.free;
            let cap = capped.entry(free.clone()).or_insert_with(|| shared_part(free, &rooms, rule.count));
            free.clone_from(cap);
        }
    }
}

/// Returns for each value of the label the rooms of its offers, less those that another of them contains.
fn largest_rooms(offers: &[Offer], key: &str) -> Vec<Vec<ResourceVector>> {
    let labelled = offers.iter().filter_map(|offer| Some((offer.host.attributes.label(key)?, &offer.room)));
    let by_value = labelled.sorted().dedup().chunk_by(|(value, _)| *value);
    let largest = |rooms: Vec<&ResourceVector>| {
        let is_contained = |room: &&ResourceVector| rooms.iter().any(|other| other != room && room.fits_in(other));
        rooms.iter().copied().filter(|room| !is_contained(room)).cloned().collect()
    };
    by_value.into_iter().map(|(_, own)| largest(own.map(|(_, room)| room).collect())).collect()
}

/// Returns the part of `free` that the `count` values which come nearest to it can all hold.
fn shared_part(free: &ResourceVector, rooms: &[Vec<ResourceVector>], count: usize) -> ResourceVector {
    let nearest_first = |one: &&ResourceVector, other: &&ResourceVector| {
        covered_share(free, other).total_cmp(&covered_share(free, one))
    };
    let nearest = rooms.iter().filter_map(|of_value| of_value.iter().min_by(nearest_first));
    let mut shared = free.clone();
    for room in nearest.sorted_by(nearest_first).take(count) {
        shared = ResourceVector(shared.zip(room).map(|(own, other)| own.min(other)).collect());
    }
    shared
}

fn covered_share(free: &ResourceVector, room: &ResourceVector) -> f64 {
    free.zip(room).filter(|(own, _)| *own > 0).map(|(own, other)| other.min(own) as f64 / own as f64).sum()
}
