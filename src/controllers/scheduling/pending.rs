//! Waiting for the rest of a burst of pending pods, and telling those that get no machine why.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::batch::{Batch, Limits};
use engine::time::between;
use jiff::Timestamp;
use machinist::cluster::Cached;
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::{Pod, Verdict};
use parking_lot::Mutex;

/// A pod that kube-scheduler has not tried in this time is no sign of a burst.
const FRESH: Duration = Duration::from_secs(3);
/// Within the hour that an event is kept.
const REPEAT_AFTER: Duration = Duration::from_mins(45);

/// The pods that have become unschedulable since the last plan.
#[derive(Default)]
pub struct Arrivals(Mutex<Option<Batch>>);

impl Arrivals {
    pub fn count(&self) {
        let mut batch = self.0.lock();
        *batch = Some(Batch::joined(*batch, Timestamp::now()));
    }

    /// When to ask again, or `None` if it is time for a plan.
    pub fn wait(&self, limits: Limits, unbound: &[Arc<Pod>]) -> Option<Timestamp> {
        let (mut batch, now) = (self.0.lock(), Timestamp::now());
        let is_untried = |pod: &Arc<Pod>| pod.verdict() == Some(&Verdict::None) && between(pod.created, now) < FRESH;
        let until = batch.and_then(|batch| batch.wait(limits, unbound.iter().any(is_untried), now));
        batch.take_if(|_| until.is_none());
        until
    }
}

type Told = (String, Instant);

pub struct Notices {
    events: Recorder,
    /// The events' type and reason.
    kind: [&'static str; 2],
    /// What each pod without a place was last told, and when, by its uid.
    told: Mutex<HashMap<Arc<str>, Option<Told>>>,
}

impl Notices {
    pub fn new(events: Recorder, kind: [&'static str; 2]) -> Self {
        Self { events, kind, told: Mutex::default() }
    }

    pub fn unplaced(&self) -> usize {
        self.told.lock().len()
    }

    /// Whether all could be told now.
    pub fn tell(&self, unplaced: impl IntoIterator<Item = (Arc<Pod>, String)>) -> bool {
        let mut told = self.told.lock();
        let mut before = std::mem::take(&mut *told);
        for (pod, message) in unplaced.into_iter().filter(|(pod, _)| pod.node.is_none()) {
            let known = before.remove(&pod.id.uid).flatten();
            let known = known.filter(|(said, at)| *said == message && at.elapsed() < REPEAT_AFTER);
            let tell = || self.events.record(pod.reference(), self.kind[0], self.kind[1], &message);
            told.insert(pod.id.uid.clone(), known.or_else(|| tell().then(|| (message.clone(), Instant::now()))));
        }
        told.values().all(Option::is_some)
    }
}
