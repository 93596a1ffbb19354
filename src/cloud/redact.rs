//! Taking secrets out of what a cloud says.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

/// A shorter text is no secret, and hiding it would shred the message.
const SHORTEST_SECRET: usize = 4;
const LONGEST_MESSAGE: usize = 768;

/// The `message` without the `secrets`, as they are or as an echoed request would spell them, and cut to size.
pub fn redact<'a>(message: &str, secrets: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hidden = vec![false; message.len()];
    for spelling in secrets.into_iter().flat_map(spellings).filter(|spelling| spelling.len() >= SHORTEST_SECRET) {
        for (start, _) in message.match_indices(&spelling) {
            hidden[start..start + spelling.len()].fill(true);
        }
    }
    // An echo may be cut short, or start in mid-line, so long stretches of base64 go whatever they hold.
    let mut start = 0;
    for word in message.as_bytes().split(|byte| !byte.is_ascii_alphanumeric() && !b"+/=".contains(byte)) {
        if word.len() > 80 {
            hidden[start..start + word.len()].fill(true);
        }
        start += word.len() + 1;
    }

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
    fn a_long_message_is_cut() {
        assert_eq!(redact(&"é ".repeat(9000), []).len(), LONGEST_MESSAGE + 3);
    }
}
