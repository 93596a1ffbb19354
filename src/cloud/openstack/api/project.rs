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

const RECENT: Duration = Duration::from_secs(10);
const LISTINGS: u32 = 3;

/// Locked during a request, so that those who ask meanwhile share its reply.
type Slot = Arc<AsyncMutex<Option<(Instant, Arc<Value>)>>>;

#[derive(Default)]
pub struct Recent(Mutex<HashMap<Url, Slot>>);

impl Recent {
    fn slot(&self, url: &Url) -> Slot {
        let mut slots = self.0.lock();
        let is_fresh = |slot: &Slot| {
            slot.try_lock().is_ok_and(|reply| reply.as_ref().is_some_and(|(at, _)| at.elapsed() < RECENT))
        };
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_fresh(slot));
        slots.entry(url.clone()).or_default().clone()
    }
}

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

    /// Another project would truthfully say that it has none of what was made in `expected`.
    pub fn ensure_is(&self, expected: &str) -> Result<(), Failure> {
        same_project(&self.id, expected)
    }

    /// The same project, whose reads may be answered by replies of the last few seconds. Nothing is deleted on those.
    #[must_use]
    pub fn recently(&self) -> Self {
        Self { may_be_stale: true, ..self.clone() }
    }

    pub(in crate::cloud::openstack) async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.session.turns.acquire().await.ok()
    }

    /// Fails if the cloud has no such region.
    pub async fn check_region(&self) -> Result<(), Failure> {
        self.session.login(None).await?.token.endpoint(Service::Nova, &self.region).map(drop)
    }

    pub(in crate::cloud::openstack) async fn offers(&self, service: Service) -> Result<bool, Failure> {
        Ok(self.session.login(None).await?.token.endpoint(service, &self.region).is_ok())
    }

    pub async fn check_zone(&self, zone: &str) -> Result<(), Failure> {
        let zones: Vec<String> = self.recently().list::<Zone>(&[]).await?.into_iter().map(|zone| zone.name).collect();
        if zones.iter().any(|name| name == zone) {
            return Ok(());
        }
        Err(Failure::new(
            ErrorKind::BadClass,
            format!("The availability zone {zone} could not be found. The cloud has {zones:?}"),
        ))
    }

    /// If there is none, the failure has the cloud's words for that.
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

    /// All pages. A cloud may ignore a filter or match it loosely, so callers look at each item again.
    pub async fn list<T: Resource>(&self, filters: &[(&str, &str)]) -> Result<Vec<T>, Failure> {
        self.list_as::<T, T>(T::LISTING, filters).await
    }

    /// As [`Self::list`], from a `listing` whose items have another shape.
    pub async fn list_as<T: Resource, Item: DeserializeOwned>(
        &self,
        listing: &[&str],
        filters: &[(&str, &str)],
    ) -> Result<Vec<Item>, Failure> {
        let (mut items, mut markers, mut marker, mut listings) = (Vec::new(), HashSet::new(), None::<String>, 1);
        loop {
            let query: Vec<_> =
                filters.iter().copied().chain(marker.as_deref().map(|marker| ("marker", marker))).collect();
            let page = match self.read(T::SERVICE, listing, &query).await {
                Ok(page) => page,
                // The item that the page was to follow has been deleted.
                Err(failure)
                    if marker.is_some() && (failure.has(StatusCode::BAD_REQUEST) || failure.is_not_found()) =>
                {
                    if listings == LISTINGS {
                        return Err(Failure::new(
                            ErrorKind::Passing,
                            format!("the list of {} keeps changing", T::MANY),
                        ));
                    }
                    (items, markers, marker, listings) = (Vec::new(), HashSet::new(), None, listings + 1);
                    continue;
                }
                Err(failure) => return Err(failure.context(format!("cannot list {}", T::MANY))),
            };
            items.extend(decode::<Vec<Item>>(T::SERVICE, &page[T::MANY])?);
            marker = next_marker(&page, T::MANY);
            match &marker {
                None => return Ok(items),
                Some(marker) if markers.insert(marker.clone()) => {}
                Some(_) => return Err(Failure::new(ErrorKind::Passing, format!("the list of {} never ends", T::MANY))),
            }
        }
    }

    pub async fn create<T: Resource>(&self, fields: Value) -> Result<T, Failure> {
        self.create_from(json!({T::ONE: fields})).await
    }

    /// From a whole request body.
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

    /// Adds a tag to those that it has.
    pub async fn tag<T: Resource>(&self, id: &str, tag: &str) -> Result<(), Failure> {
        self.send(T::SERVICE, Method::PUT, &[T::PATH, id, "tags", tag], &[], None)
            .await
            .map(drop)
            .map_err(cannot::<T>("tag"))
    }

    /// One that is already gone is no error.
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
        let slot = self.session.recent.slot(&self.url(&*self.session.login(None).await?, service, path, query)?);
        let mut slot = slot.lock().await;
        if let Some((_, reply)) = slot.as_ref().filter(|(at, _)| at.elapsed() < RECENT) {
            return Ok(reply.clone());
        }
        Ok(slot.insert((Instant::now(), Arc::new(request.await?))).1.clone())
    }

    /// A token that is refused is replaced once. The request had no effect then, so it can be sent again.
    fn send(
        &self,
        service: Service,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> impl Future<Output = Result<Value, Failure>> {
        // A request is kilobytes large, and every pass that could make one would otherwise carry that much.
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
        // All else is escaped, but these would name another path.
        if let Some(odd) = path.iter().find(|segment| ["", ".", ".."].contains(segment) || segment.contains('/')) {
            return Err(Failure::new(ErrorKind::BadClass, format!("{odd:?} could not be found.")));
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
    let message =
        format!("the credentials are for project {actual}, and what was made with them is in project {expected}");
    (actual == expected).then_some(()).ok_or_else(|| Failure::new(ErrorKind::NotAuthorised, message))
}

fn cannot<T: Resource>(verb: &str) -> impl Fn(Failure) -> Failure {
    move |failure| failure.context(format!("cannot {verb} the {}", T::ONE.replace('_', " ")))
}

/// The reply is not quoted: that to a new server holds its password.
fn decode<T: DeserializeOwned>(service: Service, value: &Value) -> Result<T, Failure> {
    crate::api::read("", value).map_err(|invalid| {
        let place = if invalid.field.is_empty() { "its top level" } else { &invalid.field };
        Failure::new(ErrorKind::Passing, format!("{service:?}'s reply is not as expected, at {place}"))
    })
}

/// Only the marker is taken from the link. Its host is often wrong behind a proxy, and must not be sent our token.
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
