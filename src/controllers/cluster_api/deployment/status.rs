//! A deployment's counts, phase and conditions.

use std::time::Duration;

use engine::rollout::progress::{Observed, Progress, State, Tally};
use engine::rollout::sizes::{Sizes, Wait};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{Condition, DeploymentSpec, DeploymentStatus, READY, Severity, names};
use machinist::cluster::{Error, Requeue};

use super::Deployment;
use crate::controllers::cluster_api::Management;
use crate::controllers::cluster_api::family::Family;
use crate::controllers::cluster_api::machine::conditions;
use crate::controllers::cluster_api::set::{Failure, MACHINES_CREATED};
use crate::controllers::family::progress::{self, PROGRESSING};

const AVAILABLE: &str = "Available";
const SET_READY: &str = "MachineSetReady";
const REPLICA_FAILURE: &str = "ReplicaFailure";

/// What a pass has to say, beside the counts.
#[derive(Default)]
pub struct Report {
    /// The plan that was carried out, if one was.
    pub sizes: Option<Sizes>,
    pub planned: Timestamp,
    pub set_created: bool,
    pub unreachable: bool,
    pub failure: Option<Failure>,
}

impl From<Failure> for Report {
    fn from(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

impl Management {
    /// Only the deadline's clock is stopped. The counts stay as they were.
    pub(super) async fn report_pause(&self, deployment: &Deployment) -> Result<Requeue, Error> {
        let mut status = deployment.status.clone();
        if recorded_progress(&status).is_some_and(|progress| progress.due(Some(Duration::MAX)).is_some()) {
            status.conditions.set(progressing(Progress { state: State::Paused, since: Timestamp::now() }, "", None));
        }
        self.families.deployments.set_status(deployment, &status).await.map(|_| Requeue::OnChange)
    }

    pub(super) async fn report_deployment(&self, deployment: &Deployment, report: Report) -> Result<Requeue, Error> {
        let (now, family, before) = (Timestamp::now(), self.family(deployment), &deployment.status);
        let (mut status, new_revision) = (counts(deployment, &family), family.new_revision(deployment));
        let current = family.current.as_ref().map(|current| &current.set);
        let mut moments: Vec<Timestamp> = family.all().filter_map(|survey| survey.ripens).collect();

        if let (Ok(spec), Some(sizes)) = (&deployment.spec, &report.sizes) {
            let seconds = spec.progress_deadline_seconds.unwrap_or(DeploymentSpec::DEADLINE);
            let seen = Observed {
                paused: spec.is_paused(),
                complete: sizes.wait.is_none(),
                set_created: report.set_created,
                revision_changed: new_revision.is_some(),
                before: tally(before),
                now: tally(&status),
                timeout: Some(Duration::from_secs(seconds.into())),
            };
            // The user takes as long as they like, and the clock starts when they have deleted a machine.
            let waits_for_user = matches!(sizes.wait, Some(Wait::Deletions(_)));
            let progress = Progress::next(
                recorded_progress(before),
                &Observed { paused: seen.paused || waits_for_user, ..seen },
                now,
            );
            let mut condition =
                progressing(progress, current.map(|set| set.name()).unwrap_or_default(), sizes.wait.as_ref());
            if let (true, Some(wait)) = (waits_for_user, &sizes.wait) {
                condition.message = Some(format!("The strategy is OnDelete: {wait}."));
            }
            status.conditions.set(condition);
            moments.extend(progress.due(seen.timeout));
            moments.extend(spec.rollout_after.as_ref().map(|time| time.0).filter(|&time| time > report.planned));
        }
        if let Some(bounds) = deployment.spec.as_ref().ok().and_then(DeploymentSpec::bounds) {
            status.phase = Some(phase(&status, bounds.replicas, report.unreachable).into());
            status.conditions.set(availability(bounds.healthy, status.available_replicas));
        }
        let waiting = || Condition::fails(SET_READY, Severity::Info, "WaitingForMachineSet", "");
        let set_ready = current.and_then(|set| set.status.conditions.get(READY));
        status.conditions.set(set_ready.map_or_else(waiting, |ready| ready.renamed(SET_READY)));
        let retry = report.failure.as_ref().is_some_and(|failure| !failure.needs_an_edit() && !report.unreachable);
        let own = report.failure.map(|Failure { reason, message }| (reason.to_owned(), message));
        let failure = own.or_else(|| failure_below(&family));
        status.conditions.put(
            REPLICA_FAILURE,
            failure.map(|(reason, message)| Condition::new(REPLICA_FAILURE, "True", &reason, &message)),
        );
        status.conditions.summarise(&[AVAILABLE]);

        let written = self.families.deployments.set_status(deployment, &status).await?;
        for (kind, bad) in [(REPLICA_FAILURE, "True"), (PROGRESSING, "False")] {
            let [before, now] =
                [before, &status].map(|status| status.conditions.get(kind).filter(|found| found.status == bad));
            self.families.warn_if_new(
                deployment,
                before.map(Condition::reason_and_message),
                now.map(Condition::reason_and_message),
            );
        }
        // Last, so that a pass cut short still sees next time that a rollout has begun.
        if new_revision.is_some() {
            self.families.deployments.annotate(&written, names::REVISION, new_revision).await?;
        }
        Ok(if retry { Requeue::Backoff } else { Requeue::earliest(moments) })
    }
}

fn counts(deployment: &Deployment, family: &Family) -> DeploymentStatus {
    let (available, spec) = (family.sum(|set| set.counts.available), deployment.spec.as_ref().ok());
    let updated = family.current.as_ref().map_or(0, |current| current.view.counts.total);
    DeploymentStatus {
        observed_generation: deployment.generation,
        selector: spec.map(|spec| spec.selector.to_string()).filter(|selector| !selector.is_empty()),
        replicas: family.sum(|set| set.counts.total),
        updated_replicas: spec.map_or(deployment.status.updated_replicas, |_| updated),
        ready_replicas: family.sum(|set| set.counts.ready),
        available_replicas: available,
        unavailable_replicas: family.sum(|set| set.replicas).saturating_sub(available),
        ..deployment.status.clone()
    }
}

fn tally(status: &DeploymentStatus) -> Tally {
    Tally::of(status.replicas, status.updated_replicas, status.ready_replicas, status.available_replicas)
}

fn phase(status: &DeploymentStatus, replicas: u32, unreachable: bool) -> &'static str {
    let state = recorded_progress(status).map(|progress| progress.state);
    let rolling = status.updated_replicas < status.replicas && state != Some(State::Paused);
    match state {
        _ if unreachable => "Unknown",
        Some(State::Overdue) => "Failed",
        _ if status.replicas > replicas
            && (replicas == 0
                || status.updated_replicas == status.replicas
                || state == Some(State::Paused) && status.updated_replicas == 0) =>
        {
            "ScalingDown"
        }
        _ if rolling || status.ready_replicas < replicas => "ScalingUp",
        _ => "Running",
    }
}

fn availability(needed: u32, available: u32) -> Condition {
    if available >= needed {
        return Condition::holds(AVAILABLE);
    }
    let message = format!("Minimum availability requires {needed} replicas, current {available} available");
    Condition::fails(AVAILABLE, Severity::Warning, "WaitingForAvailableMachines", &message)
}

/// Its time is that of the last progress.
pub fn recorded_progress(status: &DeploymentStatus) -> Option<Progress> {
    let recorded = status.conditions.get(PROGRESSING)?;
    Some(Progress { state: progress::read(recorded.reason_and_message().0)?, since: recorded.since()? })
}

fn progressing(Progress { state, since }: Progress, set: &str, wait: Option<&Wait>) -> Condition {
    let (status, reason, message) = progress::spell(state, set, wait);
    let severity = (state == State::Overdue).then(|| format!("{:?}", Severity::Error));
    Condition {
        severity,
        last_transition_time: Some(Time(since)),
        ..Condition::new(PROGRESSING, status, reason, &message)
    }
}

/// The reason and the message of the first set or Machine that cannot get on.
fn failure_below(family: &Family) -> Option<(String, String)> {
    let mut of_sets = family.all().filter_map(|survey| {
        let (reason, message) =
            survey.set.status.conditions.get(MACHINES_CREATED).filter(|found| found.is_bad())?.reason_and_message();
        Some((reason.into(), format!("MachineSet {}: {message}", survey.set.name())))
    });
    let mut of_machines = family.all().flat_map(|survey| &survey.machines).filter_map(|(machine, _)| {
        let (reason, message) = conditions::failure(&machine.status)?;
        Some((reason.into(), format!("Machine {}: {message}", machine.name())))
    });
    of_sets.next().or_else(|| of_machines.next())
}
