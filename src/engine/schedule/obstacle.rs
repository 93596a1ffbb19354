//! Why a pool has no node for a pod.

use std::fmt;

use itertools::Itertools;

use super::classes::{ClassId, Classes};
use super::market::{Market, Offer};
use super::problem::Pool;
use super::resources::Resources;
use super::selection::{Requirement, Site, solutions};
use super::topology::Topology;
use crate::Reason;
use crate::lifecycle::node::Taint;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The pool's own requirements leave no instance type.
    NoOffer,
    Taint(Taint),
    Requirement(Requirement),
    /// Each can be met, but not all at once.
    Requirements,
    TooLarge(Resources),
    Daemons,
    OutOfCapacity,
    Limit(String),
    /// By its topology key.
    Topology(String),
    Company,
}

impl Obstacle {
    pub fn reason(&self) -> Reason {
        match self {
            Self::NoOffer => Reason::NoOffer,
            Self::Taint(_) => Reason::Taint,
            Self::Requirement(_) | Self::Requirements => Reason::Requirement,
            Self::TooLarge(_) => Reason::TooLarge,
            Self::OutOfCapacity => Reason::OutOfCapacity,
            Self::Limit(_) => Reason::Limit,
            Self::Daemons | Self::Topology(_) | Self::Company => Reason::Topology,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoOffer => write!(f, "no instance type meets its requirements"),
            Self::Taint(taint) => write!(f, "the pod does not tolerate the taint {taint}"),
            Self::Requirement(requirement) => write!(f, "none of its nodes would have {requirement}"),
            Self::Requirements => {
                write!(f, "none of its nodes would meet the pod's selector, affinity and volumes at once")
            }
            Self::TooLarge(requests) => {
                write!(f, "no instance type has room for {requests} beside its reservations and DaemonSets")
            }
            Self::Daemons => write!(f, "a DaemonSet has the pod's host port, or is ruled out by its anti-affinity"),
            Self::OutOfCapacity => write!(f, "every offering that would do is out of capacity or cannot be launched"),
            Self::Limit(resource) => write!(f, "another machine would exceed its limit of {resource}"),
            Self::Topology(key) => write!(f, "spread or pod affinity rules out every {key} that it offers"),
            Self::Company => write!(f, "the pod must share a node with another, and none of those has room"),
        }
    }
}

impl Pool {
    /// Why no pod at all could get a node from it.
    pub fn contradiction(&self) -> Option<String> {
        for (key, alike) in
            &self.requirements.iter().chain(&self.choices).sorted_by_key(|each| &each.key).chunk_by(|each| &each.key)
        {
            let alike = alike.collect_vec();
            if solutions(&alike.iter().map(|each| &each.test).collect_vec()).is_empty() {
                return Some(format!("no value of {key} meets {}", alike.iter().join(" and ")));
            }
        }
        let sites = self
            .types
            .iter()
            .flat_map(|kind| kind.offerings.iter().map(|offering| Site::planned(self, kind, offering, None)));
        let mut sites = sites.collect_vec();
        for (index, requirement) in self.requirements.iter().enumerate() {
            sites.retain(|site| site.meets(requirement));
            if sites.is_empty() {
                return Some(format!(
                    "no instance type is offered with {}",
                    self.requirements[..=index].iter().join(" and ")
                ));
            }
        }
        None
    }
}

type Check<'a> = &'a dyn Fn(&Offer) -> Option<Obstacle>;

/// The first of the class's hard constraints that leaves nothing of the pool.
pub(super) fn find(classes: &Classes, topology: &Topology, market: &Market, class: ClassId, pool: usize) -> Obstacle {
    let class = &classes.all[class];
    let stance = &classes.stances[class.bare];
    let filter = &classes.groups.filters[stance.filter];
    let mut offers = market.offers.iter().filter(|offer| offer.pool == pool).collect_vec();
    let Some(any) = offers.first() else { return Obstacle::NoOffer };
    if let Some(taint) = filter.untolerated(any.host.site.taints) {
        return Obstacle::Taint(taint.clone());
    }
    let mut needed = filter.choices.iter().filter(|terms| terms.len() == 1).flat_map(|terms| &terms[0]);
    if let Some(unmet) = needed.find(|each| !offers.iter().any(|offer| offer.host.site.meets(each))) {
        return Obstacle::Requirement(unmet.clone());
    }
    let checks: [Check; 5] = [
        &|offer| (!filter.admits(&offer.host.site)).then_some(Obstacle::Requirements),
        &|offer| (!class.requests.fits_in(&offer.host.free)).then(|| Obstacle::TooLarge(Resources::default())),
        &|offer| (offer.host.tally.room_for(&stance.tally) == 0).then_some(Obstacle::Daemons),
        &|offer| (!offer.available).then_some(Obstacle::OutOfCapacity),
        &|offer| market.headroom[pool].broken_by(offer.capacity).map(|resource| Obstacle::Limit(resource.into())),
    ];
    for check in checks {
        let cheapest = offers[0];
        offers.retain(|offer| check(offer).is_none());
        match check(cheapest).filter(|_| offers.is_empty()) {
            Some(Obstacle::TooLarge(_)) => return Obstacle::TooLarge(class.needs.requests.clone()),
            Some(obstacle) => return obstacle,
            None => {}
        }
    }
    let objection = |offer: &&Offer| topology.objection(classes, stance, &offer.host.domains, &std::iter::empty());
    let objected = offers.iter().all(|offer| objection(offer).is_some()) || stance.companions.is_empty();
    let key = offers.iter().find_map(objection).or(stance.rules.first().map(|(key, _)| *key)).filter(|_| objected);
    key.and_then(|key| classes.groups.keys.get_index(key))
        .map_or(Obstacle::Company, |(key, _)| Obstacle::Topology((*key).into()))
}
