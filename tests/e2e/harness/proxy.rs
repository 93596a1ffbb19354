//! A proxy in front of the real API server, which makes watches lag and loses answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt};
use http::{Method, StatusCode};
use machinist::cluster::Cluster;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::sync::{RwLock, RwLockWriteGuard, mpsc, watch};
use tokio::time::Instant;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{World, until};

/// The faults that the proxy injects at random. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct RandomFaults {
    /// How long each event of a watch is delayed.
    pub lag: Duration,
    /// The share of requests that get 409, 429 or 500. The same share of writes is carried out but gets no answer.
    pub errors: f64,
    /// Each watch is dropped or expires within this time.
    pub max_watch_duration: Option<Duration>,
}

#[derive(Clone)]
pub struct Proxy {
    upstream: kube::Client,
    /// The resources whose watches deliver nothing for now.
    frozen: watch::Sender<Vec<&'static str>>,
    /// The resources whose lists are not answered for now.
    held: watch::Sender<Vec<&'static str>>,
    /// Whether every request fails for now.
    down: watch::Sender<bool>,
    /// For each method and resource here, the next such write is carried out but answered with an error.
    lossy: Arc<Mutex<Vec<(Method, &'static str)>>>,
    /// The words that mark a path's writes as counted, and how many more of those writes are let through.
    writes_left: Arc<Mutex<(&'static [&'static str], usize)>>,
    faults: Arc<Mutex<(RandomFaults, StdRng)>>,
    /// A send on this channel ends the open watches.
    end_watches: watch::Sender<()>,
    /// Counts the flushes. A flush makes the open watches deliver their delayed events at once, and then end.
    flushes: watch::Sender<usize>,
    /// For each path that is watched, how many flushes came before its latest watch.
    watched: Arc<Mutex<BTreeMap<String, usize>>>,
    /// Each write holds this lock for reading, so that [`Self::hold_writes`] can stop all writes.
    write_gate: Arc<RwLock<()>>,
    /// How many requests have failed through an injected fault.
    failures: Arc<AtomicUsize>,
}

impl Proxy {
    /// Starts the world's manager behind a new proxy.
    pub async fn before_manager(world: &mut World) -> Self {
        let proxy = Self::start(world).await;
        world.start_manager(&["--kubeconfig=proxy.kubeconfig"]).await;
        proxy
    }

    /// Starts a proxy and writes `proxy.kubeconfig`, whose requests go through the proxy with the manager's rights.
    pub async fn start(world: &World) -> Self {
        let upstream = Cluster::connect(Some(&world.sandbox.kubeconfig("manager"))).await.unwrap().client();
        let proxy = Self {
            upstream,
            frozen: watch::Sender::default(),
            held: watch::Sender::default(),
            down: watch::Sender::default(),
            lossy: Arc::default(),
            writes_left: Arc::default(),
            faults: Arc::new(Mutex::new((RandomFaults::default(), StdRng::seed_from_u64(super::seed())))),
            end_watches: watch::Sender::default(),
            flushes: watch::Sender::default(),
            watched: Arc::default(),
            write_gate: Arc::default(),
            failures: Arc::default(),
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

    /// Takes the proxy down or brings it back. While it is down, every request fails and open watches end.
    pub fn set_down(&self, down: bool) {
        self.down.send_replace(down);
    }

    pub fn lose_answers_to_creating(&self, resources: &[&'static str]) {
        self.lossy.lock().extend(resources.iter().map(|resource| (Method::POST, *resource)));
    }

    pub fn lose_answer_to_patching(&self, object: &'static str) {
        self.lossy.lock().push((Method::PATCH, object));
    }

    /// Lets so many more writes to Machines and Nodes through, and then goes down, as if the client had died.
    pub fn cut_after(&self, writes: usize) {
        self.cut_after_writes_to(&["/machines", "/nodes"], writes);
    }

    /// Lets so many more writes to the `paths` through, and then goes down.
    pub fn cut_after_writes_to(&self, paths: &'static [&'static str], writes: usize) {
        *self.writes_left.lock() = (paths, writes);
        self.set_down(false);
    }

    /// Cancels the cut, and returns how many writes were left. If none was left, the cut happens all the same.
    pub fn cancel_cut(&self) -> usize {
        let (_, left) = &mut *self.writes_left.lock();
        if *left == 0 { 0 } else { std::mem::replace(left, usize::MAX) }
    }

    pub fn set_faults(&self, faults: RandomFaults) {
        self.faults.lock().0 = faults;
        self.end_watches.send_replace(());
    }

    pub fn failures(&self) -> usize {
        self.failures.load(Ordering::Relaxed)
    }

    /// Stops injecting faults, and returns once the manager has acted on every event that has reached the proxy.
    pub async fn catch_up(&self, world: &World) {
        self.faults.lock().0 = RandomFaults::default();
        self.flushes.send_modify(|flushes| *flushes += 1);
        let flushes = *self.flushes.borrow();
        // A client opens a watch anew only after it has handled the last event of the one before.
        until("every watch has been opened anew", async || self.watched.lock().values().all(|at| *at == flushes)).await;
        world.until_idle().await;
    }

    /// Lets the writes that are under way finish, and holds all others until the guard is dropped.
    pub async fn hold_writes(&self) -> RwLockWriteGuard<'_, ()> {
        self.write_gate.write().await
    }

    /// Makes the `call` and returns its answer, unless a fault hits either. `path` is set for a write, and `None` for a
    /// read.
    pub async fn intercept<T>(&self, path: Option<&str>, call: impl Future<Output = T>) -> Result<T, StatusCode> {
        let (refusal, is_lost) = {
            let (RandomFaults { errors, .. }, random) = &mut *self.faults.lock();
            let codes = [StatusCode::CONFLICT, StatusCode::TOO_MANY_REQUESTS, StatusCode::INTERNAL_SERVER_ERROR];
            let code = codes[usize::from(path.is_none())..].choose(random).copied();
            let refusal = if random.random_bool(*errors) { code } else { None };
            (refusal, path.is_some() && random.random_bool(*errors))
        };
        if refusal.is_some() || is_lost {
            self.failures.fetch_add(1, Ordering::Relaxed);
        }
        if let Some(code) = refusal {
            return Err(code);
        }
        if self.is_down() {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let left = {
            let (paths, left) = &mut *self.writes_left.lock();
            let counts = path.is_some_and(|path| paths.iter().any(|word| path.contains(word)));
            if counts { Some(std::mem::replace(left, left.saturating_sub(1))) } else { None }
        };
        if left == Some(0) {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let _cut = if left == Some(1) { Some(DownOnDrop(self)) } else { None };
        let _gate = if path.is_some() { Some(self.write_gate.read().await) } else { None };
        let answer = call.await;
        if is_lost { Err(StatusCode::GATEWAY_TIMEOUT) } else { Ok(answer) }
    }

    /// Passes a watch's events on, with the configured lag and early end.
    fn relay(&self, path: &str, events: Body) -> Body {
        let flushes = *self.flushes.borrow();
        self.watched.lock().insert(path.into(), flushes);
        let mut signal = self.flushes.subscribe();
        let release = async move { drop(signal.wait_for(|now| *now > flushes).await) }.boxed().shared();

        let (RandomFaults { lag, max_watch_duration, .. }, random) = &mut *self.faults.lock();
        let end = max_watch_duration.map(|max| (max.mul_f64(random.random()), random.random_bool(0.5)));
        let lag = *lag;
        let mut end_watches = self.end_watches.subscribe();
        let (sender, receiver) = mpsc::unbounded_channel();
        let deadline = tokio::time::sleep(end.map_or(Duration::from_hours(24), |(after, _)| after));
        let expiry = end
            .filter(|(_, expires)| *expires)
            .map(|_| Ok(format!("{}\n", json!({"type": "ERROR", "object": status(StatusCode::GONE)})).into()));
        let events = events.into_data_stream().take_until(deadline).chain(futures::stream::iter(expiry));
        let events = events.take_until(release.clone());
        tokio::spawn(async move {
            let mut events = events.boxed();
            while let Some(chunk) = events.next().await
                && sender.send((Instant::now() + lag, chunk)).is_ok()
            {}
        });
        let late = UnboundedReceiverStream::new(receiver).then(move |(due, chunk)| {
            let release = release.clone();
            async move {
                if Instant::now() < due {
                    drop(tokio::time::timeout_at(due, release).await);
                }
                chunk
            }
        });
        Body::from_stream(late.take_until(async move { end_watches.changed().await }))
    }

    pub fn is_down(&self) -> bool {
        *self.down.borrow()
    }

    pub fn has_lost_all_answers(&self) -> bool {
        self.lossy.lock().is_empty()
    }
}

/// Takes the proxy down when the last write ends, even if its client hangs up before the answer.
struct DownOnDrop<'a>(&'a Proxy);

impl Drop for DownOnDrop<'_> {
    fn drop(&mut self) {
        self.0.set_down(true);
    }
}

fn status(code: StatusCode) -> Value {
    let reason = code.canonical_reason().unwrap().replace(' ', "");
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": code.to_string()})
}

async fn forward(State(proxy): State<Proxy>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    parts.headers.remove(http::header::HOST);
    let resource = parts.uri.path().rsplit('/').next().unwrap().to_owned();
    let method = parts.method.clone();
    let watches = parts.uri.query().is_some_and(|query| query.contains("watch=true"));
    if *proxy.down.borrow() {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    drop(proxy.held.subscribe().wait_for(|held| !held.contains(&resource.as_str())).await);
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap().to_vec();
    let path = parts.uri.path().to_owned();
    let written = (parts.method != Method::GET).then_some(path.as_str());
    let response = match proxy.intercept(written, proxy.upstream.send(Request::from_parts(parts, body.into()))).await {
        Ok(Ok(response)) => response,
        Ok(Err(_)) => return StatusCode::BAD_GATEWAY.into_response(),
        Err(code) => return (code, status(code).to_string()).into_response(),
    };

    let mut lossy = proxy.lossy.lock();
    if let Some(index) = lossy.iter().position(|(verb, name)| *verb == method && *name == resource) {
        lossy.remove(index);
        return StatusCode::GATEWAY_TIMEOUT.into_response();
    }
    let frozen = proxy.frozen.clone();
    let mut down = proxy.down.subscribe();
    let gone = async move { drop(down.wait_for(|down| *down).await) };
    response.map(|body| {
        let body = if watches { proxy.relay(&path, Body::new(body)) } else { Body::new(body) };
        Body::from_stream(body.into_data_stream().take_until(gone).then(move |chunk| {
            let mut frozen = frozen.subscribe();
            let resource = resource.clone();
            async move {
                drop(frozen.wait_for(|frozen| !watches || !frozen.contains(&resource.as_str())).await);
                chunk
            }
        }))
    })
}

#[tokio::test]
async fn the_cut_comes_even_if_the_last_write_is_abandoned() {
    let world = World::plain("").await;
    let proxy = Proxy::start(&world).await;
    proxy.cut_after(1);

    let mut last = proxy.intercept(Some("/nodes"), std::future::pending::<()>()).boxed();
    assert_eq!((&mut last).now_or_never(), None);
    assert_eq!(proxy.intercept(Some("/nodes"), async {}).await, Err(StatusCode::SERVICE_UNAVAILABLE));
    assert!(!proxy.is_down(), "the last write is still under way");
    drop(last);
    assert!(proxy.is_down());
}
