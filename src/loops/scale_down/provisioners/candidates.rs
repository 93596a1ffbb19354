//! Whether a Provisioner's machine has a reason to go, and what keeps it.

use std::time::Duration;

use engine::disrupt::{DisruptionReason, Facts, Timing};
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

/// Consolidation counts on a node becoming due for twice `--consolidate-after` plus this long. Without a limit, a node
/// whose pods keep changing would hold up the others.
const PATIENCE: Duration = Duration::from_secs(60);

/// A machine that is simply in service, and so might be removed.
pub struct Candidate {
    pub machine: FleetMachine,
    /// The index of its Provisioner among the ready ones.
    pub pool: usize,
    pub price: u64,
    /// Why and when the machine may go. This is `None` if it has no reason to, or if something keeps it for long.
    pub prospect: Option<(DisruptionReason, Timing)>,
    pub is_empty: bool,
    pub has_moved_pods: bool,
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
        let is_empty = disruption.scheduling.target.workload_of(&node).is_empty();
        let has_stayed_empty = |since: &Timestamp| since.as_second() >= quiet_since.as_second();
        let empty_since = (is_empty && policy.empty_after.is_some())
            .then(|| stored.empty_since.filter(has_stayed_empty).unwrap_or(now));
        let facts =
            Facts { created: machine.created, quiet_since, empty_since, drifted: drift.is_some() && settings.drift };
        let eligibility = policy.eligibility(facts, now);

        let undone = disruption.memory.lock().undone.get(machine.name()).cloned();
        let cooldown = undone.map(|undone| (undone.retry_at(settings.retry_after), undone.why));
        let cooldown = cooldown.filter(|(until, _)| now < *until);
        let reason = eligibility.reason.or(policy.awaited_reason(is_empty));
        let blockers = reason.map(|reason| blockers(&machine, reason)).unwrap_or_default();
        let blockage = eligibility.reason.map(|reason| reason.blockage(&blockers, stored.is_closed));
        let stays = match (eligibility.reason, &cooldown) {
            (None, _) => policy.why_not_yet(is_empty),
            (Some(_), Some((_, why))) => {
                Some(Explanation::new(Reason::MoveUndone, format!("Its last move was undone: {why}")))
            }
            (Some(reason), None) => obstacle(&disruption.scheduling, blockers.first(), &node, reason),
        };

        let budget = ready.provisioner.budget().ok();
        let may_close = || budget.as_ref().is_some_and(|budget| budget.allows_command(stored.is_closed, now));
        let is_foreseen = budget.as_ref().is_some_and(|budget| budget.allows(1, 0, now) > 0)
            && settings.max_disrupted_nodes.of(1, u64::div_ceil) > 0;
        let is_soon = |reason: DisruptionReason| {
            let lasting = blockers.iter().find(|blocker| !matches!(blocker, Blocker::Budget { .. }));
            is_foreseen && cooldown.is_none() && obstacle(&disruption.scheduling, lasting, &node, reason).is_none()
        };
        let mut prospect = reason.and_then(|reason| match stays {
            None => Some((reason, if is_foreseen { Timing::Due } else { Timing::NotForeseen })),
            Some(_) => is_soon(reason).then_some((reason, Timing::Soon)),
        });

        let mut memory = disruption.memory.lock();
        let mut patience_ends = None;
        if prospect == Some((DisruptionReason::Underutilized, Timing::Soon)) && !is_empty {
            let since = *memory.waiting_since.entry(machine.name().into()).or_insert(now);
            let patience = settings.consolidate_after.saturating_mul(2).saturating_add(PATIENCE);
            patience_ends = Some(after(since, patience)).filter(|end| now < *end);
            prospect = prospect.filter(|_| patience_ends.is_some());
        } else {
            memory.waiting_since.remove(machine.name());
        }
        let moved_until = memory.moved_until(node.name(), now);
        let moments =
            [eligibility.next.map(|(at, _)| at), cooldown.map(|(until, _)| until), patience_ends, moved_until];
        Some(Self {
            pool,
            price: ready.resolved.current_price(launch),
            prospect,
            is_empty,
            has_moved_pods: moved_until.is_some(),
            requeue_at: moments.into_iter().flatten().min(),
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

    pub fn is_due(&self) -> bool {
        self.prospect.is_some_and(|(_, timing)| timing != Timing::Soon)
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
pub fn obstacle(
    scheduling: &Scheduling,
    blocker: Option<&Blocker>,
    node: &Node,
    reason: DisruptionReason,
) -> Option<Explanation> {
    if let Some(blocker) = blocker {
        return Some(Explanation::new(blocker.reason(), blocker.advice()));
    }
    scheduling.target.workload_of(node).iter().find_map(|pod| {
        let is_size_unknown = pod.resized.is_some() && scheduling.inputs.template_of(pod).is_none();
        let why = if is_size_unknown && reason == DisruptionReason::Underutilized {
            "it has been resized, and what its successor would ask for is unknown".into()
        } else {
            scheduling.inputs.successor_needs(pod).err()?
        };
        Some(Explanation::new(Reason::NoPlace, format!("No other place is known for pod {}: {why}", pod.id.key)))
    })
}
