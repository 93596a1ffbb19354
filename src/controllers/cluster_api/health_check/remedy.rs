//! Acting on a check's findings.

use std::time::Duration;

use engine::Reason;
use engine::health_check::Symptom;
use engine::lifecycle::Trouble;
use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::Invalid;
use machinist::api::cluster_api::{CheckSpec, Condition, Machine, Reference, Severity};
use machinist::cluster::{Error, External, Requeue, Stored};

use super::examine::{Case, Round};
use super::turns::Turns;
use super::{Check, Checks};
use crate::controllers::cluster_api::machine::blueprint;
use crate::controllers::cluster_api::machine::conditions::{self, HEALTH_CHECK, OWNER_REMEDIATED};
use crate::controllers::cluster_api::metadata::Marks;

/// How soon a machine that waits for its turn, or for its driver, is looked at again.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// What is to be reported, or else only retried.
type Setback = Result<Trouble, Error>;

fn setback(error: Error) -> Setback {
    if error.is_permanent() { Ok(error.into()) } else { Err(error) }
}

fn reason(symptom: &Symptom) -> &'static str {
    match symptom {
        Symptom::Requested => "HasRemediateMachineAnnotation",
        Symptom::Failure => "MachineHasFailure",
        Symptom::NodeLost => "NodeNotFound",
        Symptom::NoNode => "NodeStartupTimeout",
        Symptom::Condition { .. } => "UnhealthyNode",
    }
}

impl Checks {
    pub(super) async fn remedy(&self, check: &Check, spec: &CheckSpec, round: &Round) -> Result<Requeue, Setback> {
        let mut cases: Vec<&Case> = round.cases.iter().filter(|case| !case.is_left_alone()).collect();
        cases.sort_by_key(|case| {
            (case.fatal(round.now) != Some(&Symptom::Requested), std::cmp::Reverse(case.machine.created))
        });
        let mut moments: Vec<Timestamp> =
            cases.iter().filter_map(|case| Some(case.finding.as_ref()?.1)).filter(|&due| due > round.now).collect();
        let (mut turns, mut refusal) = (Turns::new(&self.management, spec, round), None);
        for case in cases {
            match self.treat(check, spec, round, case, &mut turns).await {
                Ok(waits) => moments.extend(waits.then(|| after(round.now, LOOK_AGAIN))),
                // One machine that may not be written must not stop the others.
                Err(Ok(trouble)) => refusal = refusal.or(Some(trouble)),
                Err(passing) => return Err(passing),
            }
        }
        refusal.map_or(Ok(Requeue::earliest(moments)), |trouble| Err(Ok(trouble)))
    }

    /// Whether it waits for its turn, or for its driver.
    async fn treat(
        &self,
        check: &Check,
        spec: &CheckSpec,
        round: &Round,
        case: &Case,
        turns: &mut Turns<'_>,
    ) -> Result<bool, Setback> {
        let (machine, mut status) = (&case.machine, case.machine.status.clone());
        let verdict = status.conditions.get(HEALTH_CHECK).filter(|verdict| verdict.status == "False");
        let (was_unhealthy, is_anothers) =
            (verdict.is_some(), verdict.is_some_and(|verdict| self.is_anothers(check, verdict)));
        let (mut waits, mut to_request) = (false, None);
        match case.fatal(round.now) {
            Some(symptom) => {
                let message = format!("MachineHealthCheck {}: {symptom}", check.name());
                if !is_anothers {
                    status.conditions.set(Condition::fails(HEALTH_CHECK, Severity::Warning, reason(symptom), &message));
                }
                match &spec.remediation_template {
                    _ if round.stop.is_some() || !case.is_open() => {}
                    Some(template) => to_request = round.confirmed.then_some(template),
                    None if round.confirmed && self.can_be_replaced(machine).await && turns.allow(machine) => {
                        status.conditions.set(Condition::fails(
                            OWNER_REMEDIATED,
                            Severity::Warning,
                            "WaitingForRemediation",
                            "",
                        ));
                        self.management.context.events.warning(machine, "MachineMarkedUnhealthy", &message);
                    }
                    None => waits = true,
                }
            }
            None if case.is_healthy() && !is_anothers => {
                if let (Some(template), true) = (&spec.remediation_template, was_unhealthy) {
                    self.withdraw_remediation(template, machine).await.map_err(setback)?;
                }
                status.conditions.set(Condition::holds(HEALTH_CHECK));
                status.conditions.remove(OWNER_REMEDIATED);
            }
            None => return Ok(false),
        }
        conditions::summarise(&mut status);
        self.management.families.machines.set_status(machine, &status).await.map_err(setback)?;
        // The verdict comes first: only where one is stored is a request withdrawn again.
        if let Some(template) = to_request {
            self.request_remediation(spec, template, machine).await?;
        }
        Ok(waits)
    }

    /// Two checks may watch one machine, and must not undo each other's verdicts.
    fn is_anothers(&self, check: &Check, verdict: &Condition) -> bool {
        let author =
            verdict.reason_and_message().1.strip_prefix("MachineHealthCheck ").and_then(|rest| rest.split_once(':'));
        author.is_some_and(|(name, _)| name != check.name() && self.cache.get(&check.key().sibling(name)).is_some())
    }

    /// No machine is given up while its driver is down.
    async fn can_be_replaced(&self, machine: &Stored<Machine>) -> bool {
        let Some(blueprint) = blueprint(machine) else { return true };
        self.management.context.classes.check(&machine.key().sibling(&blueprint.class)).await.is_ok()
    }

    /// Whether the round would ask for an external remediation.
    pub(super) async fn lacks_a_request(&self, spec: &CheckSpec, round: &Round) -> bool {
        let (Some(template), None) = (&spec.remediation_template, &round.stop) else { return false };
        for case in round.cases.iter().filter(|case| case.fatal(round.now).is_some() && case.is_open()) {
            if !matches!(self.request_for(template, &case.machine).await, Ok(Some(_))) {
                return true;
            }
        }
        false
    }

    async fn request_for(&self, template: &Reference, machine: &Stored<Machine>) -> Result<Option<External>, Error> {
        let request =
            Reference { kind: template.cloned_kind().into(), name: machine.name().into(), ..template.clone() };
        self.management.externals.get(&machine.key().namespace, &request).await
    }

    async fn request_remediation(
        &self,
        spec: &CheckSpec,
        template: &Reference,
        machine: &Stored<Machine>,
    ) -> Result<(), Setback> {
        let (management, cluster) = (&self.management, machine.key().sibling(&spec.cluster_name));
        let invalid = |invalid: Invalid| Ok(Trouble::new(Reason::InvalidSpec, invalid.to_string()));
        template.ensure_within("spec.remediationTemplate", &cluster.namespace).map_err(invalid)?;
        let mould = management.mould("spec.remediationTemplate", &cluster, template).await.map_err(Ok)?;
        if management
            .externals
            .get(&cluster.namespace, &mould.reference(machine.name()))
            .await
            .map_err(setback)?
            .is_some()
        {
            return Ok(());
        }
        let mut marks =
            Marks { owners: vec![OwnerReference { controller: None, ..machine.as_controller() }], ..Marks::default() };
        marks.place(&cluster.name, None);
        management.externals.create(&mould.clone_as(machine.name(), marks), false).await.map_err(setback)
    }

    async fn withdraw_remediation(&self, template: &Reference, machine: &Stored<Machine>) -> Result<(), Error> {
        match self.request_for(template, machine).await? {
            Some(request)
                if Marks::of_external(&request.object.metadata)
                    .owners
                    .iter()
                    .any(|owner| *owner.uid == *machine.id.uid) =>
            {
                self.management.externals.delete(&request).await
            }
            _ => Ok(()),
        }
    }
}
