//! Filling the placeholders in a class's user data, which need not be text.

const TOKEN: &str = "<<BOOTSTRAP_TOKEN>>";
const NAME: &str = "<<MACHINE_NAME>>";

/// As it is, and as it stands in a URL, which is how Ignition embeds files.
fn spellings(text: &str) -> [String; 2] {
    [text.to_owned(), form_urlencoded::byte_serialize(text.as_bytes()).collect()]
}

pub fn wants_token(template: &[u8]) -> bool {
    spellings(TOKEN).iter().any(|spelling| template.windows(spelling.len()).any(|window| window == spelling.as_bytes()))
}

/// Without a `token`, its placeholder stays.
pub fn render(
    template: &[u8],
    name: &str,
    token: Option<&str>,
    more: impl IntoIterator<Item = (&'static str, String)>,
) -> Vec<u8> {
    let values = token.map(|token| (TOKEN, token.into())).into_iter().chain([(NAME, name.into())]).chain(more);
    let known: Vec<(String, String)> =
        values.flat_map(|(key, value)| spellings(key).into_iter().zip(spellings(&value))).collect();
    let (mut rendered, mut rest) = (Vec::with_capacity(template.len()), template);
    while !rest.is_empty() {
        let found = known.iter().find(|(placeholder, _)| rest.starts_with(placeholder.as_bytes()));
        let (length, text) =
            found.map_or((1, &rest[..1]), |(placeholder, value)| (placeholder.len(), value.as_bytes()));
        rendered.extend(text);
        rest = &rest[length..];
    }
    rendered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_placeholder_is_filled_in_either_spelling() {
        let template = b"\xff<<<MACHINE_NAME>> <<MACHINE_NAME>>?t=%3C%3CBOOTSTRAP_TOKEN%3E%3E <<OTHER>>";
        assert!(wants_token(template));
        assert_eq!(render(template, "m-1", Some("a.b"), []), b"\xff<m-1 m-1?t=a.b <<OTHER>>");
        let more = [("<<X>>", "a=<<X>>".to_owned())];
        assert_eq!(render(b"<<X>> %3C%3CX%3E%3E", "m-1", None, more), b"a=<<X>> a%3D%3C%3CX%3E%3E");
        assert_eq!(render(b"<<BOOTSTRAP_TOKEN>>", "m-1", None, []), b"<<BOOTSTRAP_TOKEN>>");
        assert!(!wants_token(b"<<MACHINE_NAME>>"));
    }
}
