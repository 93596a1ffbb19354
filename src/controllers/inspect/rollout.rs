//! Following a rollout, and its history.

use engine::rollout::progress::State;
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::model::{Deployment, Kind, Provisioner, Subject};
use super::{Error, Inspector};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", content = "message")]
pub enum RolloutState {
    Waiting(String),
    Complete(String),
    Overdue(String),
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::struct_field_names, reason = "they are the names on the wire")]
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

pub(super) enum Pool {
    Deployment(Box<Deployment>),
    Provisioner(Provisioner),
}

pub(super) fn refused<T>(why: String) -> Result<T, Error> {
    Err(Error::Refused(why))
}

impl Inspector {
    pub(super) fn pool(&self, object: &Subject) -> Result<Pool, Error> {
        let found = match object.kind {
            Kind::Provisioner => {
                self.provisioners().into_iter().find(|found| found.subject == *object).map(Pool::Provisioner)
            }
            _ => self
                .deployments(&|key| *key == object.key)
                .into_iter()
                .find(|found| found.subject == *object)
                .map(|found| Pool::Deployment(found.into())),
        };
        found.ok_or_else(|| Error::Refused(format!("{object} has gone")))
    }

    pub fn rollout_state(&self, object: &Subject) -> Result<RolloutState, Error> {
        let done = RolloutState::Complete(format!("{object} successfully rolled out"));
        let waiting = |why: String| RolloutState::Waiting(format!("Waiting for {object} to roll out: {why}"));
        let deployment = match self.pool(object)? {
            Pool::Deployment(deployment) => deployment,
            Pool::Provisioner(Provisioner { machines, paused, .. }) => {
                let drifted = machines.iter().filter(|(_, drift)| drift.is_some()).count();
                let pause = if paused { ", and it is paused" } else { "" };
                return Ok(if drifted == 0 {
                    done
                } else {
                    waiting(format!("{drifted} of its machines are drifted{pause}"))
                });
            }
        };
        let (replicas, [all, updated, available]) = (deployment.replicas, deployment.counted);
        let failure = deployment.halt.clone().or(deployment.failure.clone().map(|(failure, _)| failure));
        let state = deployment.progress.map(|progress| progress.state);
        Ok(match state {
            _ if !deployment.is_observed => waiting(failure.unwrap_or("no manager has seen its last edit".into())),
            Some(State::Overdue) => RolloutState::Overdue(format!(
                "{object} has missed its progress deadline. {}",
                deployment.progress_message
            )),
            _ if deployment.counted == [replicas; 3]
                && deployment.has_current
                && !deployment.awaits_restart
                && deployment.sets.iter().all(|set| set.predates.is_none()) =>
            {
                done
            }
            _ => {
                let more = failure.or((state == Some(State::Paused)).then(|| "it is paused".into()));
                let more = more.map(|why| format!("; {why}")).unwrap_or_default();
                waiting(format!(
                    "{updated} of {replicas} up to date, {available} available, {} old{more}",
                    all.saturating_sub(updated)
                ))
            }
        })
    }

    /// The oldest first.
    pub fn history(&self, object: &Subject) -> Result<Vec<Revision>, Error> {
        let Pool::Deployment(deployment) = self.pool(object)? else {
            return refused(format!("{object} has no revisions: apply its earlier manifest"));
        };
        let sets = deployment.sets.iter().into_group_map_by(|set| &set.subject).into_values();
        let revisions = sets.map(|parts| Revision {
            revision: parts[0].revision,
            set: parts[0].subject.key.name.to_string(),
            created: parts[0].created,
            machines: parts.iter().map(|part| part.machines.len()).sum(),
            is_current: deployment.current().is_some_and(|current| current.subject == parts[0].subject),
            class: (deployment.source)(&parts[0].template).0.map(|class| class.name.to_string()),
            change_cause: parts[0].change_cause.clone(),
            template: parts[0].template.clone(),
        });
        Ok(revisions.sorted_by_key(|revision| (revision.revision, revision.created)).collect())
    }
}
