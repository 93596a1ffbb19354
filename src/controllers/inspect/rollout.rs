//! Following a rollout, and the edits that steer one.

use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};

use super::model::{CHANGE_CAUSE, Deployment, Kind, Provisioner, Subject};
use super::{Error, Inspector};
use crate::api::crds::Api;
use crate::api::labels::RESTARTED_AT;
use crate::api::{MADE_FOR, cluster_api, gardener, karpenter};
use crate::cluster::{Cluster, patch};
use crate::engine::rollout::history;
use crate::engine::rollout::progress::State;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", content = "message")]
pub enum RolloutState {
    Waiting(String),
    Complete(String),
    Overdue(String),
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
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

pub enum Edit {
    Pause(bool),
    Restart,
    /// 0 is the revision before the newest.
    Undo {
        revision: u64,
        annotations: BTreeMap<String, String>,
    },
}

enum Pool {
    Deployment(Box<Deployment>),
    Provisioner(Provisioner),
}

fn refused<T>(why: String) -> Result<T, Error> {
    Err(Error::Refused(why))
}

impl Inspector {
    fn pool(&self, object: &Subject) -> Result<Pool, Error> {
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

    /// Returns what was done. It is the one write of any command, and goes through the `cluster` given.
    pub async fn edit(&self, cluster: &Cluster, object: &Subject, edit: Edit) -> Result<String, Error> {
        let pool = self.pool(object)?;
        let paused = match &pool {
            Pool::Deployment(deployment) => deployment.paused,
            Pool::Provisioner(provisioner) => provisioner.paused,
        };
        let (done, patch) = match (edit, &pool) {
            (Edit::Pause(pause), _) if pause == paused => {
                return Ok(if pause { "is paused already" } else { "is not paused" }.into());
            }
            (Edit::Pause(pause), _) => {
                let own = json!({"metadata": {"annotations": {karpenter::names::PAUSED: pause.then_some("true")}}});
                (
                    if pause { "paused" } else { "resumed" }.into(),
                    if object.kind == Kind::Provisioner {
                        own
                    } else {
                        json!({"spec": {"paused": pause.then_some(true)}})
                    },
                )
            }
            _ if paused => return refused(format!("{object} is paused: run `machinist rollout resume` first")),
            (_, Pool::Deployment(deployment)) if deployment.annotations.contains_key(MADE_FOR) => {
                return refused(format!(
                    "{object} is written by {}, which would undo this: edit that instead",
                    deployment.annotations[MADE_FOR]
                ));
            }
            (Edit::Restart, Pool::Deployment(deployment)) => ("restarted".into(), json!({"spec": deployment.restart})),
            (Edit::Restart, Pool::Provisioner(_)) => {
                ("restarted".into(), json!({"spec": {"annotations": {RESTARTED_AT: Timestamp::now()}}}))
            }
            (Edit::Undo { revision, annotations }, _) => {
                let (revisions, Pool::Deployment(deployment)) = (self.history(object)?, &pool) else {
                    return refused(format!("{object} has gone"));
                };
                // An edit that no manager has seen has no revision yet, and is the one to undo.
                let unseen = (!deployment.has_current).then_some(u64::MAX);
                let numbers = revisions.iter().map(|each| each.revision).chain(unseen).collect_vec();
                let Some(target) = history::rollback_target(revision, &numbers)
                    .and_then(|index| revisions.get(index))
                    .filter(|found| !found.template.is_null())
                else {
                    let wanted = if revision == 0 { "earlier revision".into() } else { format!("revision {revision}") };
                    return refused(format!("{object} has no {wanted}; see `machinist rollout history`"));
                };
                let Some(template) = patch::between(&deployment.template, &target.template) else {
                    return Ok(format!("has the template of revision {} already", target.revision));
                };
                let mut noted = json!({CHANGE_CAUSE: target.change_cause});
                json_patch::merge(&mut noted, &json!(annotations));
                (
                    format!("rolled back to revision {}", target.revision),
                    json!({"metadata": {"annotations": noted}, "spec": {"template": template}}),
                )
            }
        };
        let (resource, key) = (resource(object), &object.key);
        let api = match object.kind {
            Kind::Provisioner => kube::Api::<DynamicObject>::all_with(cluster.client(), &resource),
            _ => kube::Api::namespaced_with(cluster.client(), &key.namespace, &resource),
        };
        let params = PatchParams { field_manager: Some("machinist-rollout".into()), ..PatchParams::default() };
        cluster
            .write(|| format!("patch {} {key}", resource.kind), api.patch(&key.name, &params, &Patch::Merge(patch)))
            .await?;
        Ok(done)
    }
}

fn resource(object: &Subject) -> ApiResource {
    match object.api {
        Some(Api::Gardener) => ApiResource::erase::<gardener::MachineDeployment>(&()),
        Some(Api::ClusterApi) => ApiResource::erase::<cluster_api::MachineDeployment>(&()),
        _ => ApiResource::erase::<karpenter::Provisioner>(&()),
    }
}
