//! Keeping the VM of a machine whose local volumes would be lost with it.

use std::time::Duration;

use engine::keep::{Blocker, Removal};
use engine::lifecycle::{Stage, VmView};
use engine::time::after;
use machinist::api::removal::{self, VM_GONE, VOLUME_PINS};
use machinist::cluster::Error;

use super::pass::Pass;
use super::vm;

/// How often the cloud is asked whether a VM that is kept for its volumes is still there.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

/// Returns the local volume that keeps the VM from being deleted.
pub fn blocking_volume(pass: &Pass) -> Option<Blocker> {
    pass.occupancy()?.blocking_volume(pass.deletion.removal)
}

/// Whether the machine had local volumes when its cluster was last seen, and no one has agreed to lose them.
pub fn had_blocking_volumes(pass: &Pass) -> bool {
    let consent = removal::consent(&pass.machine.annotations).or(pass.api.pool_consent(&*pass.machine));
    pass.machine.state().volume_pins.is_some()
        && consent != Some(true)
        && pass.deletion.removal != Removal::MachineDeletion
}

/// Asks the API server itself. That is due just before the VM goes, since a cache may miss a volume bound a moment ago.
pub async fn has_blocking_volume_now(pass: &Pass<'_>) -> Result<bool, Error> {
    let needs_consent = pass.deletion.removal != Removal::MachineDeletion && !pass.vm.is_gone();
    let Some(occupancy) = pass.occupancy().filter(|occupancy| needs_consent && !occupancy.may_discard_volumes()) else {
        return Ok(false);
    };
    occupancy.target.catch_up_on_volumes().await?;
    Ok(blocking_volume(pass).is_some())
}

/// Stores on the Machine which of its Node's labels pin volumes, for when that Node is gone or cannot be seen.
pub async fn record_pins(pass: &mut Pass<'_>) -> Result<(), Error> {
    match pass.occupancy().filter(|_| pass.stage() != Stage::Deleting) {
        Some(occupancy) => pass.annotate(VOLUME_PINS, occupancy.volume_pins().as_deref()).await,
        None => Ok(()),
    }
}

/// Marks a machine whose VM is gone, and its volumes with it. Its pool asks no driver, and would keep it for ever.
pub async fn watch_for_loss(pass: &mut Pass<'_>) -> Result<(), Error> {
    if pass.machine.deleted {
        return Ok(());
    }
    if pass.node().is_some_and(|node| node.is("Ready")) {
        return pass.annotate(VM_GONE, None).await;
    }
    let is_kept = pass.machine.annotation(VM_GONE).is_some() || blocking_volume(pass).is_some();
    // For a VM that was never verified, a driver's "not found" may only mean that the wrong project was asked.
    if !is_kept || !vm::provider(pass).is_recorded(None) {
        return Ok(());
    }
    if pass.vm == VmView::Unasked {
        vm::observe(pass).await?;
    }
    pass.trigger_at(after(pass.now, POLL_INTERVAL));
    match pass.vm {
        VmView::Absent | VmView::Deleted => pass.annotate(VM_GONE, Some("true")).await,
        VmView::Present { .. } => pass.annotate(VM_GONE, None).await,
        _ => Ok(()),
    }
}
