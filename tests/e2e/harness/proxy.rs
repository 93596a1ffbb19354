//! A proxy in front of the real API server, which makes watches lag and loses answers.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use http::{Method, StatusCode};
use machinist::cluster::Cluster;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::watch;

use super::World;

#[derive(Clone)]
pub struct Proxy {
    upstream: kube::Client,
    /// The resources whose watches deliver nothing for now.
    frozen: watch::Sender<Vec<&'static str>>,
    /// The resources whose lists are not answered for now.
    held: watch::Sender<Vec<&'static str>>,
    down: watch::Sender<bool>,
    /// For each of these, the next create is carried out and answered with an error.
    lossy: Arc<Mutex<Vec<&'static str>>>,
    /// How many more writes to paths with one of these words are let through.
    writes_left: Arc<Mutex<(&'static [&'static str], usize)>>,
}

impl Proxy {
    /// Starts the world's manager behind a new proxy.
    pub async fn before_manager(world: &mut World) -> Self {
        let proxy = Self::start(world).await;
        world.start_manager(&["--kubeconfig=proxy.kubeconfig"]).await;
        proxy
    }

    /// Whoever uses `proxy.kubeconfig` goes through it, with the manager's rights.
    pub async fn start(world: &World) -> Self {
        let upstream = Cluster::connect(Some(&world.sandbox.kubeconfig("manager"))).await.unwrap().client();
        let proxy = Self {
            upstream,
            frozen: watch::Sender::default(),
            held: watch::Sender::default(),
            down: watch::Sender::default(),
            lossy: Arc::default(),
            writes_left: Arc::default(),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = json!({
            "current-context": "proxy",
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
        });
        world.sandbox.write("proxy.kubeconfig", &config.to_string()).unwrap();
        tokio::spawn(
            axum::serve(listener, axum::Router::new().fallback(forward).with_state(proxy.clone())).into_future(),
        );
        proxy
    }

    pub fn freeze_watches(&self, resources: &[&'static str]) {
        self.frozen.send_replace(resources.to_vec());
    }

    pub fn hold_lists_of(&self, resources: &[&'static str]) {
        self.held.send_replace(resources.to_vec());
    }

    /// While it is down it answers nothing but errors, and open watches end.
    pub fn set_down(&self, down: bool) {
        self.down.send_replace(down);
    }

    pub fn lose_answers_to_creating(&self, resources: &[&'static str]) {
        self.lossy.lock().extend(resources);
    }

    /// After the last of them it is down, as if its client had died.
    pub fn cut_after(&self, writes: usize) {
        self.cut_after_writes_to(&["/machines", "/nodes"], writes);
    }

    pub fn cut_after_writes_to(&self, paths: &'static [&'static str], writes: usize) {
        *self.writes_left.lock() = (paths, writes);
        self.set_down(false);
    }

    pub fn is_down(&self) -> bool {
        *self.down.borrow()
    }

    pub fn has_lost_all(&self) -> bool {
        self.lossy.lock().is_empty()
    }
}

async fn forward(State(proxy): State<Proxy>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    parts.headers.remove(http::header::HOST);
    let resource = parts.uri.path().rsplit('/').next().unwrap().to_owned();
    let (creates, watches) =
        (parts.method == Method::POST, parts.uri.query().is_some_and(|query| query.contains("watch=true")));
    if *proxy.down.borrow() {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    drop(proxy.held.subscribe().wait_for(|held| !held.contains(&resource.as_str())).await);
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap().to_vec();
    let left = {
        let (paths, left) = &mut *proxy.writes_left.lock();
        let counts = parts.method != Method::GET && paths.iter().any(|path| parts.uri.path().contains(path));
        counts.then(|| std::mem::replace(left, left.saturating_sub(1)))
    };
    if left == Some(0) {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    let answer = proxy.upstream.send(Request::from_parts(parts, body.into())).await;
    if left == Some(1) {
        proxy.set_down(true);
    }
    let Ok(response) = answer else { return StatusCode::BAD_GATEWAY.into_response() };

    let mut lossy = proxy.lossy.lock();
    if let Some(index) = lossy.iter().position(|lossy| creates && *lossy == resource) {
        lossy.remove(index);
        return StatusCode::GATEWAY_TIMEOUT.into_response();
    }
    let (frozen, mut down) = (proxy.frozen.clone(), proxy.down.subscribe());
    let gone = async move { drop(down.wait_for(|down| *down).await) };
    response.map(|body| {
        Body::from_stream(Body::new(body).into_data_stream().take_until(gone).then(move |chunk| {
            let (mut frozen, resource) = (frozen.subscribe(), resource.clone());
            async move {
                drop(frozen.wait_for(|frozen| !watches || !frozen.contains(&resource.as_str())).await);
                chunk
            }
        }))
    })
}
