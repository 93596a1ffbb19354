//! A count that changes by the hour: the size of a pool, or whether a buffer is there.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::Schedule;
use crate::time::after;

/// The `count` holds for the `duration` after each firing of the `schedule`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Period {
    pub schedule: Schedule,
    pub duration: Duration,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timetable {
    pub periods: Vec<Period>,
    pub zone: TimeZone,
    /// A higher count takes effect this much earlier, so that its machines are ready in time.
    pub lead_minutes: u64,
}

impl Timetable {
    /// Returns the count to have now. It is the `usual` one outside every period, and the highest of several periods.
    pub fn count(&self, usual: u32, now: Timestamp) -> u32 {
        let count_in = |minutes| {
            let clock = self.zone.to_datetime(after(now, Duration::from_mins(minutes)));
            let active = self.periods.iter().filter(|period| period.schedule.is_active(period.duration, clock));
            active.map(|period| period.count).max().unwrap_or(usual)
        };
        (0..=self.lead_minutes).map(count_in).max().unwrap_or(usual)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In 2026, Berlin's clocks skip from 02:00 to 03:00 on 29 March, and go back from 03:00 to 02:00 on 25 October.
    fn in_berlin(periods: &[(&str, u64, u32)], lead_minutes: u64) -> Timetable {
        let period = |&(cron, minutes, count): &(&str, u64, u32)| Period {
            schedule: cron.parse().unwrap(),
            duration: Duration::from_mins(minutes),
            count,
        };
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        Timetable { periods: periods.iter().map(period).collect(), zone, lead_minutes }
    }

    fn assert_counts(timetable: &Timetable, usual: u32, expected: &[(&str, u32)]) {
        for &(now, count) in expected {
            assert_eq!(timetable.count(usual, format!("2026-{now}").parse().unwrap()), count, "{now}");
        }
    }

    #[test]
    fn a_count_rises_ahead_of_its_period_and_falls_on_time() {
        let timetable = in_berlin(&[("0 9 * * *", 480, 10), ("0 12 * * *", 60, 20), ("0 22 * * *", 480, 0)], 10);
        let expected = [
            ("01-05T08:49:59+01", 2),
            ("01-05T08:50:00+01", 10),
            ("01-05T11:50:00+01", 20),
            ("01-05T13:00:00+01", 10),
            ("01-05T16:59:59+01", 10),
            ("01-05T17:00:00+01", 2),
            ("01-05T21:59:59+01", 2),
            ("01-05T22:00:00+01", 0),
            ("01-06T05:49:59+01", 0),
            ("01-06T05:50:00+01", 2),
        ];
        assert_counts(&timetable, 2, &expected);
    }

    #[test]
    fn a_period_keeps_its_hours_when_the_clocks_change() {
        let nights = in_berlin(&[("0 22 * * *", 480, 1)], 0);
        let ends = [("03-29T05:59+02", 1), ("03-29T06:00+02", 0), ("10-25T05:59+01", 1), ("10-25T06:00+01", 0)];
        assert_counts(&nights, 0, &ends);
        let days = in_berlin(&[("0 9 * * *", 480, 1)], 0);
        let starts = [("03-28T07:00Z", 0), ("03-29T07:00Z", 1), ("10-24T07:00Z", 1), ("10-25T07:00Z", 0)];
        assert_counts(&days, 0, &starts);
        // The day of 25 hours leaves no gap before the next.
        assert_counts(&in_berlin(&[("@daily", 24 * 60, 1)], 0), 0, &[("10-25T23:30+01", 1)]);
    }

    #[test]
    fn a_period_may_begin_in_the_hour_that_is_skipped_or_repeated() {
        let timetable = in_berlin(&[("30 2 * * *", 60, 1)], 10);
        let skipped = [("03-29T01:49+01", 0), ("03-29T01:50+01", 1), ("03-29T03:29+02", 1), ("03-29T03:30+02", 0)];
        assert_counts(&timetable, 0, &skipped);
        let repeated = [("10-25T02:20+02", 1), ("10-25T02:00+01", 0), ("10-25T02:20+01", 1), ("10-25T03:30+01", 0)];
        assert_counts(&timetable, 0, &repeated);
    }
}
