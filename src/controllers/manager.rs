//! Starting the loops on their shared watches.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::autoscaler::{Autoscaler, AutoscalerSettings, Scalable};
use super::cluster_api::ClusterApi;
use super::gardener::Gardener;
use super::in_use::InUse;
use super::metrics::{Fleet, Reporter};
use super::openstack::Extensions;
use super::provisioner::Karpenter;
use super::scheduling::Scheduling;
use super::sweep::Sweep;
use super::{Classes, Context, GardenerSettings, MachineDefaults, ProvisionerSettings, SweepSettings, Target, rights};
use crate::api::crds::{self, Api};
use crate::cloud::Drivers;
use crate::cluster::events::Recorder;
use crate::cluster::kinds::namespace;
use crate::cluster::metrics::METRICS;
use crate::cluster::rights::{Rule, missing};
use crate::cluster::{self, Cache, Cluster, Deposed, Election, Fence, Key};

/// How long passes get to finish after a stop. Cutting one short is safe, and a standby is waiting.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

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

struct Loops {
    context: Arc<Context>,
    gardener: Option<Arc<Gardener>>,
    cluster_api: Option<Arc<ClusterApi>>,
    openstack: Option<Arc<Extensions>>,
    karpenter: Option<Arc<Karpenter>>,
    scheduling: Option<Arc<Scheduling>>,
    autoscaler: Option<Arc<Autoscaler>>,
    sweep: Arc<Sweep>,
}

impl Manager {
    /// Returns once every cache is filled. Nothing is written until it runs.
    pub async fn start(options: Options) -> Result<Self, ManagerError> {
        let Options { namespaces, secret_namespaces, mut apis, leases, gardener, .. } = options;
        let fence = Fence::default();
        let (control, target) = (options.control.behind(&fence), options.target.map(|target| target.behind(&fence)));
        let namespaces = without_lost(&control, namespaces).await;
        let needed = if options.discover_apis { [&apis[..], &[Api::Gardener]].concat() } else { apis.clone() };
        require("control", &control, &rights::control(&needed, &namespaces, &secret_namespaces, &leases)).await?;
        // Only machines have anything to do there.
        let target = target.filter(|_| needed.iter().any(|api| *api != Api::OpenStack));
        if let Some(target) = &target {
            require("target", target, &rights::TARGET).await?;
        }
        if apis.contains(&Api::Provisioner) {
            require("target", target.as_ref().ok_or(ManagerError::NoTarget("provisioner"))?, &rights::SCHEDULING)
                .await?;
        }
        if options.discover_apis {
            discover(&control, target.as_ref(), &namespaces, &mut apis).await?;
        }
        if apis.is_empty() && (options.discover_apis || options.loops.autoscaler.is_none()) {
            return Err(ManagerError::NoApi);
        }
        if let Some(settings) = &options.loops.autoscaler {
            apis.iter()
                .find(|api| matches!(api, Api::Gardener | Api::ClusterApi))
                .ok_or(ManagerError::NothingToScale)?;
            let target = target.as_ref().ok_or(ManagerError::NoTarget("autoscaler"))?;
            require("target", target, &rights::autoscaler(&settings.status)).await?;
        }
        let installation = match options.installation {
            Some(name) => name,
            None => {
                namespace(&control, "kube-system").await.map_err(ManagerError::NoInstallation)?.uid.unwrap_or_default()
            }
        };

        let election = (!leases.is_empty()).then(|| Election::new(&control, leases, fence));
        let openstack = options.drivers.openstack();
        // Cluster API's providers need none of Gardener's kinds.
        let optional = apis == [Api::ClusterApi];
        let (classes, deployments, target) = tokio::try_join!(
            Classes::start(&control, &namespaces, secret_namespaces, options.drivers, gardener.take_over, optional),
            Cache::start_as(&control, &namespaces, optional),
            optionally(target.map(Target::start)),
        )?;
        let (events, defaults) = (Recorder::start(&control), options.defaults);
        let context = Context {
            installation,
            defaults,
            gardener,
            autoscales: options.loops.autoscaler.is_some(),
            control,
            namespaces,
            classes,
            deployments,
            openstack,
            events,
            target,
        };
        Ok(Self { loops: Loops::start(Arc::new(context), &apis, options.loops).await?, election })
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

impl Loops {
    async fn start(context: Arc<Context>, apis: &[Api], settings: LoopSettings) -> Result<Self, cluster::Error> {
        let serves = |api| apis.contains(&api).then(|| context.clone());
        let scheduled = context.target.clone().filter(|_| apis.contains(&Api::Provisioner) || context.autoscales);
        let scheduling = optionally(scheduled.map(|target| Scheduling::start(context.clone(), target))).await?;
        let provisioned = serves(Api::Provisioner).zip(scheduling.clone());
        let (karpenter, cluster_api, gardener, openstack) = tokio::try_join!(
            optionally(provisioned.map(|(context, shared)| Karpenter::start(context, shared, settings.provisioner))),
            optionally(serves(Api::ClusterApi).map(|context| ClusterApi::start(context, settings.watch_filter))),
            optionally(serves(Api::Gardener).map(Gardener::start)),
            optionally(serves(Api::OpenStack).map(|context| Extensions::start(context, settings.openstack_resync))),
        )?;
        let scalable =
            [gardener.clone().map(|loops| loops as Arc<dyn Scalable>), cluster_api.clone().map(|loops| loops as _)];
        let autoscaler = optionally(scheduling.clone().zip(settings.autoscaler).map(|(shared, settings)| {
            Autoscaler::start(
                context.clone(),
                shared,
                scalable.into_iter().flatten().collect(),
                karpenter.clone(),
                settings,
            )
        }))
        .await?;
        info!(installation = context.installation, "caches are synced");
        let rosters = [
            gardener.as_deref().map(Gardener::roster),
            cluster_api.as_deref().map(ClusterApi::roster),
            karpenter.as_deref().map(Karpenter::roster),
        ];
        let sweep = Sweep::new(context.clone(), settings.sweep, rosters.into_iter().flatten().collect());
        Ok(Self { context, gardener, cluster_api, openstack, karpenter, scheduling, autoscaler, sweep })
    }

    /// The last leader's last writes may not have reached our watches, and counting without them would repeat them.
    async fn catch_up(&self) {
        let context = &self.context;
        while let Err(error) = tokio::try_join!(
            context.classes.cache.catch_up(),
            context.classes.machines.catch_up(),
            context.deployments.catch_up(),
            optionally(self.gardener.as_deref().map(Gardener::catch_up)),
            optionally(self.cluster_api.as_deref().map(ClusterApi::catch_up)),
            optionally(self.openstack.as_deref().map(Extensions::catch_up)),
            optionally(self.karpenter.as_deref().map(Karpenter::catch_up)),
            optionally(self.autoscaler.as_deref().map(Autoscaler::catch_up)),
        ) {
            warn!("{error}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn lead(&self, stop: &CancellationToken) {
        info!("leading");
        METRICS.leader.set(1);
        let gardener = self.gardener.clone().map(|loops| (Api::Gardener, loops as Arc<dyn Reporter>));
        let cluster_api = self.cluster_api.clone().map(|loops| (Api::ClusterApi, loops as Arc<dyn Reporter>));
        let karpenter = self.karpenter.clone().map(|loops| (Api::Provisioner, loops as Arc<dyn Reporter>));
        let fleet = Fleet([gardener, cluster_api, karpenter].into_iter().flatten().collect());
        let in_use = InUse::new(
            self.context.clone(),
            self.cluster_api.as_ref().map(|loops| loops.machines()),
            self.karpenter.as_ref().map(|loops| loops.machines()),
        );
        let has_machines = !fleet.0.is_empty();
        METRICS.collect(fleet);
        let (karpenter, autoscaler) = (self.karpenter.clone(), self.autoscaler.clone());
        let fetched = Arc::new(move || {
            karpenter.as_deref().map(Karpenter::wake);
            autoscaler.as_deref().map(Autoscaler::wake);
        });
        let work = async {
            tokio::join!(
                OptionFuture::from(has_machines.then(|| in_use.run(stop))),
                OptionFuture::from(self.cluster_api.as_ref().map(|loops| loops.run(stop))),
                OptionFuture::from(self.gardener.as_ref().map(|loops| loops.run(stop))),
                OptionFuture::from(self.openstack.as_ref().map(|loops| loops.run(stop))),
                OptionFuture::from(self.karpenter.as_ref().map(|loops| loops.run(stop))),
                OptionFuture::from(self.autoscaler.as_ref().map(|loops| loops.run(stop))),
                OptionFuture::from(self.scheduling.as_ref().map(|shared| shared.fetch_catalogues(stop, fetched))),
                self.sweep.run(stop),
            );
            self.context.events.flush().await;
            OptionFuture::from(self.scheduling.as_ref().map(|shared| shared.events.flush())).await;
        };
        let grace = async {
            stop.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            () = work => {}
            () = grace => warn!("some passes were cut short"),
        }
    }
}

async fn optionally<T, E>(task: Option<impl Future<Output = Result<T, E>>>) -> Result<Option<T>, E> {
    OptionFuture::from(task).await.transpose()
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
            (Api::Provisioner, Some(target)) => require("target", target, &rights::SCHEDULING).await,
            _ => Ok(()),
        };
        match require("control", cluster, &rights::control(&[api], namespaces, &[], &[])).await.and(rights) {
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
        let rules = rights::control(&[], std::slice::from_ref(name), &[], &[]);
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
