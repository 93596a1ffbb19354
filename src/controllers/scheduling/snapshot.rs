//! The cluster as the scheduler is told of it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use engine::lifecycle::node::Taint;
use engine::schedule::selection::HOSTNAME;
use engine::schedule::{self, Needs, Place, Pool, Problem, Readiness, Resources, Shared};
use itertools::Itertools;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::karpenter::{Machine, names};
use machinist::api::labels::Labels;
use machinist::cluster::kinds::{Namespace, Node, Pod, Verdict};
use machinist::cluster::{Key, Stored};

use super::Scheduling;
use super::promises::Promises;
use super::volumes::ATTACHMENTS;

/// They say only what the Node's conditions say, and lag behind them.
const HEALTH_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// A Node, a machine that has none yet, or both.
pub struct Host {
    pub node: Option<Arc<Node>>,
    /// If it is a Provisioner's.
    pub machine: Option<Arc<Stored<Machine>>>,
    /// For as long as it has no Node.
    name: String,
    /// Those that it will have, while it is starting.
    labels: Option<Labels>,
    pub taints: Vec<Taint>,
    pub allocatable: Shared<Resources>,
    pub readiness: Readiness,
    /// Its pods are being evicted, and need another place.
    pub emptying: bool,
}

impl Host {
    pub fn new(node: Option<Arc<Node>>, name: &str) -> Self {
        let mut taints = node.iter().flat_map(|node| node.settings.taints.clone()).collect_vec();
        taints.retain(|taint| !HEALTH_TAINTS.contains(&taint.key.as_str()) && taint.key != names::DISRUPTED);
        let allocatable = node.as_ref().map(|node| node.allocatable.clone()).unwrap_or_default();
        let (name, readiness) = (name.into(), Readiness::Closed);
        let mut host =
            Self { node, machine: None, name, labels: None, taints, allocatable, readiness, emptying: false };
        if !host.is_shut() && host.node.as_ref().is_some_and(|node| node.is("Ready")) {
            host.readiness = Readiness::Up;
        }
        host
    }

    /// Whether its Node says that it is no room, whichever loop is removing it.
    pub fn is_shut(&self) -> bool {
        self.node
            .as_ref()
            .is_some_and(|node| node.deleted || node.settings.unschedulable || node.has_taint(TO_BE_DELETED))
    }

    /// Makes it what it will be once it is up. What its Node has allocatable goes before the `estimate`.
    pub fn expect(&mut self, labels: Labels, estimate: &Resources) {
        let mut all = Labels::from([(HOSTNAME.into(), self.name().into())]);
        all.extend(self.node.iter().flat_map(|node| node.settings.labels.clone()).chain(labels));
        let known = self.allocatable.iter().filter(|(_, amount)| *amount != 0);
        self.allocatable = Shared::new(estimate.iter().chain(known).collect());
        (self.labels, self.readiness) = (Some(all), Readiness::Starting);
    }

    pub fn name(&self) -> &str {
        self.node.as_ref().map_or(&self.name, |node| node.name())
    }

    fn labels(&self) -> &Labels {
        static NONE: Labels = Labels::new();
        self.labels.as_ref().or(self.node.as_ref().map(|node| &node.settings.labels)).unwrap_or(&NONE)
    }
}

/// What a snapshot is for.
pub struct Scope<'a> {
    /// Those that the caller knows more of than their Nodes say. Every other Node is added.
    pub hosts: Vec<Host>,
    pub pools: Vec<Pool>,
    /// Whether a pod counts at all, given whether it seeks a place.
    pub minds: &'a dyn Fn(&Pod, bool) -> bool,
    /// For trials: whether they may evict the pod.
    #[expect(clippy::type_complexity, reason = "it is named only here")]
    pub movable: Option<&'a dyn Fn(&Pod, &Host) -> bool>,
}

pub struct Snapshot {
    pub hosts: Vec<Host>,
    /// The problem's pods, but for the daemons that come last.
    pub cast: Vec<Arc<Pod>>,
    /// Pending pods that nothing is to be launched for, and why.
    pub unserved: Vec<(Arc<Pod>, String)>,
    pub pods: Vec<schedule::Pod>,
    pools: Vec<Pool>,
    namespaces: Vec<Arc<Namespace>>,
}

impl Snapshot {
    pub fn hosts_by_machine(&self) -> HashMap<&str, usize> {
        self.hosts.iter().enumerate().filter_map(|(index, host)| Some((host.machine.as_ref()?.name(), index))).collect()
    }

    pub fn hosts_by_name(&self) -> HashMap<&str, usize> {
        self.hosts.iter().enumerate().map(|(index, host)| (host.name(), index)).collect()
    }

    pub fn problem(&self) -> Problem<'_> {
        let (pods, pools) = (self.pods.clone(), self.pools.clone());
        let mut nodes = Vec::with_capacity(self.hosts.len());
        for host @ Host { taints, allocatable, readiness, .. } in &self.hosts {
            let (taints, allocatable) = (taints.clone(), allocatable.clone());
            nodes.push(schedule::Node {
                name: host.name(),
                labels: host.labels(),
                taints,
                allocatable,
                readiness: *readiness,
            });
        }
        let namespaces = self.namespaces.iter().map(|namespace| (&*namespace.id.key.name, &namespace.labels)).collect();
        Problem { pods, nodes, pools, namespaces }
    }
}

/// Whether its controller will bring it back elsewhere once it is evicted.
pub fn would_return(pod: &Pod) -> bool {
    pod.controller.is_some() && pod.is_workload()
}

impl Scheduling {
    pub fn snapshot(&self, Scope { mut hosts, mut pools, minds, movable }: Scope) -> Snapshot {
        let (trials, mut taken) = (movable.is_some(), HashSet::new());
        hosts.retain(|host| host.node.as_ref().is_none_or(|node| taken.insert(node.id.uid.clone())));
        let others = self.target.nodes.all().into_iter().filter(|node| !taken.contains(&node.id.uid));
        hosts.extend(others.map(|node| Host::new(Some(node), "")));
        hosts.sort_by(|one, other| one.name().cmp(other.name()));
        let index: HashMap<&str, usize> =
            hosts.iter().enumerate().filter_map(|(index, host)| Some((host.node.as_ref()?.name(), index))).collect();
        // Lists that grew by doubling would leave the allocator with as much again.
        let all = self.target.pods.all();
        let (mut seeking, mut settled) = (Vec::new(), Vec::with_capacity(all.len()));
        for pod in all.iter().filter(|pod| !pod.is_finished()) {
            let nominated = pod
                .verdict()
                .and_then(|verdict| if let Verdict::Nominated(node) = verdict { Some(node) } else { None });
            match pod.node.as_ref().or(nominated).and_then(|node| index.get(&**node).copied()) {
                None if pod.is_unschedulable() => seeking.push(pod),
                Some(host) if hosts[host].emptying && would_return(pod) && self.target.weigh(pod).is_evictable() => {
                    seeking.push(pod);
                }
                // The scheduler expects them by their DaemonSets.
                Some(host)
                    if pod.belongs_to_node()
                        && pod.controller.is_some()
                        && hosts[host].readiness == Readiness::Starting => {}
                Some(host) => settled.push((pod, host)),
                None => {}
            }
        }
        seeking.retain(|pod| minds(pod, true));
        settled.retain(|(pod, _)| minds(pod, false));
        seeking.sort_by_key(|pod| (pod.created, &pod.id.key));
        if trials {
            // Any order that is always the same would do, and by host few comparisons have to read a pod.
            settled.sort_unstable_by_key(|&(pod, host)| (host, &pod.id.uid));
        }

        let promises = Promises::new(&hosts, &settled, &seeking);
        let (daemons, count) = (self.daemons(&all), seeking.len() + settled.len());
        let (mut pods, mut cast) = (Vec::with_capacity(count + daemons.len()), Vec::with_capacity(count));
        let mut unserved = Vec::new();
        for pod in seeking {
            match promises.objection(pod).map_or_else(|| self.needs_of(pod, |_| true), Err) {
                Ok(needs) => {
                    pods.push(schedule::Pod { needs, labels: pod.labels.clone(), place: promises.place(pod) });
                    cast.push(pod.clone());
                }
                Err(why) => unserved.push((pod.clone(), why)),
            }
        }
        let (mut attached, counts_volumes) =
            (HashSet::new(), trials || cast.iter().any(|pod: &Arc<Pod>| !pod.claims.is_empty()));
        for (pod, host) in settled {
            let needs =
                counts_volumes.then(|| self.needs_of(pod, |claim| attached.insert((host, claim))).ok()).flatten();
            let place = match promises.replacement(pod) {
                _ if pod.ends_at.is_some() => Place::Leaving(host),
                Some(replacement) if trials && pod.is_workload() && hosts[host].machine.is_some() => {
                    Place::Bound(replacement)
                }
                _ if pod.is_workload() && movable.is_some_and(|movable| movable(pod, &hosts[host])) => {
                    Place::Movable(host)
                }
                _ => Place::Bound(host),
            };
            pods.push(schedule::Pod {
                needs: needs.unwrap_or_else(|| pod.needs.clone()),
                labels: pod.labels.clone(),
                place,
            });
            cast.push(pod.clone());
        }
        let with_volumes = pods.iter().zip(&cast).filter(|(_, pod)| !pod.claims.is_empty());
        let drivers = with_volumes
            .flat_map(|(pod, _)| pod.needs.requests.iter())
            .filter_map(|(name, _)| name.strip_prefix(ATTACHMENTS));
        let drivers: BTreeSet<String> = drivers.map(Into::into).collect();
        pods.extend(daemons);

        let limits = self.storage.attach_limits(drivers.iter().map(String::as_str), &self.target.nodes);
        for host in hosts.iter_mut().filter(|_| !drivers.is_empty()) {
            let mut allocatable = Resources::clone(&host.allocatable);
            limits.grant(&mut allocatable, Some(host.name()), host.labels());
            host.allocatable = Shared::new(allocatable);
        }
        pools
            .iter_mut()
            .flat_map(|pool| &mut pool.types)
            .for_each(|kind| limits.grant(&mut kind.allocatable, None, &kind.labels));
        Snapshot { hosts, cast, unserved, pods, pools, namespaces: self.namespaces.all() }
    }

    pub fn needs_of(&self, pod: &Pod, takes_place: impl FnMut(Key) -> bool) -> Result<Shared<Needs>, String> {
        match &pod.flaw {
            Some(flaw) => Err(flaw.to_string()),
            None if pod.claims.is_empty() => Ok(pod.needs.clone()),
            None => self.storage.needs(pod, takes_place).map(Shared::new),
        }
    }

    /// Admission may have made a DaemonSet's pods larger than its template.
    fn daemons(&self, pods: &[Arc<Pod>]) -> Vec<schedule::Pod> {
        let owned = pods
            .iter()
            .filter(|pod| pod.belongs_to_node())
            .filter_map(|pod| Some((pod.controller.as_deref()?.as_str(), pod)));
        let newest = owned.into_grouping_map().max_by_key(|_, pod| (pod.created, pod.id.uid.clone()));
        let sets = self.daemon_sets.all().into_iter().sorted_by_key(|set| set.id.key.clone());
        sets.filter_map(|set| {
            let mut needs = set.needs.clone()?;
            newest.get(&*set.id.uid).inspect(|pod| needs.requests.raise_to(&pod.needs.requests));
            Some(schedule::Pod { needs: Shared::new(needs), labels: set.labels.clone(), place: Place::Everywhere })
        })
        .collect()
    }
}
