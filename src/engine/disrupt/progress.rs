//! The next step of a move, from what the cluster has stored of it. It can be undone until its drain starts.

pub const CALLED_OFF: &str = "its Provisioner no longer calls for it, or allows it";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Tainting,
    /// So many replacements have been created.
    Launched(usize),
    Draining(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct CommandView {
    /// The furthest that any of its nodes records.
    pub phase: Phase,
    /// All of its nodes record it, and none has been deleted or fallen ill.
    pub whole: bool,
    /// The edit that started it has been taken back.
    pub called_off: bool,
    pub tainted: bool,
    /// Those that exist and have not been deleted, and those of them that are initialized.
    pub replacements: usize,
    pub ready: usize,
    pub overdue: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// Look again with live reads, and create the replacements that are missing.
    Launch,
    /// Look again once more, and pass the point of no return.
    Commit,
    Drain,
    Undo(&'static str),
}

pub fn next(view: CommandView) -> Step {
    match view.phase {
        Phase::Draining(count) if view.whole && view.ready < count => Step::Undo("a replacement has failed"),
        Phase::Draining(_) => Step::Drain,
        _ if !view.whole => Step::Undo("one of its nodes has left it"),
        Phase::Launched(count) if view.replacements < count => Step::Undo("a replacement has failed"),
        _ if view.called_off => Step::Undo(CALLED_OFF),
        Phase::Launched(count) if view.ready >= count && view.tainted => Step::Commit,
        _ if view.overdue => Step::Undo("it has taken too long"),
        Phase::Tainting if view.tainted => Step::Launch,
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
            called_off: false,
            tainted: true,
            replacements: 0,
            ready: 0,
            overdue: false,
        };
        let launched = CommandView { phase: Phase::Launched(2), replacements: 2, ready: 1, ..begun };
        for (view, expected) in [
            (CommandView { tainted: false, ..begun }, Step::Wait),
            (begun, Step::Launch),
            (CommandView { replacements: 1, ..begun }, Step::Launch),
            (launched, Step::Wait),
            (CommandView { ready: 2, ..launched }, Step::Commit),
            (CommandView { replacements: 1, ..launched }, Step::Undo("a replacement has failed")),
            (CommandView { called_off: true, ready: 2, ..launched }, Step::Undo(CALLED_OFF)),
            (CommandView { called_off: true, phase: Phase::Draining(1), ..launched }, Step::Drain),
            (CommandView { overdue: true, ..launched }, Step::Undo("it has taken too long")),
            (CommandView { whole: false, ready: 2, ..launched }, Step::Undo("one of its nodes has left it")),
            (CommandView { phase: Phase::Draining(2), ..launched }, Step::Undo("a replacement has failed")),
            (CommandView { phase: Phase::Draining(2), whole: false, overdue: true, ..launched }, Step::Drain),
        ] {
            assert_eq!(next(view), expected, "{view:?}");
        }
    }
}
