//! Reading and writing the resources of one project in one region.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::{Mutex as AsyncMutex, SemaphorePermit};
use tokio::time::Instant;
use url::Url;

use super::resources::{Resource, Zone};
use super::session::Login;
use super::transport::Request;
use super::{Failure, Service, Session};
use crate::cloud::ErrorKind;

/// How long a cached reply may be reused.
const CACHE_TTL: Duration = Duration::from_secs(10);
/// How often a paged list is started before it fails because items keep being deleted under it.
const MAX_LIST_ATTEMPTS: u32 = 3;

/// The cached reply for one URL. It is locked during a request, so that concurrent callers share the reply.
type Slot = Arc<AsyncMutex<Option<(Instant, Arc<Value>)>>>;

/// The recent replies to GET requests, by URL.
#[derive(Default)]
pub struct ReplyCache(Mutex<HashMap<Url, Slot>>);

impl ReplyCache {
    fn slot(&self, url: &Url) -> Slot {
        let mut slots = self.0.lock();
        let is_fresh = |slot: &Slot| {
            slot.try_lock().is_ok_and(|reply| reply.as_ref().is_some_and(|(at, _)| at.elapsed() < CACHE_TTL))
        };
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_fresh(slot));
        slots.entry(url.clone()).or_default().clone()
    }
}

/// A client for one project in one region.
#[derive(Clone)]
pub struct Project {
    session: Arc<Session>,
    pub id: String,
    pub region: String,
    may_be_stale: bool,
}

impl Project {
    pub(in crate::cloud::openstack) async fn open(session: Arc<Session>, region: &str) -> Result<Self, Failure> {
        let id = session.login(None).await?.token.project.clone();
        Ok(Self { session, id, region: region.into(), may_be_stale: false })
    }

    /// Fails unless this is the `expected` project. Any other project would truthfully report that the resources of the
    /// `expected` one do not exist.
    pub fn ensure_is(&self, expected: &str) -> Result<(), Failure> {
        same_project(&self.id, expected)
    }

    /// Returns a client whose reads may be answered with replies of the last few seconds. Nothing may be deleted on the
    /// basis of such a read.
    #[must_use]
    pub fn cached(&self) -> Self {
        Self { may_be_stale: true, ..self.clone() }
    }

    /// Waits until few enough machines are being worked on with these credentials.
    pub(in crate::cloud::openstack) async fn acquire_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.session.permits.acquire().await.ok()
    }

    /// Fails if the cloud has no such region.
    pub async fn check_region(&self) -> Result<(), Failure> {
        self.session.login(None).await?.token.endpoint(Service::Nova, &self.region).map(drop)
    }

    pub(in crate::cloud::openstack) async fn has_service(&self, service: Service) -> Result<bool, Failure> {
        Ok(self.session.login(None).await?.token.endpoint(service, &self.region).is_ok())
    }

    pub async fn check_zone(&self, zone: &str) -> Result<(), Failure> {
        let zones: Vec<String> = self.cached().list::<Zone>(&[]).await?.into_iter().map(|zone| zone.name).collect();
        if zones.iter().any(|name| name == zone) {
            return Ok(());
        }
        Err(Failure::new(
            ErrorKind::BadClass,
            format!("The availability zone {zone} could not be found. The cloud has {zones:?}"),
        ))
    }

    /// Reads the resource with this `id`. If there is none, the failure carries the cloud's own message.
    pub async fn require<T: Resource>(&self, id: &str) -> Result<T, Failure> {
        let reply = self.read(T::SERVICE, &[T::PATH, id], &[]).await?;
        decode(T::SERVICE, if T::SERVICE == Service::Glance { &reply } else { &reply[T::ONE] })
    }

    pub async fn get<T: Resource>(&self, id: &str) -> Result<Option<T>, Failure> {
        match self.require(id).await {
            Err(failure) if failure.is_not_found() => Ok(None),
            outcome => outcome.map(Some).map_err(cannot::<T>("read")),
        }
    }

    /// Lists the resources on all pages. A cloud may ignore a filter or match it loosely, so callers must check each
    /// item again.
    pub async fn list<T: Resource>(&self, filters: &[(&str, &str)]) -> Result<Vec<T>, Failure> {
        self.list_as::<T, T>(T::LISTING, filters).await
    }

    /// Like [`Self::list`], but reads a `listing` path whose items have another shape.
    pub async fn list_as<T: Resource, Item: DeserializeOwned>(
        &self,
        listing: &[&str],
        filters: &[(&str, &str)],
    ) -> Result<Vec<Item>, Failure> {
        let mut items = Vec::new();
        let mut seen_markers = HashSet::new();
        let mut marker: Option<String> = None;
        let mut attempts = 1;
        loop {
            let query: Vec<_> =
                filters.iter().copied().chain(marker.as_deref().map(|marker| ("marker", marker))).collect();
            let page = match self.read(T::SERVICE, listing, &query).await {
                Ok(page) => page,
                // The marker's item has been deleted, so the list has to start again.
                Err(failure)
                    if marker.is_some() && (failure.has(StatusCode::BAD_REQUEST) || failure.is_not_found()) =>
                {
                    if attempts == MAX_LIST_ATTEMPTS {
                        return Err(Failure::new(
                            ErrorKind::Transient,
                            format!("the list of {} keeps changing", T::MANY),
                        ));
                    }
                    items.clear();
                    seen_markers.clear();
                    marker = None;
                    attempts += 1;
                    continue;
                }
                Err(failure) => return Err(failure.context(format!("cannot list {}", T::MANY))),
            };
            items.extend(decode::<Vec<Item>>(T::SERVICE, &page[T::MANY])?);
            marker = next_marker(&page, T::MANY);
            match &marker {
                None => return Ok(items),
                Some(marker) if seen_markers.insert(marker.clone()) => {}
                Some(_) => {
                    return Err(Failure::new(ErrorKind::Transient, format!("the list of {} never ends", T::MANY)));
                }
            }
        }
    }

    pub async fn create<T: Resource>(&self, fields: Value) -> Result<T, Failure> {
        self.create_from(json!({T::ONE: fields})).await
    }

    /// Like [`Self::create`], but takes the whole request body.
    pub async fn create_from<T: Resource>(&self, body: Value) -> Result<T, Failure> {
        let reply = self.send(T::SERVICE, Method::POST, &[T::PATH], &[], Some(&body)).await;
        decode(T::SERVICE, &reply.map_err(cannot::<T>("create"))?[T::ONE])
    }

    pub async fn update<T: Resource>(&self, id: &str, fields: Value) -> Result<T, Failure> {
        let reply = self.send(T::SERVICE, Method::PUT, &[T::PATH, id], &[], Some(&json!({T::ONE: fields}))).await;
        decode(T::SERVICE, &reply.map_err(cannot::<T>("update"))?[T::ONE])
    }

    /// Sends `body` to a path below the resource.
    pub async fn act<T: Resource>(&self, method: Method, id: &str, action: &str, body: Value) -> Result<(), Failure> {
        self.send(T::SERVICE, method, &[T::PATH, id, action], &[], Some(&body))
            .await
            .map(drop)
            .map_err(cannot::<T>("change"))
    }

    /// Adds a tag to the resource, and keeps its other tags.
    pub async fn tag<T: Resource>(&self, id: &str, tag: &str) -> Result<(), Failure> {
        self.send(T::SERVICE, Method::PUT, &[T::PATH, id, "tags", tag], &[], None)
            .await
            .map(drop)
            .map_err(cannot::<T>("tag"))
    }

    /// Deletes the resource. It is no error if the resource is already gone.
    pub async fn delete<T: Resource>(&self, id: &str) -> Result<(), Failure> {
        match self.send(T::SERVICE, Method::DELETE, &[T::PATH, id], &[], None).await {
            Err(failure) if !failure.is_not_found() => Err(cannot::<T>("delete")(failure)),
            _ => Ok(()),
        }
    }

    async fn read(&self, service: Service, path: &[&str], query: &[(&str, &str)]) -> Result<Arc<Value>, Failure> {
        let request = self.send(service, Method::GET, path, query, None);
        if !self.may_be_stale {
            return request.await.map(Arc::new);
        }
        let slot = self.session.cache.slot(&self.url(&*self.session.login(None).await?, service, path, query)?);
        let mut slot = slot.lock().await;
        if let Some((_, reply)) = slot.as_ref().filter(|(at, _)| at.elapsed() < CACHE_TTL) {
            return Ok(reply.clone());
        }
        Ok(slot.insert((Instant::now(), Arc::new(request.await?))).1.clone())
    }

    /// Sends a request. If the token is refused, the request had no effect, so it is sent once more after a new login.
    fn send(
        &self,
        service: Service,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> impl Future<Output = Result<Value, Failure>> {
        // This future is kilobytes large. Unboxed, it would enlarge every reconcile that could send a request.
        Box::pin(async move {
            let mut refused = None;
            loop {
                let login = self.session.login(refused.as_ref()).await?;
                let request =
                    Request { service, method: method.clone(), url: self.url(&login, service, path, query)?, body };
                match self.session.send(&login, &request).await {
                    Err(failure) if failure.has(StatusCode::UNAUTHORIZED) && refused.is_none() => refused = Some(login),
                    reply => return reply.map(|reply| serde_json::from_slice(&reply).unwrap_or_default()),
                }
            }
        })
    }

    fn url(&self, login: &Login, service: Service, path: &[&str], query: &[(&str, &str)]) -> Result<Url, Failure> {
        same_project(&login.token.project, &self.id)?;
        // Other segments are escaped, but these would make the URL name another path.
        if let Some(invalid) = path.iter().find(|segment| ["", ".", ".."].contains(segment) || segment.contains('/')) {
            return Err(Failure::new(ErrorKind::BadClass, format!("{invalid:?} could not be found.")));
        }
        let mut url = login.token.endpoint(service, &self.region)?;
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        Ok(url)
    }
}

fn same_project(actual: &str, expected: &str) -> Result<(), Failure> {
    if actual == expected {
        return Ok(());
    }
    let message =
        format!("the credentials are for project {actual}, and what was made with them is in project {expected}");
    Err(Failure::new(ErrorKind::NotAuthorised, message))
}

fn cannot<T: Resource>(verb: &str) -> impl Fn(Failure) -> Failure {
    move |failure| failure.context(format!("cannot {verb} the {}", T::ONE.replace('_', " ")))
}

/// Deserialises a reply. The error does not quote the reply, because the reply for a new server holds its password.
fn decode<T: DeserializeOwned>(service: Service, value: &Value) -> Result<T, Failure> {
    crate::api::read("", value).map_err(|invalid| {
        let place = if invalid.field.is_empty() { "its top level" } else { &invalid.field };
        Failure::new(ErrorKind::Transient, format!("{service:?}'s reply is not as expected, at {place}"))
    })
}

/// Returns the marker of the next page, if there is one. The rest of the link is ignored: behind a proxy its host is
/// often wrong, and must not be sent our token.
fn next_marker(page: &Value, many: &str) -> Option<String> {
    let mut links = page[format!("{many}_links")].as_array().into_iter().flatten();
    let link = links.find(|link| link["rel"] == "next").map_or(&page["next"], |link| &link["href"]);
    let (_, query) = link.as_str()?.split_once('?')?;
    form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "marker").last().map(|(_, marker)| marker.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_services_link_gives_its_marker() {
        let links =
            |rel| json!({"ports_links": [{"rel": rel, "href": "http://inner.invalid/ports?name=a&marker=m%201"}]});
        assert_eq!(next_marker(&links("next"), "ports").as_deref(), Some("m 1"));
        assert_eq!(next_marker(&links("previous"), "ports"), None);
        assert_eq!(next_marker(&json!({"next": "/v2/images?marker=i"}), "images").as_deref(), Some("i"));
    }
}
