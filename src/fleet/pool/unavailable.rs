//! Offerings that could not be launched lately. Forgetting them costs one more try of each.

use std::collections::{HashMap, HashSet};
use std::fmt;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::time::{after, between};
use engine::unavailable_offerings::{FAILURE_MEMORY, backoff, is_class_paused, may_launch};
use jiff::Timestamp;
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
    pub reservation_id: Option<String>,
}

impl From<&Launch> for OfferingId {
    fn from(launch: &Launch) -> Self {
        Self {
            class: launch.class_key(),
            class_hash: launch.class_hash.clone(),
            instance_type: launch.instance_type.clone(),
            zone: launch.zone.clone(),
            capacity_type: launch.capacity_type.clone(),
            reservation_id: launch.reservation_id.clone(),
        }
    }
}

impl fmt::Display for OfferingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let preposition = if self.zone.is_empty() { "" } else { " in " };
        write!(f, "{} {}{preposition}{}", self.capacity_type, self.instance_type, self.zone)
    }
}

impl OfferingId {
    fn is_of(&self, class: &Key, class_hash: &str) -> bool {
        self.class == *class && self.class_hash == class_hash
    }
}

struct FailedLaunch {
    at: Timestamp,
    /// How many launches of the offering have failed in a row. Those that were under way together count as one.
    in_a_row: u32,
    trouble: Trouble,
}

impl FailedLaunch {
    fn is_backing_off(&self, now: Timestamp) -> bool {
        now < after(self.at, backoff(self.in_a_row))
    }
}

#[derive(Default)]
struct Launches {
    failed: HashMap<OfferingId, FailedLaunch>,
    /// When each offering last gave a VM.
    succeeded: HashMap<OfferingId, Timestamp>,
}

#[derive(Default)]
pub struct UnavailableOfferings(Mutex<Launches>);

/// What is not to be tried now, of one class.
pub struct Unavailable {
    pub offerings: HashSet<OfferingId>,
    /// So many launches have just failed that no offering is tried.
    pub is_class_paused: bool,
    pub last_failure: Option<Trouble>,
}

impl UnavailableOfferings {
    pub fn record_failure(&self, offering: OfferingId, trouble: Trouble, now: Timestamp) {
        let failed = &mut self.0.lock().failed;
        let in_a_row = failed.get(&offering).map_or(1, |last| last.in_a_row + u32::from(!last.is_backing_off(now)));
        failed.insert(offering, FailedLaunch { at: now, in_a_row, trouble });
    }

    pub fn record_success(&self, offering: OfferingId, now: Timestamp) {
        let Launches { failed, succeeded } = &mut *self.0.lock();
        if failed.get(&offering).is_some_and(|last| !last.is_backing_off(now)) {
            failed.remove(&offering);
        }
        // A success matters only after a failure, so a fleet that has none stores none.
        if !failed.is_empty() {
            succeeded.insert(offering, now);
        }
    }

    pub fn of(&self, catalogue: &Catalogue, now: Timestamp) -> Unavailable {
        let Launches { failed, succeeded } = &mut *self.0.lock();
        failed.retain(|_, failed| between(failed.at, now) < FAILURE_MEMORY);
        succeeded.retain(|_, at| between(*at, now) < FAILURE_MEMORY);
        let own = || {
            let recent = failed.iter().filter(|(_, failed)| failed.is_backing_off(now));
            recent.filter(|(offering, _)| offering.is_of(&catalogue.class, &catalogue.class_hash))
        };
        let faults = own().map(|(_, failed)| failed).filter(|failed| failed.trouble.reason != Reason::OutOfCapacity);
        Unavailable {
            offerings: own().map(|(offering, _)| offering.clone()).collect(),
            is_class_paused: is_class_paused(&faults.map(|failed| between(failed.at, now)).collect::<Vec<_>>()),
            last_failure: own().max_by_key(|(_, failed)| failed.at).map(|(_, failed)| failed.trouble.clone()),
        }
    }

    /// Returns how many more machines of the `offering` may be launched now, beside those `in_flight`.
    pub fn may_launch(&self, offering: &OfferingId, in_flight: usize) -> usize {
        let Launches { failed, succeeded } = &*self.0.lock();
        let of_class = failed.iter().filter(|(other, _)| other.is_of(&offering.class, &offering.class_hash));
        may_launch(of_class.map(|(_, failed)| failed.at).max(), succeeded.get(offering).copied(), in_flight)
    }
}
