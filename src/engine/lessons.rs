//! What a pool learns when kube-scheduler refuses a pod on the node that was launched for it.
//!
//! Where the node is not what the pool promised, the next plan knows better. And whatever the cause, a pod gets only so
//! many machines. The pool stores both, so that they outlive its nodes and the manager.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::lifecycle::node::{SETTLE_TIME, Taint};
use crate::schedule::selection::{Labels, PREFER_NO_SCHEDULE};
use crate::schedule::{Needs, Pool, Resources};
use crate::time::after;

/// A pod gets no more machines once this many have been launched for it in vain.
pub const MAX_LAUNCHES: u32 = 3;
/// A taint keeps every pod from the pool, and only a new node could show that its cause is mended. So it is forgotten.
const TAINT_MEMORY: Duration = Duration::from_mins(15);
/// The same holds for a label or a size, which keep fewer pods away.
const TYPE_MEMORY: Duration = Duration::from_hours(1);
/// The most workloads that one pool stores a refusal of, which keeps its annotation below 100 kB.
const MAX_REFUSALS: usize = 128;
const MAX_MESSAGE_LENGTH: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lessons {
    /// A hash of all whose change may be the cure. The rest holds only while that is the same.
    pub setup: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub instance_types: BTreeMap<String, TypeLesson>,
    /// When those are forgotten.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_types_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taints: Option<TaintLesson>,
    /// The refusals, by a hash of the pod's controller and needs.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub refusals: BTreeMap<String, Refusal>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TypeLesson {
    /// The thousandths that a node had allocatable beside its static pods, of the resources that it had too little of.
    pub room: Resources,
    /// The labels that a node had otherwise than promised. One without a value was missing.
    pub labels: BTreeMap<String, Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TaintLesson {
    pub taints: Vec<Taint>,
    /// The last node that had them.
    pub node: String,
    /// A second node has had them, so they are not one node's own trouble.
    pub is_confirmed: bool,
    pub until: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    /// The namespace and the name of the last pod that was refused.
    pub pod: (String, String),
    pub node: String,
    /// When that node's machine was created.
    pub launched: Timestamp,
    pub at: Timestamp,
    /// What kube-scheduler said of the pod.
    pub message: String,
    /// How many machines in a row were launched in vain.
    pub launches: u32,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Cause {
    /// The node was too small, or had other labels than promised.
    Node,
    /// The node never became usable, or kept a taint. That is over once a later node of the pool is in use.
    Unusable,
    /// Other pods had come or gone, so that spread or affinity ruled the node out.
    Cluster,
    /// Nothing that we know of, but kube-scheduler may not have tried again since the node became usable.
    Unconfirmed,
    /// Nothing that we know of, so another machine would fare no better.
    Unknown,
}

/// A machine that was launched for a pod, and whose node has no workload while the pod is still unschedulable.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub pod: &'a Needs,
    /// When kube-scheduler last said something new of the pod.
    pub refused_at: Option<Timestamp>,
    pub registered: Timestamp,
    /// When the node became Ready, and lost its startup taints.
    pub usable_since: Option<Timestamp>,
    pub is_ready: bool,
    /// The machine is being removed, or is gone.
    pub is_over: bool,
    pub labels: &'a Labels,
    /// The node's taints, without those that Kubernetes or we take off again.
    pub taints: &'a [Taint],
    /// What the node has allocatable beside its static pods.
    pub room: &'a Resources,
    /// What the node's DaemonSet pods ask for.
    pub daemons: &'a Resources,
    /// Our own model has a place for the pod on the node, as that is now.
    pub is_admitted: bool,
}

impl Trial<'_> {
    fn is_settled(&self, now: Timestamp) -> bool {
        self.usable_since.is_some_and(|since| after(since, SETTLE_TIME) <= now)
    }

    /// Returns the taints that keep the pod off the node although that has had its time.
    pub fn lasting_taints(&self, now: Timestamp) -> Vec<Taint> {
        self.untolerated().filter(|_| self.is_settled(now)).cloned().collect()
    }

    /// Returns why the launch was in vain, once that is known.
    pub fn cause(&self, now: Timestamp) -> Option<Cause> {
        let is_settled = self.is_settled(now);
        if self.usable_since.is_some() && self.lacking_resources().next().is_some() {
            return Some(Cause::Node);
        }
        if !is_settled && !self.is_over {
            return None;
        }
        if (self.usable_since.is_none() && self.is_ready) || self.untolerated().next().is_some() {
            return Some(Cause::Unusable);
        }
        if !self.pod.selects(self.labels) {
            return Some(Cause::Node);
        }
        // A scheduler that has said nothing since the node came may be down.
        let refused_at = self.refused_at.filter(|refused_at| *refused_at >= self.registered && is_settled)?;
        Some(match self.usable_since {
            _ if !self.is_admitted => Cause::Cluster,
            Some(usable) if refused_at > usable => Cause::Unknown,
            _ => Cause::Unconfirmed,
        })
    }

    fn lacking_resources(&self) -> impl Iterator<Item = &str> {
        let lacks = |&(name, wanted): &(&str, i64)| {
            // A device plugin may be yet to announce a resource that the node has none of.
            let room = self.room.get(name);
            wanted > 0 && room > 0 && wanted > room - self.daemons.get(name)
        };
        self.pod.requests.iter().filter(lacks).map(|(name, _)| name)
    }

    fn untolerated(&self) -> impl Iterator<Item = &Taint> {
        self.taints.iter().filter(|taint| taint.effect != PREFER_NO_SCHEDULE && !self.pod.tolerates(taint))
    }
}

/// What a pool had promised of a node.
#[derive(Clone, Copy)]
pub struct Promise<'a> {
    pub instance_type: &'a str,
    pub labels: &'a Labels,
    /// The keys of the labels that bear on the pod, or on which DaemonSets run.
    pub relevant_labels: &'a [&'a str],
}

/// A node that a pool has now.
pub struct PoolNode<'a> {
    pub name: &'a str,
    pub instance_type: &'a str,
    /// When the node registered, in whole seconds.
    pub registered: Timestamp,
    pub labels: &'a Labels,
    pub taints: &'a [Taint],
    pub is_in_use: bool,
}

impl Lessons {
    pub fn is_empty(&self) -> bool {
        self.instance_types.is_empty() && self.taints.is_none() && self.refusals.is_empty()
    }

    /// Whether a machine that was `created` then is already counted against the workload with this `key`. Machines that
    /// were launched side by side count as one, since each was for another pod.
    pub fn has_counted(&self, key: &str, created: Timestamp) -> bool {
        self.refusals
            .get(key)
            .is_some_and(|refusal| created <= refusal.launched || created.as_second() < refusal.at.as_second())
    }

    /// Counts one more launch against the workload with this `key`. The `refusal`'s own count is ignored.
    pub fn count(&mut self, key: String, mut refusal: Refusal) {
        refusal.launches = self.refusals.get(&key).map_or(0, |last| last.launches).saturating_add(1);
        refusal.message.truncate(refusal.message.floor_char_boundary(MAX_MESSAGE_LENGTH));
        self.refusals.insert(key, refusal);
        if self.refusals.len() > MAX_REFUSALS
            && let Some(oldest) = self.refusals.iter().min_by_key(|(_, refusal)| refusal.at).map(|(key, _)| key.clone())
        {
            self.refusals.remove(&oldest);
        }
    }

    /// Learns in what the node of this `trial` differs from the `promise`. Labels may come until it has settled.
    pub fn learn(&mut self, trial: &Trial, promise: Promise, now: Timestamp) {
        let is_settled = trial.is_settled(now);
        let mut lesson = self.instance_types.remove(promise.instance_type).unwrap_or_default();
        for name in trial.lacking_resources() {
            lesson.room.set(name, trial.room.get(name));
        }
        for &key in promise.relevant_labels {
            let real = trial.labels.get(key);
            if real != promise.labels.get(key) && (is_settled || real.is_some()) {
                lesson.labels.insert(key.into(), real.cloned());
            }
        }
        if lesson != TypeLesson::default() {
            self.instance_types.insert(promise.instance_type.into(), lesson);
            self.instance_types_until = Some(after(now, TYPE_MEMORY));
        }
    }

    /// Learns that a `node` which has settled has these `taints`, although its pool does not declare them.
    pub fn learn_taints(&mut self, mut taints: Vec<Taint>, node: &str, now: Timestamp) {
        let earlier = self.taints.as_ref().filter(|lesson| now < lesson.until);
        if let Some(earlier) = earlier {
            taints.retain(|taint| !earlier.is_confirmed && earlier.node != node && earlier.taints.contains(taint));
        }
        if !taints.is_empty() {
            let is_confirmed = earlier.is_some();
            self.taints =
                Some(TaintLesson { taints, node: node.into(), is_confirmed, until: after(now, TAINT_MEMORY) });
        }
    }

    /// Returns the taints that the pool's next node is expected to have, beside those that it declares.
    pub fn taints(&self, now: Timestamp) -> &[Taint] {
        self.taints
            .as_ref()
            .filter(|lesson| lesson.is_confirmed && now < lesson.until)
            .map_or(&[], |lesson| &lesson.taints)
    }

    /// Forgets what time has ended, and what the pool's `nodes` disprove.
    pub fn revise(&mut self, nodes: &[PoolNode], now: Timestamp) {
        self.taints.take_if(|lesson| {
            let has_lost_them = |node: &PoolNode| {
                node.name == lesson.node && !lesson.taints.iter().any(|taint| node.taints.contains(taint))
            };
            lesson.until <= now || nodes.iter().any(has_lost_them)
        });
        for node in nodes {
            if let Some(lesson) = self.instance_types.get_mut(node.instance_type) {
                lesson
                    .labels
                    .retain(|key, learned| node.labels.get(key).is_none_or(|real| Some(real) == learned.as_ref()));
            }
        }
        let is_current = self.instance_types_until.is_some_and(|until| now < until);
        self.instance_types.retain(|_, lesson| is_current && *lesson != TypeLesson::default());

        let taints = self.taints.as_ref().map_or(&[][..], |lesson| &lesson.taints);
        let in_use =
            nodes.iter().filter(|node| node.is_in_use && !taints.iter().any(|taint| node.taints.contains(taint)));
        let newest = in_use.map(|node| node.registered.as_second()).max();
        self.refusals.retain(|_, refusal| refusal.cause != Cause::Unusable || newest < Some(refusal.at.as_second()));
    }

    /// Gives the `pool`'s instance types the labels that their nodes really had. What two types agree on holds for all.
    pub fn correct_labels(&self, pool: &mut Pool) {
        let all = self.instance_types.values().flat_map(|lesson| lesson.labels.clone()).collect_vec();
        if all.is_empty() {
            return;
        }
        let shared = TypeLesson { labels: all.into_iter().duplicates().collect(), ..TypeLesson::default() };
        let of_pool = std::mem::take(&mut pool.labels);
        for instance_type in &mut pool.types {
            let given = std::mem::replace(&mut instance_type.labels, of_pool.clone());
            instance_type.labels.extend(given);
            for lesson in [&shared].into_iter().chain(self.instance_types.get(&instance_type.name)) {
                lesson.correct(&mut instance_type.labels);
            }
        }
    }
}

impl TypeLesson {
    pub fn correct(&self, labels: &mut Labels) {
        labels.retain(|key, _| !self.labels.contains_key(key));
        labels.extend(self.labels.iter().filter_map(|(key, real)| Some((key.clone(), real.clone()?))));
    }
}

/// Whether a pod gets no machine, after these `refusals` in all pools. `exists` says whether a node is still there.
pub fn is_stopped<'r>(refusals: impl Iterator<Item = &'r Refusal> + Clone, exists: impl Fn(&str) -> bool) -> bool {
    let is_final = |refusal: &Refusal| match refusal.cause {
        Cause::Unknown => true,
        Cause::Unconfirmed => exists(&refusal.node),
        Cause::Node | Cause::Unusable | Cause::Cluster => false,
    };
    refusals.clone().any(is_final)
        || refusals.fold(0, |sum: u32, each| sum.saturating_add(each.launches)) >= MAX_LAUNCHES
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::schedule::selection::Requirement;
    use crate::schedule::tests::{amounts, labels, pool};
    use crate::time::at;

    /// Calls the `test` with a trial in which nothing explains the refusal. Its node has been usable since second 100.
    fn with_trial(test: impl FnOnce(Trial)) {
        let pod =
            Needs { requests: amounts(2, 1, 1), selector: vec![Requirement::equal("disk", "ssd")], ..Needs::default() };
        test(Trial {
            pod: &pod,
            refused_at: Some(at(101)),
            registered: at(90),
            usable_since: Some(at(100)),
            is_ready: true,
            is_over: false,
            labels: &labels(&[("disk", "ssd")]),
            taints: &[],
            room: &amounts(3, 8, 20),
            daemons: &amounts(1, 1, 1),
            is_admitted: true,
        });
    }

    fn refusal(cause: Cause, launches: u32) -> Refusal {
        Refusal {
            pod: ("default".into(), "web".into()),
            node: "n".into(),
            launched: at(100),
            at: at(200),
            message: String::new(),
            launches,
            cause,
        }
    }

    #[test]
    fn stored_lessons_open_whole() {
        let time = "2027-01-01T00:00:00Z";
        let refusal = |cause: &str| {
            let pod = ["default", "web"];
            json!({"pod": pod, "node": "n", "launched": time, "at": time, "message": "no", "launches": 2, "cause": cause})
        };
        let causes = ["Node", "Unusable", "Cluster", "Unconfirmed", "Unknown"];
        let taint = json!({"key": "agent", "value": "", "effect": "NoSchedule"});
        let stored = json!({
            "setup": "46ae7a62d12965e8",
            "instanceTypes": {"c-2": {"room": {"cpu": 1750}, "labels": {"disk": "hdd", "rack": null}}},
            "instanceTypesUntil": time,
            "taints": {"taints": [taint], "node": "n", "isConfirmed": true, "until": time},
            "refusals": BTreeMap::from(causes.map(|cause| (cause, refusal(cause)))),
        });
        assert_eq!(json!(serde_json::from_value::<Lessons>(stored.clone()).unwrap()), stored);
    }

    #[test]
    fn a_launch_is_judged_once_its_node_has_had_its_time() {
        let (taints, small, bare) = ([Taint::new("agent", "", "NoSchedule")], amounts(2, 8, 20), labels(&[]));
        with_trial(|trial| {
            for (case, trial, now, expected) in [
                ("too early", trial, 159, None),
                ("unexplained", trial, 160, Some(Cause::Unknown)),
                ("too small, which is plain at once", Trial { room: &small, ..trial }, 100, Some(Cause::Node)),
                ("a taint that may go", Trial { taints: &taints, ..trial }, 159, None),
                ("a taint that stays", Trial { taints: &taints, ..trial }, 160, Some(Cause::Unusable)),
                ("a missing label", Trial { labels: &bare, ..trial }, 160, Some(Cause::Node)),
                ("never usable", Trial { usable_since: None, is_over: true, ..trial }, 120, Some(Cause::Unusable)),
                ("a scheduler that is down", Trial { refused_at: Some(at(50)), ..trial }, 900, None),
                (
                    "last tried while it started",
                    Trial { refused_at: Some(at(95)), ..trial },
                    160,
                    Some(Cause::Unconfirmed),
                ),
                ("other pods have moved", Trial { is_admitted: false, ..trial }, 160, Some(Cause::Cluster)),
            ] {
                assert_eq!(trial.cause(at(now)), expected, "{case}");
            }
        });
    }

    #[test]
    fn a_pod_is_stopped_after_three_launches_or_one_that_teaches_nothing() {
        for (refusals, node_exists, expected) in [
            (vec![refusal(Cause::Node, 2)], true, false),
            (vec![refusal(Cause::Node, 2), refusal(Cause::Cluster, 1)], false, true),
            (vec![refusal(Cause::Unknown, 1)], false, true),
            (vec![refusal(Cause::Unconfirmed, 1)], true, true),
            (vec![refusal(Cause::Unconfirmed, 1)], false, false),
        ] {
            assert_eq!(is_stopped(refusals.iter(), |_| node_exists), expected, "{refusals:?}");
        }
    }

    #[test]
    fn machines_that_were_launched_side_by_side_count_as_one() {
        let mut lessons = Lessons::default();
        lessons.count("web".into(), refusal(Cause::Node, 9));
        assert_eq!([199, 200].map(|created| lessons.has_counted("web", at(created))), [true, false]);
        assert_eq!(lessons.refusals["web"].launches, 1);
    }

    #[test]
    fn a_taint_is_expected_once_a_second_node_has_had_it() {
        let taints = vec![Taint::new("agent", "", "NoSchedule")];
        let mut lessons = Lessons::default();
        for (node, expected) in [("one", 0), ("one", 0), ("two", 1)] {
            lessons.learn_taints(taints.clone(), node, at(100));
            assert_eq!(lessons.taints(at(100)).len(), expected, "{node}");
        }
        assert!(lessons.taints(after(at(100), TAINT_MEMORY)).is_empty());
    }

    #[test]
    fn a_lesson_ends_with_time_or_when_a_node_disproves_it() {
        let (labelled, bare) = (labels(&[("disk", "ssd")]), labels(&[]));
        let mut learned = Lessons::default();
        let promise = Promise { instance_type: "c-2", labels: &labelled, relevant_labels: &["disk"] };
        with_trial(|trial| learned.learn(&Trial { labels: &bare, ..trial }, promise, at(200)));
        learned.count(
            "web".into(),
            Refusal { at: after(at(200), Duration::from_millis(40)), ..refusal(Cause::Unusable, 1) },
        );
        for (case, labels, registered, now, expected) in [
            ("nothing new", &bare, 100, 300, (1, 1)),
            ("the label has come", &labelled, 100, 300, (0, 1)),
            ("a later node is in use", &bare, 250, 300, (1, 0)),
            ("it came in the second of the refusal", &bare, 200, 300, (1, 0)),
            ("an hour has passed", &bare, 100, 3800, (0, 1)),
        ] {
            let node = PoolNode {
                name: "n",
                instance_type: "c-2",
                registered: at(registered),
                labels,
                taints: &[],
                is_in_use: true,
            };
            let mut lessons = learned.clone();
            lessons.revise(&[node], at(now));
            assert_eq!((lessons.instance_types.len(), lessons.refusals.len()), expected, "{case}");
        }
    }

    #[test]
    fn a_label_that_two_types_lack_is_expected_of_none() {
        let (promised, bare) = (labels(&[("disk", "ssd")]), labels(&[]));
        let mut lessons = Lessons::default();
        with_trial(|trial| {
            for (instance_type, types_with_label) in [("c-2", 5), ("c-4", 0)] {
                let promise = Promise { instance_type, labels: &promised, relevant_labels: &["disk"] };
                lessons.learn(&Trial { labels: &bare, ..trial }, promise, at(160));
                let mut pool = Pool { labels: promised.clone(), ..pool("own") };
                lessons.correct_labels(&mut pool);
                assert_eq!(pool.types.iter().filter(|each| each.labels.contains_key("disk")).count(), types_with_label);
            }
        });
    }
}
