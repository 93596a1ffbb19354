//! The drain of a deleted machine: as a whole, in phases, or not at all if its node is vacant. A voluntary removal may
//! also empty the node first.

use std::sync::Arc;
use std::time::Instant;

use engine::Reason;
use engine::drain::{Policy, Wait};
use engine::lifecycle::deletion::DrainPhase;
use engine::lifecycle::{Note, Stage};
use machinist::api::state::DeletedBy;
use machinist::cluster::kinds::Pod;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Lookup, Requeue};

use super::eviction::{self, DrainKind, DrainOptions, DrainOutcome};
use super::node;
use super::pass::Pass;
use super::steps::{self, Flow};
use crate::fleet::emptying;
use crate::fleet::machine::DrainPhases;

pub async fn for_deletion(pass: &mut Pass<'_>, vm_is_down: bool) -> Result<Flow, Error> {
    let requeue = if let Some(phases) = pass.desired.drain.phases {
        in_phases(pass, phases, vm_is_down).await?
    } else {
        node::take_out_of_service(pass).await?;
        let options =
            DrainOptions { kind: kind(pass), ..DrainOptions::new(pass, pass.desired.force_deletion, vm_is_down) };
        step_and_report(pass, &options).await?
    };
    pass.deletion.is_drained = requeue.is_none();
    Ok(requeue.map_or(Flow::Again, Flow::Stop))
}

/// A drain waits for no room once the user has deleted the machine's deployment or pool.
fn kind(pass: &Pass) -> DrainKind {
    let Pass { api, machine, .. } = pass;
    let is_voluntary = match machine.state().deleted_by {
        Some(DeletedBy::Rollout) => api.deployment_of(&**machine).is_some_and(|deployment| !deployment.deleted),
        Some(DeletedBy::Schedule) => api.provisioner_of(&**machine).is_some_and(|pool| !pool.deleted),
        _ => false,
    };
    if is_voluntary { DrainKind::Rollout } else { DrainKind::Immediate }
}

/// Evicts the pods of a machine that a move or the autoscaler deletes once it has none. The machine goes on running, so
/// its status says nothing of this, and no timeout forces anything.
pub async fn before_deletion(pass: &Pass<'_>) -> Result<(), Error> {
    let Some((target, node)) = pass.target_and_node() else { return Ok(()) };
    let Some(started) = emptying::since(&*pass.machine, &node) else { return Ok(()) };
    if emptying::pods_left(target, &node).is_empty() {
        return Ok(());
    }
    let options = DrainOptions {
        phase: DrainPhase::Pods,
        policy: Policy::NEVER_FORCE,
        started,
        force: false,
        vm_is_down: false,
        health_timeout: None,
        deletes_pods: false,
        kind: DrainKind::BeforeDeletion,
    };
    match eviction::step(pass, &options).await? {
        DrainOutcome::Done => {}
        DrainOutcome::Acted => pass.trigger_at(pass.now),
        DrainOutcome::Waiting(wait, until) => {
            pass.trigger_at(until);
            if let Some(wait) = wait.filter(Wait::needs_force) {
                pass.warn(Reason::DrainBlocked, &format!("Draining the node: {}", wait.advice()));
            }
        }
    }
    Ok(())
}

/// Takes the drain one step on, and says in the status what it waits for. Returns `None` once the drain is over.
pub async fn step_and_report(pass: &mut Pass<'_>, options: &DrainOptions) -> Result<Option<Requeue>, Error> {
    match eviction::step(pass, options).await? {
        DrainOutcome::Done => Ok(None),
        DrainOutcome::Acted => Ok(Some(Requeue::NOW)),
        DrainOutcome::Waiting(wait, until) => {
            pass.write_progress(pass.stage(), Note::Draining(wait)).await?;
            Ok(Some(Requeue::At(until)))
        }
    }
}

/// Returns `None` once all phases are over.
async fn in_phases(pass: &mut Pass<'_>, phases: DrainPhases, vm_is_down: bool) -> Result<Option<Requeue>, Error> {
    let Some(node) = pass.node() else { return Ok(Some(Requeue::NOW)) };
    // An external provider's object may be gone while its VM runs on, so a Node that is Ready overrules that.
    let options = DrainOptions {
        deletes_pods: false,
        kind: kind(pass),
        ..DrainOptions::new(pass, false, vm_is_down && !node.is("Ready"))
    };
    let mut progress = pass.machine.observed().drain;
    for phase in progress.remaining(phases.skips_pods, phases.skips_volumes) {
        let mut options = DrainOptions { phase, ..options };
        if phase == DrainPhase::Pods {
            node::take_out_of_service(pass).await?;
            if let Some(requeue) = step_and_report(pass, &options).await? {
                return Ok(Some(requeue));
            }
            pass.context.events.normal(&pass.machine, "SuccessfulDrainNode", &format!("Drained node {}", node.name()));
            continue;
        }
        if phase == DrainPhase::Volumes {
            options.policy = Policy::new(phases.volume_timeout, None);
            options.started = *progress.volumes_awaited_since.get_or_insert(pass.now);
        }
        let (requeue, wait) = match eviction::step(pass, &options).await? {
            DrainOutcome::Done => continue,
            DrainOutcome::Acted => (Requeue::NOW, None),
            DrainOutcome::Waiting(wait, until) => (Requeue::At(until), wait),
        };
        progress.pods_evicted = true;
        pass.report.drain = Some((progress, wait));
        pass.write_status().await?;
        return Ok(Some(requeue));
    }
    progress.pods_evicted = true;
    progress.is_complete = true;
    pass.report.drain = Some((progress, None));
    Ok(None)
}

/// Whether a drain would find nothing to do on the machine's Node, if that had these `pods`.
pub fn is_vacant(pass: &Pass, pods: &[Arc<Pod>]) -> bool {
    let Some((target, node)) = pass.target_and_node() else { return false };
    pods.iter().all(|pod| pod.is_static())
        && node.attached_volumes.is_empty()
        && !target.attachments.any(&Lookup::OnNode(node.name().into()))
        && eviction::node_protection(pass).is_none()
}

/// Goes straight on to the VM's deletion if the Node is still vacant once it is cordoned, and else begins the drain.
pub async fn skip_if_vacant(pass: &mut Pass<'_>) -> Result<(), Error> {
    let started = Instant::now();
    // After an error the drain begins too, and then meets and reports that error itself.
    if !confirm_vacant(pass).await.unwrap_or(false) {
        return steps::enter(pass, Stage::Draining, Note::Draining(None)).await;
    }
    steps::enter(pass, Stage::Deleting, Note::DeletingVm).await?;
    METRICS.drain_duration.observe(started.elapsed().as_secs_f64());
    Ok(())
}

async fn confirm_vacant(pass: &Pass<'_>) -> Result<bool, Error> {
    node::take_out_of_service(pass).await?;
    let Some((target, node)) = pass.target_and_node() else { return Ok(false) };
    let pods = target.live_pods_on(&node).await?;
    Ok(is_vacant(pass, &pods))
}
