//! Chooses the pods that leave a node, so that a DaemonSet's pod fits there.

use std::cmp::Reverse;

use itertools::Itertools;

use super::placer::PendingPods;
use super::resources::{CPU, MEMORY};
use super::scheduler::Scheduler;
use super::{Place, Problem, Resources};

/// Returns what a node lacks for the `wanted` requests beside the `used` ones. That is nothing if the node has none of
/// some resource at all, since neither more room nor a larger node of its kind would help.
pub fn shortage(allocatable: &Resources, used: &Resources, wanted: &Resources) -> Resources {
    let wanted = wanted.iter().filter(|(_, amount)| *amount > 0).collect_vec();
    if wanted.iter().any(|(name, _)| allocatable.get(name) == 0) {
        return Resources::default();
    }
    let lacking =
        |(name, amount): (_, i64)| (name, amount.saturating_add(used.get(name)).saturating_sub(allocatable.get(name)));
    wanted.into_iter().map(lacking).filter(|(_, lacking)| *lacking > 0).collect()
}

pub struct DaemonRoom<'a> {
    scheduler: Scheduler<'a>,
}

impl<'a> DaemonRoom<'a> {
    /// Gives the pending pods their room first. No pod is moved to one of the `avoided` nodes.
    pub fn new(problem: &'a Problem, avoided: &[usize]) -> Self {
        let mut scheduler = Scheduler::new(problem);
        scheduler.effort = 0;
        for hosts in &mut scheduler.usable_hosts {
            hosts.retain(|host| !avoided.contains(host));
        }
        scheduler.schedule_pending();
        Self { scheduler }
    }

    /// Returns a few movable pods of the `node` that together free the `shortage`, and that have room on other nodes
    /// or, if it `may_launch`, on new ones. Later calls count on their having moved.
    pub fn make(&mut self, node: usize, shortage: &Resources, may_launch: bool) -> Option<Vec<usize>> {
        let pods = &self.scheduler.problem.pods;
        let mut candidates = pods.iter().positions(|pod| pod.place == Place::Movable(node)).collect_vec();
        let mut left = shortage.clone();
        let mut moved = Vec::new();
        let start = self.checkpoint();
        while left.iter().any(|(_, amount)| amount > 0) {
            // The pod that frees most of what is lacking goes, and of several the least important and the smallest.
            let rank = |&&pod: &&usize| {
                let needs = &pods[pod].needs;
                (
                    Reverse(relief(&needs.requests, &left)),
                    needs.priority,
                    needs.requests.get(CPU),
                    needs.requests.get(MEMORY),
                )
            };
            let best = candidates.iter().position_min_by_key(rank).map(|index| candidates.swap_remove(index));
            let Some(pod) = best.filter(|&pod| relief(&pods[pod].needs.requests, &left) > 0) else {
                self.rewind(start);
                for pod in moved {
                    self.count(pod, node, 1);
                }
                return None;
            };
            if self.try_move(pod, node, may_launch) {
                left.spend(&pods[pod].needs.requests, 1);
                moved.push(pod);
            }
        }
        Some(moved)
    }

    fn try_move(&mut self, pod: usize, node: usize, may_launch: bool) -> bool {
        let start = self.checkpoint();
        self.count(pod, node, -1);
        let class = self.scheduler.classes.of_pod[pod];
        let relaxations = self.scheduler.classes.all[class].relaxations.clone();
        let is_placed = self.scheduler.schedule(vec![PendingPods { class, pods: vec![pod], relaxations }]).is_empty();
        let is_on_node =
            self.scheduler.assignments.last().is_some_and(|last| last.host < self.scheduler.problem.nodes.len());
        let has_moved = is_placed && (may_launch || is_on_node);
        if !has_moved {
            self.rewind(start);
            self.count(pod, node, 1);
        }
        has_moved
    }

    fn count(&mut self, pod: usize, node: usize, change: i32) {
        let Scheduler { cluster, classes, .. } = &mut self.scheduler;
        cluster.add_pod(classes, node, classes.hard_of(pod), change);
    }

    /// Returns the numbers of assignments and of hosts.
    fn checkpoint(&self) -> (usize, usize) {
        (self.scheduler.assignments.len(), self.scheduler.cluster.hosts.len())
    }

    fn rewind(&mut self, (assignments, hosts): (usize, usize)) {
        self.scheduler.rewind(assignments, hosts);
        self.scheduler.usable_hosts[1].retain(|&host| host < hosts);
    }
}

/// Returns how much of what is `lacking` these `requests` would free, in thousandths of each resource.
fn relief(requests: &Resources, lacking: &Resources) -> i128 {
    let share = |(name, lacking): (&str, i64)| i128::from(requests.get(name).min(lacking)) * 1000 / i128::from(lacking);
    let lacking = lacking.iter().filter(|(name, amount)| *amount > 0 && requests.get(name) > 0);
    lacking.map(|resource| share(resource).max(1)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Readiness;
    use crate::schedule::tests::{labels, node, placed, pods, pool};

    fn cpus(count: i64) -> Resources {
        [(CPU, count * 1000)].into_iter().collect()
    }

    #[test]
    fn few_pods_move_and_only_where_they_have_room() {
        // Each row has the CPUs of the node's pods, those that another node has free, and those that are lacking.
        for (sizes, free, lacking, may_launch, expected) in [
            (&[1, 2, 3][..], 4, 2, false, Some(vec![2])),
            (&[1, 1, 3], 2, 2, false, Some(vec![1, 1])),
            (&[1, 2, 3], 9, 5, false, Some(vec![3, 2])),
            (&[1, 2, 3], 1, 2, false, None),
            (&[1, 2, 3], 0, 2, true, Some(vec![2])),
            (&[1, 2], 9, 4, true, None),
            (&[999], 0, 1, true, None),
        ] {
            let none = labels(&[]);
            let all = sizes.iter().flat_map(|&cpu| pods(1, "web", cpu, |_| {})).collect();
            let problem = Problem {
                pods: placed(Place::Movable(0), all),
                nodes: vec![node(&none, 9999, Readiness::Up), node(&none, free, Readiness::Up)],
                pools: vec![pool("p")],
                ..Problem::default()
            };
            let moved = DaemonRoom::new(&problem, &[0]).make(0, &cpus(lacking), may_launch);
            let moved = moved.map(|moved| moved.into_iter().map(|pod| sizes[pod]).collect_vec());
            assert_eq!(moved, expected, "{sizes:?} {free} {lacking}");
        }
    }

    #[test]
    fn only_what_a_node_has_too_little_of_is_a_shortage() {
        assert_eq!(shortage(&cpus(4), &cpus(3), &cpus(2)), cpus(1));
        assert_eq!(shortage(&cpus(4), &cpus(3), &cpus(1)), Resources::default());
        let with_gpu = [(CPU, 2000), ("nvidia.com/gpu", 1000)].into_iter().collect();
        assert_eq!(shortage(&cpus(4), &cpus(3), &with_gpu), Resources::default());
    }
}
