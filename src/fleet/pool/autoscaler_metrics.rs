//! The metrics of node groups, under the Cluster Autoscaler's names.

use std::time::Instant;

use engine::autoscale::up::Totals;
use engine::count;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::status::{State, Status};
use machinist::api::labels;
use machinist::cluster::metrics::{By, METRICS, add, calls};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

use super::{AutoscalerSettings, NodeGroups};

pub struct Metrics {
    pub scaled_up: Counter,
    pub unregistered_removed: Counter,
    failed_scale_ups: By<1, Counter>,
    scaled_down: By<1, Counter>,
    durations: By<1, Histogram>,
    last_activity: By<1, Gauge>,
    /// The gauges from here on are families, so that a standby has no sample of them.
    safe: By<0, Gauge>,
    cores: By<0, Gauge>,
    memory: By<0, Gauge>,
    unneeded: By<0, Gauge>,
    in_cooldown: By<0, Gauge>,
    pending_deletions: By<0, Gauge>,
    nodes: By<1, Gauge>,
    groups: By<1, Gauge>,
    unschedulable: By<1, Gauge>,
    unremovable: By<1, Gauge>,
    per_group: Option<([By<1, Gauge>; 4], By<2, Gauge>)>,
}

/// Observes the time until it is dropped.
pub struct Timer(Histogram, Instant);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.observe(self.1.elapsed().as_secs_f64());
    }
}

fn set<const LABELS: usize>(gauge: &By<LABELS, Gauge>, labels: [(&'static str, &str); LABELS], value: impl Into<i64>) {
    gauge.get_or_create(&labels.map(|(name, value)| (name, value.into()))).set(value.into());
}

impl Metrics {
    pub fn register(settings: &AutoscalerSettings) -> Self {
        METRICS.register_as("cluster_autoscaler", |all| {
            let min: Totals = settings.min_totals;
            let max: Totals = settings.max_totals;
            let nodes = Some(max.nodes).filter(|&nodes| nodes < i64::MAX).unwrap_or(0);
            set(&add(all, "max_nodes_count", "The most Nodes, or 0", Family::default()), [], nodes);
            for (name, min, max) in
                [("cpu_limits_cores", min.cpu, max.cpu), ("memory_limits_bytes", min.memory, max.memory)]
            {
                let limits = add(all, name, "The cluster's limits", Family::default());
                set(&limits, [("direction", "minimum")], min / 1000);
                set(&limits, [("direction", "maximum")], max / 1000);
            }
            let per_group = settings.group_metrics.then(|| {
                let names = ["min_count", "max_count", "target_count", "healthiness"];
                let gauges =
                    names.map(|name| add(all, &format!("node_group_{name}"), "As in the status", Family::default()));
                (gauges, add(all, "node_group_backoff_status", "1 while the group is backed off", Family::default()))
            });
            Self {
                scaled_up: add(all, "scaled_up_nodes", "Nodes that were asked for", Counter::default()),
                unregistered_removed: add(
                    all,
                    "old_unregistered_nodes_removed_count",
                    "Machines that were taken back",
                    Counter::default(),
                ),
                failed_scale_ups: add(all, "failed_scale_ups", "Times that a group was backed off", Family::default()),
                scaled_down: add(all, "scaled_down_nodes", "Nodes that were removed", Family::default()),
                durations: add(all, "function_duration_seconds", "How long a part of the work took", calls()),
                last_activity: add(all, "last_activity", "When a part of the work last began", Family::default()),
                safe: add(all, "cluster_safe_to_autoscale", "1 if the cluster is healthy", Family::default()),
                cores: add(all, "cluster_cpu_current_cores", "Of the Nodes that stay", Family::default()),
                memory: add(all, "cluster_memory_current_bytes", "Of the Nodes that stay", Family::default()),
                unneeded: add(all, "unneeded_nodes_count", "Nodes that are unneeded", Family::default()),
                in_cooldown: add(
                    all,
                    "scale_down_in_cooldown",
                    "1 if a delay keeps a node that is due",
                    Family::default(),
                ),
                pending_deletions: add(
                    all,
                    "pending_node_deletions",
                    "Nodes that are being removed",
                    Family::default(),
                ),
                nodes: add(all, "nodes_count", "Nodes by state", Family::default()),
                groups: add(all, "node_groups_count", "Node groups", Family::default()),
                unschedulable: add(all, "unschedulable_pods_count", "Pods that are unschedulable", Family::default()),
                unremovable: add(all, "unremovable_nodes_count", "The groups' Nodes that stay", Family::default()),
                per_group,
            }
        })
    }

    pub fn time(&self, function: &str, now: Timestamp) -> Timer {
        set(&self.last_activity, [("activity", function)], now.as_second());
        Timer(self.durations.get_or_create_owned(&[("function", function.into())]), Instant::now())
    }

    pub fn failed_scale_up(&self, reason: &str) {
        self.failed_scale_ups.get_or_create(&[("reason", reason.into())]).inc();
    }

    pub fn scaled_down(&self, reason: &str) {
        self.scaled_down.get_or_create(&[("reason", reason.into())]).inc();
    }

    pub fn pending(&self, pods: usize) {
        set(&self.unschedulable, [("type", "unschedulable")], count(0..pods));
    }

    pub fn unremovable<'a>(&self, reasons: impl Iterator<Item = &'a str>, in_cooldown: bool) {
        self.unremovable.clear();
        for (reason, nodes) in reasons.counts() {
            set(&self.unremovable, [("reason", reason)], count(0..nodes));
        }
        set(&self.in_cooldown, [], in_cooldown);
    }

    pub fn observe(&self, NodeGroups { counts, totals, groups, .. }: &NodeGroups, status: &Status, now: Timestamp) {
        set(&self.safe, [], status.cluster_wide.health.status == State::Healthy);
        set(&self.cores, [], totals.cpu / 1000);
        set(&self.memory, [], totals.memory / 1000);
        set(&self.unneeded, [], status.cluster_wide.scale_down.candidates);
        set(&self.pending_deletions, [], counts.being_deleted);
        set(&self.groups, [("node_group_type", "autoscaled")], count(groups.iter()));
        for (state, nodes) in [
            ("ready", counts.ready),
            ("unready", counts.unready),
            ("notStarted", counts.not_started),
            ("unregistered", counts.unregistered),
            ("longUnregistered", counts.long_unregistered),
        ] {
            set(&self.nodes, [("state", state)], nodes);
        }
        let Some((gauges, backoffs)) = &self.per_group else { return };
        for gauge in gauges {
            gauge.clear();
        }
        backoffs.clear();
        for (group, parts) in groups.iter().zip(&status.node_groups) {
            let name = ("node_group", &*group.name);
            let is_healthy = parts.health.status == State::Healthy;
            for (gauge, value) in gauges.iter().zip([group.sizes.min, group.sizes.max, group.target, is_healthy.into()])
            {
                set(gauge, [name], value);
            }
            // Anyone may have written the code, and only a label's value is safe to export.
            if let Some(backoff) =
                group.history.backoff.as_ref().filter(|backoff| labels::is_value(&backoff.fault.code))
            {
                set(backoffs, [name, ("reason", &backoff.fault.code)], now < backoff.until());
            }
        }
    }
}
