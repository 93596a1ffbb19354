//! The annotations that give a pool its disruption budget, or add to it.

use std::collections::BTreeMap;

use engine::disrupt::{Budget, NodeLimit, Window};
use engine::rollout::Portion;

use crate::api::names::{BUDGET, PAUSED, WINDOWS};
use crate::api::{IntOrPercent, Invalid, schedules};

const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// The `limits` are those of the pool's spec. A kind whose spec has no such field gets 10%, unless it is annotated.
pub fn budget(annotations: &BTreeMap<String, String>, limits: Option<Vec<NodeLimit>>) -> Result<Budget, Invalid> {
    let invalid = |key: &str, problem: String| Invalid::new(format!("annotation {key}"), problem);
    let annotated = match annotations.get(BUDGET) {
        _ if annotations.get(PAUSED).is_some_and(|value| !value.eq_ignore_ascii_case("false")) => {
            Some(Portion::Count(0))
        }
        Some(text) => Some(text.parse::<IntOrPercent>().map_err(|problem| invalid(BUDGET, problem))?.0),
        None => limits.is_none().then_some(Portion::Percent(10)),
    };
    let limits = limits.into_iter().flatten().chain(annotated.map(NodeLimit::always)).collect();
    let mut all = Vec::new();
    let list = annotations.get(WINDOWS).map_or("", String::as_str);
    for text in list.split([';', '\n']).map(str::trim).filter(|text| !text.is_empty()) {
        let problem = || format!("{text:?} is not a window such as 22:00-04:00 or Mon-Fri,Sun 01:00-05:00");
        all.extend(windows(&text.to_lowercase()).ok_or_else(|| invalid(WINDOWS, problem()))?);
    }
    Ok(Budget { limits, windows: all, zone: schedules::time_zone(annotations)? })
}

/// Parses a lower-case window such as `mon-fri,sun 01:00-05:00` into one [`Window`] for each day.
fn windows(text: &str) -> Option<Vec<Window>> {
    let (days, times) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
    let minute = |time: &str| {
        let (hours, minutes) = time.trim().split_once(':')?;
        let hours: u8 = hours.parse().ok()?;
        let minutes: u8 = minutes.parse().ok().filter(|minutes| *minutes < 60)?;
        Some(i64::from(hours) * 60 + i64::from(minutes)).filter(|minute| *minute <= 24 * 60)
    };
    let day = |name: &str| (0..).zip(DAYS).find(|(_, known)| *known == name.trim()).map(|(day, _): (i64, _)| day);
    let (from, to) = times.split_once('-')?;
    let from = minute(from)?;
    let to = minute(to)?;
    let mut windows = Vec::new();
    for range in if days.trim().is_empty() { "mon-sun" } else { days }.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first = day(first)?;
        let last = day(last)?;
        windows.extend((first..=first + (last - first).rem_euclid(7)).map(|day| Window::new(day % 7, from, to)));
    }
    Some(windows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_are_read_as_people_write_them() {
        let read = |text: &str| budget(&[(WINDOWS.into(), text.into())].into(), None);
        // This day is a Saturday.
        let now = "2024-01-06T01:30:00Z".parse().unwrap();
        for (text, open) in [
            ("", true),
            ("01:00-02:00", true),
            ("Mon-Fri 01:00-02:00", false),
            ("mon - fri 22:00 - 2:00", true),
            ("Fri-Mon 00:00-24:00", true),
            ("Tue, Sat 01:00-01:30", false),
            ("Sun 01:00-02:00;\r\nSAT 01:30-01:31;\r\n", true),
        ] {
            assert_eq!(read(text).unwrap().is_open(now), open, "{text}");
        }
        for text in ["Sat", "Samstag 01:00-02:00", "01:00-25:00", "1-2", "01:00-02:00 CET", "0 1 * * *"] {
            assert!(read(text).unwrap_err().to_string().contains(text), "{text}");
        }
    }
}
