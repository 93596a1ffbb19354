//! Offerings that could not be launched a moment ago. Forgetting them costs one more try of each.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Instant;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::unavailable_offerings::{UNAVAILABLE_FOR, is_class_paused};
use machinist::api::state::Launch;
use machinist::cloud::catalogue::Catalogue;
use machinist::cluster::Key;
use parking_lot::Mutex;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OfferingId {
    pub class: Key,
    /// An edit of the class may be the cure, so it makes the offering another one.
    pub class_hash: String,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: String,
}

impl From<&Launch> for OfferingId {
    fn from(launch: &Launch) -> Self {
        Self {
            class: launch.class_key(),
            class_hash: launch.class_hash.clone(),
            instance_type: launch.instance_type.clone(),
            zone: launch.zone.clone(),
            capacity_type: launch.capacity_type.clone(),
        }
    }
}

impl fmt::Display for OfferingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let preposition = if self.zone.is_empty() { "" } else { " in " };
        write!(f, "{} {}{preposition}{}", self.capacity_type, self.instance_type, self.zone)
    }
}

struct FailedLaunch {
    at: Instant,
    trouble: Trouble,
}

#[derive(Default)]
pub struct UnavailableOfferings(Mutex<HashMap<OfferingId, FailedLaunch>>);

/// What is not to be tried now, of one class.
pub struct Unavailable {
    pub offerings: HashSet<OfferingId>,
    /// So many launches have just failed that no offering is tried.
    pub is_class_paused: bool,
    pub last_failure: Option<Trouble>,
}

impl UnavailableOfferings {
    pub fn record(&self, offering: OfferingId, trouble: Trouble) {
        self.0.lock().insert(offering, FailedLaunch { at: Instant::now(), trouble });
    }

    pub fn of(&self, catalogue: &Catalogue) -> Unavailable {
        let mut all = self.0.lock();
        all.retain(|_, failed| failed.at.elapsed() < UNAVAILABLE_FOR);
        let is_of_class =
            |offering: &OfferingId| offering.class == catalogue.class && offering.class_hash == catalogue.class_hash;
        let own = || all.iter().filter(|(offering, _)| is_of_class(offering));
        let faults = own().map(|(_, failed)| failed).filter(|failed| failed.trouble.reason != Reason::OutOfCapacity);
        Unavailable {
            offerings: own().map(|(offering, _)| offering.clone()).collect(),
            is_class_paused: is_class_paused(&faults.map(|failed| failed.at.elapsed()).collect::<Vec<_>>()),
            last_failure: own().max_by_key(|(_, failed)| failed.at).map(|(_, failed)| failed.trouble.clone()),
        }
    }
}
