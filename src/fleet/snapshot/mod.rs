//! The one snapshot that scale-up and scale-down plan on: every machine of every API, every other Node, and the pods.
//!
//! It knows which machines are leaving, whichever loop is removing them, and which pods are on their way to a machine.
//! So no loop counts on room that another is about to take away.

mod host;
mod volumes;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use engine::schedule::{self, Needs, Place, Pool, Problem, Readiness, Resources, Shared};
use engine::seats::{MAX_UNUSED_LAUNCHES, PlannedNode, Seats, SeekingPod, take_seat};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::{DaemonSet, Namespace, Pod, Verdict};
use machinist::cluster::{Cache, Error, Key};

pub use self::host::{Departure, Host, hosts};
pub use self::volumes::ATTACHMENTS;
use self::volumes::Storage;
use super::Target;
use super::deployment::Deployment;

/// The caches of the cluster that pods are planned for.
pub struct Scheduling {
    pub target: Arc<Target>,
    pub namespaces: Arc<Cache<Namespace>>,
    pub daemon_sets: Arc<Cache<DaemonSet>>,
    storage: Storage,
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
    /// Whether the host is room for nobody, and its pods need another place.
    pub evacuates: &'a dyn Fn(&Host) -> bool,
    /// Whether a pod that needs a place is planned for.
    pub serves: &'a dyn Fn(&Pod) -> bool,
    /// Whether a pod that has a place takes up room there.
    pub counts: &'a dyn Fn(&Pod) -> bool,
    /// A snapshot for simulating removals says which pods those may evict.
    pub movable: Option<&'a Movable<'a>>,
}

pub type Movable<'a> = dyn Fn(&Pod, &Host) -> bool + 'a;

pub struct Snapshot {
    pub hosts: Vec<Host>,
    /// The pods in the order of the [`Problem`]'s, which has the DaemonSets' templates after them.
    pub pods: Vec<Arc<Pod>>,
    /// The pending pods that nothing is to be launched for, and why.
    pub unserved: Vec<(Arc<Pod>, String)>,
    problem_pods: Vec<schedule::Pod>,
    pools: Vec<Pool>,
    namespaces: Vec<Arc<Namespace>>,
}

impl Snapshot {
    /// Returns the index of each Provisioner's machine, by the machine's name.
    pub fn provisioned_hosts(&self) -> HashMap<&str, usize> {
        let hosts = self.hosts.iter().enumerate();
        hosts.filter_map(|(index, host)| Some((host.provisioned_machine()?.name(), index))).collect()
    }

    pub fn hosts_by_name(&self) -> HashMap<&str, usize> {
        self.hosts.iter().enumerate().map(|(index, host)| (host.name(), index)).collect()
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
        }
    }

    fn push(&mut self, pod: &Arc<Pod>, needs: Shared<Needs>, place: Place) {
        self.problem_pods.push(schedule::Pod { needs, labels: pod.labels.clone(), place });
        self.pods.push(pod.clone());
    }
}

/// Whether the pod's controller will bring it back elsewhere once it is evicted.
pub fn would_return(pod: &Pod) -> bool {
    pod.controller.is_some() && pod.is_workload()
}

/// Returns what a pod and its successor have in common. Replacements store it.
pub fn seat_of(pod: &Pod) -> String {
    pod.controller.as_deref().cloned().unwrap_or_else(|| format!("{}: {}", pod.id.key.namespace, pod.needs.requests))
}

/// The pods that need a place, and those that have one, each with the index of its host.
struct SortedPods<'a> {
    seeking: Vec<&'a Arc<Pod>>,
    placed: Vec<(&'a Arc<Pod>, usize)>,
}

impl Scheduling {
    pub async fn start(target: Arc<Target>) -> Result<Arc<Self>, Error> {
        let (daemon_sets, namespaces, storage) = tokio::try_join!(
            Cache::start(&target.cluster, &[]),
            Cache::start(&target.cluster, &[]),
            Storage::start(&target)
        )?;
        let events = Recorder::start(&target.cluster);
        Ok(Arc::new(Self {
            target,
            namespaces,
            daemon_sets,
            storage,
            events,
            commit_lock: tokio::sync::Mutex::default(),
        }))
    }

    /// Whether the deployment's Nodes join the cluster that pods are planned for.
    pub fn is_joined_by(&self, deployment: &dyn Deployment) -> bool {
        let kube_system = self.namespaces.get(&Key::global("kube-system"));
        deployment.joins(kube_system.as_ref().map(|namespace| &*namespace.id.uid))
    }

    pub fn snapshot(&self, mut scope: Scope) -> Snapshot {
        let mut hosts = self.with_other_nodes(std::mem::take(&mut scope.hosts));
        for host in hosts.iter_mut().filter(|host| (scope.evacuates)(host)) {
            host.readiness = Readiness::Closed;
        }
        let all_pods = self.target.pods.all();
        let sorted = self.sort_pods(&scope, &hosts, &all_pods);
        let seats = assign_seats(&hosts, &sorted);
        let daemons = self.daemon_templates(&all_pods);
        // Lists that grew by doubling would leave the allocator with as much memory again.
        let count = sorted.seeking.len() + sorted.placed.len();
        let mut snapshot = Snapshot {
            hosts: Vec::new(),
            pods: Vec::with_capacity(count),
            unserved: Vec::new(),
            problem_pods: Vec::with_capacity(count + daemons.len()),
            pools: std::mem::take(&mut scope.pools),
            namespaces: self.namespaces.all(),
        };

        for &pod in &sorted.seeking {
            let needs = if seats.is_given_up(pod.tag()) {
                Err(format!("{MAX_UNUSED_LAUNCHES} machines were launched for it, and kube-scheduler has used none"))
            } else {
                self.needs_of(pod, |_| true)
            };
            match needs {
                Ok(needs) => snapshot.push(pod, needs, seats.place(pod.tag())),
                Err(why) => snapshot.unserved.push((pod.clone(), why)),
            }
        }
        let counts_volumes = scope.movable.is_some() || snapshot.pods.iter().any(|pod| !pod.claims.is_empty());
        let mut attached = HashSet::new();
        for &(pod, host) in &sorted.placed {
            let with_volumes =
                if counts_volumes { self.needs_of(pod, |claim| attached.insert((host, claim))).ok() } else { None };
            let place = match (seats.replacement_for(pod.tag()), scope.movable) {
                _ if pod.ends_at.is_some() => Place::Leaving(host),
                (Some(replacement), Some(_)) if pod.is_workload() && hosts[host].is_provisioned() => {
                    Place::Bound(replacement)
                }
                (_, Some(movable)) if pod.is_workload() && movable(pod, &hosts[host]) => Place::Movable(host),
                _ => Place::Bound(host),
            };
            snapshot.push(pod, with_volumes.unwrap_or_else(|| pod.needs.clone()), place);
        }
        snapshot.hosts = hosts;
        self.add_attach_limits(&mut snapshot);
        snapshot.problem_pods.extend(daemons);
        snapshot
    }

    /// Returns what the pod asks of its place, or why that is not understood.
    ///
    /// `needs_attachment` is asked once for each claim whether it takes an attachment of its own.
    pub fn needs_of(&self, pod: &Pod, needs_attachment: impl FnMut(Key) -> bool) -> Result<Shared<Needs>, String> {
        match &pod.needs_error {
            Some(error) => Err(error.to_string()),
            None if pod.claims.is_empty() => Ok(pod.needs.clone()),
            None => self.storage.needs(pod, needs_attachment).map(Shared::new),
        }
    }

    fn with_other_nodes(&self, mut hosts: Vec<Host>) -> Vec<Host> {
        let mut taken = HashSet::new();
        hosts.retain(|host| host.node.as_ref().is_none_or(|node| taken.insert(node.id.uid.clone())));
        let others = self.target.nodes.all().into_iter().filter(|node| !taken.contains(&node.id.uid));
        hosts.extend(others.map(Host::of_node));
        hosts.sort_by(|one, other| one.name().cmp(other.name()));
        hosts
    }

    fn sort_pods<'a>(&self, scope: &Scope, hosts: &[Host], all: &'a [Arc<Pod>]) -> SortedPods<'a> {
        let by_name: HashMap<&str, usize> =
            hosts.iter().enumerate().filter_map(|(index, host)| Some((host.node.as_ref()?.name(), index))).collect();
        let is_evacuated: Vec<bool> = hosts.iter().map(scope.evacuates).collect();
        let replacements = hosts.iter().filter(|host| host.replacement_seats().is_some());
        let has_replacement: HashSet<&str> = replacements.flat_map(Host::planned_pods).collect();
        let must_move = |pod: &Pod, host: usize| {
            // Until its drain begins, a pod with a replacement counts as being there already.
            let is_provided_for = || hosts[host].departure == Departure::Planned && has_replacement.contains(pod.tag());
            is_evacuated[host]
                && would_return(pod)
                && !is_provided_for()
                && self.target.eviction_view(pod).is_evictable()
        };
        let mut seeking = Vec::new();
        let mut placed = Vec::with_capacity(all.len());
        for pod in all.iter().filter(|pod| !pod.is_finished()) {
            let nominated = if let Some(Verdict::Nominated(node)) = pod.verdict() { Some(node) } else { None };
            match pod.node.as_ref().or(nominated).and_then(|node| by_name.get(&**node).copied()) {
                None if pod.is_unschedulable() => seeking.push(pod),
                None => {}
                Some(host) if must_move(pod, host) => seeking.push(pod),
                // The scheduler expects such a pod by its DaemonSet's template.
                Some(host)
                    if pod.belongs_to_node()
                        && pod.controller.is_some()
                        && hosts[host].readiness == Readiness::Starting => {}
                Some(host) => placed.push((pod, host)),
            }
        }
        seeking.retain(|pod| (scope.serves)(pod));
        placed.retain(|(pod, _)| (scope.counts)(pod));
        seeking.sort_by_key(|pod| (pod.created, &pod.id.key));
        if scope.movable.is_some() {
            // Any order that is always the same would do. Sorting by host first spares most comparisons reading a pod.
            placed.sort_unstable_by_key(|&(pod, host)| (host, &pod.id.uid));
        }
        SortedPods { seeking, placed }
    }

    /// Gives every host and instance type the number of volumes that it can attach, for each CSI driver in use.
    fn add_attach_limits(&self, snapshot: &mut Snapshot) {
        let with_volumes = snapshot.problem_pods.iter().zip(&snapshot.pods).filter(|(_, pod)| !pod.claims.is_empty());
        let requests = with_volumes.flat_map(|(pod, _)| pod.needs.requests.iter());
        let drivers: BTreeSet<&str> = requests.filter_map(|(name, _)| name.strip_prefix(ATTACHMENTS)).collect();
        if drivers.is_empty() {
            return;
        }
        let limits = self.storage.attach_limits(drivers.into_iter(), &self.target.nodes);
        for host in &mut snapshot.hosts {
            let mut allocatable = Resources::clone(&host.allocatable);
            limits.grant(&mut allocatable, Some(host.name()), host.labels());
            host.allocatable = Shared::new(allocatable);
        }
        for instance_type in snapshot.pools.iter_mut().flat_map(|pool| &mut pool.types) {
            limits.grant(&mut instance_type.allocatable, None, &instance_type.labels);
        }
    }

    /// Admission may have made a DaemonSet's pods larger than its template, so its newest pod is looked at too.
    fn daemon_templates(&self, pods: &[Arc<Pod>]) -> Vec<schedule::Pod> {
        let daemons = pods.iter().filter(|pod| pod.belongs_to_node());
        let by_owner = daemons.filter_map(|pod| Some((pod.controller.as_deref()?.as_str(), pod)));
        let newest = by_owner.into_grouping_map().max_by_key(|_, pod| (pod.created, pod.id.uid.clone()));
        let template = |set: Arc<DaemonSet>| {
            let mut needs = set.needs.clone()?;
            if let Some(pod) = newest.get(&*set.id.uid) {
                needs.requests.raise_to(&pod.needs.requests);
            }
            Some(schedule::Pod { needs: Shared::new(needs), labels: set.labels.clone(), place: Place::Everywhere })
        };
        self.daemon_sets.all().into_iter().sorted_by_key(|set| set.id.key.clone()).filter_map(template).collect()
    }
}

fn assign_seats<'a>(hosts: &'a [Host], pods: &SortedPods<'a>) -> Seats<'a> {
    let mut nodes: Vec<Option<PlannedNode>> = Vec::with_capacity(hosts.len());
    for (index, host) in hosts.iter().enumerate() {
        let planned_pods = host.planned_pods();
        let free_seats = host.replacement_seats().cloned();
        let created = host.provisioned_machine().map_or(Timestamp::MIN, |machine| machine.created);
        let is_planned = !planned_pods.is_empty() || free_seats.is_some();
        nodes.push(is_planned.then_some(PlannedNode {
            index,
            created,
            readiness: host.readiness,
            is_used: false,
            planned_pods,
            free_seats,
        }));
    }
    for &(pod, host) in &pods.placed {
        let Some(node) = &mut nodes[host] else { continue };
        node.is_used |= !pod.belongs_to_node();
        if let Some(free) = &mut node.free_seats {
            take_seat(free, &seat_of(pod));
        }
    }
    let nodes = nodes.into_iter().flatten().collect_vec();
    // Only a replacement has seats, and naming every pod's seat is not free.
    let seeking = if nodes.iter().any(|node| node.free_seats.is_some()) { &pods.seeking[..] } else { &[] };
    let seeking =
        seeking.iter().map(|pod| SeekingPod { tag: pod.tag(), seat: seat_of(pod), is_pending: pod.node.is_none() });
    Seats::assign(nodes, &seeking.collect_vec())
}

/// Runs a simulation off the threads that serve requests and hold the Lease.
pub async fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|panic| Error::transient("plan", &panic.to_string()))
}
