//! Whether a Provisioner's machine has a reason to go, and what keeps it.

use std::time::Duration;

use engine::disrupt::{Budget, DisruptionReason, Facts, Hindrance, Policy, Timing};
use engine::keep::Blocker;
use engine::lifecycle::Stage;
use engine::time::after;
use engine::{Explanation, Reason};
use jiff::Timestamp;
use machinist::api::names::PAUSED;
use machinist::cluster::Key;
use machinist::cluster::kinds::Node;

use super::Disruption;
use crate::fleet::machine::DisruptionStatus;
use crate::fleet::machine::Machine;
use crate::fleet::pool::{Provisioner, Provisioners, drift};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{FleetMachine, Occupancy, ServedApi, successors};

/// Consolidation counts on a node becoming due for twice its wait for quiet plus this long. Without a limit, a node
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
    /// The CapacityBuffer whose headroom is all that the node has.
    pub only_for_buffer: Option<Key>,
    pub has_moved_pods: bool,
    /// The machine has outlived its expiry and its grace period, and nothing keeps it that force could not override.
    pub is_overdue: bool,
    /// The budgets allow nothing for its first reason to go, so it is tried for a later one.
    pub is_held_by_budget: bool,
    /// What the machine's status is to say.
    pub status: DisruptionStatus,
    /// When time alone may give the machine a reason to go.
    pub requeue_at: Option<Timestamp>,
}

impl Candidate {
    /// Returns `None` for a machine that is not simply in service. `budget` is `None` if the pool's is invalid.
    pub fn observe(
        disruption: &Disruption,
        provisioners: &Provisioners,
        pool: usize,
        budget: Option<&Budget>,
        machine: FleetMachine,
        now: Timestamp,
    ) -> Option<Self> {
        let ready = &provisioners.ready[pool];
        let settings = &disruption.fleet.context.settings.provisioner.disruption;
        let policy = ready.spec.disruption;
        let progress = machine.observed().progress;
        let is_busy = machine.deleted
            || machine.invalid().is_some()
            || machine.suspension().is_some()
            || machine.is_in_command()
            || machine.is_replacement();
        let node = machine.node().filter(|node| !is_busy && progress.stage == Stage::Running && node.is("Ready"))?;
        let provisioned = machine.provisioned()?;
        let launch = machine.state().launch.as_deref()?;
        let request = drift::on_request(&machine.api, &*machine);
        let is_requested = request.is_some();
        let drift = request.or_else(|| ready.drift(&*machine));
        let lifetime = provisioned.lifetime();
        let stored = provisioned.disruption_status();

        let last_pod_event = disruption.memory.lock().last_pod_event.get(node.name()).copied();
        let quiet_since = progress.clock_start(now).max(last_pod_event.unwrap_or(Timestamp::MIN));
        let pods = disruption.scheduling.target.workload_of(&node);
        let buffer = disruption.scheduling.buffers.headroom().holder_on(&machine.id.uid).cloned();
        let is_empty = pods.is_empty() && buffer.is_none();
        let has_stayed_empty = |since: &Timestamp| since.as_second() >= quiet_since.as_second();
        let empty_since = (is_empty && policy.empty_after.is_some())
            .then(|| stored.empty_since.filter(has_stayed_empty).unwrap_or(now));
        let facts =
            Facts { lifetime, quiet_since, empty_since, drifted: is_requested || (drift.is_some() && settings.drift) };

        let is_allowed = |reason| budget.is_some_and(|budget| budget.allows(reason, 1, 0, now) > 0);
        let is_past_budgets = is_overdue(&*ready.provisioner, &*machine, now);
        let eligibility = policy.eligibility(facts, |reason| is_past_budgets || is_allowed(reason), now);

        let undone = disruption.memory.lock().undone.get(machine.name()).cloned();
        let cooldown = undone.map(|undone| (undone.retry_at(settings.retry_after), undone.why));
        let cooldown = cooldown.filter(|(until, _)| now < *until);
        let reason = eligibility.reason.or(policy.awaited_reason(is_empty));
        let blockers = reason.map(|reason| blockers(&machine, reason, now)).unwrap_or_default();
        let stays = match (eligibility.reason, &cooldown) {
            (None, _)
                if pods.is_empty()
                    && let Some(buffer) = &buffer =>
            {
                Some(holds_headroom(buffer))
            }
            (None, _) => policy.why_not_yet(is_empty, &ready.spec.node.kind.spelling),
            (Some(_), Some((_, why))) => {
                Some(Explanation::new(Reason::MoveUndone, format!("Its last move was undone: {why}")))
            }
            (Some(reason), None) => obstacle(&disruption.scheduling, blockers.first(), &node, reason),
        };

        let is_closed = eligibility.reason.is_some_and(|reason| {
            reason.closes_node(&blockers, stored.is_closed)
                && budget.is_some_and(|budget| budget.allows_command(reason, stored.is_closed, now))
        });
        let is_overdue = is_past_budgets && blockers.is_empty();
        let may_disrupt =
            is_overdue || (reason.is_some_and(is_allowed) && settings.max_disrupted_nodes.of(1, u64::div_ceil) > 0);
        let hindrance = |reason| match (&stays, &cooldown) {
            (None, _) => Hindrance::None,
            (Some(_), None) if !is_kept_for_long(&disruption.scheduling, &blockers, &node, reason) => Hindrance::Brief,
            (Some(_), _) => Hindrance::Lasting,
        };
        let prospect = reason.and_then(|reason| Some((reason, Timing::of(hindrance(reason), may_disrupt)?)));
        let awaits_quiet = prospect == Some((DisruptionReason::Underutilized, Timing::Soon)) && !is_empty;
        let patience_ends = patience_ends(disruption, &machine, policy, awaits_quiet, now);
        let prospect = prospect.filter(|_| !awaits_quiet || patience_ends.is_some());

        let moved_until = disruption.memory.lock().moved_until(node.name(), now);
        let moments =
            [eligibility.next.map(|(at, _)| at), cooldown.map(|(until, _)| until), patience_ends, moved_until];
        let deadlines = pods
            .iter()
            .flat_map(|pod| [pod.protected_until(), successors::retry_at(pod)])
            .chain([lifetime.overdue_at()]);
        Some(Self {
            pool,
            price: ready.resolved.current_price(launch),
            prospect,
            is_empty,
            only_for_buffer: buffer.filter(|_| pods.is_empty()),
            has_moved_pods: moved_until.is_some(),
            is_overdue,
            is_held_by_budget: eligibility.held_back.is_some(),
            requeue_at: moments.into_iter().chain(deadlines).flatten().filter(|moment| now < *moment).min(),
            status: DisruptionStatus {
                empty_since,
                quiet_since: Some(quiet_since),
                reason: eligibility.held_back.or(eligibility.reason),
                drift,
                is_closed,
                stays,
            },
            machine,
        })
    }

    pub fn is_due(&self) -> bool {
        self.prospect.is_some_and(|(_, timing)| timing != Timing::Soon)
    }
}

pub fn holds_headroom(buffer: &Key) -> Explanation {
    Explanation::new(Reason::Headroom, format!("It holds the headroom of CapacityBuffer {buffer}"))
}

/// Returns until when consolidation counts on a machine that `awaits_quiet`, unless that time is over.
fn patience_ends(
    disruption: &Disruption,
    machine: &FleetMachine,
    policy: Policy,
    awaits_quiet: bool,
    now: Timestamp,
) -> Option<Timestamp> {
    let waiting_since = &mut disruption.memory.lock().waiting_since;
    if !awaits_quiet {
        waiting_since.remove(machine.name());
        return None;
    }
    let since = *waiting_since.entry(machine.name().into()).or_insert(now);
    let consolidate_after = policy.consolidate_after.unwrap_or_default();
    Some(after(since, consolidate_after.saturating_mul(2).saturating_add(PATIENCE))).filter(|end| now < *end)
}

/// Whether anything but a PodDisruptionBudget forbids the node's removal.
fn is_kept_for_long(scheduling: &Scheduling, blockers: &[Blocker], node: &Node, reason: DisruptionReason) -> bool {
    let lasting = blockers.iter().find(|blocker| !matches!(blocker, Blocker::Budget { .. }));
    obstacle(scheduling, lasting, node, reason).is_some()
}

/// Says how the machine differs from what its Provisioner would make now, if it is to be replaced for that.
pub fn drift_of(api: &ServedApi, provisioner: &dyn Provisioner, machine: &dyn Machine) -> Option<Explanation> {
    let context = &api.context;
    let request = drift::on_request(api, machine);
    if request.is_some() || !context.settings.provisioner.disruption.drift {
        return request;
    }
    let spec = provisioner.spec().ok()?;
    let class = spec.class.as_ref().ok()?;
    let catalogue = context.catalogues.get(class, Timestamp::now()).ok();
    drift(&spec.node, &context.classes.hash(class)?, catalogue.as_deref(), machine)
}

/// Whether no budget holds the machine back any more. A pause does, since that is a person's emergency brake.
pub fn is_overdue(provisioner: &dyn Provisioner, machine: &dyn Machine, now: Timestamp) -> bool {
    let may_go = || !provisioner.is_marked(PAUSED) && provisioner.budget().is_ok();
    machine.provisioned().is_some_and(|own| own.lifetime().is_overdue(now)) && may_go()
}

/// Returns what keeps the machine, less what its drain would override in the end.
pub fn blockers(machine: &FleetMachine, reason: DisruptionReason, now: Timestamp) -> Vec<Blocker> {
    let removal = reason.removal();
    let occupancy = machine.api.occupancy(&**machine).map(Occupancy::replaced_voluntarily);
    let mut all = occupancy.map(|occupancy| occupancy.blockers(removal)).unwrap_or_default();
    all.retain(|blocker| !machine.provisioned().is_some_and(|own| own.lifetime().overrides(blocker, removal, now)));
    all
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
