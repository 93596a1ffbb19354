//! What the loops that serve node groups share: the Cluster Autoscaler's settings, its ConfigMaps and its events.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::health::Tolerance;
use engine::autoscale::up::{self, Totals};
use engine::autoscale::{BackoffPolicy, Rules, pods};
use engine::lifecycle::node::Taint;
use engine::time::after;
use engine::{Explanation, Reason};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use machinist::api::autoscaler::{Sizes, names};
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::ConfigMap;
use machinist::cluster::{Cache, Cached, Error, Key, Meta, Subscribers};
use parking_lot::Mutex;

use super::autoscaler_metrics::Metrics;
use super::group::{GroupMemory, may_be_node_group};
use crate::fleet::Fleet;
use crate::fleet::snapshot::Scheduling;

/// Changes of machines and Nodes come in crowds, and this delay lets one reconcile handle many.
const DEBOUNCE: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct AutoscalerSettings {
    /// The groups that a flag names, which need no annotations.
    pub named: Vec<(Key, Sizes)>,
    /// The status ConfigMap. The priorities are in the same namespace.
    pub status: Key,
    pub writes_status: bool,
    pub group_metrics: bool,
    pub rules: Rules,
    pub tolerance: Tolerance,
    pub min_totals: Totals,
    pub max_totals: Totals,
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
    pub delay_after_add: Duration,
    pub delay_after_delete: Duration,
    pub delay_after_failure: Duration,
    /// Those three delays hold up only the group that they are about.
    pub delays_are_local: bool,
    pub max_removals: u32,
    pub max_drains: u32,
    /// How long a Node has its taint before it is removed, so that kube-scheduler has seen the taint.
    pub delay_after_taint: Duration,
    /// The longest that an annotation on a Node can delay its removal.
    pub max_deletion_delay: Duration,
    pub soft_taints_at_once: usize,
}

impl AutoscalerSettings {
    pub(super) fn named_sizes(&self, deployment: &Key) -> Option<Sizes> {
        self.named.iter().rfind(|(name, _)| name == deployment).map(|(_, sizes)| *sizes)
    }

    pub(super) fn is_startup_taint(&self, Taint { key, .. }: &Taint) -> bool {
        names::STARTUP_TAINTS.iter().any(|prefix| key.starts_with(prefix)) || self.startup_taints.contains(key)
    }
}

/// Something in the groups' settings that the user has to mend.
#[derive(Clone, Debug, PartialEq)]
pub struct SettingsProblem {
    /// The object that gets the event. A problem with a flag has none.
    pub object: Option<ObjectReference>,
    pub why: Explanation,
}

impl SettingsProblem {
    pub fn of_deployment(deployment: &Meta, reason: Reason, problem: impl std::fmt::Display) -> Self {
        let message = format!("MachineDeployment {}: {problem}", deployment.key());
        Self { object: Some(deployment.object_reference()), why: Explanation::new(reason, message) }
    }
}

/// What the scale-down loop has last found.
#[derive(Clone)]
pub struct UnneededNodes {
    pub probed: Timestamp,
    /// How many nodes are unneeded, by the uid of their deployment.
    pub counts: HashMap<Arc<str>, u32>,
}

pub struct Autoscaler {
    pub scheduling: Arc<Scheduling>,
    pub settings: AutoscalerSettings,
    pub config_maps: Arc<Cache<ConfigMap>>,
    /// Records events in the target cluster, under the Cluster Autoscaler's name.
    pub events: Recorder,
    pub metrics: Metrics,
    pub memory: Mutex<GroupMemory>,
    /// The two scaling loops leave their findings here for the status. Each is `None` until its loop has run.
    problems: Mutex<Option<Vec<SettingsProblem>>>,
    unneeded: Mutex<Option<UnneededNodes>>,
    /// Until when the loops wait for the groups' clusters to be connected to. This is `None` until one first asks.
    connect_by: Mutex<Option<Timestamp>>,
    /// These are told when the status has news.
    pub findings_changed: Subscribers<()>,
}

impl Autoscaler {
    /// How often each loop looks at the groups although nothing has changed.
    pub const PROBE_INTERVAL: Duration = Duration::from_secs(60);

    pub async fn start(scheduling: &Arc<Scheduling>, settings: AutoscalerSettings) -> Result<Arc<Self>, Error> {
        let config_maps = Cache::start(&scheduling.target.cluster, &[settings.status.namespace.to_string()]).await?;
        Ok(Arc::new(Self {
            metrics: Metrics::register(&settings),
            scheduling: scheduling.clone(),
            connect_by: Mutex::default(),
            settings,
            config_maps,
            events: scheduling.events.with_source(names::COMPONENT),
            memory: Mutex::default(),
            problems: Mutex::default(),
            unneeded: Mutex::default(),
            findings_changed: Subscribers::default(),
        }))
    }

    /// Returns when to ask again, while a manager that has just started does not know which clusters its groups join.
    ///
    /// A group that was not seen at first would have its pods served again, and its nodes' waits forgotten.
    pub fn awaits_connections(&self, fleet: &Fleet, now: Timestamp) -> Option<Timestamp> {
        let mut connect_by = self.connect_by.lock();
        let deadline = connect_by.get_or_insert(after(now, CONNECT_TIMEOUT));
        let is_connecting = || {
            let mut deployments =
                fleet.apis.iter().flat_map(|api| &api.deployments).flat_map(|caches| caches.deployments.all());
            deployments.any(|deployment| {
                may_be_node_group(&self.settings, &*deployment) && deployment.connection().is_connecting()
            })
        };
        if now < *deadline && is_connecting() {
            return Some(after(now, DEBOUNCE));
        }
        *deadline = Timestamp::MIN;
        None
    }

    /// Calls `trigger` now, and after each change that may concern a group. It is given the delay to trigger after.
    pub fn subscribe_to_groups(&self, fleet: &Fleet, trigger: impl Fn(Duration) + Clone + Send + Sync + 'static) {
        let changed = move || trigger(DEBOUNCE);
        changed();
        for api in &fleet.apis {
            let Some(caches) = &api.deployments else { continue };
            let notify = changed.clone();
            caches.deployments.subscribe(move |change| {
                if change.affects(|deployment| deployment.intent()) {
                    notify();
                }
            });
            let notify = changed.clone();
            caches.machines.subscribe(move |_| notify());
            let notify = changed.clone();
            api.affected.subscribe(move |_| notify());
        }
        let notify = changed.clone();
        fleet.context.catalogues.changes.subscribe(move |_| notify());
        let notify = changed.clone();
        self.scheduling.target.nodes.subscribe(move |change| {
            if change
                .affects(|node| (node.view(), node.statuses(), &node.provider_id, &node.settings, &node.allocatable))
            {
                notify();
            }
        });
        let status = self.settings.status.clone();
        self.config_maps.subscribe(move |change| {
            let key = &change.latest().id.key;
            let is_ours = *key == status || *key.name == *names::PRIORITIES;
            if is_ours && change.affects(|map| (&map.priorities, map.status.is_some())) {
                changed();
            }
        });
    }

    /// Records an event about the status ConfigMap, where upstream has those that are about no pod or Node.
    pub fn announce(&self, type_: &str, reason: &str, message: &str) {
        tracing::info!(reason, "{message}");
        if self.settings.writes_status
            && let Some(map) = self.config_maps.get(&self.settings.status)
        {
            self.events.record(map.reference(), type_, reason, message);
        }
    }

    pub fn problems(&self) -> Option<Vec<SettingsProblem>> {
        self.problems.lock().clone()
    }

    pub fn set_problems(&self, problems: &[SettingsProblem]) {
        let before = self.problems.lock().replace(problems.to_vec());
        if before.as_deref() != Some(problems) {
            self.findings_changed.notify(&());
        }
    }

    pub fn unneeded(&self) -> Option<UnneededNodes> {
        self.unneeded.lock().clone()
    }

    pub fn set_unneeded(&self, unneeded: &UnneededNodes) {
        let before = self.unneeded.lock().replace(unneeded.clone());
        if before.is_none_or(|before| before.counts != unneeded.counts) {
            self.findings_changed.notify(&());
        }
    }
}
