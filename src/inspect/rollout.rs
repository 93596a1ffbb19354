//! `machinist rollout status` and `history`.

use engine::lifecycle::Stage;
use engine::rollout::progress::State;
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::views::{DeploymentView, ProvisionerView};
use super::{Error, Inspector, Kind, Subject};
use crate::fleet::deployment::StatusCounts;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", content = "message")]
pub enum RolloutState {
    Waiting(String),
    Complete(String),
    Overdue(String),
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::struct_field_names, reason = "the JSON output has these names")]
pub struct Revision {
    pub revision: u64,
    pub set: String,
    pub created: Timestamp,
    pub machines: usize,
    pub is_current: bool,
    pub class: Option<String>,
    pub change_cause: Option<String>,
    pub template: Value,
}

pub fn rollout_state(inspector: &Inspector, object: &Subject) -> Result<RolloutState, Error> {
    let wait = if matches!(object.kind, Kind::Provisioner | Kind::NodePool) {
        provisioner_wait(&inspector.provisioner(object)?)
    } else {
        let deployment = inspector.deployment(object)?;
        let status = &deployment.status;
        if status.is_current && status.progress.is_some_and(|progress| progress.state == State::Overdue) {
            return Ok(RolloutState::Overdue(format!(
                "{object} has missed its progress deadline. {}",
                status.progress_message
            )));
        }
        deployment_wait(&deployment)
    };
    Ok(match wait {
        Some(why) => RolloutState::Waiting(format!("Waiting for {object} to roll out: {why}")),
        None => RolloutState::Complete(format!("{object} successfully rolled out")),
    })
}

fn provisioner_wait(provisioner: &ProvisionerView) -> Option<String> {
    let drifted = provisioner.drifted().count();
    let pause = if provisioner.paused { ", and it is paused" } else { "" };
    // This command reads no Node, so it goes by the machines' own stages.
    let running =
        engine::count(provisioner.machines().filter(|machine| !machine.deleted && machine.stage == Stage::Running));
    if drifted > 0 {
        Some(format!("{drifted} of its machines are drifted{pause}"))
    } else if let Some(why) = provisioner.broken_by() {
        // Nothing can be said of drift meanwhile.
        Some(why.into())
    } else {
        let replicas = provisioner.replicas.filter(|replicas| *replicas != running)?;
        Some(format!("{running} of its {replicas} replicas are running"))
    }
}

fn deployment_wait(deployment: &DeploymentView) -> Option<String> {
    let DeploymentView { status, replicas, .. } = deployment;
    let failure = deployment.halt.as_deref().or(status.failure.as_ref().map(|(failure, _)| failure.as_str()));
    if !status.is_current {
        return Some(failure.unwrap_or("no manager has seen its last edit").into());
    }
    let StatusCounts { replicas: all, updated, available, .. } = status.counts;
    let is_complete = [all, updated, available] == [*replicas; 3]
        && deployment.has_current
        && !deployment.awaits_restart
        && deployment.sets.iter().all(|set| set.predates.is_none() && !set.is_restarted);
    if is_complete {
        return None;
    }
    let is_paused = status.progress.is_some_and(|progress| progress.state == State::Paused);
    let cause = failure.or(is_paused.then_some("it is paused")).map(|why| format!("; {why}")).unwrap_or_default();
    Some(format!(
        "{updated} of {replicas} up to date, {available} available, {} old{cause}",
        all.saturating_sub(updated)
    ))
}

/// Returns a deployment's revisions, the oldest first.
pub fn history(inspector: &Inspector, object: &Subject) -> Result<Vec<Revision>, Error> {
    if matches!(object.kind, Kind::Provisioner | Kind::NodePool) {
        return Err(no_revisions(object));
    }
    Ok(revisions(&inspector.deployment(object)?))
}

pub(super) fn no_revisions(provisioner: &Subject) -> Error {
    Error::Refused(format!("{provisioner} has no revisions: apply its earlier manifest"))
}

pub(super) fn revisions(deployment: &DeploymentView) -> Vec<Revision> {
    let sets = deployment.sets.iter().into_group_map_by(|part| &part.subject).into_values();
    let revisions = sets.map(|parts| {
        let set = parts[0];
        Revision {
            revision: set.revision,
            set: set.subject.key.name.to_string(),
            created: set.created,
            machines: parts.iter().map(|part| part.machines.len()).sum(),
            is_current: deployment.current().is_some_and(|current| current.subject == set.subject),
            class: deployment.class_of(&set.template).map(|class| class.name.to_string()),
            change_cause: set.change_cause.clone(),
            template: set.template.clone(),
        }
    });
    revisions.sorted_by_key(|revision| (revision.revision, revision.created)).collect()
}
