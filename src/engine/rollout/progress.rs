//! Tracks whether a rollout is making progress, and its progress deadline.

use std::time::Duration;

use jiff::Timestamp;

use crate::time::deadline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    SetCreated,
    SetFound,
    Advancing,
    Complete,
    Paused,
    Resumed,
    Overdue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub state: State,
    /// The time from which the progress deadline counts.
    pub since: Timestamp,
}

/// The replica counts that show progress. The number of new machines is left out, since a broken template creates new
/// machines for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub ready: u32,
    pub available: u32,
    pub old: u32,
}

impl Tally {
    pub fn of(total: u32, updated: u32, ready: u32, available: u32) -> Self {
        Self { ready, available, old: total.saturating_sub(updated) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Observed {
    pub paused: bool,
    pub complete: bool,
    pub set_created: bool,
    pub revision_changed: bool,
    pub before: Tally,
    pub now: Tally,
    pub timeout: Option<Duration>,
}

impl Progress {
    pub fn next(previous: Option<Self>, seen: &Observed, now: Timestamp) -> Self {
        let begin = |state| Self { state, since: now };
        let stay = |state| previous.filter(|previous| previous.state == state).unwrap_or(begin(state));
        let advanced = seen.now.ready > seen.before.ready
            || seen.now.available > seen.before.available
            || seen.now.old < seen.before.old;
        match previous {
            _ if seen.paused => stay(State::Paused),
            _ if seen.complete => stay(State::Complete),
            _ if seen.set_created => begin(State::SetCreated),
            Some(Self { state: State::Paused, .. }) => begin(State::Resumed),
            _ if seen.revision_changed => begin(State::SetFound),
            // Scaling and healing are not rollouts, and have no deadline.
            Some(done @ Self { state: State::Complete, .. }) if seen.now.old == 0 => done,
            None | Some(Self { state: State::Complete, .. }) => begin(State::SetFound),
            Some(_) if advanced => begin(State::Advancing),
            Some(previous) if previous.due(seen.timeout).is_some_and(|due| due <= now) => begin(State::Overdue),
            Some(previous) => previous,
        }
    }

    /// Returns when the rollout becomes overdue unless it advances, or `None` if no deadline is running.
    pub fn due(self, timeout: Option<Duration>) -> Option<Timestamp> {
        if matches!(self.state, State::Complete | State::Paused | State::Overdue) {
            return None;
        }
        timeout.map(|timeout| deadline(self.since, timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::State::*;
    use super::*;
    use crate::time::at;

    #[test]
    fn the_deadline_counts_from_the_last_progress() {
        let tally = Tally { ready: 2, available: 2, old: 2 };
        let still =
            Observed { before: tally, now: tally, timeout: Some(Duration::from_secs(60)), ..Default::default() };
        let fewer_old = Observed { now: Tally { old: 1, ..tally }, ..still };
        let scaling = Observed { before: Tally::default(), now: Tally::default(), ..still };
        for (before, seen, now, after, since) in [
            (Advancing, still, 60, Advancing, 0),
            (Advancing, still, 61, Overdue, 61),
            (Advancing, Observed { timeout: None, ..still }, 999, Advancing, 0),
            (Advancing, fewer_old, 99, Advancing, 99),
            (Overdue, still, 999, Overdue, 0),
            (Overdue, fewer_old, 99, Advancing, 99),
            (Overdue, Observed { set_created: true, ..still }, 99, SetCreated, 99),
            (Overdue, Observed { revision_changed: true, ..still }, 99, SetFound, 99),
            (Advancing, Observed { paused: true, ..still }, 99, Paused, 99),
            (Paused, still, 999, Resumed, 999),
            (Advancing, Observed { complete: true, ..still }, 99, Complete, 99),
            (Complete, scaling, 999, Complete, 0),
            (Complete, still, 999, SetFound, 999),
        ] {
            let next = Progress::next(Some(Progress { state: before, since: at(0) }), &seen, at(now));
            assert_eq!(next, Progress { state: after, since: at(since) }, "from {before:?} at {now}");
        }
    }
}
