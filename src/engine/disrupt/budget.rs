//! Disruption budgets: how many nodes may be disrupted at once, and when.

use jiff::Timestamp;

use crate::rollout::Portion;

const MINUTES_PER_DAY: i64 = 24 * 60;
const MINUTES_PER_WEEK: i64 = 7 * MINUTES_PER_DAY;
/// The minute of the week at which the Unix epoch falls. It was a Thursday.
const EPOCH_MINUTE: i64 = 3 * MINUTES_PER_DAY;

/// A weekly time window, measured in minutes of a week that starts on Monday, in UTC.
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

    fn contains(self, now: Timestamp) -> bool {
        (now.as_second().div_euclid(60) + EPOCH_MINUTE - self.start).rem_euclid(MINUTES_PER_WEEK) < self.length
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub nodes: Portion,
    /// The windows in which a disruption may start. A budget without windows is always open.
    pub windows: Vec<Window>,
}

impl Budget {
    pub fn is_open(&self, now: Timestamp) -> bool {
        self.windows.is_empty() || self.windows.iter().any(|window| window.contains(now))
    }

    /// Whether the budget lets a command continue. A window limits only when a command may start, which is at its first
    /// launch.
    pub fn allows_command(&self, has_launched: bool, now: Timestamp) -> bool {
        self.nodes.of(1, u64::div_ceil) > 0 && (has_launched || self.is_open(now))
    }

    /// Returns how many more of a total of `nodes` may be disrupted now, given that `leaving` of them already are.
    pub fn allows(&self, nodes: usize, leaving: usize, now: Timestamp) -> usize {
        let max_nodes = self.nodes.of(nodes.try_into().unwrap_or(u32::MAX), u64::div_ceil) as usize;
        if self.is_open(now) { max_nodes.saturating_sub(leaving) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_rounded_up_and_holds_only_within_a_window() {
        let sunday_night = Budget { nodes: Portion::Percent(10), windows: vec![Window::new(6, 22 * 60, 2 * 60)] };
        for (nodes, leaving, now, expected) in [
            (11, 0, "2024-01-07T22:00:00Z", 2),
            (11, 1, "2024-01-08T01:59:59Z", 1),
            (1, 3, "2024-01-08T01:00:00Z", 0),
            (11, 0, "2024-01-08T02:00:00Z", 0),
            (11, 0, "2024-01-06T23:00:00Z", 0),
        ] {
            assert_eq!(sunday_night.allows(nodes, leaving, now.parse().unwrap()), expected, "{now}");
        }
        let closed = "2024-01-08T02:00:00Z".parse().unwrap();
        assert_eq!([false, true].map(|has_launched| sunday_night.allows_command(has_launched, closed)), [false, true]);
        assert!(!Budget { nodes: Portion::Count(0), windows: Vec::new() }.allows_command(true, closed));
    }
}
