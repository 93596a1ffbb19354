//! Reads a list to its end, in whichever way its service divides it into pages.

use std::collections::HashSet;

use http::StatusCode;
use serde_json::Value;

use super::resources::{Resource, ServerGroup};
use super::{Failure, Service};
use crate::cloud::ErrorKind;

/// How often a paged list is started before it fails because items keep being deleted under it.
const MAX_ATTEMPTS: u32 = 3;
/// The page size for Neutron, which would send everything at once, and for Glance, which would send 25 items.
const PAGE_SIZE: &str = "500";

/// The query parameters of one page, beside the list's filters.
pub(super) type PageQuery = Vec<(&'static str, String)>;

/// Returns the items of all pages. `read_page` sends the request, and `decode` reads the items of one page.
pub(super) async fn all_pages<T: Resource, Item, Page: Future<Output = Result<Value, Failure>>>(
    read_page: impl Fn(PageQuery) -> Page,
    decode: impl Fn(Value) -> Result<Vec<Item>, Failure>,
) -> Result<Vec<Item>, Failure> {
    let endless = |problem| Failure::new(ErrorKind::Transient, format!("the list of {} {problem}", T::MANY));
    let limit = matches!(T::SERVICE, Service::Neutron | Service::Glance).then(|| ("limit", PAGE_SIZE.to_owned()));
    'attempts: for _ in 0..MAX_ATTEMPTS {
        let mut items = Vec::new();
        let mut seen = HashSet::new();
        let mut position = None;
        loop {
            let mut page = match read_page(limit.iter().chain(&position).cloned().collect()).await {
                Ok(page) => page,
                // The marker's item has been deleted, so the list has to start again.
                Err(failure)
                    if position.is_some() && (failure.has(StatusCode::BAD_REQUEST) || failure.is_not_found()) =>
                {
                    continue 'attempts;
                }
                Err(failure) => return Err(failure.context(format!("cannot list {}", T::MANY))),
            };
            let marker = next_marker(&page, [T::MANY, T::ONE]);
            let listed = page.get_mut(T::MANY).map(Value::take).unwrap_or_default();
            // Nova cuts this one list short without a link, so only a page with nothing new is its end.
            if T::MANY == ServerGroup::MANY {
                if listed.as_array().is_some_and(Vec::is_empty) || !seen.insert(listed[0]["id"].to_string()) {
                    return Ok(items);
                }
                items.extend(decode(listed)?);
                position = Some(("offset", items.len().to_string()));
                continue;
            }
            items.extend(decode(listed)?);
            match marker {
                None => return Ok(items),
                Some(marker) if seen.insert(marker.clone()) => position = Some(("marker", marker)),
                Some(_) => return Err(endless("never ends")),
            }
        }
    }
    Err(endless("keeps changing"))
}

/// Returns the marker of the next page, if there is one. The rest of the link is ignored: behind a proxy its host is
/// often wrong, and must not be sent our token.
///
/// The links are named after one of the `nouns`: the plural, but for volume types the singular.
fn next_marker(page: &Value, nouns: [&str; 2]) -> Option<String> {
    let mut links = nouns.into_iter().filter_map(|noun| page[format!("{noun}_links")].as_array()).flatten();
    let link = links.find(|link| link["rel"] == "next").map_or(&page["next"], |link| &link["href"]);
    let (_, query) = link.as_str()?.split_once('?')?;
    form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "marker").last().map(|(_, marker)| marker.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_services_link_gives_its_marker() {
        let links = |key: &str, rel| json!({key: [{"rel": rel, "href": "http://inner.invalid/x?name=a&marker=m%201"}]});
        let ports = ["ports", "port"];
        assert_eq!(next_marker(&links("ports_links", "next"), ports).as_deref(), Some("m 1"));
        assert_eq!(next_marker(&links("ports_links", "previous"), ports), None);
        let types = ["volume_types", "volume_type"];
        assert_eq!(next_marker(&links("volume_type_links", "next"), types).as_deref(), Some("m 1"));
        assert_eq!(next_marker(&json!({"next": "/v2/images?marker=i"}), ["images", "image"]).as_deref(), Some("i"));
    }

    #[tokio::test]
    async fn server_groups_are_paged_by_offset_even_if_a_cloud_ignores_it() {
        for (honours_offset, expected) in [(true, 5), (false, 2)] {
            let read_page = async |query: PageQuery| {
                let offset = query.first().filter(|_| honours_offset).map_or(0, |(_, offset)| offset.parse().unwrap());
                let page: Vec<_> = (0..5).skip(offset).take(2).map(|id| json!({"id": id})).collect();
                Ok(json!({"server_groups": page}))
            };
            let decode = |page: Value| Ok(page.as_array().unwrap().clone());
            assert_eq!(all_pages::<ServerGroup, _, _>(read_page, decode).await.unwrap().len(), expected);
        }
    }
}
