//! Revisions: numbering them, going back to one, and forgetting the oldest.

use super::SetView;

/// The number that the current set should have. One that is used again moves to the front.
pub fn current_revision(own: Option<u64>, old: impl IntoIterator<Item = u64>) -> u64 {
    let next = old.into_iter().max().unwrap_or(0).saturating_add(1);
    own.unwrap_or(0).max(next)
}

/// The index of the revision to go back to. Zero asks for the one before the newest.
pub fn rollback_target(wanted: u64, revisions: &[u64]) -> Option<usize> {
    let newest = revisions.iter().max()?;
    let wanted = if wanted == 0 { *revisions.iter().filter(|&revision| revision < newest).max()? } else { wanted };
    revisions.iter().position(|&revision| revision == wanted)
}

/// The indexes of the old sets, given oldest first, that are empty and beyond the limit.
pub fn expired(old: &[SetView], limit: Option<u32>) -> Vec<usize> {
    let beyond = limit.map_or(0, |limit| old.len().saturating_sub(limit as usize));
    (0..beyond).filter(|&index| old[index].is_empty() && old[index].counts.set_aside == 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_current_set_has_the_highest_revision() {
        assert_eq!(current_revision(None, []), 1);
        assert_eq!(current_revision(Some(1), [2, 3]), 4);
        assert_eq!(current_revision(Some(7), [2]), 7);
    }

    #[test]
    fn revision_zero_is_the_one_before_the_newest() {
        assert_eq!(rollback_target(0, &[4, 1, 3]), Some(2));
        assert_eq!(rollback_target(1, &[4, 1, 3]), Some(1));
        assert_eq!(rollback_target(2, &[4, 1, 3]), None);
        assert_eq!(rollback_target(0, &[4]), None);
    }

    #[test]
    fn only_empty_sets_expire() {
        let old = [SetView::of(0, ""), SetView::of(0, "g"), SetView::of(0, ""), SetView::of(0, "")];
        assert_eq!(expired(&old, Some(1)), [0, 2]);
        assert_eq!(expired(&old, Some(0)), [0, 2, 3]);
        assert!(expired(&old, None).is_empty());
    }
}
