//! Each Machine's standing: whether it has a reason to go, and what keeps it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::{DisruptionReason, Facts, Policy};
use engine::keep::Blocker;
use engine::lifecycle::Stage;
use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::Condition;
use machinist::api::karpenter::{Launch, Machine, MachineStatus, Provisioner, ProvisionerSpec, budget};
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use super::drift;
use super::moves::takes_part;
use crate::controllers::machine::MachineKind;
use crate::controllers::provisioner::Provisioning;
use crate::controllers::provisioner::launch::Source;
use crate::controllers::provisioner::setbacks::OfferingId;
use crate::controllers::scheduling::Why;
use crate::controllers::scheduling::catalogue::Lack;

pub const STAYS: &str = "Stays";
/// Its Node takes no new pods, so that it comes free of its Jobs.
pub const CLOSED: &str = "Closed";
const EMPTY: &str = "MachineEmpty";
const EXPIRED: &str = "MachineExpired";
const DRIFTED: &str = "MachineDrifted";

/// Each Provisioner by its name, with what keeps it from launching.
pub type Callers = HashMap<String, (Arc<Stored<Provisioner>>, Option<Lack>)>;

pub struct Standing {
    pub machine: Arc<Stored<Machine>>,
    /// Its index among the sources.
    pub source: usize,
    pub price: u64,
    /// Only if nothing keeps it.
    pub motive: Option<DisruptionReason>,
    /// What does.
    pub why: Option<Why>,
    pub look_again: Option<Timestamp>,
    pub status: MachineStatus,
}

impl Standing {
    pub fn stay(&mut self, (reason, message): Why) {
        self.motive = None;
        self.status.conditions.set(Condition::new(STAYS, "True", reason, &message));
        self.why = Some((reason, message));
    }
}

impl Source {
    /// Today's, if it is still offered.
    pub(super) fn price_of(&self, launch: &Launch) -> u64 {
        let is_same = |other: OfferingId| (&other.zone, &other.capacity_type) == (&launch.zone, &launch.capacity_type);
        let today =
            self.supply.pool.types.iter().enumerate().find(|(_, kind)| kind.name == launch.instance_type).and_then(
                |(index, kind)| {
                    (0..kind.offerings.len())
                        .find(|&offering| is_same(self.supply.offering(index, offering)))
                        .map(|offering| kind.offerings[offering].price)
                },
            );
        today.unwrap_or(launch.price_micros)
    }
}

impl Provisioning {
    fn policy(&self, spec: &ProvisionerSpec) -> Policy {
        let consolidates = spec.consolidation.as_ref().is_some_and(|consolidation| consolidation.enabled == Some(true));
        Policy {
            empty_after: spec.ttl_seconds_after_empty.map(Duration::from_secs),
            expire_after: spec.ttl_seconds_until_expired.map(Duration::from_secs),
            consolidate_after: consolidates.then_some(self.settings.disruption.consolidate_after),
        }
    }

    /// What differs, if the machine is to be replaced for that.
    pub fn drift(&self, provisioner: &Stored<Provisioner>, machine: &Stored<Machine>) -> Option<String> {
        let (wanted, spec) =
            (provisioner.spec.as_ref().ok()?, machine.spec.as_ref().ok().filter(|_| self.settings.disruption.drift)?);
        let class_hash = self.context.classes.hash(&self.class_of(provisioner).ok()?)?;
        drift::of(wanted, &class_hash, spec, &machine.labels, &machine.launch()?).map(|(_, differs)| differs)
    }

    pub(super) fn callers(&self) -> Callers {
        let judged = self.provisioners.all().into_iter().map(|provisioner| {
            let lack = self.bare_supply(&provisioner).err();
            (provisioner.name().into(), (provisioner, lack))
        });
        judged.collect()
    }

    /// The edit that started a move may have been taken back.
    pub(super) fn still_calls_for(
        &self,
        callers: &Callers,
        machine: &Stored<Machine>,
        motive: DisruptionReason,
    ) -> bool {
        let now = Timestamp::now();
        match machine.provisioner().and_then(|name| callers.get(name)) {
            None => false,
            // A new manager is asked again once it knows.
            Some((_, Some(lack))) => matches!(lack, Lack::Fetching(until) if now < *until),
            Some((provisioner, None)) => provisioner.spec.as_ref().is_ok_and(|wanted| {
                let drifted = self.drift(provisioner, machine).is_some();
                self.policy(wanted).still_calls_for(motive, machine.created, drifted, now)
            }),
        }
    }

    /// `None` for one that is not simply in service.
    pub(super) fn standing(
        &self,
        machine: Arc<Stored<Machine>>,
        sources: &[Source],
        index: usize,
        now: Timestamp,
    ) -> Option<Standing> {
        let (source, settings, progress) =
            (&sources[index], self.settings.disruption, Machine::record(&machine).progress);
        let is_busy = machine.deleted || takes_part(&machine);
        let node =
            self.node_of(&machine).filter(|node| !is_busy && progress.stage == Stage::Running && node.is("Ready"))?;
        let (wanted, spec, launch) =
            (source.provisioner.spec.as_ref().ok()?, machine.spec.as_ref().ok()?, machine.launch()?);
        let policy = self.policy(wanted);
        let consolidates = policy.consolidate_after.is_some();
        let drift = drift::of(wanted, &source.supply.catalogue.class_hash, spec, &machine.labels, &launch);
        let quiet_since = progress.clock_start(now).max(self.disruptor.last_pod_event(node.name()));
        let is_empty = policy.empty_after.is_some() && self.target.workload_of(&node).is_empty();
        let stored = machine.status.conditions.get(EMPTY).and_then(Condition::since);
        let empty_since =
            is_empty.then(|| stored.filter(|since| since.as_second() >= quiet_since.as_second()).unwrap_or(now));
        let judged = policy.judge(
            Facts { created: machine.created, quiet_since, empty_since, drifted: drift.is_some() && settings.drift },
            now,
        );

        let mut status = machine.status.clone();
        let warning = |kind, (reason, message): Why| Condition {
            severity: Some("Warning".into()),
            ..Condition::new(kind, "True", reason, &message)
        };
        let plain = |kind| warning(kind, ("", String::new()));
        status
            .conditions
            .put(EMPTY, empty_since.map(|since| Condition { last_transition_time: Some(Time(since)), ..plain(EMPTY) }));
        status.conditions.put(EXPIRED, (judged.motive == Some(DisruptionReason::Expired)).then(|| plain(EXPIRED)));
        status.conditions.put(DRIFTED, drift.map(|drift| warning(DRIFTED, drift)));

        let resting = self
            .disruptor
            .undone(machine.name())
            .map(|(at, why)| (after(at, settings.retry_after), why))
            .filter(|(until, _)| now < *until);
        let look_again =
            judged.next.map(|(moment, _)| moment).into_iter().chain(resting.as_ref().map(|(until, _)| *until)).min();
        let blockers = judged.motive.map(|motive| self.blockers(&machine, motive)).unwrap_or_default();
        let was_closed = machine.status.conditions.is(CLOSED, "True");
        let verdict = judged.motive.map(|motive| motive.verdict(&blockers, was_closed));
        let may_move = budget(&source.provisioner.annotations).is_ok_and(|own| own.lets_a_move_go_on(was_closed, now));
        let closed =
            Condition::new(CLOSED, "True", "RunningJob", "Its Node takes no new pods, so that its Jobs are its last");
        status.conditions.put(CLOSED, verdict.filter(|verdict| verdict.closed && may_move).map(|_| closed));

        let why = match (judged.motive, resting) {
            (None, _) if consolidates => Some(("Waiting", "Its pods have changed within --consolidate-after".into())),
            (None, _) if is_empty => Some(("Waiting", "It has been empty for less than ttlSecondsAfterEmpty".into())),
            (None, _) if policy.empty_after.is_some() => Some(("NotEmpty", "It has pods".into())),
            (None, _) => None,
            (Some(_), Some((_, why))) => Some(("MoveUndone", format!("Its last move was undone: {why}"))),
            (Some(_), None) => self.obstacle(verdict.and_then(|verdict| verdict.blocker), &node),
        };
        let mut standing = Standing {
            price: source.price_of(&launch),
            machine,
            source: index,
            motive: judged.motive,
            why: None,
            look_again,
            status,
        };
        match why {
            Some(why) => standing.stay(why),
            None if standing.motive.is_none() => standing.status.conditions.remove(STAYS),
            None => {}
        }
        Some(standing)
    }

    pub(super) fn blockers(&self, machine: &Stored<Machine>, motive: DisruptionReason) -> Vec<Blocker> {
        self.occupancy(machine).map(|occupancy| occupancy.blockers(motive.removal())).unwrap_or_default()
    }

    /// What forbids a move: the `keeper`, or else a pod whose needs are not understood.
    pub(super) fn obstacle(&self, blocker: Option<&Blocker>, node: &Node) -> Option<Why> {
        if let Some(blocker) = blocker {
            return Some((blocker.reason().as_str(), blocker.advice()));
        }
        self.target.workload_of(node).iter().find_map(|pod| {
            let flaw = self.scheduling.needs_of(pod, |_| true).err()?;
            Some(("NoPlace", format!("No other place is known for pod {}: {flaw}", pod.id.key)))
        })
    }
}
