//! How far a machine has come, and the clock that its timeouts run on.

use std::time::Duration;

use jiff::Timestamp;

use crate::time::{after, between, deadline};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(PartialOrd, Ord, Hash))]
pub enum Stage {
    #[default]
    Creating,
    Joining,
    Running,
    /// It has joined, and its Node ails.
    Unhealthy,
    /// Its node is being drained for an update in place.
    Vacating,
    /// Its node's agent is at work.
    Updating,
    /// It has yet to move to its new set.
    Updated,
    UpdateFailed,
    Failed,
    Draining,
    /// The drain is over, and the VM may be gone by our own hand.
    Deleting,
}

impl Stage {
    /// Whether its Node is expected to be up. One that is being updated may well reboot.
    pub fn is_in_service(self) -> bool {
        matches!(self, Self::Running | Self::Unhealthy | Self::Vacating)
    }

    /// Whether its health timeout is running.
    pub fn is_ailing(self) -> bool {
        matches!(self, Self::Unhealthy | Self::UpdateFailed)
    }

    pub fn needs_token(self) -> bool {
        matches!(self, Self::Creating | Self::Joining)
    }
}

/// Stored on the machine, so that clocks survive a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub stage: Stage,
    /// When the stage began, moved on by the time spent held.
    pub since: Option<Timestamp>,
    /// While a machine is held, its clock stands still.
    pub held_since: Option<Timestamp>,
}

impl Progress {
    #[must_use]
    pub fn advance(self, stage: Stage, held: bool, now: Timestamp) -> Self {
        let same_stage = stage == self.stage;
        let since = match self.since {
            Some(since) if same_stage && held => since,
            _ if same_stage => self.clock_start(now),
            _ => now,
        };
        let held_since = held.then(|| self.held_since.filter(|_| same_stage).unwrap_or(now));
        Self { stage, since: Some(since), held_since }
    }

    /// When the stage would have begun, had the machine never been held.
    pub fn clock_start(self, now: Timestamp) -> Timestamp {
        let held_for = self.held_since.map_or(Duration::ZERO, |held| between(held, now));
        self.since.map_or(now, |since| after(since, held_for).min(now))
    }

    pub fn deadline(self, timeout: Duration, now: Timestamp) -> Timestamp {
        deadline(self.clock_start(now), timeout)
    }

    /// When to ask a driver again that has not finished: soon at first, then ever more rarely.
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
