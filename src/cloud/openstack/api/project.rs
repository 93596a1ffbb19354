//! Reading and writing the resources of one project in one region.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;
use url::Url;

use super::paging::{PageQuery, all_pages};
use super::resources::{Resource, Zone};
use super::session::Login;
use super::transport::Request;
use super::{Failure, Service, Session, choices, pick};
use crate::cloud::ErrorKind;

/// How long a cached reply is reused, unless the caller says otherwise.
const CACHE_TTL: Duration = Duration::from_secs(10);
/// How long Nova's newest microversion is remembered.
const MICROVERSION_TTL: Duration = Duration::from_hours(1);

/// A client for one project in one region.
#[derive(Clone)]
pub struct Project {
    session: Arc<Session>,
    pub id: String,
    pub region: String,
    /// How long a reply may be reused. This is `None` if every read goes to the cloud.
    cache_ttl: Option<Duration>,
    microversion: Option<&'static str>,
}

impl Project {
    /// Logs in. Without a `region`, it takes that of the credentials, or else the cloud's only one.
    pub(in crate::cloud::openstack) async fn open(session: Arc<Session>, region: &str) -> Result<Self, Failure> {
        let login = session.login(None).await?;
        let region =
            match (region, session.credentials.default_region.as_str(), &login.token.regions(Service::Nova)[..]) {
                ("", "", &[only]) => only,
                ("", "", regions @ [_, ..]) => {
                    let regions = choices(regions.iter().copied(), "");
                    return Err(Failure::new(ErrorKind::BadClass, format!("a region is required; {regions}")));
                }
                ("", default, _) => default,
                (given, ..) => given,
            };
        let region = region.into();
        Ok(Self { session, id: login.token.project.clone(), region, cache_ttl: None, microversion: None })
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
        self.cached_for(CACHE_TTL)
    }

    /// Like [`Self::cached`], for replies that age at another rate.
    #[must_use]
    pub fn cached_for(&self, ttl: Duration) -> Self {
        Self { cache_ttl: Some(ttl), ..self.clone() }
    }

    /// Returns a client that asks for this `microversion`, and so serves only the one service that has it.
    #[must_use]
    pub fn with_microversion(&self, microversion: &'static str) -> Self {
        Self { microversion: Some(microversion), ..self.clone() }
    }

    /// Returns a client that speaks this `microversion` to Nova, or `None` unless Nova says that it offers it.
    pub async fn negotiate(&self, microversion: &'static str) -> Result<Option<Self>, Failure> {
        let login = self.session.login(None).await?;
        // The version document is at the API's root, before any project ID.
        let mut url = self.endpoint(&login, Service::Nova)?;
        let version = Service::Nova.version();
        url.set_path(&format!("{}{version}/", url.path().rsplit_once(version).unwrap_or_default().0));
        let key = url.to_string();
        let request = async {
            match self.session.send(&login, &Request::new(Service::Nova, Method::GET, url, None)).await {
                Ok(reply) => Ok(serde_json::from_slice(&reply).unwrap_or_default()),
                Err(failure) if failure.kind == ErrorKind::Transient && !failure.has(StatusCode::NOT_FOUND) => {
                    Err(failure)
                }
                // Some clouds hide the document.
                Err(_) => Ok(Value::Null),
            }
        };
        let document = self.session.cache.get(key, MICROVERSION_TTL, Box::pin(request)).await?;
        let minor = |text: &str| text.strip_prefix("2.")?.parse::<u32>().ok();
        let is_offered = document["version"]["version"].as_str().and_then(minor) >= minor(microversion);
        Ok(is_offered.then(|| self.with_microversion(microversion)))
    }

    /// Returns the names of the roles that the credentials have in the project.
    pub async fn roles(&self) -> Result<Vec<String>, Failure> {
        Ok(self.session.login(None).await?.token.roles.clone())
    }

    /// Waits until few enough machines are being worked on with these credentials.
    pub(in crate::cloud::openstack) async fn acquire_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.session.permits.acquire().await.ok()
    }

    /// Fails if the cloud has no such region.
    pub async fn check_region(&self) -> Result<(), Failure> {
        self.endpoint(&*self.session.login(None).await?, Service::Nova).map(drop)
    }

    pub(in crate::cloud::openstack) async fn has_service(&self, service: Service) -> Result<bool, Failure> {
        Ok(self.endpoint(&*self.session.login(None).await?, service).is_ok())
    }

    pub async fn check_zone(&self, zone: &str) -> Result<(), Failure> {
        pick(&self.cached().list::<Zone>(&[]).await?, zone).map(drop)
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

    /// Like [`Self::list`], but reads a `listing` path, or a choice of fields, whose items have another shape.
    pub async fn list_as<T: Resource, Item: DeserializeOwned>(
        &self,
        listing: &[&str],
        filters: &[(&str, &str)],
    ) -> Result<Vec<Item>, Failure> {
        let Some(ttl) = self.cache_ttl else { return self.read_pages::<T, Item>(listing, filters).await };
        // A list is cached as a whole, since a cached page may lead on to an item that is gone.
        let request = async { self.read_pages::<T, Value>(listing, filters).await.map(Value::from) };
        let key = format!("list {}", self.cache_key(T::SERVICE, listing, filters).await?);
        decode(T::SERVICE, &*self.session.cache.get(key, ttl, request).await?)
    }

    async fn read_pages<T: Resource, Item: DeserializeOwned>(
        &self,
        listing: &[&str],
        filters: &[(&str, &str)],
    ) -> Result<Vec<Item>, Failure> {
        let read_page = |page: PageQuery| async move {
            let query: Vec<_> =
                filters.iter().copied().chain(page.iter().map(|(key, value)| (*key, &**value))).collect();
            self.send(T::SERVICE, Method::GET, listing, &query, None).await
        };
        all_pages::<T, _, _>(read_page, |items| decode(T::SERVICE, &items)).await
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

    /// Reads any `path` of the `service`.
    pub async fn read(&self, service: Service, path: &[&str], query: &[(&str, &str)]) -> Result<Arc<Value>, Failure> {
        let request = self.send(service, Method::GET, path, query, None);
        let Some(ttl) = self.cache_ttl else { return request.await.map(Arc::new) };
        self.session.cache.get(self.cache_key(service, path, query).await?, ttl, request).await
    }

    async fn cache_key(&self, service: Service, path: &[&str], query: &[(&str, &str)]) -> Result<String, Failure> {
        let url = self.url(&*self.session.login(None).await?, service, path, query)?;
        Ok(format!("{} {url}", self.microversion.unwrap_or_default()))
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
                let url = self.url(&login, service, path, query)?;
                let request =
                    Request { microversion: self.microversion, ..Request::new(service, method.clone(), url, body) };
                match self.session.send(&login, &request).await {
                    Err(failure) if failure.has(StatusCode::UNAUTHORIZED) && refused.is_none() => refused = Some(login),
                    reply => return reply.map(|reply| serde_json::from_slice(&reply).unwrap_or_default()),
                }
            }
        })
    }

    fn endpoint(&self, login: &Login, service: Service) -> Result<Url, Failure> {
        match self.session.credentials.endpoint_overrides.get(&service) {
            Some(url) => Ok(service.root(url)),
            None => login.token.endpoint(service, &self.region),
        }
    }

    fn url(&self, login: &Login, service: Service, path: &[&str], query: &[(&str, &str)]) -> Result<Url, Failure> {
        same_project(&login.token.project, &self.id)?;
        // Other segments are escaped, but these would make the URL name another path.
        if let Some(invalid) = path.iter().find(|segment| ["", ".", ".."].contains(segment) || segment.contains('/')) {
            return Err(Failure::new(ErrorKind::BadClass, format!("{invalid:?} could not be found.")));
        }
        let mut url = self.endpoint(login, service)?;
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
