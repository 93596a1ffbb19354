//! The login of one set of credentials, and the retries of its requests.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Response};
use reqwest::Client;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::cache::ReplyCache;
use super::throttle::{MAX_WAIT, Throttle};
use super::token::Token;
use super::transport::{self, Request};
use super::{Credentials, Failure, Service, login};
use crate::cloud::ErrorKind;
use crate::cloud::redact::redact;

const MAX_ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_CONCURRENT_MACHINES: usize = 8;

pub struct Session {
    pub(super) credentials: Credentials,
    /// The last login attempt. It is locked during a login, so that concurrent callers share the outcome.
    login: Mutex<Option<LoginAttempt>>,
    throttle: Throttle,
    /// Limits how many machines are worked on at once, so that a few finish instead of all starting and timing out.
    pub(super) permits: Semaphore,
    pub(super) cache: ReplyCache,
}

struct LoginAttempt {
    /// This is `None` for a refusal that stands for good.
    valid_until: Option<Instant>,
    /// How many logins Keystone has refused since the last one that succeeded.
    refusals: u32,
    outcome: Result<Arc<Login>, Failure>,
}

pub(super) struct Login {
    client: Client,
    pub token: Token,
}

impl Session {
    pub fn new(credentials: Credentials, requests_per_second: NonZeroU32) -> Arc<Self> {
        Arc::new(Self {
            credentials,
            login: Mutex::default(),
            throttle: Throttle::new(requests_per_second),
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
            attempt.valid_until.is_none_or(|end| Instant::now() < end) && !is_refused
        };
        if let Some(attempt) = last.as_ref().filter(is_valid) {
            return attempt.outcome.clone();
        }
        let mut refusals = last.as_ref().map_or(0, |attempt| attempt.refusals);
        let (outcome, ttl) = match self.log_in().await.map_err(Failure::during_login) {
            Ok(login) => {
                refusals = 0;
                let ttl = login.token.lifetime.mul_f32(0.9);
                (Ok(Arc::new(login)), Some(ttl))
            }
            Err(failure) if failure.kind == ErrorKind::NotAuthorised => {
                // A proxy's refusal never reached Keystone's count of wrong passwords.
                refusals += u32::from(failure.is_from_service());
                let delay = login::retry_delay(self.credentials.uses_password() && failure.is_from_service(), refusals);
                (Err(self.explain_refusal(failure, delay.is_none())), delay)
            }
            Err(failure) => (Err(failure), Some(login::FAILURE_TTL)),
        };
        let valid_until = ttl.map(|ttl| Instant::now() + ttl);
        *last = Some(LoginAttempt { valid_until, refusals, outcome: outcome.clone() });
        outcome
    }

    /// Adds what to check, since Keystone gives the same answer for every mistake.
    fn explain_refusal(&self, mut failure: Failure, is_final: bool) -> Failure {
        let suspects = if self.credentials.uses_password() {
            "username, password, project and domains"
        } else {
            "application credential's ID and secret"
        };
        failure.message = format!("{}; check the {suspects}", failure.message.trim_end_matches('.'));
        if is_final {
            failure.message += " (to avoid a lockout, no login is tried until they change or the manager restarts)";
        }
        failure
    }

    async fn log_in(&self) -> Result<Login, Failure> {
        let mut url = Service::Keystone.root(&self.credentials.auth_url);
        url.set_path(&format!("{}/auth/tokens", url.path()));
        let body = self.credentials.login_body();
        let request = Request::new(Service::Keystone, Method::POST, url, Some(&body));
        let client = transport::client(&self.credentials)?;
        let reply = self.exchange(&client, None, &request).await?;
        Ok(Login { client, token: Token::from_reply(&reply, &self.credentials.interface)? })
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
            self.throttle.admit(request.service).await?;
            let (failure, should_retry) = match request.send(client, token).await {
                Ok(reply) if reply.status().is_success() => return Ok(reply),
                Ok(reply) => {
                    let throttled = self.throttle.heed(request.service, &reply);
                    let should_retry = throttled || (is_idempotent && reply.status().is_server_error());
                    (Failure::from_reply(request.service, reply.status(), reply.body()), should_retry)
                }
                Err(failure) => (failure, is_idempotent),
            };
            if !should_retry || attempts == MAX_ATTEMPTS || started.elapsed() > MAX_WAIT {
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
