//! Finds a value that a user has forgotten to fill into one of our examples of user data.

use std::sync::LazyLock;

use regex_lite::Regex;

/// Matches a placeholder where the examples have it, outside a comment. A script's variable of that name stands
/// elsewhere, and is no mistake.
static UNFILLED: LazyLock<Regex> = LazyLock::new(|| {
    let before = r#"(?:(?:[eE]ndpoint|server|caCertHashes): *\[?["']?|//|sha256:|K10|join +)"#;
    Regex::new(&format!(r"(?m)^[^#\n]*{before}(API_ENDPOINT|SERVER_ADDRESS|CA_HASH)\b")).expect("the pattern is valid")
});

/// Returns the first placeholder that is left in the `user_data`, unless a `sed` command in there replaces it.
pub fn unfilled(user_data: &[u8]) -> Option<&str> {
    let text = str::from_utf8(user_data).ok()?;
    let found = UNFILLED.captures_iter(text).filter_map(|found| Some(found.get(1)?.as_str()));
    found.into_iter().find(|word| {
        ['/', '|', '#', ','].iter().all(|separator| !text.contains(&format!("s{separator}{word}{separator}")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_placeholder_of_each_example_is_found_until_it_is_filled_in() {
        let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/openstack/user-data")).unwrap();
        let mut found = 0;
        for example in examples {
            let mut text = std::fs::read_to_string(example.unwrap().path()).unwrap();
            while let Some(word) = unfilled(text.as_bytes()) {
                text = text.replace(word, "filled");
                found += 1;
            }
            assert!(!["API_ENDPOINT", "SERVER_ADDRESS", "CA_HASH"].iter().any(|word| text.contains(word)), "{text}");
        }
        assert_eq!(found, 8);
    }

    #[test]
    fn a_variable_or_a_comment_of_that_name_is_no_placeholder() {
        for text in [
            "API_ENDPOINT=a:1\nkubeadm join $API_ENDPOINT --hash sha256:${CA_HASH}",
            "# server: https://API_ENDPOINT",
            "env: [{name: API_ENDPOINT, value: a}]",
            "server: https://API_ENDPOINT_TWO",
            "server: API_ENDPOINT\nruncmd: [sed -i s/API_ENDPOINT/$(lookup)/ join.yaml]",
        ] {
            assert_eq!(unfilled(text.as_bytes()), None, "{text}");
        }
    }
}
