//! Gives the placeholders of buffers the room that real pods leave on the existing nodes.
//!
//! Scale-up and scale-down both ask here. If they packed in ways of their own, one would launch what the other removes.

use std::cmp::Reverse;

use indexmap::IndexMap;
use itertools::Itertools;

use super::classes::ClassId;
use super::placer::PendingPods;
use super::scheduler::Scheduler;
use super::{Place, Readiness};

/// The problem's floating placeholders, by their class, the largest first.
#[derive(Default)]
pub struct Placeholders(Vec<(ClassId, Vec<usize>)>);

impl Placeholders {
    pub fn of(scheduler: &Scheduler) -> Self {
        let Scheduler { problem, classes, .. } = scheduler;
        let mut by_class = IndexMap::<_, Vec<usize>>::new();
        for pod in problem.pods.iter().positions(|pod| matches!(pod.place, Place::Floating(_))) {
            by_class.entry(classes.of_pod[pod]).or_default().push(pod);
        }
        Self(by_class.into_iter().sorted_by_key(|(class, _)| Reverse(&classes.all[*class].requests)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Assigns them to the problem's nodes, and returns those that have no room. Only they may get new nodes: the
    /// nodes that are planned for real pods take none, so that either kind of launch can be made without the other.
    pub fn assign(&self, scheduler: &mut Scheduler) -> Vec<PendingPods> {
        if self.is_empty() {
            return Vec::new();
        }
        let nodes = scheduler.problem.nodes.len();
        scheduler.usable_hosts[1].retain(|&host| host < nodes);
        let mut is_idle = vec![false; nodes];
        for &node in &scheduler.problem.idle_nodes {
            is_idle[node] = true;
        }
        let readiness = |host: usize| scheduler.cluster.hosts[host].readiness;
        let open = (0..nodes).filter(|&host| readiness(host) != Readiness::Closed);
        let hosts = open.sorted_by_key(|&host| (readiness(host) == Readiness::Starting, is_idle[host])).collect_vec();

        // Leaving the idle nodes lets those go. But the last plan may have had a tighter fit than is found again.
        let (assignments, all_hosts) = (scheduler.assignments.len(), scheduler.cluster.hosts.len());
        let leaving_idle = count(&self.assign_among(scheduler, &hosts, |host| !is_idle[host]));
        if leaving_idle == 0 {
            return Vec::new();
        }
        scheduler.rewind(assignments, all_hosts);
        let left = self.assign_among(scheduler, &hosts, |_| true);
        if count(&left) <= leaving_idle {
            return left;
        }
        scheduler.rewind(assignments, all_hosts);
        self.assign_among(scheduler, &hosts, |host| !is_idle[host])
    }

    /// A placeholder stays on its last node if that `holds` it, and else goes to the first of the `hosts` with room.
    fn assign_among(
        &self,
        scheduler: &mut Scheduler,
        hosts: &[usize],
        holds: impl Fn(usize) -> bool,
    ) -> Vec<PendingPods> {
        let mut left = self.0.clone();
        for (class, pods) in &mut left {
            let hard = scheduler.classes.all[*class].hard;
            pods.retain(|&pod| {
                let Place::Floating(Some(last)) = scheduler.problem.pods[pod].place else { return true };
                let is_open = scheduler.cluster.hosts[last].readiness != Readiness::Closed;
                !(is_open && holds(last) && scheduler.try_assign(pod, last, hard))
            });
        }
        for (class, pods) in &mut left {
            let hard = scheduler.classes.all[*class].hard;
            let mut hosts = hosts;
            let placed = pods.iter().take_while(|&&pod| {
                let unfit =
                    hosts.iter().take_while(|&&host| !scheduler.cluster.hosts[host].fits(&scheduler.classes, hard));
                hosts = &hosts[unfit.count()..];
                hosts.iter().any(|&host| scheduler.try_assign(pod, host, hard))
            });
            let placed = placed.count();
            pods.drain(..placed);
        }
        let pending = |(class, pods): (ClassId, _)| PendingPods {
            class,
            pods,
            relaxations: scheduler.classes.all[class].relaxations.clone(),
        };
        left.into_iter().filter(|(_, pods)| !pods.is_empty()).map(pending).collect()
    }
}

pub fn count(queue: &[PendingPods]) -> usize {
    queue.iter().map(|pending| pending.pods.len()).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::tests::{ZONE, labels, node, placed, pods, pool};
    use super::super::{Destination, Evacuation, Pod, Problem, Simulator, plan};
    use super::*;

    fn placeholders(count: usize, cpu: i64, last_host: Option<usize>) -> Vec<Pod> {
        let pods = pods(count, "spare", cpu, |needs| (needs.priority, needs.is_placeholder) = (i32::MIN, true));
        placed(Place::Floating(last_host), pods)
    }

    /// Returns where each pod goes, by its index.
    fn destinations(problem: &Problem) -> Vec<Destination> {
        plan(problem).placements.into_iter().sorted_by_key(|(pod, _)| *pod).map(|(_, place)| place).collect()
    }

    #[test]
    fn a_placeholder_stays_where_it_was_unless_a_real_pod_needs_the_room_or_the_node_is_idle() {
        use Destination::{Launch, Node};
        let at = labels(&[(ZONE, "a")]);
        for (case, real, idle_nodes, expected) in [
            ("at rest", 0, vec![], vec![Node(1)]),
            ("its node is idle", 0, vec![1], vec![Node(0)]),
            ("all nodes are idle", 0, vec![0, 1], vec![Node(0)]),
            ("real pods fill both", 2, vec![], vec![Launch(0), Node(0), Node(1)]),
        ] {
            let pods = [placeholders(1, 2, Some(1)), pods(real, "web", 2, |_| ())].concat();
            let nodes = vec![node(&at, 2, Readiness::Up), node(&at, 2, Readiness::Up)];
            let problem = Problem { pods, nodes, idle_nodes, pools: vec![pool("p")], ..Problem::default() };
            assert_eq!(destinations(&problem), expected, "{case}");
        }
    }

    #[test]
    fn a_node_may_go_only_if_the_headroom_still_has_room() {
        let at = labels(&[(ZONE, "a")]);
        for (count, may_go) in [(1, true), (2, false)] {
            let pods = [placed(Place::Movable(0), pods(1, "web", 2, |_| ())), placeholders(count, 2, Some(1))].concat();
            let nodes = vec![node(&at, 2, Readiness::Up), node(&at, 4, Readiness::Up)];
            let problem = Problem { pods, nodes, ..Problem::default() };
            assert_eq!(Simulator::new(&problem).consider(&Evacuation::of(&[0])).is_ok(), may_go, "{count}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// If this failed, a steady buffer would have machines launched and removed for ever.
        #[test]
        fn the_machines_that_were_launched_for_headroom_hold_it(
            buffers in prop::collection::vec((1..12_usize, 1..6_i64), 1..4),
        ) {
            let pods = buffers.iter().flat_map(|&(count, cpu)| placeholders(count, cpu, None)).collect();
            let mut problem = Problem { pods, pools: vec![pool("p")], ..Problem::default() };
            let first = plan(&problem);
            prop_assert!(first.unschedulable.is_empty());

            let at = labels(&[(ZONE, "a")]);
            for (host, launch) in first.launches.iter().enumerate() {
                let cores = problem.pools[0].types[launch.instance_type].allocatable.get("cpu") / 1000;
                problem.nodes.push(node(&at, cores, Readiness::Up));
                problem.idle_nodes.push(host);
                for &pod in &launch.pods {
                    problem.pods[pod].place = Place::Floating(Some(host));
                }
            }
            prop_assert!(plan(&problem).launches.is_empty());
        }
    }
}
