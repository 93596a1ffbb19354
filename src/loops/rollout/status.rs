//! Reporting how a deployment's rollout stands.

use engine::rollout::progress::{Observed, Progress};
use engine::rollout::sizes::{Sizes, Wait};
use jiff::Timestamp;
use machinist::cluster::{Error, Requeue};

use super::{Rollout, RolloutLoop, observe};
use crate::fleet::deployment::{DeploymentReport, Failure, Operation, StatusCounts};

/// What a reconcile of a deployment has done.
#[derive(Default)]
pub struct Outcome {
    /// The plan that was carried out, if one was.
    pub sizes: Option<Sizes>,
    pub set_created: bool,
    pub is_unreachable: bool,
    pub failure: Option<Failure>,
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

/// The `rollout` is as it was observed after the reconcile's writes.
pub async fn write(
    rollouts: &RolloutLoop,
    rollout: &Rollout,
    outcome: Outcome,
    now: Timestamp,
) -> Result<Requeue, Error> {
    let RolloutLoop { api, caches, .. } = rollouts;
    let Rollout { deployment, spec, sets, .. } = rollout;
    let before = deployment.status();
    let available = sets.sum(|set| set.counts.available);
    let counts = StatusCounts {
        replicas: sets.sum(|set| set.counts.total),
        updated: if spec.is_some() {
            rollout.up_to_date().map_or(0, |set| set.counts.total)
        } else {
            before.counts.updated
        },
        ready: sets.sum(|set| set.counts.ready),
        available,
        unavailable: sets.sum(|set| set.replicas).saturating_sub(available),
    };
    let revision_key = caches.kind.annotations.revision;
    let revision = sets.current.as_ref().and_then(|current| current.set.annotation(revision_key));
    let new_revision = revision.filter(|&revision| deployment.annotation(revision_key) != Some(revision));

    let mut moments: Vec<Timestamp> = sets.all().filter_map(|set| set.requeue_at).collect();
    let mut progress = None;
    if let Some((spec, sizes)) = spec.as_ref().zip(outcome.sizes.as_ref()) {
        let observed = Observed {
            // With OnDelete the user takes as long as they like, and the clock starts once they have deleted a machine.
            paused: spec.paused || matches!(sizes.wait, Some(Wait::Deletions(_))),
            complete: sizes.wait.is_none(),
            set_created: outcome.set_created,
            revision_changed: new_revision.is_some(),
            before: before.counts.tally(),
            now: counts.tally(),
            timeout: spec.progress_deadline,
        };
        let next = Progress::next(before.progress, &observed, now);
        moments.extend(next.due(spec.progress_deadline));
        moments.extend(spec.rollout_after.filter(|&time| time > now));
        progress = Some(next);
    }

    let report = DeploymentReport {
        sets,
        counts,
        bounds: rollout.bounds(),
        progress,
        wait: outcome.sizes.as_ref().and_then(|sizes| sizes.wait.as_ref()),
        class_edit: rollout.class_edit.clone(),
        failure: outcome.failure.as_ref(),
        is_unreachable: outcome.is_unreachable,
        keeps_machines: observe::keeps_machines(&**deployment),
    };
    let written =
        deployment.status_update(&report, now).apply(&caches.deployments, deployment, &api.context.events).await?;
    // The revision is written last, so that the reconcile after one that was cut short still sees a rollout begin.
    if new_revision.is_some() {
        caches.deployments.annotate(&written, revision_key, new_revision).await?;
    }

    // An edit mends an invalid spec and a new connection ends an outage, and either of them triggers a reconcile.
    let needs_retry =
        !outcome.is_unreachable && outcome.failure.is_some_and(|failure| failure.operation != Operation::Validate);
    Ok(if needs_retry { Requeue::Backoff } else { Requeue::earliest(moments) })
}
