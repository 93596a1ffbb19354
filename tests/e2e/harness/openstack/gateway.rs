//! A proxy in front of all of the rig's services, each under a path of its own. It keeps a log, and injects faults.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use http::{Method, StatusCode, header};
use machinist::sandbox::Authority;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::rig::RIG;
use crate::harness::http_client;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The request is answered with this status, and is not carried out.
    Refused(u16),
    /// The request is carried out, and then the connection breaks.
    Dropped,
    /// The request is carried out twice, as when an earlier attempt arrives late.
    Doubled,
    /// The request is never answered.
    Ignored,
    /// The request is refused with a message that repeats it, as Nova does when a request fails its schema.
    Echoed,
    /// The request is not carried out, and is answered with this status and JSON, as another cloud would.
    Answered(u16, &'static str),
    /// The request is turned away with 429, and this header says for how many seconds.
    Throttled(&'static str, u32),
}

#[derive(Clone, Debug)]
pub struct Exchange {
    /// The method and the path, such as `GET /nova/v2.1/servers?status=BUILD`.
    pub request: String,
    /// The JSON that was sent, or null.
    pub body: Value,
    pub status: u16,
    /// The ID of the resource that a POST created.
    pub created: Option<String>,
    pub fault: Option<Fault>,
    pub at: Instant,
}

#[derive(Default)]
struct Script {
    log: Vec<Exchange>,
    /// Each of these faults hits the next request that begins with its prefix.
    once: Vec<(&'static str, Fault)>,
    /// Each of these hits every such request.
    always: Vec<(&'static str, Fault)>,
    /// The gateway stands for a cloud whose Nova stops at microversion 2.60, and takes only plain tags.
    is_strict: bool,
    /// Draws the faults of a storm, while there is one.
    storm: Option<StdRng>,
}

#[derive(Clone)]
pub struct Gateway {
    address: String,
    client: reqwest::Client,
    script: Arc<Mutex<Script>>,
}

impl Gateway {
    /// Starts a gateway on a free port. With an `authority`, it serves TLS.
    pub async fn start(authority: Option<&Authority>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address =
            format!("http{}://{}", if authority.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let gateway = Self { address, client: http_client(), script: Arc::default() };
        let router = axum::Router::new().fallback(serve).with_state(gateway.clone());
        match authority {
            Some(authority) => tokio::spawn(axum::serve(Tls::new(listener, authority), router).into_future()),
            None => tokio::spawn(axum::serve(listener, router).into_future()),
        };
        gateway
    }

    /// Returns Keystone's URL without the API version, as many clouds.yaml files have it.
    pub fn keystone(&self) -> String {
        format!("{}/keystone", self.address)
    }

    /// Injects the `fault` into the next request that begins with `request`.
    pub fn once(&self, request: &'static str, fault: Fault) {
        self.script.lock().once.push((request, fault));
    }

    /// Injects the `fault` into every request that begins with `request`.
    pub fn always(&self, request: &'static str, fault: Fault) {
        self.script.lock().always.push((request, fault));
    }

    pub fn be_strict(&self) {
        self.script.lock().is_strict = true;
    }

    /// Injects a random fault into one request in six, until [`Self::end_storm`].
    pub fn storm(&self, seed: u64) {
        self.script.lock().storm = Some(StdRng::seed_from_u64(seed));
    }

    pub fn end_storm(&self) {
        self.script.lock().storm = None;
    }

    /// Returns the exchanges whose method and path contain the `words`.
    pub fn log(&self, words: &str) -> Vec<Exchange> {
        self.script.lock().log.iter().filter(|exchange| exchange.request.contains(words)).cloned().collect()
    }

    /// Returns the requests that could have changed something.
    pub fn writes(&self) -> Vec<String> {
        let all = self.log("").into_iter().map(|exchange| exchange.request);
        all.filter(|request| !request.starts_with("GET") && !request.ends_with("/auth/tokens")).collect()
    }

    fn fault_for(&self, request: &str, headers: &http::HeaderMap, body: &[u8]) -> Option<Fault> {
        let mut script = self.script.lock();
        let lasting = script.always.iter().find(|(start, _)| request.starts_with(start)).map(|(_, fault)| *fault);
        if let Some(fault) = lasting.or(script.is_strict.then(|| strict_answer(request, headers, body)).flatten()) {
            return Some(fault);
        }
        if let Some(index) = script.once.iter().position(|(start, _)| request.starts_with(start)) {
            return Some(script.once.remove(index).1);
        }
        let faults = [Fault::Dropped, Fault::Refused(401), Fault::Refused(429), Fault::Refused(503)];
        faults.get(script.storm.as_mut()?.random_range(0..6 * faults.len())).copied()
    }

    async fn forward(&self, method: &Method, path: &str, mut headers: http::HeaderMap, body: Vec<u8>) -> Response {
        let (service, rest) = path[1..].split_once('/').unwrap();
        headers.remove(header::HOST);
        let request = self.client.request(method.clone(), format!("http://127.0.0.1:{}/{rest}", RIG.ports[service]));
        let reply = request.headers(headers).body(body).send().await.unwrap();
        let status = reply.status();
        let mut headers = reply.headers().clone();
        let mut text = reply.text().await.unwrap();
        // Only the catalog is rewritten. Links to further pages still name the services' own ports.
        if service == "keystone" {
            for (service, port) in &RIG.ports {
                text = text.replace(&format!("http://127.0.0.1:{port}"), &format!("{}/{service}", self.address));
            }
        }
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::TRANSFER_ENCODING);
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        (status, headers, axum::Extension(reply), text).into_response()
    }

    /// Returns the ID in a reply that wraps one resource.
    pub fn created_by(reply: &Value) -> Option<String> {
        reply.as_object()?.values().find_map(|resource| resource["id"].as_str()).map(String::from)
    }
}

/// Returns what a strict cloud would answer differently from the rig.
fn strict_answer(request: &str, headers: &http::HeaderMap, body: &[u8]) -> Option<Fault> {
    let microversion = headers.get("OpenStack-API-Version").and_then(|value| value.to_str().ok()).unwrap_or_default();
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let is_plain =
        |tag: &str| tag.len() <= 36 && tag.chars().all(|each| each.is_ascii_alphanumeric() || "-_".contains(each));
    if request == "GET /nova/v2.1/" {
        Some(Fault::Answered(200, r#"{"version": {"version": "2.60"}}"#))
    } else if microversion > "compute 2.60" {
        Some(Fault::Answered(406, r#"{"computeFault": {"message": "Version is not supported by the API."}}"#))
    } else {
        let tags = body["server"]["tags"].as_array()?;
        let refusal = Fault::Answered(400, r#"{"badRequest": {"message": "The tag is invalid."}}"#);
        (!tags.iter().all(|tag| is_plain(tag.as_str().unwrap()))).then_some(refusal)
    }
}

async fn serve(State(gateway): State<Gateway>, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else { return StatusCode::BAD_REQUEST.into_response() };
    // The exchange runs in its own task, since a real cloud finishes a request even if its client is killed.
    let exchange = tokio::spawn(async move {
        let path = parts.uri.path_and_query().unwrap().to_string();
        let at = Instant::now();
        let request = format!("{} {path}", parts.method);
        let fault = gateway.fault_for(&request, &parts.headers, &body);
        let forward = || gateway.forward(&parts.method, &path, parts.headers.clone(), body.to_vec());
        let reply = match fault {
            Some(Fault::Refused(status)) => {
                (StatusCode::from_u16(status).unwrap(), "<h1>Injected</h1>").into_response()
            }
            Some(Fault::Echoed) => {
                let message = format!(
                    "Invalid input. Value: {} {:?}",
                    String::from_utf8_lossy(&body[body.len().saturating_sub(400)..]),
                    parts.headers.get("x-auth-token")
                );
                (StatusCode::BAD_REQUEST, serde_json::json!({"badRequest": {"message": message}}).to_string())
                    .into_response()
            }
            Some(Fault::Answered(status, json)) => (StatusCode::from_u16(status).unwrap(), json).into_response(),
            Some(Fault::Throttled(name, seconds)) => {
                (StatusCode::TOO_MANY_REQUESTS, [(name, seconds.to_string())]).into_response()
            }
            Some(Fault::Ignored) => std::future::pending().await,
            Some(Fault::Doubled) => tokio::join!(forward(), forward()).0,
            Some(Fault::Dropped) => {
                forward().await.map(|_| Body::from_stream(futures::stream::iter([Err::<String, _>("dropped")])))
            }
            None => forward().await,
        };
        let body = serde_json::from_slice(&body).unwrap_or_default();
        let created =
            if parts.method == Method::POST { reply.extensions().get().and_then(Gateway::created_by) } else { None };
        gateway.script.lock().log.push(Exchange { request, body, status: reply.status().as_u16(), created, fault, at });
        reply
    });
    exchange.await.unwrap()
}

struct Tls(TcpListener, TlsAcceptor);

impl Tls {
    fn new(listener: TcpListener, authority: &Authority) -> Self {
        let (certificate, key) = authority.issue(&["127.0.0.1"]).unwrap();
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
        let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
        let builder =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        Self(listener, Arc::new(builder.with_no_client_auth().with_single_cert(chain, key).unwrap()).into())
    }
}

impl Listener for Tls {
    type Io = tokio_rustls::server::TlsStream<TcpStream>;
    type Addr = std::net::SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            let (stream, peer) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<Self::Addr> {
        self.0.local_addr()
    }
}
