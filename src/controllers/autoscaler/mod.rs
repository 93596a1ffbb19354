//! The loops that size MachineDeployments to their pods: one grows them, one shrinks them, one says how they stand.

mod decision;
mod groups;
mod grow;
mod inspect;
mod metrics;
mod removal;
mod scalable;
mod shrink;
mod status;
mod template;

use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::health::Tolerance;
use engine::autoscale::up::Totals;
use engine::autoscale::{BackoffPolicy, Rules, pods, up};
use machinist::api::autoscaler::{Sizes, names};
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::{ConfigMap, Pod};
use machinist::cluster::{Cache, Cached, Error, Key, Reconciler};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::metrics::Metrics;
pub(super) use self::scalable::{Annotations, Deployment, Machine, Scalable, Sketch, Wake, extended};
use super::Context;
use super::provisioner::Karpenter;
use super::scheduling::{Arrivals, Notices, Scheduling};

#[derive(Clone, Debug)]
pub struct AutoscalerSettings {
    /// Groups that need no annotations.
    pub named: Vec<(Key, Sizes)>,
    /// The priorities are in the same namespace.
    pub status: Key,
    pub writes_status: bool,
    pub group_metrics: bool,
    pub rules: Rules,
    pub tolerance: Tolerance,
    pub least: Totals,
    pub most: Totals,
    /// Pods of a lower priority count for nothing.
    pub priority_cutoff: i32,
    pub startup_taints: Vec<String>,
    pub status_taints: Vec<String>,
    pub up: up::Policy,
    pub new_pod_delay: Duration,
    pub backoff: BackoffPolicy,
    pub down: ScaleDownSettings,
}

#[derive(Clone, Copy, Debug)]
pub struct ScaleDownSettings {
    pub enabled: bool,
    pub removes_unready: bool,
    pub pods: pods::Policy,
    pub after_add: Duration,
    pub after_delete: Duration,
    pub after_failure: Duration,
    /// Those three hold up only the group that they are about.
    pub delays_are_local: bool,
    pub removals: u32,
    pub drains: u32,
    pub after_taint: Duration,
    /// The longest that an annotation can hold a Node.
    pub longest_hold: Duration,
    pub soft_taints_at_once: usize,
}

/// How often each loop looks although nothing has changed.
const PROBE_EVERY: Duration = Duration::from_secs(60);
const CONNECT_WITHIN: Duration = Duration::from_secs(60);

type Uid = Arc<str>;

pub struct Autoscaler {
    context: Arc<Context>,
    settings: AutoscalerSettings,
    scheduling: Arc<Scheduling>,
    apis: Vec<Arc<dyn Scalable>>,
    karpenter: Option<Arc<Karpenter>>,
    config_maps: Arc<Cache<ConfigMap>>,
    events: Recorder,
    arrivals: Arrivals,
    notices: Notices,
    metrics: Metrics,
    groups: Mutex<groups::Memory>,
    growth: Mutex<grow::Memory>,
    shrinkage: Mutex<shrink::Memory>,
    published: Mutex<status::Memory>,
    grow_queue: Reconciler,
    shrink_queue: Reconciler,
    status_queue: Reconciler,
}

impl Autoscaler {
    pub async fn start(
        context: Arc<Context>,
        scheduling: Arc<Scheduling>,
        apis: Vec<Arc<dyn Scalable>>,
        karpenter: Option<Arc<Karpenter>>,
        settings: AutoscalerSettings,
    ) -> Result<Arc<Self>, Error> {
        let config_maps = Cache::start(&scheduling.target.cluster, &[settings.status.namespace.to_string()]).await?;
        let events = scheduling.events.signed(names::COMPONENT);
        Ok(Arc::new(Self {
            arrivals: Arrivals::default(),
            notices: Notices::new(events.clone(), ["Normal", "NotTriggerScaleUp"]),
            metrics: Metrics::register(&settings),
            groups: Mutex::default(),
            growth: Mutex::default(),
            shrinkage: Mutex::default(),
            published: Mutex::default(),
            grow_queue: Reconciler::new("scale-up", Duration::from_millis(20)),
            shrink_queue: Reconciler::new("scale-down", Duration::from_millis(500)),
            status_queue: Reconciler::new("autoscaler-status", Duration::from_millis(500)),
            context,
            settings,
            scheduling,
            apis,
            karpenter,
            config_maps,
            events,
        }))
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        self.config_maps.catch_up().await
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        // A group that is not seen at first would have its pods served again, and its Nodes' waits forgotten.
        let connected = async {
            while self.apis.iter().any(|api| api.is_connecting(&|key, annotations| self.may_be_group(key, annotations)))
            {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        stop.run_until_cancelled(tokio::time::timeout(CONNECT_WITHIN, connected)).await;
        self.subscribe();
        self.wake();
        let nodes = |_: &Key| self.scheduling.target.nodes.count();
        tokio::join!(
            self.grow_queue.run_sized(stop, nodes, |_| self.clone().grow()),
            self.shrink_queue.run_sized(stop, nodes, |_| self.clone().shrink()),
            self.status_queue.run_sized(stop, nodes, |_| self.clone().publish()),
        );
    }

    /// Changes come in crowds.
    pub fn wake(&self) {
        for queue in [&self.grow_queue, &self.shrink_queue, &self.status_queue] {
            queue.trigger_after(&Key::all(), Duration::from_millis(200));
        }
    }

    fn subscribe(self: &Arc<Self>) {
        let (target, this) = (&self.scheduling.target, self.clone());
        let wake: Wake = Arc::new(move || this.wake());
        self.apis.iter().for_each(|api| api.clone().subscribe(wake.clone()));
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change
                .affects(|node| (node.view(), node.statuses(), &node.provider_id, &node.settings, &node.allocatable))
            {
                this.wake();
            }
        });
        let this = self.clone();
        target.pods.subscribe(move |change| {
            let [waited, waits] =
                [&change.old, &change.new].map(|pod| pod.as_deref().is_some_and(Pod::is_unschedulable));
            if waits && !waited {
                this.arrivals.count();
                this.grow_queue.trigger_after(&Key::all(), Duration::from_millis(20));
            } else if waited {
                this.grow_queue.trigger_after(&Key::all(), Duration::from_secs(1));
            }
            if change.affects(|pod| (pod.eviction_inputs(), pod.verdict(), pod.mobility, &pod.needs)) {
                this.shrink_queue.trigger_after(&Key::all(), Duration::from_millis(200));
            }
        });
        let this = self.clone();
        target.budgets.subscribe(move |change| {
            if change.affects(|budget| &budget.state) {
                this.shrink_queue.trigger_after(&Key::all(), Duration::from_millis(200));
            }
        });
        let this = self.clone();
        target.subscribe_to_local_volumes(move |_| {
            this.shrink_queue.trigger_after(&Key::all(), Duration::from_millis(200));
        });
        let this = self.clone();
        self.config_maps.subscribe(move |change| {
            let is_ours =
                |map: &ConfigMap| map.id.key == this.settings.status || *map.id.key.name == *names::PRIORITIES;
            if change.versions().any(is_ours) && change.affects(|map| (&map.priorities, map.status.is_some())) {
                this.wake();
            }
        });
    }

    /// An event about the status ConfigMap, where upstream has those that are about no pod or Node.
    fn announce(&self, kind: &str, reason: &str, message: &str) {
        tracing::info!(reason, "{message}");
        if let Some(map) = self.config_maps.get(&self.settings.status).filter(|_| self.settings.writes_status) {
            self.events.record(map.reference(), kind, reason, message);
        }
    }
}
