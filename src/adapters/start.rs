//! Starting the caches and the adapters of the APIs that are served. The manager and a person's command both begin
//! here.

use std::sync::Arc;

use futures::future::OptionFuture;
use machinist::api::crds::Api;
use machinist::api::gardener::MachineDeployment;
use machinist::cloud::catalogue::Catalogues;
use machinist::cloud::{ClassOptions, Classes, Drivers};
use machinist::cluster::events::Recorder;
use machinist::cluster::{Cache, Cluster, Error, Stored};

use super::cluster_api::ClusterApi;
use super::gardener::Gardener;
use super::karpenter::v1::NodePools;
use super::karpenter::v1alpha5::Karpenter;
use crate::fleet::pool::{Autoscaler, UnavailableOfferings};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Context, Fleet, Settings, Target};

pub struct FleetOptions {
    pub control: Cluster,
    /// This is `None` if the machines join no cluster, or if a person's command does not read it.
    pub target: Option<Cluster>,
    pub apis: Vec<Api>,
    /// The namespaces where any class may have its Secrets, beside its own.
    pub secret_namespaces: Vec<String>,
    pub drivers: Drivers,
    pub settings: Settings,
}

/// The fleet, and beside it the typed caches for the few callers that deal in wire objects.
pub struct Adapters {
    pub fleet: Arc<Fleet>,
    /// A Worker writes these, whether or not this manager also rolls them.
    pub gardener_deployments: Arc<Cache<Stored<MachineDeployment>>>,
    pub cluster_api: Option<Arc<ClusterApi>>,
    pub karpenter: Option<Arc<Karpenter>>,
    pub node_pools: Option<Arc<NodePools>>,
}

impl Adapters {
    /// Returns once every cache is filled. It writes nothing.
    pub async fn start(options: FleetOptions) -> Result<Self, Error> {
        let FleetOptions { control, target, apis, secret_namespaces, drivers, settings } = options;
        // Cluster API's providers need none of Gardener's kinds.
        let optional = apis == [Api::ClusterApi];
        let class_options = ClassOptions {
            secret_namespaces,
            drivers,
            take_over: settings.take_over,
            optional,
            serves_node_classes: apis.contains(&Api::NodePool),
            default_namespace: settings.default_class_namespace.clone(),
            target: target.clone(),
        };
        let (classes, gardener_deployments, target) = tokio::try_join!(
            Classes::start(&control, &settings.namespaces, class_options),
            Cache::start_as(&control, &settings.namespaces, optional),
            optionally(target.map(Target::start)),
        )?;
        let context = Arc::new(Context {
            catalogues: Catalogues::new(control.is_read_only()),
            unavailable_offerings: UnavailableOfferings::default(),
            events: Recorder::start(&control),
            settings,
            control,
            target,
            classes,
        });

        let serves = |api| apis.contains(&api);
        let has_pools = apis.iter().any(|api| api.has_provisioners()) || context.settings.autoscaler.is_some();
        let scheduling = if has_pools { start_scheduling(&context).await? } else { None };
        let scheduling_for = |api| scheduling.as_ref().filter(|_| serves(api));
        let node_groups = scheduling.as_ref().zip(context.settings.autoscaler.clone());
        let (gardener, cluster_api, node_pools, autoscaler) = tokio::try_join!(
            optionally(serves(Api::Gardener).then(|| Gardener::start(&context, gardener_deployments.clone()))),
            optionally(serves(Api::ClusterApi).then(|| ClusterApi::start(&context))),
            optionally(scheduling_for(Api::NodePool).map(|scheduling| NodePools::start(&context, scheduling))),
            optionally(node_groups.map(|(scheduling, settings)| Autoscaler::start(scheduling, settings))),
        )?;
        let start_karpenter =
            |scheduling: &Arc<Scheduling>| Karpenter::start(&context, scheduling.target.clone(), node_pools.clone());
        let karpenter = optionally(scheduling_for(Api::Provisioner).map(start_karpenter)).await?;
        let started = [
            gardener.as_ref().map(Gardener::served_api),
            cluster_api.as_ref().map(ClusterApi::served_api),
            karpenter.as_ref().map(Karpenter::served_api),
            node_pools.as_ref().map(NodePools::served_api),
        ];
        let apis = started.into_iter().flatten().map(Arc::new).collect();
        let fleet = Arc::new(Fleet { context, apis, scheduling, autoscaler });
        Ok(Self { fleet, gardener_deployments, cluster_api, karpenter, node_pools })
    }
}

async fn start_scheduling(context: &Context) -> Result<Option<Arc<Scheduling>>, Error> {
    let target = match &context.target {
        Some(target) => target.clone(),
        // A person's command can show Provisioners without their pods.
        None if context.control.is_read_only() => Target::start(Cluster::offline()).await?,
        None => return Ok(None),
    };
    Scheduling::start(target).await.map(Some)
}

async fn optionally<T>(task: Option<impl Future<Output = Result<T, Error>>>) -> Result<Option<T>, Error> {
    OptionFuture::from(task).await.transpose()
}
