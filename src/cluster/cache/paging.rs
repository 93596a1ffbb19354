//! How many objects a page of a list holds.

use kube::api::ListParams;

use super::untyped::UntypedCache;

/// The default and smallest page size. It is small because a page is held in memory whole, and an object as it arrives
/// is many times the size of its cached form.
pub const PAGE: u32 = 100;
const MAX_PAGE_SIZE: u32 = 1000;
/// The number of pages that a long list is split into. For each page the API server walks all that is left of the list,
/// so a fixed page size would take quadratic time.
const TARGET_PAGE_COUNT: u32 = 300;

/// Returns the page size for a list of this many objects. The size grows in steps, so that a few objects more or less
/// change nothing.
fn page_size_for(objects: i64) -> u32 {
    let objects = u32::try_from(objects.max(0)).unwrap_or(u32::MAX);
    (objects / TARGET_PAGE_COUNT / PAGE * PAGE).clamp(PAGE, MAX_PAGE_SIZE)
}

impl UntypedCache {
    /// Counts the objects of a numerous kind, and returns the page size for listing them. Returns `None` for other
    /// kinds, or if the count fails: the list itself then reports the failure.
    pub(super) async fn choose_page_size(&self, namespace: Option<&str>) -> Option<u32> {
        if !self.kind.is_numerous {
            return None;
        }
        let listed = self.list_page(namespace, &ListParams::default().limit(1)).await.ok()?;
        Some(page_size_for(listed.metadata.remaining_item_count.unwrap_or_default().saturating_add(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_grow_with_the_list() {
        let table =
            [(-1, 100), (0, 100), (30_010, 100), (59_999, 100), (60_000, 200), (150_000, 500), (i64::MAX, 1000)];
        for (objects, page) in table {
            assert_eq!(page_size_for(objects), page, "{objects} objects");
        }
    }
}
