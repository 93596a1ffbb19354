//! Taking a machine's steps, one after another, until one says to wait.

use engine::Reason;
use engine::lifecycle::{self, Note, Progress, Stage, Step};
use engine::time::between;
use jiff::Timestamp;
use machinist::api::names;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Requeue};

use super::pass::Pass;
use super::{deletion, drain, in_place, local_volumes, node, observe, preserve, provisioned, remediation, vm};
use crate::fleet::machine::TerminalFailure;

/// No pass needs this many steps, unless something undoes our writes, such as a CRD that drops a field.
const MAX_STEPS: u32 = 64;

/// How a pass goes on after a step.
pub enum Flow {
    /// Observe the machine again, and take the next step.
    Again,
    Stop(Requeue),
}

pub async fn run(pass: &mut Pass<'_>) -> Result<Requeue, Error> {
    warn_of_unreadable_state(pass);
    if pass.machine.deleted {
        Box::pin(deletion::trace(pass)).await?;
    }
    Box::pin(local_volumes::record_pins(pass)).await?;

    let class = pass.machine.class();
    let defaults = pass.machine.defaults_patch().await?;
    pass.amend(defaults).await?;
    if pass.machine.class() != class {
        // Only now is it known which cluster the machine joins.
        return Ok(Requeue::NOW);
    }
    if pass.machine.invalid().is_none() {
        Box::pin(vm::follow_external_providers(pass)).await?;
    }

    for _ in 0..MAX_STEPS {
        pass.now = Timestamp::now();
        pass.desired = match pass.machine.desired() {
            Ok(desired) => desired,
            Err(invalid) => return pass.retry(pass.stage(), invalid.clone().into()).await.map(|_| Requeue::OnChange),
        };
        let flow = match Box::pin(feature_step(pass)).await? {
            Some(flow) => flow,
            None => apply(pass, lifecycle::next(&observe::machine_view(pass), pass.now)).await?,
        };
        if let Flow::Stop(requeue) = flow {
            Box::pin(local_volumes::watch_for_loss(pass)).await?;
            Box::pin(drain::before_deletion(pass)).await?;
            if let Some(moment) = pass.machine.status_changes_at() {
                pass.trigger_at(moment);
            }
            return Ok(requeue);
        }
    }
    pass.warn("StatusNotStored", "The object does not keep what is written to it: check its CRD and its webhooks");
    Ok(Requeue::Backoff)
}

fn warn_of_unreadable_state(pass: &Pass) {
    // A machine that cannot be read says so in its status, and the scale-down loop reports the records of its commands.
    let unreadable = pass.machine.state().unreadable.iter().filter(|_| pass.machine.invalid().is_none());
    for record in unreadable.filter(|record| ![names::COMMAND, names::REPLACES].contains(&record.key)) {
        pass.warn(Reason::InvalidAnnotation, &record.error.to_string());
    }
}

/// Takes a step of a feature that only some APIs have. Returns `None` if the common lifecycle is to decide.
async fn feature_step(pass: &mut Pass<'_>) -> Result<Option<Flow>, Error> {
    if pass.machine.provisioned().is_some() {
        return Box::pin(provisioned::step(pass)).await;
    }
    if pass.machine.deleted || !pass.has_finalizer() {
        return Ok(None);
    }
    match Box::pin(preserve::step(pass)).await? {
        None if pass.stage() != Stage::Failed => Box::pin(in_place::step(pass)).await,
        flow => Ok(flow),
    }
}

/// A whole fleet may be waiting to write its Nodes, so the rarer and larger steps are boxed to keep this future small.
pub async fn apply(pass: &mut Pass<'_>, step: Step) -> Result<Flow, Error> {
    match step {
        Step::Idle => return Ok(Flow::Stop(Requeue::OnChange)),
        Step::RefreshStatus => {
            pass.write_progress(Stage::Failed, Note::Created).await?;
            return Ok(Flow::Stop(Requeue::OnChange));
        }
        Step::AddFinalizer { if_class_works } => Box::pin(vm::add_finalizer(pass, if_class_works)).await?,
        Step::ObserveVm => Box::pin(vm::observe(pass)).await?,
        Step::Create => Box::pin(vm::create(pass)).await?,
        Step::RecordVm => vm::record(pass).await?,
        Step::Enter(stage, note) => enter(pass, stage, note).await?,
        Step::RestartClock(note) => {
            let restarted = Progress { since: None, held_since: None, ..pass.progress() };
            pass.write_progress_from(restarted, restarted.stage, note).await?;
        }
        Step::Remediate { why, retire } => {
            return Box::pin(remediation::remediate(pass, why, retire)).await.map(Flow::Stop);
        }
        Step::FailForGood(message) => Box::pin(vm::fail(pass, TerminalFailure::lost_vm(message))).await?,
        Step::SyncNode(until) => {
            node::sync(pass).await?;
            pass.write_status().await?;
            return Ok(Flow::Stop(Requeue::earliest(until)));
        }
        Step::Wait(note, until) => {
            if pass.stage() != Stage::Creating {
                node::sync(pass).await?;
            }
            pass.write_progress(pass.stage(), note).await?;
            return Ok(Flow::Stop(Requeue::At(until)));
        }
        Step::Retry(stage, trouble) => return pass.retry(stage, trouble).await.map(Flow::Stop),
        Step::AwaitCluster(trouble, until) => {
            if let Some(until) = until {
                pass.trigger_at(until);
            }
            return pass.retry(pass.stage(), trouble).await.map(Flow::Stop);
        }
        Step::AwaitHook(hook) => {
            pass.machine_loop.drains.forget(pass.machine.key());
            pass.report.awaited_hook = Some(hook);
            pass.write_status().await?;
            return Ok(Flow::Stop(Requeue::OnChange));
        }
        Step::Drain { vm_is_down } => return Box::pin(drain::for_deletion(pass, vm_is_down)).await,
        Step::ConfirmVacant => Box::pin(drain::skip_if_vacant(pass)).await?,
        Step::Delete => return Box::pin(deletion::delete(pass)).await,
        Step::RemoveFinalizer => return Box::pin(deletion::delete_without_vm(pass)).await,
    }
    Ok(Flow::Again)
}

pub async fn enter(pass: &mut Pass<'_>, stage: Stage, note: Note) -> Result<(), Error> {
    if matches!(stage, Stage::Joining | Stage::Running) {
        node::sync(pass).await?;
    }
    if stage == Stage::Deleting && Box::pin(local_volumes::has_blocking_volume_now(pass)).await? {
        return Ok(());
    }
    let before = pass.progress();
    if before.stage == Stage::Creating && matches!(stage, Stage::Joining | Stage::Running) {
        provisioned::mark_offering_available(pass);
    }
    pass.write_progress(stage, note).await?;
    let seconds_since = |start| between(start, pass.now).as_secs_f64();
    match (before.stage, stage) {
        (Stage::Joining, Stage::Running) => METRICS.join_duration.observe(seconds_since(pass.machine.created)),
        (Stage::Draining, Stage::Deleting) => {
            METRICS.drain_duration.observe(seconds_since(before.clock_start(pass.now)));
        }
        _ => {}
    }
    Ok(())
}
