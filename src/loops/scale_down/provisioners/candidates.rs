//! Whether a Provisioner's machine has a reason to go, and what keeps it.

use engine::disrupt::{DisruptionReason, Facts};
use engine::keep::Blocker;
use engine::lifecycle::Stage;
use engine::time::after;
use engine::{Explanation, Reason};
use jiff::Timestamp;
use machinist::cluster::kinds::Node;

use super::Disruption;
use crate::fleet::machine::DisruptionStatus;
use crate::fleet::machine::Machine;
use crate::fleet::pool::{Provisioner, Provisioners, drift};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Context, FleetMachine};

/// A machine that is simply in service, and so might be removed.
pub struct Candidate {
    pub machine: FleetMachine,
    /// The index of its Provisioner among the ready ones.
    pub pool: usize,
    pub price: u64,
    /// The reason for the machine to go. This is `None` if it has none, or if something keeps it.
    pub reason: Option<DisruptionReason>,
    /// What the machine's status is to say.
    pub status: DisruptionStatus,
    /// When time alone may give the machine a reason to go.
    pub requeue_at: Option<Timestamp>,
}

impl Candidate {
    /// Returns `None` for a machine that is not simply in service.
    pub fn observe(
        disruption: &Disruption,
        provisioners: &Provisioners,
        pool: usize,
        machine: FleetMachine,
        now: Timestamp,
    ) -> Option<Self> {
        let ready = &provisioners.ready[pool];
        let settings = &disruption.fleet.context.settings.provisioner.disruption;
        let policy = ready.spec.disruption;
        let progress = machine.observed().progress;
        let is_busy = machine.deleted || machine.is_in_command() || machine.is_replacement();
        let node = machine.node().filter(|node| !is_busy && progress.stage == Stage::Running && node.is("Ready"))?;
        let provisioned = machine.provisioned()?;
        let launch = machine.state().launch.as_deref()?;
        let drift =
            drift(&ready.spec.node, &ready.resolved.catalogue.class_hash, &provisioned.node_spec().ok()?, launch);
        let stored = provisioned.disruption_status();

        let last_pod_event = disruption.memory.lock().last_pod_event.get(node.name()).copied();
        let quiet_since = progress.clock_start(now).max(last_pod_event.unwrap_or(Timestamp::MIN));
        let is_empty = policy.empty_after.is_some() && disruption.scheduling.target.workload_of(&node).is_empty();
        let has_stayed_empty = |since: &Timestamp| since.as_second() >= quiet_since.as_second();
        let empty_since = is_empty.then(|| stored.empty_since.filter(has_stayed_empty).unwrap_or(now));
        let facts =
            Facts { created: machine.created, quiet_since, empty_since, drifted: drift.is_some() && settings.drift };
        let eligibility = policy.eligibility(facts, now);

        let undone = disruption.memory.lock().undone.get(machine.name()).cloned();
        let cooldown = undone.map(|(at, why)| (after(at, settings.retry_after), why)).filter(|(until, _)| now < *until);
        let blockers = eligibility.reason.map(|reason| blockers(&machine, reason)).unwrap_or_default();
        let blockage = eligibility.reason.map(|reason| reason.blockage(&blockers, stored.is_closed));
        let stays = match (&blockage, &cooldown) {
            (None, _) => policy.why_not_yet(is_empty),
            (Some(_), Some((_, why))) => {
                Some(Explanation::new(Reason::MoveUndone, format!("Its last move was undone: {why}")))
            }
            (Some(blockage), None) => obstacle(&disruption.scheduling, blockage.blocker, &node),
        };
        let may_close = || ready.provisioner.budget().is_ok_and(|budget| budget.allows_command(stored.is_closed, now));
        Some(Self {
            pool,
            price: ready.resolved.current_price(launch),
            reason: eligibility.reason.filter(|_| stays.is_none()),
            requeue_at: eligibility
                .next
                .map(|(moment, _)| moment)
                .into_iter()
                .chain(cooldown.map(|(until, _)| until))
                .min(),
            status: DisruptionStatus {
                empty_since,
                is_expired: eligibility.reason == Some(DisruptionReason::Expired),
                drift,
                is_closed: blockage.is_some_and(|blockage| blockage.closed) && may_close(),
                stays,
            },
            machine,
        })
    }
}

/// Says how the machine differs from what its Provisioner would make now, if it is to be replaced for that.
pub fn drift_of(context: &Context, provisioner: &dyn Provisioner, machine: &dyn Machine) -> Option<Explanation> {
    if !context.settings.provisioner.disruption.drift {
        return None;
    }
    let class_hash = context.classes.hash(&provisioner.class().ok()?)?;
    drift(
        &provisioner.spec().ok()?.node,
        &class_hash,
        &machine.provisioned()?.node_spec().ok()?,
        machine.state().launch.as_deref()?,
    )
}

pub fn blockers(machine: &FleetMachine, reason: DisruptionReason) -> Vec<Blocker> {
    machine.api.occupancy(&**machine).map(|occupancy| occupancy.blockers(reason.removal())).unwrap_or_default()
}

/// Returns what forbids the node's removal: the `blocker`, or else a pod whose needs are not understood.
pub fn obstacle(scheduling: &Scheduling, blocker: Option<&Blocker>, node: &Node) -> Option<Explanation> {
    if let Some(blocker) = blocker {
        return Some(Explanation::new(blocker.reason(), blocker.advice()));
    }
    scheduling.target.workload_of(node).iter().find_map(|pod| {
        let why = scheduling.needs_of(pod, |_| true).err()?;
        Some(Explanation::new(Reason::NoPlace, format!("No other place is known for pod {}: {why}", pod.id.key)))
    })
}
