//! Carrying out a move. Each write leaves it in a state from which a new manager finishes or undoes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::disrupt::progress::{self, CommandView, Phase, Step};
use engine::lifecycle::Stage;
use engine::schedule::resources::price;
use engine::time::deadline;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::karpenter::{Command, Machine, Replacement, names};
use machinist::api::removal::BY_MANAGER;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Stored};
use serde_json::{Value, json};

use super::standing::Callers;
use crate::controllers::machine;
use crate::controllers::provisioner::Provisioning;
use crate::controllers::provisioner::machine::stage;

type Machines = Vec<Arc<Stored<Machine>>>;

/// Whether it goes in a move, or is a replacement in one.
pub fn takes_part(machine: &Stored<Machine>) -> bool {
    [names::MOVE, names::REPLACES].iter().any(|key| machine.annotation(key).is_some())
}

pub struct Underway {
    /// The furthest that any of its members records.
    pub record: Command,
    pub members: Machines,
    pub replacements: Machines,
}

fn total(machines: &Machines) -> u64 {
    machines
        .iter()
        .filter_map(|machine| machine.launch())
        .fold(0, |sum, launch| sum.saturating_add(launch.price_micros))
}

impl Underway {
    /// A launch that was cut short has spent some already.
    pub fn left_to_spend(&self) -> u64 {
        self.record.most_micros.map_or(u64::MAX, |most| most.saturating_sub(total(&self.replacements)))
    }

    fn describe(&self) -> String {
        let (old, new, reason) = (total(&self.members), total(&self.replacements), &self.record.reason);
        let names = |machines: &Machines| machines.iter().map(|machine| machine.name()).join(", ");
        let change =
            if old >= new { format!("saves {}", price(old - new)) } else { format!("costs {} more", price(new - old)) };
        match names(&self.replacements) {
            none if none.is_empty() => {
                format!("Removing {} for {reason}, which {change} an hour", names(&self.members))
            }
            others => format!("Replacing {} by {others} for {reason}, which {change} an hour", names(&self.members)),
        }
    }

    fn count(&self, outcome: &str) {
        METRICS.moves.get_or_create(&[("reason", self.record.reason.clone()), ("outcome", outcome.into())]).inc();
    }
}

impl Provisioning {
    /// And the replacements whose moves have ended.
    pub(super) fn moves(&self) -> (Vec<Underway>, Machines) {
        let mut machines = self.machines.all();
        machines.retain(|machine| takes_part(machine));
        machines.retain(|machine| machine.launch().is_some_and(|launch| self.context.serves(&launch.class_namespace)));
        machines.sort_by_key(|machine| machine.key().clone());
        let (mut moves, mut ended) = (BTreeMap::<String, Underway>::new(), Vec::new());
        for (machine, record) in machines.iter().filter_map(|machine| Some((machine, machine.in_move()?))) {
            let known = moves.entry(record.id.clone()).or_insert(Underway {
                record: record.clone(),
                members: Vec::new(),
                replacements: Vec::new(),
            });
            known.members.push(machine.clone());
            if (record.draining, record.replacements) > (known.record.draining, known.record.replacements) {
                known.record = record;
            }
        }
        for (machine, replacement) in machines
            .iter()
            .filter(|machine| !machine.deleted)
            .filter_map(|machine| Some((machine, machine.replacing()?)))
        {
            moves.get_mut(&replacement.id).map_or(&mut ended, |known| &mut known.replacements).push(machine.clone());
        }
        (moves.into_values().collect(), ended)
    }

    /// A record that cannot be read would keep its Node closed for ever. Without it, the rest of its move is undone.
    pub(super) async fn drop_damaged_records(&self) -> Result<(), Error> {
        let is_ours = |machine: &Stored<Machine>| {
            machine.launch().is_some_and(|launch| self.context.serves(&launch.class_namespace))
        };
        for machine in self.machines.all().iter().filter(|machine| takes_part(machine) && !machine.deleted) {
            let (key, removal) = match () {
                () if !is_ours(machine) => continue,
                () if machine.annotation(names::MOVE).is_some() && machine.in_move().is_none() => {
                    (names::MOVE, json!({names::MOVE: null}))
                }
                () if machine.annotation(names::REPLACES).is_some() && machine.replacing().is_none() => {
                    (names::REPLACES, json!({names::REPLACES: null, names::RESERVED: null}))
                }
                () => continue,
            };
            let message = format!("metadata.annotations[{key}]: it cannot be read, so its move is undone");
            self.context.events.warning(machine, "InvalidAnnotation", &message);
            match self.mark(machine, removal).await {
                Err(error) if error.is_permanent() => {
                    self.context.events.warning(machine, "FailedUpdate", &error.to_string());
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(super) fn next_steps(&self, moves: &[Underway], now: Timestamp) -> Vec<Step> {
        let callers = if moves.is_empty() { Callers::new() } else { self.callers() };
        moves.iter().map(|underway| self.next_step(underway, &callers, now)).collect()
    }

    fn next_step(&self, underway: &Underway, callers: &Callers, now: Timestamp) -> Step {
        let Underway { record, members, replacements } = underway;
        let runs = |machine: &&Arc<Stored<Machine>>| !machine.deleted && stage(&machine.status) == Stage::Running;
        progress::next(CommandView {
            phase: match record.replacements {
                Some(count) if record.draining => Phase::Draining(count),
                Some(count) => Phase::Launched(count),
                None => Phase::Tainting,
            },
            whole: members.iter().filter(runs).count() == record.machines.len(),
            called_off: !members
                .iter()
                .all(|machine| self.still_calls_for(callers, machine, Command::motive_of(&record.reason))),
            tainted: members
                .iter()
                .all(|machine| self.node_of(machine).is_some_and(|node| node.has_taint(names::DISRUPTED))),
            replacements: replacements.len(),
            ready: replacements.iter().filter(runs).count(),
            overdue: self.is_overdue(record, now),
        })
    }

    /// A replacement has the timeout for its VM, and again for its Node.
    fn is_overdue(&self, record: &Command, now: Timestamp) -> bool {
        deadline(record.since, self.context.defaults.creation_timeout.saturating_mul(2)) <= now
    }

    async fn mark(&self, machine: &Stored<Machine>, annotations: Value) -> Result<(), Error> {
        self.machines.patch_any_version(machine, json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    /// The machine loop taints the Node of a Machine that has this record.
    pub(super) async fn record(&self, members: &[Arc<Stored<Machine>>], record: &Command) -> Result<(), Error> {
        for machine in members.iter().filter(|machine| machine.in_move().as_ref() != Some(record)) {
            self.mark(machine, json!({names::MOVE: json!(record).to_string()})).await?;
        }
        Ok(())
    }

    pub(super) async fn count_launched(&self, underway: &Underway, count: usize) -> Result<(), Error> {
        self.record(&underway.members, &Command { replacements: Some(count), ..underway.record.clone() }).await
    }

    /// A replacement that has been given pods meanwhile stays.
    pub(super) async fn undo(&self, underway: &Underway, why: &str) -> Result<(), Error> {
        for machine in &underway.replacements {
            if self.node_of(machine).is_some_and(|node| !self.target.workload_of(&node).is_empty()) {
                self.release(machine).await?;
            } else {
                machine::delete(&self.machines, machine, BY_MANAGER).await?;
            }
        }
        for machine in &underway.members {
            self.disruptor.note_undone(machine.name(), why);
            self.mark(machine, json!({names::MOVE: null})).await?;
            self.context.events.normal(machine, "DeprovisioningUndone", &format!("It stays after all: {why}"));
        }
        underway.count("undone");
        Ok(())
    }

    pub(super) async fn commit(&self, underway: &Underway) -> Result<(), Error> {
        self.record(&underway.members, &Command { draining: true, ..underway.record.clone() }).await?;
        underway.count("drained");
        for machine in &underway.members {
            self.context.events.normal(machine, "DeprovisioningTerminating", &underway.describe());
        }
        Ok(())
    }

    /// Replacements are reserved only now, so that their DaemonSets' pods are there already.
    pub(super) async fn drain(&self, underway: &Underway) -> Result<(), Error> {
        // A drain that is blocked must not keep them from general use.
        if self.is_overdue(&underway.record, Timestamp::now()) && underway.members.iter().all(|machine| machine.deleted)
        {
            for machine in &underway.replacements {
                self.release(machine).await?;
            }
            return Ok(());
        }
        let mut are_held = true;
        for machine in &underway.replacements {
            if let Some(closed) = machine.replacing().filter(|replacement| !replacement.open) {
                let opened = json!(Replacement { open: true, ..closed }).to_string();
                self.mark(
                    machine,
                    json!({names::REPLACES: opened, names::RESERVED: self.settings.reserve.then_some(names::HELD)}),
                )
                .await?;
                are_held = false;
            }
            let is_untainted = self.node_of(machine).is_some_and(|node| !node.has_taint(names::RESERVED));
            are_held &=
                !(self.settings.reserve && machine.annotation(names::RESERVED) == Some(names::HELD) && is_untainted);
        }
        for machine in underway.members.iter().filter(|machine| are_held && !machine.deleted) {
            self.record(std::slice::from_ref(machine), &underway.record).await?;
            self.machines.delete_now(machine).await?;
        }
        Ok(())
    }

    pub(super) async fn release(&self, replacement: &Stored<Machine>) -> Result<(), Error> {
        self.mark(replacement, json!({names::REPLACES: null, names::RESERVED: null})).await
    }
}
