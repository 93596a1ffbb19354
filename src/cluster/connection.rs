//! The way to one API server.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::Client;
use kube::api::GetParams;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::client::{self, ConfigError};
use super::{Error, Fence, Key};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// Each request in flight has a connection of its own.
const WRITES_IN_FLIGHT: usize = 16;
/// The API server holds a list for up to 0.1 s until its cache is known to be current, and works on others meanwhile.
const READS_IN_FLIGHT: usize = 48;

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
    timeout: Duration,
    fence: Fence,
    stance: Stance,
    /// The API groups that an onlooker may not list.
    withheld: Arc<Mutex<BTreeSet<String>>>,
    /// Ends its watches.
    pub(super) closed: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stance {
    Acting,
    ReadOnly,
    /// There is no such cluster, and its caches hold only what they are given.
    Imaginary,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}; check the kubeconfig")]
    Unusable(Error),
}

impl Cluster {
    /// Without a `kubeconfig`, it looks where kubectl does, and then for a pod's service account.
    pub async fn connect(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        Self::connect_as("control", kubeconfig).await
    }

    /// The `role` tells it from another cluster in the metrics.
    pub async fn connect_as(role: &'static str, kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        Self::open(client::build(kubeconfig, role).await?).await
    }

    /// For a person's command, with kubectl's flags. It has no file followed.
    pub async fn connect_to(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self, ConnectError> {
        Self::open(client::fixed(client::chosen(kubeconfig, context).await?, "control")?).await
    }

    pub fn imaginary() -> Self {
        let absent =
            tower::service_fn(async |_| Err::<http::Response<Body>, _>(std::io::Error::other("there is no cluster")));
        Self { stance: Stance::Imaginary, ..Self::new(Client::new(absent, "default")).read_only() }
    }

    /// It can write nothing, here or in a cloud, and a kind without a CRD is merely empty.
    #[must_use]
    pub fn read_only(self) -> Self {
        let fence = Fence::default();
        fence.close();
        Self { stance: if self.is_imaginary() { self.stance } else { Stance::ReadOnly }, ..self.behind(&fence) }
    }

    pub fn is_read_only(&self) -> bool {
        self.stance != Stance::Acting
    }

    /// Whether an onlooker does without the group, of which it was refused a list. It needs Kubernetes' own.
    pub(super) fn forgoes(&self, group: &str) -> bool {
        let forgoes = self.is_read_only() && crate::api::crds::Api::ALL.iter().any(|api| api.group() == group);
        self.withheld.lock().extend(forgoes.then(|| group.into()));
        forgoes
    }

    pub fn withheld(&self) -> Vec<String> {
        self.withheld.lock().iter().cloned().collect()
    }

    pub fn is_imaginary(&self) -> bool {
        self.stance == Stance::Imaginary
    }

    pub async fn in_pod(role: &'static str) -> Result<Self, ConnectError> {
        Self::open(client::fixed(kube::Config::incluster().map_err(|_| ConfigError::NoPod)?, role)?).await
    }

    /// For a kubeconfig that a user has stored. It may neither run a program nor read a file.
    pub async fn connect_untrusted(role: &'static str, kubeconfig: &[u8]) -> Result<Self, ConnectError> {
        let config =
            client::self_contained(kubeconfig).await.map_err(|cause| ConfigError::Bad { path: None, cause })?;
        Self::open(client::fixed(config, role)?).await
    }

    /// Its caches stop watching once this is dropped.
    pub fn close_on_drop(&self) -> DropGuard {
        self.closed.clone().drop_guard()
    }

    fn new(client: Client) -> Self {
        Self {
            client,
            reads: Semaphore::new(READS_IN_FLIGHT).into(),
            writes: Semaphore::new(WRITES_IN_FLIGHT).into(),
            timeout: REQUEST_TIMEOUT,
            fence: Fence::default(),
            stance: Stance::Acting,
            withheld: Arc::default(),
            closed: CancellationToken::new(),
        }
    }

    async fn open((client, server): (Client, http::Uri)) -> Result<Self, ConnectError> {
        let cluster = Self::new(client);
        let (probe, action) =
            (cluster.side_lane(FIRST_REQUEST_TIMEOUT), || format!("reach the API server at {server}"));
        probe.read(action, cluster.client.apiserver_version()).await.map_err(ConnectError::Unusable)?;
        Ok(cluster)
    }

    #[must_use]
    pub fn behind(self, fence: &Fence) -> Self {
        Self { fence: fence.clone(), ..self }
    }

    pub fn fence(&self) -> Fence {
        self.fence.clone()
    }

    /// For requests that must neither queue behind others nor be stopped by the fence.
    #[must_use]
    pub fn side_lane(&self, timeout: Duration) -> Self {
        let [reads, writes] = [1, 1].map(|permits| Semaphore::new(permits).into());
        Self { reads, writes, timeout, fence: Fence::default(), ..self.clone() }
    }

    /// For building requests. Send them through [`Self::read`] or [`Self::write`].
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

    /// All is boxed: a request is kilobytes large, and every pass that could make one would otherwise carry that much,
    /// and its type.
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

    /// The object as it is stored, if it is.
    pub async fn raw<K: kube::Resource<DynamicType = ()>>(&self, key: &Key) -> Result<Option<Value>, Error> {
        if self.is_imaginary() {
            return Ok(None);
        }
        let request = async {
            let collection = kube::core::Request::new(K::url_path(&(), key.scope()));
            self.client
                .request(collection.get(&key.name, &GetParams::default()).map_err(kube::Error::BuildRequest)?)
                .await
        };
        match self.read(|| format!("get {} {key}", K::kind(&())), request).await {
            Err(error) if error.is_not_found() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Sends a request that changes something, if this manager may.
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
