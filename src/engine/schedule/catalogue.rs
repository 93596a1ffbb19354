//! Every node that could be launched, cheapest first. A subset of these offers is a bit set.

use std::collections::HashMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::classes::{ConstraintSetId, PodClasses};
use super::cluster_state::Host;
use super::groups::{Domains, FilterId, KeyId};
use super::headroom::Headroom;
use super::host_topology::HostTopology;
use super::min_values;
use super::problem::{Pool, Readiness};
use super::resources::{ResourceVector, Resources};
use super::selection::{Labels, NodeAttributes, Requirement, Term, solutions};

/// Bounds both the combinations of one pod's node selector terms and the label sets tried for each combination.
const MAX_VARIANTS: usize = 32;

/// Identifies a set of offers. Equal sets have the same id.
pub type OfferSetId = usize;

/// A node that could be launched: an offering of a pool's instance type, with values for the pool's own labels.
pub struct Offer<'a> {
    pub pool: usize,
    pub instance_type: usize,
    pub offering: usize,
    pub weight: u32,
    pub price: u64,
    pub available: bool,
    /// The index of its capacity reservation in the [`Headroom`].
    pub reservation: Option<usize>,
    pub capacity: &'a Resources,
    pub quota_use: &'a Resources,
    /// What the node has free beside its DaemonSet pods. `host.free` is less where the pool has `min_values`.
    pub room: ResourceVector,
    /// The node as it would be with only its DaemonSet pods.
    pub host: Host<'a>,
    pub daemons: Vec<ConstraintSetId>,
}

/// The offers of one weight that lie in the same domains.
pub struct Partition {
    pub offers: OfferSetId,
    pub weight: u32,
    pub domains: Domains,
}

pub struct OfferCatalogue<'a> {
    pub offers: Vec<Offer<'a>>,
    pub pools: &'a [Pool],
    pub headroom: Headroom,
    /// Whether any DaemonSet pod has a host port, or takes part in a constraint among the pods of one node.
    pub daemons_have_host_constraints: bool,
    sets: IndexSet<FixedBitSet>,
    /// For each node filter, the offers that pass it. Filled on demand.
    admitted: Vec<Option<OfferSetId>>,
    partitions: HashMap<(OfferSetId, Vec<KeyId>), Rc<[Partition]>>,
}

impl<'a> OfferCatalogue<'a> {
    pub fn new(pools: &'a [Pool], classes: &mut PodClasses, daemons: &[ConstraintSetId]) -> Self {
        let mut offers = Vec::new();
        let mut headroom = Headroom::new(pools);
        for (index, pool) in pools.iter().enumerate() {
            let first = offers.len();
            for chosen in variants(pool, classes).into_iter().map(Rc::new) {
                let offerings = pool.types.iter().enumerate().flat_map(|(instance_type, kind)| {
                    kind.offerings
                        .iter()
                        .enumerate()
                        .map(move |(offering, terms)| (instance_type, kind, offering, terms))
                });
                for (instance_type, kind, offering, terms) in offerings {
                    let attributes = NodeAttributes::planned(pool, kind, terms, Some(chosen.clone()));
                    if !pool.requirements.iter().all(|requirement| attributes.meets(requirement)) {
                        continue;
                    }
                    let domains = classes.groups.register_domains(&attributes);
                    let free = classes.axes.measure(&kind.allocatable);
                    let mut host = Host {
                        attributes,
                        domains,
                        free,
                        topology: HostTopology::default(),
                        readiness: Readiness::Starting,
                    };
                    offers.push(Offer {
                        pool: index,
                        instance_type,
                        offering,
                        weight: pool.weight,
                        price: terms.price,
                        available: terms.available,
                        reservation: terms.reservation.as_ref().map(|reservation| headroom.register(reservation)),
                        capacity: &kind.capacity,
                        quota_use: &kind.quota_use,
                        daemons: host.reserve_daemons(classes, daemons),
                        room: host.free.clone(),
                        host,
                    });
                }
            }
            min_values::cap(&mut offers[first..], &pool.min_values);
        }
        offers.sort_by_cached_key(|offer| (offer.price, offer.host.free.clone()));
        Self {
            daemons_have_host_constraints: daemons
                .iter()
                .any(|&daemon| classes.constraint_sets[daemon].host_topology != HostTopology::default()),
            offers,
            pools,
            headroom,
            sets: IndexSet::new(),
            admitted: vec![None; classes.groups.filters.len()],
            partitions: HashMap::new(),
        }
    }

    pub fn set(&self, id: OfferSetId) -> &FixedBitSet {
        &self.sets[id]
    }

    pub fn intern(&mut self, set: FixedBitSet) -> OfferSetId {
        self.sets.insert_full(set).0
    }

    pub fn matching(&self, holds: impl Fn(&Offer) -> bool) -> FixedBitSet {
        let mut set = FixedBitSet::with_capacity(self.offers.len());
        set.extend(self.offers.iter().positions(holds));
        set
    }

    /// Returns the offers that may be launched for pods within the `headroom`.
    pub fn within(&self, headroom: &Headroom) -> FixedBitSet {
        self.matching(|offer| !self.pools[offer.pool].is_static && headroom.allows(offer))
    }

    /// Returns the `set` less the pools whose `min_values` a pod with these `requests` would not meet.
    pub fn with_min_values(&mut self, set: OfferSetId, requests: &ResourceVector) -> OfferSetId {
        if self.pools.iter().all(|pool| pool.min_values.is_empty()) {
            return set;
        }
        self.intern(min_values::restrict(self.pools, &self.offers, self.set(set), requests))
    }

    pub fn admitted_by(&mut self, classes: &PodClasses, filter: FilterId) -> OfferSetId {
        self.admitted.resize(classes.groups.filters.len(), None);
        if let Some(known) = self.admitted[filter] {
            return known;
        }
        let set = self.intern(self.matching(|offer| classes.groups.filters[filter].admits(&offer.host.attributes)));
        *self.admitted[filter].insert(set)
    }

    /// Returns whether any offer in the set passes the filter. [`Self::admitted_by`] must have seen the filter.
    pub fn may_pass(&self, set: OfferSetId, filter: FilterId) -> bool {
        self.admitted[filter].is_some_and(|admitted| !self.sets[admitted].is_disjoint(&self.sets[set]))
    }

    /// Splits the set by weight, and by its domains of these `keys`.
    pub fn partitions(&mut self, set: OfferSetId, keys: Vec<KeyId>) -> Rc<[Partition]> {
        let cache_key = (set, keys);
        if let Some(known) = self.partitions.get(&cache_key) {
            return known.clone();
        }
        let mut parts = IndexMap::new();
        for index in self.sets[set].ones() {
            let Offer { weight, host, .. } = &self.offers[index];
            let domains: Domains = host
                .domains
                .iter()
                .enumerate()
                .map(|(key, &domain)| if cache_key.1.contains(&key) { domain } else { None })
                .collect();
            parts
                .entry((*weight, domains))
                .or_insert_with(|| FixedBitSet::with_capacity(self.offers.len()))
                .insert(index);
        }
        let partitions =
            parts.into_iter().map(|((weight, domains), part)| Partition { offers: self.intern(part), weight, domains });
        let partitions: Rc<[Partition]> = partitions.collect();
        self.partitions.insert(cache_key, partitions.clone());
        partitions
    }
}

/// Returns the candidate values for the pool's own labels: the values that pods ask for, and every value of a label
/// that is a topology key.
fn variants(pool: &Pool, classes: &PodClasses) -> IndexSet<Labels> {
    let keys: Vec<&String> = pool.choices.iter().map(|choice| &choice.key).unique().collect();
    if keys.is_empty() {
        return [Labels::new()].into();
    }
    let uses_pool_label = |terms: &&&[Term]| terms.iter().flatten().any(|each| keys.contains(&&each.key));
    let combinations = classes.groups.filters.iter().flat_map(|filter| {
        filter
            .term_lists
            .iter()
            .filter(uses_pool_label)
            .map(|terms| terms.iter())
            .multi_cartesian_product()
            .take(MAX_VARIANTS)
    });
    let mut variants = IndexSet::new();
    for combination in std::iter::once(Vec::new()).chain(combinations) {
        let values = |key: &&String| {
            let requirements = pool.choices.iter().chain(combination.iter().copied().flatten());
            let tests: Vec<_> =
                requirements.filter(|each| each.key == **key).map(|Requirement { test, .. }| test).collect();
            let wanted = if classes.groups.keys.contains_key(key.as_str()) { usize::MAX } else { 1 };
            solutions(&tests).into_iter().take(wanted)
        };
        let labelled = |values: Vec<Option<String>>| {
            keys.iter().zip(values).filter_map(|(key, value)| Some(((*key).clone(), value?))).collect::<Labels>()
        };
        variants.extend(keys.iter().map(values).multi_cartesian_product().take(MAX_VARIANTS).map(labelled));
    }
    variants
}
