//! The edits that steer a rollout: the only writes of any command.

use std::collections::BTreeMap;

use engine::rollout::history;
use itertools::Itertools;
use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use machinist::api::crds::Api;
use machinist::api::labels::RESTARTED_AT;
use machinist::api::{MADE_FOR, cluster_api, gardener, karpenter};
use machinist::cluster::{Cluster, patch};
use serde_json::json;

use super::model::{CHANGE_CAUSE, Kind, Subject};
use super::rollout::{Pool, refused};
use super::{Error, Inspector};

pub enum Edit {
    Pause(bool),
    Restart,
    /// 0 is the revision before the newest.
    Undo {
        revision: u64,
        annotations: BTreeMap<String, String>,
    },
}

impl Inspector {
    /// Returns what was done. It goes through the `cluster` given.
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
