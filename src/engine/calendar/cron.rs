//! A cron schedule.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::civil::{DateTime, datetime};

/// The parser looks no further back than this.
const EPOCH: DateTime = datetime(1970, 1, 1, 0, 0, 0, 0);

/// Five fields or a name such as `@daily`, together with the text that the user wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    text: Arc<str>,
    cron: Arc<Cron>,
}

impl Schedule {
    /// Whether the schedule has fired within the last `duration` before the wall `clock`'s time.
    pub fn is_active(&self, duration: Duration, clock: DateTime) -> bool {
        let second = clock.with().subsec_nanosecond(0).build().unwrap_or(clock);
        self.next_after(second.saturating_sub(duration).max(EPOCH)).is_some_and(|fired| fired <= clock)
    }

    fn next_after(&self, moment: DateTime) -> Option<DateTime> {
        self.cron.find_next_occurrence(&moment, false).ok()
    }
}

impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        // The parser lacks this one name.
        let line = if text.trim() == "@midnight" { "@daily" } else { text };
        let cron = parser.build().parse(line).map_err(|error| format!("{text:?} is not a cron schedule: {error}"))?;
        let schedule = Self { text: text.into(), cron: Arc::new(cron) };
        // A budget that was meant to forbid something would silently allow it.
        schedule.next_after(EPOCH).map(|_| schedule).ok_or_else(|| format!("{text:?} never fires"))
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_is_active_for_its_duration_after_each_firing() {
        // 2024-01-08 was a Monday.
        for (text, hours, now, expected) in [
            ("0 9 * * mon-fri", 8, "2024-01-08T08:59:59.9", false),
            ("0 9 * * mon-fri", 8, "2024-01-08T09:00:00", true),
            ("0 9 * * MON-FRI", 8, "2024-01-08T16:59:59.9", true),
            ("0 9 * * 1-5", 8, "2024-01-08T17:00:00", false),
            ("0 9 ? * 1-5", 8, "2024-01-07T12:00:00", false),
            ("0 22 * * 0", 4, "2024-01-08T01:00:00", true),
            ("0 0 1 * mon", 1, "2024-01-08T00:30:00", true),
            ("0 5/6 * * *", 1, "2024-01-08T11:30:00", true),
            ("@midnight", 24, "2024-01-08T00:00:00", true),
            ("@daily", 24, "2024-01-08T23:59:59.9", true),
            ("@daily", 0, "2024-01-08T00:00:00", false),
            ("@yearly", 2_000_000, "2024-01-08T00:00:00", true),
        ] {
            let schedule: Schedule = text.parse().unwrap();
            assert_eq!(schedule.is_active(Duration::from_hours(hours), now.parse().unwrap()), expected, "{text} {now}");
        }
    }

    #[test]
    fn a_line_that_is_no_schedule_or_never_fires_is_refused() {
        for text in ["", "0 9 * *", "0 0 9 * * *", "61 * * * *", "0 17-9 * * *", "*/0 * * * *", "0 0 30 2 *", "@reboot"]
        {
            assert!(text.parse::<Schedule>().unwrap_err().contains(&format!("{text:?}")), "{text}");
        }
    }
}
