//! How many objects a page of a list holds.

use kube::api::ListParams;

use super::untyped::UntypedCache;

/// A page is held whole, and an object as it arrives is many times the size of what is kept of it.
pub const PAGE: u32 = 100;
const LARGEST_PAGE: u32 = 1000;
/// For each page the API server walks all that is left of the list, so pages of one size would take quadratic time.
const PAGES: u32 = 300;

/// It goes in steps, so that a few objects more or less change nothing.
fn page_for(objects: i64) -> u32 {
    let objects = u32::try_from(objects.max(0)).unwrap_or(u32::MAX);
    (objects / PAGES / PAGE * PAGE).clamp(PAGE, LARGEST_PAGE)
}

impl UntypedCache {
    /// None if there is no telling. A failure here is left for the list itself to report.
    pub(super) async fn fitting_page(&self, namespace: Option<&str>) -> Option<u32> {
        if !self.kind.is_numerous {
            return None;
        }
        let listed = self.list_page(namespace, &ListParams::default().limit(1)).await.ok()?;
        Some(page_for(listed.metadata.remaining_item_count.unwrap_or_default().saturating_add(1)))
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
            assert_eq!(page_for(objects), page, "{objects} objects");
        }
    }
}
