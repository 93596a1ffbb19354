//! The commands that are running, and their writes. After each write, a new manager could finish or undo the command.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::disrupt::DisruptionReason;
use engine::disrupt::progress::{self, CommandView, Phase, Step};
use engine::keep::{Blocker, Removal};
use engine::lifecycle::Stage;
use engine::schedule::resources::price;
use engine::time::{after, deadline};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names;
use machinist::api::state::{Command, DeletedBy};
use machinist::cloud::catalogue::NotReady;
use machinist::cluster::Error;
use machinist::cluster::metrics::METRICS;
use serde_json::{Value, json};

use super::Disruption;
use super::candidates::{blockers, drift_of};
use crate::fleet::pool::ResolvedPool;
use crate::fleet::{Fleet, FleetMachine, PoolEvents, emptying};

/// A drain is reconsidered once a pod has had no place for this long. Pods that are landing take room for a moment.
pub const MAX_STRANDED_TIME: Duration = Duration::from_secs(3);

pub struct RunningCommand {
    /// The furthest that any of the command's machines records it.
    pub record: Command,
    /// The machines that the command removes.
    pub machines: Vec<FleetMachine>,
    pub replacements: Vec<FleetMachine>,
}

pub struct Commands {
    pub running: Vec<RunningCommand>,
    /// The machines that are still marked as replacements, although their command is over.
    pub ended_replacements: Vec<FleetMachine>,
}

/// Returns this manager's machines that a command removes or has launched, in the order of their keys.
fn machines_in_commands(fleet: &Fleet) -> Vec<FleetMachine> {
    let mut found = Vec::new();
    for api in fleet.provisioner_apis() {
        let mut machines = api.machines.all();
        machines.retain(|machine| machine.is_in_command() || machine.is_replacement());
        machines.retain(|machine| machine.state().launch.is_some() && machine.suspension().is_none());
        found.extend(machines.into_iter().map(|machine| FleetMachine { api: api.clone(), machine }));
    }
    found.sort_by_key(|machine| machine.key().clone());
    found
}

impl Commands {
    pub fn observe(fleet: &Fleet) -> Self {
        let machines = machines_in_commands(fleet);
        let mut running = BTreeMap::<String, RunningCommand>::new();
        for machine in &machines {
            let Some(record) = machine.state().command.as_deref() else { continue };
            let new = || RunningCommand { record: record.clone(), machines: Vec::new(), replacements: Vec::new() };
            let command = running.entry(record.id.clone()).or_insert_with(new);
            command.machines.push(machine.clone());
            if (record.draining, record.replacements) > (command.record.draining, command.record.replacements) {
                command.record = record.clone();
            }
        }
        let mut ended_replacements = Vec::new();
        for machine in machines.iter().filter(|machine| !machine.deleted) {
            let Some(replacement) = &machine.state().replacement else { continue };
            match running.get_mut(&replacement.id) {
                Some(command) => command.replacements.push(machine.clone()),
                None => ended_replacements.push(machine.clone()),
            }
        }
        Self { running: running.into_values().collect(), ended_replacements }
    }
}

/// Removes the command records that cannot be read, since each would keep its Node closed for ever. Without the record,
/// the rest of its command is undone.
pub async fn drop_unreadable_records(fleet: &Fleet) -> Result<(), Error> {
    let events = &fleet.context.events;
    for machine in machines_in_commands(fleet).iter().filter(|machine| !machine.deleted) {
        let Some(key) = [names::COMMAND, names::REPLACES].into_iter().find(|key| machine.state().is_unreadable(key))
        else {
            continue;
        };
        events.warning(
            machine,
            Reason::InvalidAnnotation,
            &format!("metadata.annotations[{key}]: it cannot be read, so its move is undone"),
        );
        let dropped =
            if key == names::COMMAND { annotate(machine, json!({key: null})).await } else { release(machine).await };
        match dropped {
            Err(error) if error.is_permanent() => events.warning(machine, "FailedUpdate", &error.to_string()),
            outcome => outcome?,
        }
    }
    Ok(())
}

pub fn next_steps(disruption: &Disruption, commands: &[RunningCommand], now: Timestamp) -> Vec<Step> {
    let mut readiness = HashMap::new();
    commands.iter().map(|command| command.next_step(disruption, &mut readiness, now)).collect()
}

/// What keeps each Provisioner from launching, by its uid, as far as that has been worked out.
type Readiness = HashMap<Arc<str>, Option<NotReady>>;

/// Whether the machine's Provisioner still wants it gone for this `reason`. The edit behind it may have been taken
/// back.
fn is_still_wanted(
    machine: &FleetMachine,
    reason: DisruptionReason,
    readiness: &mut Readiness,
    now: Timestamp,
) -> bool {
    let Some((provisioner, own)) = machine.api.provisioner_of(&**machine).zip(machine.provisioned()) else {
        return false;
    };
    let Ok(spec) = provisioner.spec() else { return false };
    let not_ready = || ResolvedPool::of_spec(&machine.api, &*provisioner, &spec, now).err();
    match readiness.entry(provisioner.id.uid.clone()).or_insert_with(not_ready) {
        // A manager that has just started does not know yet, and undoes nothing meanwhile.
        Some(NotReady::Fetching(until)) => now < *until,
        Some(_) => false,
        None => spec.disruption.still_wants(
            reason,
            own.lifetime(),
            drift_of(&machine.api, &*provisioner, &**machine).is_some(),
            now,
        ),
    }
}

fn total_price(machines: &[FleetMachine]) -> u64 {
    machines
        .iter()
        .filter_map(|machine| machine.state().launch.as_ref())
        .fold(0, |sum, launch| sum.saturating_add(launch.price_micros))
}

/// Records an event whose `reason` the machine's API spells in its own way.
pub fn announce(machine: &FleetMachine, reason: fn(&PoolEvents) -> &'static str, message: &str) {
    if let Some(own) = machine.provisioned() {
        machine.api.context.events.normal(machine, reason(&own.pool_kind().events), message);
    }
}

async fn annotate(machine: &FleetMachine, annotations: Value) -> Result<(), Error> {
    machine
        .api
        .machines
        .patch_any_version(&**machine, json!({"metadata": {"annotations": annotations}}))
        .await
        .map(drop)
}

/// Stores the `record` on the `machines`. The machine loop taints the Node of a Machine that has one.
pub async fn store(machines: &[FleetMachine], record: &Command) -> Result<(), Error> {
    for machine in machines.iter().filter(|machine| machine.state().command.as_deref() != Some(record)) {
        annotate(machine, json!({names::COMMAND: json!(record).to_string()})).await?;
    }
    Ok(())
}

/// Makes a replacement an ordinary machine, which other moves may use or remove.
pub async fn release(replacement: &FleetMachine) -> Result<(), Error> {
    annotate(replacement, json!({names::REPLACES: null})).await
}

impl RunningCommand {
    fn next_step(&self, disruption: &Disruption, readiness: &mut Readiness, now: Timestamp) -> Step {
        let Self { record, machines, replacements } = self;
        let target = &disruption.scheduling.target;
        let overdue = self.is_overdue(&disruption.fleet, now);
        let is_cancelled = !machines.iter().all(|machine| is_still_wanted(machine, record.reason, readiness, now));
        // Under a grace period, the pods that are left get their time in the drain of the deleted machine.
        let is_emptied = |machine: &FleetMachine| {
            let Some((node, own)) = machine.node().zip(machine.provisioned()).filter(|_| !machine.deleted) else {
                return true;
            };
            let may_force = || {
                record.reason.removal() == Removal::Replacement
                    && !is_cancelled
                    && blockers(machine, record.reason, now).is_empty()
            };
            emptying::pods_left(target, &node).is_empty()
                || (own.lifetime().ends_emptying(overdue || emptying::is_blocked(target, &node), record.since, now)
                    && may_force())
        };
        let is_running =
            |machine: &&FleetMachine| !machine.deleted && machine.observed().progress.stage == Stage::Running;
        progress::next(CommandView {
            phase: match record.replacements {
                Some(count) if record.draining => Phase::Draining(count),
                Some(count) => Phase::Launched(count),
                None => Phase::Tainting,
            },
            whole: machines.iter().filter(is_running).count() == record.machines.len(),
            is_cancelled,
            tainted: machines.iter().all(|machine| machine.node().is_some_and(|node| node.has_taint(names::DISRUPTED))),
            replacements: replacements.len(),
            ready: replacements.iter().filter(is_running).count(),
            overdue,
            is_emptied: record.draining && machines.iter().all(is_emptied),
            is_stuck: record.draining && self.is_stuck(disruption, now),
        })
    }

    pub fn has_machines_left(&self) -> bool {
        self.machines.iter().any(|machine| !machine.deleted)
    }

    pub fn has_launched(&self) -> bool {
        self.record.replacements.is_some()
    }

    /// Returns when a grace period ends the wait for one of the command's nodes to be empty.
    pub fn forced_at(&self) -> Option<Timestamp> {
        let periods = self.machines.iter().filter_map(|machine| machine.provisioned()?.lifetime().grace_period);
        periods.min().filter(|_| self.record.draining).map(|period| after(self.record.since, period))
    }

    fn is_stuck(&self, disruption: &Disruption, now: Timestamp) -> bool {
        let stranded_since = disruption.memory.lock().commands.get(&self.record.id).and_then(|own| own.stranded_since);
        let mut blockers = self.machines.iter().flat_map(|machine| blockers(machine, self.record.reason, now));
        stranded_since.is_some_and(|since| after(since, MAX_STRANDED_TIME) <= now)
            || blockers.any(|blocker| !matches!(blocker, Blocker::Budget { .. }))
    }

    /// A replacement has the creation timeout once for its VM, and again for its Node.
    fn is_overdue(&self, fleet: &Fleet, now: Timestamp) -> bool {
        deadline(self.record.since, fleet.context.settings.defaults.creation_timeout.saturating_mul(2)) <= now
    }

    /// Returns what further replacements may cost. A launch that was cut short has spent some already.
    pub fn left_to_spend(&self) -> u64 {
        self.record.max_price.map_or(u64::MAX, |limit| limit.saturating_sub(total_price(&self.replacements)))
    }

    pub async fn record_launched(&self, launched: usize) -> Result<(), Error> {
        store(
            &self.machines,
            &Command { replacements: Some(self.replacements.len() + launched), ..self.record.clone() },
        )
        .await
    }

    pub async fn undo(&self, disruption: &Disruption, why: &str, now: Timestamp) -> Result<(), Error> {
        for machine in &self.replacements {
            // A replacement that has been given pods meanwhile stays.
            if machine.node().is_some_and(|node| !disruption.scheduling.target.workload_of(&node).is_empty()) {
                release(machine).await?;
            } else {
                machine.api.delete_machine(&**machine, DeletedBy::Manager).await?;
            }
        }
        // A deleted machine keeps the record of a drain, so that the command is never taken for one that is yet to begin.
        for machine in self.machines.iter().filter(|machine| !(machine.deleted && self.record.draining)) {
            disruption.memory.lock().record_undone(machine.name(), why, now);
            annotate(machine, json!({names::COMMAND: null})).await?;
            announce(machine, |events| events.undone, &format!("It stays after all: {why}"));
        }
        self.count("undone");
        Ok(())
    }

    /// Has the machine loop begin to evict the pods.
    pub async fn commit(&self, disruption: &Disruption, now: Timestamp) -> Result<(), Error> {
        store(&self.machines, &Command { draining: true, ..self.record.clone() }).await?;
        {
            let mut memory = disruption.memory.lock();
            let targets = memory.command(&self.record.id).plan.target_names().cloned().collect_vec();
            memory.last_move.extend(targets.into_iter().map(|node| (node, now)));
        }
        for machine in &self.machines {
            announce(machine, |events| events.terminating, &self.describe());
        }
        Ok(())
    }

    /// Takes the command back to its launch, where it adds to its replacements.
    pub async fn extend(&self, disruption: &Disruption) -> Result<(), Error> {
        store(&self.machines, &Command { replacements: None, draining: false, ..self.record.clone() }).await?;
        disruption.memory.lock().command(&self.record.id).is_extended = true;
        Ok(())
    }

    /// Gives the furthest record to the machines that a crash has left without it.
    pub async fn complete_record(&self) -> Result<(), Error> {
        store(&self.machines, &self.record).await
    }

    pub async fn finish(&self) -> Result<(), Error> {
        let remaining = self.machines.iter().filter(|machine| !machine.deleted).cloned().collect_vec();
        store(&remaining, &self.record).await?;
        for machine in &remaining {
            machine.api.machines.delete_now(&**machine).await?;
        }
        if !remaining.is_empty() {
            self.count("drained");
        }
        for machine in &self.replacements {
            release(machine).await?;
        }
        Ok(())
    }

    fn describe(&self) -> String {
        let names = |machines: &[FleetMachine]| machines.iter().map(|machine| machine.name()).join(", ");
        let old = total_price(&self.machines);
        let new = total_price(&self.replacements);
        let effect =
            if old >= new { format!("saves {}", price(old - new)) } else { format!("costs {} more", price(new - old)) };
        let action = if self.replacements.is_empty() {
            format!("Removing {}", names(&self.machines))
        } else {
            format!("Replacing {} by {}", names(&self.machines), names(&self.replacements))
        };
        format!("{action} for {}, which {effect} an hour", self.record.reason)
    }

    fn count(&self, outcome: &str) {
        METRICS.moves.get_or_create(&[("reason", self.record.reason.to_string()), ("outcome", outcome.into())]).inc();
    }
}
