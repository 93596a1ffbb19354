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
