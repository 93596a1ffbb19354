//! Acting on a check's findings.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::examine::{Case, Round};
use super::{Check, Checks};
use crate::api::Invalid;
use crate::api::cluster_api::{CheckSpec, Condition, DeploymentSpec, Machine, Reference, Severity, names};
use crate::cluster::{Error, Next, Stored};
use crate::controllers::cluster_api::machine::blueprint;
use crate::controllers::cluster_api::machine::conditions::{self, HEALTH_CHECK, OWNER_REMEDIATED};
use crate::controllers::cluster_api::metadata::Marks;
use crate::engine::heal::{self, Member};
use crate::engine::health_check::Symptom;
use crate::engine::lifecycle::{Cause, Trouble};
use crate::engine::rollout::Portion;
use crate::engine::time::{after, between};

/// How soon a machine that waits for its turn, or for its driver, is looked at again.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

/// What is to be reported, or else only retried.
type Setback = Result<Trouble, Error>;

fn setback(error: Error) -> Setback {
    if error.is_lasting() { Ok(error.into()) } else { Err(error) }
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
    pub(super) async fn remedy(&self, check: &Check, spec: &CheckSpec, round: &Round) -> Result<Next, Setback> {
        let mut cases: Vec<&Case> =
            round.cases.iter().filter(|case| case.machine.annotation(names::PAUSED).is_none()).collect();
        cases.sort_by_key(|case| {
            (case.fatal(round.now) != Some(&Symptom::Requested), std::cmp::Reverse(case.machine.created))
        });
        let signature = format!("MachineHealthCheck {}: ", check.name());
        let mut moments: Vec<Timestamp> =
            cases.iter().filter_map(|case| Some(case.finding.as_ref()?.1)).filter(|&due| due > round.now).collect();

        for case in cases {
            let (machine, mut status) = (&case.machine, case.machine.status.clone());
            let verdict = status.conditions.get(HEALTH_CHECK).filter(|verdict| verdict.status == "False");
            let (was_unhealthy, is_anothers) =
                (verdict.is_some(), verdict.is_some_and(|verdict| self.is_anothers(check, verdict)));
            match case.fatal(round.now) {
                Some(symptom) => {
                    if !is_anothers {
                        let message = format!("{signature}{symptom}");
                        status.conditions.set(Condition::fails(
                            HEALTH_CHECK,
                            Severity::Warning,
                            reason(symptom),
                            &message,
                        ));
                    }
                    match (&spec.remediation_template, round.stop.is_none() && case.is_open()) {
                        (_, false) => {}
                        (Some(template), true) => {
                            // The verdict comes first: only where one is stored is a request withdrawn again.
                            conditions::summarise(&mut status);
                            self.management.families.machines.set_status(machine, &status).await.map_err(setback)?;
                            self.request_remediation(spec, template, machine).await?;
                            continue;
                        }
                        (None, true) if self.has_turn(spec, round, machine) && self.can_be_replaced(machine).await => {
                            status.conditions.set(Condition::fails(
                                OWNER_REMEDIATED,
                                Severity::Warning,
                                "WaitingForRemediation",
                                "",
                            ));
                            self.management.context.events.warning(
                                machine,
                                "MachineMarkedUnhealthy",
                                &format!("{signature}{symptom}"),
                            );
                        }
                        (None, true) => moments.push(after(round.now, LOOK_AGAIN)),
                    }
                }
                None if case.is_healthy() && !is_anothers => {
                    if let (Some(template), true) = (&spec.remediation_template, was_unhealthy) {
                        self.withdraw_remediation(template, machine).await.map_err(setback)?;
                    }
                    status.conditions.set(Condition::holds(HEALTH_CHECK));
                    status.conditions.remove(OWNER_REMEDIATED);
                }
                None => continue,
            }
            conditions::summarise(&mut status);
            self.management.families.machines.set_status(machine, &status).await.map_err(setback)?;
        }
        Ok(Next::earliest(moments))
    }

    /// Two checks may watch one machine, and must not undo each other's verdicts.
    fn is_anothers(&self, check: &Check, verdict: &Condition) -> bool {
        let author = verdict.words().1.strip_prefix("MachineHealthCheck ").and_then(|rest| rest.split_once(':'));
        author.is_some_and(|(name, _)| name != check.name() && self.cache.get(&check.key().sibling(name)).is_some())
    }

    fn has_turn(&self, spec: &CheckSpec, round: &Round, machine: &Stored<Machine>) -> bool {
        let families = &self.management.families;
        // A control plane's provider paces itself.
        let Some(set) = families.set_of(machine) else { return true };
        let (wanted, at_once, peers) = match families.deployment_of(&set) {
            Some(head) => {
                let spec = head.spec.as_ref().ok();
                let at_once = spec.map_or(Portion::Count(0), DeploymentSpec::max_in_flight);
                (spec.and_then(|spec| spec.replicas), at_once, families.machines_of(&head.children()))
            }
            None => (
                set.spec.as_ref().ok().and_then(|spec| spec.replicas),
                Portion::Count(1),
                families.machines.find(&set.children()),
            ),
        };
        let is_lost = |peer: &Stored<Machine>| {
            round.cases.iter().any(|case| case.machine.key() == peer.key() && case.fatal(round.now).is_some())
        };
        let member = |peer: &Arc<Stored<Machine>>| match &peer.status {
            status if peer.deleted => Member::Leaving(between(
                status
                    .last_updated
                    .as_ref()
                    .filter(|_| status.phase.as_deref() == Some(conditions::DELETING))
                    .map_or(round.now, |time| time.0),
                round.now,
            )),
            status if status.conditions.is(OWNER_REMEDIATED, "False") => Member::Leaving(Duration::ZERO),
            status if status.phase.as_deref() == Some(conditions::RUNNING) || is_lost(peer) => Member::Joined,
            _ => Member::Starting(between(peer.created, round.now)),
        };
        // One that never joins must count as stuck for a while before its successor starts afresh.
        let patience =
            spec.startup_timeout().map_or(self.management.context.defaults.health_timeout, |timeout| timeout / 2);
        let members: Vec<Member> = peers.iter().map(member).collect();
        wanted.is_some_and(|wanted| heal::has_turn(wanted, at_once.of(wanted, u64::div_ceil), &members, patience))
    }

    /// No machine is given up while its driver is down.
    async fn can_be_replaced(&self, machine: &Stored<Machine>) -> bool {
        let Some(blueprint) = blueprint(machine) else { return true };
        self.management.context.classes.check(&machine.key().sibling(&blueprint.class)).await.is_ok()
    }

    async fn request_remediation(
        &self,
        spec: &CheckSpec,
        template: &Reference,
        machine: &Stored<Machine>,
    ) -> Result<(), Setback> {
        let (management, cluster) = (&self.management, machine.key().sibling(&spec.cluster_name));
        let invalid = |invalid: Invalid| Ok(Trouble::new(Cause::InvalidMachine, invalid.to_string()));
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
        let request =
            Reference { kind: template.cloned_kind().into(), name: machine.name().into(), ..template.clone() };
        let externals = &self.management.externals;
        match externals.get(&machine.key().namespace, &request).await? {
            Some(request)
                if Marks::of_external(&request.object.metadata)
                    .owners
                    .iter()
                    .any(|owner| *owner.uid == *machine.id.uid) =>
            {
                externals.delete(&request).await
            }
            _ => Ok(()),
        }
    }
}
