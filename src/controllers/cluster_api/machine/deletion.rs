//! Cluster API's order of deletion: a hook, the drain, the volumes, another hook, the VM, the bootstrap object, the Node.

use engine::Reason;
use engine::drain::Policy;
use engine::lifecycle::{self, MachineView, Note, Stage, Step, Trouble};
use engine::time::deadline;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::GoDuration;
use machinist::api::cluster_api::{Condition, Machine, Severity, names};
use machinist::api::condition::{DRAIN_BLOCKED, HELD};
use machinist::api::removal::DISCARD_LOCAL_VOLUMES;
use machinist::cluster::{Error, Requeue};

use super::conditions::{DRAINED, PRE_DRAIN, PRE_TERMINATE, VOLUMES_DETACHED};
use super::prepare::eventually;
use super::{blueprint, is_external};
use crate::controllers::cluster_api::workloads;
use crate::controllers::machine::{Emptying, Flow, Part, Pass, Terms, Wishes, drain_blocked};

impl Pass<'_, Machine> {
    pub(super) async fn retire(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        // Its hooks and conditions belong to the drain of a vacant Node too.
        let step = lifecycle::next(&MachineView { vacant: false, ..self.view(wishes) }, Timestamp::now());
        match step {
            Step::Delete => return self.delete_all(wishes).await,
            Step::Enter(Stage::Deleting, _) => return self.terminate(wishes).await,
            Step::Enter(Stage::Draining, _) | Step::Drain { .. } => {}
            Step::RemoveFinalizer => return self.delete_objects().await,
            // Holding it there must not pass the hook by.
            Step::Retry(Stage::Draining, trouble) => return self.stall(trouble).await,
            _ => return Ok(Flow::Common),
        }

        let outage = self.reach.trouble().cloned();
        if let Some(Trouble { message, .. }) = outage.as_ref().filter(|_| self.had_kept_volumes()) {
            let why = format!(
                "the VM is kept: it had local volumes when its cluster was last seen, and now {message}. \
                 To let them go, annotate the Machine {DISCARD_LOCAL_VOLUMES}=true."
            );
            return self.stall(Trouble::new(Reason::LocalVolume, why)).await;
        }
        let excluded = self.machine.annotation(names::EXCLUDE_DRAIN).is_some();
        if self.cluster_is_going().await? || (outage.is_some() && self.status.node_ref.is_none()) {
            return self.terminate(wishes).await;
        }
        if self.progress().stage != Stage::Draining && self.is_hooked(names::PRE_DRAIN_HOOK, PRE_DRAIN).await? {
            return Ok(Flow::Until(Requeue::OnChange));
        }
        let timeout = GoDuration::unless_zero(self.spec().node_drain_timeout.as_ref());
        let held_for = self.status.conditions.reason(HELD);
        let is_held_by_outage = outage.as_ref().is_some_and(|outage| held_for == Some(outage.reason.as_str()));
        let held_since = self.progress().held_since.filter(|_| is_held_by_outage);
        let due = held_since.zip(timeout).map(|(since, timeout)| deadline(since, timeout));
        let is_over = excluded
            || self.status.conditions.is(VOLUMES_DETACHED, "True")
            || due.is_some_and(|due| due <= Timestamp::now());
        match (outage, step) {
            (Some(_), _) if is_over => self.terminate(wishes).await,
            (Some(Trouble { reason: cause, message }), _) => {
                due.inspect(|&due| self.parent.wake_at(self.machine.key(), due));
                let remedy = format!("to go on without a drain, annotate the Machine {}", names::EXCLUDE_DRAIN);
                self.stall(Trouble::new(cause, format!("{message}; {remedy}"))).await
            }
            (None, Step::Drain { vm_is_down }) => self.empty(wishes, vm_is_down, excluded).await,
            (None, begin) => self.take(begin, wishes).await,
        }
    }

    /// Its pods have nowhere to go, and its API server may be gone already.
    async fn cluster_is_going(&self) -> Result<bool, Error> {
        let (management, cluster) = (self.management(), self.cluster());
        if blueprint(&self.machine).is_some_and(|blueprint| blueprint.joins_target) {
            return Ok(false);
        }
        match management.clusters.get(&cluster) {
            Some(cluster) => Ok(cluster.deleted),
            None if self.reach.trouble().is_none() || management.has_cluster(&cluster).await? => Ok(false),
            None => Ok(self.context.classes.secrets.refresh(&workloads::secret_of(&cluster)).await?.is_none()),
        }
    }

    /// Whether a hook holds the deletion up, which it then says.
    async fn is_hooked(&mut self, prefix: &str, kind: &str) -> Result<bool, Error> {
        let hooks: Vec<&str> =
            self.machine.annotations.keys().map(String::as_str).filter(|key| key.starts_with(prefix)).collect();
        if hooks.is_empty() {
            self.status.conditions.set(Condition::holds(kind));
            return Ok(false);
        }
        let message = format!("Waiting until these annotations are removed: {}", hooks.join(", "));
        self.status.conditions.set(Condition::fails(kind, Severity::Info, "WaitingExternalHook", &message));
        self.status.conditions.remove(HELD);
        self.save().await.map(|_| true)
    }

    /// A timeout ends the wait, and deletes no pod.
    async fn empty(&mut self, wishes: &Wishes, vm_is_down: bool, excluded: bool) -> Result<Flow, Error> {
        let Some((_, node)) = self.node() else { return Ok(Flow::Again) };
        let usual = Terms { deletes: false, ..self.terms(wishes, false, vm_is_down && !node.is("Ready")) };

        if !self.status.conditions.is(DRAINED, "True") {
            if !excluded {
                self.take_out_of_service().await?;
                let emptying = self.drain(&Terms { part: Part::Pods, ..usual }).await?;
                if let Some(next) = self.report_drain(emptying).await? {
                    return Ok(Flow::Until(next));
                }
                let message = format!("Drained node {}", node.name());
                self.context.events.normal(&self.machine, "SuccessfulDrainNode", &message);
            }
            self.status.conditions.set(Condition::holds(DRAINED));
            self.status.conditions.remove(DRAIN_BLOCKED);
        }

        if !self.status.conditions.is(VOLUMES_DETACHED, "True") {
            let mut emptying = self.await_volumes(usual).await?;
            if matches!(emptying, Emptying::Done) && !excluded {
                emptying = self.drain(&Terms { part: Part::Daemons, ..usual }).await?;
            }
            let waiting = match emptying {
                Emptying::Done => None,
                Emptying::Acted => Some((Requeue::NOW, None)),
                Emptying::Waiting(wait, look_again) => Some((Requeue::At(look_again), wait)),
            };
            if let Some((next, wait)) = waiting {
                self.status.conditions.put(DRAIN_BLOCKED, wait.as_ref().map(drain_blocked));
                let message = wait.map_or("DaemonSets' pods are ending".into(), |wait| wait.to_string());
                let condition = Condition::fails(VOLUMES_DETACHED, Severity::Info, "WaitingForVolumeDetach", &message);
                self.status.conditions.set(condition);
                return self.save().await.map(|_| Flow::Until(next));
            }
        }
        self.status.conditions.set(Condition::holds(VOLUMES_DETACHED));
        self.status.conditions.remove(DRAIN_BLOCKED);
        self.terminate(wishes).await
    }

    async fn await_volumes(&mut self, usual: Terms) -> Result<Emptying, Error> {
        if self.machine.annotation(names::EXCLUDE_VOLUMES).is_some() {
            return Ok(Emptying::Done);
        }
        let since = self.status.conditions.get(VOLUMES_DETACHED).and_then(Condition::since);
        let recorded = &mut self.status.deletion.get_or_insert_default().wait_for_node_volume_detach_start_time;
        let started = recorded.get_or_insert(Time(since.unwrap_or_else(Timestamp::now))).0;
        let policy = Policy::new(GoDuration::unless_zero(self.spec().node_volume_detach_timeout.as_ref()), None);
        self.drain(&Terms { part: Part::Volumes, policy, started, ..usual }).await
    }

    async fn terminate(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        self.abandon_drain();
        if self.is_hooked(names::PRE_TERMINATE_HOOK, PRE_TERMINATE).await? {
            return Ok(Flow::Until(Requeue::OnChange));
        }
        self.take(Step::Enter(Stage::Deleting, Note::DeletingVm), wishes).await
    }

    async fn delete_all(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        if !is_external(&self.machine)
            && let unfinished @ (Flow::Again | Flow::Until(_)) = self.delete_vm(wishes).await?
        {
            return Ok(unfinished);
        }
        if let waiting @ Flow::Until(_) = self.delete_objects().await? {
            return Ok(waiting);
        }
        if self.cluster_is_going().await? {
            return self.release().await.map(Flow::Until);
        }
        let now = Timestamp::now();
        let due = wishes.node_deletion_timeout.map_or(Timestamp::MAX, |timeout| self.progress().deadline(timeout, now));
        if self.reach.trouble().is_some() && self.status.node_ref.is_some() && now < due {
            return Ok(Flow::Until(Requeue::At(due)));
        }
        self.finish(wishes).await.map(Flow::Until)
    }

    /// One after the other. The common steps go on once both are gone.
    async fn delete_objects(&mut self) -> Result<Flow, Error> {
        let spec = self.spec();
        let infrastructure = is_external(&self.machine).then_some(&spec.infrastructure_ref);
        for reference in infrastructure.into_iter().chain(&spec.bootstrap.config_ref) {
            match self.own(reference).await? {
                None => {}
                Some(going) if going.object.metadata.deletion_timestamp.is_some() => {
                    return self.report(Stage::Deleting, &Note::DeletingVm).await.map(|()| eventually());
                }
                Some(external) => {
                    return self.management().externals.delete(&external).await.map(|()| Flow::Until(Requeue::NOW));
                }
            }
        }
        Ok(Flow::Common)
    }
}
