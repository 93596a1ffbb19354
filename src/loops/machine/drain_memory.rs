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
    /// The versions of the pod's budgets at that time. A refused eviction is worth another try once they change.
    pub budgets: Vec<Identity>,
    pub refusal: Option<String>,
}

#[derive(Default)]
pub struct DrainMemory {
    /// The last attempt for each pod, by the pod's uid.
    pub attempts: HashMap<Arc<str>, Attempt>,
    /// This is `None` while the drain is not going on.
    pub status: Option<DrainStatus>,
    /// The uids of the DaemonSets whose pod on this node we have already ended once.
    ended_daemons: HashSet<Shared<String>>,
    was_ready: bool,
    /// When this drain saw the Node stop being Ready.
    became_unready: Option<Timestamp>,
    /// When this drain last saw many Nodes down together with its own.
    last_shared_outage: Option<Timestamp>,
}

impl DrainMemory {
    pub fn record(&mut self, pod: &Pod, attempt: Attempt) {
        self.attempts.insert(pod.id.uid.clone(), attempt);
        self.ended_daemons.extend(pod.controller.clone().filter(|_| pod.belongs_to_node()));
    }

    /// Whether a DaemonSet has made this pod in place of one that we have ended.
    pub fn replaces_daemon(&self, pod: &Pod) -> bool {
        !self.attempts.contains_key(&pod.id.uid)
            && pod.controller.as_ref().is_some_and(|daemon_set| self.ended_daemons.contains(daemon_set))
    }

    /// Returns the time from which the health timeout of a Node that is not Ready counts.
    ///
    /// As in healing, that timeout does not run during an outage that many Nodes share. The exception is a Node that
    /// was down before the drain began, since its machine was given up in that knowledge.
    pub fn unready_since(
        &mut self,
        node: &Node,
        drain_started: Timestamp,
        is_outage_shared: impl FnOnce() -> bool,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let was_ready = std::mem::replace(&mut self.was_ready, node.is("Ready"));
        if self.was_ready {
            return None;
        }
        if was_ready {
            self.became_unready = Some(now);
        }
        // The control plane dates the status Unknown. A kubelet dates False, and its clock may be wrong.
        let by_control_plane = node.ready_changed().filter(|_| node.status_of("Ready") == Some("Unknown"));
        let since = by_control_plane.or(self.became_unready).or(node.ready_changed()).unwrap_or(drain_started);
        if since >= drain_started && is_outage_shared() {
            self.last_shared_outage = Some(now);
            return None;
        }
        self.last_shared_outage.max(Some(since))
    }
}

#[derive(Default)]
pub struct Drains(Mutex<HashMap<Key, DrainMemory>>);

impl Drains {
    pub fn with<T>(&self, machine: &Key, work: impl FnOnce(&mut DrainMemory) -> T) -> T {
        work(self.0.lock().entry(machine.clone()).or_default())
    }

    pub fn forget(&self, machine: &Key) {
        self.0.lock().remove(machine);
    }

    pub fn suspend(&self, machine: &Key) {
        if let Some(memory) = self.0.lock().get_mut(machine) {
            memory.status = None;
        }
    }

    pub fn is_in_progress(&self, machine: &Key) -> bool {
        self.0.lock().get(machine).is_some_and(|memory| memory.status.is_some())
    }

    pub fn statuses(&self) -> Vec<(Key, DrainStatus)> {
        self.0.lock().iter().filter_map(|(key, memory)| Some((key.clone(), memory.status?))).collect()
    }

    /// Returns the machines that have a pod in this namespace whose eviction was refused.
    pub fn blocked_in(&self, namespace: &str) -> Vec<Key> {
        let blocks = |attempt: &Attempt| attempt.refusal.is_some() && &*attempt.namespace == namespace;
        let all = self.0.lock();
        all.iter().filter(|(_, memory)| memory.attempts.values().any(blocks)).map(|(key, _)| key.clone()).collect()
    }
}
