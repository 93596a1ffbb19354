//! A machine's lifecycle stage, and the clock that its timeouts run on.

use std::time::Duration;

use jiff::Timestamp;

use super::node::SETTLE_TIME;
use crate::time::{after, between, deadline};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(PartialOrd, Ord, Hash))]
pub enum Stage {
    #[default]
    Creating,
    Joining,
    Running,
    /// The machine has joined, and its Node is unhealthy.
    Unhealthy,
    /// The machine's node is being drained for an in-place update.
    Vacating,
    /// The agent on the node is carrying out the in-place update.
    Updating,
    /// The in-place update has succeeded, and the machine has yet to move to its new set.
    Updated,
    UpdateFailed,
    Failed,
    Draining,
    /// The drain is over, and the manager may already have deleted the VM.
    Deleting,
}

impl Stage {
    pub fn reason(self) -> crate::Reason {
        use crate::Reason;
        match self {
            Self::Creating => Reason::Creating,
            Self::Joining => Reason::Joining,
            Self::Running => Reason::Running,
            Self::Unhealthy => Reason::Unhealthy,
            Self::Vacating => Reason::Vacating,
            Self::Updating => Reason::Updating,
            Self::Updated => Reason::Updated,
            Self::UpdateFailed => Reason::UpdateFailed,
            Self::Failed => Reason::Failed,
            Self::Draining => Reason::Draining,
            Self::Deleting => Reason::Deleting,
        }
    }

    /// Whether the machine's Node is expected to be up. A node that is being updated may well reboot.
    pub fn is_in_service(self) -> bool {
        matches!(self, Self::Running | Self::Unhealthy | Self::Vacating)
    }

    /// Whether the machine's health timeout is running.
    pub fn is_unhealthy(self) -> bool {
        matches!(self, Self::Unhealthy | Self::UpdateFailed)
    }

    /// Whether the machine has yet to join, and so needs its bootstrap token.
    pub fn needs_token(self) -> bool {
        matches!(self, Self::Creating | Self::Joining)
    }
}

/// A machine's stage and its clock. Both are stored on the machine, so that timeouts survive a restart of the manager.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub stage: Stage,
    /// When the stage began, moved forward by the time that the machine spent held.
    pub since: Option<Timestamp>,
    /// Since when the machine has been held by a problem that must not count against its timeout. The clock stands
    /// still for that time.
    pub held_since: Option<Timestamp>,
}

impl Progress {
    /// Returns the progress of a machine that is now in `stage`. A new stage restarts the clock, and `held` stops it.
    #[must_use]
    pub fn advance(self, stage: Stage, held: bool, now: Timestamp) -> Self {
        let same_stage = stage == self.stage;
        let since = match self.since {
            Some(since) if same_stage && held => since,
            _ if same_stage => self.clock_start(now),
            _ => now,
        };
        let held_since = match self.held_since {
            _ if !held => None,
            Some(held_since) if same_stage => Some(held_since),
            _ => Some(now),
        };
        Self { stage, since: Some(since), held_since }
    }

    /// Returns the time from which the stage's timeout counts: its beginning, moved forward by all the time spent held.
    pub fn clock_start(self, now: Timestamp) -> Timestamp {
        let held_for = self.held_since.map_or(Duration::ZERO, |held| between(held, now));
        self.since.map_or(now, |since| after(since, held_for).min(now))
    }

    /// Whether the stage began so recently that agents may be yet to finish setting up the Node.
    pub fn is_recent(self, now: Timestamp) -> bool {
        now < after(self.clock_start(now), SETTLE_TIME)
    }

    pub fn deadline(self, timeout: Duration, now: Timestamp) -> Timestamp {
        deadline(self.clock_start(now), timeout)
    }

    /// Returns when to poll a driver that has not finished: soon at first, and less often as the stage grows older.
    pub fn next_poll(self, now: Timestamp) -> Timestamp {
        let age = between(self.clock_start(now), now);
        after(now, (age / 4).clamp(Duration::from_millis(250), Duration::from_secs(10)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn f5_the_drain_clock_starts_with_the_drain() {
        let running = Progress { stage: Stage::Running, since: Some(at(0)), held_since: None };
        let draining = running.advance(Stage::Draining, false, at(9000));
        assert_eq!(draining.deadline(Duration::from_secs(60), at(9001)), at(9061));
        assert_eq!(draining.advance(Stage::Draining, false, at(9030)), draining);
    }

    #[test]
    fn a_driver_is_polled_at_a_quarter_of_the_stages_age_within_limits() {
        let deleting = Progress { stage: Stage::Deleting, since: Some(at(0)), held_since: None };
        for (age, pause_millis) in [(0, 250), (1, 250), (8, 2000), (40, 10_000), (9000, 10_000)] {
            assert_eq!(between(at(age), deleting.next_poll(at(age))).as_millis(), pause_millis, "after {age} s");
        }
    }

    #[test]
    fn time_spent_held_does_not_count() {
        let draining = Progress { stage: Stage::Draining, since: Some(at(0)), held_since: None };
        let held = draining.advance(Stage::Draining, true, at(10));
        assert_eq!(held.advance(Stage::Draining, true, at(300)), held);
        assert_eq!(held.deadline(Duration::from_secs(60), at(500)), at(551));
        assert_eq!(held.advance(Stage::Draining, false, at(500)), Progress { since: Some(at(490)), ..draining });
    }
}
