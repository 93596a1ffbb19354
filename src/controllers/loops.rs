//! The loops, on their shared watches.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use machinist::api::crds::Api;
use machinist::cluster::events::Recorder;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{self, Cache, Cluster};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::autoscaler::{Autoscaler, Scalable};
use super::cluster_api::ClusterApi;
use super::gardener::Gardener;
use super::in_use::InUse;
use super::metrics::{Fleet, Reporter};
use super::openstack::Extensions;
use super::provisioner::Karpenter;
use super::scheduling::Scheduling;
use super::sweep::Sweep;
use super::{Classes, Context, Options, Target, published};

/// How long passes get to finish after a stop. Cutting one short is safe, and a standby is waiting.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

pub struct Loops {
    pub context: Arc<Context>,
    pub gardener: Option<Arc<Gardener>>,
    pub cluster_api: Option<Arc<ClusterApi>>,
    openstack: Option<Arc<Extensions>>,
    pub karpenter: Option<Arc<Karpenter>>,
    pub scheduling: Option<Arc<Scheduling>>,
    pub autoscaler: Option<Arc<Autoscaler>>,
    sweep: Arc<Sweep>,
    flags: Vec<String>,
}

impl Loops {
    /// Returns once every cache is filled. Nothing is written until they lead.
    pub async fn start(options: Options) -> Result<Self, cluster::Error> {
        let Options { control, namespaces, apis, gardener, loops: settings, .. } = options;
        // Cluster API's providers need none of Gardener's kinds.
        let (openstack, optional) = (options.drivers.openstack(), apis == [Api::ClusterApi]);
        let (classes, deployments, target) = tokio::try_join!(
            Classes::start(
                &control,
                &namespaces,
                options.secret_namespaces,
                options.drivers,
                gardener.take_over,
                optional
            ),
            Cache::start_as(&control, &namespaces, optional),
            optionally(options.target.map(Target::start)),
        )?;
        let context = Arc::new(Context {
            installation: options.installation.unwrap_or_default(),
            defaults: options.defaults,
            autoscales: settings.autoscaler.is_some(),
            events: Recorder::start(&control),
            home: options.home.or(namespaces.first().cloned()).unwrap_or("default".into()),
            gardener,
            control,
            namespaces,
            classes,
            deployments,
            openstack,
            target,
        });
        let serves = |api| apis.contains(&api).then(|| context.clone());
        // An onlooker may want Provisioners without their pods.
        let blind = context.target.is_none() && context.control.is_read_only();
        let scheduled =
            optionally(blind.then(|| Target::start(Cluster::imaginary()))).await?.or(context.target.clone());
        let scheduled = scheduled.filter(|_| apis.contains(&Api::Provisioner) || context.autoscales);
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
        let rosters = [
            gardener.as_deref().map(Gardener::roster),
            cluster_api.as_deref().map(ClusterApi::roster),
            karpenter.as_deref().map(Karpenter::roster),
        ];
        let sweep = Sweep::new(context.clone(), settings.sweep, rosters.into_iter().flatten().collect());
        Ok(Self {
            context,
            gardener,
            cluster_api,
            openstack,
            karpenter,
            scheduling,
            autoscaler,
            sweep,
            flags: settings.flags,
        })
    }

    /// The last leader's last writes may not have reached our watches, and counting without them would repeat them.
    pub async fn catch_up(&self) {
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

    pub async fn lead(&self, stop: &CancellationToken) {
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
                OptionFuture::from(has_machines.then(|| published::publish(&self.context, &self.flags, stop))),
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
