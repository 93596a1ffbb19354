//! `machinist run`: checking the manager's rights, finding its APIs, waiting to lead, and then running the loops.

mod gauges;
mod leader;
mod preflight;

use std::sync::Arc;
use std::time::Duration;

use machinist::api::crds::Api;
use machinist::cluster::kinds::namespace;
use machinist::cluster::{self, Election, Fence, Key, LeadershipLost};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::adapters::{Adapters, FleetOptions};
use crate::fleet::Fleet;
use crate::loops::extensions::Extensions;

pub struct Options {
    /// Its `apis` are those that the user has named. Its installation is empty if the user has named none.
    pub fleet: FleetOptions,
    /// The manager also serves every API whose CRDs came from `machinist crds`.
    pub discover_apis: bool,
    /// The manager acts only while it holds all of these Leases.
    pub leases: Vec<Key>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}; name this installation with --installation")]
    NoInstallation(cluster::Error),
    #[error("{0}; name the APIs to serve with --controllers")]
    NoDiscovery(cluster::Error),
    #[error(
        "found none of machinist's CRDs: install them with `machinist crds | kubectl apply --server-side --field-manager=machinist -f -`, or \
         serve someone else's with --controllers gardener"
    )]
    NoApi,
    #[error("{0}; install the CRDs with `machinist crds | kubectl apply --server-side --field-manager=machinist -f -`")]
    MissingCrd(cluster::Error),
    #[error("{0}; check the kubeconfig's credentials and their rights")]
    Refused(cluster::Error),
    #[error("the manager may not {first}{more}; grant it that in the {cluster} cluster, as the Helm chart does")]
    MissingRight { cluster: &'static str, first: String, more: String },
    #[error("{0}; name another Lease with --leader-elect-resource-namespace")]
    NoLease(cluster::Error),
    #[error("--controllers {0} needs a cluster with pods: it does not go with --target-kubeconfig none")]
    NoTarget(&'static str),
    #[error(
        "--controllers autoscaler scales the deployments of gardener or cluster-api: serve one too, as in '*,autoscaler'"
    )]
    NothingToScale,
    #[error(transparent)]
    LeadershipLost(LeadershipLost),
}

impl From<cluster::Error> for StartError {
    fn from(error: cluster::Error) -> Self {
        if error.is_not_found() { Self::MissingCrd(error) } else { Self::Refused(error) }
    }
}

pub struct Manager {
    fleet: Arc<Fleet>,
    extensions: Option<Arc<Extensions>>,
    election: Option<Election>,
}

impl Manager {
    /// Returns once every cache is filled. Nothing is written until the manager runs.
    pub async fn start(Options { fleet: mut options, discover_apis, leases }: Options) -> Result<Self, StartError> {
        let fence = Fence::default();
        options.control = options.control.with_fence(&fence);
        options.target = options.target.map(|target| target.with_fence(&fence));
        preflight::check(&mut options, discover_apis, &leases).await?;
        if options.settings.installation.is_empty() {
            let kube_system = namespace(&options.control, "kube-system").await.map_err(StartError::NoInstallation)?;
            options.settings.installation = kube_system.uid.unwrap_or_default();
        }
        let election = (!leases.is_empty()).then(|| Election::new(&options.control, leases, fence));
        let serves_extensions = options.apis.contains(&Api::Extensions);
        let Adapters { fleet, gardener_deployments, .. } = Adapters::start(options).await?;
        let extensions =
            if serves_extensions { Some(Extensions::start(&fleet.context, gardener_deployments).await?) } else { None };
        info!(installation = fleet.context.settings.installation, "caches are synced");
        Ok(Self { fleet, extensions, election })
    }

    /// Waits to lead, if there is an election, and then reconciles until `stop`.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<(), StartError> {
        let Some(mut election) = self.election.take() else {
            leader::lead(&self.fleet, self.extensions, stop).await;
            return Ok(());
        };
        if let Some(elected) = stop.run_until_cancelled(election.campaign()).await {
            elected.map_err(StartError::NoLease)?;
            let term = async {
                stop.run_until_cancelled(Box::pin(self.catch_up())).await;
                leader::lead(&self.fleet, self.extensions, stop).await;
            };
            tokio::select! {
                lost = election.hold() => return Err(StartError::LeadershipLost(lost)),
                () = term => {}
            }
        }
        election.resign().await;
        Ok(())
    }

    /// The last leader's last writes may not have reached our watches, and counting without them would repeat them.
    async fn catch_up(&self) {
        let extensions = || async {
            match &self.extensions {
                Some(extensions) => extensions.catch_up().await,
                None => Ok(()),
            }
        };
        while let Err(error) = tokio::try_join!(self.fleet.catch_up(), extensions()) {
            warn!("{error}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
