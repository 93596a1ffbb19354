//! `machinist rollout pause`, `resume`, `restart` and `undo`, which are the only writes of any command.

use std::collections::BTreeMap;

use engine::rollout::Strategy;
use engine::rollout::history;
use itertools::Itertools;
use jiff::Timestamp;
use kube::api::ApiResource;
use kube::api::{DynamicObject, Patch, PatchParams};
use machinist::cluster::Key;

use machinist::api::{MADE_FOR, names};
use machinist::cluster::{Cluster, patch};
use serde_json::{Value, json};

use super::rollout::{no_revisions, revisions};
use super::views::{CHANGE_CAUSE, DeploymentView, ProvisionerView};
use super::{Error, Inspector, Kind, Subject};
use crate::fleet::ServedApi;
use crate::fleet::machine::Machine;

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
    let Planned { patch, outcome } = match object.kind {
        Kind::Deployment => edit_deployment(&inspector.deployment(object)?, &edit)?,
        Kind::Provisioner | Kind::NodePool => edit_provisioner(&inspector.provisioner(object)?, &edit)?,
        _ => return restart_machine(inspector, cluster, object).await,
    };
    let Some(patch) = patch else { return Ok(outcome) };

    let served = object.api.and_then(|api| inspector.fleet.api(api)).ok_or_else(|| Error::gone(object))?;
    let of_deployments = served.deployments.as_ref().map(|caches| caches.deployments.resource());
    let resource = of_deployments.or(served.provisioners.as_ref().map(|pools| pools.resource()));
    write(cluster, resource.ok_or_else(|| Error::gone(object))?, &object.key, patch).await.map(|()| outcome)
}

async fn write(cluster: &Cluster, resource: &ApiResource, key: &Key, patch: Value) -> Result<(), Error> {
    let api = if key.namespace.is_empty() {
        kube::Api::<DynamicObject>::all_with(cluster.client(), resource)
    } else {
        kube::Api::namespaced_with(cluster.client(), &key.namespace, resource)
    };
    let params = PatchParams { field_manager: Some("machinist-rollout".into()), ..PatchParams::default() };
    cluster
        .write(|| format!("patch {} {key}", resource.kind), api.patch(&key.name, &params, &Patch::Merge(patch)))
        .await?;
    Ok(())
}

/// Annotates the machine that the `object` is or belongs to, unless nothing would replace it.
async fn restart_machine(inspector: &Inspector, cluster: &Cluster, object: &Subject) -> Result<String, Error> {
    let is_it = |api: &ServedApi, machine: &dyn Machine| match object.kind {
        Kind::Node => machine.observed().last_node_name == Some(&object.key.name) && !machine.backs_claim(),
        _ => Subject::new(Kind::Machine, api.api, machine.key()) == *object,
    };
    let all =
        inspector.fleet.apis.iter().flat_map(|api| api.machines.all().into_iter().map(move |machine| (api, machine)));
    let (api, machine) =
        all.filter(|(api, machine)| is_it(api, &**machine)).exactly_one().map_err(|mut found| match found.next() {
            None => Error::gone(object),
            Some(_) => Error::Refused(format!("{object} is the name of several machines' Nodes: name the machine")),
        })?;
    if machine.deleted {
        return Ok("is being deleted already".into());
    }
    let refuse = |why: &str| Err(Error::Refused(format!("{object} cannot be restarted: {why}")));
    let (pool, is_paused) = match (api.deployment_of(&*machine), api.provisioner_of(&*machine)) {
        _ if machine.suspension().is_some() => return refuse("it is paused, or another controller runs it"),
        (Some(deployment), _) => match deployment.spec() {
            Err(invalid) => return refuse(&format!("{}: {invalid}", deployment.title())),
            Ok(spec) if spec.strategy == Strategy::OnDelete => return refuse("under OnDelete, delete the Machine"),
            Ok(spec) => (Subject::new(Kind::Deployment, api.api, deployment.key()), spec.paused),
        },
        (None, Some(pool)) => (Subject::new(Kind::Provisioner, api.api, pool.key()), pool.is_marked(names::PAUSED)),
        (None, None) => return refuse("no deployment or pool has it, so nothing would replace it"),
    };
    if is_paused {
        return Err(resume_first(&pool));
    }
    let patch = json!({"metadata": {"uid": machine.id.uid, "annotations": {names::RESTART: "true"}}});
    write(cluster, api.machines.resource(), machine.key(), patch).await.map(|()| format!("will be replaced by {pool}"))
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
