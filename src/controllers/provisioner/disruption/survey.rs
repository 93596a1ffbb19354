//! Looking at every machine: starting the moves that are due, and saying why the others stay.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::{self, Allowance, Budget, Candidate, Stay};
use engine::keep::Removal;
use engine::lifecycle::Stage;
use engine::schedule::Simulator;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::condition::Condition;
use machinist::api::karpenter::{Command, Machine, budget, names};
use machinist::cluster::{Error, Key, Stored};

use super::retry;
use super::standing::{CLOSED, STAYS, Standing};
use crate::controllers::provisioner::Provisioning;
use crate::controllers::provisioner::launch::Source;
use crate::controllers::provisioner::machine::stage;
use crate::controllers::provisioner::planner::obstacles;
use crate::controllers::scheduling::Why;
use crate::controllers::scheduling::{Snapshot, think};

/// In one pass, so that the moves under way do not wait for thousands.
const MOST_REPORTS: usize = 100;

pub struct Chosen {
    /// Indexes into the standings.
    pub members: Vec<usize>,
    pub reason: &'static str,
    pub plan: disrupt::Command,
}

fn explain(stay: &Stay, source: &Source, snapshot: &Snapshot, sources: &[Source]) -> Why {
    let name = source.provisioner.name();
    match (stay, budget(&source.provisioner.annotations)) {
        (Stay::Needed, _) => ("Needed", "A pod that is pending or being moved is about to use it".into()),
        (Stay::PoolBudget, Err(invalid)) => ("Budget", format!("Provisioner {name}: {invalid}")),
        (Stay::PoolBudget, _) if source.provisioner.is_marked(names::PAUSED) => {
            ("Budget", format!("Provisioner {name} is paused"))
        }
        (Stay::PoolBudget, Ok(budget)) if !budget.is_open(Timestamp::now()) => {
            ("Budget", format!("Provisioner {name} is outside its {}", names::WINDOWS))
        }
        (Stay::PoolBudget, Ok(_)) => ("Budget", format!("The {} of Provisioner {name} allows no more", names::BUDGET)),
        (Stay::FleetBudget, _) => ("Budget", "--max-disrupted-nodes allows no more".into()),
        (Stay::NotCheaper, _) => ("NoCheaperOption", "No other place for its pods saves enough".into()),
        (Stay::NoPlace(leftover), _) => {
            let pod = leftover.pods.first().map(|&pod| snapshot.cast[pod].id.key.to_string()).unwrap_or_default();
            ("NoPlace", format!("There is no other place for pod {pod}: {}", obstacles(leftover, sources).join("; ")))
        }
    }
}

impl Provisioning {
    /// Returns when to look again.
    pub(super) async fn survey(self: &Arc<Self>) -> Result<Option<Timestamp>, Error> {
        let (sources, now) = match self.sources() {
            Ok((sources, _)) => (sources, Timestamp::now()),
            Err(until) => return Ok(Some(until)),
        };
        let has_setbacks = sources.iter().any(|source| self.setbacks.of(&source.supply.catalogue).latest.is_some());
        let this = self.clone();
        let (standings, moves) = think(move || this.deliberate(&sources, this.allowance(&sources, now), now)).await?;
        // One Machine that may not be written must not stop the others.
        let mut refusal = None;
        for Chosen { members, reason, plan } in moves {
            let members = members.iter().map(|&index| standings[index].machine.clone()).collect_vec();
            let record = Command {
                id: uuid::Uuid::new_v4().to_string(),
                reason: reason.into(),
                machines: members.iter().map(|machine| machine.name().into()).collect(),
                since: now,
                most_micros: Some(plan.most).filter(|most| *most < u64::MAX),
                replacements: None,
                draining: false,
            };
            match self.record(&members, &record).await {
                Err(error) if error.is_permanent() => {
                    for machine in &members {
                        self.disruptor.note_undone(machine.name(), &error.to_string());
                    }
                    refusal = Some(error);
                }
                outcome => outcome?,
            }
        }
        let outdated = standings.iter().filter(|standing| standing.status != standing.machine.status).collect_vec();
        for Standing { machine, status, .. } in outdated.iter().take(MOST_REPORTS) {
            let Some(current) = self.machines.get(machine.key()).filter(|current| current.status == machine.status)
            else {
                continue;
            };
            match self.machines.set_status(&current, status).await {
                Err(error) if error.is_conflict() => self.disruptor.wake_later(),
                Err(error) if error.is_permanent() => {
                    refusal = Some(error);
                    continue;
                }
                outcome => drop(outcome?),
            }
            let [before, reason_and_message] =
                [&machine.status, status].map(|status| status.conditions.get(STAYS).map(Condition::reason_and_message));
            match reason_and_message.filter(|_| before != reason_and_message) {
                Some(("Waiting" | "NotEmpty" | "Needed" | "MoveUndone", _)) | None => {}
                Some(("NoCheaperOption", message)) => self.context.events.normal(machine, "Unconsolidatable", message),
                Some((_, message)) => self.context.events.normal(machine, "DeprovisioningBlocked", message),
            }
        }
        // No watch tells of a window that opens, which it does on the minute, or of capacity that comes back.
        let is_held_back = |standing: &Standing| {
            matches!(standing.status.conditions.reason(STAYS), Some("Budget" | "NoPlace" | "RunningJob"))
        };
        let own = [
            (outdated.len() > MOST_REPORTS).then_some(now),
            (has_setbacks || standings.iter().any(is_held_back))
                .then(|| after(now, Duration::from_secs((60 - now.as_second().rem_euclid(60)).unsigned_abs()))),
        ];
        refusal.map_or(Ok(standings.iter().map(|standing| standing.look_again).chain(own).flatten().min()), Err)
    }

    pub(super) fn deliberate(
        &self,
        sources: &[Source],
        allowance: Allowance,
        now: Timestamp,
    ) -> (Vec<Standing>, Vec<Chosen>) {
        let of_source = |index: usize| {
            let machines = self.machines_of(sources[index].provisioner.key()).into_iter();
            machines.filter_map(move |machine| self.standing(machine, sources, index, now))
        };
        let mut standings =
            (0..sources.len()).flat_map(of_source).sorted_by_key(|standing| standing.machine.created).collect_vec();
        if standings.iter().all(|standing| standing.motive.is_none()) {
            return (standings, Vec::new());
        }
        let snapshot = self.snapshot(sources.iter().map(|source| source.supply.pool.clone()).collect(), true);
        let (problem, hosts) = (snapshot.problem(), snapshot.hosts_by_machine());
        let mut trials = Simulator::new(&problem);
        retry(&mut trials, &snapshot, &self.moves().0);
        let candidate = |(index, standing): (usize, &Standing)| {
            let node = *hosts.get(standing.machine.name())?;
            Some((index, Candidate { node, pool: standing.source, price: standing.price, motive: standing.motive? }))
        };
        let (indexes, candidates): (Vec<_>, Vec<_>) = standings.iter().enumerate().filter_map(candidate).unzip();
        let choice = disrupt::choose(&mut trials, &candidates, allowance, self.settings.disruption.min_savings);
        for (&index, stay) in indexes.iter().zip(&choice.stays) {
            let standing = &mut standings[index];
            // A node that cannot go for lack of room had better be used.
            if matches!(stay, Some(Stay::NoPlace(_))) {
                standing.status.conditions.remove(CLOSED);
            }
            match stay {
                Some(stay) => standing.stay(explain(stay, &sources[standing.source], &snapshot, sources)),
                None => standing.status.conditions.remove(STAYS),
            }
        }
        let chosen = |plan: disrupt::Command| Chosen {
            members: plan.candidates.iter().map(|&each| indexes[each]).collect(),
            reason: Command::reason_for(candidates[plan.candidates[0]].motive),
            plan,
        };
        (standings, choice.moves.into_iter().map(chosen).collect())
    }

    /// Those that a budget is a share of. Replacements that are not yet in use do not add to a pool's size.
    pub fn budgeted(&self, provisioner: &Key) -> Vec<Arc<Stored<Machine>>> {
        let mut machines = self.machines_of(provisioner);
        machines.retain(|machine| machine.status.node_name.is_some() && machine.annotation(names::REPLACES).is_none());
        machines
    }

    /// One that is kept for its local volume may stay for ever, and must not use up a budget meanwhile.
    fn is_leaving(&self, machine: &Stored<Machine>) -> bool {
        let is_due = machine.deleted
            || machine.annotation(names::MOVE).is_some()
            || matches!(stage(&machine.status), Stage::Unhealthy | Stage::Failed);
        is_due && self.occupancy(machine).is_none_or(|on| on.kept_volume(Removal::Replacement).is_none())
    }

    /// Nodes that are leaving for any reason count.
    pub(super) fn allowance(&self, sources: &[Source], now: Timestamp) -> Allowance {
        let of_pool = |source: &Source| {
            let machines = self.budgeted(source.provisioner.key());
            let leaving = machines.iter().filter(|machine| self.is_leaving(machine)).count();
            budget(&source.provisioner.annotations).map_or(0, |budget| budget.allows(machines.len(), leaving, now))
        };
        let nodes = self.target.nodes.all();
        let ours = self
            .machines
            .all()
            .into_iter()
            .filter(|machine| self.is_leaving(machine))
            .filter_map(|machine| self.node_of(&machine));
        let others = nodes
            .iter()
            .filter(|node| {
                node.deleted
                    || node.settings.unschedulable
                    || (!node.is("Ready") && after(node.created, self.context.defaults.creation_timeout) < now)
            })
            .cloned();
        let leaving: HashSet<_> = ours.chain(others).map(|node| node.id.uid.clone()).collect();
        let fleet = Budget { nodes: self.settings.disruption.fleet, windows: Vec::new() };
        Allowance { pools: sources.iter().map(of_pool).collect(), fleet: fleet.allows(nodes.len(), leaving.len(), now) }
    }
}
