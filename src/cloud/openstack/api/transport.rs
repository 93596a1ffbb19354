//! One HTTP request to a cloud, and the client that carries it.

use std::time::Duration;

use http::header::{ACCEPT, CONTENT_LENGTH};
use http::{Method, Response};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client};
use serde_json::Value;
use tracing::debug;
use url::Url;

use super::token::Token;
use super::{Credentials, Failure, Service};
use crate::cloud::ErrorKind;
use crate::cluster::metrics::METRICS;
use crate::cluster::{USER_AGENT, innermost, install_crypto_provider};

/// The Nova microversion that a request needs unless it says otherwise. It is that of the Queens release, the first
/// to tag a server as it is created.
pub(super) const BASE_MICROVERSION: &str = "2.52";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an idle connection is kept. Load balancers commonly drop a connection that is idle for longer.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS: usize = 10;

pub(super) struct Request<'a> {
    pub service: Service,
    pub method: Method,
    pub url: Url,
    pub body: Option<&'a Value>,
    /// The microversion of the service's API, where it is not the usual one.
    pub microversion: Option<&'static str>,
}

pub(super) fn client(credentials: &Credentials) -> Result<Client, Failure> {
    install_crypto_provider();
    let build = || {
        Client::builder()
            .tls_certs_merge(Certificate::from_pem_bundle(credentials.authority.as_bytes())?)
            .tls_danger_accept_invalid_certs(credentials.insecure)
            .redirect(Policy::custom(|attempt| match attempt.previous().last() {
                Some(from) if may_follow(from, attempt.url()) => Policy::default().redirect(attempt),
                _ => {
                    let target = attempt.url().origin().ascii_serialization();
                    attempt.error(format!("it redirects to {target}, which must not get our credentials"))
                }
            }))
            .user_agent(USER_AGENT)
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .build()
    };
    build().map_err(|error| Failure::new(ErrorKind::BadClass, format!("cannot set up a client: {}", innermost(&error))))
}

/// Returns whether a redirect is safe. It carries the token or the password along, so it may neither leave the host nor
/// drop TLS.
fn may_follow(from: &Url, to: &Url) -> bool {
    from.host() == to.host() && (to.scheme() == "https" || from.scheme() == "http")
}

impl<'a> Request<'a> {
    pub fn new(service: Service, method: Method, url: Url, body: Option<&'a Value>) -> Self {
        Self { service, method, url, body, microversion: None }
    }
    /// Sends the request and returns the response, whatever its status. Only a login is sent without a `token`.
    pub async fn send(&self, client: &Client, token: Option<&Token>) -> Result<Response<Vec<u8>>, Failure> {
        let Self { service, method, url, .. } = self;
        let reply = self.transmit(client, token).await;

        let code = reply.as_ref().map_or("none".into(), |reply| reply.status().as_str().to_owned());
        let id = reply.as_ref().ok().and_then(|reply| reply.headers().get("x-openstack-request-id")?.to_str().ok());
        debug!(%method, %url, code, id, "asked OpenStack");
        let labels =
            [("service", format!("{service:?}").to_lowercase()), ("method", method.to_string()), ("code", code)];
        METRICS.openstack_requests.get_or_create(&labels).inc();

        reply.map_err(|error| {
            // A refused redirect may be transient too: during maintenance, a front end may send everyone to a status
            // page.
            let origin = url.origin().ascii_serialization();
            let cause = innermost(&error);
            Failure::new(ErrorKind::Transient, format!("no answer from {service:?} at {origin}: {cause}"))
        })
    }

    async fn transmit(&self, client: &Client, token: Option<&Token>) -> reqwest::Result<Response<Vec<u8>>> {
        let mut request = client.request(self.method.clone(), self.url.clone()).header(ACCEPT, "application/json");
        if let Some(token) = token {
            request = request.header("X-Auth-Token", token.secret.clone());
        }
        if self.service == Service::Nova {
            let microversion = self.microversion.unwrap_or(BASE_MICROVERSION);
            // Some clouds read only the older of these two headers.
            request = request
                .header("OpenStack-API-Version", format!("compute {microversion}"))
                .header("X-OpenStack-Nova-API-Version", microversion);
        } else if let (Service::Cinder, Some(microversion)) = (self.service, self.microversion) {
            request = request.header("OpenStack-API-Version", format!("volume {microversion}"));
        }
        if let Some(body) = self.body {
            request = request.json(body);
        } else if self.method == Method::PUT {
            // Some front ends refuse a PUT of no stated length.
            request = request.header(CONTENT_LENGTH, 0);
        }
        let mut answer = request.send().await?;
        let mut reply = Response::new(Vec::new());
        *reply.status_mut() = answer.status();
        *reply.headers_mut() = std::mem::take(answer.headers_mut());
        *reply.body_mut() = answer.bytes().await?.into();
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use axum::response::Redirect;
    use axum::routing::get;

    use super::*;

    #[tokio::test]
    async fn a_redirect_to_another_host_is_refused_by_name() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let routes = axum::Router::new()
            .route("/near", get(async || Redirect::temporary("/here")))
            .route("/far", get(async move || Redirect::temporary(&format!("http://localhost:{port}/here"))))
            .route("/here", get(async || "found"));
        tokio::spawn(axum::serve(listener, routes).into_future());

        let keys = ["domainName", "tenantName", "username", "password"].map(|key| (key.into(), "x".into()));
        let url = |path: &str| format!("http://127.0.0.1:{port}/{path}");
        let secret = keys.into_iter().chain([("authURL".into(), url("").into())]).collect();
        let client = client(&Credentials::read(&secret).unwrap()).unwrap();
        let send = async |path| {
            let url = url(path).parse().unwrap();
            Request::new(Service::Nova, Method::GET, url, None).send(&client, None).await
        };
        assert_eq!(send("near").await.unwrap().body(), b"found");
        let refused = send("far").await.unwrap_err();
        assert_eq!(refused.kind, ErrorKind::Transient);
        assert!(refused.message.contains(&format!("it redirects to http://localhost:{port},")), "{refused}");
    }

    #[test]
    fn a_redirect_neither_leaves_the_host_nor_drops_tls() {
        for (from, to, is_followed) in [
            ("https://a.invalid/v2", "https://a.invalid/v2/", true),
            ("http://a.invalid:5000", "https://a.invalid:13000", true),
            ("http://a.invalid/x", "http://a.invalid/y", true),
            ("https://a.invalid", "http://a.invalid", false),
            ("https://a.invalid", "https://b.invalid", false),
        ] {
            assert_eq!(may_follow(&from.parse().unwrap(), &to.parse().unwrap()), is_followed, "{from} to {to}");
        }
    }
}
