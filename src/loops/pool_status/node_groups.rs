//! Writing the Cluster Autoscaler's status ConfigMap, its gauges, and the events about the groups' settings.

use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::group::Activity;
use engine::autoscale::health::{Counts, Tolerance};
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names;
use machinist::api::autoscaler::status::{self, BackoffInfo, Part, Parts, State, Status};
use machinist::api::condition::truncated;
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use crate::fleet::pool::{Autoscaler, NodeGroup, NodeGroups, SettingsProblem, UnneededNodes};
use crate::loops::Loop;

const MAX_MESSAGE_LENGTH: usize = 4096;

#[derive(Default)]
struct Memory {
    last_written: Option<Timestamp>,
    /// The problems that have had their event.
    announced: Vec<SettingsProblem>,
    was_unhealthy: bool,
}

pub struct NodeGroupStatusLoop {
    fleet: Arc<Fleet>,
    autoscaler: Arc<Autoscaler>,
    memory: Mutex<Memory>,
    reconciler: Reconciler,
}

impl NodeGroupStatusLoop {
    pub fn new(fleet: &Arc<Fleet>, autoscaler: &Arc<Autoscaler>) -> Arc<Self> {
        let reconciler = Reconciler::new("autoscaler-status", Duration::from_millis(500));
        Arc::new(Self { fleet: fleet.clone(), autoscaler: autoscaler.clone(), memory: Mutex::default(), reconciler })
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let autoscaler = &self.autoscaler;
        let now = Timestamp::now();
        let _timer = autoscaler.metrics.time("main", now);
        let stored = autoscaler.config_maps.get(&autoscaler.settings.status);
        let before = stored.as_ref().and_then(|map| Status::parse(map.status.as_deref()?));
        let mut status = Status { time: status::time(now), ..Status::default() };
        let last_written = self.memory.lock().last_written;
        if autoscaler.settings.writes_status && before.is_none() && last_written.is_none() {
            // The first status only says that the autoscaler is initializing, as upstream's does.
            return self.write(&status, now).await.map(|()| Requeue::NOW);
        }
        // Until both scaling loops have run, what the last manager wrote is better than anything that we could say.
        let Some((problems, unneeded)) = autoscaler.problems().zip(autoscaler.unneeded()) else {
            return Ok(Requeue::OnChange);
        };

        let mut groups = NodeGroups::observe(&self.fleet, autoscaler, now);
        groups.problems.extend(problems);
        Reporter { tolerance: autoscaler.settings.tolerance, unneeded: &unneeded, now }.describe(&groups, &mut status);
        autoscaler.metrics.observe(&groups, &status, now);
        self.announce_problems(&groups);

        let mut due = last_written.map_or(now, |written| after(written, Autoscaler::PROBE_INTERVAL));
        let has_changed = status.follow(before.unwrap_or_default());
        if has_changed || due <= now {
            self.write(&status, now).await?;
            due = after(now, Autoscaler::PROBE_INTERVAL);
        }
        Ok(Requeue::earliest(groups.counts.changes_at.into_iter().chain([due])))
    }

    async fn write(&self, status: &Status, now: Timestamp) -> Result<(), Error> {
        let Autoscaler { config_maps, settings, .. } = &*self.autoscaler;
        let mut map = json!({"metadata": {"annotations": {names::LAST_UPDATED: status.time}}, "data": {names::STATUS_KEY: status.yaml()}});
        match config_maps.get(&settings.status) {
            _ if !settings.writes_status => {}
            Some(stored) => drop(config_maps.patch_any_version(&stored, map).await?),
            None => {
                map["metadata"]["name"] = json!(settings.status.name);
                config_maps.create_json(&settings.status, &map).await?;
            }
        }
        self.memory.lock().last_written = Some(now);
        Ok(())
    }

    /// Each problem gets one event for as long as it lasts.
    fn announce_problems(&self, groups: &NodeGroups) {
        let autoscaler = &self.autoscaler;
        let mut memory = self.memory.lock();
        for SettingsProblem { object, why } in
            groups.problems.iter().filter(|problem| !memory.announced.contains(problem))
        {
            let reason = why.reason.as_str();
            let Some(object) = object.clone() else {
                autoscaler.announce("Warning", reason, &why.message);
                continue;
            };
            tracing::warn!(reason, "{}", why.message);
            // A ConfigMap is in the target cluster, and a deployment in the control cluster.
            let events = if object.kind.as_deref() == Some("ConfigMap") {
                &autoscaler.events
            } else {
                &self.fleet.context.events
            };
            events.record(object, "Warning", reason, &why.message);
        }
        memory.announced.clone_from(&groups.problems);

        let is_unhealthy = !autoscaler.settings.tolerance.admits_cluster(groups.counts);
        if is_unhealthy && !memory.was_unhealthy {
            autoscaler.announce("Warning", "ClusterUnhealthy", "Cluster is unhealthy");
        }
        memory.was_unhealthy = is_unhealthy;
    }
}

#[async_trait::async_trait]
impl Loop for NodeGroupStatusLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.autoscaler
            .subscribe_to_groups(&self.fleet, move |delay| this.reconciler.trigger_after(&Key::all(), delay));
        let this = self.clone();
        self.autoscaler.findings_changed.subscribe(move |()| this.reconciler.trigger(&Key::all()));
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_nodes = |_: &Key| self.autoscaler.scheduling.target.nodes.count();
        self.reconciler.run_sized(&stop, count_nodes, |_| self.clone().reconcile()).await;
    }
}

struct Reporter<'a> {
    tolerance: Tolerance,
    unneeded: &'a UnneededNodes,
    now: Timestamp,
}

impl Reporter<'_> {
    fn describe(&self, groups: &NodeGroups, status: &mut Status) {
        let problems = groups.problems.iter().map(|problem| &problem.why.message).join("; ");
        status.autoscaler_status = State::Running;
        status.message = truncated(&problems, MAX_MESSAGE_LENGTH).unwrap_or_default();
        status.node_groups = groups.groups.iter().map(|group| self.group(group)).collect();
        let is_growing = status.node_groups.iter().any(|group| group.scale_up.status == State::InProgress);
        status.cluster_wide = Parts {
            name: String::new(),
            health: self.health(self.tolerance.admits_cluster(groups.counts), groups.counts),
            scale_up: self.part(if is_growing { State::InProgress } else { State::NoActivity }),
            scale_down: self.scale_down(status.node_groups.iter().map(|group| group.scale_down.candidates).sum()),
        };
    }

    fn group(&self, group: &NodeGroup) -> Parts {
        let view = group.view();
        let scale_up = match (view.activity(self.tolerance), group.history.backoff.clone()) {
            (Activity::InProgress, _) => self.part(State::InProgress),
            (Activity::Unhealthy, _) => self.part(State::Unhealthy),
            (Activity::Backoff, Some(backoff)) => Part {
                backoff_info: BackoffInfo { error_code: backoff.fault.code, error_message: backoff.fault.message },
                ..self.part(State::Backoff)
            },
            _ => self.part(State::NoActivity),
        };
        let health = Part {
            cloud_provider_target: Some(group.target),
            min_size: Some(group.sizes.min),
            max_size: Some(group.sizes.max),
            ..self.health(view.is_healthy(self.tolerance), view.counts())
        };
        let scale_down = self.scale_down(self.unneeded.counts.get(group.uid()).copied().unwrap_or(0));
        Parts { name: group.name.clone(), health, scale_up, scale_down }
    }

    fn part(&self, status: State) -> Part {
        Part { status, last_probe_time: Some(self.now), ..Part::default() }
    }

    fn health(&self, is_healthy: bool, counts: Counts) -> Part {
        Part { node_counts: counts.into(), ..self.part(if is_healthy { State::Healthy } else { State::Unhealthy }) }
    }

    fn scale_down(&self, candidates: u32) -> Part {
        let status = if candidates > 0 { State::CandidatesPresent } else { State::NoCandidates };
        Part { candidates, last_probe_time: Some(self.unneeded.probed), ..self.part(status) }
    }
}
