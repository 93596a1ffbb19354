//! The commands that are running, and their writes. After each write, a new manager could finish or undo the command.

use std::collections::{BTreeMap, HashMap};

use engine::Reason;
use engine::disrupt::DisruptionReason;
use engine::disrupt::progress::{self, CommandView, Phase, Step};
use engine::lifecycle::Stage;
use engine::schedule::resources::price;
use engine::time::deadline;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names;
use machinist::api::state::{Command, DeletedBy, Replacement, Reservation};
use machinist::cloud::catalogue::NotReady;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Key};
use serde_json::{Value, json};

use super::Disruption;
use super::candidates::drift_of;
use crate::fleet::pool::ResolvedPool;
use crate::fleet::{Fleet, FleetMachine};

pub struct RunningCommand {
    /// The furthest that any of the command's machines records it.
    pub record: Command,
    /// The machines that the command removes.
    pub machines: Vec<FleetMachine>,
    pub replacements: Vec<FleetMachine>,
}

pub struct Commands {
    pub running: Vec<RunningCommand>,
    /// The replacements that are still reserved, although their command is over.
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

pub fn needs_review(step: &Step) -> bool {
    matches!(step, Step::Launch | Step::Commit)
}

pub fn next_steps(fleet: &Fleet, commands: &[RunningCommand], now: Timestamp) -> Vec<Step> {
    let mut readiness = HashMap::new();
    commands.iter().map(|command| command.next_step(fleet, &mut readiness, now)).collect()
}

/// What keeps each Provisioner from launching, as far as that has been worked out.
type Readiness = HashMap<Key, Option<NotReady>>;

/// Whether the machine's Provisioner still wants it gone for this `reason`. The edit behind it may have been taken
/// back.
fn is_still_wanted(
    machine: &FleetMachine,
    reason: DisruptionReason,
    readiness: &mut Readiness,
    now: Timestamp,
) -> bool {
    let context = &machine.api.context;
    let Some(provisioner) = machine.api.provisioner_of(&**machine) else { return false };
    let Ok(spec) = provisioner.spec() else { return false };
    let not_ready = || ResolvedPool::of_spec(context, &*provisioner, &spec.node, now).err();
    match readiness.entry(provisioner.key().clone()).or_insert_with(not_ready) {
        // A manager that has just started does not know yet, and undoes nothing meanwhile.
        Some(NotReady::Fetching(until)) => now < *until,
        Some(_) => false,
        None => spec.disruption.still_wants(
            reason,
            machine.created,
            drift_of(context, &*provisioner, &**machine).is_some(),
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

/// Makes a replacement an ordinary machine, which any pod may use.
pub async fn release(replacement: &FleetMachine) -> Result<(), Error> {
    annotate(replacement, json!({names::REPLACES: null, names::RESERVED: null})).await
}

impl RunningCommand {
    fn next_step(&self, fleet: &Fleet, readiness: &mut Readiness, now: Timestamp) -> Step {
        let Self { record, machines, replacements } = self;
        let is_running =
            |machine: &&FleetMachine| !machine.deleted && machine.observed().progress.stage == Stage::Running;
        progress::next(CommandView {
            phase: match record.replacements {
                Some(count) if record.draining => Phase::Draining(count),
                Some(count) => Phase::Launched(count),
                None => Phase::Tainting,
            },
            whole: machines.iter().filter(is_running).count() == record.machines.len(),
            is_cancelled: !machines.iter().all(|machine| is_still_wanted(machine, record.reason, readiness, now)),
            tainted: machines.iter().all(|machine| machine.node().is_some_and(|node| node.has_taint(names::DISRUPTED))),
            replacements: replacements.len(),
            ready: replacements.iter().filter(is_running).count(),
            overdue: self.is_overdue(fleet, now),
        })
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
        for machine in &self.machines {
            disruption.record_undone(machine.name(), why, now);
            annotate(machine, json!({names::COMMAND: null})).await?;
            machine.api.context.events.normal(machine, "DeprovisioningUndone", &format!("It stays after all: {why}"));
        }
        self.count("undone");
        Ok(())
    }

    pub async fn commit(&self) -> Result<(), Error> {
        store(&self.machines, &Command { draining: true, ..self.record.clone() }).await?;
        self.count("drained");
        for machine in &self.machines {
            machine.api.context.events.normal(machine, "DeprovisioningTerminating", &self.describe());
        }
        Ok(())
    }

    /// Reserves the replacements, and then deletes the machines. Reserving only now lets DaemonSets' pods get there
    /// first.
    pub async fn drain(&self, fleet: &Fleet, now: Timestamp) -> Result<(), Error> {
        // A drain that is blocked must not keep the replacements from general use.
        if self.is_overdue(fleet, now) && self.machines.iter().all(|machine| machine.deleted) {
            for machine in &self.replacements {
                release(machine).await?;
            }
            return Ok(());
        }
        let reserves = fleet.context.settings.provisioner.reserve;
        let mut are_reserved = true;
        for machine in &self.replacements {
            if let Some(closed) = machine.state().replacement.as_deref().filter(|replacement| !replacement.open) {
                let opened = json!(Replacement { open: true, ..closed.clone() }).to_string();
                let reservation = reserves.then_some(Reservation::ForCommand.as_str());
                annotate(machine, json!({names::REPLACES: opened, names::RESERVED: reservation})).await?;
                are_reserved = false;
            }
            let lacks_taint = machine.node().is_some_and(|node| !node.has_taint(names::RESERVED));
            if reserves && machine.state().reservation == Some(Reservation::ForCommand) && lacks_taint {
                are_reserved = false;
            }
        }
        if are_reserved {
            for machine in self.machines.iter().filter(|machine| !machine.deleted) {
                store(std::slice::from_ref(machine), &self.record).await?;
                machine.api.machines.delete_now(&**machine).await?;
            }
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
