//! Choosing an instance type and a zone for a Machine that a user has written by hand.

use std::collections::HashMap;
use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::{NodeView, Note, Progress, Stage, Trouble};
use engine::schedule::{self, Needs, Place, Problem, Resources, Shared};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::names;
use machinist::api::state::Launch;
use machinist::cloud::catalogue::NotReady;
use machinist::cluster::{Error, Key};
use serde_json::json;

use crate::fleet::machine::Provisioned;
use crate::fleet::machine::{Machine, MachineReport};
use crate::fleet::pool::{ResolvedPool, adoptees, launch_usage, usage};
use crate::fleet::{Fleet, ServedApi};

/// The usage of each Provisioner that has been counted so far, with the launches that were chosen since.
type Usages = HashMap<Key, Resources>;

/// Returns whether some machines are left without a launch.
pub async fn choose_launches(fleet: &Fleet, api: &ServedApi, now: Timestamp) -> Result<bool, Error> {
    let mut machines = api.machines.all();
    machines.retain(|machine| machine.awaits_launch());
    machines.sort_by_key(|machine| (machine.created, machine.key().clone()));
    let mut usages = Usages::new();
    let mut some_are_left = false;
    for machine in &machines {
        // Thousands may be stuck as they were, with nothing to write and so nothing else to await.
        tokio::task::yield_now().await;
        let Some(provisioned) = machine.provisioned() else { continue };
        let written = match choose(fleet, api, &**machine, provisioned, &mut usages, now) {
            Ok((launch, labels)) => {
                let written = write_launch(api, &**machine, &launch, &labels).await;
                if let Some(used) =
                    provisioned.provisioner().and_then(|key| usages.get_mut(&key)).filter(|_| written.is_ok())
                {
                    used.add(&launch_usage(&launch));
                }
                written
            }
            Err(not_ready) => {
                some_are_left = true;
                let Some(trouble) = not_ready.trouble() else { continue };
                report(api, machine, trouble, now).await
            }
        };
        match written {
            Err(error) if error.is_permanent() => {
                api.context.events.warning(machine, "FailedUpdate", &error.to_string());
            }
            outcome => outcome?,
        }
    }
    Ok(some_are_left)
}

fn choose(
    fleet: &Fleet,
    api: &ServedApi,
    machine: &dyn Machine,
    provisioned: &dyn Provisioned,
    usages: &mut Usages,
    now: Timestamp,
) -> Result<(Launch, Labels), NotReady> {
    let (class, requests) = provisioned.request().map_err(NotReady::Broken)?;
    let spec = provisioned.node_spec().map_err(Clone::clone)?;
    let mut resolved = ResolvedPool::new(api, api.context.catalogues.get(&class, now)?, &spec, &Labels::new());
    // A machine that came with its VM needs no more capacity. Any other is held to the limits of the Provisioner it
    // names.
    if machine.observed().provider_id.is_none() {
        resolved.exclude_unavailable(&api.context, now);
        resolved.spend_reservations(fleet);
        if let Some(provisioner) = api.provisioner_of(machine)
            && let Some(limits) = provisioner.spec().ok().and_then(|spec| spec.limits)
        {
            let used = usages.entry(provisioner.key().clone()).or_insert_with_key(|key| {
                usage(&[api.machines_of_provisioner(key), adoptees(fleet, api, &*provisioner)].concat())
            });
            resolved.limit(&limits, used);
        }
        api.context.catalogues.ensure_fresh_quotas(&resolved.catalogue);
    } else {
        resolved.pool.quotas.clear();
    }

    let pod = schedule::Pod {
        needs: Shared::new(Needs { requests, ..Needs::default() }),
        labels: Shared::default(),
        place: Place::Wanted,
    };
    let plan = schedule::plan(&Problem { pods: vec![pod], pools: vec![resolved.pool.clone()], ..Problem::default() });
    if let Some(chosen) = plan.launches.first() {
        return Ok(resolved.record(chosen));
    }
    let why = resolved
        .pool
        .contradiction()
        .unwrap_or_else(|| plan.unschedulable.iter().flat_map(|pods| &pods.obstacles).join(""));
    Err(NotReady::Broken(Trouble::new(Reason::Unsatisfiable, format!("spec.requirements and spec.resources: {why}"))))
}

async fn write_launch(api: &ServedApi, machine: &dyn Machine, launch: &Launch, labels: &Labels) -> Result<(), Error> {
    let added = labels.keys().filter(|key| !machine.labels.contains_key(*key)).collect_vec();
    let annotations = json!({names::LAUNCH: json!(launch).to_string(), names::CHOSEN_LABELS: json!(added).to_string()});
    api.machines.patch(machine, json!({"metadata": {"labels": labels, "annotations": annotations}})).await.map(drop)
}

/// The machine loop leaves a machine without a launch alone, so its status is written here.
async fn report(api: &ServedApi, machine: &Arc<dyn Machine>, trouble: &Trouble, now: Timestamp) -> Result<(), Error> {
    api.context.events.warning(machine, trouble.reason, &trouble.message);
    let progress = Progress { stage: Stage::Creating, since: Some(machine.created), held_since: Some(machine.created) };
    let report =
        MachineReport { progress: Some((progress, Note::Trouble(trouble.clone()))), ..MachineReport::default() };
    api.machines.amend_status(machine, machine.status_patch(&report, None, NodeView::Absent, now)).await.map(drop)
}
