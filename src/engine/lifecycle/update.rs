//! One machine's part in an update in place: drain its node, let the node's agent work, and open the node again.

use std::time::Duration;

use jiff::Timestamp;

use super::{MachineView, Note, Stage, UnhealthyReason, VmView};

#[derive(Clone, Debug, Default)]
pub struct Update {
    /// Its set is being updated in place.
    pub candidate: bool,
    /// Its Node says that it is a candidate.
    pub announced: bool,
    /// Its Node says that it is being drained.
    pub closed: bool,
    pub selected: bool,
    /// It is in the set whose template it was updated to.
    pub arrived: bool,
    /// The agent's word, with the reason for a failure.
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
    /// Why it has failed, given that it has.
    pub fn failure(&self) -> UnhealthyReason {
        let said = self.result.clone().and_then(Result::err);
        UnhealthyReason::UpdateFailed(said.unwrap_or_else(|| "the node's agent gave no result in time".into()))
    }
}

/// `None` if the update has no say in the machine's next step.
pub fn next(machine: &MachineView, update: &Update, now: Timestamp) -> Option<Step> {
    use super::Step::{Enter, ObserveVm, Wait};
    let (progress, wanted) = (machine.progress, update.candidate && update.selected);
    let (succeeded, deadline) = (update.result == Some(Ok(())), progress.deadline(update.timeout, now));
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
        let (unselected, reverted) =
            (Update { selected: false, ..selected.clone() }, Update { candidate: false, ..selected.clone() });
        let [done, failed] =
            [Ok(()), Err("no".into())].map(|result| Update { result: Some(result), ..selected.clone() });
        let (up, down) =
            (VmView::Present { stopped: false }, VmView::Trouble(Trouble::new(Reason::DriverUnavailable, "")));
        for (stage, update, vm, now, expected) in [
            (Running, &unselected, &up, 0, "nothing"),
            (Running, &selected, &VmView::Unasked, 0, "Ask"),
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
