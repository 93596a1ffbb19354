//! Carrying out the engine's drain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::drain::{self, Continuation, Drain, Forced, Plan, PodView, Policy, Refusal, Wait};
use engine::heal::Tally;
use engine::keep::{Blocker, EvictionPreference, Removal};
use engine::lifecycle::{Note, Stage};
use engine::time::after;
use futures::future::try_join_all;
use jiff::Timestamp;
use machinist::api::labels::ZONE;
use machinist::api::removal::NO_LOAD_BALANCERS;
use machinist::cluster::kinds::{Node, Pod, volume_names};
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Lookup, Requeue};

use super::drain_memory::{Attempt, Memory};
use super::pass::Pass;
use super::{MachineKind, Safeguard, Wishes};
use crate::controllers::Target;

/// Stands in for a pod's own grace period until the watch shows its eviction.
const USUAL_GRACE: Duration = Duration::from_secs(30);
/// The priority of `system-cluster-critical`. No other class than the system's two may have as much.
const CRITICAL: i32 = 2_000_000_000;

/// Where a step of a drain has left it.
pub enum Emptying {
    Done,
    /// Pods were evicted or deleted, so it has to be planned again.
    Acted,
    Waiting(Option<Wait>, Timestamp),
}

/// Cluster API gives the parts of a drain timeouts and conditions of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    Pods,
    Volumes,
    Daemons,
}

impl Part {
    fn includes(self, pod: &Pod) -> bool {
        self == Self::Whole || self == if pod.belongs_to_node() { Self::Daemons } else { Self::Pods }
    }
}

/// How a node is to be drained.
#[derive(Clone, Copy)]
pub struct Terms {
    pub part: Part,
    pub policy: Policy,
    pub started: Timestamp,
    pub force: bool,
    pub vm_is_down: bool,
    /// A Node that has not been Ready for this long is dead.
    pub health_timeout: Option<Duration>,
    /// Whether force deletes the pods that are left, or lets them end with the node.
    pub deletes: bool,
}

/// A Node's pods and volumes at one moment, and the plan for them.
struct Look {
    pods: Vec<Arc<Pod>>,
    volumes: Vec<String>,
    plan: Plan,
}

impl<K: MachineKind> Pass<'_, K> {
    /// When to look again, or `None` once the drain is over.
    pub async fn report_drain(&mut self, emptying: Emptying) -> Result<Option<Requeue>, Error> {
        match emptying {
            Emptying::Done => Ok(None),
            Emptying::Acted => Ok(Some(Requeue::NOW)),
            Emptying::Waiting(wait, look_again) => {
                self.report(self.progress().stage, &Note::Draining(wait)).await.map(|()| Some(Requeue::At(look_again)))
            }
        }
    }

    /// After a failure the drain begins, and then meets and reports that failure itself.
    pub(super) async fn skip_or_begin_drain(&mut self, wishes: &Wishes) -> Result<(), Error> {
        let started = Instant::now();
        if !matches!(self.confirm_vacant().await, Ok(true)) {
            return self.enter(wishes, Stage::Draining, &Note::Draining(None)).await;
        }
        self.enter(wishes, Stage::Deleting, &Note::DeletingVm).await?;
        METRICS.drain_duration.observe(started.elapsed().as_secs_f64());
        Ok(())
    }

    async fn confirm_vacant(&self) -> Result<bool, Error> {
        self.take_out_of_service().await?;
        let Some((target, node)) = self.node() else { return Ok(false) };
        let pods = target.live_pods_on(&node).await?;
        Ok(self.is_vacant(&pods))
    }

    /// Whether a drain would find nothing to do on a Node with these `pods`.
    pub(super) fn is_vacant(&self, pods: &[Arc<Pod>]) -> bool {
        let Some((target, node)) = self.node() else { return false };
        pods.iter().all(|pod| pod.is_static())
            && node.attached_volumes.is_empty()
            && !target.attachments.any(&Lookup::OnNode(node.name().into()))
            && self.node_protection().is_none()
    }

    fn node_protection(&self) -> Option<Blocker> {
        let blockers = self.occupancy()?.blockers_among(&[], self.drain_removal());
        blockers.into_iter().find(|blocker| !blocker.is_local_volume())
    }

    fn drain_removal(&self) -> Removal {
        if self.machine.deleted { self.removal } else { Removal::Maintenance }
    }

    pub fn abandon_drain(&self) {
        self.parent.drains.forget(self.machine.key());
    }

    /// The usual ones.
    pub fn terms(&self, wishes: &Wishes, force: bool, vm_is_down: bool) -> Terms {
        let of_check = self.node().and_then(|(_, node)| self.parent.safeguard.health_timeout(&self.machine, &node));
        Terms {
            part: Part::Whole,
            policy: K::drain_policy(&self.machine, &self.context.defaults),
            started: self.progress().clock_start(Timestamp::now()),
            force,
            vm_is_down,
            health_timeout: of_check.or(wishes.health_times_out.then(|| self.health_timeout(wishes))),
            deletes: true,
        }
    }

    /// Takes the drain a step on. The caller has closed the Node to new pods.
    pub async fn drain(&self, terms: &Terms) -> Result<Emptying, Error> {
        let Some((target, node)) = self.node() else { return Ok(Emptying::Acted) };
        let target = &*target;
        let mut look = self.look(terms, target, &node, target.pods_on(&node)).await?;
        if !matches!(look.plan, Plan::Continue(_)) {
            // The VM is next, and a cache may not show the last pod to arrive.
            let pods = target.live_pods_on(&node).await?;
            look = self.look(terms, target, &target.nodes.get(&node.id.key).unwrap_or(node), pods).await?;
        }

        let Look { pods, volumes, plan } = look;
        match plan {
            Plan::Done => Ok(Emptying::Done),
            Plan::Force { pods: left, why } => {
                self.announce_force(&format!(
                    "Forcing the drain with {} pods and {} volumes left: {why}",
                    left.len(),
                    volumes.len()
                ));
                let doomed = left.iter().filter(|_| terms.deletes);
                try_join_all(doomed.map(|&pod| self.force_out(target, &pods[pod], Some(why)))).await?;
                Ok(Emptying::Done)
            }
            Plan::Continue(Continuation { evict, delete, wait, look_again }) => {
                if evict.is_empty() && delete.is_empty() {
                    return Ok(Emptying::Waiting(wait, look_again));
                }
                try_join_all(delete.iter().map(|&pod| self.delete_instead(target, &pods[pod]))).await?;
                try_join_all(evict.iter().map(|&pod| self.evict(target, &pods[pod]))).await?;
                Ok(Emptying::Acted)
            }
        }
    }

    async fn look(&self, terms: &Terms, target: &Target, node: &Node, mut pods: Vec<Arc<Pod>>) -> Result<Look, Error> {
        let awaits_volumes = matches!(terms.part, Part::Whole | Part::Volumes);
        let volumes = if awaits_volumes { attached_volumes(target, node, &pods).await? } else { Vec::new() };
        // A volume has no budget to be overridden.
        let is_patient = self.context.defaults.never_force_drain && terms.part != Part::Volumes;
        let blocker = self.node_protection().filter(|_| matches!(terms.part, Part::Whole | Part::Pods));
        let now = Timestamp::now();
        let plan = self.parent.drains.with(self.machine.key(), |memory| {
            memory.attempts.retain(|uid, _| pods.iter().any(|pod| pod.id.uid == *uid));
            pods.retain(|pod| terms.part.includes(pod));
            let views: Vec<PodView> = pods.iter().map(|pod| view(target, pod, memory)).collect();
            let unready_since = memory.unready_since(node, terms.started, now).and_then(|since| {
                // As in healing, the timeout does not run in an outage. A Node that was down before was given up knowingly.
                let is_halted = since >= terms.started && self.is_in_shared_outage(target, node);
                memory.last_shared_outage = is_halted.then_some(now).or(memory.last_shared_outage);
                (!is_halted).then(|| memory.last_shared_outage.map_or(since, |seen| seen.max(since)))
            });
            let drain = Drain {
                removal: self.drain_removal(),
                policy: if is_patient { Policy::NEVER_FORCE } else { terms.policy },
                started: terms.started,
                force_requested: terms.force,
                vm_is_down: terms.vm_is_down,
                dead_at: unready_since.and_then(|since| drain::dead_at(since, terms.health_timeout)),
                blocker: blocker.as_ref(),
                pods: &views,
                volumes: &volumes,
            };
            let plan = drain::plan(&drain, now);
            memory.outlook = drain.outlook(&plan);
            plan
        });
        Ok(Look { pods, volumes, plan })
    }

    /// Whether so many of the Nodes in service are down, in its zone or in all, that healing would stop.
    fn is_in_shared_outage(&self, target: &Target, node: &Node) -> bool {
        let nodes = target.nodes.all();
        let in_service = nodes.iter().filter(|other| other.label(NO_LOAD_BALANCERS).is_none());
        let judged = in_service.flat_map(|other| {
            let zone = other.label(ZONE).map(Some);
            zone.into_iter().chain([None]).map(|scope| (scope, !other.is("Ready")))
        });
        let tally: Tally<Option<&str>> = judged.collect();
        [node.label(ZONE), None].iter().any(|scope| tally.halts(scope, self.context.defaults.unhealthy_percent))
    }

    async fn evict(&self, target: &Target, pod: &Pod) -> Result<(), Error> {
        let attempt = attempt(target, pod);
        let refusal = match pod.evict(&target.cluster).await {
            Ok(()) => None,
            Err(error) if error.is_not_found() => None,
            Err(error) if !error.is_outage() => Some(error.cause().to_owned()),
            Err(error) => return Err(error),
        };
        self.parent.drains.with(self.machine.key(), |memory| memory.note(pod, Attempt { refusal, ..attempt }));
        Ok(())
    }

    async fn delete_instead(&self, target: &Target, pod: &Pod) -> Result<(), Error> {
        if !pod.belongs_to_node() {
            self.announce_force(&format!("Deleting pod {} by force: maxEvictRetries is used up", pod.id.key));
        }
        self.force_out(target, pod, None).await?;
        self.parent.drains.with(self.machine.key(), |memory| memory.note(pod, attempt(target, pod)));
        Ok(())
    }

    /// A pod that may not be deleted does not stop a forced drain: it ends with its VM.
    async fn force_out(&self, target: &Target, pod: &Pod, why: Option<Forced>) -> Result<(), Error> {
        // While its VM may run, the pod's object must stay, or a StatefulSet would start it a second time.
        let outcome = match why {
            Some(Forced::VmIsDown) => target.pods.delete_now(pod).await,
            _ if pod.ends_at.is_some() => Ok(()),
            _ => target.pods.delete_any_version(pod).await,
        };
        match outcome {
            Err(error) if error.is_refusal() => {
                self.context.events.warning(&self.machine, "FailedDeletePod", &error.to_string());
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn announce_force(&self, message: &str) {
        METRICS.forced_drains.inc();
        self.context.events.warning(&self.machine, "DrainForced", message);
    }
}

fn view(target: &Target, pod: &Pod, memory: &Memory) -> PodView {
    let attempt = memory.attempts.get(&pod.id.uid);
    let accepted = attempt.filter(|attempt| attempt.refusal.is_none());
    let refusal = attempt.and_then(|attempt| {
        let outdated = attempt.budgets.iter().ne(target.budgets_of(pod).iter().map(|budget| &budget.id));
        Some(Refusal { at: attempt.at, message: attempt.refusal.clone()?, outdated })
    });
    PodView {
        pod: target.weigh(pod),
        critical: pod.needs.priority >= CRITICAL,
        created: pod.created,
        tolerates_cordon: pod.tolerates_cordon,
        replaces_daemon: memory.replaces_daemon(pod),
        ends_at: pod.ends_at.or(accepted.map(|attempt| after(attempt.at, USUAL_GRACE))),
        refusal,
    }
}

fn attempt(target: &Target, pod: &Pod) -> Attempt {
    let budgets = target.budgets_of(pod).iter().map(|budget| budget.id.clone()).collect();
    Attempt { at: Timestamp::now(), namespace: pod.id.key.namespace.clone(), budgets, refusal: None }
}

/// The node's volumes, but for those of pods that are there and may stay. If such a pod must go, it is awaited itself.
async fn attached_volumes(target: &Target, node: &Node, pods: &[Arc<Pod>]) -> Result<Vec<String>, Error> {
    let attachments = target.attachments.find(&Lookup::OnNode(node.name().into()));
    let mut volumes: Vec<String> = attachments.iter().map(|attachment| attachment.volume.clone()).collect();
    volumes.extend(node.attached_volumes.iter().cloned());
    let may_stay = |pod: &&Arc<Pod>| {
        pod.belongs_to_node()
            || pod.tolerates_cordon
            || pod.eviction_preference == EvictionPreference::Skip
            || drain::is_abandoned(pod.ends_at, Timestamp::now())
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
