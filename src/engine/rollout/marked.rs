//! Chooses which of the machines that are marked for deletion a deployment's scale-down removes.

use itertools::Itertools;

/// Returns the sorted names of the machines to remove. The caller must record them before it deletes any.
///
/// `before` has the machines that an earlier attempt chose. Those that are gone still count towards `wanted`, or each
/// attempt would remove others in their place. Those that still exist stay chosen for as long as they are `marked`.
pub fn take<'a>(wanted: usize, marked: &[&'a str], before: &[&'a str], is_gone: impl Fn(&str) -> bool) -> Vec<&'a str> {
    let gone = before.iter().copied().filter(|name| is_gone(name)).collect_vec();
    let more = marked.iter().copied().filter(|name| !gone.contains(name)).sorted_by_key(|name| !before.contains(name));
    more.take(wanted.saturating_sub(gone.len())).chain(gone).sorted().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_try_takes_no_others_unless_a_mark_was_withdrawn() {
        let names = |list: &'static str| list.split_whitespace().collect_vec();
        for (wanted, marked, before, expected) in [
            (2, "c a b", "", "a c"),
            (2, "a", "", "a"),
            (0, "a", "", ""),
            (1, "a b", "b", "b"),
            (1, "a", "b", "a"),
            (1, "a", "gone", "gone"),
            (2, "gone a b", "gone", "a gone"),
            (2, "a b", "b gone", "b gone"),
            (0, "a", "gone", "gone"),
        ] {
            let taken = take(wanted, &names(marked), &names(before), |name| name == "gone");
            assert_eq!(taken, names(expected), "{wanted} of {marked:?} after {before:?}");
        }
    }
}
