//! The login of one set of credentials, and the rate limit and retries of its requests.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Method, Response, StatusCode};
use reqwest::Client;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::project::ReplyCache;
use super::token::Token;
use super::transport::{self, Request};
use super::{Credentials, Failure, Service};
use crate::cloud::ErrorKind;
use crate::cloud::redact::redact;

/// How long a refused login is remembered before the next attempt. Keystone locks out a user who keeps trying.
const REFUSED_LOGIN_TTL: Duration = Duration::from_secs(10);
/// How long a login that failed for any other reason is remembered.
const FAILED_LOGIN_TTL: Duration = Duration::from_millis(500);
const MAX_ATTEMPTS: u32 = 3;
/// The delay before a retry, and after a 429 that has no `Retry-After`.
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// The longest `Retry-After` that is honoured, and also the time after which a request is no longer retried.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_MACHINES: usize = 8;

pub struct Session {
    credentials: Credentials,
    /// The last login attempt. It is locked during a login, so that concurrent callers share the outcome.
    login: Mutex<Option<LoginAttempt>>,
    rate_limiter: Mutex<Interval>,
    /// Limits how many machines are worked on at once, so that a few finish instead of all starting and timing out.
    pub(super) permits: Semaphore,
    pub(super) cache: ReplyCache,
}

struct LoginAttempt {
    valid_until: Instant,
    outcome: Result<Arc<Login>, Failure>,
}

pub(super) struct Login {
    client: Client,
    pub token: Token,
}

impl Session {
    pub fn new(credentials: Credentials, requests_per_second: NonZeroU32) -> Arc<Self> {
        let period = (Duration::from_secs(1) / requests_per_second.get()).max(Duration::from_micros(1));
        let mut rate_limiter = tokio::time::interval(period);
        rate_limiter.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Arc::new(Self {
            credentials,
            login: Mutex::default(),
            rate_limiter: rate_limiter.into(),
            permits: Semaphore::new(MAX_CONCURRENT_MACHINES),
            cache: ReplyCache::default(),
        })
    }

    /// Returns the current login, or logs in again if that login has expired or is the `refused` one.
    pub(super) async fn login(&self, refused: Option<&Arc<Login>>) -> Result<Arc<Login>, Failure> {
        let mut last = self.login.lock().await;
        let is_valid = |attempt: &&LoginAttempt| {
            let is_refused =
                attempt.outcome.as_ref().ok().zip(refused).is_some_and(|(one, other)| Arc::ptr_eq(one, other));
            Instant::now() < attempt.valid_until && !is_refused
        };
        if let Some(attempt) = last.as_ref().filter(is_valid) {
            return attempt.outcome.clone();
        }
        let (outcome, ttl) = match self.log_in().await.map_err(Failure::during_login) {
            Ok(login) => {
                let ttl = login.token.lifetime.mul_f32(0.9);
                (Ok(Arc::new(login)), ttl)
            }
            Err(failure) if failure.kind == ErrorKind::NotAuthorised => (Err(failure), REFUSED_LOGIN_TTL),
            Err(failure) => (Err(failure), FAILED_LOGIN_TTL),
        };
        *last = Some(LoginAttempt { valid_until: Instant::now() + ttl, outcome: outcome.clone() });
        outcome
    }

    async fn log_in(&self) -> Result<Login, Failure> {
        let mut url = Service::Keystone.root(&self.credentials.auth_url);
        url.set_path(&format!("{}/auth/tokens", url.path()));
        let body = self.credentials.login_body();
        let request = Request { service: Service::Keystone, method: Method::POST, url, body: Some(&body) };
        let client = transport::client(&self.credentials)?;
        let reply = self.exchange(&client, None, &request).await?;
        Ok(Login { client, token: Token::from_reply(&reply)? })
    }

    pub(super) async fn send(&self, login: &Login, request: &Request<'_>) -> Result<Vec<u8>, Failure> {
        self.exchange(&login.client, Some(&login.token), request).await.map(Response::into_body)
    }

    /// Sends a request, and retries it only where a retry cannot create anything twice.
    async fn exchange(
        &self,
        client: &Client,
        token: Option<&Token>,
        request: &Request<'_>,
    ) -> Result<Response<Vec<u8>>, Failure> {
        let is_idempotent = request.method == Method::GET || request.service == Service::Keystone;
        let started = Instant::now();
        let mut attempts = 0;
        let mut failure = loop {
            attempts += 1;
            self.rate_limiter.lock().await.tick().await;
            let (failure, should_retry) = match request.send(client, token).await {
                Ok(reply) if reply.status().is_success() => return Ok(reply),
                Ok(reply) => {
                    let throttled = reply.status() == StatusCode::TOO_MANY_REQUESTS;
                    if throttled {
                        let retry_after =
                            reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                        self.rate_limiter
                            .lock()
                            .await
                            .reset_after(retry_after.map_or(RETRY_DELAY, Duration::from_secs).min(MAX_RETRY_DELAY));
                    }
                    let should_retry = throttled || (is_idempotent && reply.status().is_server_error());
                    (Failure::from_reply(request.service, reply.status(), reply.body()), should_retry)
                }
                Err(failure) => (failure, is_idempotent),
            };
            if !should_retry || attempts == MAX_ATTEMPTS || started.elapsed() > MAX_RETRY_DELAY {
                break failure;
            }
            tokio::time::sleep(RETRY_DELAY).await;
        };
        let secrets = [self.credentials.password.as_bytes(), self.credentials.application_secret.as_bytes()];
        let secrets = secrets.into_iter().chain(token.map(|token| token.secret.as_bytes()));
        // User data needs no entry here: it is echoed in base64, and long runs of base64 are always redacted.
        failure.message = redact(&failure.message, secrets);
        Err(failure)
    }
}
