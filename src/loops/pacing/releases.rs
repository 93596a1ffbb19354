//! Releasing a pod from its ReplicaSet so that its successor starts first, and seeing each released pod to its end.
//!
//! Each step is one write to the pod, which holds all that a new manager needs. A released pod is owned by its
//! Deployment, so that it goes with that even while no manager runs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::Reason;
use engine::count;
use engine::lifecycle::Stage;
use engine::pacing::Verdict;
use engine::successor_first::{DrainState, Failure, Progress, Released, Step, Strategy};
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::POD_TEMPLATE_HASH;
use machinist::api::names::SUCCESSOR;
use machinist::api::state::{Owner, Release, Successor};
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Error, Identity, Key, Lookup};
use serde_json::{Value, json};

use crate::fleet::snapshot::Inputs;
use crate::fleet::{Fleet, FleetMachine, Suspension, Target, emptying, successors};

/// A pod whose successor should start first.
pub struct Attempt {
    machine: FleetMachine,
    pod: Arc<Pod>,
    /// See [`Release::needed`]. This is `None` if the successor has no place while the pod runs.
    needed: Option<u32>,
}

impl Attempt {
    pub fn of(machine: &FleetMachine, pod: &Arc<Pod>, verdict: Verdict) -> Option<Self> {
        let needed = match verdict {
            Verdict::Release { needed } => Some(needed),
            Verdict::CannotOverlap => None,
            _ => return None,
        };
        Some(Self { machine: machine.clone(), pod: pod.clone(), needed })
    }

    pub async fn apply(self, target: &Target, inputs: &Inputs, now: Timestamp) -> Result<(), Error> {
        let Self { machine, pod, needed } = &self;
        let patch = match needed {
            Some(needed) => release_patch(inputs, pod, *needed, now),
            None => Some(json!({"metadata": {"annotations": {SUCCESSOR: failure_record(Failure::NoPlace, now)}}})),
        };
        let Some(patch) = patch else {
            target.pacer.cancel(pod);
            return Ok(());
        };
        let events = &machine.api.context.events;
        let key = &pod.id.key;
        let written = target.pods.patch_strategically(pod, patch).await;
        if written.is_err() {
            target.pacer.cancel(pod);
        }
        let why_not = match written {
            Ok(_) if needed.is_some() => {
                events.normal(machine, "StartingSuccessor", &format!("Starting the successor of pod {key} first"));
                return Ok(());
            }
            Ok(_) => Failure::NoPlace.to_string(),
            Err(error) if error.is_not_found() => return Ok(()),
            Err(error) if error.is_permanent() => {
                target.pacer.record_refusal_to_release(pod, error.cause().into(), now);
                error.to_string()
            }
            Err(error) => return Err(error),
        };
        events.warning(
            machine,
            Reason::EvictedFirst,
            &format!("The successor of pod {key} cannot start first: {why_not}"),
        );
        Ok(())
    }
}

fn reference(kind: &str, Owner { name, uid }: &Owner) -> Value {
    json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": kind == "ReplicaSet"})
}

fn without(owner: &Owner) -> Value {
    json!({"$patch": "delete", "uid": owner.uid})
}

fn failure_record(why: Failure, at: Timestamp) -> String {
    json!(Successor::Failed { at, why }).to_string()
}

/// Returns `None` if the pod's owners no longer want it.
fn release_patch(inputs: &Inputs, pod: &Pod, needed: u32, now: Timestamp) -> Option<Value> {
    let (set, deployment) = inputs.owners_of(pod)?;
    let owner = |id: &Identity| Owner { name: id.key.name.to_string(), uid: id.uid.to_string() };
    let release = Release {
        since: now,
        needed,
        pod_template_hash: pod.labels.get(POD_TEMPLATE_HASH)?.clone(),
        replica_set: owner(&set.id),
        deployment: owner(&deployment.id),
    };
    Some(json!({"metadata": {
        "labels": {POD_TEMPLATE_HASH: null},
        "ownerReferences": [without(&release.replica_set), reference("Deployment", &release.deployment)],
        "annotations": {SUCCESSOR: json!(Successor::Starting(release)).to_string()},
    }}))
}

/// The ReplicaSet then has a pod too many, and deletes the one that is not Ready, or else the newer.
fn give_back_patch(release: &Release, failure: Option<Failure>, now: Timestamp) -> Value {
    json!({"metadata": {
        "labels": {POD_TEMPLATE_HASH: release.pod_template_hash},
        "ownerReferences": [without(&release.deployment), reference("ReplicaSet", &release.replica_set)],
        "annotations": {SUCCESSOR: failure.map(|why| failure_record(why, now))},
    }})
}

/// When each available pod of a released pod's Deployment was first seen to be Ready, by its uid. Losing this begins
/// the wait for `minReadySeconds` anew.
pub type ReadySince = HashMap<Arc<str>, Timestamp>;

/// Clears the released pods for eviction, or gives them back. Returns when time alone calls for the next step.
pub async fn advance(
    fleet: &Fleet,
    target: &Target,
    inputs: &Inputs,
    ready_since: &mut ReadySince,
    now: Timestamp,
) -> Result<Option<Timestamp>, Error> {
    let pods = target.pods.find(&Lookup::Released);
    let released = pods.iter().filter_map(|pod| Some((pod, pod.release()?))).collect_vec();
    let cleared: HashSet<Arc<str>> = target.pacer.landings().iter().map(|landing| landing.pod.id.uid.clone()).collect();
    let siblings = successors::pods_of(target, inputs, released.iter().map(|(_, release)| &*release.deployment.uid));
    let available = siblings.values().flatten().filter(|pod| pod.is_available() && !cleared.contains(&pod.id.uid));
    *ready_since = available.map(|pod| (pod.id.uid.clone(), *ready_since.get(&pod.id.uid).unwrap_or(&now))).collect();

    let mut replaced = HashSet::new();
    let mut moments = Vec::new();
    let mut writes = Vec::new();
    for (pod, release) in released {
        let siblings = &siblings[&*release.deployment.uid];
        let ready_times =
            siblings.iter().filter_map(|pod| ready_since.get(&pod.id.uid).copied()).sorted().collect_vec();
        let deployment = inputs.deployments.get(&pod.id.key.sibling(&release.deployment.name));
        let deployment = deployment.filter(|found| *found.id.uid == *release.deployment.uid && !found.deleted);
        let (drain, machine) = drain_of(fleet, target, pod);
        let view = Released {
            since: release.since,
            needed: release.needed,
            is_ready: pod.ready,
            drain,
            budget_has_room: target.budgets_of(pod).iter().all(|budget| budget.state.room > 0),
            deployment: deployment.map(|deployment| Progress {
                may_overlap: deployment.strategy == Strategy::Surges
                    && !successors::opt_ins(target, pod, Some(&deployment)).contains(&false),
                replicas: deployment.workload.replicas,
                existing: count(siblings.iter().filter(|pod| pod.release().is_none())),
                available: count(ready_times.iter()),
                available_since: ready_times.iter().take(release.needed as usize).next_back().copied().unwrap_or(now),
                min_ready: deployment.min_ready,
                progress_deadline: deployment.progress_deadline,
            }),
        };
        match view.next(now) {
            Step::Wait(until) => moments.push(until),
            Step::Evict => drop(replaced.insert(pod.id.uid.clone())),
            Step::GiveBack(failure) => writes.push(give_back(target, machine, pod, release, failure, now)),
        }
    }
    target.pacer.clear_released(replaced);
    join_all(writes).await.into_iter().collect::<Result<(), _>>().map(|()| moments.into_iter().min())
}

/// This goes by what the pod's machine stores, since after a restart its drain is yet to ask.
fn drain_of(fleet: &Fleet, target: &Target, pod: &Pod) -> (DrainState, Option<FleetMachine>) {
    let Some(node) = pod.node.as_deref().and_then(|node| target.nodes.get(&Key::global(node))) else {
        return (DrainState::Over, None);
    };
    let mut machines = fleet
        .apis
        .iter()
        .flat_map(|api| api.machines_on(&node).into_iter().map(|machine| FleetMachine { api: api.clone(), machine }));
    let is_ours =
        |machine: &FleetMachine| !machine.backs_claim() && !machine.suspension().is_some_and(Suspension::is_disowned);
    let Some(machine) = machines.find(is_ours) else { return (DrainState::Unknown, None) };
    let is_draining = match machine.suspension() {
        None if machine.deleted || machine.observed().progress.stage == Stage::Vacating => true,
        None | Some(Suspension::Upstream) => {
            emptying::since(&*machine, &node).is_some() && emptying::evicts(target, pod, &node)
        }
        Some(_) => false,
    };
    (if is_draining { DrainState::Running } else { DrainState::Over }, Some(machine))
}

async fn give_back(
    target: &Target,
    machine: Option<FleetMachine>,
    pod: &Pod,
    release: &Release,
    failure: Option<Failure>,
    now: Timestamp,
) -> Result<(), Error> {
    match target.pods.patch_strategically(pod, give_back_patch(release, failure, now)).await {
        Err(error) if error.is_not_found() => {}
        outcome => drop(outcome?),
    }
    target.pacer.cancel(pod);
    if let Some((machine, why)) = machine.zip(failure) {
        let message = format!("Gave pod {} back to its ReplicaSet: {why}", pod.id.key);
        machine.api.context.events.warning(&machine, Reason::SuccessorNotReady, &message);
    }
    Ok(())
}
