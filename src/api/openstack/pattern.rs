use std::str::FromStr;

use regex_lite::Regex;

/// A pattern that matches whole names: a glob with `*` and `?`, or a regular expression after `~`. A leading `!`
/// negates either form.
#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    negated: bool,
}

impl Pattern {
    /// Whether the `text`, read as a pattern, matches only itself.
    pub fn is_literal(text: &str) -> bool {
        !text.starts_with(['!', '~']) && !text.contains(['*', '?'])
    }

    pub fn matches(&self, name: &str) -> bool {
        self.regex.is_match(name) != self.negated
    }

    /// Whether the patterns select the name: no negated pattern excludes it, and, if there are positive patterns, at
    /// least one matches it.
    pub fn select(patterns: &[Self], name: &str) -> bool {
        let mut positive = patterns.iter().filter(|pattern| !pattern.negated).peekable();
        patterns.iter().filter(|pattern| pattern.negated).all(|pattern| pattern.matches(name))
            && (positive.peek().is_none() || positive.any(|pattern| pattern.matches(name)))
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let positive = text.strip_prefix('!').unwrap_or(text);
        let wildcard = |character: char| match character {
            '*' => ".*".to_owned(),
            '?' => ".".to_owned(),
            other => regex_lite::escape(&other.to_string()),
        };
        let source = positive.strip_prefix('~').map_or_else(|| positive.chars().map(wildcard).collect(), String::from);
        // Compile the expression alone first, or `a)|(b` would escape the anchors.
        let regex = Regex::new(&source)
            .and_then(|_| Regex::new(&format!("^(?:{source})$")))
            .map_err(|error| format!("{text:?} is no pattern: {error}"))?;
        Ok(Self { regex, negated: text.starts_with('!') })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        for (pattern, name, matches) in [
            ("m1.small", "m1.small", true),
            ("m1.small", "m1-small", false),
            ("web", "web-1", false),
            ("c?-*", "c2-m4", true),
            ("a(*", "a(b", true),
            ("!gpu-*", "gpu-1", false),
            ("~a|b[0-9]", "b1", true),
            ("~a|b", "ab", false),
            ("!~a.*", "b", true),
        ] {
            assert_eq!(pattern.parse::<Pattern>().unwrap().matches(name), matches, "{pattern} {name}");
        }
        assert!("~(".parse::<Pattern>().is_err());
    }
}
