//! One round of answers: observing the drains and their rollouts, and asking `engine::pacing`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::releases::Attempt;
use engine::count;
use engine::keep::{Removal, Succession};
use engine::lifecycle::Stage;
use engine::pacing::{MoreRoom, PacedDrain, Pacing, RolloutFacts};
use engine::schedule::selection::PREFER_NO_SCHEDULE;
use engine::successor_first::Replicas;
use engine::time::after;
use indexmap::IndexMap;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::Key;
use machinist::cluster::kinds::Node;
use machinist::cluster::kinds::Pod;

use crate::fleet::deployment::Deployment;
use crate::fleet::machine::Machine;
use crate::fleet::pacer::{PodVerdict, Request};
use crate::fleet::snapshot::{Inputs, Scope, Snapshot, would_return};
use crate::fleet::{Fleet, FleetMachine, ServedApi, Suspension, Target, emptying, successors};

/// A drain that is asking.
pub struct Drain {
    pub node: Arc<Node>,
    pub machine: FleetMachine,
    pub request: Request,
    stalled_since: Timestamp,
}

impl Drain {
    /// Returns the drains in the order in which they get room: first those that were promised it, and then the oldest.
    pub fn all(fleet: &Fleet, target: &Target) -> Vec<Self> {
        let mut drains = Vec::new();
        for (name, request, stalled_since) in target.pacer.requests() {
            let machine = fleet.api(request.machine.0).and_then(|api| {
                Some(FleetMachine { api: api.clone(), machine: api.machines.get(&request.machine.1)? })
            });
            let is_going_on = |(machine, node): &(FleetMachine, Arc<Node>)| match machine.observed().progress.stage {
                _ if machine.suspension().is_some_and(|why| why != Suspension::Upstream) => false,
                stage if request.is_rollout => matches!(stage, Stage::Draining | Stage::Vacating),
                _ => emptying::since(&**machine, node).is_some() && !emptying::pods_left(target, node).is_empty(),
            };
            match machine.zip(target.nodes.get(&Key::global(&name))).filter(is_going_on) {
                Some((machine, node)) => drains.push(Self { node, machine, request, stalled_since }),
                None => target.pacer.drop_request(&name),
            }
        }
        drains.sort_by_key(|drain| (drain.request.is_rollout, drain.request.started, drain.node.id.key.clone()));
        drains
    }

    /// Whether all of the drain's pods only wait for their successors, which takes no snapshot to follow.
    pub fn only_awaits_successors(&self) -> bool {
        self.request.pods.iter().all(|pod| pod.release().is_some())
    }

    /// Whether the removal is about to be taken back, since it is not worth the outage that this pod would have.
    fn gives_up_for(&self, target: &Target, pod: &Pod) -> bool {
        let command = self.machine.state().command.as_deref();
        let must_end =
            self.request.is_rollout || command.is_some_and(|command| command.reason.removal() == Removal::Replacement);
        !must_end && successors::eviction_view(target, pod).succession == Succession::Failed
    }
}

/// Answers all `drains`, and returns the pods whose successors are to start first. Successors
/// are being steered away from the `held` Nodes.
pub fn answer(
    fleet: &Fleet,
    target: &Target,
    inputs: &Inputs,
    drains: &[Drain],
    held: &[Arc<str>],
    now: Timestamp,
) -> Vec<Attempt> {
    // The rollouts are observed before the Nodes. The other way round, a Node that opens in between would be neither
    // room nor room to come, and the pods that wait for it would be evicted with nowhere to go.
    let (rollouts, rollout_of_drain) = observe_rollouts(drains, now);
    let draining: HashMap<&str, &Drain> = drains.iter().map(|drain| (drain.node.name(), drain)).collect();
    // A pod that has long been unschedulable has had its try at every node but the newest.
    let newest_node = target.nodes.all().iter().filter_map(|node| node.ready_changed()).max().unwrap_or_default();
    let snapshot = Snapshot::take(
        target,
        inputs,
        Scope {
            serves: &|pod| !pod.is_unschedulable() || now < after(pod.created.max(newest_node), Pacing::RETRY_TIME),
            movable: Some(&|pod, host| {
                let drain = draining.get(host.name());
                would_return(pod)
                    && drain.is_some_and(|drain| drain.request.is_rollout || emptying::evicts(target, pod, &drain.node))
            }),
            is_for_now: true,
            ..Scope::of(fleet, target, now)
        },
    );
    let hosts = snapshot.hosts_by_name();
    let movable: HashMap<&str, usize> = snapshot.movable_pods().map(|(index, pod, _)| (&*pod.id.uid, index)).collect();
    let steering = target.pacer.steering();
    let planned = snapshot
        .movable_pods()
        .filter_map(|(index, pod, _)| Some((index, *hosts.get(&**steering.targets.get(&pod.id.uid)?)?)));
    let targets: HashMap<usize, usize> = planned.collect();

    let mut paced = Vec::new();
    for (drain, rollout) in drains.iter().zip(rollout_of_drain) {
        let Some(&node) = hosts.get(drain.node.name()) else { continue };
        let asked = drain.request.pods.iter().filter_map(|pod| movable.get(&*pod.id.uid).copied());
        paced.push(PacedDrain {
            node,
            asked: asked.filter(|&pod| !drain.gives_up_for(target, &snapshot.pods[pod])).collect(),
            rollout,
            is_planned: drain.machine.is_in_command(),
            is_overdue: after(drain.stalled_since, fleet.context.settings.defaults.creation_timeout) <= now,
        });
    }
    let (deployments, deployment_of) = observe_deployments(target, inputs, &snapshot, &paced, now);
    let pacing = Pacing {
        problem: &snapshot.problem(),
        drains: &paced,
        rollouts: &rollouts,
        targets: &targets,
        going_later: &snapshot.going_later(),
        held: &held.iter().filter_map(|name| hosts.get(&**name).copied()).collect_vec(),
        is_landing: snapshot.landings.iter().any(|landing| landing.has_room),
        deployments: &deployments,
        deployment_of: &deployment_of,
    };
    let verdicts = pacing.decide();
    let mut attempts = Vec::new();
    for drain in &paced {
        let machine = &draining[snapshot.hosts[drain.node].name()].machine;
        attempts.extend(drain.asked.iter().filter_map(|pod| Attempt::of(machine, &snapshot.pods[*pod], verdicts[pod])));
        let verdict = |pod: &usize| {
            let target = targets.get(pod).map(|&host| snapshot.hosts[host].name().into());
            PodVerdict { pod: &snapshot.pods[*pod], verdict: verdicts[pod], target }
        };
        target.pacer.answer(
            snapshot.hosts[drain.node].name(),
            &drain.asked.iter().map(verdict).collect_vec(),
            Timestamp::now(),
        );
    }
    attempts
}

/// Returns the Deployments of the asked pods whose successors may start first, and the index of each such pod's.
fn observe_deployments(
    target: &Target,
    inputs: &Inputs,
    snapshot: &Snapshot,
    drains: &[PacedDrain],
    now: Timestamp,
) -> (Vec<Replicas>, HashMap<usize, usize>) {
    let mut samples = IndexMap::new();
    let mut deployment_of = HashMap::new();
    for &index in drains.iter().flat_map(|drain| &drain.asked) {
        let pod = &snapshot.pods[index];
        if let Some((_, deployment)) = inputs.owners_of(pod)
            && pod.is_available()
            && successors::obstacle(target, inputs, pod, now).is_none()
        {
            deployment_of.insert(index, samples.insert_full(deployment.id.uid.clone(), pod).0);
        }
    }
    // The pods are read after the landings, so an evicted pod is either among those or terminating.
    let cleared: HashSet<&str> = snapshot.landings.iter().map(|landing| &*landing.pod.id.uid).collect();
    let pods = successors::pods_of(target, inputs, samples.keys().map(|uid| &**uid));
    let replicas = |(uid, sample): (&Arc<str>, &&Arc<Pod>)| Replicas {
        available: count(pods[&**uid].iter().filter(|pod| pod.is_available() && !cleared.contains(&*pod.id.uid))),
        budget_room: successors::budget_room(target, sample),
        has_released_pod: pods[&**uid].iter().any(|pod| pod.release().is_some()),
    };
    (samples.iter().map(replicas).collect(), deployment_of)
}

/// Returns whether each rollout will bring more room, and for each of the `drains` the index of its rollout.
fn observe_rollouts(drains: &[Drain], now: Timestamp) -> (Vec<MoreRoom>, Vec<Option<usize>>) {
    let mut rollouts = IndexMap::new();
    let mut observe = |FleetMachine { api, machine }: &FleetMachine| {
        let deployment = api.deployment_of(&**machine);
        let entry = rollouts.entry(deployment.as_ref().map(|deployment| deployment.id.uid.clone()));
        let index = entry.index();
        entry.or_insert_with(|| {
            deployment.map_or(MoreRoom::None, |deployment| more_room(api, &*deployment, drains, now))
        });
        index
    };
    let indexes = drains.iter().map(|drain| drain.request.is_rollout.then(|| observe(&drain.machine))).collect();
    (rollouts.into_values().collect(), indexes)
}

/// Whether the machine has only just come into service, and its Node still has a taint that is not declared.
fn is_opening(machine: &dyn Machine, now: Timestamp) -> bool {
    let progress = machine.observed().progress;
    if progress.stage != Stage::Running || !progress.is_recent(now) {
        return false;
    }
    let Some((node, Ok(desired))) = machine.node().map(|node| (node, machine.desired())) else { return false };
    let mut blocking = node.settings.taints.iter().filter(|taint| taint.effect != PREFER_NO_SCHEDULE);
    !machine.rollout_role().is_outdated
        && blocking.any(|taint| !desired.node.taints.iter().any(|own| own.same_slot(taint)))
}

fn more_room(api: &ServedApi, deployment: &dyn Deployment, drains: &[Drain], now: Timestamp) -> MoreRoom {
    let (Some(caches), Ok(spec), Some(replicas)) = (&api.deployments, deployment.spec(), deployment.replicas()) else {
        return MoreRoom::None;
    };
    let asking: HashSet<&str> = drains.iter().map(|drain| &*drain.machine.id.uid).collect();
    let machines = caches.machines_of(deployment);
    let stage = |machine: &dyn Machine| machine.observed().progress.stage;
    let is_leaving = |machine: &dyn Machine| machine.deleted || stage(machine) == Stage::Vacating;
    let is_out_of_capacity = |machine: &dyn Machine| !machine.deleted && deployment.scale_up_error(machine).is_some();
    let is_starting = |machine: &dyn Machine| {
        let is_updating = matches!(stage(machine), Stage::Updating | Stage::Updated);
        !machine.deleted
            && (is_updating || stage(machine).needs_token() || is_opening(machine, now))
            && !is_out_of_capacity(machine)
    };
    let ends_by_itself = |machine: &dyn Machine| {
        let blockers = api.occupancy(machine).map(|occupancy| occupancy.blockers(Removal::Replacement));
        !asking.contains(&*machine.id.uid) && blockers.iter().flatten().all(engine::keep::Blocker::ends_by_itself)
    };
    let is_outdated = |machine: &dyn Machine| machine.rollout_role().is_outdated || api.is_restart_requested(machine);
    let all = || machines.iter().map(|machine| &**machine);
    let facts = RolloutFacts {
        is_starting: all().any(is_starting),
        is_out_of_capacity: all().any(is_out_of_capacity),
        is_short: count(all().filter(|machine| !is_leaving(*machine) && !is_outdated(*machine))) < replicas,
        is_paused: spec.paused,
        is_below_ceiling: count(all()) < spec.strategy.bounds(replicas).ceiling && !spec.strategy.is_in_place(),
        is_ending_a_drain: all().any(|machine| is_leaving(machine) && ends_by_itself(machine)),
    };
    facts.more_room()
}
