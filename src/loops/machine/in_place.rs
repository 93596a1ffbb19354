//! A machine's part in an update in place: draining its node, waiting for the node's agent, and reopening the node.

use std::sync::Arc;

use engine::lifecycle::update::{self, Step, Update};
use engine::lifecycle::{self, Note, Stage};
use machinist::api::names::UPDATING_TO;
use machinist::cluster::Error;

use super::eviction::{DrainKind, DrainOptions};
use super::pass::Pass;
use super::steps::{self, Flow};
use super::{drain, node, observe};
use crate::fleet::deployment::MachineSet;
use crate::fleet::machine::{InPlaceUpdatable, UpdateStatus};

pub async fn step(pass: &mut Pass<'_>) -> Result<Option<Flow>, Error> {
    let machine = pass.machine.clone();
    let Some(updatable) = machine.updatable() else { return Ok(None) };
    let node = pass.node();
    let stage = pass.stage();
    let mut update = updatable.update(&pass.desired, node.as_deref());
    update.candidate = machine.rollout_role().is_update_candidate;
    if stage == Stage::Running && !update.selected {
        pass.annotate(UPDATING_TO, None).await?;
    }
    let is_concerned = update.candidate || node.is_some_and(|node| updatable.is_announced_on(&node));
    if !is_concerned && matches!(stage, Stage::Creating | Stage::Joining | Stage::Running) {
        return Ok(None);
    }
    update.arrived = has_arrived(pass);

    let step = update::next(&observe::machine_view(pass), &update, pass.now);
    if matches!(step, None | Some(Step::Common(lifecycle::Step::Wait(..)))) {
        node::sync(pass).await?;
        tell_agent(pass, updatable, &update).await?;
    }
    match step {
        None => Ok(None),
        Some(Step::Common(step)) => steps::apply(pass, step).await.map(Some),
        Some(Step::Drain { vm_is_down }) => drain_node(pass, updatable, vm_is_down).await.map(Some),
        Some(Step::Reopen) => reopen_node(pass, updatable, &update).await.map(|()| Some(Flow::Again)),
    }
}

fn newest_set(pass: &Pass) -> Option<Arc<dyn MachineSet>> {
    pass.api.deployments.as_ref()?.newest_set(&**pass.api.deployment_of(&*pass.machine)?)
}

/// Whether the machine is in the set that its update leads to.
fn has_arrived(pass: &Pass) -> bool {
    newest_set(pass).is_none_or(|newest| {
        // An update that machine-controller-manager began has no record of its set.
        let goal = pass.machine.annotation(UPDATING_TO).unwrap_or(newest.name());
        pass.machine.controller().is_some_and(|set| set.name == goal)
    })
}

async fn tell_agent(pass: &Pass<'_>, updatable: &dyn InPlaceUpdatable, update: &Update) -> Result<(), Error> {
    let status = match pass.stage() {
        Stage::Updating => UpdateStatus::Ready,
        Stage::Updated => UpdateStatus::Succeeded,
        Stage::UpdateFailed => UpdateStatus::Failed(update.failure()),
        Stage::Running if update.candidate => UpdateStatus::Candidate,
        _ => return Ok(()),
    };
    node::set_condition(pass, updatable.condition(status)).await
}

async fn drain_node(pass: &mut Pass<'_>, updatable: &dyn InPlaceUpdatable, vm_is_down: bool) -> Result<Flow, Error> {
    node::change(pass, |settings| settings.unschedulable = true).await?;
    node::set_condition(pass, updatable.condition(UpdateStatus::Draining)).await?;
    let options =
        DrainOptions { kind: DrainKind::Rollout, ..DrainOptions::new(pass, updatable.forces_drain(), vm_is_down) };
    if let Some(requeue) = drain::step_and_report(pass, &options).await? {
        return Ok(Flow::Stop(requeue));
    }
    // The set is recorded now, since the template may change again while the agent works.
    let goal = newest_set(pass);
    pass.annotate(UPDATING_TO, goal.as_ref().map(|set| set.name())).await?;
    node::set_condition(pass, updatable.condition(UpdateStatus::Drained)).await?;
    steps::enter(pass, Stage::Updating, Note::Updating).await.map(|()| Flow::Again)
}

async fn reopen_node(pass: &mut Pass<'_>, updatable: &dyn InPlaceUpdatable, update: &Update) -> Result<(), Error> {
    let stage = pass.stage();
    let has_succeeded = update.result == Some(Ok(()));
    // A cordon is someone else's if the update never came as far as the drain.
    let keeps_cordon =
        pass.desired.node.unschedulable || (stage == Stage::Running && !update.selected && !update.closed);
    node::change(pass, |settings| {
        *settings = updatable.without_marks(settings, has_succeeded);
        settings.unschedulable &= keeps_cordon;
    })
    .await?;

    let succeeded = updatable.condition(UpdateStatus::Succeeded);
    if has_succeeded {
        node::set_condition(pass, succeeded).await?;
    } else if stage != Stage::Updated {
        node::remove_condition(pass, succeeded.kind).await?;
    }
    if stage != Stage::Running {
        steps::enter(pass, Stage::Running, Note::Rejoined).await?;
    }
    Ok(())
}
