//! The cluster as the scheduler is told of it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;

use super::Provisioning;
use super::machine::{is_starting, launch_failure};
use super::promises::Promises;
use super::volumes::ATTACHMENTS;
use crate::api::karpenter::{Machine, Taint, names, resources};
use crate::api::labels::{Labels, UNINITIALIZED};
use crate::cluster::kinds::{Namespace, Node, Pod, Verdict};
use crate::cluster::{Key, Stored};
use crate::engine::lifecycle::node;
use crate::engine::schedule::selection::HOSTNAME;
use crate::engine::schedule::{self, Needs, Place, Pool, Problem, Readiness, Resources, Shared};

/// They say only what the Node's conditions say, and lag behind them.
const HEALTH_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// A Node, a Machine that has none yet, or both.
pub struct Host {
    pub node: Option<Arc<Node>>,
    pub machine: Option<Arc<Stored<Machine>>>,
    /// Those that it will have, while it is starting.
    labels: Option<Labels>,
    taints: Vec<node::Taint>,
    allocatable: Resources,
    pub readiness: Readiness,
}

impl Host {
    fn new(node: Option<Arc<Node>>, machine: Option<Arc<Stored<Machine>>>, now: Timestamp) -> Self {
        let mut taints = node.iter().flat_map(|node| node.settings.taints.clone()).collect_vec();
        taints.retain(|taint| !HEALTH_TAINTS.contains(&taint.key.as_str()) && taint.key != names::DISRUPTED);
        let allocatable = node.as_ref().map(|node| Resources::clone(&node.allocatable)).unwrap_or_default();
        let mut host = Self { labels: None, taints, allocatable, readiness: Readiness::Closed, node, machine };
        // One that was planned is deleted instead, once its offering has been set aside.
        let is_stuck = |machine: &Stored<Machine>| {
            machine.planned_pods().next().is_none() && launch_failure(machine, now).is_some()
        };
        let is_spoken_for = |machine: &Stored<Machine>| {
            machine.annotation(names::MOVE).is_some()
                || machine.replacing().is_some_and(|replacement| !replacement.open)
        };
        let is_going = host.node.as_ref().is_some_and(|node| node.deleted || node.settings.unschedulable)
            || host
                .machine
                .as_ref()
                .is_some_and(|machine| machine.deleted || is_stuck(machine) || is_spoken_for(machine));
        match host.machine.clone() {
            _ if is_going => {}
            Some(machine) if is_starting(&machine, host.node.as_deref()) => host.expect(&machine),
            _ if host.node.as_ref().is_some_and(|node| node.is("Ready")) => host.readiness = Readiness::Up,
            _ => {}
        }
        host
    }

    /// Makes it what it will be once it is up.
    fn expect(&mut self, machine: &Stored<Machine>) {
        let (Ok(spec), Some(launch)) = (&machine.spec, machine.launch()) else { return };
        let mut labels = Labels::from([(HOSTNAME.into(), self.name().into())]);
        labels.extend(self.node.iter().flat_map(|node| node.settings.labels.clone()).chain(machine.labels.clone()));
        labels.extend([names::REGISTERED, names::INITIALIZED].map(|key| (key.into(), "true".into())));
        let passes = |taint: &node::Taint| {
            [UNINITIALIZED, names::RESERVED, names::UNREGISTERED].contains(&taint.key.as_str())
                || taint.key.starts_with("node.kubernetes.io/")
                || spec.startup_taints.iter().any(|own| own.read().same_slot(taint))
        };
        self.taints.retain(|taint| !passes(taint));
        self.taints.extend(spec.taints.iter().map(Taint::read));
        for (name, estimate) in resources(&launch.allocatable).iter() {
            if self.allocatable.get(name) == 0 {
                self.allocatable.set(name, estimate);
            }
        }
        (self.labels, self.readiness) = (Some(labels), Readiness::Starting);
    }

    pub fn name(&self) -> &str {
        self.node
            .as_ref()
            .map(|node| node.name())
            .or(self.machine.as_ref().map(|machine| machine.name()))
            .unwrap_or_default()
    }

    fn labels(&self) -> &Labels {
        static NONE: Labels = Labels::new();
        self.labels.as_ref().or(self.node.as_ref().map(|node| &node.settings.labels)).unwrap_or(&NONE)
    }
}

pub struct Snapshot {
    pub hosts: Vec<Host>,
    /// The problem's pods, but for the daemons that come last.
    pub cast: Vec<Arc<Pod>>,
    /// Pending pods that nothing is to be launched for, and why.
    pub unserved: Vec<(Arc<Pod>, String)>,
    pods: Vec<schedule::Pod>,
    pools: Vec<Pool>,
    namespaces: Vec<Arc<Namespace>>,
}

impl Snapshot {
    pub fn hosts_by_machine(&self) -> HashMap<&str, usize> {
        self.hosts.iter().enumerate().filter_map(|(index, host)| Some((host.machine.as_ref()?.name(), index))).collect()
    }

    pub fn problem(&self) -> Problem<'_> {
        let (pods, pools) = (self.pods.clone(), self.pools.clone());
        let mut nodes = Vec::new();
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

impl Provisioning {
    fn hosts(&self) -> Vec<Host> {
        let (now, mut hosts, mut taken) = (Timestamp::now(), Vec::new(), HashSet::new());
        let is_ours = |machine: &Arc<Stored<Machine>>| {
            machine.launch().is_some_and(|launch| self.context.serves(&launch.class_namespace))
        };
        for machine in self.machines.all().into_iter().filter(is_ours) {
            let node = self.node_of(&machine);
            if node.as_ref().is_none_or(|node| taken.insert(node.id.uid.clone())) {
                hosts.push(Host::new(node, Some(machine), now));
            }
        }
        let others = self.target.nodes.all().into_iter().filter(|node| !taken.contains(&node.id.uid));
        hosts.extend(others.map(|node| Host::new(Some(node), None, now)));
        hosts.sort_by(|one, other| one.name().cmp(other.name()));
        hosts
    }

    /// With `trials`, the pods on our machines are movable.
    pub(super) fn snapshot(&self, mut pools: Vec<Pool>, trials: bool) -> Snapshot {
        let mut hosts = self.hosts();
        let index: HashMap<&str, usize> =
            hosts.iter().enumerate().filter_map(|(index, host)| Some((host.node.as_ref()?.name(), index))).collect();
        let (all, mut seeking, mut settled) = (self.target.pods.all(), Vec::new(), Vec::new());
        let is_deleted = |host: usize| hosts[host].machine.as_ref().is_some_and(|machine| machine.deleted);
        for pod in all.iter().filter(|pod| !pod.finished) {
            let nominated = pod
                .verdict()
                .and_then(|verdict| if let Verdict::Nominated(node) = verdict { Some(node) } else { None });
            match pod.node.as_ref().or(nominated).and_then(|node| index.get(&**node).copied()) {
                None if pod.is_unschedulable() => seeking.push(pod),
                Some(host) if would_return(pod) && !pod.protected && is_deleted(host) => seeking.push(pod),
                // The scheduler expects them by their DaemonSets.
                Some(host)
                    if pod.belongs_to_node
                        && pod.controller.is_some()
                        && hosts[host].readiness == Readiness::Starting => {}
                Some(host) => settled.push((pod, host)),
                None => {}
            }
        }
        seeking.sort_by_key(|pod| (pod.created, &pod.id.key));
        if trials {
            settled.sort_unstable_by_key(|(pod, _)| &pod.id.uid);
        }

        let promises = Promises::new(&hosts, &settled, &seeking);
        let (mut pods, mut cast, mut unserved) = (Vec::new(), Vec::new(), Vec::new());
        for pod in seeking {
            match promises.objection(pod).map_or_else(|| self.needs_of(pod, |_| true), Err) {
                Ok(needs) => {
                    pods.push(schedule::Pod { needs, labels: pod.labels.clone(), place: promises.place(pod) });
                    cast.push(pod.clone());
                }
                Err(why) => unserved.push((pod.clone(), why)),
            }
        }
        let (mut attached, counts_volumes) = (HashSet::new(), trials || cast.iter().any(|pod| !pod.claims.is_empty()));
        for (pod, host) in settled {
            let needs =
                counts_volumes.then(|| self.needs_of(pod, |claim| attached.insert((host, claim))).ok()).flatten();
            let place = match promises.replacement(pod) {
                _ if pod.ends_at.is_some() => Place::Leaving(host),
                _ if !trials || !pod.is_workload() || hosts[host].machine.is_none() => Place::Bound(host),
                Some(replacement) => Place::Bound(replacement),
                None => Place::Movable(host),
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
        pods.extend(self.daemons(&all));

        let limits = self.storage.attach_limits(drivers.iter().map(String::as_str), &self.target.nodes);
        for host in &mut hosts {
            let mut allocatable = std::mem::take(&mut host.allocatable);
            limits.grant(&mut allocatable, Some(host.name()), host.labels());
            host.allocatable = allocatable;
        }
        pools
            .iter_mut()
            .flat_map(|pool| &mut pool.types)
            .for_each(|kind| limits.grant(&mut kind.allocatable, None, &kind.labels));
        Snapshot { hosts, cast, unserved, pods, pools, namespaces: self.namespaces.all() }
    }

    pub(super) fn needs_of(&self, pod: &Pod, takes_place: impl FnMut(Key) -> bool) -> Result<Shared<Needs>, String> {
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
            .filter(|pod| pod.belongs_to_node)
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
