//! Taking secrets out of what a cloud says.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use regex_lite::Regex;

/// A shorter text is no secret, and hiding it would shred the message.
const SHORTEST_SECRET: usize = 4;
/// A value within a file is more often an ordinary word.
const SHORTEST_PART: usize = 6;
const LONGEST_MESSAGE: usize = 768;

/// A bootstrap token, which only some calls know; and a long stretch of base64, since an echo may be cut anywhere.
static SUSPECT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b|[A-Za-z0-9+/=]{80,}").expect("the pattern is valid"));
/// A value in a YAML, JSON or INI file: quoted, or the rest of its line.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"[:=]\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^{\["'\s].*))"#).expect("the pattern is valid")
});

/// The `message` without the `secrets`, as they are or as an echoed request would spell them, and cut to size.
pub fn redact<'a>(message: &str, secrets: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hidden = vec![false; message.len()];
    for spelling in secrets.into_iter().flat_map(spellings).filter(|spelling| spelling.len() >= SHORTEST_SECRET) {
        for (start, _) in message.match_indices(&spelling) {
            hidden[start..start + spelling.len()].fill(true);
        }
    }
    SUSPECT.find_iter(message).for_each(|found| hidden[found.range()].fill(true));

    let mut redacted = String::new();
    for (index, character) in message.char_indices() {
        match (hidden[index], index > 0 && hidden[index - 1]) {
            _ if redacted.len() >= LONGEST_MESSAGE => return redacted + "...",
            (false, _) => redacted.push(character),
            (true, false) => redacted.push_str("[redacted]"),
            (true, true) => {}
        }
    }
    redacted
}

fn spellings(secret: &[u8]) -> Vec<String> {
    let mut spellings = vec![STANDARD_NO_PAD.encode(secret), STANDARD_NO_PAD.encode(secret.trim_ascii())];
    for line in String::from_utf8_lossy(secret).lines().map(str::trim) {
        let json = serde_json::Value::from(line).to_string();
        let in_url = form_urlencoded::byte_serialize(line.as_bytes()).collect();
        spellings.extend([line.to_owned(), json[1..json.len() - 1].to_owned(), in_url]);
        let values = VALUE.captures_iter(line).filter_map(|found| found.iter().skip(1).flatten().next());
        spellings.extend(values.map(|value| value.as_str().to_owned()).filter(|value| value.len() >= SHORTEST_PART));
    }
    spellings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_secret_goes() {
        let secrets: [&[u8]; 3] = [b"p\"ss w\\rd\n", b"#cloud-config\n  token: abcdef.0123\n", b"1"];
        for (said, shown) in [
            ("login p\"ss w\\rd failed 1 time", "login [redacted] failed 1 time"),
            (r#"{"password":"p\"ss w\\rd"}"#, r#"{"password":"[redacted]"}"#),
            ("?p=p%22ss+w%5Crd&x", "?p=[redacted]&x"),
            ("got cCJzcyB3XHJkCg==", "got [redacted]=="),
            (r"bad: #cloud-config\n  token: abcdef.0123", r"bad: [redacted]\n  [redacted]"),
            (&format!("é {}...", "QUJD".repeat(30)), "é [redacted]..."),
        ] {
            assert_eq!(redact(said, secrets), shown);
        }
    }

    #[test]
    fn values_within_files_and_tokens_go_too() {
        let files: [&[u8]; 3] =
            [b"auth:\n  password: in yaml", br#"{"a": {"key": "in json", "b": 1}}"#, b"pw = 'in an ini'"];
        let said = "auth in yaml, in json, in an ini, abcdef.0123456789abcdef";
        assert_eq!(redact(said, files), "auth [redacted], [redacted], [redacted], [redacted]");
    }

    #[test]
    fn a_long_message_is_cut() {
        assert_eq!(redact(&"é ".repeat(9000), []).len(), LONGEST_MESSAGE + 3);
    }
}
