//! A deployment's revisions: numbering them, rolling back to one, and pruning the oldest.

use super::SetView;

/// Returns the revision that the current set should have. An old set that becomes current again gets a new, highest
/// revision.
pub fn current_revision(own: Option<u64>, old: impl IntoIterator<Item = u64>) -> u64 {
    let next = old.into_iter().max().unwrap_or(0).saturating_add(1);
    own.unwrap_or(0).max(next)
}

/// Returns the index of the revision to roll back to. A `wanted` of zero means the revision before the newest.
pub fn rollback_target(wanted: u64, revisions: &[u64]) -> Option<usize> {
    let newest = revisions.iter().max()?;
    let wanted = if wanted == 0 { *revisions.iter().filter(|&revision| revision < newest).max()? } else { wanted };
    revisions.iter().position(|&revision| revision == wanted)
}

/// Returns the indexes of the old sets that are empty and beyond the history `limit`. `old` is ordered oldest first.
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
