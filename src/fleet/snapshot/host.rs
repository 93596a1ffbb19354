//! Every machine of every API as a place for pods.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::pods::{self, Owner};
use engine::lifecycle::node::Taint;
use engine::rollout::replica::{JoinedMachine, surge};
use engine::schedule::selection::{HOSTNAME, NOT_UP_YET};
use engine::schedule::{Readiness, Resources, Shared};
use engine::time::between;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::{CANDIDATE, TO_BE_DELETED};
use machinist::api::crds::Api;
use machinist::api::labels::Labels;
use machinist::api::{names, resources};
use machinist::cluster::Lookup;
use machinist::cluster::kinds::{Node, Pod};

use crate::fleet::deployment::{Deployment, Deployments};
use crate::fleet::machine::{Machine, Provisioned};
use crate::fleet::{Fleet, ServedApi, Target};

/// These taints say only what the Node's conditions say, and lag behind them.
const HEALTH_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// How near a host is to its removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Staying,
    /// The host goes in a later wave of a rollout or a consolidation, or has been found unneeded. It takes pending pods,
    /// but no pod is moved there if that can be helped.
    Later,
    /// The host's deployment has more machines than it wants, and this one is the worst that it could lose.
    Surge,
    /// A loop has chosen the host for removal, and may yet take that back.
    Planned,
    /// The host's machine is deleted, or its group's count has been lowered for it.
    Going,
}

/// A Node, a machine that has no Node yet, or both.
pub struct Host {
    pub node: Option<Arc<Node>>,
    pub machine: Option<(Api, Arc<dyn Machine>)>,
    /// The uid of the machine's deployment.
    pub deployment: Option<Arc<str>>,
    pub departure: Departure,
    pub readiness: Readiness,
    pub taints: Vec<Taint>,
    pub allocatable: Shared<Resources>,
    /// The capacity that a host without a Node will have.
    pub expected_capacity: Option<Resources>,
    /// The tags of the pods that a node group's last plan placed here. A Provisioner's machine stores its own.
    pub nominated_pods: Vec<String>,
    /// The time until the host's drain uses force, less the time that a new node may take to start.
    time_to_spare: Option<Duration>,
    /// The name of a host without a Node.
    placeholder_name: String,
    /// The labels that a host which is starting will have.
    expected_labels: Option<Labels>,
}

impl Host {
    /// The `placeholder_name` serves for as long as there is no `node`.
    pub fn new(node: Option<Arc<Node>>, placeholder_name: &str) -> Self {
        let mut taints = node.iter().flat_map(|node| node.settings.taints.clone()).collect_vec();
        let is_ready = node.as_ref().is_some_and(|node| node.is("Ready"));
        taints
            .retain(|taint| taint.key != names::STEERING && !(is_ready && HEALTH_TAINTS.contains(&taint.key.as_str())));
        let is_unneeded = taints.iter().any(|taint| taint.key == CANDIDATE);
        let mut host = Self {
            allocatable: node.as_ref().map(|node| node.allocatable.clone()).unwrap_or_default(),
            node,
            machine: None,
            deployment: None,
            departure: if is_unneeded { Departure::Later } else { Departure::Staying },
            readiness: Readiness::Closed,
            taints,
            expected_capacity: None,
            nominated_pods: Vec::new(),
            time_to_spare: None,
            placeholder_name: placeholder_name.into(),
            expected_labels: None,
        };
        if !host.is_cordoned() && is_ready {
            host.readiness = Readiness::Up;
        }
        host
    }

    pub fn of_node(node: Arc<Node>) -> Self {
        Self::new(Some(node), "")
    }

    /// Whether the Node itself says that it takes no pods, whoever is removing it.
    pub fn is_cordoned(&self) -> bool {
        self.node
            .as_ref()
            .is_some_and(|node| node.deleted || node.settings.unschedulable || node.has_taint(TO_BE_DELETED))
    }

    /// Makes the host what it will be once it is up. What its Node has allocatable goes before the `estimate`.
    pub fn expect(&mut self, labels: Labels, estimate: &Resources) {
        let mut all = Labels::from([(HOSTNAME.into(), self.name().into()), (NOT_UP_YET.into(), String::new())]);
        all.extend(self.node.iter().flat_map(|node| node.settings.labels.clone()).chain(labels));
        let known = self.allocatable.iter().filter(|(_, amount)| *amount != 0);
        self.allocatable = Shared::new(estimate.iter().chain(known).collect());
        self.expected_labels = Some(all);
        self.readiness = Readiness::Starting;
    }

    /// Gives the host the taints that its Node still has although it is Ready, since kube-scheduler heeds them.
    pub(super) fn add_lagging_taints(&mut self) {
        let all = self.node.iter().flat_map(|node| &node.settings.taints);
        self.taints.extend(all.filter(|taint| HEALTH_TAINTS.contains(&taint.key.as_str())).cloned());
    }

    pub fn name(&self) -> &str {
        self.node.as_ref().map_or(&self.placeholder_name, |node| node.name())
    }

    /// Returns what names the host from its machine's creation on, unlike [`Self::name`].
    pub fn uid(&self) -> Option<&Arc<str>> {
        self.machine.as_ref().map(|(_, machine)| &machine.id.uid).or(self.node.as_ref().map(|node| &node.id.uid))
    }

    pub fn capacity(&self) -> Option<&Resources> {
        self.node.as_ref().map(|node| &*node.capacity).or(self.expected_capacity.as_ref())
    }

    pub fn provisioned_machine(&self) -> Option<&Arc<dyn Machine>> {
        self.machine.as_ref().map(|(_, machine)| machine).filter(|machine| machine.provisioned().is_some())
    }

    pub fn is_provisioned(&self) -> bool {
        self.provisioned_machine().is_some()
    }

    pub fn labels(&self) -> &Labels {
        static NONE: Labels = Labels::new();
        self.expected_labels.as_ref().or(self.node.as_ref().map(|node| &node.settings.labels)).unwrap_or(&NONE)
    }

    /// Returns the tags of the pods that are on their way to the host.
    pub fn planned_pods(&self) -> Vec<&str> {
        let stored = self.provisioned_machine().filter(|machine| !machine.deleted);
        let stored = stored.into_iter().flat_map(|machine| machine.planned_pods());
        stored.chain(self.nominated_pods.iter().map(String::as_str)).collect()
    }

    /// Whether the pod needs another place although something protects it, since force will soon end it.
    pub fn is_about_to_force_out(&self, pod: &Pod) -> bool {
        self.time_to_spare.is_some_and(|time| time <= pod.grace_period())
    }

    pub fn is_replacement(&self) -> bool {
        self.provisioned_machine().is_some_and(|machine| !machine.deleted && machine.is_replacement())
    }
}

/// Returns the machines of every API that have a Node in the `target`, and the Provisioners' machines that will have
/// one.
pub fn hosts(fleet: &Fleet, target: &Target, now: Timestamp) -> Vec<Host> {
    let mut hosts = Vec::new();
    let steering = target.pacer.steering();
    for api in &fleet.apis {
        let mut in_deployment = HashSet::new();
        if let Some(caches) = &api.deployments {
            for deployment in caches.deployments.all() {
                let machines = caches.machines_of(&deployment);
                in_deployment.extend(machines.iter().map(|machine| machine.id.uid.clone()));
                hosts.extend(deployment_hosts(api, caches, &*deployment, machines, target));
            }
        }
        for machine in api
            .machines
            .all()
            .into_iter()
            .filter(|machine| !in_deployment.contains(&machine.id.uid) && !machine.backs_claim())
        {
            let host = if machine.provisioned().is_some() {
                provisioned_host(api, machine, target, now)
            } else {
                replica_host(api, machine, target)
            };
            hosts.extend(host);
        }
    }
    for host in hosts.iter_mut().filter(|host| host.departure == Departure::Staying) {
        if steering.going_later.contains(host.name()) {
            host.departure = Departure::Later;
        }
    }
    hosts
}

/// Returns the pods that the machine was launched for, as far as they still have no node.
pub fn awaited_pods(machine: &dyn Machine, target: &Target) -> Vec<Arc<Pod>> {
    machine.planned_pods().flat_map(|tag| target.pods.find(&Lookup::UnboundPod(tag.into()))).collect()
}

fn node_of(machine: &dyn Machine, target: &Target) -> Option<Arc<Node>> {
    let observed = machine.observed();
    target.nodes.of_vm(observed.provider_id, observed.node_name)
}

fn replica_host(api: &ServedApi, machine: Arc<dyn Machine>, target: &Target) -> Option<Host> {
    let node = node_of(&*machine, target)?;
    let mut host = Host::of_node(node.clone());
    if machine.deleted {
        // A deleted machine may wait uncordoned for a hook or for its driver, and is no room for all that.
        host.departure = Departure::Going;
        host.readiness = Readiness::Closed;
    } else if node.has_taint(TO_BE_DELETED) {
        host.departure = Departure::Planned;
    }
    host.machine = Some((api.api, machine));
    Some(host)
}

fn deployment_hosts(
    api: &ServedApi,
    caches: &Deployments,
    deployment: &dyn Deployment,
    machines: Vec<Arc<dyn Machine>>,
    target: &Target,
) -> Vec<Host> {
    let dismissed = deployment.dismissed();
    let is_rolling = caches.is_rolling(deployment);
    let mut hosts = Vec::new();
    let mut joined = Vec::new();
    for machine in machines {
        let Some(mut host) = replica_host(api, machine.clone(), target) else { continue };
        host.deployment = Some(deployment.id.uid.clone());
        let is_replaced = || (is_rolling && machine.rollout_role().is_outdated) || api.is_restart_requested(&*machine);
        if host.departure == Departure::Staying && is_replaced() {
            host.departure = Departure::Later;
        }
        if dismissed.contains(&machine.name()) {
            host.departure = Departure::Going;
            host.readiness = Readiness::Closed;
        }
        if host.departure != Departure::Going && !machine.observed().progress.stage.needs_token() {
            joined.push((hosts.len(), machine));
        }
        hosts.push(host);
    }

    let Some(replicas) = deployment.replicas().filter(|&replicas| joined.len() > replicas as usize) else {
        return hosts;
    };
    let newest_set = caches.newest_set(deployment);
    let describe = |(index, machine): &(usize, Arc<dyn Machine>)| JoinedMachine {
        is_outdated: newest_set.as_ref().is_none_or(|set| !machine.is_owned_by(set))
            || api.is_restart_requested(&**machine),
        utilisation: hosts[*index].node.as_ref().map_or(0, |node| utilisation(target, node)),
    };
    for member in surge(replicas, &joined.iter().map(describe).collect_vec()) {
        hosts[joined[member].0].departure = Departure::Surge;
    }
    hosts
}

/// Returns the share of the Node that the pods ask for which would have to move.
fn utilisation(target: &Target, node: &Node) -> u64 {
    let requests = target.requests_on(node, |pod| pod.is_workload() && pod.mobility.owner != Owner::DaemonSet);
    pods::dominant_share(&requests, &node.allocatable)
}

fn provisioned_host(api: &ServedApi, machine: Arc<dyn Machine>, target: &Target, now: Timestamp) -> Option<Host> {
    let launch = machine.state().launch.as_ref().filter(|_| machine.suspension().is_none())?;
    let observed = machine.observed();
    let mut host = Host::new(node_of(&*machine, target), machine.name());
    if host.node.is_none() {
        host.expected_capacity = Some(resources(&launch.capacity));
    }

    // A machine that was planned for pods is deleted instead, once its offering has been marked as unavailable.
    let is_stuck = !machine.was_planned() && observed.launch_failure(now).is_some();
    let is_lost = host.is_cordoned() || machine.deleted || is_stuck;
    let is_settling = |node: &Node| {
        observed.progress.is_recent(now)
            && !awaited_pods(&*machine, target).is_empty()
            && target.workload_of(node).is_empty()
    };
    let is_starting = observed.progress.stage.needs_token()
        || host.node.as_deref().is_some_and(is_settling)
        || host.node.as_ref().is_some_and(|node| node.is("Ready") && node.has_taint(names::RESERVED));
    if !is_lost
        && is_starting
        && let Ok(spec) = machine.provisioned()?.node_spec()
    {
        // An agent may be yet to take off a taint that the Provisioner does not declare.
        let is_unused = host.node.as_ref().is_none_or(|node| target.workload_of(node).is_empty());
        let is_transient = |taint: &Taint| {
            is_unused || names::is_transient(taint) || spec.startup_taints.iter().any(|own| own.same_slot(taint))
        };
        host.taints.retain(|taint| !is_transient(taint));
        host.taints.extend(spec.taints);
        let mut labels = spec.labels;
        labels.extend([names::REGISTERED, names::INITIALIZED].map(|key| (key.into(), "true".into())));
        host.expect(labels, &resources(&launch.allocatable));
    }
    // No pending pod waits for a replacement, which keeps its size and its zone for the pods of its command.
    let is_spoken_for = machine.is_in_command() || (machine.is_replacement() && host.readiness != Readiness::Up);
    // A Node that waits for its Jobs to end has no command yet, and takes no pods all the same.
    if is_lost || is_spoken_for || machine.provisioned().is_some_and(Provisioned::is_closed) {
        host.readiness = Readiness::Closed;
    }
    if machine.deleted {
        host.departure = Departure::Going;
        let timeout = machine.desired().ok().and_then(|desired| desired.drain.policy.timeout);
        let left = timeout.map(|timeout| between(now, observed.progress.deadline(timeout, now)));
        host.time_to_spare = left.map(|left| left.saturating_sub(api.context.settings.defaults.creation_timeout));
    } else if machine.is_in_command() {
        host.departure = Departure::Planned;
    }
    host.machine = Some((api.api, machine));
    Some(host)
}
