//! What one reconcile of a machine knows, and how it writes the machine.

use std::sync::Arc;

use engine::keep::Removal;
use engine::lifecycle::{DeletionGuard, Note, Progress, Stage, Trouble, VmView};
use jiff::Timestamp;
use machinist::api::names;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Requeue};
use serde_json::Value;

use super::{MachineLoop, observe, vm};
use crate::fleet::machine::{DesiredMachine, FoundVm, Machine, MachineReport};
use crate::fleet::{Connection, Context, Occupancy, ServedApi, Target};

pub struct Pass<'a> {
    pub machine_loop: &'a MachineLoop,
    pub api: &'a ServedApi,
    pub context: &'a Context,
    /// The latest version of the machine, which each write replaces.
    pub machine: Arc<dyn Machine>,
    pub connection: Connection,
    /// These two are read anew before each step.
    pub desired: DesiredMachine,
    pub now: Timestamp,
    /// What the infrastructure provider has said in this pass.
    pub vm: VmView,
    pub found_vm: Option<FoundVm>,
    /// What is still to be written to the status.
    pub report: MachineReport,
    pub deletion: DeletionFacts,
}

/// What a pass has found out about the machine's deletion.
pub struct DeletionFacts {
    pub guard: DeletionGuard,
    /// Why the machine goes, or would go.
    pub removal: Removal,
    pub cluster_is_deleted: bool,
    /// The drain has ended in this pass.
    pub is_drained: bool,
}

impl<'a> Pass<'a> {
    pub fn new(
        machine_loop: &'a MachineLoop,
        machine: Arc<dyn Machine>,
        connection: Connection,
        now: Timestamp,
    ) -> Self {
        Self {
            machine_loop,
            api: &machine_loop.api,
            context: &machine_loop.api.context,
            machine,
            connection,
            desired: DesiredMachine::default(),
            now,
            vm: VmView::Unasked,
            found_vm: None,
            report: MachineReport::default(),
            deletion: DeletionFacts {
                guard: DeletionGuard::NoDeployment,
                removal: Removal::Replacement,
                cluster_is_deleted: false,
                is_drained: false,
            },
        }
    }

    pub fn progress(&self) -> Progress {
        self.machine.observed().progress
    }

    pub fn stage(&self) -> Stage {
        self.progress().stage
    }

    pub fn has_finalizer(&self) -> bool {
        self.machine.has_finalizer(self.api.machine_kind.finalizer)
    }

    pub fn node_name(&self) -> Option<&str> {
        self.found_vm.as_ref().and_then(|vm| vm.node_name.as_deref()).or(self.machine.observed().node_name)
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.connection.target()?.nodes.of_vm(self.machine.observed().provider_id, self.node_name())
    }

    pub fn target_and_node(&self) -> Option<(&Arc<Target>, Arc<Node>)> {
        self.connection.target().zip(self.node())
    }

    pub fn occupancy(&self) -> Option<Occupancy> {
        Occupancy::of(&*self.machine, &self.connection, self.api.pool_consent(&*self.machine))
    }

    /// Has the machine reconciled again at this `moment`, whatever the pass ends with.
    pub fn trigger_at(&self, moment: Timestamp) {
        self.machine_loop.reconciler.trigger_at(self.machine.key(), moment);
    }

    pub fn warn(&self, reason: impl AsRef<str>, message: &str) {
        self.context.events.warning(&self.machine, reason, message);
    }

    pub async fn amend(&mut self, patch: Option<Value>) -> Result<(), Error> {
        self.machine = self.api.machines.amend(&self.machine, patch).await?;
        Ok(())
    }

    pub async fn annotate(&mut self, key: &str, value: Option<&str>) -> Result<(), Error> {
        self.machine = self.api.machines.annotate(&self.machine, key, value).await?;
        Ok(())
    }

    /// Writes the [`Self::report`] to the status, and returns whether that changed anything.
    pub async fn write_status(&mut self) -> Result<bool, Error> {
        if let Some(state) = self.report.driver_state.take_if(|_| !self.api.machine_kind.has_driver_state_field) {
            self.annotate(names::DRIVER_STATE, Some(&state)).await?;
        }
        let node = self.node();
        let patch = self.machine.status_patch(
            &self.report,
            node.as_deref(),
            observe::node_view(self, node.as_deref()),
            self.now,
        );
        let version = self.machine.id.version;
        self.machine = self.api.machines.amend_status(&self.machine, patch).await?;
        self.report = MachineReport::default();
        Ok(self.machine.id.version != version)
    }

    /// Says in the status what is wrong, and has the machine retried with backoff.
    pub async fn retry(&mut self, stage: Stage, trouble: Trouble) -> Result<Requeue, Error> {
        self.write_progress(stage, Note::Trouble(trouble)).await.map(|()| Requeue::Backoff)
    }

    /// Stores the `stage`, and says in the status what is going on.
    pub async fn write_progress(&mut self, stage: Stage, note: Note) -> Result<(), Error> {
        self.write_progress_from(self.progress(), stage, note).await
    }

    /// Like [`Self::write_progress`], as if the stored progress were `before`.
    pub async fn write_progress_from(&mut self, mut before: Progress, stage: Stage, note: Note) -> Result<(), Error> {
        if !matches!(note, Note::Draining(_)) {
            self.machine_loop.drains.suspend(self.machine.key());
        }
        // This comes before the write, since afterwards nothing says that there may be a token.
        if before.stage.needs_token() && !stage.needs_token() {
            vm::provider(self).revoke_join_credentials().await?;
        }
        // A hold for another reason is a new hold, so that no timeout counts the time of the last one.
        if self.machine.observed().hold.is_some_and(|hold| hold.reason != note.reason()) {
            before = before.advance(before.stage, false, self.now);
        }
        let reason = note.reason();
        let warning = match note.drain_wait() {
            Some(wait) => wait.needs_force().then(|| format!("Draining the node: {}", wait.advice())),
            None => note.is_failure().then(|| note.to_string()),
        };
        self.report.progress = Some((before.advance(stage, note.holds().is_some(), self.now), note));
        if self.write_status().await?
            && let Some(warning) = warning
        {
            self.warn(reason, &warning);
        }
        Ok(())
    }
}
