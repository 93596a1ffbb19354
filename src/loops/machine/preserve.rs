//! Preserving a machine for debugging. A failed machine that is preserved keeps its VM, and gives up its pods.

use engine::Reason;
use engine::lifecycle::preserve::{Change, Preservation};
use engine::lifecycle::{self, Stage, Step, VmView};
use engine::time::after;
use machinist::api::names::PRESERVED_UNTIL;
use machinist::cluster::{Error, Requeue};

use super::eviction::{self, DrainOptions, DrainOutcome};
use super::pass::Pass;
use super::steps::Flow;
use super::{node, observe, vm};
use crate::fleet::machine::{Preservable, PreservationChange, PreservedDrain};

pub async fn step(pass: &mut Pass<'_>) -> Result<Option<Flow>, Error> {
    let machine = pass.machine.clone();
    let Some(preservable) = machine.preservable() else { return Ok(None) };
    match preservable.copy_request_patch(pass.node().as_deref()) {
        Ok(patch) => pass.amend(patch).await?,
        Err(invalid) => pass.warn(Reason::InvalidAnnotation, &invalid.to_string()),
    }
    begin_or_end(pass, preservable).await?;
    if pass.stage() == Stage::Failed {
        return drain_failed(pass, preservable).await;
    }
    report(pass, PreservedDrain::NotBlocked).await.map(|()| None)
}

/// Reads the preservation from the latest version of the machine.
fn preservation(pass: &Pass) -> Preservation {
    pass.machine.preservable().map(|preservable| preservable.preservation(pass.node().as_deref())).unwrap_or_default()
}

async fn begin_or_end(pass: &mut Pass<'_>, preservable: &dyn Preservable) -> Result<(), Error> {
    let is_in_set = pass.machine.controller().is_some();
    if preservation(pass).next(is_in_set, pass.now) == Some(Change::Withdraw) {
        node::change(pass, |settings| *settings = preservable.without_request(settings)).await?;
        pass.amend(pass.machine.preservable().and_then(Preservable::withdraw_patch)).await?;
    }
    match preservation(pass).next(is_in_set, pass.now) {
        Some(Change::Begin) => {
            let expiry = after(pass.now, preservable.preserve_timeout());
            pass.report.preservation = Some(PreservationChange::Begin { expiry });
            pass.write_status().await?;
            // An older CRD drops the field of the status.
            if pass.machine.observed().preserved_until.is_none() {
                pass.annotate(PRESERVED_UNTIL, Some(&format!("{expiry:.0}"))).await?;
            }
        }
        Some(Change::End) => {
            pass.report.preservation = Some(PreservationChange::End);
            pass.write_status().await?;
            pass.annotate(PRESERVED_UNTIL, None).await?;
            pass.machine_loop.drains.forget(pass.machine.key());
        }
        Some(Change::Withdraw) | None => {}
    }
    if let Some(expiry) = preservation(pass).expiry.filter(|&expiry| pass.now < expiry) {
        pass.trigger_at(expiry);
    }
    Ok(())
}

async fn drain_failed(pass: &mut Pass<'_>, preservable: &dyn Preservable) -> Result<Option<Flow>, Error> {
    let Some(node) = pass.node() else { return Ok(None) };
    let preservation = preservation(pass);
    let is_preserved = preservation.expiry.is_some() && preservation.keeps(pass.now);
    let is_idle = lifecycle::next(&observe::machine_view(pass), pass.now) == Step::Idle;
    if !is_idle || !(is_preserved || preservable.is_reported_on(&node)) {
        return Ok(None);
    }
    node::sync(pass).await?;
    pass.write_status().await?;
    if !is_preserved || preservable.is_drained(&node) {
        return report(pass, PreservedDrain::Done).await.map(|()| None);
    }

    let vm_is_down = match pass.vm {
        VmView::Unasked => return vm::observe(pass).await.map(|()| Some(Flow::Again)),
        VmView::Present { stopped } => stopped,
        VmView::Absent if !node.is("Ready") => true,
        _ => return report(pass, PreservedDrain::NotBlocked).await.map(|()| Some(Flow::Stop(Requeue::Backoff))),
    };
    let requeue = match eviction::step(pass, &DrainOptions::new(pass, preservable.forces_drain(), vm_is_down)).await? {
        DrainOutcome::Acted => Requeue::NOW,
        DrainOutcome::Waiting(wait, until) => {
            report(pass, wait.as_ref().map_or(PreservedDrain::NotBlocked, PreservedDrain::Blocked)).await?;
            Requeue::At(until)
        }
        DrainOutcome::Done => {
            report(pass, PreservedDrain::Done).await?;
            Requeue::OnChange
        }
    };
    Ok(Some(Flow::Stop(requeue)))
}

/// Says in a condition of the Node how the preservation and its `drain` stand.
async fn report(pass: &Pass<'_>, drain: PreservedDrain<'_>) -> Result<(), Error> {
    match pass.node().and_then(|node| pass.machine.preservable()?.condition(&node, drain)) {
        Some(condition) => node::set_condition(pass, condition).await,
        None => Ok(()),
    }
}
