//! Removes secrets from a cloud's error messages.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use regex_lite::Regex;

/// The shortest secret that is redacted. Anything shorter is no real secret, and hiding it would garble the message.
const MIN_SECRET_LENGTH: usize = 4;
/// The shortest value inside a secret file that is redacted. The limit is higher, because such values are often
/// ordinary words.
const MIN_VALUE_LENGTH: usize = 6;
const MAX_MESSAGE_LENGTH: usize = 768;

/// Matches what is redacted even if it is not a known secret: a bootstrap token, which only some calls know, and a long
/// run of base64, because an echoed request may be truncated anywhere.
static LIKELY_SECRET: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b|[A-Za-z0-9+/=]{80,}").expect("the pattern is valid"));
/// Matches a value in a YAML, JSON or INI file: either a quoted string, or the rest of the line.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"[:=]\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^{\["'\s].*))"#).expect("the pattern is valid")
});

/// Returns the `message`, truncated, with the `secrets` hidden, both verbatim and as an echoed request would encode
/// them.
pub fn redact<'a>(message: &str, secrets: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hidden = vec![false; message.len()];
    for encoded in secrets.into_iter().flat_map(encodings).filter(|encoded| encoded.len() >= MIN_SECRET_LENGTH) {
        for (start, _) in message.match_indices(&encoded) {
            hidden[start..start + encoded.len()].fill(true);
        }
    }
    for found in LIKELY_SECRET.find_iter(message) {
        hidden[found.range()].fill(true);
    }

    let mut redacted = String::new();
    for (index, character) in message.char_indices() {
        if redacted.len() >= MAX_MESSAGE_LENGTH {
            return redacted + "...";
        }
        match (hidden[index], index > 0 && hidden[index - 1]) {
            (false, _) => redacted.push(character),
            (true, false) => redacted.push_str("[redacted]"),
            (true, true) => {}
        }
    }
    redacted
}

/// Returns the forms in which a message may contain the `secret`: in base64, line by line (plain, JSON-escaped and
/// URL-encoded), and as single values of a file.
fn encodings(secret: &[u8]) -> Vec<String> {
    let mut encodings = vec![STANDARD_NO_PAD.encode(secret), STANDARD_NO_PAD.encode(secret.trim_ascii())];
    for line in String::from_utf8_lossy(secret).lines().map(str::trim) {
        let json = serde_json::Value::from(line).to_string();
        let in_url = form_urlencoded::byte_serialize(line.as_bytes()).collect();
        encodings.extend([line.to_owned(), json[1..json.len() - 1].to_owned(), in_url]);
        let values = VALUE.captures_iter(line).filter_map(|found| found.iter().skip(1).flatten().next());
        encodings.extend(values.map(|value| value.as_str().to_owned()).filter(|value| value.len() >= MIN_VALUE_LENGTH));
    }
    encodings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_of_a_secret_is_redacted() {
        let secrets: [&[u8]; 3] = [b"p\"ss w\\rd\n", b"#cloud-config\n  token: abcdef.0123\n", b"1"];
        for (message, expected) in [
            ("login p\"ss w\\rd failed 1 time", "login [redacted] failed 1 time"),
            (r#"{"password":"p\"ss w\\rd"}"#, r#"{"password":"[redacted]"}"#),
            ("?p=p%22ss+w%5Crd&x", "?p=[redacted]&x"),
            ("got cCJzcyB3XHJkCg==", "got [redacted]=="),
            (r"bad: #cloud-config\n  token: abcdef.0123", r"bad: [redacted]\n  [redacted]"),
            (&format!("é {}...", "QUJD".repeat(30)), "é [redacted]..."),
        ] {
            assert_eq!(redact(message, secrets), expected);
        }
    }

    #[test]
    fn values_within_files_and_tokens_are_redacted() {
        let files: [&[u8]; 3] =
            [b"auth:\n  password: in yaml", br#"{"a": {"key": "in json", "b": 1}}"#, b"pw = 'in an ini'"];
        let message = "auth in yaml, in json, in an ini, abcdef.0123456789abcdef";
        assert_eq!(redact(message, files), "auth [redacted], [redacted], [redacted], [redacted]");
    }

    #[test]
    fn a_long_message_is_truncated() {
        assert_eq!(redact(&"é ".repeat(9000), []).len(), MAX_MESSAGE_LENGTH + 3);
    }
}
