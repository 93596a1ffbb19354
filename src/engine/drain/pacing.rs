//! Paces the voluntary drains: a pod is evicted only while its successor is sure to find a node.
//!
//! A successor that kube-scheduler cannot place at its first try preempts other pods, or brings a machine. And one that
//! lands on a node which goes next is disturbed twice.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use itertools::Itertools;

use crate::schedule::resources::{CPU, MEMORY};
use crate::schedule::{Arrivals, Claims, Problem, Standard};

/// A drain that has pods to evict. Its node is closed, and the pods that need another place are movable.
#[derive(Clone, Debug)]
pub struct PacedDrain {
    pub node: usize,
    /// The pods that the drain would evict now.
    pub asked: Vec<usize>,
    /// The index of its rollout in [`Pacing::rollouts`]. Any other drain is taken back if its pods have no room.
    pub rollout: Option<usize>,
    /// The drain has waited so long that only a machine which is really starting is worth waiting for.
    pub is_overdue: bool,
}

/// Whether a rollout is going to bring more room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prospect {
    /// One of its machines is starting, or is being updated in place.
    Starting,
    /// It may create a machine now, or as soon as a machine has gone whose drain needs no more room.
    Soon,
    /// It is at its ceiling, and creates a machine once one of these drains has ended.
    AfterDrain,
    None,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RolloutFacts {
    pub is_starting: bool,
    /// The cloud has no capacity for one of its machines. That may be a quota, which only a drain's end frees.
    pub is_out_of_capacity: bool,
    /// It has fewer up-to-date machines than it wants.
    pub is_short: bool,
    pub is_paused: bool,
    pub is_below_ceiling: bool,
    /// One of its machines is leaving, and waits neither for room nor for a person.
    pub is_ending_a_drain: bool,
}

impl RolloutFacts {
    pub fn prospect(self) -> Prospect {
        if self.is_starting {
            Prospect::Starting
        } else if self.is_out_of_capacity || self.is_paused || !self.is_short {
            Prospect::None
        } else if self.is_below_ceiling || self.is_ending_a_drain {
            Prospect::Soon
        } else {
            Prospect::AfterDrain
        }
    }
}

pub struct Pacing<'p> {
    /// Its pending pods are those that are on their way to a node.
    pub problem: &'p Problem<'p>,
    /// The drains in the order in which they get room.
    pub drains: &'p [PacedDrain],
    pub rollouts: &'p [Prospect],
    /// The node that each steered pod is planned for.
    pub targets: &'p HashMap<usize, usize>,
    /// The nodes that go in a later wave.
    pub going_later: &'p [usize],
    /// The nodes that successors are steered away from now.
    pub held: &'p [usize],
    /// The successors of evicted pods are yet to land.
    pub is_landing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Evict,
    /// The rollout cannot end unless the pod is evicted, and waits for a node.
    EvictWithoutRoom,
    Wait(RoomWait),
}

/// Why a pod is not evicted yet. The later a variant, the more a person needs to know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoomWait {
    /// The pod has a place, but other pods land first.
    Turn,
    NewNode,
    NoRoom,
}

impl fmt::Display for RoomWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Turn => "waits for other pods to land",
            Self::NewNode => "waits for a new node, since none that stays has room for it",
            Self::NoRoom => "has no room on any other node",
        })
    }
}

impl Pacing<'_> {
    /// For this long after a node has become Ready, kube-scheduler may be yet to try the unschedulable pods there.
    pub const RETRY_TIME: Duration = Duration::from_secs(60);

    /// Returns the verdict on each asked pod.
    pub fn decide(&self) -> HashMap<usize, Verdict> {
        let mut claims = Claims::new(self.problem, self.going_later);
        let shortages = self.share_room(&mut claims);
        let (mut arrivals, places) = Arrivals::after(claims);
        let closed = self.going_later.iter().chain(self.held).copied().unique().collect_vec();

        let mut verdicts = HashMap::new();
        for (drain, shortage) in self.drains.iter().zip(&shortages) {
            // A drain that is going to be taken back disturbs no more pods.
            let is_futile = drain.rollout.is_none() && shortage.is_some();
            let largest_first = drain.asked.iter().sorted_by_key(|&&pod| self.size(pod)).rev();
            for &pod in largest_first {
                let verdict = match places.get(&pod) {
                    None => Verdict::Wait(shortage.unwrap_or(RoomWait::NoRoom)),
                    Some(_) if is_futile => Verdict::Wait(RoomWait::Turn),
                    Some(place) if self.targets.get(&pod) == Some(place) && self.held.contains(place) => {
                        Verdict::Wait(RoomWait::Turn)
                    }
                    Some(place) if arrivals.try_add(pod, if closed.contains(place) { &[] } else { &closed }) => {
                        Verdict::Evict
                    }
                    Some(_) => Verdict::Wait(RoomWait::Turn),
                };
                verdicts.insert(pod, verdict);
            }
        }

        let is_still = !self.is_landing && !verdicts.values().contains(&Verdict::Evict);
        for (drain, shortage) in self.drains.iter().zip(shortages).filter(|_| is_still) {
            let is_steered_away = |pod: &usize| self.targets.get(pod).is_some_and(|target| self.held.contains(target));
            let (pods, verdict) = match shortage {
                Some(RoomWait::NoRoom) if drain.rollout.is_some() => (&drain.asked[..], Verdict::EvictWithoutRoom),
                // These pods have places, but only once all have left, since they have affinity to each other.
                None if arrivals.is_empty() && !drain.asked.iter().any(is_steered_away) => {
                    (&drain.asked[..], Verdict::Evict)
                }
                _ => continue,
            };
            let without_place = |pod: &&usize| verdict == Verdict::Evict || !places.contains_key(pod);
            verdicts.extend(pods.iter().filter(without_place).map(|&pod| (pod, verdict)));
        }
        verdicts
    }

    fn size(&self, pod: usize) -> impl Ord {
        let needs = &self.problem.pods[pod].needs;
        (needs.priority, needs.requests.get(CPU), needs.requests.get(MEMORY))
    }

    /// Lets each drain claim room. Returns for each why some of its pods have none, if so.
    ///
    /// A rollout's pods make do with less only if no more room is to come.
    fn share_room(&self, claims: &mut Claims) -> Vec<Option<RoomWait>> {
        let make_do = |claims: &mut Claims, node| {
            [Standard::Staying, Standard::Anywhere]
                .into_iter()
                .any(|standard| claims.claim(node, standard, self.targets))
        };
        let mut can_end = vec![false; self.rollouts.len()];
        let mut shortages = Vec::new();
        for drain in self.drains {
            let has_room = claims.claim(drain.node, Standard::Preferred, self.targets)
                || (drain.rollout.is_none() && make_do(claims, drain.node));
            if let Some(rollout) = drain.rollout {
                can_end[rollout] |= has_room;
            }
            shortages.push((!has_room).then_some(RoomWait::NoRoom));
        }

        let is_room_to_come = |drain: &PacedDrain, can_end: &[bool]| {
            drain.rollout.is_some_and(|rollout| match self.rollouts[rollout] {
                Prospect::Starting => true,
                Prospect::Soon => !drain.is_overdue,
                Prospect::AfterDrain => !drain.is_overdue && can_end[rollout],
                Prospect::None => false,
            })
        };
        for (drain, shortage) in self.drains.iter().zip(&mut shortages).filter(|(_, shortage)| shortage.is_some()) {
            if let Some(rollout) = drain.rollout
                && !is_room_to_come(drain, &can_end)
                && make_do(claims, drain.node)
            {
                can_end[rollout] = true;
                *shortage = None;
            }
        }
        for (drain, shortage) in self.drains.iter().zip(&mut shortages) {
            if shortage.is_some() && is_room_to_come(drain, &can_end) {
                *shortage = Some(RoomWait::NewNode);
            }
        }
        shortages
    }
}
