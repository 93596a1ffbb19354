//! Where the voluntary drains of one cluster ask whether they may evict, and the pacing loop answers.
//!
//! All of this is in memory. A new manager finds the successors that exist among the pending pods, and plans the rest
//! anew.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::drain::{self, RoomWait, Wait};
use engine::pacing::Verdict;
use engine::successor_first::RETRY_AFTER;
use engine::time::after;
use jiff::Timestamp;
use machinist::api::crds::Api;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Key, Subscribers};
use parking_lot::Mutex;

use super::Target;
use super::snapshot::Inputs;

/// A clearance that its drain has not used by then is taken back, since the room may have gone.
const CLEARANCE_LIFETIME: Duration = Duration::from_secs(3);
/// How long after its predecessor has ended a successor is expected, if a controller that we can see wants it.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(30);
/// The same for any other controller, which may well not make a successor at all.
const DOUBTFUL_SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(2);

/// A drain that has pods to evict.
#[derive(Clone)]
pub struct Request {
    pub machine: (Api, Key),
    /// The drain is a rollout's, and cannot be taken back.
    pub is_rollout: bool,
    pub started: Timestamp,
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Default)]
pub struct Answer {
    /// The pods to evict now. Each is expected to have a successor, until [`Pacer::cancel`] says otherwise.
    pub evict: Vec<Arc<Pod>>,
    /// Those of them for which there is no room.
    pub without_room: Vec<Key>,
    pub wait: Option<Wait>,
}

/// A pod that is cleared for eviction, or was evicted or released, and whose successor has no node yet.
#[derive(Clone)]
pub struct Landing {
    pub pod: Arc<Pod>,
    pub successor: Option<Arc<Pod>>,
    /// The Node that the successor is steered to.
    pub target: Option<Arc<str>>,
    /// When the pod was cleared, or evicted.
    pub since: Timestamp,
    /// There was room for the successor when the pod was cleared.
    pub has_room: bool,
    is_evicted: bool,
    /// When the pod was first found to have ended.
    ended: Option<Timestamp>,
}

/// Where the Provisioners' moves want their pods. Nodes are given by their names.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Steering {
    /// The node that each pod is planned for, by the pod's uid.
    pub targets: HashMap<Arc<str>, Arc<str>>,
    pub going_later: HashSet<Arc<str>>,
    /// The nodes that successors are kept off, but for their turns.
    pub held: HashSet<Arc<str>>,
}

pub struct PodVerdict<'a> {
    pub pod: &'a Arc<Pod>,
    pub verdict: Verdict,
    /// The Node that the pod's successor is steered to.
    pub target: Option<Arc<str>>,
}

struct Asked {
    request: Request,
    /// The pod that waits for the weightiest reason.
    wait: Option<(Key, RoomWait)>,
    /// Since when none of the drain's pods has been cleared.
    stalled_since: Timestamp,
}

#[derive(Default)]
struct State {
    /// The drains, by the names of their Nodes.
    drains: HashMap<Arc<str>, Asked>,
    landings: Vec<Landing>,
    /// The uids of the released pods whose successors are Ready.
    replaced: HashSet<Arc<str>>,
    /// When and why the API server refused to release a pod, by the pod's uid.
    refused_releases: HashMap<Arc<str>, (Timestamp, String)>,
    /// This is `None` until this manager has planned the moves.
    steering: Option<Arc<Steering>>,
}

#[derive(Default)]
pub struct Pacer {
    state: Mutex<State>,
    /// These are told when there is something new to decide.
    pub asked: Subscribers<()>,
    /// These are told of each machine whose drain has a new answer.
    pub answered: Subscribers<(Api, Key)>,
}

impl Landing {
    fn new(pod: &Arc<Pod>, now: Timestamp) -> Self {
        Self {
            pod: pod.clone(),
            successor: None,
            target: None,
            since: now,
            has_room: true,
            is_evicted: false,
            ended: None,
        }
    }

    /// Returns when it is no longer expected, if nothing more happens.
    fn expires_at(&self, inputs: &Inputs) -> Option<Timestamp> {
        if !self.is_evicted {
            return Some(after(self.since, CLEARANCE_LIFETIME));
        }
        let is_wanted = inputs.template_of(&self.pod).is_some();
        let ended = self.ended.filter(|_| self.successor.is_none())?;
        Some(after(ended, if is_wanted { SUCCESSOR_TIMEOUT } else { DOUBTFUL_SUCCESSOR_TIMEOUT }))
    }
}

/// The side of the drains.
impl Pacer {
    /// Returns which of the `request`'s pods are cleared, and asks for the others. It replaces the Node's last request.
    pub fn ask(&self, node: &Arc<str>, mut request: Request, now: Timestamp) -> Answer {
        let mut answer = Answer::default();
        let mut state = self.state.lock();
        for landing in state.landings.iter_mut().filter(|landing| !landing.is_evicted) {
            if let Some(index) = request.pods.iter().position(|pod| pod.id.uid == landing.pod.id.uid) {
                landing.is_evicted = true;
                landing.since = now;
                answer.without_room.extend((!landing.has_room).then(|| landing.pod.id.key.clone()));
                answer.evict.push(request.pods.remove(index));
            }
        }
        answer.evict.extend(request.pods.extract_if(.., |pod| state.replaced.contains(&pod.id.uid)));
        let released = request.pods.iter().find(|pod| pod.release().is_some());
        let awaited = released.map(|pod| (pod.id.key.clone(), RoomWait::Successor));
        let last = state.drains.remove(node);
        let uids = |request: &Request| request.pods.iter().map(|pod| pod.id.uid.clone()).collect::<HashSet<_>>();
        let is_new = last.as_ref().map(|last| uids(&last.request)).unwrap_or_default() != uids(&request);
        if !request.pods.is_empty() {
            let (wait, stalled_since) = last.map_or((None, now), |last| (last.wait, last.stalled_since));
            // A pod's turn comes within moments, which is not worth a write of the status.
            let lasting = wait.clone().filter(|(_, wait)| *wait != RoomWait::Turn);
            answer.wait = lasting.or(awaited).map(|(pod, wait)| Wait::Room { pod: pod.to_string(), wait });
            state.drains.insert(node.clone(), Asked { request, wait, stalled_since });
        }
        drop(state);
        if is_new {
            self.asked.notify(&());
        }
        answer
    }

    /// Says that the pod's eviction has failed, or that the pod has been given back to its ReplicaSet.
    pub fn cancel(&self, pod: &Pod) {
        let cancelled = self.state.lock().landings.extract_if(.., |landing| landing.pod.id.uid == pod.id.uid).count();
        if cancelled > 0 {
            self.asked.notify(&());
        }
    }
}

/// The side of the moves.
impl Pacer {
    pub fn steering(&self) -> Arc<Steering> {
        self.state.lock().steering.clone().unwrap_or_default()
    }

    /// Whether this manager has planned the moves, which an earlier one may have begun.
    pub fn has_steering(&self) -> bool {
        self.state.lock().steering.is_some()
    }

    pub fn steer(&self, steering: Steering) {
        let before = self.state.lock().steering.replace(Arc::new(steering));
        if before != Some(self.steering()) {
            self.asked.notify(&());
        }
    }

    pub fn landings(&self) -> Vec<Landing> {
        self.state.lock().landings.clone()
    }
}

/// The side of the pacing loop.
impl Pacer {
    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.drains.is_empty() && state.landings.is_empty()
    }

    pub fn is_landing(&self) -> bool {
        !self.state.lock().landings.is_empty()
    }

    /// Returns the requests, each with its Node's name and since when it has been stalled.
    pub fn requests(&self) -> Vec<(Arc<str>, Request, Timestamp)> {
        let state = self.state.lock();
        state.drains.iter().map(|(node, asked)| (node.clone(), asked.request.clone(), asked.stalled_since)).collect()
    }

    pub fn drop_request(&self, node: &str) {
        self.state.lock().drains.remove(node);
    }

    /// Lets the drains evict these released pods, and no others.
    pub fn clear_released(&self, uids: HashSet<Arc<str>>) {
        let mut state = self.state.lock();
        let is_cleared = |asked: &&Asked| asked.request.pods.iter().any(|pod| uids.contains(&pod.id.uid));
        let machines: Vec<_> =
            state.drains.values().filter(is_cleared).map(|asked| asked.request.machine.clone()).collect();
        state.replaced = uids;
        drop(state);
        for machine in &machines {
            self.answered.notify(machine);
        }
    }

    pub fn record_refusal_to_release(&self, pod: &Pod, message: String, now: Timestamp) {
        let refused = &mut self.state.lock().refused_releases;
        refused.retain(|_, (at, _)| now < after(*at, RETRY_AFTER));
        refused.insert(pod.id.uid.clone(), (now, message));
    }

    /// Returns the API server's words, if it has lately refused to release the pod.
    pub fn refusal_to_release(&self, pod: &Pod, now: Timestamp) -> Option<String> {
        let (at, message) = self.state.lock().refused_releases.get(&pod.id.uid)?.clone();
        (now < after(at, RETRY_AFTER)).then_some(message)
    }

    /// Takes a new pod for the successor of the evicted pod of its controller that has waited longest.
    pub fn record_created(&self, pod: &Arc<Pod>) {
        let is_predecessor = |landing: &&mut Landing| {
            landing.is_evicted && landing.successor.is_none() && landing.pod.controller == pod.controller
        };
        if let Some(landing) = self.state.lock().landings.iter_mut().find(is_predecessor) {
            landing.successor = Some(pod.clone());
        }
    }

    /// Expects a successor for a pod that an earlier manager has evicted.
    pub fn expect(&self, pod: &Arc<Pod>, now: Timestamp) {
        let landings = &mut self.state.lock().landings;
        if landings.iter().all(|landing| landing.pod.id.uid != pod.id.uid) {
            landings.push(Landing { is_evicted: true, ..Landing::new(pod, now) });
        }
    }

    /// Forgets the landings that are over, and returns when time alone ends the next.
    pub fn expire(&self, target: &Target, inputs: &Inputs, now: Timestamp) -> Option<Timestamp> {
        let latest = |pod: &Pod| target.pods.get(&pod.id.key).filter(|latest| latest.id.uid == pod.id.uid);
        let mut state = self.state.lock();
        state.landings.retain_mut(|landing| {
            // A finalizer or a hung kubelet may keep the pod's object for ever.
            if latest(&landing.pod).is_none_or(|pod| drain::is_abandoned(pod.ends_at, now)) {
                landing.ended.get_or_insert(now);
            }
            let has_had_its_try = |successor: &Arc<Pod>| !latest(successor).is_some_and(|pod| pod.is_untried());
            !landing.successor.as_ref().is_some_and(has_had_its_try)
                && landing.expires_at(inputs).is_none_or(|end| now < end)
        });
        state.landings.iter().filter_map(|landing| landing.expires_at(inputs)).min()
    }

    /// Records the `verdicts` on the pods of one Node's drain.
    pub fn answer(&self, node: &str, verdicts: &[PodVerdict], now: Timestamp) {
        let mut state = self.state.lock();
        let State { drains, landings, .. } = &mut *state;
        let Some(asked) = drains.get_mut(node) else { return };
        let mut waits = Vec::new();
        let before = landings.len();
        for PodVerdict { pod, verdict, target } in verdicts {
            if let Verdict::Wait(wait) = verdict {
                waits.push((pod.id.key.clone(), *wait));
            } else if *verdict != Verdict::CannotOverlap
                && asked.request.pods.iter().any(|asked| asked.id.uid == pod.id.uid)
            {
                landings.push(Landing {
                    target: target.clone(),
                    has_room: *verdict != Verdict::EvictWithoutRoom,
                    // A release brings the successor, as an eviction does.
                    is_evicted: matches!(verdict, Verdict::Release { .. }),
                    ..Landing::new(pod, now)
                });
                asked.stalled_since = now;
            }
        }
        let wait = waits.into_iter().max_by(|one, other| (one.1, &one.0).cmp(&(other.1, &other.0)));
        let is_news = landings.len() > before || asked.wait != wait;
        asked.wait = wait;
        let machine = asked.request.machine.clone();
        drop(state);
        if is_news {
            self.answered.notify(&machine);
        }
    }
}
