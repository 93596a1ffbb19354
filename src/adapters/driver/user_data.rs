//! Filling the placeholders in a class's user data, which need not be text.

use engine::Reason;
use engine::lifecycle::Trouble;

/// The limit of the rendered user data. A Secret holds half of this, and a gRPC server takes twice as much by default.
const MAX_BYTES: usize = 2 << 20;
const TOKEN: &str = "<<BOOTSTRAP_TOKEN>>";
const NAME: &str = "<<MACHINE_NAME>>";

/// Returns the text as it is and URL-encoded, since Ignition embeds files as URLs.
fn encodings(text: &str) -> [String; 2] {
    [text.to_owned(), form_urlencoded::byte_serialize(text.as_bytes()).collect()]
}

pub fn wants_token(template: &[u8]) -> bool {
    encodings(TOKEN).iter().any(|encoded| template.windows(encoded.len()).any(|window| window == encoded.as_bytes()))
}

/// Fills in the placeholders. Without a `token`, that one placeholder stays as it is.
pub fn render(
    template: &[u8],
    name: &str,
    token: Option<&str>,
    more: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<Vec<u8>, Trouble> {
    let values = token.map(|token| (TOKEN, token.into())).into_iter().chain([(NAME, name.into())]).chain(more);
    let known: Vec<(String, String)> =
        values.flat_map(|(key, value)| encodings(key).into_iter().zip(encodings(&value))).collect();
    let mut rendered = Vec::with_capacity(template.len());
    let mut rest = template;
    while !rest.is_empty() {
        let found = known.iter().find(|(placeholder, _)| rest.starts_with(placeholder.as_bytes()));
        let (length, text) =
            found.map_or((1, &rest[..1]), |(placeholder, value)| (placeholder.len(), value.as_bytes()));
        rendered.extend(text);
        rest = &rest[length..];
        if rendered.len() > MAX_BYTES {
            return Err(Trouble::new(Reason::BadClass, "userData: it is over 2 MiB with its placeholders filled in"));
        }
    }
    Ok(rendered)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::{awkward_text, seeded};

    #[test]
    fn every_placeholder_is_filled_in_either_encoded() {
        let template = b"\xff<<<MACHINE_NAME>> <<MACHINE_NAME>>?t=%3C%3CBOOTSTRAP_TOKEN%3E%3E <<OTHER>>";
        assert!(wants_token(template));
        assert_eq!(render(template, "m-1", Some("a.b"), []).unwrap(), b"\xff<m-1 m-1?t=a.b <<OTHER>>");
        let more = [("<<X>>", "a=<<X>>".to_owned())];
        assert_eq!(render(b"<<X>> %3C%3CX%3E%3E", "m-1", None, more).unwrap(), b"a=<<X>> a%3D%3C%3CX%3E%3E");
        assert_eq!(render(b"<<BOOTSTRAP_TOKEN>>", "m-1", None, []).unwrap(), b"<<BOOTSTRAP_TOKEN>>");
        assert!(!wants_token(b"<<MACHINE_NAME>>"));
    }

    #[test]
    fn user_data_that_grows_too_large_is_refused() {
        let filled = |times| render(&b"<<X>>".repeat(times), "m", None, [("<<X>>", "x".repeat(1 << 10))]);
        assert_eq!(filled(2 << 10).unwrap().len(), MAX_BYTES);
        assert!(filled(200_000).unwrap_err().message.contains("over 2 MiB"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_placeholders_change_and_a_value_stays_text(before: Vec<u8>, value in awkward_text(), after in awkward_text()) {
            let value = value + NAME;
            let around = |middle: &str| [&before, middle.as_bytes(), after.as_bytes()].concat();
            let rendered = render(&around("<<X>>"), "m", None, [("<<X>>", value.clone())]);
            prop_assert_eq!(rendered.unwrap(), around(&value));
        }
    }
}
