//! One credential's login, and the pace of its requests.

use std::io::Write;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER};
use http::{Method, Response, StatusCode};
use openstack_sdk::AsyncOpenStack;
use openstack_sdk::api::AsyncClient;
use openstack_sdk::auth::Auth;
use openstack_sdk::config::{self, CloudConfig};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, Interval, MissedTickBehavior};
use tracing::debug;
use url::Url;

use super::project::Recent;
use super::{Credentials, Failure, Service};
use crate::cloud::ErrorKind;
use crate::cloud::redact::redact;
use crate::cluster::innermost;
use crate::cluster::metrics::METRICS;

/// Rocky's, which lists flavors with their extra specs.
const NOVA_VERSION: &str = "compute 2.61";
const REQUEST_TIMEOUT_SECONDS: u64 = 30;
/// How long a failed login answers for all who ask. Keystone locks out a user who keeps trying.
const REFUSAL_LASTS: Duration = Duration::from_secs(10);
const OUTAGE_LASTS: Duration = Duration::from_millis(500);
const TRIES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const MACHINES_AT_ONCE: usize = 8;

pub struct Session {
    credentials: Credentials,
    /// Locked during a login, so that those who need one meanwhile share it.
    login: Mutex<Option<Attempt>>,
    pace: Mutex<Interval>,
    /// Lets a few machines finish their requests, rather than all begin and time out.
    pub(super) turns: Semaphore,
    pub(super) recent: Recent,
}

struct Attempt {
    stands_until: Instant,
    outcome: Result<Arc<Login>, Failure>,
}

pub(super) struct Login {
    client: AsyncOpenStack,
    pub project: String,
    /// Each public endpoint's type, region and URL.
    catalog: Vec<(String, String, Url)>,
}

impl Login {
    pub fn endpoint(&self, service: Service, region: &str) -> Result<Url, Failure> {
        let all = self.catalog.iter().filter(|(kind, ..)| service.types().contains(&kind.as_str()));
        all.clone().find(|(_, place, _)| place == region).map(|(.., url)| service.root(url)).ok_or_else(|| {
            let regions: Vec<_> = all.map(|(_, place, _)| place).collect();
            Failure::new(
                ErrorKind::BadClass,
                format!("the cloud has no {service:?} in region {region:?}, only in {regions:?}"),
            )
        })
    }
}

pub(super) struct Request<'a> {
    pub service: Service,
    pub method: Method,
    pub url: Url,
    pub body: Option<&'a Value>,
}

impl Session {
    pub fn new(credentials: Credentials, requests_per_second: NonZeroU32) -> Arc<Self> {
        let period = (Duration::from_secs(1) / requests_per_second.get()).max(Duration::from_micros(1));
        let mut pace = tokio::time::interval(period);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (login, recent) = Default::default();
        Arc::new(Self { credentials, login, pace: pace.into(), turns: Semaphore::new(MACHINES_AT_ONCE), recent })
    }

    /// The present login, or a new one if that has run out or is the `refused` one.
    pub(super) async fn login(&self, refused: Option<&Arc<Login>>) -> Result<Arc<Login>, Failure> {
        let mut last = self.login.lock().await;
        let stands = |attempt: &&Attempt| {
            let is_refused =
                attempt.outcome.as_ref().ok().zip(refused).is_some_and(|(one, other)| Arc::ptr_eq(one, other));
            Instant::now() < attempt.stands_until && !is_refused
        };
        if let Some(attempt) = last.as_ref().filter(stands) {
            return attempt.outcome.clone();
        }
        let (outcome, lasts) = match self.log_in().await.map_err(|failure| failure.context("cannot log in")) {
            Ok((login, lifetime)) => (Ok(Arc::new(login)), lifetime.mul_f32(0.9)),
            Err(failure) if failure.kind == ErrorKind::NotAuthorised => (Err(failure), REFUSAL_LASTS),
            Err(failure) => (Err(failure), OUTAGE_LASTS),
        };
        *last = Some(Attempt { stands_until: Instant::now() + lasts, outcome: outcome.clone() });
        outcome
    }

    /// The SDK's own login hides why it failed behind version discovery, and misspells a credential given by name.
    async fn log_in(&self) -> Result<(Login, Duration), Failure> {
        let mut url = Service::Keystone.root(&self.credentials.auth_url);
        url.set_path(&format!("{}/auth/tokens", url.path()));
        let body = self.credentials.login();
        let request = Request { service: Service::Keystone, method: Method::POST, url, body: Some(&body) };
        let reply = self.exchange(&self.client(Auth::None)?, &request).await?;

        let unusable = |why: &str| Failure::new(ErrorKind::Passing, format!("Keystone's reply has no {why}"));
        let client = self.client(Auth::try_from(reply.map(Into::into)).map_err(|_| unusable("readable token"))?)?;
        let token = client.get_auth_info().ok_or_else(|| unusable("token"))?.token;
        let project = token.project.and_then(|project| project.id).ok_or_else(|| unusable("project"))?;
        let services = token.catalog.iter().flatten();
        let endpoints = services.flat_map(|service| service.endpoints.iter().map(move |endpoint| (service, endpoint)));
        let catalog =
            endpoints.filter(|(_, endpoint)| endpoint.interface == "public").filter_map(|(service, endpoint)| {
                Some((service.service_type.clone(), endpoint.region.clone()?, endpoint.url.parse().ok()?))
            });
        // By Keystone's clock alone, which need not agree with ours.
        let lifetime = token.issued_at.and_then(|issued| (token.expires_at - issued).to_std().ok());
        let lifetime = lifetime.unwrap_or(Duration::from_secs(300)).min(Duration::from_hours(24));
        Ok((Login { client, project, catalog: catalog.collect() }, lifetime))
    }

    /// One that caches nothing on disk and never prompts, since it never logs in by itself.
    fn client(&self, auth: Auth) -> Result<AsyncOpenStack, Failure> {
        let build = || -> Result<_, Box<dyn std::error::Error>> {
            let Credentials { auth_url, authority, insecure, .. } = &self.credentials;
            // The SDK takes an authority only as a file, which it reads at once.
            let mut file = (!authority.is_empty()).then(tempfile::NamedTempFile::new).transpose()?;
            file.iter_mut().try_for_each(|file| file.write_all(authority.as_bytes()))?;
            let config = CloudConfig {
                auth: Some(config::Auth { auth_url: Some(auth_url.to_string()), ..config::Auth::default() }),
                cacert: file.as_ref().map(|file| file.path().display().to_string()),
                verify: Some(!insecure),
                auth_cache: Some(false),
                options: [("api_timeout".to_owned(), REQUEST_TIMEOUT_SECONDS.into())].into(),
                ..CloudConfig::default()
            };
            let mut client = AsyncOpenStack::new_impl(&config, auth)?;
            client.set_max_auth_retries(0);
            Ok(client)
        };
        build().map_err(|error| {
            Failure::new(ErrorKind::BadClass, format!("cannot set up a client: {}", innermost(&*error)))
        })
    }

    pub(super) async fn send(&self, login: &Login, request: &Request<'_>) -> Result<Vec<u8>, Failure> {
        self.exchange(&login.client, request).await.map(Response::into_body)
    }

    /// Tries again only where that can make nothing twice.
    async fn exchange(&self, client: &AsyncOpenStack, request: &Request<'_>) -> Result<Response<Vec<u8>>, Failure> {
        let repeatable = request.method == Method::GET || request.service == Service::Keystone;
        let (began, mut tries) = (Instant::now(), 0);
        let mut failure = loop {
            tries += 1;
            self.pace.lock().await.tick().await;
            let (failure, again) = match transmit(client, request).await {
                Ok(reply) if reply.status().is_success() => return Ok(reply),
                Ok(reply) => {
                    let throttled = reply.status() == StatusCode::TOO_MANY_REQUESTS;
                    if throttled {
                        let asked =
                            reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                        self.pace.lock().await.reset_after(asked.map_or(PAUSE, Duration::from_secs).min(LONGEST_PAUSE));
                    }
                    let again = throttled || (repeatable && reply.status().is_server_error());
                    (Failure::from_reply(request.service, reply.status(), reply.body()), again)
                }
                Err(failure) => (failure, repeatable),
            };
            if !again || tries == TRIES || began.elapsed() > LONGEST_PAUSE {
                break failure;
            }
            tokio::time::sleep(PAUSE).await;
        };
        let (token, secrets) =
            (client.get_auth_token(), [&self.credentials.password, &self.credentials.application_secret]);
        let secrets = secrets.into_iter().map(String::as_str).chain(token.as_ref().map(ExposeSecret::expose_secret));
        // A body that holds user data is echoed in base64, which is taken out whatever it says.
        failure.message = redact(&failure.message, secrets.map(str::as_bytes));
        Err(failure)
    }
}

async fn transmit(client: &AsyncOpenStack, request: &Request<'_>) -> Result<Response<Vec<u8>>, Failure> {
    let Request { service, method, url, body } = request;
    let mut head = http::Request::builder().method(method).uri(url.as_str()).header(ACCEPT, "application/json");
    if body.is_some() {
        head = head.header(CONTENT_TYPE, "application/json");
    }
    if *service == Service::Nova {
        head = head.header("OpenStack-API-Version", NOVA_VERSION);
    }
    let reply = client.rest_async(head, body.map(Value::to_string).unwrap_or_default().into()).await;

    let code = reply.as_ref().map_or("none".into(), |reply| reply.status().as_str().to_owned());
    let id = reply.as_ref().ok().and_then(|reply| reply.headers().get("x-openstack-request-id")?.to_str().ok());
    debug!(%method, %url, code, id, "asked OpenStack");
    let labels = [("service", format!("{service:?}").to_lowercase()), ("method", method.to_string()), ("code", code)];
    METRICS.openstack_requests.get_or_create(&labels).inc();

    reply.map(|reply| reply.map(Vec::from)).map_err(|error| {
        let origin = url.origin().ascii_serialization();
        Failure::new(ErrorKind::Passing, format!("no answer from {service:?} at {origin}: {}", innermost(&error)))
    })
}
