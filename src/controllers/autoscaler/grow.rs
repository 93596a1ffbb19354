//! The loop that raises groups for pending pods, and takes back an increase that fails.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::group::Resize;
use engine::autoscale::{ErrorInfo, Expander};
use engine::batch::Limits;
use engine::time::after;
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::{Priorities, names};
use machinist::cluster::{Cached, Error, Key, Lookup, Requeue};

use super::decision::Decision;
use super::groups::{Complaint, Fleet, Group};
use super::template::{Known, Prospect};
use super::{Autoscaler, PROBE_EVERY, Uid};
use crate::controllers::scheduling::think;

/// Long enough for an expander to see a burst whole.
const BATCH: Limits = Limits { idle: Duration::from_millis(200), most: Duration::from_secs(2) };
/// While pods wait, for what no watch tells: volumes, DaemonSets, room that other pods have left.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
/// For each round. The group's own event stands for the rest.
const MOST_POD_EVENTS: usize = 200;

/// After a write to a group has failed.
const REST: Duration = Duration::from_secs(15);
/// The code of a backoff for a write that the API server refused.
const REFUSED: &str = "cloudProviderError";

/// Losing it costs an estimate where a real Node was known, or a node that tight packing would have saved.
#[derive(Default)]
pub struct Memory {
    /// By the deployment's uid.
    pub known: HashMap<Uid, Known>,
    /// For each group, the pods that were planned for each of its upcoming nodes, the newest last.
    pub seats: HashMap<Uid, Vec<Vec<Uid>>>,
    pub complaints: Vec<Complaint>,
    pub has_run: bool,
}

impl Autoscaler {
    pub(super) async fn grow(self: Arc<Self>) -> Result<Requeue, Error> {
        let (_timer, fleet) = (self.metrics.time("scaleUp"), self.fleet());
        let corrected = join_all(fleet.groups.iter().map(|group| self.correct(group))).await;
        if corrected.into_iter().collect::<Result<Vec<_>, _>>()?.contains(&true) {
            return Ok(Requeue::NOW);
        }
        let unbound = self.scheduling.target.pods.find(&Lookup::Unbound);
        if let Some(until) = self.arrivals.wait(BATCH, &unbound) {
            return Ok(Requeue::At(until));
        }
        let (prospects, now) = (self.prospects(&fleet).await, fleet.now);
        let priorities = self.priorities(&fleet, &prospects);
        if let Some(until) =
            prospects.iter().filter_map(|prospect| prospect.fetching).filter(|&until| now < until).min()
        {
            return Ok(Requeue::At(until));
        }

        let waiting = unbound.iter().filter(|pod| pod.is_unschedulable()).collect_vec();
        self.metrics.pending(waiting.len());
        let mut moments = waiting.iter().map(|pod| self.ripens(pod)).chain(fleet.counts.changes_at).collect_vec();
        moments.retain(|&moment| now < moment);
        moments.push(after(now, if waiting.is_empty() { PROBE_EVERY } else { LOOK_AGAIN }));
        if !std::mem::replace(&mut self.growth.lock().has_run, true) {
            self.status_queue.trigger(&Key::all());
        }
        if waiting.is_empty() {
            self.scheduling.pass_on(HashSet::new());
            self.notices.tell([]);
        } else {
            moments.extend(self.serve(fleet, prospects, priorities).await?);
        }
        Ok(Requeue::earliest(moments))
    }

    /// Whether it needed a write, so that the groups have to be read anew.
    async fn correct(&self, group: &Group) -> Result<bool, Error> {
        let Some(resize) = group.view().correction(self.settings.backoff).filter(|_| group.is_scalable()) else {
            return Ok(false);
        };
        if resize.target > group.target {
            return self.raise(group, &resize).await.map(|_| true);
        }
        if !self.write(group, &resize).await? {
            return Ok(true);
        }
        if let Some(backoff) = resize.ledger.backoff.as_ref().filter(|_| resize.ledger.backoff != group.ledger.backoff)
        {
            let ErrorInfo { code, message } = &backoff.fault;
            self.metrics.failed_scale_up(code);
            if code == ErrorInfo::TIMEOUT {
                self.announce("Warning", "ScaleUpTimedOut", message);
            } else {
                self.announce(
                    "Warning",
                    "ScaleUpFailed",
                    &format!("Failed adding nodes to group {}: {code}: {message}", group.name),
                );
            }
        }
        for machine in resize.dismissed.iter().map(|&index| &group.deployment.machines[index].key.name) {
            self.metrics.unregistered_removed.inc();
            self.announce("Normal", "DeleteUnregistered", &format!("Removed unregistered node {machine}"));
        }
        Ok(true)
    }

    /// Whether it worked.
    async fn raise(&self, group: &Group, resize: &Resize) -> Result<bool, Error> {
        let (name, from, to, max) = (&group.name, group.target, resize.target, group.sizes.max);
        let has_worked = self.write(group, resize).await?;
        if has_worked {
            self.metrics.scaled_up.inc_by((to - from).into());
            self.announce(
                "Normal",
                "ScaledUpGroup",
                &format!("Scale-up: group {name} size set to {to} instead of {from} (max: {max})"),
            );
        }
        Ok(has_worked)
    }

    /// Whether it worked. If not, the group rests so that its pods go elsewhere. One that refuses is backed off too.
    async fn write(&self, group: &Group, resize: &Resize) -> Result<bool, Error> {
        let error = match group.resize(resize).await {
            Err(error) if !error.is_conflict() => error,
            outcome => return outcome.map(|()| true),
        };
        let (now, mut ledger) = (Timestamp::now(), group.ledger.clone());
        if error.is_permanent() && ledger.backing_off(now).is_none() {
            ledger.fail(ErrorInfo::new(REFUSED, &error.to_string()), self.settings.backoff, now);
            let backoff = ledger.backoff.clone();
            if group.resize(&Resize { target: group.target, dismissed: Vec::new(), ledger }).await.is_err() {
                self.groups.lock().backoffs.extend(backoff.map(|backoff| (group.uid().clone(), backoff)));
            }
        }
        self.groups.lock().unwritable.insert(group.uid().clone(), after(now, REST));
        self.metrics.failed_scale_up("apiCallError");
        self.announce("Warning", "FailedToScaleUpGroup", &format!("Scale-up failed for group {}: {error}", group.name));
        self.wake();
        Ok(false)
    }

    /// One for each group. It also notes what is wrong with them, and with the `prospects`.
    pub(super) fn priorities(&self, fleet: &Fleet, prospects: &[Prospect]) -> Vec<Option<i64>> {
        let key = self.settings.status.sibling(names::PRIORITIES);
        let mut complaints = prospects.iter().filter_map(|prospect| prospect.complaint.clone()).collect_vec();
        let mut priorities = vec![None; fleet.groups.len()];
        if self.settings.up.expanders.contains(&Expander::Priority) {
            let map = self.config_maps.get(&key);
            let read = map.as_ref().map(|map| Priorities::parse(map.priorities.as_deref()));
            if let Some(Ok(read)) = &read {
                priorities = fleet.groups.iter().map(|group| read.of(&group.name)).collect();
            }
            let unmatched = fleet.groups.iter().zip(&priorities).filter(|(_, priority)| priority.is_none());
            let unmatched = unmatched.map(|(group, _)| &group.name).join(", ");
            let problem = match read {
                None => Some(("PriorityConfigMapInvalid", "it does not exist".into())),
                Some(Err(invalid)) => Some(("PriorityConfigMapInvalid", invalid.to_string())),
                Some(Ok(_)) if unmatched.is_empty() => None,
                Some(Ok(_)) if priorities.iter().all(Option::is_none) => {
                    Some(("PriorityConfigMapNoGroupMatched", "it matches no group".into()))
                }
                Some(Ok(_)) => Some(("PriorityConfigMapNotMatchedGroup", format!("it does not match {unmatched}"))),
            };
            let about = map.map(|map| map.reference());
            complaints.extend(problem.map(|(reason, problem)| Complaint {
                about,
                reason,
                message: format!("ConfigMap {key}: {problem}"),
            }));
        }
        if std::mem::replace(&mut self.growth.lock().complaints, complaints.clone()) != complaints {
            self.status_queue.trigger(&Key::all());
        }
        priorities
    }

    /// Returns when to look again, if that is soon.
    async fn serve(
        self: &Arc<Self>,
        fleet: Fleet,
        prospects: Vec<Prospect>,
        priorities: Vec<Option<i64>>,
    ) -> Result<Option<Timestamp>, Error> {
        let (_alone, this) = (self.scheduling.launching.lock().await, self.clone());
        let (decision, fleet) = think(move || (this.decide(&fleet, &prospects, &priorities), fleet)).await?;
        let Decision { snapshot, outcome, groups } = &decision;
        if self.scheduling.pass_on(self.declined(&decision)) {
            self.karpenter.as_ref().inspect(|karpenter| karpenter.wake_planner());
        }

        let raised = groups.iter().zip(&outcome.increases).enumerate().filter(|(_, (_, increase))| **increase > 0);
        let raised = raised.map(|(pool, (&group, &increase))| (pool, &fleet.groups[group], increase)).collect_vec();
        let outcomes = join_all(
            raised.iter().map(async |(_, group, increase)| self.raise(group, &group.view().increased(*increase)).await),
        )
        .await;
        for (&(pool, group, increase), _) in
            raised.iter().zip(&outcomes).filter(|(_, outcome)| matches!(outcome, Ok(true)))
        {
            let (from, max) = (group.target, group.sizes.max);
            let message =
                format!("pod triggered scale-up: [{{{} {from}->{} (max: {max})}}]", group.name, from + increase);
            let pods =
                outcome.plan.launches.iter().filter(|launch| launch.pool == pool).flat_map(|launch| &launch.pods);
            for &pod in pods.take(MOST_POD_EVENTS / raised.len()) {
                self.events.record(snapshot.cast[pod].reference(), "Normal", "TriggeredScaleUp", &message);
            }
        }
        let all_told = self.explain(&decision, fleet.groups.len());
        outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok((!all_told).then(|| after(Timestamp::now(), Duration::from_secs(1))))
    }
}
