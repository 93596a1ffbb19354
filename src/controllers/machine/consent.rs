//! Who deleted a Machine, and so what may be lost with it.

use std::time::Duration;

use engine::Reason;
use engine::keep::{Blocker, Removal};
use engine::lifecycle::{Cascade, DeletionGuard, Stage, VmView};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::gardener::names::PROTECT;
use machinist::api::removal::{self, BY_MANAGER, BY_NODE_DELETION, DELETED_BY, VM_GONE, VOLUME_PINS};
use machinist::cluster::{Cache, Error, Stored};
use serde_json::json;

use super::pass::Pass;
use super::{MachineKind, MachineLoop, Safeguard, Wishes};
use crate::controllers::Occupancy;

/// How often the cloud is asked whether a VM that is kept for its volumes is still there.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

/// Deletes this very version, and first records `by` whom, so that the drain does not take that for the user's consent.
pub(crate) async fn delete<K: MachineKind>(
    machines: &Cache<Stored<K>>,
    machine: &Stored<K>,
    by: &str,
) -> Result<(), Error> {
    let has_no_node = K::record(machine).provider_id.is_none();
    if has_no_node || machine.annotation(DELETED_BY) == Some(by) {
        return machines.delete(machine).await;
    }
    let marked = machines.patch(machine, json!({"metadata": {"annotations": {DELETED_BY: by}}})).await?;
    machines.delete(&marked).await
}

impl<K: MachineKind> MachineLoop<K> {
    /// Why the machine goes, or would, as far as the caches show.
    pub fn removal_of(&self, machine: &Stored<K>) -> Removal {
        match machine.annotation(DELETED_BY) {
            _ if !machine.deleted && K::record(machine).progress.stage == Stage::Vacating => Removal::Maintenance,
            _ if !machine.deleted => Removal::Replacement,
            Some(BY_NODE_DELETION) => Removal::NodeDeletion,
            None if !self.safeguard.is_removed_by_pool(machine) => Removal::MachineDeletion,
            _ => Removal::Replacement,
        }
    }
}

impl<K: MachineKind> Pass<'_, K> {
    /// Finds out what a deleted Machine was deleted along with.
    pub(super) async fn trace_deletion(&mut self) -> Result<(), Error> {
        let (safeguard, progress) = (&self.parent.safeguard, self.progress());
        // The deletion of a Machine may reach us before that of its owner, so both are read live until a drain runs.
        let is_under_way =
            progress.stage == Stage::Deleting || (progress.stage == Stage::Draining && progress.held_since.is_none());
        if !is_under_way && self.parent.removal_of(&self.machine) == Removal::MachineDeletion {
            safeguard.refresh_owner(&self.machine).await?;
        }
        self.removal = self.parent.removal_of(&self.machine);

        let is_released = self.machine.annotation(PROTECT).is_some() && !self.machine.is_marked(PROTECT);
        let was_held_for = |cause: Reason| K::record(&self.machine).held_for == Some(cause.as_str());
        let mut deleted_with = None;
        if !is_under_way && !is_released && self.machine.has_finalizer(K::FINALIZER) {
            let namespace = &self.machine.key().namespace;
            deleted_with = self.parent.mass_deletions.find(self.context, namespace, K::DEFINITIONS).await?;
            // Installing its owner's CRD again must not finish what the mistake began.
            if was_held_for(Reason::CrdDeleted) {
                deleted_with = deleted_with.or(K::DEFINITIONS.last().copied().map(Cascade::Definition));
            }
        }
        self.guard = match (safeguard.guard(&self.machine, deleted_with).await?, deleted_with) {
            (objection @ DeletionGuard::Objects { .. }, _) => objection,
            // Someone has taken the deployment's protection off since, and so means it.
            (DeletionGuard::Consents, _) if was_held_for(Reason::Protected) => DeletionGuard::Consents,
            (guard, deleted_with) => deleted_with.map_or(guard, DeletionGuard::DeletedWith),
        };

        // An owner that is deleted with `--cascade=orphan` later on takes the evidence with it.
        let may_be_restored = matches!(self.guard, DeletionGuard::Objects { .. } | DeletionGuard::DeletedWith(_));
        let has_vm = K::record(&self.machine).provider_id.is_some() && progress.stage != Stage::Deleting;
        if self.removal == Removal::Replacement
            && has_vm
            && !may_be_restored
            && self.machine.has_finalizer(K::FINALIZER)
        {
            self.annotate(DELETED_BY, Some(BY_MANAGER)).await?;
        }
        Ok(())
    }

    pub(super) async fn record_volume_pins(&mut self) -> Result<(), Error> {
        match self.occupancy().filter(|_| self.progress().stage != Stage::Deleting) {
            Some(occupancy) => self.annotate(VOLUME_PINS, occupancy.volume_pins().as_deref()).await,
            None => Ok(()),
        }
    }

    /// Whether it had local volumes when its cluster was last seen, and no one has let them go.
    pub fn had_kept_volumes(&self) -> bool {
        let consent = removal::consent(&self.machine.annotations).or(self.parent.safeguard.pool_consent(&self.machine));
        self.machine.annotation(VOLUME_PINS).is_some()
            && consent != Some(true)
            && self.removal != Removal::MachineDeletion
    }

    pub fn occupancy(&self) -> Option<Occupancy> {
        Occupancy::of(&self.machine, &self.reach, self.parent.safeguard.pool_consent(&self.machine))
    }

    /// The local volume that keeps the VM from being deleted.
    pub fn kept_volume(&self) -> Option<Blocker> {
        self.occupancy()?.kept_volume(self.removal)
    }

    /// For the last moment before the VM goes: a cache may not show a volume that has just been bound.
    pub(super) async fn finds_local_volume(&self) -> Result<bool, Error> {
        let needs_consent = self.removal != Removal::MachineDeletion && self.answer != VmView::Absent;
        let Some(occupancy) = self.occupancy().filter(|occupancy| needs_consent && !occupancy.may_discard_volumes())
        else {
            return Ok(false);
        };
        occupancy.target.catch_up_on_volumes().await?;
        Ok(self.kept_volume().is_some())
    }

    /// Tells the Machine's pool, which asks no driver, whether a VM that it keeps for its volumes is gone.
    pub(super) async fn watch_for_lost_volumes(&mut self, wishes: &Wishes) -> Result<(), Error> {
        let was_gone = self.machine.annotation(VM_GONE).is_some();
        if self.machine.deleted || self.node().is_some_and(|(_, node)| node.is("Ready")) {
            return if was_gone && !self.machine.deleted { self.annotate(VM_GONE, None).await } else { Ok(()) };
        }
        let has_driver = !K::record(&self.machine).external;
        // Of a VM that we have never seen, we cannot know that the right project was asked.
        if (!was_gone && self.kept_volume().is_none()) || (has_driver && self.verified_vm().is_none()) {
            return Ok(());
        }
        if has_driver && self.answer == VmView::Unasked {
            self.ask(wishes).await?;
        }
        self.parent.wake_at(self.machine.key(), after(Timestamp::now(), LOOK_AGAIN));
        match self.answer {
            VmView::Absent => self.annotate(VM_GONE, Some("true")).await,
            VmView::Present { .. } => self.annotate(VM_GONE, None).await,
            _ => Ok(()),
        }
    }
}
