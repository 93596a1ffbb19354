//! Paces the voluntary drains: a pod is evicted only while its successor is sure to find a node.
//!
//! A successor that kube-scheduler cannot place at its first try preempts other pods, or brings a machine. And one that
//! lands on a node which goes next is disturbed twice.

pub mod turns;

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use crate::drain::RoomWait;
use crate::schedule::resources::{CPU, MEMORY};
use crate::schedule::{Arrivals, Claims, Problem, Standard};
use crate::successor_first::{Departure, Replicas};

/// A drain that has pods to evict. Its node is closed, and the pods that need another place are movable.
#[derive(Clone, Debug)]
pub struct PacedDrain {
    pub node: usize,
    /// The pods that the drain would evict now.
    pub asked: Vec<usize>,
    /// The index of its rollout in [`Pacing::rollouts`]. Any other drain is taken back if its pods have no room.
    pub rollout: Option<usize>,
    /// The drain follows a plan, which is revised if a target has no room. So its pods wait for their targets.
    pub is_planned: bool,
    /// The drain has waited so long that only a machine which is really starting is worth waiting for.
    pub is_overdue: bool,
}

/// Whether a rollout is going to bring more room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoreRoom {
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
    pub fn more_room(self) -> MoreRoom {
        if self.is_starting {
            MoreRoom::Starting
        } else if self.is_out_of_capacity || self.is_paused || !self.is_short {
            MoreRoom::None
        } else if self.is_below_ceiling || self.is_ending_a_drain {
            MoreRoom::Soon
        } else {
            MoreRoom::AfterDrain
        }
    }
}

pub struct Pacing<'p> {
    /// Its pending pods are those that are on their way to a node.
    pub problem: &'p Problem<'p>,
    /// The drains in the order in which they get room.
    pub drains: &'p [PacedDrain],
    pub rollouts: &'p [MoreRoom],
    /// The node that each steered pod is planned for.
    pub targets: &'p HashMap<usize, usize>,
    /// The nodes that go in a later wave.
    pub going_later: &'p [usize],
    /// The nodes that successors are steered away from now.
    pub held: &'p [usize],
    /// The successors of evicted pods are yet to land.
    pub is_landing: bool,
    pub deployments: &'p [Replicas],
    /// The index in `deployments` of each asked pod that is available, and whose successor may start first.
    pub deployment_of: &'p HashMap<usize, usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Evict,
    /// The rollout cannot end unless the pod is evicted, and waits for a node.
    EvictWithoutRoom,
    /// The pod's successor starts first. See [`Departure::Release`].
    Release {
        needed: u32,
    },
    /// The successor should start first, but has a place only once the pod has gone.
    CannotOverlap,
    Wait(RoomWait),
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
        for (drain, shortage) in self.drains.iter().zip(shortages).filter(|(drain, _)| is_still || drain.is_overdue) {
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
        self.start_successors_first(&mut verdicts, &arrivals);
        verdicts
    }

    /// Holds back the evictions that a Deployment cannot spare. All drains count together, so that two of them never
    /// take its last two pods.
    fn start_successors_first(&self, verdicts: &mut HashMap<usize, Verdict>, arrivals: &Arrivals) {
        let mut deployments = self.deployments.to_vec();
        for pod in self.drains.iter().flat_map(|drain| &drain.asked) {
            let Some((&deployment, verdict)) = self.deployment_of.get(pod).zip(verdicts.get_mut(pod)) else { continue };
            match *verdict {
                Verdict::EvictWithoutRoom => deployments[deployment].count_eviction(),
                Verdict::Evict => match deployments[deployment].next_departure() {
                    Departure::Evict => {}
                    Departure::Wait => *verdict = Verdict::Wait(RoomWait::Turn),
                    Departure::Release { .. } if !arrivals.has_place_beside(*pod) => *verdict = Verdict::CannotOverlap,
                    Departure::Release { needed } => *verdict = Verdict::Release { needed },
                },
                _ => {}
            }
        }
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
            let has_room = if drain.is_planned && !drain.is_overdue {
                claims.claim(drain.node, Standard::Planned, self.targets)
            } else {
                claims.claim(drain.node, Standard::Preferred, self.targets)
                    || (drain.rollout.is_none() && make_do(claims, drain.node))
            };
            if let Some(rollout) = drain.rollout {
                can_end[rollout] |= has_room;
            }
            shortages.push((!has_room).then_some(RoomWait::NoRoom));
        }

        let is_room_to_come = |drain: &PacedDrain, can_end: &[bool]| {
            drain.rollout.is_some_and(|rollout| match self.rollouts[rollout] {
                MoreRoom::Starting => true,
                MoreRoom::Soon => !drain.is_overdue,
                MoreRoom::AfterDrain => !drain.is_overdue && can_end[rollout],
                MoreRoom::None => false,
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

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::{IndexedRandom, SliceRandom};
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::schedule::tests::{labels, node, placed, pods};
    use crate::schedule::{Place, Readiness};

    /// Node 0 is drained of pods with so many CPUs each, and the other nodes have so many CPUs free.
    #[derive(Clone, Default)]
    struct Case {
        evicted: Vec<i64>,
        free: Vec<i64>,
        pending: Vec<i64>,
        rollout: Option<MoreRoom>,
        going_later: Vec<usize>,
        /// The node that the first pod is planned for.
        target: Option<usize>,
        /// The Deployment of all evicted pods.
        deployment: Option<Replicas>,
    }

    impl Case {
        fn of(evicted: &[i64], free: &[i64]) -> Self {
            Self { evicted: evicted.into(), free: free.into(), ..Self::default() }
        }

        fn verdicts(&self) -> Vec<Verdict> {
            let none = labels(&[]);
            let open = self.free.iter().map(|&cpu| node(&none, cpu, Readiness::Up));
            let nodes = [node(&none, 99, Readiness::Closed)].into_iter().chain(open).collect();
            let sized = |sizes: &[i64]| sizes.iter().flat_map(|&cpu| pods(1, "web", cpu, |_| {})).collect_vec();
            let pods = [placed(Place::Movable(0), sized(&self.evicted)), sized(&self.pending)].concat();
            let asked = (0..self.evicted.len()).collect_vec();
            let drain = PacedDrain {
                node: 0,
                asked: asked.clone(),
                rollout: self.rollout.map(|_| 0),
                is_planned: self.target.is_some(),
                is_overdue: false,
            };
            let pacing = Pacing {
                problem: &Problem { pods, nodes, ..Problem::default() },
                drains: &[drain],
                rollouts: self.rollout.as_slice(),
                targets: &self.target.map(|node| (0, node)).into_iter().collect(),
                going_later: &self.going_later,
                held: &[],
                is_landing: !self.pending.is_empty(),
                deployments: self.deployment.as_slice(),
                deployment_of: &asked.iter().filter(|_| self.deployment.is_some()).map(|&pod| (pod, 0)).collect(),
            };
            let verdicts = pacing.decide();
            asked.iter().map(|pod| verdicts[pod]).collect()
        }
    }

    #[test]
    fn a_pod_is_evicted_only_while_it_has_room_and_a_rollout_still_ends() {
        use RoomWait::{NewNode, NoRoom, Turn};
        use Verdict::{Evict, EvictWithoutRoom, Release, Wait};
        let of_two = |case| Case { deployment: Some(Replicas { available: 2, ..Replicas::default() }), ..case };
        let rolled = |more_room, case| Case { rollout: Some(more_room), ..case };
        let only_later = Case { going_later: vec![1], ..Case::of(&[2], &[4]) };
        for (name, case, expected) in [
            ("one node holds all", Case::of(&[2, 1], &[3]), vec![Evict, Evict]),
            ("the small pod could take the large one's room", Case::of(&[3, 1], &[3, 1]), vec![Evict, Wait(Turn)]),
            ("a pending pod comes first", Case { pending: vec![2], ..Case::of(&[2], &[3]) }, vec![Wait(NoRoom)]),
            ("a drain that cannot end disturbs no pod", Case::of(&[5, 1], &[3]), vec![Wait(NoRoom), Wait(Turn)]),
            ("a pod waits for its target", Case { target: Some(1), ..Case::of(&[2], &[1, 4]) }, vec![Wait(NoRoom)]),
            ("the last pod is released", of_two(Case::of(&[1, 1], &[4])), vec![Evict, Release { needed: 1 }]),
            (
                "no pod is released without room",
                rolled(MoreRoom::None, of_two(Case::of(&[5, 5], &[3]))),
                vec![EvictWithoutRoom; 2],
            ),
            ("a rollout waits for its node", rolled(MoreRoom::Starting, Case::of(&[5], &[3])), vec![Wait(NewNode)]),
            ("a rollout at its end", rolled(MoreRoom::None, Case::of(&[5], &[3])), vec![EvictWithoutRoom]),
            ("pods with room go first", rolled(MoreRoom::None, Case::of(&[5, 1], &[3])), vec![Wait(NoRoom), Evict]),
            ("an old node is no room", rolled(MoreRoom::Soon, only_later.clone()), vec![Wait(NewNode)]),
            ("unless no other is to come", rolled(MoreRoom::AfterDrain, only_later), vec![Evict]),
        ] {
            assert_eq!(case.verdicts(), expected, "{name}");
        }
    }

    #[test]
    fn the_evicted_pods_all_land_in_whatever_order_and_on_whatever_node() {
        let mut random = StdRng::seed_from_u64(1);
        let mut evictions = 0;
        for _ in 0..500 {
            let mut sizes =
                |count: usize, largest: i64| (0..count).map(|_| random.random_range(1..=largest)).collect_vec();
            let case = Case::of(&sizes(6, 4), &sizes(4, 8));
            let cleared = case.evicted.iter().zip(case.verdicts()).filter(|(_, verdict)| *verdict == Verdict::Evict);
            let mut cleared = cleared.map(|(&cpu, _)| cpu).collect_vec();
            evictions += cleared.len();
            for _ in 0..30 {
                cleared.shuffle(&mut random);
                let mut free = case.free.clone();
                for &cpu in &cleared {
                    let admitting = free.iter().positions(|&room| room >= cpu).collect_vec();
                    let chosen = admitting.choose(&mut random);
                    free[*chosen.unwrap_or_else(|| panic!("{cleared:?} onto {:?}", case.free))] -= cpu;
                }
            }
        }
        assert!(evictions > 500, "{evictions}");
    }
}
