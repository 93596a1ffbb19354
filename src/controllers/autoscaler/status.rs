//! The loop that writes the status ConfigMap.

use std::sync::Arc;

use engine::autoscale::group::Activity;
use engine::autoscale::health::Counts;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names;
use machinist::api::autoscaler::status::{self, BackoffInfo, Part, Parts, State, Status};
use machinist::api::condition::clipped;
use machinist::cluster::{Error, Requeue};
use serde_json::json;

use super::groups::{Complaint, Fleet, Group};
use super::{Autoscaler, PROBE_EVERY};

const LONGEST_MESSAGE: usize = 4096;

#[derive(Default)]
pub struct Memory {
    written: Option<Timestamp>,
    /// Those that have had their event.
    complaints: Vec<Complaint>,
    was_unhealthy: bool,
}

impl Autoscaler {
    pub(super) async fn publish(self: Arc<Self>) -> Result<Requeue, Error> {
        let (_timer, mut fleet) = (self.metrics.time("main"), self.fleet());
        let (now, key) = (fleet.now, &self.settings.status);
        let stored = self.config_maps.get(key);
        let before = stored.as_ref().and_then(|map| Status::parse(map.status.as_deref()?));
        let mut status = Status { time: status::time(now), ..Status::default() };
        let has_run = self.growth.lock().has_run && self.shrinkage.lock().probed.is_some();
        let is_first = self.settings.writes_status && before.is_none() && self.published.lock().written.is_none();
        match (has_run, is_first) {
            (_, true) => self.wake(),
            // What the last manager wrote is better than nothing.
            (false, false) => return Ok(Requeue::OnChange),
            (true, false) => {
                fleet.complaints.extend(self.growth.lock().complaints.clone());
                self.describe(&fleet, &mut status);
                self.metrics.observe(&fleet, &status);
                self.complain(&fleet);
            }
        }

        let due = self.published.lock().written.map_or(now, |written| after(written, PROBE_EVERY));
        if !status.follow(before.unwrap_or_default()) && now < due {
            return Ok(Requeue::earliest(fleet.counts.changes_at.into_iter().chain([due])));
        }
        let mut map = json!({"metadata": {"annotations": {names::LAST_UPDATED: status.time}}, "data": {names::STATUS_KEY: status.yaml()}});
        match stored {
            _ if !self.settings.writes_status => {}
            Some(stored) => drop(self.config_maps.patch_any_version(&stored, map).await?),
            None => {
                map["metadata"]["name"] = json!(key.name);
                self.config_maps.create_json(key, &map).await?;
            }
        }
        self.published.lock().written = Some(now);
        Ok(Requeue::earliest(fleet.counts.changes_at.into_iter().chain([after(now, PROBE_EVERY)])))
    }

    fn describe(&self, fleet: &Fleet, status: &mut Status) {
        let (tolerance, memory) = (self.settings.tolerance, self.shrinkage.lock());
        let part = |status| Part { status, last_probe_time: Some(fleet.now), ..Part::default() };
        let health = |is_healthy, counts: Counts| Part {
            node_counts: counts.into(),
            ..part(if is_healthy { State::Healthy } else { State::Unhealthy })
        };
        let scale_down = |candidates| Part {
            candidates,
            last_probe_time: memory.probed,
            ..part(if candidates > 0 { State::CandidatesPresent } else { State::NoCandidates })
        };
        let of_group = |group: &Group| {
            let view = group.view();
            let scale_up = match (view.activity(tolerance), group.ledger.backoff.clone()) {
                (Activity::InProgress, _) => part(State::InProgress),
                (Activity::Unhealthy, _) => part(State::Unhealthy),
                (Activity::Backoff, Some(backoff)) => Part {
                    backoff_info: BackoffInfo { error_code: backoff.fault.code, error_message: backoff.fault.message },
                    ..part(State::Backoff)
                },
                _ => part(State::NoActivity),
            };
            let [cloud_provider_target, min_size, max_size] =
                [group.target, group.sizes.min, group.sizes.max].map(Some);
            Parts {
                name: group.name.clone(),
                health: Part {
                    cloud_provider_target,
                    min_size,
                    max_size,
                    ..health(view.is_healthy(tolerance), view.counts())
                },
                scale_up,
                scale_down: scale_down(memory.candidates.get(group.uid()).copied().unwrap_or(0)),
            }
        };
        status.autoscaler_status = State::Running;
        status.message =
            clipped(&fleet.complaints.iter().map(|each| &each.message).join("; "), LONGEST_MESSAGE).unwrap_or_default();
        status.node_groups = fleet.groups.iter().map(of_group).collect();
        let is_growing = status.node_groups.iter().any(|group| group.scale_up.status == State::InProgress);
        status.cluster_wide = Parts {
            name: String::new(),
            health: health(tolerance.admits_cluster(fleet.counts), fleet.counts),
            scale_up: part(if is_growing { State::InProgress } else { State::NoActivity }),
            scale_down: scale_down(status.node_groups.iter().map(|group| group.scale_down.candidates).sum()),
        };
    }

    /// Each has one event, for as long as it lasts.
    fn complain(&self, fleet: &Fleet) {
        let mut memory = self.published.lock();
        for Complaint { about, reason, message } in
            fleet.complaints.iter().filter(|each| !memory.complaints.contains(each))
        {
            let Some(about) = about.clone() else {
                self.announce("Warning", reason, message);
                continue;
            };
            tracing::warn!(reason, "{message}");
            let events = if about.kind.as_deref() == Some("ConfigMap") { &self.events } else { &self.context.events };
            events.record(about, "Warning", reason, message);
        }
        memory.complaints.clone_from(&fleet.complaints);
        let is_unhealthy = !self.settings.tolerance.admits_cluster(fleet.counts);
        if !std::mem::replace(&mut memory.was_unhealthy, is_unhealthy) && is_unhealthy {
            self.announce("Warning", "ClusterUnhealthy", "Cluster is unhealthy");
        }
    }
}
