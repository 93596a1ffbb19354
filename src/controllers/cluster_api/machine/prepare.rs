//! The steps before the common ones, for a Machine that is not being deleted, and the first of every pass.

use std::time::Duration;

use engine::Reason;
use engine::lifecycle::{NodeView, Note, Stage, Step, Trouble, VmView};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::cluster_api::{Blueprint, Machine, MachineSpec, names};
use machinist::cluster::{Error, Key, Requeue, patch};

use super::{blueprint, is_external};
use crate::controllers::cluster_api::Management;
use crate::controllers::cluster_api::metadata::Marks;
use crate::controllers::machine::{Flow, Pass, Wishes};

/// How often to look at a provider's object for which a watch should wake us, in case it may not.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

pub fn eventually() -> Flow {
    Flow::Until(Requeue::At(after(Timestamp::now(), LOOK_AGAIN)))
}

impl<'a> Pass<'a, Machine> {
    pub(super) fn management(&self) -> &'a Management {
        &self.parent.safeguard
    }

    /// A pass over a Machine without one ends before any own step.
    pub(super) fn spec(&self) -> MachineSpec {
        self.machine.spec.clone().unwrap_or_default()
    }

    pub(super) fn cluster(&self) -> Key {
        self.machine.key().sibling(&self.spec().cluster_name)
    }

    pub(super) async fn stall(&mut self, trouble: Trouble) -> Result<Flow, Error> {
        self.retry(self.progress().stage, trouble).await.map(Flow::Until)
    }

    /// Completes the Machine, and finds out what its providers say.
    pub(super) async fn prepare(&mut self) -> Result<Flow, Error> {
        let (management, before, cluster) = (self.management(), self.spec(), self.cluster());
        if let (Err(invalid), false) = (before.ensure_within("spec", &cluster.namespace), self.machine.deleted) {
            return self.stall(Trouble::new(Reason::InvalidSpec, invalid.to_string())).await;
        }
        let (mut marks, known) = (Marks::of(&self.machine), blueprint(&self.machine));
        match &known {
            _ if is_external(&self.machine) => {}
            Some(known) => marks.annotate(names::BLUEPRINT, Some(self.refreshed(known.clone(), &before).to_string())),
            None => match management.blueprint(&cluster, &before.infrastructure_ref).await {
                Ok(blueprint) => marks.annotate(names::BLUEPRINT, Some(blueprint.to_string())),
                Err(_) if self.machine.deleted && !self.may_have_vm() => {}
                Err(trouble) => return self.stall(trouble).await,
            },
        }
        let mut spec = before.clone();
        if !self.machine.deleted {
            spec.version = before.full_version().or(spec.version);
            marks.place(&cluster.name, management.cluster_as_owner(&cluster));
            if is_external(&self.machine) || spec.bootstrap.config_ref.is_some() {
                marks.hold(names::MACHINE_FINALIZER);
            }
        }
        let patch = patch::between(&Marks::of(&self.machine).beside(&before), &marks.beside(&spec));
        self.machine = self.parent.machines.amend(&self.machine, patch).await?;
        if known.is_none() && blueprint(&self.machine).is_some() {
            // Only now is it known where its Node is.
            return Ok(Flow::Until(Requeue::NOW));
        }
        self.follow_providers().await.map(|()| Flow::Again)
    }

    /// What goes on the Node changes in place.
    fn refreshed(&self, known: Blueprint, spec: &MachineSpec) -> Blueprint {
        let template = self.management().templates.get(&self.machine.key().sibling(&spec.infrastructure_ref.name));
        match template.as_ref().and_then(|template| template.spec.as_ref().ok()) {
            Some(spec) => {
                Blueprint { node_template: spec.template.spec.node_template.clone().unwrap_or_default(), ..known }
            }
            None => known,
        }
    }

    pub(super) async fn serve(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        let (view, spec) = (self.view(wishes), self.spec());
        let has_user_data = spec.bootstrap.config_ref.is_none() || spec.bootstrap.data_secret().is_some();
        let registered = self.node().is_some_and(|(_, node)| node.provider_id.is_some());
        let is_down = matches!(view.node, NodeView::Absent | NodeView::NotReady) && !is_external(&self.machine);
        match (view.progress.stage, &view.vm) {
            (Stage::Failed, _) => {
                self.report(Stage::Failed, &Note::Created).await.map(|()| Flow::Until(Requeue::OnChange))
            }
            (Stage::Creating, vm)
                if *vm == VmView::Unfinished && is_external(&self.machine)
                    || !has_user_data && !view.has_provider_id =>
            {
                self.report(Stage::Creating, &Note::Creating).await.map(|()| eventually())
            }
            _ if !view.verified => Ok(Flow::Common),
            // A Node need not be Ready for that: none is, until a control plane that waits for this has a network.
            (Stage::Joining, _) if registered => self.take(Step::Enter(Stage::Running, Note::Joined), wishes).await,
            (Stage::Running, VmView::Unasked) if is_down => self.take(Step::ObserveVm, wishes).await,
            (Stage::Running, VmView::Absent) if is_down => {
                self.fail("InvalidConfiguration", "The VM is gone.").await.map(|()| Flow::Again)
            }
            (Stage::Running, _) if is_down => {
                // Nothing announces that a VM has gone.
                self.parent.wake_at(self.machine.key(), view.progress.next_poll(Timestamp::now()));
                Ok(Flow::Common)
            }
            _ => Ok(Flow::Common),
        }
    }
}
