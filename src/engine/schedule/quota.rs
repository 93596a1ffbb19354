//! A cloud's quota, which all the pools that it applies to share.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quota {
    /// The name under which an instance type's `quota_use` has it.
    pub id: String,
    pub limit: u64,
    /// What is counted, as it reads after a number.
    pub unit: String,
    pub left: i64,
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cloud's quota of {} {}", self.limit, self.unit)
    }
}

impl Quota {
    /// Returns what is left of a quota, now that the cloud has `reported` how much it sees left.
    ///
    /// The cloud counts a machine from some unknown moment of its creation, so all, some or none of what is `in_flight`
    /// is yet to come off the report. Within that range our own `expected` figure, which has every launch, is the best.
    pub fn reconcile(expected: Option<i64>, reported: i64, in_flight: i64) -> i64 {
        let least = reported.saturating_sub(in_flight.max(0));
        expected.map_or(least, |expected| expected.clamp(least, reported))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_in_flight_counts_once_whether_or_not_the_cloud_has_seen_it() {
        for (case, expected, reported, in_flight, left) in [
            ("the first report", None, 10, 4, 6),
            ("the cloud has not seen the launch", Some(6), 10, 4, 6),
            ("the cloud has seen it", Some(6), 6, 4, 6),
            ("somebody else has taken more", Some(6), 1, 4, 1),
            ("the quota was raised", Some(6), 30, 4, 26),
            ("nothing is in flight", Some(0), 8, 0, 8),
            ("the quota was lowered below its use", Some(6), -3, 0, -3),
        ] {
            assert_eq!(Quota::reconcile(expected, reported, in_flight), left, "{case}");
        }
    }
}
