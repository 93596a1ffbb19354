//! The in-place update of one machine: drain its node, let the node's agent work, and put the node back in service.

use std::time::Duration;

use jiff::Timestamp;

use super::{MachineView, Note, Stage, UnhealthyReason, VmView};

#[derive(Clone, Debug, Default)]
pub struct Update {
    /// The machine's set is being updated in place.
    pub candidate: bool,
    /// The Node is marked as a candidate for the update.
    pub announced: bool,
    /// The Node's update condition says that the Node is being drained.
    pub closed: bool,
    /// The Node is labelled as selected for the update.
    pub selected: bool,
    /// The machine has moved to the set whose template it was updated to.
    pub arrived: bool,
    /// The result that the node's agent has reported, with the reason if the update failed.
    pub result: Option<Result<(), String>>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Common(super::Step),
    Drain {
        vm_is_down: bool,
    },
    /// Take the update's marks off the Node, and put it back in service.
    Reopen,
}

impl Update {
    /// Returns the reason for an update that is known to have failed: the agent's error, or else the timeout.
    pub fn failure(&self) -> UnhealthyReason {
        let reported = self.result.clone().and_then(Result::err);
        UnhealthyReason::UpdateFailed(reported.unwrap_or_else(|| "the node's agent gave no result in time".into()))
    }
}

/// Returns the step that the update calls for, or `None` if the update does not decide the machine's next step.
pub fn next(machine: &MachineView, update: &Update, now: Timestamp) -> Option<Step> {
    use super::Step::{Enter, ObserveVm, Wait};
    let progress = machine.progress;
    let wanted = update.candidate && update.selected;
    let succeeded = update.result == Some(Ok(()));
    let deadline = progress.deadline(update.timeout, now);
    let fail = || Enter(Stage::UpdateFailed, Note::Unhealthy(update.failure()));

    Some(Step::Common(match (progress.stage, &machine.vm) {
        _ if !machine.verified => return None,
        (Stage::Running, _) if (update.announced && !update.candidate) || (update.closed && !wanted) => {
            return Some(Step::Reopen);
        }
        (Stage::Vacating, _) if !wanted => return Some(Step::Reopen),
        (Stage::Updated, _) if update.arrived => return Some(Step::Reopen),
        (Stage::UpdateFailed, _) if !update.selected => return Some(Step::Reopen),
        (Stage::Running, _) if !wanted => return None,

        (Stage::Running | Stage::Updating | Stage::UpdateFailed, _) if succeeded => {
            Enter(Stage::Updated, Note::Updated)
        }
        (Stage::Updated, _) => Wait(Note::Updated, Timestamp::MAX),
        (Stage::Updating, _) if update.result.is_some() => fail(),
        (Stage::Updating, _) if now < deadline => Wait(Note::Updating, deadline),

        // No drain starts, and no timeout runs out, until the driver has answered.
        (Stage::Running | Stage::Vacating, _) if machine.health.unhealthy_reason.is_some() => return None,
        (Stage::Running | Stage::Vacating | Stage::Updating, VmView::Unasked) => ObserveVm,
        (Stage::Updating, VmView::Present { .. } | VmView::Absent) => fail(),
        (Stage::Vacating, VmView::Present { stopped }) if progress.held_since.is_none() => {
            return Some(Step::Drain { vm_is_down: *stopped });
        }
        (Stage::Running | Stage::Vacating, VmView::Present { .. }) => Enter(Stage::Vacating, Note::Draining(None)),
        _ => return None,
    }))
}

#[cfg(test)]
mod tests {
    use Stage::{Running, UpdateFailed, Updated, Updating, Vacating};

    use super::*;
    use crate::Reason;
    use crate::lifecycle::step::tests::machine;
    use crate::lifecycle::{self, NodeView, Trouble};
    use crate::time::at;

    #[test]
    fn an_update_goes_on_only_while_it_is_wanted_and_the_driver_works() {
        let timeout = Duration::from_secs(60);
        let selected = Update { candidate: true, announced: true, selected: true, timeout, ..Update::default() };
        let unselected = Update { selected: false, ..selected.clone() };
        let reverted = Update { candidate: false, ..selected.clone() };
        let done = Update { result: Some(Ok(())), ..selected.clone() };
        let failed = Update { result: Some(Err("no".into())), ..selected.clone() };
        let up = VmView::Present { stopped: false };
        let down = VmView::Trouble(Trouble::new(Reason::DriverUnavailable, ""));
        for (stage, update, vm, now, expected) in [
            (Running, &unselected, &up, 0, "nothing"),
            (Running, &selected, &VmView::Unasked, 0, "ObserveVm"),
            (Running, &selected, &down, 0, "nothing"),
            (Running, &selected, &up, 0, "Vacating"),
            (Running, &reverted, &up, 0, "Reopen"),
            (Running, &done, &up, 0, "Updated"),
            (Vacating, &selected, &up, 0, "Drain"),
            (Vacating, &selected, &down, 0, "nothing"),
            (Vacating, &reverted, &up, 0, "Reopen"),
            (Updating, &reverted, &up, 60, "Wait"),
            (Updating, &selected, &up, 61, "UpdateFailed"),
            (Updating, &selected, &down, 61, "nothing"),
            (Updating, &failed, &up, 0, "UpdateFailed"),
            (Updating, &done, &up, 99, "Updated"),
            (UpdateFailed, &failed, &up, 0, "nothing"),
            (UpdateFailed, &done, &up, 0, "Updated"),
            (UpdateFailed, &unselected, &up, 0, "Reopen"),
            (Updated, &done, &up, 0, "Wait"),
            (Updated, &reverted, &up, 0, "Wait"),
            (Updated, &Update { arrived: true, ..done.clone() }, &up, 0, "Reopen"),
            (Running, &Update { closed: true, ..unselected.clone() }, &up, 0, "Reopen"),
        ] {
            let taken = match next(&machine(stage, NodeView::Usable { since: None }, vm.clone()), update, at(now)) {
                None => "nothing".into(),
                Some(Step::Common(lifecycle::Step::Enter(stage, _))) => format!("{stage:?}"),
                Some(Step::Common(step)) => format!("{step:?}"),
                Some(step) => format!("{step:?}"),
            };
            assert!(taken.starts_with(expected), "{stage:?} {update:?} {vm:?}: {taken}");
        }
    }
}
