//! The way to one API server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tokio::sync::Semaphore;

use super::Error;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Each request in flight has a connection of its own.
const REQUESTS_IN_FLIGHT: usize = 16;

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    permits: Arc<Semaphore>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("found no cluster: pass --kubeconfig, set KUBECONFIG, or run in a pod")]
    NoConfig,
    #[error("cannot use the kubeconfig {}: {cause}", path.display())]
    BadConfig { path: PathBuf, cause: String },
    #[error("{0}; check the kubeconfig")]
    Unusable(Error),
}

impl Cluster {
    /// Without a `kubeconfig`, it looks where kubectl does, and then for a pod's service account.
    pub async fn connect(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        let mut config = match kubeconfig {
            Some(path) => read_kubeconfig(path).await.map_err(|error| {
                let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
                ConnectError::BadConfig { path: path.to_owned(), cause }
            })?,
            None => Config::infer().await.map_err(|_| ConnectError::NoConfig)?,
        };
        // The client would repeat a refused eviction for minutes. Our queues do the retrying.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        let action = format!("reach the API server at {}", config.cluster_url);
        let client =
            Client::try_from(config).map_err(|error| ConnectError::Unusable(Error::new(action.clone(), &error)))?;
        let cluster = Self { client, permits: Arc::new(Semaphore::new(REQUESTS_IN_FLIGHT)) };
        cluster.read(|| action, cluster.client.apiserver_version()).await.map_err(ConnectError::Unusable)?;
        Ok(cluster)
    }

    /// For building requests. Send them through [`Self::read`] or [`Self::write`].
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Sends a request that changes nothing. `action` completes "cannot ..." if it fails.
    pub async fn read<T>(
        &self,
        action: impl FnOnce() -> String,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        let _permit = self.permits.acquire().await;
        match tokio::time::timeout(REQUEST_TIMEOUT, Box::pin(request)).await {
            Ok(answer) => answer.map_err(|error| Error::new(action(), &error)),
            Err(_) => Err(Error { action: action(), code: None, cause: "the API server did not answer".into() }),
        }
    }

    /// Sends a request that changes something.
    pub async fn write<T>(
        &self,
        action: impl FnOnce() -> String,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        self.read(action, request).await
    }
}

async fn read_kubeconfig(path: &Path) -> Result<Config, kube::config::KubeconfigError> {
    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await
}
