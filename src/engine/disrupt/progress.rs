//! Decides the next step of a disruption command from its stored state. A command can be undone until its machines are
//! deleted.

pub const CANCELLED: &str = "its pool no longer calls for it, or allows it";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Tainting,
    /// This many replacements have been created.
    Launched(usize),
    /// The old nodes' pods are being evicted. The number is that of the replacements.
    Draining(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct CommandView {
    /// The furthest phase that any of the command's nodes records.
    pub phase: Phase,
    /// All of the command's nodes record it, and none has been deleted or become unhealthy.
    pub whole: bool,
    /// The Provisioner no longer calls for the command, for example because the edit that started it was reverted.
    pub is_cancelled: bool,
    /// All of the command's nodes have the disruption taint.
    pub tainted: bool,
    /// The number of replacements that exist and have not been deleted.
    pub replacements: usize,
    /// The number of replacements that are initialized.
    pub ready: usize,
    pub overdue: bool,
    /// None of the command's machines that are not deleted has a pod left to evict.
    pub is_emptied: bool,
    /// The drain cannot go on as planned: a pod has lost its place, or has come to be protected.
    pub is_stuck: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// Validate the command with live reads, and create the replacements that are missing.
    Launch,
    /// Validate the command once more, and begin its drain.
    Commit,
    /// Validate a command whose drain is stuck, and launch more for it or undo it.
    Reconsider,
    /// Delete the machines, and make the replacements ordinary machines.
    Finish,
    Undo(&'static str),
}

impl Step {
    pub fn needs_review(self) -> bool {
        matches!(self, Self::Launch | Self::Commit | Self::Reconsider)
    }
}

pub fn next(view: CommandView) -> Step {
    match view.phase {
        Phase::Draining(_) if view.is_emptied => Step::Finish,
        _ if !view.whole => Step::Undo("one of its nodes has left it"),
        Phase::Draining(count) if view.ready < count => Step::Undo("a replacement has failed"),
        Phase::Launched(count) if view.replacements < count => Step::Undo("a replacement has failed"),
        _ if view.is_cancelled => Step::Undo(CANCELLED),
        Phase::Launched(count) if view.ready >= count && view.tainted => Step::Commit,
        _ if view.overdue => Step::Undo("it has taken too long"),
        Phase::Tainting if view.tainted => Step::Launch,
        Phase::Draining(_) if view.is_stuck => Step::Reconsider,
        _ => Step::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_drained_before_every_replacement_is_ready() {
        let begun = CommandView {
            phase: Phase::Tainting,
            whole: true,
            is_cancelled: false,
            tainted: true,
            replacements: 0,
            ready: 0,
            overdue: false,
            is_emptied: false,
            is_stuck: false,
        };
        let launched = CommandView { phase: Phase::Launched(2), replacements: 2, ready: 1, ..begun };
        for (view, expected) in [
            (CommandView { tainted: false, ..begun }, Step::Wait),
            (begun, Step::Launch),
            (CommandView { replacements: 1, ..begun }, Step::Launch),
            (launched, Step::Wait),
            (CommandView { ready: 2, ..launched }, Step::Commit),
            (CommandView { replacements: 1, ..launched }, Step::Undo("a replacement has failed")),
            (CommandView { is_cancelled: true, ready: 2, ..launched }, Step::Undo(CANCELLED)),
            (CommandView { phase: Phase::Draining(1), ..launched }, Step::Wait),
            (CommandView { is_stuck: true, phase: Phase::Draining(1), ..launched }, Step::Reconsider),
            (CommandView { is_cancelled: true, phase: Phase::Draining(1), ..launched }, Step::Undo(CANCELLED)),
            (CommandView { overdue: true, phase: Phase::Draining(1), ..launched }, Step::Undo("it has taken too long")),
            (CommandView { overdue: true, ..launched }, Step::Undo("it has taken too long")),
            (CommandView { whole: false, ready: 2, ..launched }, Step::Undo("one of its nodes has left it")),
            (CommandView { phase: Phase::Draining(2), ..launched }, Step::Undo("a replacement has failed")),
            (CommandView { phase: Phase::Draining(2), whole: false, is_emptied: true, ..launched }, Step::Finish),
        ] {
            assert_eq!(next(view), expected, "{view:?}");
        }
    }
}
