//! Finds a resource by the name or ID that a user gave, and otherwise says what exists.

use itertools::Itertools;

use super::Failure;
use crate::cloud::ErrorKind;

/// The most names that a message lists.
const MAX_CHOICES: usize = 15;

pub trait Named {
    /// What a resource of this kind is called at the start of a sentence.
    const NOUN: &'static str;

    fn id(&self) -> &str;
    fn name(&self) -> &str;

    fn name_or_id(&self) -> &str {
        if self.name().is_empty() { self.id() } else { self.name() }
    }
}

/// Returns the one resource among `all` that has this ID or name.
pub fn pick<'a, T: Named>(all: &'a [T], wanted: &str) -> Result<&'a T, Failure> {
    let noun = T::NOUN;
    let namesakes = all.iter().filter(|each| !wanted.is_empty() && each.name() == wanted).collect_vec();
    let problem = match (&namesakes[..], all.iter().find(|each| each.id() == wanted)) {
        (&[one], _) | (_, Some(one)) => return Ok(one),
        ([], None) => format!("{noun} {wanted} could not be found; {}", choices(all.iter().map(T::name_or_id), wanted)),
        (several, None) => {
            let ids = choices(several.iter().map(|each| each.id()), "");
            format!("{noun} {wanted} is the name of {} in this project, so give an ID; {ids}", several.len())
        }
    };
    Err(Failure::new(ErrorKind::BadClass, problem))
}

/// Returns the end of a sentence that lists the `names`. Of many, it lists those that begin most like the `wanted` one.
pub fn choices<'a>(names: impl Iterator<Item = &'a str>, wanted: &str) -> String {
    let common_prefix =
        |name: &str| name.bytes().zip(wanted.bytes()).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count();
    let names = names.unique().sorted_by_key(|name| (std::cmp::Reverse(common_prefix(name)), *name)).collect_vec();
    let listed = names.iter().take(MAX_CHOICES).sorted().join(", ");
    match names.len() {
        0 => "there is none".into(),
        count if count > MAX_CHOICES => format!("the choices are {listed} and {} more", count - MAX_CHOICES),
        _ => format!("the choices are {listed}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::resources::Network;
    use super::*;

    #[test]
    fn a_resource_is_picked_by_name_or_id_and_a_miss_lists_the_others() {
        let all = json!([{"id": "1", "name": "a"}, {"id": "2", "name": "b"}, {"id": "3", "name": "b"}, {"id": "4"}]);
        let all: Vec<Network> = serde_json::from_value(all).unwrap();
        for (wanted, outcome) in [
            ("a", "1"),
            ("3", "3"),
            ("b", "Network b is the name of 2 in this project, so give an ID; the choices are 2, 3"),
            ("c", "Network c could not be found; the choices are 4, a, b"),
            ("", "Network  could not be found; the choices are 4, a, b"),
        ] {
            assert_eq!(pick(&all, wanted).map_or_else(|failure| failure.message, |found| found.id.clone()), outcome);
        }
    }

    #[test]
    fn of_many_choices_the_nearest_are_listed() {
        let names = (0..40).map(|number| format!("fedora-{number}")).chain(["ubuntu-24".into()]).collect_vec();
        let listed = choices(names.iter().map(String::as_str), "Ubuntu-22");
        assert!(listed.ends_with("ubuntu-24 and 26 more"), "{listed}");
    }
}
