//! One step of a drain: observing a node's pods and volumes, and applying what `engine::drain` decides.

use std::sync::Arc;
use std::time::Duration;

use engine::drain::{self, Continuation, Drain, Forced, Plan, PodView, Policy, Refusal, Wait};
use engine::heal::Tally;
use engine::keep::{Blocker, Removal};
use engine::lifecycle::deletion::DrainPhase;
use engine::time::after;
use futures::future::{join_all, try_join_all};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::ZONE;
use machinist::api::removal::NO_LOAD_BALANCERS;
use machinist::cluster::kinds::{Node, Pod, volume_names};
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Key, Lookup};

use super::drain_memory::{Attempt, DrainMemory};
use super::pass::Pass;
use super::remediation;
use crate::fleet::pacer::{Answer, Request};
use crate::fleet::snapshot::would_return;
use crate::fleet::{Target, emptying, health, successors};

/// An evicted pod is expected to end within this time, until the watch shows its own grace period.
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct DrainOptions {
    pub phase: DrainPhase,
    pub policy: Policy,
    pub started: Timestamp,
    pub force: bool,
    pub vm_is_down: bool,
    /// A Node that has not been Ready for this long is dead.
    pub health_timeout: Option<Duration>,
    /// Force deletes the pods that are left. Otherwise it lets them end with their node.
    pub deletes_pods: bool,
    pub kind: DrainKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DrainKind {
    /// A user or a failure has chosen the moment, so no pod waits for room.
    Immediate,
    /// A pod waits for room for as long as the rollout may bring some.
    Rollout,
    /// The machine is not deleted yet, and stays if a pod has no room.
    BeforeDeletion,
}

impl DrainOptions {
    /// Returns the options for a drain as a whole.
    pub fn new(pass: &Pass, force: bool, vm_is_down: bool) -> Self {
        let of_health_check = pass.node().and_then(|node| health::ready_timeout(pass.api, &*pass.machine, &node));
        Self {
            phase: DrainPhase::Whole,
            policy: pass.desired.drain.policy,
            started: pass.progress().clock_start(pass.now),
            force,
            vm_is_down,
            health_timeout: of_health_check.or(remediation::health_timeout(pass)),
            deletes_pods: true,
            kind: DrainKind::Immediate,
        }
    }

    fn includes(&self, target: &Target, pod: &Pod, node: &Node) -> bool {
        match self.phase {
            _ if self.kind == DrainKind::BeforeDeletion => emptying::evicts(target, pod, node),
            DrainPhase::Whole => true,
            DrainPhase::Pods => !pod.belongs_to_node(),
            DrainPhase::Volumes => false,
            DrainPhase::DaemonPods => pod.belongs_to_node(),
        }
    }
}

pub enum DrainOutcome {
    Done,
    /// Pods were evicted or deleted, so the drain has to be planned again.
    Acted,
    /// The drain waits, at most until this time.
    Waiting(Option<Wait>, Timestamp),
}

/// A Node's pods and volumes at one moment, and the plan for them.
struct Planned {
    pods: Vec<Arc<Pod>>,
    volumes: usize,
    plan: Plan,
}

/// Takes the drain one step on. The caller has closed the Node to new pods.
pub async fn step(pass: &Pass<'_>, options: &DrainOptions) -> Result<DrainOutcome, Error> {
    let Some((target, node)) = pass.target_and_node() else { return Ok(DrainOutcome::Acted) };
    if target.drain_rules.get().is_some_and(|rules| rules.selects_namespaces()) {
        target.inputs().await?;
    }
    let mut planned = plan(pass, options, target, &node, target.pods_on(&node)).await?;
    if !matches!(planned.plan, Plan::Continue(_)) {
        // The VM would be deleted next, and a cache may not show the last pod to have arrived.
        let pods = target.live_pods_on(&node).await?;
        planned = plan(pass, options, target, &target.nodes.get(&node.id.key).unwrap_or(node), pods).await?;
    }
    let Planned { pods, volumes, plan } = planned;
    let wanted = if let Plan::Continue(next) = &plan { &next.evict[..] } else { &[] };
    let answer = clear_evictions(pass, options, wanted.iter().map(|&pod| pods[pod].clone()).collect());
    match plan {
        Plan::Done => Ok(DrainOutcome::Done),
        Plan::Force { pods: left, why } => {
            announce_force(
                pass,
                &format!("Forcing the drain with {} pods and {volumes} volumes left: {why}", left.len()),
            );
            if options.deletes_pods {
                try_join_all(left.iter().map(|&pod| delete(pass, target, &pods[pod], Some(why)))).await?;
            }
            Ok(DrainOutcome::Done)
        }
        Plan::Continue(Continuation { delete, wait, requeue_at, .. })
            if answer.evict.is_empty() && delete.is_empty() =>
        {
            Ok(DrainOutcome::Waiting(wait.or(answer.wait), requeue_at))
        }
        Plan::Continue(next) => {
            try_join_all(next.delete.iter().map(|&pod| delete_instead_of_evicting(pass, target, &pods[pod]))).await?;
            // No eviction is cut short, since a pod that was cleared is expected to have a successor until it has failed.
            let evictions = answer.evict.iter().map(|pod| evict(pass, target, pod, &answer.without_room));
            join_all(evictions.collect_vec()).await.into_iter().collect::<Result<(), _>>()?;
            Ok(DrainOutcome::Acted)
        }
    }
}

/// Returns which of the `wanted` pods may be evicted now. In a voluntary drain, one that comes back needs room first,
/// and a released one its successor.
fn clear_evictions(pass: &Pass, options: &DrainOptions, wanted: Vec<Arc<Pod>>) -> Answer {
    let Some((target, node)) = pass.target_and_node() else { return Answer::default() };
    // The pods of a Node that is down are of no use there.
    let is_paced = options.kind != DrainKind::Immediate && node.is("Ready");
    let (mut pods, mut others): (Vec<_>, Vec<_>) =
        wanted.into_iter().partition(|pod| is_paced && (would_return(pod) || pod.release().is_some()));
    let mut without_room = Vec::new();
    let may_be_forced = !pods.is_empty() && !pass.context.settings.defaults.never_force_drain;
    match options.policy.waits_for_room_until(options.started).filter(|_| may_be_forced) {
        Some(end) if pass.now < end => pass.trigger_at(end),
        Some(_) => {
            without_room = pods.iter().map(|pod| pod.id.key.clone()).collect();
            others.append(&mut pods);
        }
        None => {}
    }
    let request = Request {
        machine: (pass.api.api, pass.machine.key().clone()),
        is_rollout: options.kind == DrainKind::Rollout,
        started: options.started,
        pods,
    };
    let mut answer = target.pacer.ask(&node.id.key.name, request, pass.now);
    answer.evict.extend(others);
    answer.without_room.extend(without_room);
    answer
}

/// Returns the annotation on the Node or the Machine that forbids the drain.
pub fn node_protection(pass: &Pass) -> Option<Blocker> {
    pass.occupancy()?.blockers_among(&[], removal(pass)).into_iter().find(|blocker| !blocker.is_local_volume())
}

fn removal(pass: &Pass) -> Removal {
    if pass.machine.deleted { pass.deletion.removal } else { Removal::Maintenance }
}

async fn plan(
    pass: &Pass<'_>,
    options: &DrainOptions,
    target: &Target,
    node: &Node,
    mut pods: Vec<Arc<Pod>>,
) -> Result<Planned, Error> {
    let defaults = &pass.context.settings.defaults;
    let now = pass.now;
    let awaits_volumes = matches!(options.phase, DrainPhase::Whole | DrainPhase::Volumes);
    let volumes = if awaits_volumes { attached_volumes(target, node, &pods, now).await? } else { Vec::new() };
    // `--never-force-drain` protects disruption budgets, and a timeout for volumes overrides none.
    let never_forces = defaults.never_force_drain && options.phase != DrainPhase::Volumes;
    let blocker = node_protection(pass).filter(|_| matches!(options.phase, DrainPhase::Whole | DrainPhase::Pods));
    let plan = pass.machine_loop.drains.with(pass.machine.key(), |memory| {
        memory.attempts.retain(|uid, _| pods.iter().any(|pod| pod.id.uid == *uid));
        pods.retain(|pod| options.includes(target, pod, node));
        let views: Vec<PodView> = pods.iter().map(|pod| pod_view(target, pod, options.kind, memory)).collect();
        let is_outage_shared = || is_in_shared_outage(target, node, defaults.unhealthy_percent);
        let unready_since = memory.unready_since(node, options.started, is_outage_shared, now);
        let drain = Drain {
            removal: removal(pass),
            policy: if never_forces { Policy::NEVER_FORCE } else { options.policy },
            started: options.started,
            force_requested: options.force,
            vm_is_down: options.vm_is_down,
            dead_at: unready_since.and_then(|since| drain::dead_at(since, options.health_timeout)),
            blocker: blocker.as_ref(),
            pods: &views,
            volumes: &volumes,
        };
        let plan = drain::plan(&drain, now);
        memory.status = drain.status(&plan);
        plan
    });
    Ok(Planned { pods, volumes: volumes.len(), plan })
}

fn pod_view(target: &Target, pod: &Pod, kind: DrainKind, memory: &DrainMemory) -> PodView {
    let attempt = memory.attempts.get(&pod.id.uid);
    let accepted = attempt.filter(|attempt| attempt.refusal.is_none());
    let refusal = attempt.and_then(|attempt| {
        let outdated = attempt.budgets.iter().ne(target.budgets_of(pod).iter().map(|budget| &budget.id));
        Some(Refusal { at: attempt.at, message: attempt.refusal.clone()?, outdated })
    });
    PodView {
        pod: if kind == DrainKind::Immediate {
            target.eviction_view(pod)
        } else {
            successors::eviction_view(target, pod)
        },
        critical: pod.is_critical(),
        order: target.drain_order(pod),
        grace_period: pod.grace_period(),
        created: pod.created,
        tolerates_cordon: pod.tolerates_cordon,
        replaces_daemon: memory.replaces_daemon(pod),
        ends_at: pod.ends_at.or(accepted.map(|attempt| after(attempt.at, DEFAULT_GRACE_PERIOD))),
        refusal,
    }
}

/// Whether so many of the Nodes in service are down, in this `node`'s zone or in all, that healing would stop.
fn is_in_shared_outage(target: &Target, node: &Node, unhealthy_percent: u32) -> bool {
    let nodes = target.nodes.all();
    let in_service = nodes.iter().filter(|other| other.label(NO_LOAD_BALANCERS).is_none());
    // Each Node counts for its zone, and for `None`, which stands for the whole cluster.
    let by_zone = in_service
        .flat_map(|other| other.label(ZONE).map(Some).into_iter().chain([None]).map(|zone| (zone, !other.is("Ready"))));
    let tally: Tally<Option<&str>> = by_zone.collect();
    [node.label(ZONE), None].iter().any(|zone| tally.halts(zone, unhealthy_percent))
}

/// Returns the node's volumes, except those of pods that may stay. If such a pod has to go, it is awaited itself.
async fn attached_volumes(
    target: &Target,
    node: &Node,
    pods: &[Arc<Pod>],
    now: Timestamp,
) -> Result<Vec<String>, Error> {
    let attachments = target.attachments.find(&Lookup::OnNode(node.name().into()));
    let mut volumes: Vec<String> = attachments.iter().map(|attachment| attachment.volume.clone()).collect();
    volumes.extend(node.attached_volumes.iter().cloned());
    let may_stay = |pod: &&Arc<Pod>| {
        pod.belongs_to_node() || pod.tolerates_cordon || target.skips(pod) || drain::is_abandoned(pod.ends_at, now)
    };
    for pod in pods.iter().filter(may_stay) {
        for claim in &pod.claims {
            if !volumes.is_empty() {
                let names = volume_names(&target.cluster, &pod.id.key.sibling(&claim.name)).await?;
                volumes.retain(|volume| !names.contains(volume));
            }
        }
    }
    Ok(volumes)
}

fn attempt(target: &Target, pod: &Pod, now: Timestamp) -> Attempt {
    let budgets = target.budgets_of(pod).iter().map(|budget| budget.id.clone()).collect();
    Attempt { at: now, namespace: pod.id.key.namespace.clone(), budgets, refusal: None }
}

async fn evict(pass: &Pass<'_>, target: &Target, pod: &Pod, without_room: &[Key]) -> Result<(), Error> {
    let mut attempt = attempt(target, pod, pass.now);
    let outcome = pod.evict(&target.cluster).await;
    if outcome.is_err() {
        target.pacer.cancel(pod);
    } else if without_room.contains(&pod.id.key) {
        let message = format!(
            "Evicted pod {}, which has to wait for a node: none has room for it, and the rollout cannot wait for more",
            pod.id.key
        );
        pass.warn("EvictedWithoutRoom", &message);
    }
    match outcome {
        Ok(()) => pass.api.adapter.report_eviction(&*pass.machine, pod, false),
        Err(error) if error.is_outage() => return Err(error),
        Err(error) if !error.is_not_found() => attempt.refusal = Some(error.cause().to_owned()),
        Err(_) => {}
    }
    pass.machine_loop.drains.with(pass.machine.key(), |memory| memory.record(pod, attempt));
    Ok(())
}

async fn delete_instead_of_evicting(pass: &Pass<'_>, target: &Target, pod: &Pod) -> Result<(), Error> {
    if !pod.belongs_to_node() {
        let is_timed = pass.desired.drain.policy.ends_pods_in_time;
        let why = if is_timed { "it has to end within terminationGracePeriod" } else { "maxEvictRetries is used up" };
        announce_force(pass, &format!("Deleting pod {} by force: {why}", pod.id.key));
        pass.api.adapter.report_eviction(&*pass.machine, pod, true);
    }
    delete(pass, target, pod, None).await?;
    pass.machine_loop.drains.with(pass.machine.key(), |memory| memory.record(pod, attempt(target, pod, pass.now)));
    Ok(())
}

/// A pod whose deletion is refused does not stop a forced drain, since it ends with its VM anyway.
async fn delete(pass: &Pass<'_>, target: &Target, pod: &Pod, why: Option<Forced>) -> Result<(), Error> {
    // While the VM may be running, the pod keeps its grace period, or a StatefulSet would start it a second time.
    let outcome = match why {
        Some(Forced::VmIsDown) => target.pods.delete_now(pod).await,
        _ if pod.ends_at.is_some() => Ok(()),
        _ => target.pods.delete_any_version(pod).await,
    };
    match outcome {
        Err(error) if error.is_refusal() => {
            pass.warn("FailedDeletePod", &error.to_string());
            Ok(())
        }
        outcome => outcome,
    }
}

fn announce_force(pass: &Pass, message: &str) {
    METRICS.forced_drains.inc();
    pass.warn("DrainForced", message);
}
