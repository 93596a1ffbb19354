//! Why a pool has no node for a pod.

use std::fmt;

use itertools::Itertools;

use super::catalogue::{Offer, OfferCatalogue};
use super::classes::{ClassId, PodClasses};
use super::min_values;
use super::problem::{MinValues, Pool};
use super::quota::Quota;
use super::resources::Resources;
use super::selection::{NodeAttributes, Requirement, solutions};
use super::topology::Topology;
use crate::Reason;
use crate::lifecycle::node::Taint;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The pool's own requirements leave no instance type.
    NoOffer,
    /// The pool has a fixed size.
    Static,
    Taint(Taint),
    Requirement(Requirement),
    /// Each of the pod's requirements can be met, but not all at once.
    Requirements,
    TooLarge(Resources),
    /// Too few different offers would do for the pod.
    MinValues(MinValues),
    /// A DaemonSet pod conflicts with the pod, by host port or by anti-affinity.
    Daemons,
    OutOfCapacity,
    Quota(Quota),
    Limit(String),
    /// Spread or pod affinity rules out every domain of this topology key.
    Topology(String),
    /// The pod must share a node with another pod, and no such node has room.
    Company,
}

impl Obstacle {
    pub fn reason(&self) -> Reason {
        match self {
            Self::NoOffer => Reason::NoOffer,
            Self::Static => Reason::Fixed,
            Self::MinValues(_) => Reason::MinValues,
            Self::Taint(_) => Reason::Taint,
            Self::Requirement(_) | Self::Requirements => Reason::Requirement,
            Self::TooLarge(_) => Reason::TooLarge,
            Self::OutOfCapacity => Reason::OutOfCapacity,
            Self::Quota(_) => Reason::Quota,
            Self::Limit(_) => Reason::Limit,
            Self::Daemons | Self::Topology(_) | Self::Company => Reason::Topology,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoOffer => write!(f, "no instance type meets its requirements"),
            Self::Static => write!(f, "it has a fixed number of replicas"),
            Self::MinValues(MinValues { key, count }) => {
                write!(f, "the instance types that would do have fewer than {count} values of {key} (minValues)")
            }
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
            Self::Quota(quota) => write!(f, "another machine would exceed {quota}"),
            Self::Limit(resource) => write!(f, "another machine would exceed its limit of {resource}"),
            Self::Topology(key) => write!(f, "spread or pod affinity rules out every {key} that it offers"),
            Self::Company => write!(f, "the pod must share a node with another, and none of those has room"),
        }
    }
}

impl Pool {
    /// Describes the contradiction in the pool's requirements, if they allow no node for any pod.
    pub fn contradiction(&self) -> Option<String> {
        for (key, same_key) in
            &self.requirements.iter().chain(&self.choices).sorted_by_key(|each| &each.key).chunk_by(|each| &each.key)
        {
            let same_key = same_key.collect_vec();
            if solutions(&same_key.iter().map(|each| &each.test).collect_vec()).is_empty() {
                return Some(format!("no value of {key} meets {}", same_key.iter().join(" and ")));
            }
        }
        let nodes = self.types.iter().flat_map(|instance_type| {
            instance_type.offerings.iter().map(|offering| NodeAttributes::planned(self, instance_type, offering, None))
        });
        let mut nodes = nodes.collect_vec();
        for (index, requirement) in self.requirements.iter().enumerate() {
            nodes.retain(|attributes| attributes.meets(requirement));
            if nodes.is_empty() {
                return Some(format!(
                    "no instance type is offered with {}",
                    self.requirements[..=index].iter().join(" and ")
                ));
            }
        }
        self.min_values.iter().find_map(|MinValues { key, count }| {
            let values = nodes.iter().filter_map(|attributes| attributes.label(key)).unique().count();
            (values < *count).then(|| format!("minValues of {key} is {count}, and its instance types have {values}"))
        })
    }
}

type Check<'a> = &'a dyn Fn(&Offer) -> Option<Obstacle>;

/// Returns the first of the class's hard constraints that rules out all remaining offers of the pool.
pub(super) fn find(
    classes: &PodClasses,
    topology: &Topology,
    catalogue: &OfferCatalogue,
    class: ClassId,
    pool: usize,
) -> Obstacle {
    if catalogue.pools[pool].is_static {
        return Obstacle::Static;
    }
    let class = &classes.all[class];
    let constraints = &classes.constraint_sets[class.hard];
    let filter = &classes.groups.filters[constraints.filter];
    let mut offers = catalogue.offers.iter().filter(|offer| offer.pool == pool).collect_vec();
    let Some(any) = offers.first() else { return Obstacle::NoOffer };
    if let Some(taint) = filter.untolerated(any.host.attributes.taints) {
        return Obstacle::Taint(taint.clone());
    }
    let mut needed = filter.term_lists.iter().filter(|terms| terms.len() == 1).flat_map(|terms| &terms[0]);
    if let Some(unmet) = needed.find(|each| !offers.iter().any(|offer| offer.host.attributes.meets(each))) {
        return Obstacle::Requirement(unmet.clone());
    }
    let fitting =
        offers.iter().filter(|offer| filter.admits(&offer.host.attributes) && class.requests.fits_in(&offer.room));
    let unmet = min_values::unmet(&catalogue.pools[pool], &fitting.copied().collect_vec());
    let checks: [Check; 7] = [
        &|offer| (!filter.admits(&offer.host.attributes)).then_some(Obstacle::Requirements),
        &|offer| (!class.requests.fits_in(&offer.room)).then(|| Obstacle::TooLarge(Resources::default())),
        &|offer| {
            let is_capped = !class.requests.fits_in(&offer.host.free);
            unmet.or(catalogue.pools[pool].min_values.first().filter(|_| is_capped)).cloned().map(Obstacle::MinValues)
        },
        &|offer| (offer.host.topology.room_for(&constraints.host_topology) == 0).then_some(Obstacle::Daemons),
        &|offer| (!catalogue.headroom.has_capacity(offer)).then_some(Obstacle::OutOfCapacity),
        &|offer| {
            let id = catalogue.headroom.exceeded_quota(offer)?;
            catalogue.pools[pool].quotas.iter().find(|quota| quota.id == id).cloned().map(Obstacle::Quota)
        },
        &|offer| catalogue.headroom.exceeded_limit(offer).map(|resource| Obstacle::Limit(resource.into())),
    ];
    for check in checks {
        let cheapest = offers[0];
        offers.retain(|offer| check(offer).is_none());
        if !offers.is_empty() {
            continue;
        }
        match check(cheapest) {
            Some(Obstacle::TooLarge(_)) => return Obstacle::TooLarge(class.needs.requests.clone()),
            Some(obstacle) => return obstacle,
            None => {}
        }
    }
    let violated_key =
        |offer: &&Offer| topology.violated_key(classes, constraints, &offer.host.domains, &std::iter::empty());
    let is_topology_violation =
        offers.iter().all(|offer| violated_key(offer).is_some()) || constraints.host_affinity.is_empty();
    if !is_topology_violation {
        return Obstacle::Company;
    }
    let key = offers.iter().find_map(violated_key).or(constraints.rules.first().map(|(key, _)| *key));
    key.and_then(|key| classes.groups.keys.get_index(key))
        .map_or(Obstacle::Company, |(key, _)| Obstacle::Topology((*key).into()))
}
