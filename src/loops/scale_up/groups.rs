//! Raising node groups for pending pods, and taking back an increase that has failed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::ErrorInfo;
use engine::autoscale::group::Resize;
use engine::autoscale::up::SkipReason;
use engine::batch::Limits;
use engine::time::after;
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::{Cached, Error, Lookup};

use super::group_plan::{self, GroupInputs, GroupPlan, GroupPlanner};
use super::pending::{self, Batcher, UnplacedEvents};
use super::trials::{Trials, WatchedLaunch};
use super::{Declined, POLL_INTERVAL};
use crate::fleet::pool::{Autoscaler, NodeGroup, NodeGroups};
use crate::fleet::snapshot::spawn_blocking;
use crate::fleet::{Fleet, emptying};

/// This is long enough for an expander to see a burst of pods as a whole.
pub const BATCH_LIMITS: Limits = Limits { idle: Duration::from_millis(200), max: Duration::from_secs(2) };
/// At most this many pods of one plan get an event. Their group's own event stands for the rest.
const MAX_POD_EVENTS: usize = 200;
/// For this long after a failed write, a group is passed over, so that its pods go elsewhere.
const WRITE_COOLDOWN: Duration = Duration::from_secs(15);
/// The Cluster Autoscaler's error code, which a backoff has after the API server has refused a write.
const REFUSED: &str = "cloudProviderError";

pub struct GroupScaleUp {
    fleet: Arc<Fleet>,
    autoscaler: Arc<Autoscaler>,
    pub planner: GroupPlanner,
    pub batcher: Batcher,
    unplaced: UnplacedEvents,
    trials: Trials,
}

impl GroupScaleUp {
    pub fn new(fleet: &Arc<Fleet>, autoscaler: &Arc<Autoscaler>) -> Arc<Self> {
        Arc::new(Self {
            fleet: fleet.clone(),
            autoscaler: autoscaler.clone(),
            planner: GroupPlanner::new(fleet, autoscaler),
            batcher: Batcher::default(),
            unplaced: UnplacedEvents::new(autoscaler.events.clone(), "Normal", "NotTriggerScaleUp"),
            trials: Trials::default(),
        })
    }

    /// Returns the pods that are left to the Provisioners, or `None` if the groups have not decided yet.
    ///
    /// It adds to the `moments` at which the loop has to run again.
    pub async fn reconcile(
        self: &Arc<Self>,
        moments: &mut Vec<Timestamp>,
        now: Timestamp,
    ) -> Result<Option<Declined>, Error> {
        let autoscaler = &self.autoscaler;
        let mut wait_until = |until| {
            moments.push(until);
            Ok(None)
        };
        if let Some(until) = autoscaler.awaits_connections(&self.fleet, now) {
            return wait_until(until);
        }
        let _timer = autoscaler.metrics.time("scaleUp", now);
        let groups = NodeGroups::observe(&self.fleet, autoscaler, now);
        let corrections = group_plan::corrections(&autoscaler.settings, &groups);
        if !corrections.is_empty() {
            let writes = corrections
                .iter()
                .map(|(index, resize)| self.correct(&groups.groups[*index], resize, now))
                .collect_vec();
            join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
            return wait_until(now);
        }

        let mut pending = autoscaler.scheduling.target.pods.find(&Lookup::Unbound);
        if let Some(until) = self.batcher.wait_until(BATCH_LIMITS, &pending, now) {
            return wait_until(until);
        }
        let inputs = self.planner.observe(groups, now).await;
        if let Some(until) = inputs.fetching_until(now) {
            return wait_until(until);
        }
        autoscaler.set_problems(&inputs.problems);

        self.planner.raises.forget_bound(&autoscaler.scheduling.target);
        pending.retain(|pod| pod.is_unschedulable());
        autoscaler.metrics.pending(pending.len());
        let eligible = pending.iter().map(|pod| group_plan::eligible_at(&autoscaler.settings, pod));
        moments.extend(eligible.chain(inputs.groups.counts.changes_at).filter(|&moment| now < moment));
        if pending.is_empty() && emptying::pods_making_way(&autoscaler.scheduling.target).is_empty() {
            self.unplaced.send(Vec::new(), now);
            moments.push(after(now, Autoscaler::PROBE_INTERVAL));
            return Ok(Some(Declined::Pods(HashSet::new())));
        }
        moments.push(after(now, POLL_INTERVAL));

        // The snapshot is taken under this lock, so no other launch can come between counting the cluster and growing
        // it.
        let _lock = autoscaler.scheduling.commit_lock.lock().await;
        let this = self.clone();
        let (plan, inputs) = spawn_blocking(move || (this.planner.decide(&inputs, now), inputs)).await?;
        let launched = inputs.groups.groups.iter().zip(&inputs.templates).flat_map(|(group, template)| {
            WatchedLaunch::of_group(group, template, &self.planner.raises, &autoscaler.scheduling.target, now)
        });
        let planned = (&plan.snapshot, &plan.outcome.plan);
        if self.trials.judge(launched.collect(), &autoscaler.scheduling, planned, moments, now).await? {
            moments.push(now);
            return Ok(None);
        }
        // The new report triggers the next plan.
        if !self.planner.ensure_fresh_quotas(&inputs, &plan) {
            for (&group, &increase) in plan.pools.iter().zip(&plan.outcome.increases) {
                self.planner.withdraw(&inputs.groups.groups[group], increase);
            }
            return Ok(None);
        }
        let applied = self.apply(&inputs, &plan, moments, now).await;
        moments.extend(self.explain_unplaced(&plan, inputs.groups.groups.len(), now));
        applied.map(|()| Some(plan.declined(autoscaler)))
    }

    async fn apply(
        &self,
        inputs: &GroupInputs,
        plan: &GroupPlan,
        moments: &mut Vec<Timestamp>,
        now: Timestamp,
    ) -> Result<(), Error> {
        let raised = plan.outcome.increases.iter().positions(|&increase| increase > 0).collect_vec();
        let group_of = |pool: usize| &inputs.groups.groups[plan.pools[pool]];
        let resizes =
            raised.iter().map(|&pool| group_of(pool).view().increased(plan.outcome.increases[pool])).collect_vec();
        let writes =
            raised.iter().zip(&resizes).map(|(&pool, resize)| self.raise(group_of(pool), resize, now)).collect_vec();
        let outcomes = join_all(writes).await;

        for ((&pool, resize), outcome) in raised.iter().zip(&resizes).zip(&outcomes) {
            let NodeGroup { name, target, sizes, .. } = group_of(pool);
            if !matches!(outcome, Ok(true)) {
                // The group's pods have to be planned for again.
                self.planner.withdraw(group_of(pool), plan.outcome.increases[pool]);
                moments.push(now);
                continue;
            }
            let message =
                format!("pod triggered scale-up: [{{{name} {target}->{} (max: {})}}]", resize.target, sizes.max);
            let pods =
                plan.outcome.plan.launches.iter().filter(|launch| launch.pool == pool).flat_map(|launch| &launch.pods);
            self.planner.raises.record(group_of(pool), pods.clone().map(|&pod| &plan.snapshot.pods[pod]), now);
            for &pod in pods.take(MAX_POD_EVENTS / raised.len()) {
                self.autoscaler.events.record(
                    plan.snapshot.pods[pod].reference(),
                    "Normal",
                    "TriggeredScaleUp",
                    &message,
                );
            }
        }
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    async fn correct(&self, group: &NodeGroup, resize: &Resize, now: Timestamp) -> Result<(), Error> {
        let autoscaler = &self.autoscaler;
        if resize.target > group.target {
            return self.raise(group, resize, now).await.map(drop);
        }
        if !self.write(group, resize, now).await? {
            return Ok(());
        }
        if let Some(backoff) =
            resize.history.backoff.as_ref().filter(|_| resize.history.backoff != group.history.backoff)
        {
            let ErrorInfo { code, message } = &backoff.fault;
            autoscaler.metrics.failed_scale_up(code);
            if code == ErrorInfo::TIMEOUT {
                autoscaler.announce("Warning", "ScaleUpTimedOut", message);
            } else {
                autoscaler.announce(
                    "Warning",
                    "ScaleUpFailed",
                    &format!("Failed adding nodes to group {}: {code}: {message}", group.name),
                );
            }
        }
        for &index in &resize.dismissed {
            autoscaler.metrics.unregistered_removed.inc();
            autoscaler.announce(
                "Normal",
                "DeleteUnregistered",
                &format!("Removed unregistered node {}", group.machines[index].machine.name()),
            );
        }
        Ok(())
    }

    /// Returns whether the group was written.
    pub async fn raise(&self, group: &NodeGroup, resize: &Resize, now: Timestamp) -> Result<bool, Error> {
        let is_written = self.write(group, resize, now).await?;
        if is_written {
            let NodeGroup { name, target, sizes, .. } = group;
            self.autoscaler.metrics.scaled_up.inc_by((resize.target - target).into());
            let message = format!(
                "Scale-up: group {name} size set to {} instead of {target} (max: {})",
                resize.target, sizes.max
            );
            self.autoscaler.announce("Normal", "ScaledUpGroup", &message);
        }
        Ok(is_written)
    }

    /// Writes the `resize`, and returns whether that succeeded. If not, the group is passed over for a while, and after
    /// a permanent error it is backed off too.
    async fn write(&self, group: &NodeGroup, resize: &Resize, now: Timestamp) -> Result<bool, Error> {
        let autoscaler = &self.autoscaler;
        let error = match group.resize(resize, now).await {
            Err(error) if !error.is_conflict() => error,
            outcome => return outcome.map(|()| true),
        };
        let mut history = group.history.clone();
        if error.is_permanent() && history.backing_off(now).is_none() {
            history.fail(ErrorInfo::new(REFUSED, &error.to_string()), autoscaler.settings.backoff, now);
            let backoff = history.backoff.clone();
            if group.resize(&Resize { target: group.target, dismissed: Vec::new(), history }, now).await.is_err()
                && let Some(backoff) = backoff
            {
                autoscaler.memory.lock().unstored_backoffs.insert(group.uid().clone(), backoff);
            }
        }
        // The write may have taken longer to fail than the cooldown lasts, so that counts from the present.
        autoscaler.memory.lock().unwritable_until.insert(group.uid().clone(), after(Timestamp::now(), WRITE_COOLDOWN));
        autoscaler.metrics.failed_scale_up("apiCallError");
        autoscaler.announce(
            "Warning",
            "FailedToScaleUpGroup",
            &format!("Scale-up failed for group {}: {error}", group.name),
        );
        autoscaler.findings_changed.notify(&());
        Ok(false)
    }

    /// Tells the pods that no group grows for why. Returns when to go on with that, if not all could be told.
    fn explain_unplaced(&self, plan: &GroupPlan, group_count: usize, now: Timestamp) -> Option<Timestamp> {
        let GroupPlan { snapshot, outcome, pools, .. } = plan;
        let mut unplaced = Vec::new();
        for pods in &outcome.plan.unschedulable {
            let of_pools = outcome.skip_reasons.iter().zip(&pods.obstacles);
            let of_pools = of_pools
                .map(|(skipped, obstacle)| skipped.map_or_else(|| obstacle.to_string(), |reason| reason.to_string()));
            let without_template = (pools.len()..group_count).map(|_| SkipReason::NotReady.to_string());
            let why = of_pools
                .chain(without_template)
                .sorted()
                .dedup_with_count()
                .map(|(groups, why)| format!("{groups} {why}"))
                .join(", ");
            unplaced.extend(pods.pods.iter().map(|&pod| (snapshot.pods[pod].clone(), why.clone())));
        }
        pending::add_lessons(&self.fleet, &self.autoscaler.scheduling, &mut unplaced);
        unplaced.extend(snapshot.unserved.iter().cloned().chain(pending::disagreements(snapshot, &outcome.plan, now)));
        if !outcome.plan.unschedulable.is_empty() && outcome.skip_reasons.contains(&Some(SkipReason::TotalNodes)) {
            let message = format!("Max total nodes in cluster reached: {}", self.autoscaler.settings.max_totals.nodes);
            self.autoscaler.announce("Warning", "MaxNodesTotalReached", &message);
        }
        if group_count == 0 {
            unplaced.clear();
        }
        self.unplaced.send(
            unplaced.into_iter().map(|(pod, why)| (pod, format!("pod didn't trigger scale-up: {why}"))).collect(),
            now,
        )
    }
}
