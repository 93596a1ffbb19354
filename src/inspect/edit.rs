//! `machinist rollout pause`, `resume`, `restart` and `undo`, which are the only writes of any command.

use std::collections::BTreeMap;

use engine::rollout::history;
use itertools::Itertools;
use jiff::Timestamp;
use kube::api::{DynamicObject, Patch, PatchParams};

use machinist::api::{MADE_FOR, names};
use machinist::cluster::{Cluster, patch};
use serde_json::{Value, json};

use super::rollout::{no_revisions, revisions};
use super::views::{CHANGE_CAUSE, DeploymentView, ProvisionerView};
use super::{Error, Inspector, Kind, Subject};

pub enum Edit {
    Pause,
    Resume,
    Restart,
    Undo {
        /// 0 stands for the revision before the newest.
        revision: u64,
        annotations: BTreeMap<String, String>,
    },
}

struct Planned {
    /// This is `None` if the object is as the edit would make it.
    patch: Option<Value>,
    /// The rest of a sentence that begins with the object's name.
    outcome: String,
}

impl Planned {
    fn patch(patch: Value, outcome: impl Into<String>) -> Self {
        Self { patch: Some(patch), outcome: outcome.into() }
    }

    fn nothing(outcome: impl Into<String>) -> Self {
        Self { patch: None, outcome: outcome.into() }
    }

    fn pause(pause: bool, is_paused: bool, patch: Value) -> Self {
        match (pause, is_paused) {
            (true, true) => Self::nothing("is paused already"),
            (true, false) => Self::patch(patch, "paused"),
            (false, true) => Self::patch(patch, "resumed"),
            (false, false) => Self::nothing("is not paused"),
        }
    }
}

/// Writes through the `cluster`, since the inspector's own client is read-only. Returns what was done.
pub async fn edit(inspector: &Inspector, cluster: &Cluster, object: &Subject, edit: Edit) -> Result<String, Error> {
    let Planned { patch, outcome } = if object.kind == Kind::Deployment {
        edit_deployment(&inspector.deployment(object)?, &edit)?
    } else {
        edit_provisioner(&inspector.provisioner(object)?, &edit)?
    };
    let Some(patch) = patch else { return Ok(outcome) };
    let key = &object.key;
    let served = object.api.and_then(|api| inspector.fleet.api(api)).ok_or_else(|| Error::gone(object))?;
    let of_deployments = served.deployments.as_ref().map(|caches| caches.deployments.resource());
    let resource = of_deployments.or(served.provisioners.as_ref().map(|pools| pools.resource()));
    let resource = resource.ok_or_else(|| Error::gone(object))?;
    let api = if key.namespace.is_empty() {
        kube::Api::<DynamicObject>::all_with(cluster.client(), resource)
    } else {
        kube::Api::namespaced_with(cluster.client(), &key.namespace, resource)
    };
    let params = PatchParams { field_manager: Some("machinist-rollout".into()), ..PatchParams::default() };
    cluster
        .write(|| format!("patch {} {key}", resource.kind), api.patch(&key.name, &params, &Patch::Merge(patch)))
        .await?;
    Ok(outcome)
}

fn edit_provisioner(view: &ProvisionerView, edit: &Edit) -> Result<Planned, Error> {
    match edit {
        Edit::Pause | Edit::Resume => {
            let pause = matches!(edit, Edit::Pause);
            let patch = json!({"metadata": {"annotations": {names::PAUSED: pause.then_some("true")}}});
            Ok(Planned::pause(pause, view.paused, patch))
        }
        _ if view.paused => Err(resume_first(&view.subject)),
        Edit::Restart => Ok(Planned::patch(view.provisioner.restart_patch(Timestamp::now()), "restarted")),
        Edit::Undo { .. } => Err(no_revisions(&view.subject)),
    }
}

fn edit_deployment(view: &DeploymentView, edit: &Edit) -> Result<Planned, Error> {
    let object = &view.subject;
    match edit {
        Edit::Pause | Edit::Resume => {
            let pause = matches!(edit, Edit::Pause);
            Ok(Planned::pause(pause, view.paused, json!({"spec": {"paused": pause.then_some(true)}})))
        }
        _ if view.paused => Err(resume_first(object)),
        _ if let Some(writer) = view.deployment.annotation(MADE_FOR) => {
            Err(Error::Refused(format!("{object} is written by {writer}, which would undo this: edit that instead")))
        }
        Edit::Restart => Ok(Planned::patch(view.deployment.restart_patch(Timestamp::now()), "restarted")),
        Edit::Undo { revision, annotations } => undo(view, *revision, annotations),
    }
}

fn resume_first(object: &Subject) -> Error {
    Error::Refused(format!("{object} is paused: run `machinist rollout resume` first"))
}

fn undo(deployment: &DeploymentView, revision: u64, annotations: &BTreeMap<String, String>) -> Result<Planned, Error> {
    let revisions = revisions(deployment);
    let mut numbers = revisions.iter().map(|each| each.revision).collect_vec();
    // An edit that no manager has seen has no revision yet, and is the one to undo.
    if !deployment.has_current {
        numbers.push(u64::MAX);
    }
    let target = history::rollback_target(revision, &numbers).and_then(|index| revisions.get(index));
    let Some(target) = target.filter(|target| !target.template.is_null()) else {
        let wanted = if revision == 0 { "earlier revision".into() } else { format!("revision {revision}") };
        return Err(Error::Refused(format!("{} has no {wanted}; see `machinist rollout history`", deployment.subject)));
    };
    let Some(template) = patch::between(&deployment.template, &target.template) else {
        return Ok(Planned::nothing(format!("has the template of revision {} already", target.revision)));
    };
    let mut all_annotations = json!({CHANGE_CAUSE: target.change_cause});
    json_patch::merge(&mut all_annotations, &json!(annotations));
    let patch = json!({"metadata": {"annotations": all_annotations}, "spec": {"template": template}});
    Ok(Planned::patch(patch, format!("rolled back to revision {}", target.revision)))
}
