//! Carrying out the engine's drain.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::drain::{self, Budget, Drain, Outlook, Plan, PodView, Policy, Refusal, Wait};
use engine::lifecycle::{Note, Stage};
use engine::schedule::Shared;
use engine::time::after;
use futures::future::try_join_all;
use jiff::Timestamp;
use machinist::cluster::kinds::{self, Node, Pod, volume_names};
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Identity, Key, Lookup, Next};
use parking_lot::Mutex;

use super::pass::Pass;
use super::{MachineKind, Wishes};
use crate::controllers::Target;

/// Stands in for a pod's own grace period until the watch shows its eviction.
const USUAL_GRACE: Duration = Duration::from_secs(30);

/// Where a step of a drain has left it.
pub enum Emptying {
    Done,
    /// Pods were evicted or deleted, so it has to be planned again.
    Acted,
    Waiting(Option<Wait>, Timestamp),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaits {
    Pods,
    Volumes,
    Both,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    Evict,
    Leave,
    /// Wait until it has run to its end.
    Spare,
}

/// How a node is to be drained.
pub struct Terms {
    pub policy: Policy,
    pub started: Timestamp,
    pub force: bool,
    pub vm_is_down: bool,
    /// Whether force deletes the pods that are left, or lets them end with the node.
    pub deletes: bool,
    pub unattended: bool,
    pub awaits: Awaits,
    pub treat: fn(&Pod) -> Treatment,
}

#[derive(Clone)]
struct Attempt {
    at: Timestamp,
    namespace: Shared<str>,
    /// The pod's budgets as we knew them then.
    budgets: Vec<Identity>,
    refusal: Option<String>,
}

#[derive(Default)]
struct Memory {
    /// The last eviction of each pod, by its uid. Losing this costs one more request for each.
    attempts: HashMap<Arc<str>, Attempt>,
    /// `None` while the drain is not going on.
    outlook: Option<Outlook>,
}

/// What is remembered of each machine's drain.
#[derive(Default)]
pub struct Drains(Mutex<HashMap<Key, Memory>>);

impl Drains {
    pub fn forget(&self, machine: &Key) {
        self.0.lock().remove(machine);
    }

    pub fn suspend(&self, machine: &Key) {
        self.0.lock().entry(machine.clone()).and_modify(|memory| memory.outlook = None);
    }

    pub fn is_going_on(&self, machine: &Key) -> bool {
        self.0.lock().get(machine).is_some_and(|memory| memory.outlook.is_some())
    }

    pub fn outlooks(&self) -> Vec<(Key, Outlook)> {
        self.0.lock().iter().filter_map(|(key, memory)| Some((key.clone(), memory.outlook?))).collect()
    }

    /// The machines with a pod in this namespace that could not be evicted.
    pub fn blocked_in(&self, namespace: &str) -> Vec<Key> {
        let blocks = |attempt: &Attempt| attempt.refusal.is_some() && &*attempt.namespace == namespace;
        self.0
            .lock()
            .iter()
            .filter(|(_, memory)| memory.attempts.values().any(blocks))
            .map(|(key, _)| key.clone())
            .collect()
    }
}

impl<K: MachineKind> Pass<'_, K> {
    /// When to look again, or `None` once the drain is over.
    pub async fn report_drain(&mut self, emptying: Emptying) -> Result<Option<Next>, Error> {
        match emptying {
            Emptying::Done => Ok(None),
            Emptying::Acted => Ok(Some(Next::NOW)),
            Emptying::Waiting(wait, look_again) => {
                self.report(self.progress().stage, &Note::Draining(wait)).await.map(|()| Some(Next::At(look_again)))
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
        self.cordon(K::farewell).await?;
        let Some((target, node)) = self.node() else { return Ok(false) };
        let pods = target.live_pods_on(&node).await?;
        Ok(self.node().is_some_and(|(_, node)| is_vacant(&target, &node, &pods)))
    }

    pub fn abandon_drain(&self) {
        self.parent.drains.forget(self.machine.key());
    }

    /// The usual ones.
    pub fn terms(&self, wishes: &Wishes, force: bool, vm_is_down: bool) -> Terms {
        let defaults = &self.context.defaults;
        let timeout = wishes.drain_timeout.unwrap_or(defaults.drain_timeout);
        Terms {
            policy: Policy::new(timeout, wishes.max_evict_retries.or(defaults.max_evict_retries)),
            started: self.progress().clock_start(Timestamp::now()),
            force,
            vm_is_down,
            deletes: true,
            unattended: false,
            awaits: Awaits::Both,
            treat: K::treat,
        }
    }

    /// Takes the drain a step on. The caller has closed the Node to new pods.
    pub async fn drain(&self, terms: &Terms) -> Result<Emptying, Error> {
        let Some((target, mut node)) = self.node() else { return Ok(Emptying::Acted) };
        let target = &*target;
        let mut pods = target.pods_on(&node);
        let mut volumes = attached_volumes(terms, target, &node, &pods).await?;
        let mut plan = self.plan_drain(terms, target, &pods, &volumes);
        if !matches!(plan, Plan::Continue { .. }) {
            // The VM is next, and a cache may not show the last pod to arrive.
            pods = target.live_pods_on(&node).await?;
            node = target.nodes.get(&node.id.key).unwrap_or(node);
            volumes = attached_volumes(terms, target, &node, &pods).await?;
            plan = self.plan_drain(terms, target, &pods, &volumes);
        }

        let delete =
            async |chosen: &[usize]| try_join_all(chosen.iter().map(|&pod| self.force_out(target, &pods[pod]))).await;
        match plan {
            Plan::Done => Ok(Emptying::Done),
            Plan::Force { pods: chosen, why } => {
                let message =
                    format!("Forcing the drain with {} pods and {} volumes left: {why}", chosen.len(), volumes.len());
                self.announce_force(&message);
                delete(if terms.deletes { &chosen } else { &[] }).await.map(|_| Emptying::Done)
            }
            Plan::Continue { evict, delete: chosen, wait, look_again } if evict.is_empty() && chosen.is_empty() => {
                Ok(Emptying::Waiting(wait, look_again))
            }
            Plan::Continue { evict, delete: chosen, .. } => {
                for &pod in &chosen {
                    let message = format!("Deleting pod {} by force: maxEvictRetries is used up", pods[pod].id.key);
                    self.announce_force(&message);
                }
                delete(&chosen).await?;
                self.remember(chosen.iter().map(|&pod| (&*pods[pod], attempt(target, &pods[pod]))));
                let evictions = try_join_all(evict.iter().map(|&pod| try_to_evict(target, &pods[pod]))).await?;
                self.remember(evictions);
                Ok(Emptying::Acted)
            }
        }
    }

    /// A pod that may not be deleted does not stop a forced drain: it ends with its VM.
    async fn force_out(&self, target: &Target, pod: &Pod) -> Result<(), Error> {
        match target.pods.delete_now(pod).await {
            Err(error) if error.is_refusal() => {
                self.context.events.warning(&self.machine, "FailedDeletePod", &error.to_string());
            }
            outcome => outcome?,
        }
        Ok(())
    }

    fn announce_force(&self, message: &str) {
        METRICS.forced_drains.inc();
        self.context.events.warning(&self.machine, "DrainForced", message);
    }

    fn remember<'p>(&self, attempts: impl IntoIterator<Item = (&'p Pod, Attempt)>) {
        let attempts = attempts.into_iter().map(|(pod, attempt)| (pod.id.uid.clone(), attempt));
        self.parent.drains.0.lock().entry(self.machine.key().clone()).or_default().attempts.extend(attempts);
    }

    fn plan_drain(&self, terms: &Terms, target: &Target, pods: &[Arc<Pod>], volumes: &[String]) -> Plan {
        let Terms { started, force: force_requested, vm_is_down, unattended, .. } = *terms;
        // A volume has no budget to be overridden.
        let patient = self.context.defaults.never_force_drain && terms.awaits != Awaits::Volumes;
        let policy = if patient { Policy::NEVER_FORCE } else { terms.policy };
        let mut drains = self.parent.drains.0.lock();
        let Memory { attempts, outlook } = drains.entry(self.machine.key().clone()).or_default();
        attempts.retain(|uid, _| pods.iter().any(|pod| pod.id.uid == *uid));
        let treat = |pod| if terms.awaits == Awaits::Volumes { Treatment::Leave } else { (terms.treat)(pod) };
        let pods: Vec<PodView> =
            pods.iter().map(|pod| view(treat(pod), target, pod, attempts.get(&pod.id.uid))).collect();
        let now = Timestamp::now();
        let drain = Drain { policy, started, force_requested, vm_is_down, unattended, pods: &pods, volumes };
        let plan = drain::plan(&drain, now);
        *outlook = drain.outlook(&plan);
        plan
    }
}

pub(super) fn is_vacant(target: &Target, node: &Node, pods: &[Arc<Pod>]) -> bool {
    pods.iter().all(|pod| pod.belongs_to_node)
        && node.attached_volumes.is_empty()
        && target.attachments.find(&Lookup::OnNode(node.name().into())).is_empty()
}

pub fn budgets_of(target: &Target, pod: &Pod) -> Vec<Arc<kinds::Budget>> {
    let mut budgets = target.budgets.find(&Lookup::InNamespace(pod.id.key.namespace.clone()));
    budgets.retain(|budget| budget.covers(pod));
    budgets
}

/// What a drain would wait for if it came to this pod now.
pub fn foresee(target: &Target, pod: &Pod, treatment: Treatment) -> Option<Wait> {
    view(treatment, target, pod, None).foreseen(Timestamp::now())
}

fn view(treatment: Treatment, target: &Target, pod: &Pod, attempt: Option<&Attempt>) -> PodView {
    let budgets = budgets_of(target, pod);
    let accepted = attempt.filter(|attempt| attempt.refusal.is_none());
    let refusal = attempt.and_then(|attempt| {
        let outdated = attempt.budgets.iter().ne(budgets.iter().map(|budget| &budget.id));
        Some(Refusal { at: attempt.at, message: attempt.refusal.clone()?, outdated })
    });
    let budget = |budget: &Arc<kinds::Budget>| Budget {
        name: budget.id.key.to_string(),
        has_room: budget.has_room(),
        never_has_room: budget.never_has_room,
    };
    PodView {
        name: pod.id.key.to_string(),
        stays: pod.belongs_to_node || treatment == Treatment::Leave,
        spared: treatment == Treatment::Spare,
        created: pod.created,
        tolerates_cordon: pod.tolerates_cordon,
        ready: pod.ready,
        finished: pod.finished,
        ends_at: pod.ends_at.or(accepted.map(|attempt| after(attempt.at, USUAL_GRACE))),
        budgets: budgets.iter().map(budget).collect(),
        refusal,
    }
}

fn attempt(target: &Target, pod: &Pod) -> Attempt {
    let budgets = budgets_of(target, pod).iter().map(|budget| budget.id.clone()).collect();
    Attempt { at: Timestamp::now(), namespace: pod.id.key.namespace.clone(), budgets, refusal: None }
}

async fn try_to_evict<'p>(target: &Target, pod: &'p Pod) -> Result<(&'p Pod, Attempt), Error> {
    let attempt = attempt(target, pod);
    let refusal = match pod.evict(&target.cluster).await {
        Ok(()) => None,
        Err(error) if error.is_not_found() => None,
        Err(error) if !error.is_outage() => Some(error.cause().to_owned()),
        Err(error) => return Err(error),
    };
    Ok((pod, Attempt { refusal, ..attempt }))
}

/// The node's volumes, but for those of pods that are there and may stay. If such a pod must go, it is awaited itself.
async fn attached_volumes(
    terms: &Terms,
    target: &Target,
    node: &Node,
    pods: &[Arc<Pod>],
) -> Result<Vec<String>, Error> {
    if terms.awaits == Awaits::Pods {
        return Ok(Vec::new());
    }
    let attachments = target.attachments.find(&Lookup::OnNode(node.name().into()));
    let mut volumes: Vec<String> = attachments.iter().map(|attachment| attachment.volume.clone()).collect();
    volumes.extend(node.attached_volumes.iter().cloned());
    for pod in
        pods.iter().filter(|pod| pod.belongs_to_node || pod.tolerates_cordon || (terms.treat)(pod) == Treatment::Leave)
    {
        for claim in &pod.claims {
            if !volumes.is_empty() {
                let names = volume_names(&target.cluster, &pod.id.key.sibling(claim)).await?;
                volumes.retain(|volume| !names.contains(volume));
            }
        }
    }
    Ok(volumes)
}
