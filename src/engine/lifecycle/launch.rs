//! The steps that only a Provisioner's machine has: it gives way to another offering, and goes once it has failed.

use std::time::Duration;

use jiff::Timestamp;

use super::{Progress, Stage, Trouble, VmView};
use crate::Reason;
use crate::time::deadline;

/// A driver that did not answer may have made the VM all the same, so a launch has not failed before this time.
const UNANSWERED_CREATE_GRACE: Duration = Duration::from_secs(30);

/// Returns what keeps a machine from getting a VM, once its pods had better look elsewhere.
///
/// The `hold` is the reason and the message that the machine is held for.
pub fn failure(progress: Progress, has_vm: bool, hold: Option<(Reason, &str)>, now: Timestamp) -> Option<Trouble> {
    let (reason, message) = hold?;
    let is_launching = progress.stage == Stage::Creating && !has_vm;
    let is_in_doubt =
        reason == Reason::DriverUnavailable && now < deadline(progress.held_since?, UNANSWERED_CREATE_GRACE);
    (is_launching && !is_in_doubt).then(|| Trouble::new(Reason::BadClass, message))
}

#[derive(Clone, Debug)]
pub struct LaunchView<'a> {
    pub deleted: bool,
    pub node_is_deleted: bool,
    pub stage: Stage,
    pub has_vm: bool,
    /// The machine was launched for pods, as opposed to written by hand.
    pub was_planned: bool,
    pub is_giving_way: bool,
    pub vm: &'a VmView,
    /// What [`failure`] says of the machine.
    pub failure: Option<Trouble>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Go on with the steps that every machine has.
    Continue,
    /// Delete the machine, since its Node was deleted.
    DeleteWithNode,
    /// Delete the machine, since it has failed and nothing else would.
    DeleteFailed,
    /// Let the pods that the machine was launched for past its reservation.
    AdmitPods,
    /// Mark the offering as unavailable and delete the machine, so that its pods are planned anew.
    Abandon(Trouble),
    /// Mark the offering as unavailable. The machine was written by hand, so it stays and gets the next offering.
    GiveWay(Trouble),
    /// Delete what the driver has begun, and then forget the offering.
    StartOver,
}

pub fn next(view: LaunchView) -> Step {
    let failure = match view.vm {
        VmView::Trouble(trouble) if trouble.reason == Reason::OutOfCapacity => Some(trouble.clone()),
        VmView::Trouble(trouble) if trouble.reason == Reason::LaunchFailed && view.was_planned => Some(trouble.clone()),
        _ if view.was_planned => view.failure,
        _ => None,
    };
    match failure {
        _ if view.deleted => Step::Continue,
        _ if view.node_is_deleted => Step::DeleteWithNode,
        _ if view.stage == Stage::Failed => Step::DeleteFailed,
        _ if view.stage != Stage::Creating || view.has_vm => Step::AdmitPods,
        _ if view.is_giving_way => Step::StartOver,
        Some(trouble) if view.was_planned => Step::Abandon(trouble),
        Some(trouble) => Step::GiveWay(trouble),
        None => Step::Continue,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_driver_that_did_not_answer_gets_the_benefit_of_the_doubt() {
        let held = Progress { stage: Stage::Creating, since: Some(at(0)), held_since: Some(at(0)) };
        for (reason, has_vm, now, has_failed) in [
            (Reason::BadClass, false, 1, true),
            (Reason::BadClass, true, 1, false),
            (Reason::DriverUnavailable, false, 30, false),
            (Reason::DriverUnavailable, false, 31, true),
        ] {
            assert_eq!(failure(held, has_vm, Some((reason, "why")), at(now)).is_some(), has_failed, "{reason} {now}");
        }
        assert_eq!(failure(held, false, None, at(99)), None);
    }

    #[test]
    fn a_planned_machine_goes_where_a_handwritten_one_gives_way() {
        let full = Trouble::new(Reason::OutOfCapacity, "full");
        let broken = Trouble::new(Reason::BadClass, "broken");
        let refused = VmView::Trouble(full.clone());
        let fault = Trouble::new(Reason::LaunchFailed, "fault");
        let unbuilt = VmView::Trouble(fault.clone());
        let planned = || LaunchView {
            deleted: false,
            node_is_deleted: false,
            stage: Stage::Creating,
            has_vm: false,
            was_planned: true,
            is_giving_way: false,
            vm: &VmView::Unasked,
            failure: None,
        };
        let handwritten = || LaunchView { was_planned: false, ..planned() };
        for (view, expected) in [
            (planned(), Step::Continue),
            (LaunchView { vm: &unbuilt, ..planned() }, Step::Abandon(fault)),
            (LaunchView { vm: &unbuilt, ..handwritten() }, Step::Continue),
            (LaunchView { vm: &refused, ..planned() }, Step::Abandon(full.clone())),
            (LaunchView { vm: &refused, ..handwritten() }, Step::GiveWay(full)),
            (LaunchView { failure: Some(broken.clone()), ..planned() }, Step::Abandon(broken.clone())),
            (LaunchView { failure: Some(broken), ..handwritten() }, Step::Continue),
            (LaunchView { is_giving_way: true, ..handwritten() }, Step::StartOver),
            (LaunchView { has_vm: true, vm: &refused, ..planned() }, Step::AdmitPods),
            (LaunchView { stage: Stage::Failed, ..planned() }, Step::DeleteFailed),
            (LaunchView { node_is_deleted: true, ..planned() }, Step::DeleteWithNode),
            (LaunchView { deleted: true, node_is_deleted: true, ..planned() }, Step::Continue),
        ] {
            assert_eq!(next(view.clone()), expected, "{view:?}");
        }
    }
}
