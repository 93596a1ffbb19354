//! Watching whether kube-scheduler uses the nodes that were launched for pending pods. `engine::lessons` says what a
//! pool learns if it does not.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use engine::autoscale::group::MAX_CLOCK_SKEW;
use engine::lessons::{Cause, Lessons, PoolNode, Promise, Refusal, Trial};
use engine::lifecycle::node::SETTLE_TIME;
use engine::schedule::selection::HOSTNAME;
use engine::schedule::{Destination, Needs, Plan, Readiness, Resources};
use engine::time::after;
use indexmap::IndexMap;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::names;
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Error, Key, Lookup};
use parking_lot::Mutex;

use crate::fleet::machine::Machine;
use crate::fleet::pool::{GroupTemplate, NodeGroup, ReadyProvisioner};
use crate::fleet::snapshot::{Scheduling, Snapshot, awaited_pods};
use crate::fleet::{Fleet, Learner, ServedApi, Target, refusal_key};

/// A refusal is kept for at least this long even if its pod has gone, since the pod's controller may make another.
const REFUSAL_MEMORY: Duration = Duration::from_mins(10);

/// A machine that has a Node, and some of whose pods are still waiting.
#[derive(Clone)]
pub struct WatchedLaunch {
    api: Arc<ServedApi>,
    pool: Learner,
    machine: Arc<dyn Machine>,
    /// The Node as it was last seen.
    node: Arc<Node>,
    instance_type: String,
    promised_labels: Labels,
    /// The tags of the pods.
    pods: Vec<String>,
    usable_since: Option<Timestamp>,
    /// What the Node has allocatable beside its static pods, and what its DaemonSets' pods ask for.
    room: Resources,
    daemons: Resources,
}

impl WatchedLaunch {
    fn new(api: &Arc<ServedApi>, pool: Learner, machine: &Arc<dyn Machine>, node: Arc<Node>, target: &Target) -> Self {
        let mut room = Resources::clone(&node.allocatable);
        room.spend(&target.static_requests(&node), 1);
        Self {
            api: api.clone(),
            pool,
            machine: machine.clone(),
            instance_type: String::new(),
            promised_labels: Labels::new(),
            pods: Vec::new(),
            usable_since: None,
            room,
            daemons: target.requests_on(&node, |pod| pod.belongs_to_node() && !pod.is_static()),
            node,
        }
    }

    pub fn of_provisioner(ready: &ReadyProvisioner, target: &Target, now: Timestamp) -> Vec<Self> {
        let describe = |machine: &Arc<dyn Machine>| {
            let pods = awaited_pods(&**machine, target);
            let node = machine.node().filter(|_| !pods.is_empty() && !machine.deleted)?;
            Some(Self {
                instance_type: machine.state().launch.as_ref()?.instance_type.clone(),
                promised_labels: machine.provisioned()?.node_spec().ok()?.labels,
                pods: pods.iter().map(|pod| pod.tag().into()).collect(),
                usable_since: running_since(&**machine, now).filter(|_| node.is("Ready")),
                ..Self::new(&ready.api, Learner::Provisioner(ready.provisioner.clone()), machine, node, target)
            })
        };
        ready.machines().iter().filter_map(describe).collect()
    }

    /// A group's machines are all alike, so each stands for all pods that the group was raised for before it came.
    pub fn of_group(
        group: &NodeGroup,
        template: &GroupTemplate,
        raises: &Raises,
        target: &Target,
        now: Timestamp,
    ) -> Vec<Self> {
        let mut all = Vec::new();
        for (own, member, node) in group.nodes().filter(|(_, member, _)| !member.going) {
            let pods = raises.pods_for(group, &*own.machine);
            if !pods.is_empty() {
                let is_usable = member.has_joined() && !template.awaits_devices(group, node, now);
                all.push(Self {
                    promised_labels: template.promised_labels.clone(),
                    pods,
                    usable_since: running_since(&*own.machine, now).filter(|_| is_usable),
                    ..Self::new(
                        &group.api,
                        Learner::Group(group.deployment.clone()),
                        &own.machine,
                        node.clone(),
                        target,
                    )
                });
            }
        }
        all
    }

    fn is_over(&self) -> bool {
        self.api.machines.get(self.machine.key()).is_none_or(|latest| latest.deleted)
    }
}

fn running_since(machine: &dyn Machine, now: Timestamp) -> Option<Timestamp> {
    let progress = machine.observed().progress;
    (!progress.stage.needs_token()).then(|| progress.clock_start(now))
}

/// When each group was last raised for each pod that still waits, by the group's uid and the pod's tag. Losing this
/// costs one more launch.
#[derive(Default)]
pub struct Raises(Mutex<HashMap<Arc<str>, HashMap<String, Timestamp>>>);

impl Raises {
    pub fn record<'p>(&self, group: &NodeGroup, pods: impl Iterator<Item = &'p Arc<Pod>>, now: Timestamp) {
        self.0.lock().entry(group.uid().clone()).or_default().extend(pods.map(|pod| (pod.tag().into(), now)));
    }

    pub fn forget_bound(&self, target: &Target) {
        self.0.lock().retain(|_, pods| {
            pods.retain(|tag, _| target.pods.any(&Lookup::UnboundPod(tag.as_str().into())));
            !pods.is_empty()
        });
    }

    fn pods_for(&self, group: &NodeGroup, machine: &dyn Machine) -> Vec<String> {
        let all = self.0.lock();
        let earlier = all.get(group.uid()).into_iter().flatten();
        let earlier = earlier.filter(|(_, raised)| **raised <= after(machine.created, MAX_CLOCK_SKEW));
        earlier.map(|(tag, _)| tag.clone()).sorted().collect()
    }

    /// Whether the machine is new and unused, so that its agents may be yet to take off taints and to add labels.
    pub fn is_settling(
        &self,
        group: &NodeGroup,
        machine: &dyn Machine,
        node: &Node,
        target: &Target,
        now: Timestamp,
    ) -> bool {
        let progress = machine.observed().progress;
        !progress.stage.needs_token()
            && progress.is_recent(now)
            && target.workload_of(node).is_empty()
            && !self.pods_for(group, machine).is_empty()
    }
}

/// The launches of one kind of pool that are being watched, by their machines' uids. One is judged even if its machine
/// has gone meanwhile.
#[derive(Default)]
pub struct Trials(Mutex<IndexMap<Arc<str>, WatchedLaunch>>);

impl Trials {
    /// Stores what the `launched` machines teach, given this `plan`. Returns whether there was anything, in which case
    /// the plan is outdated.
    ///
    /// It adds to the `moments` at which more will be known.
    pub async fn judge(
        &self,
        launched: Vec<WatchedLaunch>,
        scheduling: &Scheduling,
        (snapshot, plan): (&Snapshot, &Plan),
        moments: &mut Vec<Timestamp>,
        now: Timestamp,
    ) -> Result<bool, Error> {
        let mut watched = self.0.lock().clone();
        watched.retain(|_, earlier| earlier.is_over());
        watched.extend(launched.into_iter().map(|each| (each.machine.id.uid.clone(), each)));

        let judge = Judge::new(scheduling, snapshot, plan, now);
        let mut learned = IndexMap::<Arc<str>, (&WatchedLaunch, Lessons, Lessons)>::new();
        for each in watched.values() {
            let (.., lessons) = learned.entry(each.pool.meta().id.uid.clone()).or_insert_with(|| {
                let stored =
                    each.pool.latest(&each.api).map(|pool| pool.lessons(&each.api.context)).unwrap_or_default();
                (each, stored.clone(), stored)
            });
            judge.judge(each, lessons);
            moments.extend(each.usable_since.map(|since| after(since, SETTLE_TIME)).filter(|settled| now < *settled));
        }
        let mut has_learned = false;
        for (WatchedLaunch { api, pool, .. }, _, lessons) in
            learned.into_values().filter(|(_, stored, new)| stored != new).collect_vec()
        {
            if let Some(pool) = pool.latest(api) {
                match pool.store(api, lessons).await {
                    Ok(()) => has_learned = true,
                    // A pool that may not be written launches nothing either, and must not hold up the others.
                    Err(error) if error.is_permanent() => tracing::warn!("{error}"),
                    Err(error) => return Err(error),
                }
            }
        }
        watched.retain(|_, each| !each.is_over());
        *self.0.lock() = watched;
        Ok(has_learned)
    }
}

struct Judge<'a> {
    scheduling: &'a Scheduling,
    /// The pods that the plan has on an existing host, by their uids.
    placed: HashMap<&'a str, Readiness>,
    now: Timestamp,
}

impl<'a> Judge<'a> {
    fn new(scheduling: &'a Scheduling, snapshot: &'a Snapshot, plan: &Plan, now: Timestamp) -> Self {
        let placed = plan.placements.iter().filter_map(|&(pod, destination)| match destination {
            Destination::Node(host) => Some((&*snapshot.pods[pod].id.uid, snapshot.hosts[host].readiness)),
            Destination::Launch(_) => None,
        });
        Self { scheduling, placed: placed.collect(), now }
    }

    fn judge(&self, launched: &WatchedLaunch, lessons: &mut Lessons) {
        let Scheduling { target, inputs, .. } = self.scheduling;
        let node = &launched.node;
        let taints = node.settings.taints.iter().filter(|taint| !names::is_transient(taint)).cloned().collect_vec();
        let is_used = !target.workload_of(node).is_empty();
        let is_over = launched.is_over();
        let pods = launched.pods.iter().flat_map(|tag| target.pods.find(&Lookup::UnboundPod(tag.as_str().into())));
        for pod in pods.filter(|pod| pod.is_unschedulable()) {
            let Some((needs, pending)) = inputs.pending_needs(&pod).ok().zip(pod.pending.as_ref()) else { continue };
            let place = self.placed.get(&*pod.id.uid).copied();
            let trial = Trial {
                pod: &needs,
                refused_at: pending.refused_at,
                registered: node.created,
                usable_since: launched.usable_since,
                is_ready: node.is("Ready"),
                is_over,
                labels: &node.settings.labels,
                taints: &taints,
                room: &launched.room,
                daemons: &launched.daemons,
                is_admitted: place == Some(Readiness::Up),
            };
            // If other pods have taken the node, or the pod is still expected somewhere, only the node can be at fault.
            let is_conclusive = |cause: &Cause| {
                matches!(cause, Cause::Node | Cause::Unusable)
                    || !(is_used || is_over || place == Some(Readiness::Starting))
            };
            let Some(cause) = trial.cause(self.now).filter(is_conclusive) else { continue };
            lessons.learn_taints(trial.lasting_taints(self.now), node.name(), self.now);
            let key = refusal_key(&pod, &needs);
            if lessons.has_counted(&key, launched.machine.created) {
                continue;
            }
            let daemon_sets = inputs.daemon_sets.all();
            let all_needs = daemon_sets.iter().filter_map(|set| set.needs.as_ref()).chain([&*needs]);
            let promise = Promise {
                instance_type: &launched.instance_type,
                labels: &launched.promised_labels,
                relevant_labels: &all_needs.flat_map(selected_labels).unique().collect_vec(),
            };
            lessons.learn(&trial, promise, self.now);
            let Key { namespace, name } = &pod.id.key;
            let pod = (namespace.to_string(), name.to_string());
            let message = pending.message.to_string();
            lessons.count(
                key,
                Refusal {
                    pod,
                    node: node.name().into(),
                    launched: launched.machine.created,
                    at: self.now,
                    message,
                    launches: 0,
                    cause,
                },
            );
        }
    }
}

/// Returns the keys of the node labels that a pod selects by.
fn selected_labels(needs: &Needs) -> impl Iterator<Item = &str> {
    let requirements = needs.selector.iter().chain(needs.terms.iter().flatten());
    requirements.map(|requirement| requirement.key.as_str()).filter(|key| *key != HOSTNAME)
}

/// Removes from every pool the lessons that no longer hold. Returns whether any are left.
pub async fn forget(fleet: &Fleet, scheduling: &Scheduling, now: Timestamp) -> Result<bool, Error> {
    let Scheduling { target, inputs, .. } = scheduling;
    let keys_of_waiting_pods = || -> HashSet<String> {
        let pods = target.pods.find(&Lookup::Unbound);
        pods.iter().filter_map(|pod| Some(refusal_key(pod, &*inputs.pending_needs(pod).ok()?))).collect()
    };
    let waiting = OnceLock::new();
    let mut some_are_left = false;
    for (api, pool) in Learner::with_lessons(fleet) {
        let mut lessons = pool.lessons(&fleet.context);
        lessons.refusals.retain(|key, Refusal { pod: (namespace, name), at, .. }| {
            let has_landed = target.pods.get(&Key::new(namespace, name)).is_some_and(|pod| pod.node.is_some());
            !has_landed && (now < after(*at, REFUSAL_MEMORY) || waiting.get_or_init(keys_of_waiting_pods).contains(key))
        });
        let machines = pool.machines(&api);
        let nodes = machines.iter().filter_map(|machine| Some((machine, machine.node()?))).collect_vec();
        let nodes = nodes.iter().map(|(machine, node)| PoolNode {
            name: node.name(),
            instance_type: machine.state().launch.as_ref().map_or("", |launch| &launch.instance_type),
            registered: node.created,
            labels: &node.settings.labels,
            taints: &node.settings.taints,
            is_in_use: !target.workload_of(node).is_empty(),
        });
        lessons.revise(&nodes.collect_vec(), now);
        some_are_left |= !lessons.is_empty();
        pool.store(&api, lessons).await?;
    }
    Ok(some_are_left)
}
