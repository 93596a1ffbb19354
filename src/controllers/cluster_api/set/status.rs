//! A set's counts and conditions.

use engine::rollout::SetView;
use jiff::Timestamp;
use machinist::api::cluster_api::{Condition, READY, SetStatus, Severity};
use machinist::cluster::Error;

use super::{Failure, Set};
use crate::controllers::cluster_api::Management;
use crate::controllers::cluster_api::family::Survey;

pub const MACHINES_CREATED: &str = "MachinesCreated";
const RESIZED: &str = "Resized";
const MACHINES_READY: &str = "MachinesReady";

impl Management {
    pub(super) async fn report_set(&self, set: &Set, failure: Option<Failure>) -> Result<(), Error> {
        let (survey, spec) = (self.survey(set, Timestamp::now()), set.spec.as_ref().ok());
        let counts = survey.view.counts;
        let mut status = SetStatus {
            observed_generation: set.generation,
            selector: spec.map(|spec| spec.selector.to_string()).filter(|selector| !selector.is_empty()),
            replicas: counts.total,
            fully_labeled_replicas: spec.map_or(counts.total, |spec| survey.labelled(&spec.template.metadata.labels)),
            ready_replicas: counts.ready,
            available_replicas: counts.available,
            ..set.status.clone()
        };
        let fails = |Failure { reason, message }| Condition::fails(MACHINES_CREATED, Severity::Error, reason, &message);
        status.conditions.set(failure.map_or(Condition::holds(MACHINES_CREATED), fails));
        status.conditions.set(resized(survey.view, status.conditions.get(RESIZED)));
        status.conditions.put(MACHINES_READY, machines_ready(&survey));
        status.conditions.summarise(&[MACHINES_CREATED, RESIZED, MACHINES_READY]);

        self.families.sets.set_status(set, &status).await?;
        let [before, now] =
            [&set.status, &status].map(|status| status.conditions.get(MACHINES_CREATED).filter(|found| found.is_bad()));
        self.families.warn_if_new(
            set,
            before.map(Condition::reason_and_message),
            now.map(Condition::reason_and_message),
        );
        Ok(())
    }
}

/// Once it is True, a machine that stops being ready does not make it False.
fn resized(SetView { replicas, counts }: SetView, before: Option<&Condition>) -> Condition {
    let was_resized = before.is_some_and(|before| before.status == "True");
    if counts.total > replicas {
        Condition::fails(
            RESIZED,
            Severity::Warning,
            "ScalingDown",
            &format!("Scaling down MachineSet to {replicas} replicas"),
        )
    } else if counts.total < replicas || (counts.ready < replicas && !was_resized) {
        Condition::fails(
            RESIZED,
            Severity::Warning,
            "ScalingUp",
            &format!("Scaling up MachineSet to {replicas} replicas"),
        )
    } else {
        Condition::holds(RESIZED)
    }
}

fn machines_ready(survey: &Survey) -> Option<Condition> {
    let all = || {
        survey.machines.iter().filter_map(|(machine, _)| Some((machine.name(), machine.status.conditions.get(READY)?)))
    };
    let (name, worst) = all().min_by_key(|(_, ready)| ready.rank())?;
    if worst.status == "True" {
        return Some(Condition::holds(MACHINES_READY));
    }
    let done = all().filter(|(_, ready)| ready.status == "True").count();
    let (reason, message) = (
        format!("{} @ Machine/{name}", worst.reason_and_message().0),
        format!("{done} of {} completed", survey.machines.len()),
    );
    Some(Condition {
        severity: worst.severity.clone(),
        ..Condition::new(MACHINES_READY, &worst.status, &reason, &message)
    })
}
