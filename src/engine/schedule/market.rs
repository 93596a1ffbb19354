//! Every node that could be bought, cheapest first. A choice among them is a bit set.

use std::collections::HashMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::board::Host;
use super::classes::{Classes, StanceId};
use super::groups::{Domains, FilterId, KeyId};
use super::problem::{Pool, Readiness};
use super::resources::Resources;
use super::selection::{Labels, Requirement, Site, Term, solutions};
use super::tally::Tally;

/// Of the ways to combine one pod's terms, and of the labellings for each.
const MOST_VARIANTS: usize = 32;

/// A set of offers. Equal sets have one id.
pub type SetId = usize;

pub struct Offer<'a> {
    pub pool: usize,
    pub instance_type: usize,
    pub offering: usize,
    pub weight: u32,
    pub price: u64,
    pub available: bool,
    pub capacity: &'a Resources,
    /// With its daemons on it.
    pub host: Host<'a>,
    pub daemons: Vec<StanceId>,
}

/// The offers of one weight that lie in the same domains.
pub struct Cell {
    pub offers: SetId,
    pub weight: u32,
    pub domains: Domains,
}

pub struct Market<'a> {
    pub offers: Vec<Offer<'a>>,
    /// Of each pool.
    pub headroom: Vec<Resources>,
    /// Some daemon has a host port, or a part in a rule among the pods of a node.
    pub has_ruling_daemons: bool,
    sets: IndexSet<FixedBitSet>,
    /// By filter.
    admitted: Vec<Option<SetId>>,
    cells: HashMap<(SetId, Vec<KeyId>), Rc<[Cell]>>,
}

impl<'a> Market<'a> {
    pub fn new(pools: &'a [Pool], classes: &mut Classes, daemons: &[StanceId]) -> Self {
        let mut offers = Vec::new();
        for (index, pool) in pools.iter().enumerate() {
            for chosen in variants(pool, classes).into_iter().map(Rc::new) {
                let offerings = pool.types.iter().enumerate().flat_map(|(instance_type, kind)| {
                    kind.offerings
                        .iter()
                        .enumerate()
                        .map(move |(offering, terms)| (instance_type, kind, offering, terms))
                });
                for (instance_type, kind, offering, terms) in offerings {
                    let site = Site::planned(pool, kind, terms, Some(chosen.clone()));
                    if !pool.requirements.iter().all(|requirement| site.meets(requirement)) {
                        continue;
                    }
                    let (domains, free) = (classes.groups.locate(&site), classes.axes.measure(&kind.allocatable));
                    let mut host =
                        Host { site, domains, free, tally: Tally::default(), readiness: Readiness::Starting };
                    offers.push(Offer {
                        pool: index,
                        instance_type,
                        offering,
                        weight: pool.weight,
                        price: terms.price,
                        available: terms.available,
                        capacity: &kind.capacity,
                        daemons: host.expect(classes, daemons),
                        host,
                    });
                }
            }
        }
        offers.sort_by_cached_key(|offer| (offer.price, offer.host.free.clone()));
        Self {
            has_ruling_daemons: daemons.iter().any(|&daemon| classes.stances[daemon].tally != Tally::default()),
            offers,
            headroom: pools.iter().map(|pool| pool.headroom.clone()).collect(),
            sets: IndexSet::new(),
            admitted: vec![None; classes.groups.filters.len()],
            cells: HashMap::new(),
        }
    }

    pub fn set(&self, id: SetId) -> &FixedBitSet {
        &self.sets[id]
    }

    pub fn intern(&mut self, set: FixedBitSet) -> SetId {
        self.sets.insert_full(set).0
    }

    pub fn those(&self, holds: impl Fn(&Offer) -> bool) -> FixedBitSet {
        let mut set = FixedBitSet::with_capacity(self.offers.len());
        set.extend(self.offers.iter().positions(holds));
        set
    }

    /// What can be had, with this `headroom`.
    pub fn within(&self, headroom: &[Resources]) -> FixedBitSet {
        self.those(|offer| offer.available && headroom[offer.pool].broken_by(offer.capacity).is_none())
    }

    pub fn admitted_by(&mut self, classes: &Classes, filter: FilterId) -> SetId {
        if let Some(known) = self.admitted[filter] {
            return known;
        }
        let set = self.intern(self.those(|offer| classes.groups.filters[filter].admits(&offer.host.site)));
        *self.admitted[filter].insert(set)
    }

    /// Whether any of the set passes a filter that [`Self::admitted_by`] has seen.
    pub fn may_pass(&self, set: SetId, filter: FilterId) -> bool {
        self.admitted[filter].is_some_and(|admitted| !self.sets[admitted].is_disjoint(&self.sets[set]))
    }

    /// Splits the set by weight, and by its domains of these `keys`.
    pub fn cells(&mut self, set: SetId, keys: Vec<KeyId>) -> Rc<[Cell]> {
        let asked = (set, keys);
        if let Some(known) = self.cells.get(&asked) {
            return known.clone();
        }
        let mut parts = IndexMap::new();
        for index in self.sets[set].ones() {
            let Offer { weight, host, .. } = &self.offers[index];
            let domains: Domains = host
                .domains
                .iter()
                .enumerate()
                .map(|(key, domain)| domain.filter(|_| asked.1.contains(&key)))
                .collect();
            parts
                .entry((*weight, domains))
                .or_insert_with(|| FixedBitSet::with_capacity(self.offers.len()))
                .insert(index);
        }
        let cells =
            parts.into_iter().map(|((weight, domains), part)| Cell { offers: self.intern(part), weight, domains });
        let cells: Rc<[Cell]> = cells.collect();
        self.cells.insert(asked, cells.clone());
        cells
    }
}

/// The values that the pool's own labels might be given: those that pods ask for, and all that they are spread over.
fn variants(pool: &Pool, classes: &Classes) -> IndexSet<Labels> {
    let keys: Vec<&String> = pool.choices.iter().map(|choice| &choice.key).unique().collect();
    if keys.is_empty() {
        return [Labels::new()].into();
    }
    let is_telling = |terms: &&&[Term]| terms.iter().flatten().any(|each| keys.contains(&&each.key));
    let wishes = classes.groups.filters.iter().flat_map(|filter| {
        filter.choices.iter().filter(is_telling).map(|terms| terms.iter()).multi_cartesian_product().take(MOST_VARIANTS)
    });
    let mut variants = IndexSet::new();
    for wish in std::iter::once(Vec::new()).chain(wishes) {
        let values = |key: &&String| {
            let requirements = pool.choices.iter().chain(wish.iter().copied().flatten());
            let tests: Vec<_> =
                requirements.filter(|each| each.key == **key).map(|Requirement { test, .. }| test).collect();
            let wanted = if classes.groups.keys.contains_key(key.as_str()) { usize::MAX } else { 1 };
            solutions(&tests).into_iter().take(wanted)
        };
        let labelled = |values: Vec<Option<String>>| {
            keys.iter().zip(values).filter_map(|(key, value)| Some(((*key).clone(), value?))).collect::<Labels>()
        };
        variants.extend(keys.iter().map(values).multi_cartesian_product().take(MOST_VARIANTS).map(labelled));
    }
    variants
}
