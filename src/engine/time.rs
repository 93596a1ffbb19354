//! Deadline arithmetic that cannot overflow, whatever a user wrote.

use std::time::Duration;

use jiff::Timestamp;

/// Returns `start + span`, or the latest possible time if that overflows.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// Returns the time from `start` to `end`, or zero if `end` comes first.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    Duration::try_from(end.duration_since(start)).unwrap_or_default()
}

/// Returns the time at which `timeout` has certainly passed since a stored time.
///
/// Kubernetes truncates stored times to whole seconds, so one second is added: no timeout may run out early.
pub fn deadline(stored: Timestamp, timeout: Duration) -> Timestamp {
    if timeout.is_zero() { Timestamp::MIN } else { after(stored, timeout.saturating_add(Duration::from_secs(1))) }
}

/// Returns the start of the next minute, which is the earliest that a schedule can change.
pub fn next_minute(now: Timestamp) -> Timestamp {
    Timestamp::from_second((now.as_second().div_euclid(60) + 1) * 60).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_is_never_early_and_never_overflows() {
        assert_eq!(deadline(at(100), Duration::from_secs(5)), at(106));
        assert!(deadline(at(100), Duration::ZERO) < at(100));
        assert_eq!(deadline(at(100), Duration::MAX), Timestamp::MAX);
        assert_eq!(between(at(9), at(3)), Duration::ZERO);
        assert_eq!([at(60), at(119)].map(next_minute), [at(120); 2]);
    }
}
