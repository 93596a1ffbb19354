//! What is remembered of each drain. Losing it costs one more request for each pod.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::drain::DrainStatus;
use engine::schedule::Shared;
use jiff::Timestamp;
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Identity, Key};
use parking_lot::Mutex;

/// An eviction or a deletion of a pod.
#[derive(Clone)]
pub struct Attempt {
    pub at: Timestamp,
    pub namespace: Shared<str>,
    /// The pod's budgets as we knew them then.
    pub budgets: Vec<Identity>,
    pub refusal: Option<String>,
}

#[derive(Default)]
pub struct Memory {
    /// The last for each pod, by its uid.
    pub attempts: HashMap<Arc<str>, Attempt>,
    /// The uids of the DaemonSets whose pod has had its turn.
    ended_daemons: HashSet<Shared<String>>,
    /// `None` while the drain is not going on.
    pub outlook: Option<DrainStatus>,
    was_ready: bool,
    /// When this drain saw the Node stop being Ready.
    became_unready: Option<Timestamp>,
    /// When this drain last saw many Nodes down together with its own.
    pub last_shared_outage: Option<Timestamp>,
}

impl Memory {
    pub fn note(&mut self, pod: &Pod, attempt: Attempt) {
        self.attempts.insert(pod.id.uid.clone(), attempt);
        self.ended_daemons.extend(pod.controller.clone().filter(|_| pod.belongs_to_node()));
    }

    pub fn replaces_daemon(&self, pod: &Pod) -> bool {
        !self.attempts.contains_key(&pod.id.uid)
            && pod.controller.as_ref().is_some_and(|daemon_set| self.ended_daemons.contains(daemon_set))
    }

    /// Since when the Node has not been Ready, if it is not.
    pub fn unready_since(&mut self, node: &Node, drain_started: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let was_ready = std::mem::replace(&mut self.was_ready, node.is("Ready"));
        if self.was_ready {
            return None;
        }
        if was_ready {
            self.became_unready = Some(now);
        }
        // The control plane dates Unknown. A kubelet dates False, and its clock may be wrong.
        let by_control_plane = node.ready_changed().filter(|_| node.status_of("Ready") == Some("Unknown"));
        by_control_plane.or(self.became_unready).or(node.ready_changed()).or(Some(drain_started))
    }
}

#[derive(Default)]
pub struct Drains(Mutex<HashMap<Key, Memory>>);

impl Drains {
    pub fn with<T>(&self, machine: &Key, work: impl FnOnce(&mut Memory) -> T) -> T {
        work(self.0.lock().entry(machine.clone()).or_default())
    }

    pub fn forget(&self, machine: &Key) {
        self.0.lock().remove(machine);
    }

    pub fn suspend(&self, machine: &Key) {
        self.0.lock().entry(machine.clone()).and_modify(|memory| memory.outlook = None);
    }

    pub fn is_going_on(&self, machine: &Key) -> bool {
        self.0.lock().get(machine).is_some_and(|memory| memory.outlook.is_some())
    }

    pub fn outlooks(&self) -> Vec<(Key, DrainStatus)> {
        self.0.lock().iter().filter_map(|(key, memory)| Some((key.clone(), memory.outlook?))).collect()
    }

    /// The machines with a pod in this namespace that could not be evicted.
    pub fn blocked_in(&self, namespace: &str) -> Vec<Key> {
        let blocks = |attempt: &Attempt| attempt.refusal.is_some() && &*attempt.namespace == namespace;
        self.0
            .lock()
            .iter()
            .filter(|(_, memory)| memory.attempts.values().any(blocks))
            .map(|(key, _)| key.clone())
            .collect()
    }
}
