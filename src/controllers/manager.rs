//! Starting the loops on their shared watches.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::gardener::Gardener;
use super::{Classes, Context, MachineDefaults, Target};
use crate::api::crds::{self, Api};
use crate::cloud::Drivers;
use crate::cluster::events::Recorder;
use crate::cluster::{self, Cluster};

pub struct Options {
    pub control: Cluster,
    /// `None` if the machines join no cluster.
    pub target: Option<Cluster>,
    pub namespaces: Vec<String>,
    /// Where any class may have its Secrets, beside its own namespace.
    pub secret_namespaces: Vec<String>,
    /// The APIs that the user named.
    pub apis: Vec<Api>,
    /// Also serve every API whose CRDs are ours.
    pub discover_apis: bool,
    pub installation: Option<String>,
    pub drivers: Drivers,
    pub defaults: MachineDefaults,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}; name this installation with --installation")]
    NoInstallation(cluster::Error),
    #[error("{0}; name the APIs to serve with --controllers")]
    NoDiscovery(cluster::Error),
    #[error(
        "found none of machinist's CRDs: install them with `machinist crds | kubectl apply --server-side -f -`, or \
         serve someone else's with --controllers gardener"
    )]
    NoApi,
    #[error("{0}; install the CRDs with `machinist crds | kubectl apply --server-side -f -`")]
    MissingCrd(cluster::Error),
    #[error("{0}; grant the manager this right")]
    MissingRight(cluster::Error),
}

impl From<cluster::Error> for StartError {
    fn from(error: cluster::Error) -> Self {
        if error.is_not_found() { Self::MissingCrd(error) } else { Self::MissingRight(error) }
    }
}

pub struct Manager {
    gardener: Arc<Gardener>,
}

impl Manager {
    /// Returns once every cache is filled. Nothing is written until it runs.
    pub async fn start(options: Options) -> Result<Self, StartError> {
        let Options { control, namespaces, mut apis, .. } = options;
        if options.discover_apis {
            apis.extend(apis_with_our_crds(&control).await.map_err(StartError::NoDiscovery)?);
        }
        if !apis.contains(&Api::Gardener) {
            return Err(StartError::NoApi);
        }
        let installation = match options.installation {
            Some(name) => name,
            None => cluster_uid(&control).await.map_err(StartError::NoInstallation)?,
        };

        let classes = Classes::start(&control, &namespaces, options.secret_namespaces, options.drivers);
        let target = futures::future::OptionFuture::from(options.target.map(Target::start));
        let (classes, target) = tokio::try_join!(classes, async { target.await.transpose() })?;
        let events = Recorder::start(&control);
        let context =
            Context { installation, defaults: options.defaults, control, namespaces, classes, events, target };
        let context = Arc::new(context);
        let gardener = Gardener::start(context.clone()).await?;
        info!(installation = context.installation, "caches are synced");
        Ok(Self { gardener })
    }

    /// Reconciles until `stop`, and returns when the passes that had begun are over.
    pub async fn run(&self, stop: &CancellationToken) {
        self.gardener.run(stop).await;
    }
}

async fn apis_with_our_crds(cluster: &Cluster) -> Result<Vec<Api>, cluster::Error> {
    let crds = kube::Api::<PartialObjectMeta<CustomResourceDefinition>>::all(cluster.client());
    let labelled = ListParams::default().labels(crds::LABEL);
    let ours = cluster.read(|| "list CustomResourceDefinitions".into(), crds.list(&labelled)).await?;
    let is_ours = |wanted: &CustomResourceDefinition| ours.iter().any(|crd| crd.metadata.name == wanted.metadata.name);
    Ok(Api::ALL.into_iter().filter(|api| api.definitions().iter().all(is_ours)).collect())
}

async fn cluster_uid(cluster: &Cluster) -> Result<String, cluster::Error> {
    let namespaces = kube::Api::<Namespace>::all(cluster.client());
    let system = cluster.read(|| "get the namespace kube-system".into(), namespaces.get("kube-system")).await?;
    Ok(system.metadata.uid.unwrap_or_default())
}
