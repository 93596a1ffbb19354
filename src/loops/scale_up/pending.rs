//! Waiting for the rest of a burst of pending pods, and telling those that get no machine why.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::batch::{Batch, Limits};
use engine::lifecycle::node::SETTLE_TIME;
use engine::schedule::{Destination, Plan, Readiness};
use engine::time::{after, between};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::LESSONS;
use machinist::cluster::Cached;
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::{Pod, Verdict};
use parking_lot::Mutex;

use crate::fleet::snapshot::{Scheduling, Snapshot};
use crate::fleet::{Fleet, Learner, Refusals};

/// A new pod that kube-scheduler has not tried yet is a sign that a burst goes on, but only for this long.
const MAX_UNTRIED_AGE: Duration = Duration::from_secs(3);
/// An event is sent again before the hour is over for which the API server keeps it.
const EVENT_REPEAT_INTERVAL: Duration = Duration::from_mins(45);
/// How soon the events are sent that the recorder had no room for.
const EVENT_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Collects the pods that have become unschedulable since the last plan.
#[derive(Default)]
pub struct Batcher(Mutex<Option<Batch>>);

impl Batcher {
    pub fn add(&self, now: Timestamp) {
        let mut batch = self.0.lock();
        *batch = Some(Batch::joined(*batch, now));
    }

    /// Returns until when more pods may join the batch, if one is open.
    pub fn open_until(&self, limits: Limits, now: Timestamp) -> Option<Timestamp> {
        self.0.lock().and_then(|batch| batch.wait(limits, false, now))
    }

    /// Returns until when to wait for more pods. Returns `None`, and ends the batch, if it is time for a plan.
    pub fn wait_until(&self, limits: Limits, unbound: &[Arc<Pod>], now: Timestamp) -> Option<Timestamp> {
        let is_untried =
            |pod: &Arc<Pod>| pod.verdict() == Some(&Verdict::None) && between(pod.created, now) < MAX_UNTRIED_AGE;
        let mut batch = self.0.lock();
        let until = batch.and_then(|batch| batch.wait(limits, unbound.iter().any(is_untried), now));
        if until.is_none() {
            *batch = None;
        }
        until
    }
}

/// Adds to the message of each pod what pools have learned, since that may be why none suits it any more.
pub fn add_lessons(fleet: &Fleet, scheduling: &Scheduling, unplaced: &mut [(Arc<Pod>, String)]) {
    let refusals = Refusals::of(fleet);
    let is_corrected = |pool: &Learner| {
        let lessons = pool.lessons(&fleet.context);
        !lessons.instance_types.is_empty() || lessons.taints.is_some_and(|lesson| lesson.is_confirmed)
    };
    let corrected = Learner::with_lessons(fleet).into_iter().map(|(_, pool)| pool).filter(is_corrected);
    let corrected = corrected.map(|pool| pool.describe()).sorted().join(", ");
    for (pod, message) in unplaced {
        if !corrected.is_empty() {
            *message =
                format!("{message}. Earlier nodes of {corrected} were not as promised: see the annotation {LESSONS}");
        }
        if let Some(last) = scheduling.inputs.pending_needs(pod).ok().and_then(|needs| refusals.last(pod, &needs)) {
            *message = format!("{message}. Before that, {last}");
        }
    }
}

/// Returns the pods for which the `plan` has room on a node that kube-scheduler has long left them off, and says so.
pub fn disagreements(snapshot: &Snapshot, plan: &Plan, now: Timestamp) -> Vec<(Arc<Pod>, String)> {
    let describe = |&(pod, destination): &(usize, Destination)| {
        let Destination::Node(host) = destination else { return None };
        let (pod, host) = (&snapshot.pods[pod], &snapshot.hosts[host]);
        let pending = pod.pending.as_ref().filter(|_| host.readiness == Readiness::Up)?;
        let since = pending.refused_at?.max(host.node.as_ref()?.ready_changed()?);
        let message = || format!("it seems to fit an existing node, but kube-scheduler says: {}", *pending.message);
        (after(since, SETTLE_TIME) <= now).then(|| (pod.clone(), message()))
    };
    plan.placements.iter().filter_map(describe).collect()
}

struct SentEvent {
    message: String,
    at: Timestamp,
}

/// The events that say why a pending pod gets no node.
pub struct UnplacedEvents {
    events: Recorder,
    type_: &'static str,
    reason: &'static str,
    /// Each pod that gets no node, by its uid, with the last event that it has had.
    sent: Mutex<HashMap<Arc<str>, Option<SentEvent>>>,
}

impl UnplacedEvents {
    pub fn new(events: Recorder, type_: &'static str, reason: &'static str) -> Self {
        Self { events, type_, reason, sent: Mutex::default() }
    }

    pub fn count(&self) -> usize {
        self.sent.lock().len()
    }

    /// Sends each pod its message, unless it has had that lately. Returns when to try again, if not all could be sent.
    pub fn send(&self, unplaced: Vec<(Arc<Pod>, String)>, now: Timestamp) -> Option<Timestamp> {
        let mut sent = self.sent.lock();
        let mut before = std::mem::take(&mut *sent);
        for (pod, message) in unplaced.into_iter().filter(|(pod, _)| pod.node.is_none()) {
            let last = before.remove(&pod.id.uid).flatten();
            let mut event =
                last.filter(|last| last.message == message && between(last.at, now) < EVENT_REPEAT_INTERVAL);
            if event.is_none() && self.events.record(pod.reference(), self.type_, self.reason, &message) {
                event = Some(SentEvent { message, at: now });
            }
            sent.insert(pod.id.uid.clone(), event);
        }
        sent.values().any(Option::is_none).then(|| after(now, EVENT_RETRY_INTERVAL))
    }
}
