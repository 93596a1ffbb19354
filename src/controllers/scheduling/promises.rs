//! Which machine each pod was planned for. A pod that was evicted hands its seat on to its successor.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::schedule::{Place, Readiness};
use itertools::Itertools;
use machinist::cluster::kinds::Pod;

use super::snapshot::Host;

/// After this many machines for one pod stand empty, another would fare no better.
const MOST_IN_VAIN: usize = 3;

/// What a pod and its successor have in common. Machines store it.
pub fn seat(pod: &Pod) -> String {
    pod.controller.as_deref().cloned().unwrap_or_else(|| format!("{}: {}", pod.id.key.namespace, pod.needs.requests))
}

struct Promise {
    /// The newest that was planned for the pod.
    host: usize,
    /// How many of those are up, and empty.
    in_vain: usize,
}

/// By the pods' tags.
#[derive(Default)]
pub struct Promises<'a> {
    open: HashMap<&'a str, Promise>,
    /// The replacements among them, and those whose drain has yet to begin.
    coming: HashMap<&'a str, usize>,
}

impl<'a> Promises<'a> {
    pub fn new(hosts: &'a [Host], settled: &[(&Arc<Pod>, usize)], seeking: &[&'a Arc<Pod>]) -> Self {
        let used: HashSet<usize> =
            settled.iter().filter(|(pod, _)| !pod.belongs_to_node()).map(|(_, host)| *host).collect();
        let machines = hosts
            .iter()
            .enumerate()
            .filter_map(|(index, host)| Some((index, host.machine.as_ref().filter(|machine| !machine.deleted)?)));
        let (mut this, mut seats) = (Self::default(), Vec::new());
        for (host, machine) in
            machines.sorted_by_key(|(host, machine)| (hosts[*host].readiness == Readiness::Starting, machine.created))
        {
            let (readiness, replacement) = (hosts[host].readiness, machine.replacing());
            for pod in machine.planned_pods() {
                if readiness != Readiness::Closed {
                    let promise = this.open.entry(pod).or_insert(Promise { host, in_vain: 0 });
                    promise.host = host;
                    promise.in_vain += usize::from(readiness == Readiness::Up && !used.contains(&host));
                }
                if replacement.is_some() {
                    this.coming.insert(pod, host);
                }
            }
            seats.extend(
                replacement.filter(|_| readiness != Readiness::Closed).map(|replacement| (host, replacement.seats)),
            );
        }
        let replacements: HashSet<usize> = seats.iter().map(|(host, _)| *host).collect();
        let arrived = settled.iter().filter(|(_, host)| replacements.contains(host));
        let arrived = arrived.map(|(pod, host)| (*host, pod)).into_group_map();
        for (host, mut free) in seats {
            let mut take = |pod: &Pod| {
                free.get_mut(&seat(pod)).is_some_and(|left| left.checked_sub(1).map(|less| *left = less).is_some())
            };
            let promised = seeking.iter().filter(|pod| this.place(pod) == Place::Promised(host));
            for pod in arrived.get(&host).into_iter().flatten().copied().chain(promised) {
                take(pod);
            }
            for pod in seeking.iter().filter(|pod| pod.node.is_none()) {
                if !this.open.contains_key(pod.tag()) && take(pod) {
                    this.open.insert(pod.tag(), Promise { host, in_vain: 0 });
                }
            }
        }
        this
    }

    pub fn place(&self, pod: &Pod) -> Place {
        self.open.get(pod.tag()).map_or(Place::Wanted, |promise| Place::Promised(promise.host))
    }

    pub fn replacement(&self, pod: &Pod) -> Option<usize> {
        self.coming.get(pod.tag()).copied()
    }

    pub fn objection(&self, pod: &Pod) -> Option<String> {
        self.open.get(pod.tag()).filter(|promise| promise.in_vain >= MOST_IN_VAIN)?;
        Some(format!("{MOST_IN_VAIN} machines were launched for it, and kube-scheduler has used none"))
    }
}
