//! The Cluster Autoscaler's policy: a node group's node goes once it has been unneeded for long enough.
//!
//! The node's pods are evicted first, and the node stays if one of them has no room. The commit is the one write that
//! lowers the group's count and names the machine.

mod findings;
mod taints;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::ScalingHistory;
use engine::autoscale::down::{Verdict, Wait};
use engine::autoscale::group::Resize;
use engine::count;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::names;
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Cached, Error, Key, Reconciler, Requeue};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;

pub use self::findings::{Finding, Findings, Memory};
use super::{Advanced, Confirmations, RemovalPolicy, check_driver};
use crate::fleet::pool::{Autoscaler, NodeGroup, NodeGroups, UnneededNodes};
use crate::fleet::{Fleet, emptying};
use crate::loops::Loop;

/// For this long after its driver was found down, a group keeps all of its nodes.
const DRIVER_COOLDOWN: Duration = Duration::from_secs(30);
const POD_DEBOUNCE: Duration = Duration::from_millis(200);

pub struct GroupScaleDown {
    fleet: Arc<Fleet>,
    autoscaler: Arc<Autoscaler>,
    memory: Mutex<Memory>,
    reconciler: Reconciler,
}

impl GroupScaleDown {
    pub fn new(fleet: &Arc<Fleet>, autoscaler: &Arc<Autoscaler>) -> Arc<Self> {
        let reconciler = Reconciler::new("scale-down", Duration::from_millis(500));
        Arc::new(Self { fleet: fleet.clone(), autoscaler: autoscaler.clone(), memory: Mutex::default(), reconciler })
    }

    fn trigger_after(&self, delay: Duration) {
        self.reconciler.trigger_after(&Key::all(), delay);
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let now = Timestamp::now();
        if let Some(until) = self.autoscaler.awaits_connections(&self.fleet, now) {
            return Ok(Requeue::At(until));
        }
        let _timer = self.autoscaler.metrics.time("scaleDown", now);
        super::reconcile(self.clone(), &self.fleet, &self.autoscaler.scheduling).await
    }

    fn record_driver_failure(&self, group: &NodeGroup, now: Timestamp) {
        let cooldowns = &mut self.memory.lock().driver_cooldowns;
        cooldowns.retain(|_, until| now < *until);
        cooldowns.insert(group.uid().clone(), after(now, DRIVER_COOLDOWN));
    }

    /// Remembers since when each node has been unneeded, and passes the counts on to the status and the metrics.
    fn record(&self, Findings { groups, nodes }: &Findings, now: Timestamp) {
        let unneeded = nodes.iter().filter_map(|finding| Some((finding, finding.unneeded_since(now)?))).collect_vec();
        self.memory.lock().unneeded_since =
            Some(unneeded.iter().map(|(finding, since)| (finding.node.id.uid.clone(), *since)).collect());
        let mut counts = HashMap::new();
        for (finding, _) in unneeded {
            *counts.entry(groups.groups[finding.group].uid().clone()).or_default() += 1;
        }
        self.autoscaler.set_unneeded(&UnneededNodes { probed: now, counts });

        let is_in_cooldown =
            nodes.iter().any(|finding| matches!(finding.verdict, Ok(Verdict::Waits(Wait::Cooldown(_)))));
        let reasons = nodes.iter().filter_map(|finding| Some(finding.verdict.as_ref().err()?.reason.as_str()));
        self.autoscaler.metrics.unremovable(reasons, is_in_cooldown);
    }

    async fn lower_count(&self, group: &NodeGroup, chosen: &[&Finding], now: Timestamp) -> Result<(), Error> {
        let autoscaler = &self.autoscaler;
        let resize = Resize {
            target: group.target.saturating_sub(count(chosen.iter())),
            dismissed: chosen.iter().map(|finding| finding.member).collect(),
            history: ScalingHistory { last_removal: Some(now), ..group.history.clone() },
        };
        let evicted =
            chosen.iter().flat_map(|finding| autoscaler.scheduling.target.workload_of(&finding.node)).collect_vec();
        match group.resize(&resize, now).await {
            Err(error) if !error.is_conflict() => {
                self.memory.lock().failed_at.insert(group.uid().clone(), now);
                for finding in chosen {
                    autoscaler.events.record(
                        finding.node.reference(),
                        "Warning",
                        "ScaleDownFailed",
                        &format!("failed to delete node: {error}"),
                    );
                }
                return Ok(());
            }
            outcome => outcome?,
        }

        for Finding { node, verdict, .. } in chosen {
            let is_empty = *verdict == Ok(Verdict::Remove { is_empty: true });
            autoscaler.metrics.scaled_down(match (node.is("Ready"), is_empty) {
                (false, _) => "unready",
                (true, true) => "empty",
                (true, false) => "underutilized",
            });
            if is_empty {
                autoscaler.announce(
                    "Normal",
                    "ScaleDownEmpty",
                    &format!("Scale-down: removing empty node {:?}", node.name()),
                );
            } else {
                autoscaler.announce("Normal", "ScaleDown", &format!("Scale-down: removing node {}", node.name()));
            }
        }
        self.announce_evictions(&evicted);
        Ok(())
    }

    fn announce_evictions(&self, pods: &[Arc<Pod>]) {
        for pod in pods {
            self.autoscaler.events.record(pod.reference(), "Normal", "ScaleDown", "deleting pod for node scale down");
        }
    }

    async fn begin_drain(&self, node: &Node, now: Timestamp) -> Result<(), Error> {
        let target = &self.autoscaler.scheduling.target;
        let pods = emptying::pods_left(target, node);
        target.nodes.patch(node, json!({"metadata": {"annotations": {names::DRAINING_SINCE: now}}})).await?;
        self.announce_evictions(&pods);
        Ok(())
    }

    /// Tells of the drains that are taken back, and has their groups pause as after any failed removal.
    fn record_failed_drains(&self, Findings { groups, nodes }: &Findings, now: Timestamp) {
        for finding in nodes.iter().filter(|finding| finding.draining_since.is_some()) {
            let Err(why) = &finding.verdict else { continue };
            self.memory.lock().failed_at.insert(groups.groups[finding.group].uid().clone(), now);
            let message = format!("failed to drain the node, aborting ScaleDown: {}", why.message);
            self.autoscaler.events.record(finding.node.reference(), "Warning", "ScaleDownFailed", &message);
        }
    }
}

#[async_trait::async_trait]
impl RemovalPolicy for GroupScaleDown {
    type Decision = Findings;

    /// Removals in other groups wait for the check, and giving up on it costs only a taint.
    const DRIVER_TIMEOUT: Duration = Duration::from_secs(5);

    async fn advance(&self, now: Timestamp) -> Result<Advanced, Error> {
        let mut advanced = Advanced::default();
        if !self.autoscaler.scheduling.target.nodes.all().iter().any(|node| node.has_taint(TO_BE_DELETED)) {
            return Ok(advanced);
        }
        let groups = NodeGroups::observe(&self.fleet, &self.autoscaler, now);
        for (own, _, node) in groups.groups.iter().flat_map(NodeGroup::nodes).filter(|(_, member, _)| !member.going) {
            let target = &self.autoscaler.scheduling.target;
            if emptying::scale_down_since(node).is_some() && findings::needs_drain(target, &*own.machine, node) {
                continue;
            }
            match taints::removable_at(&self.autoscaler.settings.down, node, now) {
                Some(due) if now < due => {
                    advanced.requeue_at = Some(advanced.requeue_at.map_or(due, |other| other.min(due)));
                }
                Some(_) => advanced.due.push(own.machine.clone()),
                None => {}
            }
        }
        Ok(advanced)
    }

    fn decide(&self, confirmed: &Confirmations, now: Timestamp) -> Findings {
        let groups = NodeGroups::observe(&self.fleet, &self.autoscaler, now);
        for group in &groups.groups {
            let mut confirmations = group.machines.iter().filter_map(|own| confirmed.get(&own.machine.id.uid));
            if confirmations.any(|confirmation| confirmation.driver.is_err()) {
                self.record_driver_failure(group, now);
            }
        }
        let memory = self.memory.lock().clone();
        Findings::decide(&self.fleet, &self.autoscaler, groups, &memory, confirmed, now)
    }

    async fn commit(&self, findings: &Findings, now: Timestamp) -> Result<(), Error> {
        for (group, chosen) in findings.to_remove().into_group_map_by(|finding| finding.group) {
            self.lower_count(&findings.groups.groups[group], &chosen, now).await?;
        }
        for finding in &findings.nodes {
            if finding.verdict == Ok(Verdict::Drain) && finding.draining_since.is_none() {
                self.begin_drain(&finding.node, now).await?;
            }
        }
        Ok(())
    }

    async fn begin(&self, findings: Findings, now: Timestamp) -> Result<Option<Timestamp>, Error> {
        self.record(&findings, now);
        self.record_failed_drains(&findings, now);
        let groups = &findings.groups.groups;
        // A node is not even tainted while its driver is down.
        let to_taint = findings.nodes.iter().filter(|finding| finding.verdict == Ok(Verdict::Taint));
        let to_taint =
            to_taint.map(|finding| (&groups[finding.group], &groups[finding.group].machines[finding.member].machine));
        for (group, machine) in to_taint.unique_by(|(group, machine)| (group.uid(), machine.class())).collect_vec() {
            if check_driver(&self.fleet.context.classes, &**machine, Self::DRIVER_TIMEOUT).await.is_err() {
                self.record_driver_failure(group, now);
                return Ok(Some(now));
            }
        }
        let has_more_to_do = taints::update(&self.fleet, &self.autoscaler, &findings, now).await?;
        if has_more_to_do || findings.to_remove().next().is_some() {
            return Ok(Some(now));
        }
        let waits = findings.nodes.iter().filter_map(|finding| finding.verdict.as_ref().ok()?.changes_at());
        Ok(waits.chain(findings.groups.counts.changes_at).chain([after(now, Autoscaler::PROBE_INTERVAL)]).min())
    }
}

#[async_trait::async_trait]
impl Loop for GroupScaleDown {
    fn watch(self: Arc<Self>) {
        let target = &self.autoscaler.scheduling.target;
        let this = self.clone();
        self.autoscaler.subscribe_to_groups(&self.fleet, move |delay| this.trigger_after(delay));
        let this = self.clone();
        target.pods.subscribe(move |change| {
            if change.affects(|pod| (pod.eviction_inputs(), pod.verdict(), pod.mobility, &pod.needs)) {
                this.trigger_after(POD_DEBOUNCE);
            }
        });
        let this = self.clone();
        target.budgets.subscribe(move |change| {
            if change.affects(|budget| &budget.state) {
                this.trigger_after(POD_DEBOUNCE);
            }
        });
        let this = self.clone();
        self.autoscaler.scheduling.buffers.replanned.subscribe(move |()| this.trigger_after(POD_DEBOUNCE));
        let this = self.clone();
        target.subscribe_to_local_volumes(move |_| this.trigger_after(POD_DEBOUNCE));
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_nodes = |_: &Key| self.autoscaler.scheduling.target.nodes.count();
        self.reconciler.run_sized(&stop, count_nodes, |_| self.clone().reconcile()).await;
    }
}
