//! Offerings that could not be launched a moment ago. Forgetting them costs one more try of each.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Instant;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::unavailable_offerings::{SET_ASIDE_FOR, pauses};
use machinist::api::karpenter::Launch;
use machinist::cluster::Key;
use parking_lot::Mutex;

use crate::controllers::scheduling::catalogue::Catalogue;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OfferingId {
    pub class: Key,
    /// An edit of the class may have been the cure.
    pub class_hash: String,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: String,
}

impl From<Launch> for OfferingId {
    fn from(Launch { class_namespace, class, class_hash, instance_type, zone, capacity_type, .. }: Launch) -> Self {
        Self { class: Key::new(&class_namespace, &class), class_hash, instance_type, zone, capacity_type }
    }
}

impl fmt::Display for OfferingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.zone.is_empty() { "" } else { " in " };
        write!(f, "{} {}{place}{}", self.capacity_type, self.instance_type, self.zone)
    }
}

struct Setback {
    at: Instant,
    trouble: Trouble,
}

#[derive(Default)]
pub struct Setbacks(Mutex<HashMap<OfferingId, Setback>>);

/// What is not to be tried now, of one class.
pub struct Shunned {
    pub offerings: HashSet<OfferingId>,
    pub all: bool,
    pub latest: Option<Trouble>,
}

impl Setbacks {
    pub fn record(&self, offering: OfferingId, trouble: Trouble) {
        self.0.lock().insert(offering, Setback { at: Instant::now(), trouble });
    }

    pub fn of(&self, catalogue: &Catalogue) -> Shunned {
        let mut all = self.0.lock();
        all.retain(|_, setback| setback.at.elapsed() < SET_ASIDE_FOR);
        let own = || {
            all.iter().filter(|(offering, _)| {
                offering.class == catalogue.class && offering.class_hash == catalogue.class_hash
            })
        };
        let faults =
            own().map(|(_, setback)| setback).filter(|setback| setback.trouble.reason != Reason::OutOfCapacity);
        Shunned {
            offerings: own().map(|(offering, _)| offering.clone()).collect(),
            all: pauses(&faults.map(|setback| setback.at.elapsed()).collect::<Vec<_>>()),
            latest: own().max_by_key(|(_, setback)| setback.at).map(|(_, setback)| setback.trouble.clone()),
        }
    }
}
