//! The priority expander's ConfigMap.

use std::collections::BTreeMap;

use regex_lite::Regex;

use super::names::PRIORITIES_KEY;
use crate::api::Invalid;

/// The node group name patterns with their priorities, sorted from the highest priority to the lowest.
#[derive(Debug)]
pub struct Priorities(Vec<(i64, Regex)>);

impl Priorities {
    pub fn parse(text: Option<&str>) -> Result<Self, Invalid> {
        let field = format!("data.{PRIORITIES_KEY}");
        let options = serde_saphyr::options! { with_snippet: false };
        let given: Option<BTreeMap<i64, Option<Vec<String>>>> =
            serde_saphyr::from_str_with_options(text.unwrap_or_default(), options).map_err(|error| {
                Invalid::new(&field, format!("must map whole numbers to lists of regular expressions: {error}"))
            })?;
        let mut all = Vec::new();
        for (priority, patterns) in given.into_iter().flatten().rev() {
            for pattern in patterns.into_iter().flatten() {
                let invalid = |error| Invalid::new(format!("{field}[{priority}]"), format!("{pattern:?}: {error}"));
                all.push((priority, Regex::new(&pattern).map_err(invalid)?));
            }
        }
        if all.is_empty() { Err(Invalid::new(field, "must list a pattern")) } else { Ok(Self(all)) }
    }

    /// Returns the highest priority that has a pattern matching the node group's name.
    pub fn of(&self, group: &str) -> Option<i64> {
        self.0.iter().find(|(_, pattern)| pattern.is_match(group)).map(|(priority, _)| *priority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_pattern_that_is_found_in_a_name_counts_however_the_file_was_saved() {
        let clean = "10:\n  - .*\\.large\n  - spot\n50:\n  - ^spot-\n-3: [7]\n";
        let json = r#"{"50": ["^spot-"], "10": [".*\\.large", "spot"], "-3": ["7"]}"#;
        for text in [clean, &clean.replace('\n', " \r\n"), &format!("\u{feff}# ours\n---\n{clean}0:\n"), json] {
            let priorities = Priorities::parse(Some(text)).unwrap();
            let found = ["spot-a", "a-spot", "m.large-1", "pool-7", "mlarge"].map(|name| priorities.of(name));
            assert_eq!(found, [Some(50), Some(10), Some(10), Some(-3), None], "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            (None, "must list a pattern"),
            (Some("high: [a]"), "whole numbers"),
            (Some("1: a"), "line 1"),
            (Some("1: [a]\n1: [b]"), "duplicate"),
            (Some("1: ['(a']"), "data.priorities[1]: \"(a\""),
        ] {
            let error = Priorities::parse(text).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains('\n'), "{error}");
        }
    }
}
