//! The one snapshot that scale-up, scale-down and the drains plan on: every machine of every API, every other Node, and
//! the pods.
//!
//! It knows which machines are leaving, whichever loop is removing them, and which pods are on their way to a machine.
//! So no loop counts on room that another is about to take away.

mod host;
mod inputs;
mod pods;
mod volumes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::schedule::{self, Needs, Place, Pool, Problem, Readiness, Shared};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::{Namespace, Pod};
use machinist::cluster::{Error, Key};

pub use self::host::{Departure, Host, awaited_pods, hosts};
pub use self::inputs::Inputs;
use self::pods::PodSorter;
pub use self::volumes::ATTACHMENTS;
use super::buffers::Buffers;
use super::deployment::Deployment;
use super::{Fleet, Refusals, Target};
use crate::fleet::pacer::Landing;

/// The cluster that pools launch machines for.
pub struct Scheduling {
    pub target: Arc<Target>,
    pub inputs: Arc<Inputs>,
    pub buffers: Buffers,
    /// Records events in the target cluster.
    pub events: Recorder,
    /// A loop holds this from taking a snapshot until it has launched or removed nodes on that snapshot's word. That
    /// keeps limits exact, and keeps two removals from counting on each other's nodes.
    pub commit_lock: tokio::sync::Mutex<()>,
}

/// What a snapshot is for.
pub struct Scope<'a> {
    /// The machines, as [`hosts`] returns them. Of two hosts with one Node the first counts. Every other Node is added.
    pub hosts: Vec<Host>,
    pub pools: Vec<Pool>,
    pub refusals: Refusals,
    /// Whether the host is room for nobody, and its pods need another place.
    pub evacuates: &'a dyn Fn(&Host) -> bool,
    /// Whether a pod that needs a place is planned for.
    pub serves: &'a dyn Fn(&Pod) -> bool,
    /// Whether a pod that has a place takes up room there.
    pub counts: &'a dyn Fn(&Pod) -> bool,
    /// A snapshot for simulating removals says which pods those may evict.
    pub movable: Option<&'a Movable<'a>>,
    /// The snapshot is for this very moment, so what is about to go still counts: pods that are ending, volumes that are
    /// detaching, and the taints of a Node that has only just become Ready.
    pub is_for_now: bool,
}

pub type Movable<'a> = dyn Fn(&Pod, &Host) -> bool + 'a;

impl Scope<'_> {
    /// Returns the scope in which every pod counts, none moves, and no pool launches.
    pub fn of(fleet: &Fleet, target: &Target, now: Timestamp) -> Self {
        Self { hosts: hosts(fleet, target, now), refusals: Refusals::of(fleet), ..Self::of_nodes() }
    }

    /// Like [`Self::of`], but takes each Node as it is, whatever becomes of its machine.
    pub fn of_nodes() -> Self {
        Self {
            hosts: Vec::new(),
            pools: Vec::new(),
            refusals: Refusals::default(),
            evacuates: &|_| false,
            serves: &|_| true,
            counts: &|_| true,
            movable: None,
            is_for_now: false,
        }
    }
}

pub struct Snapshot {
    pub hosts: Vec<Host>,
    /// The pods in the order of the [`Problem`]'s, which has the DaemonSets' templates after them.
    pub pods: Vec<Arc<Pod>>,
    /// The pending pods that nothing is to be launched for, and why.
    pub unserved: Vec<(Arc<Pod>, String)>,
    /// The evictions whose successors the snapshot has kept room for.
    pub landings: Vec<Landing>,
    problem_pods: Vec<schedule::Pod>,
    pools: Vec<Pool>,
    namespaces: Vec<Arc<Namespace>>,
    idle_hosts: Vec<usize>,
}

impl Snapshot {
    pub fn take(target: &Target, inputs: &Inputs, mut scope: Scope) -> Self {
        let mut hosts = with_other_nodes(target, std::mem::take(&mut scope.hosts));
        for host in hosts.iter_mut().filter(|host| (scope.evacuates)(host)) {
            host.readiness = Readiness::Closed;
        }
        if scope.is_for_now {
            hosts.iter_mut().filter(|host| host.readiness == Readiness::Up).for_each(Host::add_lagging_taints);
        }
        let mut snapshot = Self {
            hosts: Vec::new(),
            pods: Vec::new(),
            unserved: Vec::new(),
            landings: Vec::new(),
            problem_pods: Vec::new(),
            pools: std::mem::take(&mut scope.pools),
            namespaces: inputs.namespaces.all(),
            idle_hosts: Vec::new(),
        };
        // A removal has to leave room for the pods that kube-scheduler has yet to see. The landings are read before the
        // pods, since a successor that appears in between would otherwise be in neither.
        let landings = if scope.movable.is_some() { target.pacer.landings() } else { Vec::new() };
        let mut all_pods = target.pods.all();
        // A large cluster's pods do not fit the processor's cache, and are read much faster in their order in memory.
        all_pods.sort_unstable_by_key(Arc::as_ptr);
        let daemons = inputs.daemon_templates(&all_pods);
        snapshot.problem_pods.reserve_exact(daemons.len());
        let with_limits =
            PodSorter { target, inputs, scope: &scope, hosts: &hosts }.fill(&mut snapshot, &all_pods, &landings);
        for (host, allocatable) in hosts.iter_mut().zip(with_limits) {
            host.allocatable = allocatable;
        }
        snapshot.hosts = hosts;
        snapshot.landings = landings;
        snapshot.problem_pods.extend(daemons);
        snapshot
    }

    /// Adds placeholders that get the room which the real pods leave, each with the host that it was last planned for.
    pub fn add_floating(&mut self, placeholders: impl Iterator<Item = (Arc<Pod>, Option<usize>)>) {
        self.add_placeholders(placeholders.map(|(pod, last)| (pod, Place::Floating(last))));
    }

    pub fn add_placeholders(&mut self, placeholders: impl Iterator<Item = (Arc<Pod>, Place)>) {
        let mut placeholders = placeholders.peekable();
        if placeholders.peek().is_none() {
            return;
        }
        let mut is_idle = vec![true; self.hosts.len()];
        for (_, planned) in self.pods.iter().zip(&self.problem_pods).filter(|(pod, _)| pod.is_workload()) {
            if let Some(host) = planned.place.node() {
                is_idle[host] = false;
            }
        }
        self.idle_hosts = is_idle.iter().positions(|is_idle| *is_idle).collect();
        let daemons = self.problem_pods.split_off(self.pods.len());
        for (pod, place) in placeholders {
            self.push(&pod, pod.needs.clone(), place);
        }
        self.problem_pods.extend(daemons);
    }

    /// Returns the index of each host, by its [uid](Host::uid).
    pub fn hosts_by_uid(&self) -> HashMap<Arc<str>, usize> {
        self.hosts.iter().enumerate().filter_map(|(index, host)| Some((host.uid()?.clone(), index))).collect()
    }

    /// Returns the index of each Provisioner's machine, by the machine's uid.
    pub fn provisioned_hosts(&self) -> HashMap<&str, usize> {
        let hosts = self.hosts.iter().enumerate();
        hosts.filter_map(|(index, host)| Some((&*host.provisioned_machine()?.id.uid, index))).collect()
    }

    pub fn hosts_by_name(&self) -> HashMap<&str, usize> {
        self.hosts.iter().enumerate().map(|(index, host)| (host.name(), index)).collect()
    }

    /// Returns the IDs of the quotas that the pool with this index draws on.
    pub fn quotas_of(&self, pool: usize) -> Vec<String> {
        self.pools[pool].quotas.iter().map(|quota| quota.id.clone()).collect()
    }

    /// Returns the hosts that go in a later wave.
    pub fn going_later(&self) -> Vec<usize> {
        self.hosts.iter().positions(|host| host.departure == Departure::Later).collect()
    }

    /// Returns the pods that a simulation may evict, each with its index and that of its host.
    pub fn movable_pods(&self) -> impl Iterator<Item = (usize, &Arc<Pod>, usize)> {
        let pods = self.pods.iter().zip(&self.problem_pods).enumerate();
        pods.filter_map(|(index, (pod, planned))| match planned.place {
            Place::Movable(host) => Some((index, pod, host)),
            _ => None,
        })
    }

    pub fn problem(&self) -> Problem<'_> {
        let nodes = self.hosts.iter().map(|host| schedule::Node {
            name: host.name(),
            labels: host.labels(),
            taints: host.taints.clone(),
            allocatable: host.allocatable.clone(),
            readiness: host.readiness,
        });
        Problem {
            pods: self.problem_pods.clone(),
            nodes: nodes.collect(),
            pools: self.pools.clone(),
            namespaces: self.namespaces.iter().map(|namespace| (&*namespace.id.key.name, &namespace.labels)).collect(),
            idle_nodes: self.idle_hosts.clone(),
        }
    }

    /// Makes room for so many pods, beyond the room that there is.
    fn reserve(&mut self, pods: usize) {
        self.pods.reserve_exact(pods);
        self.problem_pods.reserve_exact(self.problem_pods.capacity() + pods);
    }

    fn push(&mut self, pod: &Arc<Pod>, needs: Shared<Needs>, place: Place) {
        self.problem_pods.push(schedule::Pod { needs, labels: pod.labels.clone(), place });
        self.pods.push(pod.clone());
    }
}

fn with_other_nodes(target: &Target, mut hosts: Vec<Host>) -> Vec<Host> {
    let mut taken = HashSet::new();
    hosts.retain(|host| host.node.as_ref().is_none_or(|node| taken.insert(node.id.uid.clone())));
    let others = target.nodes.all().into_iter().filter(|node| !taken.contains(&node.id.uid));
    hosts.extend(others.map(Host::of_node));
    hosts.sort_by(|one, other| one.name().cmp(other.name()));
    hosts
}

/// Whether the pod's controller will bring it back elsewhere once it is evicted. A released pod's has done so
/// already.
pub fn would_return(pod: &Pod) -> bool {
    pod.controller.is_some() && pod.is_workload() && pod.release().is_none()
}

impl Scheduling {
    pub async fn start(target: Arc<Target>) -> Result<Arc<Self>, Error> {
        let (inputs, buffers) = tokio::try_join!(target.inputs(), Buffers::start(&target.cluster))?;
        let inputs = inputs.clone();
        let events = Recorder::start(&target.cluster);
        Ok(Arc::new(Self { target, inputs, buffers, events, commit_lock: tokio::sync::Mutex::default() }))
    }

    /// Whether the deployment's Nodes join the cluster that pods are planned for.
    pub fn is_joined_by(&self, deployment: &dyn Deployment) -> bool {
        let kube_system = self.inputs.namespaces.get(&Key::global("kube-system"));
        deployment.joins(kube_system.as_ref().map(|namespace| &*namespace.id.uid))
    }

    /// Returns the pods that the DaemonSets would put on a new node.
    pub fn daemon_templates(&self) -> Vec<schedule::Pod> {
        self.inputs.daemon_templates(&self.target.pods.all())
    }

    pub fn snapshot(&self, scope: Scope) -> Snapshot {
        Snapshot::take(&self.target, &self.inputs, scope)
    }
}

/// Runs a simulation off the threads that serve requests and hold the Lease.
pub async fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|panic| Error::transient("plan", &panic.to_string()))
}
