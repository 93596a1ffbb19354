//! Which of a round's machines may be given up now, so that a pool loses only so many at once.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use engine::heal::{self, Member};
use engine::rollout::Portion;
use engine::time::between;
use machinist::api::cluster_api::{CheckSpec, DeploymentSpec, Machine, MachineSet};
use machinist::cluster::{Key, Stored};

use super::examine::Round;
use crate::controllers::cluster_api::Management;
use crate::controllers::cluster_api::machine::conditions::{self, HEALTH_CHECK, OWNER_REMEDIATED};

pub struct Turns<'a> {
    management: &'a Management,
    spec: &'a CheckSpec,
    round: &'a Round,
    lost: HashSet<&'a Key>,
    /// The sets that were found to have no turn, which they will not get within the round.
    waiting: HashSet<Key>,
}

impl<'a> Turns<'a> {
    pub fn new(management: &'a Management, spec: &'a CheckSpec, round: &'a Round) -> Self {
        let lost = round.cases.iter().filter(|case| case.fatal(round.now).is_some()).map(|case| case.machine.key());
        Self { management, spec, round, lost: lost.collect(), waiting: HashSet::new() }
    }

    /// Whether the round would store a verdict, or give a machine up.
    pub fn are_due(mut self) -> bool {
        let round = self.round;
        let mut lost = round.cases.iter().filter(|case| case.fatal(round.now).is_some());
        round.stop.is_none()
            && lost.any(|case| {
                !case.machine.status.conditions.is(HEALTH_CHECK, "False")
                    || (case.is_open() && self.spec.remediation_template.is_none() && self.allow(&case.machine))
            })
    }

    pub fn allow(&mut self, machine: &Stored<Machine>) -> bool {
        // A control plane's provider paces itself.
        let Some(set) = self.management.families.set_of(machine) else { return true };
        let has_turn = !self.waiting.contains(set.key()) && self.has_turn(&set);
        self.waiting.extend((!has_turn).then(|| set.key().clone()));
        has_turn
    }

    fn has_turn(&self, set: &Stored<MachineSet>) -> bool {
        let (families, round) = (&self.management.families, self.round);
        let (wanted, at_once, peers) = match families.deployment_of(set) {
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
            status if status.phase.as_deref() == Some(conditions::RUNNING) || self.lost.contains(peer.key()) => {
                Member::Joined
            }
            _ => Member::Starting(between(peer.created, round.now)),
        };
        let patience =
            self.spec.startup_timeout().map_or(self.management.context.defaults.health_timeout, heal::patience);
        let members: Vec<Member> = peers.iter().map(member).collect();
        wanted.is_some_and(|wanted| heal::has_turn(wanted, at_once.of(wanted, u64::div_ceil), &members, patience))
    }
}
