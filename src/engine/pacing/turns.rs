//! Steers successors onto the nodes that were planned for them, by opening those nodes in turn.
//!
//! A successor is a new pod, so nothing can be written on it before kube-scheduler places it. But kube-scheduler prefers
//! a node without a soft taint to any that has one. So all nodes that a move counts on have one, but for their turns.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use crate::time::after;

/// A wave with more targets than this opens several at once. It packs less tightly, but takes no longer.
const MAX_TURNS: usize = 16;
/// The next turn waits this long for a successor. One that comes only after its predecessor has ended takes longer.
const MAX_WAIT_FOR_LANDING: Duration = Duration::from_secs(5);

pub struct Turn<T> {
    pub open: BTreeSet<T>,
    /// When time alone ends the turn.
    pub ends_at: Option<Timestamp>,
}

/// Returns the nodes to have open. `wanted` has the targets of the pods that could be evicted now, and `landing` those of
/// the pods that were, each with the time of its eviction.
pub fn next<T: Ord + Clone>(
    was_open: &BTreeSet<T>,
    wanted: &BTreeSet<T>,
    landing: &[(T, Timestamp)],
    now: Timestamp,
) -> Turn<T> {
    let mut open: BTreeSet<T> = was_open.intersection(wanted).cloned().collect();
    let waits = landing.iter().map(|(_, evicted)| after(*evicted, MAX_WAIT_FOR_LANDING));
    let ends_at = waits.max().filter(|end| now < *end);
    if open.is_empty() && ends_at.is_none() {
        open.extend(wanted.iter().take(wanted.len().div_ceil(MAX_TURNS)).cloned());
    }
    open.extend(landing.iter().map(|(target, _)| target.clone()));
    Turn { open, ends_at }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn the_next_node_opens_once_the_last_has_its_pods() {
        let set = |names: &str| names.chars().collect::<BTreeSet<_>>();
        for (was_open, wanted, landing, expected) in [
            ("", "bc", vec![], "b"),
            ("c", "bc", vec![], "c"),
            ("b", "c", vec![('b', at(99))], "b"),
            ("b", "c", vec![], "c"),
            ("b", "c", vec![('b', at(90))], "bc"),
            ("b", "", vec![], ""),
            ("", "abcdefghijklmnopq", vec![], "ab"),
        ] {
            assert_eq!(
                next(&set(was_open), &set(wanted), &landing, at(100)).open,
                set(expected),
                "{was_open} {wanted}"
            );
        }
    }
}
