//! The connection to one API server, which limits, times out and fences requests.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::api::{ApiResource, DynamicObject, GetParams};
use kube::client::Body;
use kube::{Client, Resource};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::client::{self, ConfigError};
use super::{Error, Fence, Key};
use crate::api::karpenter::names::NODE_CLASS_GROUP;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// The limit on concurrent writes. Each request in flight has a connection of its own.
const MAX_WRITES_IN_FLIGHT: usize = 16;
/// The limit on concurrent reads. It is higher because the API server holds a list for up to 0.1 s until its cache is
/// known to be current, and works on other requests meanwhile.
const MAX_READS_IN_FLIGHT: usize = 48;

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
    timeout: Duration,
    fence: Fence,
    mode: Mode,
    /// The API groups that a read-only connection was forbidden to list.
    withheld: Arc<Mutex<BTreeSet<String>>>,
    /// Cancelling this token ends the cluster's watches.
    pub(super) closed: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    ReadWrite,
    ReadOnly,
    /// There is no API server, and the caches hold only the objects that they are given.
    Offline,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}; check the kubeconfig")]
    Unusable(Error),
}

impl Cluster {
    /// Connects to the control cluster. Without a `kubeconfig`, it looks where kubectl does, and then for a pod's
    /// service account.
    pub async fn connect(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        Self::connect_as("control", kubeconfig).await
    }

    /// Connects like [`Self::connect`]. `role` is the value of the `cluster` label in the request metrics.
    pub async fn connect_as(role: &'static str, kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        Self::open(client::build(kubeconfig, role).await?).await
    }

    /// Connects for a CLI command, with kubectl's `--kubeconfig` and `--context`. The kubeconfig is not reloaded.
    pub async fn connect_to(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self, ConnectError> {
        Self::open(client::build_static(client::load_context(kubeconfig, context).await?, "control")?).await
    }

    /// Returns a read-only connection to no cluster at all.
    pub fn offline() -> Self {
        let absent =
            tower::service_fn(async |_| Err::<http::Response<Body>, _>(std::io::Error::other("there is no cluster")));
        Self { mode: Mode::Offline, ..Self::new(Client::new(absent, "default")).read_only() }
    }

    /// Returns a connection that can write nothing, to the cluster or to a cloud, and whose cache of a kind without a
    /// CRD is merely empty.
    #[must_use]
    pub fn read_only(self) -> Self {
        let fence = Fence::default();
        fence.close();
        Self { mode: if self.is_offline() { self.mode } else { Mode::ReadOnly }, ..self.with_fence(&fence) }
    }

    pub fn is_read_only(&self) -> bool {
        self.mode != Mode::ReadWrite
    }

    /// Returns whether to go on without an API group that we were forbidden to list, and if so records the group. Only
    /// a read-only connection does so, and only for the APIs that we serve: it needs Kubernetes' built-in groups.
    pub(super) fn skip_forbidden_group(&self, group: &str) -> bool {
        let is_served = group == NODE_CLASS_GROUP || crate::api::crds::Api::ALL.iter().any(|api| api.group() == group);
        let can_skip = self.is_read_only() && is_served;
        if can_skip {
            self.withheld.lock().insert(group.into());
        }
        can_skip
    }

    pub fn withheld(&self) -> Vec<String> {
        self.withheld.lock().iter().cloned().collect()
    }

    pub fn is_offline(&self) -> bool {
        self.mode == Mode::Offline
    }

    pub async fn in_pod(role: &'static str) -> Result<Self, ConnectError> {
        Self::open(client::build_static(kube::Config::incluster().map_err(|_| ConfigError::NoPod)?, role)?).await
    }

    /// Connects with a kubeconfig that a user has stored, which may neither run a program nor read a file.
    pub async fn connect_untrusted(role: &'static str, kubeconfig: &[u8]) -> Result<Self, ConnectError> {
        let config =
            client::load_untrusted(kubeconfig).await.map_err(|cause| ConfigError::Bad { path: None, cause })?;
        Self::open(client::build_static(config, role)?).await
    }

    /// Returns a guard that stops the watches of the cluster's caches when it is dropped.
    pub fn close_on_drop(&self) -> DropGuard {
        self.closed.clone().drop_guard()
    }

    fn new(client: Client) -> Self {
        Self {
            client,
            reads: Semaphore::new(MAX_READS_IN_FLIGHT).into(),
            writes: Semaphore::new(MAX_WRITES_IN_FLIGHT).into(),
            timeout: REQUEST_TIMEOUT,
            fence: Fence::default(),
            mode: Mode::ReadWrite,
            withheld: Arc::default(),
            closed: CancellationToken::new(),
        }
    }

    async fn open((client, server): (Client, http::Uri)) -> Result<Self, ConnectError> {
        let cluster = Self::new(client);
        let probe = cluster.unfenced(FIRST_REQUEST_TIMEOUT);
        let action = || format!("reach the API server at {server}");
        probe.read(action, cluster.client.apiserver_version()).await.map_err(ConnectError::Unusable)?;
        Ok(cluster)
    }

    /// Returns a connection whose writes must pass `fence`.
    #[must_use]
    pub fn with_fence(self, fence: &Fence) -> Self {
        Self { fence: fence.clone(), ..self }
    }

    pub fn fence(&self) -> Fence {
        self.fence.clone()
    }

    /// Returns a connection for requests that must neither queue behind other requests nor be stopped by the fence.
    #[must_use]
    pub fn unfenced(&self, timeout: Duration) -> Self {
        let reads = Semaphore::new(1).into();
        let writes = Semaphore::new(1).into();
        Self { reads, writes, timeout, fence: Fence::default(), ..self.clone() }
    }

    /// Returns the client, for building requests. Send the requests through [`Self::read`] or [`Self::write`].
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Sends a request that changes nothing. `action` completes "cannot ..." if it fails.
    pub fn read<'a, T: 'a>(
        &'a self,
        action: impl FnOnce() -> String + Send + 'a,
        request: impl Future<Output = kube::Result<T>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T, Error>> {
        self.send(&self.reads, Box::new(action), request.boxed())
    }

    /// Sends a request once a permit is free, with a timeout. Everything is boxed: a request's future is kilobytes
    /// large, and every reconcile that could send a request would otherwise carry that size and that type.
    fn send<'a, T: 'a>(
        &'a self,
        permits: &'a Semaphore,
        action: Box<dyn FnOnce() -> String + Send + 'a>,
        request: BoxFuture<'a, kube::Result<T>>,
    ) -> BoxFuture<'a, Result<T, Error>> {
        Box::pin(async move {
            let _permit = permits.acquire().await;
            match tokio::time::timeout(self.timeout, request).await {
                Ok(answer) => answer.map_err(|error| Error::of_request(&action(), &error)),
                Err(_) => Err(Error::transient(&action(), "the API server did not answer")),
            }
        })
    }

    /// Reads the object from the API server as JSON, or returns `None` if it does not exist.
    pub async fn raw(&self, resource: &ApiResource, key: &Key) -> Result<Option<Value>, Error> {
        if self.is_offline() {
            return Ok(None);
        }
        let request = async {
            let collection = kube::core::Request::new(DynamicObject::url_path(resource, key.scope()));
            self.client
                .request(collection.get(&key.name, &GetParams::default()).map_err(kube::Error::BuildRequest)?)
                .await
        };
        match self.read(|| format!("get {} {key}", resource.kind), request).await {
            Err(error) if error.is_not_found() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Sends a request that changes something. It fails if the fence is closed.
    pub fn write<'a, T: 'a>(
        &'a self,
        action: impl FnOnce() -> String + Send + 'a,
        request: impl Future<Output = kube::Result<T>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T, Error>> {
        self.send(&self.writes, Box::new(action), self.fenced(request.boxed()))
    }

    fn fenced<'a, T: 'a>(&'a self, request: BoxFuture<'a, kube::Result<T>>) -> BoxFuture<'a, kube::Result<T>> {
        Box::pin(async {
            self.fence.pass(request).await.unwrap_or_else(|fenced| Err(kube::Error::Service(fenced.into())))
        })
    }
}
