//! The next step for a machine that has joined, by its Node's health.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use super::step::missing_vm;
use super::{MachineView, Note, Stage, Step, Trouble, VmView};
use crate::Reason;

/// Long enough to see whether other Nodes are being deleted too.
const DELETION_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnhealthyReason {
    /// We saw that happen.
    NodeDeleted,
    /// It may have been deleted, or we may be looking at the wrong cluster.
    NodeMissing,
    /// One of the Node's conditions has this status.
    Condition {
        name: String,
        status: String,
    },
    UpdateFailed(String),
}

impl UnhealthyReason {
    /// `status` gives that of a condition, if the Node has it. Each of the `watched` ones must be False.
    pub fn of<'a>(status: impl Fn(&str) -> Option<&'a str>, watched: &'a str) -> Option<Self> {
        let watched = watched.split(',').map(str::trim).filter(|name| *name != "Ready");
        let ready = Some(("Ready", status("Ready").unwrap_or("Unknown"))).filter(|(_, status)| *status != "True");
        let mut others =
            watched.filter_map(|name| Some((name, status(name)?))).filter(|(_, status)| *status != "False");
        ready.or(others.next()).map(|(name, status)| Self::Condition { name: name.into(), status: status.into() })
    }
}

impl fmt::Display for UnhealthyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeDeleted => write!(f, "its Node was deleted"),
            Self::NodeMissing => write!(f, "its Node is missing"),
            Self::Condition { name, status } => write!(f, "its Node's condition {name} is {status}"),
            Self::UpdateFailed(why) => write!(f, "its update in place failed: {why}"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub unhealthy_reason: Option<UnhealthyReason>,
    /// `None` if no ailment is fatal by its length.
    pub timeout: Option<Duration>,
    /// Why nothing is replaced for its health now.
    pub halt: Option<String>,
    /// Its status still says that healing is halted.
    pub was_halted: bool,
    /// Time before this does not count: we could not see the Node then.
    pub watched_since: Timestamp,
    /// It is Failed for its health, rather than for never joining.
    pub failed_health_check: bool,
}

/// `None` if health has no say in the machine's next step.
pub(super) fn next(machine: &MachineView, now: Timestamp) -> Option<Step> {
    Some(match (machine.progress.stage, &machine.health.unhealthy_reason) {
        _ if !machine.verified && machine.vm != VmView::Absent => return None,
        (Stage::Running | Stage::Vacating, Some(unhealthy_reason)) => {
            Step::Enter(Stage::Unhealthy, Note::Unhealthy(unhealthy_reason.clone()))
        }
        (Stage::Unhealthy | Stage::UpdateFailed, Some(unhealthy_reason)) => ailing(machine, unhealthy_reason, now),
        (Stage::Unhealthy, None) => Step::Enter(Stage::Running, Note::Rejoined),
        (Stage::Failed, Some(deleted @ UnhealthyReason::NodeDeleted)) => {
            Step::Remediate { why: deleted.to_string(), retire: true }
        }
        (Stage::Failed, None) if machine.health.failed_health_check => Step::Enter(Stage::Running, Note::Rejoined),
        _ => return None,
    })
}

fn ailing(machine: &MachineView, unhealthy_reason: &UnhealthyReason, now: Timestamp) -> Step {
    let (health, progress, note) = (&machine.health, machine.progress, Note::Unhealthy(unhealthy_reason.clone()));
    let deleted = *unhealthy_reason == UnhealthyReason::NodeDeleted;
    let due =
        if deleted { Some(DELETION_GRACE) } else { health.timeout }.map(|timeout| progress.deadline(timeout, now));
    let overdue = due.is_some_and(|due| due <= now);
    // Stored times are cut to whole seconds.
    let unwatched = progress.since.is_none_or(|since| since.as_second() < health.watched_since.as_second());
    match (&health.halt, &machine.vm) {
        (Some(why), _) => Step::Retry(progress.stage, Trouble::new(Reason::HealingHalted, why)),
        _ if health.was_halted || unwatched => Step::RestartClock(note),
        (_, VmView::Unasked | VmView::Unfinished) => Step::ObserveVm,
        (_, VmView::Trouble(trouble) | VmView::NoClass(trouble)) => Step::Retry(progress.stage, trouble.clone()),
        (_, VmView::Absent) if machine.node.is_ready() => Step::Retry(progress.stage, missing_vm(machine.node)),
        _ if deleted && overdue => Step::Remediate { why: unhealthy_reason.to_string(), retire: true },
        // Of a VM that we have never seen, we cannot know that the right project was asked.
        (_, VmView::Absent) if machine.verified => Step::Remediate { why: "its VM is gone".into(), retire: false },
        _ if overdue => {
            Step::Remediate { why: format!("{unhealthy_reason}, and its health timeout has run out"), retire: false }
        }
        _ => Step::Wait(note, due.unwrap_or(Timestamp::MAX).min(progress.next_poll(now))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifecycle::step::tests::machine;
    use crate::lifecycle::{NodeView, Progress};
    use crate::time::at;

    const PRESENT: VmView = VmView::Present { stopped: false };

    fn not_ready() -> UnhealthyReason {
        UnhealthyReason::Condition { name: "Ready".into(), status: "False".into() }
    }

    /// Unhealthy since second 0, with a timeout of 60 s.
    fn step(vm: VmView, now: i64, change: impl Fn(&mut MachineView)) -> Option<Step> {
        let mut view = machine(Stage::Unhealthy, NodeView::NotReady, vm);
        view.health =
            Health { unhealthy_reason: Some(not_ready()), timeout: Some(Duration::from_secs(60)), ..Health::default() };
        change(&mut view);
        next(&view, at(now))
    }

    #[test]
    fn a_node_ails_unless_it_is_ready_and_the_watched_conditions_are_false() {
        for (conditions, expected) in [
            (&[("Ready", "True"), ("DiskPressure", "False"), ("Other", "True")][..], None),
            (&[("Ready", "False"), ("DiskPressure", "True")], Some("Ready is False")),
            (&[], Some("Ready is Unknown")),
            (&[("Ready", "True"), ("KernelDeadlock", "Unknown")], Some("KernelDeadlock is Unknown")),
        ] {
            let status = |name: &str| conditions.iter().find(|(other, _)| *other == name).map(|(_, status)| *status);
            let found = UnhealthyReason::of(status, "DiskPressure, KernelDeadlock,Ready,")
                .map(|unhealthy_reason| unhealthy_reason.to_string());
            assert_eq!(found, expected.map(|reason_and_message| format!("its Node's condition {reason_and_message}")));
        }
    }

    #[test]
    fn only_a_whole_timeout_or_a_lost_vm_condemns() {
        type Change = fn(&mut MachineView);
        let refused = VmView::Trouble(Trouble::new(Reason::NotAuthorised, "no"));
        let cases: [(VmView, i64, Change, bool); 15] = [
            (VmView::Absent, 1, |view| view.verified = false, false),
            (VmView::Absent, 61, |view| view.verified = false, true),
            (PRESENT, 60, |_| (), false),
            (PRESENT, 61, |_| (), true),
            (VmView::Absent, 1, |_| (), true),
            (VmView::Absent, 99, |view| view.node = NodeView::Usable { since: None }, false),
            (VmView::Unasked, 99, |_| (), false),
            (refused, 99, |_| (), false),
            (PRESENT, 999, |view| view.health.timeout = None, false),
            (PRESENT, 99, |view| view.health.watched_since = at(50), false),
            (PRESENT, 99, |view| view.progress = Progress { held_since: Some(at(10)), ..view.progress }, false),
            (VmView::Absent, 99, |view| view.health.halt = Some("many".into()), false),
            (PRESENT, 1, |view| view.health.unhealthy_reason = Some(UnhealthyReason::NodeDeleted), false),
            (PRESENT, 6, |view| view.health.unhealthy_reason = Some(UnhealthyReason::NodeDeleted), true),
            (PRESENT, 6, |view| view.health.unhealthy_reason = Some(UnhealthyReason::NodeMissing), false),
        ];
        for (index, (vm, now, change, condemned)) in cases.into_iter().enumerate() {
            assert_eq!(matches!(step(vm, now, change), Some(Step::Remediate { .. })), condemned, "case {index}");
        }
    }

    #[test]
    fn the_clock_starts_anew_after_a_halt_and_a_recovery_ends_it() {
        let restart = Step::RestartClock(Note::Unhealthy(not_ready()));
        assert_eq!(step(PRESENT, 99, |view| view.health.was_halted = true), Some(restart.clone()));
        assert_eq!(step(PRESENT, 99, |view| view.health.watched_since = at(50)), Some(restart));
        assert_eq!(
            step(PRESENT, 99, |view| view.health.unhealthy_reason = None),
            Some(Step::Enter(Stage::Running, Note::Rejoined))
        );
        let bereft = |view: &mut MachineView| {
            (view.progress.stage, view.health.unhealthy_reason) = (Stage::Failed, Some(UnhealthyReason::NodeDeleted));
        };
        assert!(matches!(step(PRESENT, 1, bereft), Some(Step::Remediate { retire: true, .. })));
        let never_joined =
            |view: &mut MachineView| (view.progress.stage, view.health.unhealthy_reason) = (Stage::Failed, None);
        assert_eq!(step(PRESENT, 99, never_joined), None);
    }
}
