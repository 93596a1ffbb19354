//! One credential's login, and the pace of its requests.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Method, Response, StatusCode};
use reqwest::Client;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::project::Recent;
use super::token::Token;
use super::transport::{self, Request};
use super::{Credentials, Failure, Service};
use crate::cloud::ErrorKind;
use crate::cloud::redact::redact;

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
    client: Client,
    pub token: Token,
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
            Ok(login) => {
                let lasts = login.token.lifetime.mul_f32(0.9);
                (Ok(Arc::new(login)), lasts)
            }
            Err(failure) if failure.kind == ErrorKind::NotAuthorised => (Err(failure), REFUSAL_LASTS),
            Err(failure) => (Err(failure), OUTAGE_LASTS),
        };
        *last = Some(Attempt { stands_until: Instant::now() + lasts, outcome: outcome.clone() });
        outcome
    }

    async fn log_in(&self) -> Result<Login, Failure> {
        let mut url = Service::Keystone.root(&self.credentials.auth_url);
        url.set_path(&format!("{}/auth/tokens", url.path()));
        let body = self.credentials.login();
        let request = Request { service: Service::Keystone, method: Method::POST, url, body: Some(&body) };
        let client = transport::client(&self.credentials)?;
        let reply = self.exchange(&client, None, &request).await?;
        Ok(Login { client, token: Token::from_reply(&reply)? })
    }

    pub(super) async fn send(&self, login: &Login, request: &Request<'_>) -> Result<Vec<u8>, Failure> {
        self.exchange(&login.client, Some(&login.token), request).await.map(Response::into_body)
    }

    /// Tries again only where that can make nothing twice.
    async fn exchange(
        &self,
        client: &Client,
        token: Option<&Token>,
        request: &Request<'_>,
    ) -> Result<Response<Vec<u8>>, Failure> {
        let repeatable = request.method == Method::GET || request.service == Service::Keystone;
        let (began, mut tries) = (Instant::now(), 0);
        let mut failure = loop {
            tries += 1;
            self.pace.lock().await.tick().await;
            let (failure, again) = match request.send(client, token).await {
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
        let secrets = [self.credentials.password.as_bytes(), self.credentials.application_secret.as_bytes()];
        let secrets = secrets.into_iter().chain(token.map(|token| token.secret.as_bytes()));
        // A body that holds user data is echoed in base64, which is taken out whatever it says.
        failure.message = redact(&failure.message, secrets);
        Err(failure)
    }
}
