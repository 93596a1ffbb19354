//! Which of the machines that are marked for deletion a deployment's shrinking takes.

use itertools::Itertools;

/// Their names, in order, which are to be recorded before any is deleted.
///
/// Those that an earlier try took `before` and that are gone still count, or each try would take others in their
/// place. One that is still there keeps its place for as long as it is `marked`.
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
