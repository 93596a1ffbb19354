//! How much more may be launched: within each pool's limits, each quota, and each capacity reservation.

use indexmap::IndexMap;

use super::catalogue::Offer;
use super::problem::{CapacityReservation, Pool, Shared};
use super::resources::Resources;

#[derive(Clone)]
pub struct Headroom {
    /// The capacity that each pool may still add.
    pub pools: Vec<Resources>,
    /// What is left of each quota, by its ID.
    pub quotas: Resources,
    /// How many more VMs each reservation has room for.
    reservations: IndexMap<Shared<str>, i64>,
}

impl Headroom {
    pub fn new(pools: &[Pool]) -> Self {
        Self {
            pools: pools.iter().map(|pool| pool.headroom.clone()).collect(),
            quotas: pools.iter().flat_map(|pool| &pool.quotas).map(|quota| (quota.id.as_str(), quota.left)).collect(),
            reservations: IndexMap::new(),
        }
    }

    /// Returns the reservation's index. Where two pools disagree on its room, the smaller number holds.
    pub fn register(&mut self, reservation: &CapacityReservation) -> usize {
        let entry = self.reservations.entry(reservation.id.clone());
        let index = entry.index();
        let left = entry.or_insert(i64::MAX);
        *left = (*left).min(reservation.left.into());
        index
    }

    pub fn allows(&self, offer: &Offer) -> bool {
        self.has_capacity(offer) && self.exceeded_quota(offer).is_none() && self.exceeded_limit(offer).is_none()
    }

    /// Whether the cloud is expected to have a VM for the offer.
    pub fn has_capacity(&self, offer: &Offer) -> bool {
        offer.available && offer.reservation.is_none_or(|index| self.reservations[index] > 0)
    }

    /// Returns the ID of a quota that the offer would exceed.
    pub fn exceeded_quota(&self, offer: &Offer) -> Option<&str> {
        self.quotas.exceeded_by(offer.quota_use)
    }

    /// Returns the resource whose limit the offer's pool would exceed with it.
    pub fn exceeded_limit(&self, offer: &Offer) -> Option<&str> {
        self.pools[offer.pool].exceeded_by(offer.capacity)
    }

    /// Counts the offer as launched so many `times`. A negative number takes that back.
    pub fn spend(&mut self, offer: &Offer, times: i64) {
        self.pools[offer.pool].spend(offer.capacity, times);
        self.quotas.spend(offer.quota_use, times);
        if let Some(index) = offer.reservation {
            self.reservations[index] -= times;
        }
    }
}
