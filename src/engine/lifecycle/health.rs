//! Decides the next step for a machine that has joined, from its Node's health.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use super::step::missing_vm;
use super::{MachineView, Note, Stage, Step, Trouble, VmView};
use crate::Reason;

/// How long a machine waits after its Node was deleted: long enough to see whether other Nodes are being deleted too.
const NODE_DELETION_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnhealthyReason {
    /// The manager saw the Node being deleted.
    NodeDeleted,
    /// The Node cannot be found. It may have been deleted, or the manager may be looking at the wrong cluster.
    NodeMissing,
    /// One of the Node's conditions has this status.
    Condition {
        name: String,
        status: String,
    },
    UpdateFailed(String),
}

impl UnhealthyReason {
    /// Returns the first condition that makes a Node unhealthy. Ready must be True, and each of the comma-separated
    /// `watched` conditions must be False or absent. `status` looks up the status of one of the Node's conditions.
    pub fn of<'a>(status: impl Fn(&str) -> Option<&'a str>, watched: &'a str) -> Option<Self> {
        let unhealthy = |name: &str, status: &str| Self::Condition { name: name.into(), status: status.into() };
        let ready = status("Ready").unwrap_or("Unknown");
        if ready != "True" {
            return Some(unhealthy("Ready", ready));
        }
        for name in watched.split(',').map(str::trim).filter(|name| *name != "Ready") {
            if let Some(status) = status(name)
                && status != "False"
            {
                return Some(unhealthy(name, status));
            }
        }
        None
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
    /// How long the machine may be unhealthy before it is remediated, or `None` if there is no such limit.
    pub timeout: Option<Duration>,
    /// The reason that healing is halted now, so that no unhealthy machine is replaced.
    pub halt: Option<String>,
    /// The machine's status still says that healing is halted.
    pub was_halted: bool,
    /// Since when the manager has been able to see the Node. Earlier time does not count towards the timeout.
    pub watched_since: Timestamp,
    /// The machine is Failed because it was unhealthy, rather than because it never joined.
    pub failed_health_check: bool,
}

/// Returns the step that the machine's health calls for, or `None` if health does not decide the next step.
pub(super) fn next(machine: &MachineView, now: Timestamp) -> Option<Step> {
    Some(match (machine.progress.stage, &machine.health.unhealthy_reason) {
        _ if !machine.verified && machine.vm != VmView::Absent => return None,
        (Stage::Running | Stage::Vacating, Some(unhealthy_reason)) => {
            Step::Enter(Stage::Unhealthy, Note::Unhealthy(unhealthy_reason.clone()))
        }
        (Stage::Unhealthy | Stage::UpdateFailed, Some(unhealthy_reason)) => {
            next_while_unhealthy(machine, unhealthy_reason, now)
        }
        (Stage::Unhealthy, None) => Step::Enter(Stage::Running, Note::Rejoined),
        (Stage::Failed, Some(deleted @ UnhealthyReason::NodeDeleted)) => {
            Step::Remediate { why: deleted.to_string(), retire: true }
        }
        (Stage::Failed, None) if machine.health.failed_health_check => Step::Enter(Stage::Running, Note::Rejoined),
        _ => return None,
    })
}

fn next_while_unhealthy(machine: &MachineView, unhealthy_reason: &UnhealthyReason, now: Timestamp) -> Step {
    let health = &machine.health;
    let progress = machine.progress;
    let note = Note::Unhealthy(unhealthy_reason.clone());
    let deleted = *unhealthy_reason == UnhealthyReason::NodeDeleted;
    let timeout = if deleted { Some(NODE_DELETION_GRACE) } else { health.timeout };
    let due = timeout.map(|timeout| progress.deadline(timeout, now));
    let overdue = due.is_some_and(|due| due <= now);
    // The comparison is in whole seconds, because Kubernetes truncates stored times.
    let unwatched = progress.since.is_none_or(|since| since.as_second() < health.watched_since.as_second());
    match (&health.halt, &machine.vm) {
        (Some(why), _) => Step::Retry(progress.stage, Trouble::new(Reason::HealingHalted, why)),
        _ if health.was_halted || unwatched => Step::RestartClock(note),
        (_, VmView::Unasked | VmView::Unfinished) => Step::ObserveVm,
        (_, VmView::Trouble(trouble) | VmView::NoClass(trouble)) => Step::Retry(progress.stage, trouble.clone()),
        (_, VmView::Absent) if machine.node.is_ready() => Step::Retry(progress.stage, missing_vm(machine.node)),
        _ if deleted && overdue => Step::Remediate { why: unhealthy_reason.to_string(), retire: true },
        // Only a verified VM counts as gone. For a VM that was never seen, the driver may have asked the wrong project.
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

    /// Returns the next step for a machine that has been unhealthy since second 0, with a timeout of 60 s.
    fn step(vm: VmView, now: i64, change: impl Fn(&mut MachineView)) -> Option<Step> {
        let mut view = machine(Stage::Unhealthy, NodeView::NotReady, vm);
        view.health =
            Health { unhealthy_reason: Some(not_ready()), timeout: Some(Duration::from_secs(60)), ..Health::default() };
        change(&mut view);
        next(&view, at(now))
    }

    #[test]
    fn a_node_is_unhealthy_unless_it_is_ready_and_the_watched_conditions_are_false() {
        for (conditions, expected) in [
            (&[("Ready", "True"), ("DiskPressure", "False"), ("Other", "True")][..], None),
            (&[("Ready", "False"), ("DiskPressure", "True")], Some("Ready is False")),
            (&[], Some("Ready is Unknown")),
            (&[("Ready", "True"), ("KernelDeadlock", "Unknown")], Some("KernelDeadlock is Unknown")),
        ] {
            let status = |name: &str| conditions.iter().find(|(other, _)| *other == name).map(|(_, status)| *status);
            let found = UnhealthyReason::of(status, "DiskPressure, KernelDeadlock,Ready,")
                .map(|unhealthy_reason| unhealthy_reason.to_string());
            assert_eq!(found, expected.map(|condition| format!("its Node's condition {condition}")));
        }
    }

    #[test]
    fn only_a_whole_timeout_or_a_lost_vm_leads_to_remediation() {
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
        for (index, (vm, now, change, remediated)) in cases.into_iter().enumerate() {
            assert_eq!(matches!(step(vm, now, change), Some(Step::Remediate { .. })), remediated, "case {index}");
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
        let node_deleted = |view: &mut MachineView| {
            view.progress.stage = Stage::Failed;
            view.health.unhealthy_reason = Some(UnhealthyReason::NodeDeleted);
        };
        assert!(matches!(step(PRESENT, 1, node_deleted), Some(Step::Remediate { retire: true, .. })));
        let never_joined = |view: &mut MachineView| {
            view.progress.stage = Stage::Failed;
            view.health.unhealthy_reason = None;
        };
        assert_eq!(step(PRESENT, 99, never_joined), None);
    }
}
