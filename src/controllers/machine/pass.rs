//! One pass over one machine: take the engine's steps until one says to wait.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::drain::Wait;
use engine::keep::Removal;
use engine::lifecycle::{
    self, DeletionGuard, Health, MachineView, NodeView, Note, Progress, Stage, Step, Trouble, VmView,
};
use engine::time::between;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{Condition, Conditions, DRAIN_BLOCKED, HELD};
use machinist::cloud::protocol::Vm;
use machinist::cluster::kinds::Node;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Key, Requeue, Stored};

use super::{MachineKind, MachineLoop, Role, Safeguard, Wishes};
use crate::controllers::{Context, Reach, Target};

/// Far more than any pass needs. Something that undoes our writes, such as a CRD that drops a field, would need no end.
const MOST_STEPS: u32 = 64;

/// How a pass goes on after an API's own steps.
pub enum Flow {
    /// With the next of the common steps.
    Common,
    /// From the top: something has changed.
    Again,
    Until(Requeue),
}

/// For the APIs with Kubernetes' usual conditions.
pub fn report_obstacles(conditions: &mut Conditions, progress: Progress, note: &Note) {
    let held = note.holds().map(|trouble| Condition::new(HELD, "True", note.reason().as_str(), &trouble.message));
    conditions.put(HELD, held.map(|held| Condition { last_transition_time: progress.held_since.map(Time), ..held }));
    conditions.put(DRAIN_BLOCKED, note.drain_wait().map(drain_blocked));
}

pub fn drain_blocked(wait: &Wait) -> Condition {
    Condition::new(DRAIN_BLOCKED, "True", wait.reason().as_str(), &wait.advice())
}

pub struct Pass<'a, K: MachineKind> {
    pub parent: &'a MachineLoop<K>,
    pub context: &'a Context,
    pub machine: Arc<Stored<K>>,
    /// The status to be, which collects what the driver says until it is saved.
    pub status: K::Status,
    pub answer: VmView,
    pub vm: Option<Vm>,
    pub reach: Reach,
    /// How many it has taken.
    pub steps: u32,
    /// For the annotation that holds it, until that is written.
    pub(super) driver_state: Option<String>,
    pub(super) guard: DeletionGuard,
    /// Why it goes, or would.
    pub(super) removal: Removal,
}

impl<'a, K: MachineKind> Pass<'a, K> {
    pub async fn reconcile(parent: &'a MachineLoop<K>, key: &Key) -> Result<Requeue, Error> {
        let Some(machine) = parent.machines.get(key) else {
            parent.drains.forget(key);
            parent.healer.forget(key);
            parent.tokens.forget(key);
            return Ok(Requeue::OnChange);
        };
        let reach = parent.safeguard.serves(&machine).then(|| parent.safeguard.reach(&machine));
        let Some(reach) = reach.filter(|reach| !matches!(reach, Reach::Connecting)) else {
            parent.drains.suspend(key);
            return Ok(Requeue::OnChange);
        };
        let status = machine.status.clone();
        let mut pass = Self {
            parent,
            context: &parent.context,
            machine,
            status,
            answer: VmView::Unasked,
            vm: None,
            reach,
            steps: 0,
            driver_state: None,
            guard: DeletionGuard::None,
            removal: Removal::Replacement,
        };
        match pass.take_steps().await {
            Err(error) if error.is_permanent() => pass.retry(pass.progress().stage, error.into()).await,
            Err(error) if error.is_outage() && pass.progress().stage.is_ailing() => {
                parent.healer.interrupt();
                Err(error)
            }
            outcome => outcome,
        }
    }

    async fn take_steps(&mut self) -> Result<Requeue, Error> {
        if self.machine.deleted {
            Box::pin(self.trace_deletion()).await?;
        }
        Box::pin(self.record_volume_pins()).await?;
        while self.steps < MOST_STEPS {
            let wishes = match K::wishes(&self.machine) {
                Ok(wishes) => wishes,
                Err(invalid) => {
                    let trouble = Trouble::new(Reason::InvalidSpec, invalid.to_string());
                    return self.retry(self.progress().stage, trouble).await.map(|_| Requeue::OnChange);
                }
            };
            let flow = match Box::pin(K::own_steps(self, &wishes)).await? {
                Flow::Common => self.take(lifecycle::next(&self.view(&wishes), Timestamp::now()), &wishes).await?,
                own => own,
            };
            if let Flow::Until(next) = flow {
                return Box::pin(self.watch_for_lost_volumes(&wishes)).await.map(|()| next);
            }
            self.steps += 1;
        }
        tracing::warn!("the machine does not keep what is written to it");
        Ok(Requeue::Backoff)
    }

    /// A whole fleet may be waiting to write its Nodes, so the rarer and larger steps take room only when they run.
    pub async fn take(&mut self, step: Step, wishes: &Wishes) -> Result<Flow, Error> {
        match step {
            Step::Idle => return Ok(Flow::Until(Requeue::OnChange)),
            Step::AddFinalizer { if_class_works } => Box::pin(self.protect(wishes, if_class_works)).await?,
            Step::ObserveVm => Box::pin(self.ask(wishes)).await?,
            Step::Create => Box::pin(self.create(wishes)).await?,
            Step::RecordVm => self.record_vm(wishes).await?,
            Step::Enter(stage, note) => self.enter(wishes, stage, &note).await?,
            Step::RestartClock(note) => {
                let anew = Progress { since: None, held_since: None, ..self.progress() };
                self.record(anew, anew.stage, &note).await?;
            }
            Step::Remediate { why, retire } => {
                return Box::pin(self.condemn(wishes, why, retire)).await.map(Flow::Until);
            }
            Step::SyncNode(until) => {
                self.tend_node(wishes).await?;
                return self.save().await.map(|_| Flow::Until(Requeue::earliest(until)));
            }
            Step::Wait(note, until) => {
                if self.progress().stage != Stage::Creating {
                    self.tend_node(wishes).await?;
                }
                return self.report(self.progress().stage, &note).await.map(|()| Flow::Until(Requeue::At(until)));
            }
            Step::Retry(stage, trouble) => return self.retry(stage, trouble).await.map(Flow::Until),
            Step::Drain { vm_is_down } => {
                self.take_out_of_service().await?;
                let terms = self.terms(wishes, wishes.force_deletion, vm_is_down);
                let emptying = Box::pin(self.drain(&terms)).await?;
                if let Some(next) = self.report_drain(emptying).await? {
                    return Ok(Flow::Until(next));
                }
                self.enter(wishes, Stage::Deleting, &Note::DeletingVm).await?;
            }
            Step::ConfirmVacant => Box::pin(self.skip_or_begin_drain(wishes)).await?,
            Step::Delete => match Box::pin(self.delete_vm(wishes)).await? {
                Flow::Common => return Box::pin(self.finish(wishes)).await.map(Flow::Until),
                unfinished => return Ok(unfinished),
            },
            Step::RemoveFinalizer => return self.release().await.map(Flow::Until),
        }
        Ok(Flow::Again)
    }

    pub fn role(&self) -> Role {
        self.parent.safeguard.role(&self.machine)
    }

    pub async fn annotate(&mut self, key: &str, value: Option<&str>) -> Result<(), Error> {
        self.machine = self.parent.machines.annotate(&self.machine, key, value).await?;
        Ok(())
    }

    pub fn view(&self, wishes: &Wishes) -> MachineView {
        let (record, verified, node) = (K::record(&self.machine), self.verified_vm(), self.node());
        MachineView {
            deleted: self.machine.deleted,
            protected: self.machine.has_finalizer(K::FINALIZER),
            has_provider_id: record.provider_id.is_some(),
            may_have_vm: self.may_have_vm(),
            failing: record.failing,
            verified: verified.is_some() || record.external,
            adopted: verified.is_some_and(|vm| vm.adopted),
            force_deletion: wishes.force_deletion,
            guard: self.guard.clone(),
            was_kept: record.held_for == Some(Reason::Protected.as_str()),
            local_volume: self.machine.deleted.then(|| self.kept_volume()).flatten(),
            progress: record.progress,
            creation_timeout: if K::HEALS {
                wishes.creation_timeout.unwrap_or(self.context.defaults.creation_timeout)
            } else {
                Duration::MAX
            },
            node: self.node_view(node.as_ref().map(|(_, node)| &**node)),
            vacant: self.machine.deleted && node.is_some_and(|(target, node)| self.is_vacant(&target.pods_on(&node))),
            health: if K::HEALS { self.health(wishes) } else { Health::default() },
            vm: self.answer.clone(),
        }
    }

    fn node_view(&self, node: Option<&Node>) -> NodeView {
        match self.reach.view(node) {
            NodeView::Usable { .. } if node.is_some_and(|node| K::is_unfinished(&self.machine, node)) => {
                NodeView::Uninitialized
            }
            view => view,
        }
    }

    pub fn progress(&self) -> Progress {
        K::record(&self.machine).progress
    }

    pub fn node_name(&self) -> Option<&str> {
        let fresh = self.vm.as_ref().map(|vm| vm.node_name.as_str()).filter(|name| !name.is_empty());
        fresh.or(K::record(&self.machine).node_name)
    }

    pub fn node(&self) -> Option<(Arc<Target>, Arc<Node>)> {
        let target = self.reach.target()?;
        let node = target.nodes.of_vm(K::record(&self.machine).provider_id, self.node_name())?;
        Some((target, node))
    }

    async fn protect(&mut self, wishes: &Wishes, if_class_works: bool) -> Result<(), Error> {
        if if_class_works && let Err(trouble) = self.context.classes.check(&wishes.class).await {
            self.answer = VmView::Trouble(trouble);
            return Ok(());
        }
        self.machine = self.parent.machines.set_finalizer(&self.machine, K::FINALIZER, true).await?;
        Ok(())
    }

    pub async fn enter(&mut self, wishes: &Wishes, stage: Stage, note: &Note) -> Result<(), Error> {
        if matches!(stage, Stage::Joining | Stage::Running) {
            self.tend_node(wishes).await?;
        }
        if stage == Stage::Deleting && Box::pin(self.finds_local_volume()).await? {
            return Ok(());
        }
        let before = self.progress();
        self.report(stage, note).await?;
        let now = Timestamp::now();
        match (before.stage, stage) {
            (Stage::Joining, Stage::Running) => {
                METRICS.join_duration.observe(between(self.machine.created, now).as_secs_f64());
            }
            (Stage::Draining, Stage::Deleting) => {
                METRICS.drain_duration.observe(between(before.clock_start(now), now).as_secs_f64());
            }
            _ => {}
        }
        Ok(())
    }

    pub async fn retry(&mut self, stage: Stage, trouble: Trouble) -> Result<Requeue, Error> {
        self.report(stage, &Note::Trouble(trouble)).await.map(|()| Requeue::Backoff)
    }

    pub async fn report(&mut self, stage: Stage, note: &Note) -> Result<(), Error> {
        self.record(self.progress(), stage, note).await
    }

    async fn record(&mut self, before: Progress, stage: Stage, note: &Note) -> Result<(), Error> {
        let now = Timestamp::now();
        if !matches!(note, Note::Draining(_)) {
            self.parent.drains.suspend(self.machine.key());
        }
        // First, since afterwards nothing says that there may be a token.
        if before.stage.needs_token()
            && !stage.needs_token()
            && !K::record(&self.machine).external
            && let Some(target) = self.reach.target()
        {
            Box::pin(self.parent.tokens.revoke(&target.cluster, &self.machine.id)).await?;
        }
        // A hold for another cause is a new hold, so that no timeout counts the time of the last one.
        let is_held_anew = K::record(&self.machine).held_for.is_some_and(|reason| reason != note.reason().as_str());
        let before = if is_held_anew { before.advance(before.stage, false, now) } else { before };
        K::report_progress(
            &self.machine,
            &mut self.status,
            before.advance(stage, note.holds().is_some(), now),
            note,
            now,
        );
        let warning = match note.drain_wait() {
            Some(wait) => wait.needs_force().then(|| format!("Draining the node: {}", wait.advice())),
            None => note.is_failure().then(|| note.to_string()),
        };
        if let (true, Some(warning)) = (self.save().await?, warning) {
            self.context.events.warning(&self.machine, note.reason().as_str(), &warning);
        }
        Ok(())
    }

    /// Whether there was anything new to write.
    pub async fn save(&mut self) -> Result<bool, Error> {
        if let (Some(key), Some(state)) = (K::STATE_ANNOTATION, self.driver_state.take()) {
            self.annotate(key, Some(&state)).await?;
        }
        let (before, node) = (self.machine.id.version, self.node().map(|(_, node)| node));
        let view = self.node_view(node.as_deref());
        K::report_node(&self.machine, &mut self.status, node.as_deref(), view);
        self.machine = self.parent.machines.set_status(&self.machine, &self.status).await?;
        self.status = self.machine.status.clone();
        Ok(self.machine.id.version != before)
    }

    /// For once the VM is gone.
    pub async fn finish(&mut self, wishes: &Wishes) -> Result<Requeue, Error> {
        let now = Timestamp::now();
        let given_up =
            wishes.node_deletion_timeout.is_some_and(|timeout| self.progress().deadline(timeout, now) <= now);
        match self.delete_node().await {
            Err(error) if given_up => {
                self.context.events.warning(&self.machine, "FailedDeleteNode", &error.to_string());
            }
            // Holding the machine would stop the clock.
            Err(error) if wishes.node_deletion_timeout.is_some() && error.is_permanent() => {
                return Ok(Requeue::Backoff);
            }
            outcome => outcome?,
        }
        self.release().await
    }

    pub async fn release(&mut self) -> Result<Requeue, Error> {
        self.parent.machines.set_finalizer(&self.machine, K::FINALIZER, false).await?;
        tracing::info!("the machine is gone");
        Ok(Requeue::OnChange)
    }
}
