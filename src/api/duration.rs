//! Durations in Go's syntax, such as `2h30m`.

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use regex_lite::Regex;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// The schema and the parser share this pattern, so that they accept the same texts.
const PATTERN: &str = r"^[-+]?(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$";
const MAX_DURATION: Duration = Duration::from_nanos(i64::MAX.unsigned_abs());

/// A duration together with the text that the user wrote, so that writing it back changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, DeserializeFromStr, SerializeDisplay)]
pub struct GoDuration {
    text: Box<str>,
    value: Duration,
}

impl GoDuration {
    /// Returns the duration. A negative timeout has already expired, so it reads as zero.
    pub fn get(&self) -> Duration {
        self.value
    }

    /// Returns the duration, or `None` if it is unset or zero. Use it for a timeout that would make no sense as zero.
    pub fn unless_zero(given: Option<&Self>) -> Option<Duration> {
        given.map(Self::get).filter(|timeout| !timeout.is_zero())
    }

    /// Parses a duration that must be positive.
    pub fn above_zero(text: &str) -> Result<Duration, String> {
        Self::unless_zero(Some(&text.parse()?)).ok_or_else(|| "it must be above 0".into())
    }

    /// Formats the duration as Go does, such as `1m0s` for `60s`.
    pub fn normalised(&self) -> String {
        let seconds = self.value.as_secs();
        let nanos = self.value.subsec_nanos();
        let fraction = format!(".{nanos:09}");
        let rest = format!("{}{}s", seconds % 60, fraction.trim_end_matches('0').trim_end_matches('.'));
        match (seconds / 3600, seconds / 60 % 60) {
            (0, 0) => rest,
            (0, minutes) => format!("{minutes}m{rest}"),
            (hours, minutes) => format!("{hours}h{minutes}m{rest}"),
        }
    }
}

impl FromStr for GoDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| Regex::new(PATTERN).expect("the pattern is valid"));
        if !GRAMMAR.is_match(text) {
            return Err(format!("{text:?} is not a duration such as 90s, 1.5h or 2h30m"));
        }
        let parsed = text.parse::<kube::core::Duration>().ok().filter(|&parsed| Duration::from(parsed) <= MAX_DURATION);
        let parsed = parsed.ok_or_else(|| format!("{text:?} is longer than a duration can be (292 years)"))?;
        Ok(Self { text: text.into(), value: if parsed.is_negative() { Duration::ZERO } else { parsed.into() } })
    }
}

impl std::fmt::Display for GoDuration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl JsonSchema for GoDuration {
    fn schema_name() -> Cow<'static, str> {
        "GoDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 64,
            // CEL's `duration` is Go's own parser, so the call fails on a duration that overflows.
            "x-kubernetes-validations": [{
                "rule": format!("self.matches(r'{PATTERN}') && duration(self) == duration(self)"),
                "message": "must be a duration such as 90s, 1.5h or 2h30m",
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, nanos) in [
            ("0", 0),
            ("-0", 0),
            ("+5s", 5_000_000_000),
            ("-5m", 0),
            ("90s", 90_000_000_000),
            ("1.5h", 5_400_000_000_000),
            ("2h0m0s", 7_200_000_000_000),
            (".5s", 500_000_000),
            ("5.s", 5_000_000_000),
            ("1s1m", 61_000_000_000),
            ("1ms2us3ns", 1_002_003),
            ("1µs1μs", 2_000),
        ] {
            let parsed: GoDuration = text.parse().unwrap();
            assert_eq!((parsed.get(), parsed.to_string()), (Duration::from_nanos(nanos), text.to_owned()));
        }
    }

    #[test]
    fn refuses_what_go_refuses() {
        for text in ["", "1hr", "5", "5s0", "s", ".s", "1d", "1H", " 1s", "1h 30m", "+-1s", "1e3s", "1s\n", "9999999h"]
        {
            assert!(text.parse::<GoDuration>().is_err(), "{text:?}");
        }
    }
}
