//! The annotations that make a buffer, or the size of a pool, depend on the hour.

use std::time::Duration;

use engine::calendar::{Period, Timetable};
use jiff::tz::{TimeZone, TimeZoneDatabase};

use super::labels::Labels;
use super::names::{SCHEDULE, SCHEDULE_LEAD, SIZE_SCHEDULE, TIME_ZONE};
use super::{Invalid, MAX_REPLICA_COUNT, read_annotation};

/// This is long enough for most clouds to bring up a node.
const DEFAULT_LEAD_MINUTES: u64 = 10;
/// A timetable looks at each minute of its lead.
const MAX_LEAD_MINUTES: u64 = 120;

/// Returns the zone of the object's schedules and windows, which is UTC unless it is annotated.
pub fn time_zone(annotations: &Labels) -> Result<TimeZone, Invalid> {
    let parse = |name: &str| {
        let zone = TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown());
        zone.ok_or_else(|| format!("{name:?} is not a time zone such as Europe/Berlin"))
    };
    Ok(read_annotation(annotations, TIME_ZONE, parse)?.unwrap_or(TimeZone::UTC))
}

/// Returns when a buffer is there, as a count of 1, if it has a schedule.
pub fn of_buffer(annotations: &Labels) -> Result<Option<Timetable>, Invalid> {
    timetable(annotations, SCHEDULE, |text| period(text, 1, "0 9 * * mon-fri for 8h"))
}

/// Returns a pool's size by the hour, if it has a schedule.
pub fn of_pool(annotations: &Labels) -> Result<Option<Timetable>, Invalid> {
    const EXAMPLE: &str = "0 9 * * mon-fri for 8h = 10";
    timetable(annotations, SIZE_SCHEDULE, |text| {
        let (when, size) = text.split_once('=').unwrap_or((text, ""));
        let size = size.trim().parse().ok().filter(|size| *size <= MAX_REPLICA_COUNT);
        let problem = || format!("{text:?} must end in a size from 0 to {MAX_REPLICA_COUNT}, as {EXAMPLE:?} does");
        period(when.trim(), size.ok_or_else(problem)?, EXAMPLE)
    })
}

fn timetable(
    annotations: &Labels,
    key: &str,
    parse: impl Fn(&str) -> Result<Period, String>,
) -> Result<Option<Timetable>, Invalid> {
    let parse_all = |list: &str| {
        list.split([';', '\n'])
            .map(str::trim)
            .filter(|text| !text.is_empty())
            .map(&parse)
            .collect::<Result<Vec<_>, _>>()
    };
    let Some(periods) = read_annotation(annotations, key, parse_all)?.filter(|periods| !periods.is_empty()) else {
        return Ok(None);
    };
    let lead = |text: &str| {
        let minutes = minutes(text).filter(|minutes| *minutes <= MAX_LEAD_MINUTES);
        minutes.ok_or_else(|| format!("{text:?} is not a time from 0m to 2h, in hours and minutes"))
    };
    let lead_minutes = read_annotation(annotations, SCHEDULE_LEAD, lead)?.unwrap_or(DEFAULT_LEAD_MINUTES);
    Ok(Some(Timetable { periods, zone: time_zone(annotations)?, lead_minutes }))
}

fn period(text: &str, count: u32, example: &str) -> Result<Period, String> {
    let problem = || format!("{text:?} is not a cron schedule with hours and minutes, such as {example:?}");
    let words: Vec<&str> = text.split_whitespace().collect();
    let [cron @ .., "for", duration] = &words[..] else { return Err(problem()) };
    let minutes = minutes(duration).filter(|minutes| *minutes > 0).ok_or_else(problem)?;
    Ok(Period { schedule: cron.join(" ").parse()?, duration: Duration::from_mins(minutes), count })
}

/// Parses a time such as `8h`, `90m` or `1h30m`.
fn minutes(text: &str) -> Option<u64> {
    let (hours, rest) = text.split_once('h').unwrap_or(("0", text));
    let minutes = if rest.is_empty() { "0" } else { rest.strip_suffix('m')? };
    Some(u64::from(hours.parse::<u16>().ok()?) * 60 + u64::from(minutes.parse::<u16>().ok()?))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use itertools::Itertools;

    use super::*;

    fn annotated(pairs: &[(&str, &str)]) -> Labels {
        pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
    }

    #[test]
    fn a_schedule_is_read_as_people_write_it() {
        // It is 09:00 on a Monday in Kolkata.
        let now = "2026-01-05T03:30:00Z".parse().unwrap();
        for (text, size) in [
            ("0 9 * * mon-fri for 8h = 10", 10),
            ("0 9 * * MON-FRI  for\t1h30m=10;", 10),
            ("@daily for 24h = 3\r\n10 9 * * * for 5m = 7\r\n", 7),
            ("11 9 * * * for 5m = 7", 1),
            ("0 22 * * * for 12h = 0", 0),
        ] {
            let timetable = of_pool(&annotated(&[(SIZE_SCHEDULE, text), (TIME_ZONE, " asia/kolkata ")]));
            assert_eq!(timetable.unwrap().unwrap().count(1, now), size, "{text}");
        }
        assert_eq!(of_buffer(&annotated(&[(SCHEDULE, " ; ")])), Ok(None));
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        for (key, text) in [
            (SCHEDULE, "0 9 * * mon-fri"),
            (SCHEDULE, "0 9 * * mon-fri for 8h = 3"),
            (SCHEDULE, "0 9 * * * for 0h"),
            (SCHEDULE, "0 9 * * * for 30s"),
            (SCHEDULE, "0 25 * * * for 1h"),
            (SCHEDULE, "0 0 30 2 * for 1h"),
            (SIZE_SCHEDULE, "0 9 * * * for 8h"),
            (SIZE_SCHEDULE, "0 9 * * * for 8h = -1"),
            (SIZE_SCHEDULE, "0 9 * * * for 8h = 100001"),
            (SCHEDULE_LEAD, "2h1m"),
            (TIME_ZONE, "Berlin"),
            (TIME_ZONE, "Etc/Unknown"),
            (TIME_ZONE, "../../etc/localtime"),
        ] {
            let annotations = annotated(&[(SCHEDULE, "@daily for 1h"), (key, text)]);
            let invalid = of_buffer(&annotations).and(of_pool(&annotations)).unwrap_err();
            assert_eq!(invalid.field, format!("metadata.annotations[{key}]"), "{text}");
        }
    }

    /// CEL cannot tell an unknown zone without failing, so the admission policy has the list.
    #[test]
    fn the_charts_time_zones_are_the_managers() {
        let names =
            TimeZoneDatabase::bundled().available().map(|name| name.as_str().to_lowercase() + "\n").collect_vec();
        let names: String = names.into_iter().sorted().collect();
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/files/time-zones.txt");
        if std::env::var_os("UPDATE_CRDS").is_some() {
            std::fs::write(&file, &names).unwrap();
        }
        let stored = std::fs::read_to_string(&file).unwrap();
        assert!(stored == names, "{} is stale: run `UPDATE_CRDS=1 cargo test --lib`", file.display());
    }
}
