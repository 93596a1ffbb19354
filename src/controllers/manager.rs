//! Starting the manager: checking its rights, finding its APIs, and waiting to lead.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use machinist::api::crds::{self, Api};
use machinist::cloud::Drivers;
use machinist::cluster::kinds::namespace;
use machinist::cluster::rbac::{Rule, missing, needed};
use machinist::cluster::{self, Cluster, Deposed, Election, Fence, Key};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::loops::Loops;
use super::{AutoscalerSettings, GardenerSettings, MachineDefaults, ProvisionerSettings, SweepSettings};

pub struct Options {
    pub control: Cluster,
    /// `None` if the machines join no cluster.
    pub target: Option<Cluster>,
    pub namespaces: Vec<String>,
    /// Where any class may have its Secrets, beside its own namespace.
    pub secret_namespaces: Vec<String>,
    /// Where a class is that a Provisioner gives by its name alone, if not in the first namespace.
    pub home: Option<String>,
    /// The APIs that the user named.
    pub apis: Vec<Api>,
    /// Also serve every API whose CRDs are ours.
    pub discover_apis: bool,
    pub installation: Option<String>,
    /// The Leases to hold while acting, if any.
    pub leases: Vec<Key>,
    pub drivers: Drivers,
    pub defaults: MachineDefaults,
    pub gardener: GardenerSettings,
    pub loops: LoopSettings,
}

/// What only one of the loops is told.
pub struct LoopSettings {
    pub provisioner: ProvisionerSettings,
    /// `None` unless the user has turned it on.
    pub autoscaler: Option<AutoscalerSettings>,
    pub sweep: SweepSettings,
    /// The value of the label that Cluster API's objects must have to be ours.
    pub watch_filter: Option<String>,
    /// How often an Infrastructure is compared with the cloud.
    pub openstack_resync: Duration,
    /// Those that were given of the flags that decide what becomes of machines.
    pub flags: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ManagerError {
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
    Deposed(Deposed),
}

impl From<cluster::Error> for ManagerError {
    fn from(error: cluster::Error) -> Self {
        if error.is_not_found() { Self::MissingCrd(error) } else { Self::Refused(error) }
    }
}

pub struct Manager {
    loops: Loops,
    election: Option<Election>,
}

impl Manager {
    /// Returns once every cache is filled. Nothing is written until it runs.
    pub async fn start(mut options: Options) -> Result<Self, ManagerError> {
        let fence = Fence::default();
        options.control = options.control.behind(&fence);
        options.namespaces = without_lost(&options.control, options.namespaces).await;
        let (control, namespaces, apis) = (&options.control, &options.namespaces, &mut options.apis);
        let (secret_namespaces, leases) = (&options.secret_namespaces, &options.leases);
        let needed = if options.discover_apis { [&apis[..], &[Api::Gardener]].concat() } else { apis.clone() };
        require("control", control, &needed::control(&needed, namespaces, secret_namespaces, leases)).await?;
        // Only machines have anything to do there.
        let target = options.target.filter(|_| needed.iter().any(|api| *api != Api::OpenStack));
        options.target = target.map(|target| target.behind(&fence));
        let target = options.target.as_ref();
        if let Some(target) = target {
            require("target", target, &needed::TARGET).await?;
        }
        if apis.contains(&Api::Provisioner) {
            require("target", target.ok_or(ManagerError::NoTarget("provisioner"))?, &needed::SCHEDULING).await?;
        }
        if options.discover_apis {
            discover(control, target, namespaces, apis).await?;
        }
        if apis.is_empty() && (options.discover_apis || options.loops.autoscaler.is_none()) {
            return Err(ManagerError::NoApi);
        }
        if let Some(settings) = &options.loops.autoscaler {
            apis.iter()
                .find(|api| matches!(api, Api::Gardener | Api::ClusterApi))
                .ok_or(ManagerError::NothingToScale)?;
            let target = target.ok_or(ManagerError::NoTarget("autoscaler"))?;
            require("target", target, &needed::autoscaler(&settings.status)).await?;
        }
        if options.installation.is_none() {
            options.installation = namespace(control, "kube-system").await.map_err(ManagerError::NoInstallation)?.uid;
        }
        let election = (!leases.is_empty()).then(|| Election::new(control, leases.clone(), fence));
        let loops = Loops::start(options).await?;
        info!(installation = loops.context.installation, "caches are synced");
        Ok(Self { loops, election })
    }

    /// Waits to lead, if there is an election, and then reconciles until `stop`.
    pub async fn run(self, stop: &CancellationToken) -> Result<(), ManagerError> {
        let Some(mut election) = self.election else {
            self.loops.lead(stop).await;
            return Ok(());
        };
        if let Some(elected) = stop.run_until_cancelled(election.campaign()).await {
            elected.map_err(ManagerError::NoLease)?;
            let term = async {
                stop.run_until_cancelled(Box::pin(self.loops.catch_up())).await;
                self.loops.lead(stop).await;
            };
            tokio::select! {
                deposed = election.hold() => return Err(ManagerError::Deposed(deposed)),
                () = term => {}
            }
        }
        election.resign().await;
        Ok(())
    }
}

/// Adds the APIs that `*` stands for.
async fn discover(
    cluster: &Cluster,
    target: Option<&Cluster>,
    namespaces: &[String],
    apis: &mut Vec<Api>,
) -> Result<(), ManagerError> {
    let found = apis_with_our_crds(cluster).await.map_err(ManagerError::NoDiscovery)?;
    apis.extend(found.iter().filter(|api| **api == Api::Gardener));
    for api in found {
        if apis.contains(&api) || (api != Api::ClusterApi && !apis.contains(&Api::Gardener)) {
            continue;
        }
        // New CRDs may arrive before the rights for them, which must not stop a manager that worked.
        let rights = match (api, target) {
            (Api::Provisioner, None) => continue,
            (Api::Provisioner, Some(target)) => require("target", target, &needed::SCHEDULING).await,
            _ => Ok(()),
        };
        match require("control", cluster, &needed::control(&[api], namespaces, &[], &[])).await.and(rights) {
            Ok(()) => apis.push(api),
            Err(error @ ManagerError::MissingRight { .. }) => warn!("not serving {}: {error}", api.name()),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Deleting a namespace takes our rights there with it, for good. That must not keep us from serving the others.
async fn without_lost(cluster: &Cluster, namespaces: Vec<String>) -> Vec<String> {
    let mut served = Vec::new();
    for name in &namespaces {
        let deleted = match namespace(cluster, name).await {
            Ok(stored) => stored.deletion_timestamp.is_some(),
            Err(error) => error.is_not_found(),
        };
        let rules = needed::control(&[], std::slice::from_ref(name), &[], &[]);
        if deleted && missing(cluster, &rules).await.is_ok_and(|missing| !missing.is_empty()) {
            warn!("not serving the namespace {name}: it is deleted or absent, and we have no rights there");
        } else {
            served.push(name.clone());
        }
    }
    // An empty list would mean all namespaces.
    if served.is_empty() { namespaces } else { served }
}

async fn require(role: &'static str, cluster: &Cluster, rules: &[Rule<'_>]) -> Result<(), ManagerError> {
    let mut missing = missing(cluster, rules).await.map_err(ManagerError::Refused)?.into_iter();
    let Some(first) = missing.next() else { return Ok(()) };
    let more = if missing.len() == 0 { String::new() } else { format!(", and lacks {} more rights", missing.len()) };
    Err(ManagerError::MissingRight { cluster: role, first, more })
}

async fn apis_with_our_crds(cluster: &Cluster) -> Result<Vec<Api>, cluster::Error> {
    let crds = kube::Api::<PartialObjectMeta<CustomResourceDefinition>>::all(cluster.client());
    let labelled = ListParams::default().labels(crds::LABEL);
    let ours = cluster.read(|| "list CustomResourceDefinitions".into(), crds.list(&labelled)).await?;
    let is_ours = |wanted: &CustomResourceDefinition| ours.iter().any(|crd| crd.metadata.name == wanted.metadata.name);
    // It came with a later release, and only Cluster API's Machines use it.
    let is_optional = |crd: &CustomResourceDefinition| crd.spec.names.kind == "MachineTemplate";
    Ok(Api::ALL
        .into_iter()
        .filter(|api| api.definitions().iter().all(|crd| is_ours(crd) || is_optional(crd)))
        .collect())
}
