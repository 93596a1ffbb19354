//! Storing a health check's verdicts, and giving up as many of its unhealthy machines as their pools can spare.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use engine::heal;
use engine::health_check::Symptom;
use engine::time::after;
use itertools::Itertools;
use machinist::api::names::UNHEALTHY_BY;
use machinist::cluster::{Error, Key, Requeue};

use super::HealthLoop;
use super::examine::{Examination, Examined};
use crate::fleet::health::{HealthCheck, HealthCheckSpec, HealthChecked, Peers, Remediator, Verdict};
use crate::fleet::machine::Machine;

/// How soon a machine is examined again that waits for its turn, or for its driver.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Remediation<'a> {
    health: &'a HealthLoop,
    check: &'a dyn HealthCheck,
    spec: &'a HealthCheckSpec<'a>,
    examination: &'a Examination,
    /// The machines whose timeout has run out.
    overdue: HashSet<&'a Key>,
    /// The pools that can spare no machine. They will not get a turn within this reconcile, so they are counted once.
    full_pools: HashSet<Key>,
    has_waiting_machine: bool,
}

impl<'a> Remediation<'a> {
    pub fn new(
        health: &'a HealthLoop,
        check: &'a dyn HealthCheck,
        spec: &'a HealthCheckSpec<'a>,
        examination: &'a Examination,
    ) -> Self {
        let overdue =
            examination.machines.iter().filter(|examined| examined.overdue_symptom(examination.now).is_some());
        let overdue = overdue.map(|examined| examined.machine.key()).collect();
        Self { health, check, spec, examination, overdue, full_pools: HashSet::new(), has_waiting_machine: false }
    }

    /// Whether [`Self::apply`] would find a machine newly unhealthy, give one up, or ask for its external remediation.
    pub async fn would_act(mut self) -> bool {
        if self.examination.stop.is_some() {
            return false;
        }
        for examined in &self.examination.machines {
            let machine = &*examined.machine;
            if !self.overdue.contains(machine.key()) {
                continue;
            }
            let is_due = match self.check.external_remediation() {
                _ if machine.health_checked().is_some_and(|checked| !checked.is_found_unhealthy()) => true,
                _ if !examined.may_be_remediated() => false,
                Some(external) => !external.is_requested(machine).await.unwrap_or(false),
                None => self.has_turn(machine),
            };
            if is_due {
                return true;
            }
        }
        false
    }

    pub async fn apply(mut self) -> Result<Requeue, Error> {
        let now = self.examination.now;
        let is_left_alone =
            |examined: &Examined| examined.machine.health_checked().is_none_or(HealthChecked::is_left_alone);
        let mut machines = self.examination.machines.iter().filter(|examined| !is_left_alone(examined)).collect_vec();
        // A machine whose remediation the user has asked for goes first, and then the newest.
        machines.sort_by_key(|examined| {
            (examined.overdue_symptom(now) != Some(&Symptom::Requested), Reverse(examined.machine.created))
        });

        let mut refusal = None;
        for examined in &machines {
            let outcome = match examined.overdue_symptom(now) {
                Some(symptom) => self.mark_unhealthy(examined, symptom).await,
                None if examined.is_healthy() => self.mark_healthy(examined).await,
                None => Ok(()),
            };
            match outcome {
                // One machine that may not be written must not stop the others.
                Err(error) if error.is_permanent() => refusal = refusal.or(Some(error)),
                outcome => outcome?,
            }
        }
        let timeouts =
            machines.iter().filter_map(|examined| Some(examined.finding.as_ref()?.1)).filter(|&due| due > now);
        let retry = self.has_waiting_machine.then(|| after(now, RETRY_INTERVAL));
        refusal.map_or(Ok(Requeue::earliest(timeouts.chain(retry))), Err)
    }

    async fn mark_unhealthy(&mut self, examined: &Examined, symptom: &Symptom) -> Result<(), Error> {
        let api = &self.health.api;
        let mut machine = examined.machine.clone();
        let is_open = self.examination.stop.is_none() && examined.may_be_remediated();
        let may_act = is_open && self.examination.is_confirmed;
        let external = self.check.external_remediation();
        // No machine is given up while its driver could not replace it.
        let remediate = may_act
            && external.is_none()
            && machine.check_driver(&api.context.classes).await.is_ok()
            && self.has_turn(&*machine);
        self.has_waiting_machine |= is_open && external.is_none() && !remediate;

        let message = format!("{} {}: {symptom}", self.check.kind(), self.check.name());
        let mut finding = None;
        if !self.has_verdict_of_another_check(&*machine) {
            machine = api.machines.annotate(&machine, UNHEALTHY_BY, Some(self.check.name())).await?;
            finding = Some((symptom, &*message));
        }
        let by_external = (may_act && external.is_some()).then_some(Remediator::External);
        let verdict =
            Verdict::Unhealthy { finding, remediator: remediate.then_some(Remediator::Owner).or(by_external) };
        let patch = machine.health_checked().and_then(|checked| checked.verdict_patch(&verdict, self.examination.now));
        api.machines.amend_status(&machine, patch).await?;
        if remediate {
            api.context.events.warning(&machine, "MachineMarkedUnhealthy", &message);
        }
        // The request comes after the verdict, since it is withdrawn again only where a verdict is stored.
        match external {
            Some(external) if may_act => external.request(&*machine).await,
            _ => Ok(()),
        }
    }

    async fn mark_healthy(&self, examined: &Examined) -> Result<(), Error> {
        let machines = &self.health.api.machines;
        let machine = &examined.machine;
        let Some(checked) = machine.health_checked().filter(|_| !self.has_verdict_of_another_check(&**machine)) else {
            return Ok(());
        };
        if let Some(external) = self.check.external_remediation().filter(|_| checked.is_found_unhealthy()) {
            external.withdraw(&**machine).await?;
        }
        let machine =
            machines.amend_status(machine, checked.verdict_patch(&Verdict::Healthy, self.examination.now)).await?;
        machines.annotate(&machine, UNHEALTHY_BY, None).await.map(drop)
    }

    /// Two checks may watch one machine, and must not undo each other's verdicts.
    fn has_verdict_of_another_check(&self, machine: &dyn Machine) -> bool {
        let is_another =
            |name: &str| name != self.check.name() && self.health.checks.get(&self.check.key().sibling(name)).is_some();
        machine.health_checked().and_then(HealthChecked::found_unhealthy_by).is_some_and(is_another)
    }

    /// Whether the machine's pool can spare it now.
    fn has_turn(&mut self, machine: &dyn Machine) -> bool {
        let api = &self.health.api;
        // A machine without a pool is a control plane's, and that provider paces itself.
        let Some(pool) = api.pool_key(machine) else { return true };
        let stuck_timeout =
            self.spec.startup_timeout.map_or(api.context.settings.defaults.health_timeout, heal::stuck_timeout);
        let has_turn = !self.full_pools.contains(&pool)
            && Peers::of(api, machine).is_none_or(|peers| {
                peers.has_turn(stuck_timeout, |key| self.overdue.contains(key), self.examination.now)
            });
        if !has_turn {
            self.full_pools.insert(pool);
        }
        has_turn
    }
}
