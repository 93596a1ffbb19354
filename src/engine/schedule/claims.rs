//! Shares the free room among the pods of several drains, so that the first drain can finish before the next takes any.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;

use super::problem::{Place, Problem, Readiness};
use super::room::FreeRoom;
use super::scheduler::{Assignment, Scheduler};
use super::successor::{self, Successor};

/// What a pod will make do with. Each variant includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standard {
    /// Only the node that the pod is planned for.
    Planned,
    /// A node that stays, and on which the pod's preferences are no worse off.
    Preferred,
    /// Any node that stays.
    Staying,
    /// Even a node that goes in a later wave.
    Anywhere,
}

pub struct Claims<'a> {
    pub(super) scheduler: Scheduler<'a>,
    room: FreeRoom,
    goes_later: Vec<bool>,
    /// For each node, the pods that would have to move elsewhere.
    movable: Vec<Vec<Assignment>>,
    /// For each node that has made a claim, the pods that have no place yet.
    unplaced: HashMap<usize, Vec<Successor>>,
    places: HashMap<usize, usize>,
}

impl<'a> Claims<'a> {
    /// Gives the pending pods their room first.
    pub fn new(problem: &'a Problem, going_later: &[usize]) -> Self {
        let mut scheduler = Scheduler::new(problem);
        let mut goes_later = vec![false; problem.nodes.len()];
        for &node in going_later {
            goes_later[node] = true;
        }
        scheduler.usable_hosts[0].sort_by_key(|&node| goes_later[node]);
        scheduler.schedule_pending();
        let mut movable = vec![Vec::new(); problem.nodes.len()];
        for (pod, given) in problem.pods.iter().enumerate() {
            if let Place::Movable(host) = given.place {
                movable[host].push(Assignment { pod, host, constraints: scheduler.classes.hard_of(pod) });
            }
        }
        let room = FreeRoom::new(&scheduler, going_later);
        Self { scheduler, room, goes_later, movable, unplaced: HashMap::new(), places: HashMap::new() }
    }

    /// Finds places of this `standard` for those of the node's pods that have none, and returns whether all have one.
    ///
    /// A pod gets its planned target if that admits it. Pods of higher priority come first, since one of them that
    /// found no room would preempt another.
    pub fn claim(&mut self, node: usize, standard: Standard, targets: &HashMap<usize, usize>) -> bool {
        let mut pods = self.unplaced.remove(&node).unwrap_or_else(|| self.vacate(node));
        // A pod may have affinity to one that comes later.
        loop {
            let before = pods.len();
            pods.retain(|pod| !targets.get(&pod.pod).is_some_and(|&target| self.take(pod.pod, target)));
            pods.retain(|pod| !self.choose(pod, standard).is_some_and(|host| self.take(pod.pod, host)));
            if pods.len() == before {
                break;
            }
        }
        self.unplaced.entry(node).or_insert(pods).is_empty()
    }

    pub fn place_of(&self, pod: usize) -> Option<usize> {
        self.places.get(&pod).copied()
    }

    /// Puts every pod back where it is, and returns the places that they had claimed.
    pub(super) fn withdraw(&mut self) -> HashMap<usize, usize> {
        self.scheduler.rewind(0, self.movable.len());
        for (node, _) in self.unplaced.drain() {
            for &Assignment { host, constraints, .. } in &self.movable[node] {
                self.scheduler.cluster.add_pod(&self.scheduler.classes, host, constraints, 1);
            }
        }
        std::mem::take(&mut self.places)
    }

    fn vacate(&mut self, node: usize) -> Vec<Successor> {
        let successors = successor::of(&mut self.scheduler, &self.movable[node]);
        let Scheduler { cluster, classes, .. } = &mut self.scheduler;
        for &Assignment { host, constraints, .. } in &self.movable[node] {
            cluster.add_pod(classes, host, constraints, -1);
        }
        let rank = |pod: &Successor| Reverse((classes.all[pod.class].needs.priority, &classes.all[pod.class].requests));
        successors.into_iter().rev().sorted_by_key(rank).collect()
    }

    fn choose(&mut self, pod: &Successor, standard: Standard) -> Option<usize> {
        let constraints = match standard {
            Standard::Planned => return None,
            Standard::Preferred => pod.on_existing_node,
            Standard::Staying | Standard::Anywhere => self.scheduler.classes.hard_of(pod.pod),
        };
        let host = self.room.choose(&self.scheduler, constraints)?;
        (standard == Standard::Anywhere || !self.goes_later[host]).then_some(host)
    }

    fn take(&mut self, pod: usize, host: usize) -> bool {
        let is_taken = self.scheduler.cluster.hosts[host].readiness == Readiness::Up
            && self.scheduler.try_assign(pod, host, self.scheduler.classes.hard_of(pod));
        if is_taken {
            self.places.insert(pod, host);
        }
        is_taken
    }
}
