//! Disruption budgets: how many nodes may be disrupted at once, and when.

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::DisruptionReason;
use crate::calendar::Schedule;
use crate::rollout::Portion;

const MINUTES_PER_DAY: i64 = 24 * 60;
const MINUTES_PER_WEEK: i64 = 7 * MINUTES_PER_DAY;

/// A weekly time window, measured in minutes of a week that starts on Monday.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    start: i64,
    length: i64,
}

impl Window {
    /// Returns the window on `day` (0 is Monday) between two minutes of the day. If `to` is not after `from`, the
    /// window ends on the next day.
    pub fn new(day: i64, from: i64, to: i64) -> Self {
        Self {
            start: day * MINUTES_PER_DAY + from,
            length: if to > from { to - from } else { to + MINUTES_PER_DAY - from },
        }
    }

    fn contains(self, clock: DateTime) -> bool {
        let day = i64::from(clock.weekday().to_monday_zero_offset());
        let minute = day * MINUTES_PER_DAY + i64::from(clock.hour()) * 60 + i64::from(clock.minute());
        (minute - self.start).rem_euclid(MINUTES_PER_WEEK) < self.length
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The smallest limit that applies holds. Where none applies, there is no bound.
    pub limits: Vec<NodeLimit>,
    /// The windows in which a disruption may start. A budget without windows is always open.
    pub windows: Vec<Window>,
    /// The windows and the schedules go by the wall clock of this zone.
    pub zone: TimeZone,
}

/// How many nodes may be leaving at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeLimit {
    pub nodes: Portion,
    /// The reasons that the limit is for, or `None` for all.
    pub reasons: Option<Vec<DisruptionReason>>,
    /// The limit holds for this long after each firing, or else always.
    pub schedule: Option<(Schedule, Duration)>,
}

impl NodeLimit {
    pub fn always(nodes: Portion) -> Self {
        Self { nodes, reasons: None, schedule: None }
    }

    /// Returns the limit for a total of `nodes`. A share is rounded up.
    pub(super) fn of(&self, nodes: usize) -> usize {
        self.nodes.of(nodes.try_into().unwrap_or(u32::MAX), u64::div_ceil) as usize
    }
}

impl Budget {
    pub fn is_open(&self, now: Timestamp) -> bool {
        self.windows.is_empty() || self.windows.iter().any(|window| window.contains(self.zone.to_datetime(now)))
    }

    fn limits_for(&self, reason: DisruptionReason) -> impl Iterator<Item = &NodeLimit> {
        self.limits.iter().filter(move |limit| limit.reasons.as_ref().is_none_or(|listed| listed.contains(&reason)))
    }

    /// Whether the budget lets a command continue. Windows and schedules limit only when a command may start, which is
    /// at its first launch.
    pub fn allows_command(&self, reason: DisruptionReason, has_launched: bool, now: Timestamp) -> bool {
        let is_stopped = self.limits_for(reason).any(|limit| limit.schedule.is_none() && limit.of(1) == 0);
        !is_stopped && (has_launched || self.allows(reason, 1, 0, now) > 0)
    }

    /// Returns how many more of a total of `nodes` may be disrupted now for the `reason`, given that `leaving` of them
    /// already are for any.
    pub fn allows(&self, reason: DisruptionReason, nodes: usize, leaving: usize, now: Timestamp) -> usize {
        let clock = self.zone.to_datetime(now);
        let is_active = |limit: &&NodeLimit| {
            limit.schedule.as_ref().is_none_or(|(schedule, duration)| schedule.is_active(*duration, clock))
        };
        let max_nodes = self.limits_for(reason).filter(is_active).map(|limit| limit.of(nodes)).min();
        if self.is_open(now) { max_nodes.unwrap_or(usize::MAX).saturating_sub(leaving) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::DisruptionReason::{Drifted, Empty, Underutilized};
    use super::*;

    #[test]
    fn a_share_is_rounded_up_and_holds_only_within_a_window() {
        let limits = vec![NodeLimit::always(Portion::Percent(10))];
        let sunday_night = Budget { limits, windows: vec![Window::new(6, 22 * 60, 2 * 60)], zone: TimeZone::UTC };
        for (nodes, leaving, now, expected) in [
            (11, 0, "2024-01-07T22:00:00Z", 2),
            (11, 1, "2024-01-08T01:59:59Z", 1),
            (1, 3, "2024-01-08T01:00:00Z", 0),
            (11, 0, "2024-01-08T02:00:00Z", 0),
            (11, 0, "2024-01-06T23:00:00Z", 0),
        ] {
            assert_eq!(sunday_night.allows(Empty, nodes, leaving, now.parse().unwrap()), expected, "{now}");
        }
        let closed = "2024-01-08T02:00:00Z".parse().unwrap();
        let goes_on = [false, true].map(|has_launched| sunday_night.allows_command(Empty, has_launched, closed));
        assert_eq!(goes_on, [false, true]);
        let none =
            Budget { limits: vec![NodeLimit::always(Portion::Count(0))], windows: Vec::new(), zone: TimeZone::UTC };
        assert!(!none.allows_command(Empty, true, closed));
    }

    #[test]
    fn windows_and_schedules_follow_their_zone_through_a_change_of_its_clocks() {
        let zone = TimeZone::posix("EST5EDT,M3.2.0,M11.1.0").unwrap();
        let sunday = Some(("0 0 * * sun".parse().unwrap(), Duration::from_hours(24)));
        let limits = vec![NodeLimit { nodes: Portion::Count(0), reasons: None, schedule: sunday }];
        let frozen = Budget { limits, windows: Vec::new(), zone: zone.clone() };
        let mornings = Budget { limits: Vec::new(), windows: vec![Window::new(6, 60, 4 * 60)], zone };
        // New York's Sunday has 23 hours on 8 March 2026, and 25 on 1 November.
        for (budget, now, is_allowed) in [
            (&frozen, "03-07T23:59-05", true),
            (&frozen, "03-08T23:59-04", false),
            (&frozen, "03-09T00:00-04", true),
            (&frozen, "11-01T23:59-05", false),
            (&frozen, "11-02T00:00-05", true),
            (&mornings, "03-08T00:59-05", false),
            (&mornings, "03-08T03:59-04", true),
            (&mornings, "03-08T04:00-04", false),
            (&mornings, "11-01T01:00-04", true),
            (&mornings, "11-01T03:59-05", true),
            (&mornings, "11-01T04:00-05", false),
        ] {
            assert_eq!(budget.allows(Drifted, 1, 0, format!("2026-{now}").parse().unwrap()) > 0, is_allowed, "{now}");
        }
    }

    #[test]
    fn the_smallest_active_limit_for_a_reason_holds() {
        let office_hours = Some(("0 9 * * *".parse().unwrap(), Duration::from_hours(8)));
        let limits = vec![
            NodeLimit { nodes: Portion::Percent(20), reasons: Some(vec![Empty, Drifted]), schedule: None },
            NodeLimit { nodes: Portion::Count(3), reasons: Some(vec![Drifted]), schedule: None },
            NodeLimit { nodes: Portion::Count(0), reasons: Some(vec![Drifted, Underutilized]), schedule: office_hours },
        ];
        let budget = Budget { limits, windows: Vec::new(), zone: TimeZone::UTC };
        let [noon, night] = ["2024-01-08T12:00:00Z", "2024-01-08T23:00:00Z"].map(|time| time.parse().unwrap());
        let allowed = |now| [Empty, Drifted, Underutilized].map(|reason| budget.allows(reason, 21, 1, now));
        assert_eq!(allowed(noon), [4, 0, 0]);
        assert_eq!(allowed(night), [4, 2, usize::MAX - 1]);
        let goes_on = [false, true].map(|has_launched| budget.allows_command(Drifted, has_launched, noon));
        assert_eq!(goes_on, [false, true]);
    }
}
