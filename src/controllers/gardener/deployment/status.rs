//! A deployment's counts and conditions.

use std::time::Duration;

use engine::rollout::progress::{Observed, Progress, State, Tally};
use engine::rollout::sizes::Sizes;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::gardener::{Condition, DeploymentCondition, DeploymentSpec, DeploymentStatus, names};
use machinist::cluster::{Error, Requeue};
use serde_json::json;

use super::{Deployment, Family};
use crate::controllers::family::progress::{self, PROGRESSING};
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::failed_machines;
use crate::controllers::gardener::set::freeze;

const AVAILABLE: &str = "Available";
const PROTECTED: &str = "Protected";

/// What a pass has to say, beside the counts.
#[derive(Default)]
pub struct Report {
    /// The plan that was carried out, if one was.
    pub sizes: Option<Sizes>,
    pub set_created: bool,
    pub set_refused: bool,
    /// It is deleted, and keeps its machines.
    pub kept: bool,
    pub failure: Option<Condition>,
}

impl Report {
    pub fn failure(reason: &str, message: String) -> Self {
        Self { failure: Some(Condition::replica_failure(reason, message)), ..Self::default() }
    }
}

impl Gardener {
    pub(super) async fn report_deployment(&self, deployment: &Deployment, report: Report) -> Result<Requeue, Error> {
        let (now, family, before) = (Timestamp::now(), self.family(deployment), &deployment.status);
        let mut status = counts(deployment, &family);
        let renewing = self.renewing(deployment, &family);
        let edited = match &renewing {
            Some(split) => Some(split.condition(true)),
            None => family.current.as_ref().and_then(|current| self.split(current)).map(|split| split.condition(false)),
        };
        renewing.inspect(|split| status.updated_replicas = split.fresh.view.counts.total);
        put(&mut status, Condition::CLASS_EDITED, edited, None, now);
        let frozen = family
            .all()
            .filter(|survey| freeze::is_frozen(&survey.set))
            .find_map(|survey| freeze::condition(&survey.set));
        put(&mut status, Condition::FROZEN, frozen.cloned(), None, now);
        let new_revision = family.new_revision(deployment);

        let mut due = None;
        if let Ok(spec) = &deployment.spec {
            let available =
                availability(spec, status.available_replicas + status.preserved_failed_replicas.unwrap_or(0));
            put(&mut status, AVAILABLE, Some(available), None, now);
        }
        if let (Ok(spec), Some(sizes)) = (&deployment.spec, &report.sizes) {
            let seen = Observed {
                paused: spec.is_paused(),
                complete: sizes.wait.is_none(),
                set_created: report.set_created,
                revision_changed: new_revision.is_some(),
                before: tally(before),
                now: tally(&status),
                timeout: spec.progress_deadline_seconds.map(|seconds| Duration::from_secs(seconds.into())),
            };
            let progress = Progress::next(recorded_progress(before), &seen, now);
            put(&mut status, PROGRESSING, Some(progressing(progress.state, &family, sizes)), Some(progress.since), now);
            due = progress.due(seen.timeout);
        } else if let (true, Some(failure)) = (report.set_refused, &report.failure) {
            let refused = Condition::new(
                PROGRESSING,
                "False",
                "MachineSetCreateError",
                failure.message.clone().unwrap_or_default(),
            );
            put(&mut status, PROGRESSING, Some(refused), None, now);
        }
        let retry = report.failure.as_ref().is_some_and(|failure| failure.reason.as_deref() != Some("InvalidSpec"));
        let failure = report.failure.or_else(|| failure_of_a_set(&family)).or_else(|| shortage(&status));
        put(&mut status, Condition::REPLICA_FAILURE, failure, None, now);

        let message =
            "The deployment is deleted, and keeps its machines until its machinist/protect annotation is removed.";
        put(
            &mut status,
            PROTECTED,
            report.kept.then(|| Condition::new(PROTECTED, "True", "DeletionHeld", message.into())),
            None,
            now,
        );

        let written = self.deployments.set_status(deployment, &status).await?;
        for kind in [Condition::REPLICA_FAILURE, PROTECTED, PROGRESSING] {
            let bad = |status| {
                find(status, kind)
                    .map(|found| &found.condition)
                    .filter(|found| (found.status == "False") == (kind == PROGRESSING))
            };
            self.families.warn_if_new(
                deployment,
                bad(before).and_then(Condition::reason_and_message),
                bad(&status).and_then(Condition::reason_and_message),
            );
        }
        // Last, so that a pass cut short still sees next time that a rollout has begun.
        if let Some(revision) = new_revision {
            self.deployments.patch(&written, json!({"metadata": {"annotations": {names::REVISION: revision}}})).await?;
        }

        let moments = family.all().filter_map(|survey| survey.ripens).chain(due);
        Ok(if retry { Requeue::Backoff } else { Requeue::earliest(moments) })
    }
}

fn counts(deployment: &Deployment, family: &Family) -> DeploymentStatus {
    let available = family.sum(|set| set.counts.available);
    let updated = family.current.as_ref().map_or(0, |current| current.view.counts.total);
    DeploymentStatus {
        observed_generation: deployment.generation,
        replicas: family.sum(|set| set.counts.total),
        updated_replicas: if deployment.spec.is_ok() { updated } else { deployment.status.updated_replicas },
        ready_replicas: family.sum(|set| set.counts.ready),
        available_replicas: available,
        unavailable_replicas: family.sum(|set| set.replicas).saturating_sub(available),
        preserved_failed_replicas: Some(family.sum(|set| set.counts.preserved)).filter(|&count| count > 0),
        failed_machines: failed_machines(family.all()),
        ..deployment.status.clone()
    }
}

fn tally(status: &DeploymentStatus) -> Tally {
    Tally::of(status.replicas, status.updated_replicas, status.ready_replicas, status.available_replicas)
}

fn availability(spec: &DeploymentSpec, available: u32) -> Condition {
    if available >= spec.bounds().healthy {
        Condition::new(AVAILABLE, "True", "MinimumReplicasAvailable", "Deployment has minimum availability.".into())
    } else {
        let message = format!("Deployment needs {} available machines.", spec.bounds().healthy);
        Condition::new(AVAILABLE, "False", "MinimumReplicasUnavailable", message)
    }
}

pub fn recorded_progress(status: &DeploymentStatus) -> Option<Progress> {
    let recorded = find(status, PROGRESSING)?;
    let state = progress::read(recorded.condition.reason.as_deref()?)?;
    Some(Progress { state, since: recorded.last_update_time.as_ref()?.0 })
}

fn progressing(state: State, family: &Family, sizes: &Sizes) -> Condition {
    let set = family.current.as_ref().map(|current| current.set.name()).unwrap_or_default();
    let (status, reason, message) = progress::spell(state, set, sizes.wait.as_ref());
    Condition::new(PROGRESSING, status, reason, message)
}

fn failure_of_a_set(family: &Family) -> Option<Condition> {
    let mut conditions = family.all().flat_map(|survey| &survey.set.status.conditions);
    conditions.find(|condition| condition.r#type == Condition::REPLICA_FAILURE).cloned()
}

/// No check of the class can foresee that the cloud is out of capacity or quota.
fn shortage(status: &DeploymentStatus) -> Option<Condition> {
    let mut operations = status.failed_machines.iter().filter_map(|machine| machine.last_operation.as_ref());
    let refused = operations.find(|operation| operation.error_code.as_deref() == Some(names::EXHAUSTED))?;
    Some(Condition::replica_failure("FailedCreate", refused.description.clone()?))
}

fn find<'a>(status: &'a DeploymentStatus, kind: &str) -> Option<&'a DeploymentCondition> {
    status.conditions.iter().find(|found| found.condition.r#type == kind)
}

/// Sets or removes a condition in its place. Unless `updated` is given, its time moves only with its reason.
fn put(
    status: &mut DeploymentStatus,
    kind: &str,
    condition: Option<Condition>,
    updated: Option<Timestamp>,
    now: Timestamp,
) {
    let place = status.conditions.iter().position(|found| found.condition.r#type == kind);
    let old = place.map(|place| status.conditions.remove(place));
    let Some(condition) = condition else { return };
    let unchanged = old.as_ref().filter(|old| old.condition.reason == condition.reason);
    let last_update_time =
        updated.map(Time).or_else(|| unchanged.map_or(Some(Time(now)), |old| old.last_update_time.clone()));
    let condition = condition.dated(old.as_ref().map(|old| &old.condition), now);
    status
        .conditions
        .insert(place.unwrap_or(status.conditions.len()), DeploymentCondition { condition, last_update_time });
}
