//! Offerings that were out of capacity a moment ago. Forgetting them costs one more try of each.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::api::karpenter::Launch;
use crate::cluster::Key;

const SET_ASIDE_FOR: Duration = Duration::from_secs(180);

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

#[derive(Default)]
pub struct Setbacks(Mutex<HashMap<OfferingId, Instant>>);

impl Setbacks {
    pub fn record(&self, offering: OfferingId) {
        self.0.lock().insert(offering, Instant::now());
    }

    pub fn current(&self) -> Vec<OfferingId> {
        let mut all = self.0.lock();
        all.retain(|_, since| since.elapsed() < SET_ASIDE_FOR);
        all.keys().cloned().collect()
    }
}
