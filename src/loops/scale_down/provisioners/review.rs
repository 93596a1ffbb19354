//! Deciding a command again on the cluster as it is now, before it launches its replacements and before it commits.

use engine::disrupt::progress::CANCELLED;
use engine::keep::Blocker;
use engine::schedule::{Evacuation, Launch, Problem, Simulator};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::Error;

use super::commands::{self, Commands, RunningCommand};
use super::{Disruption, candidates};
use crate::fleet::FleetMachine;
use crate::fleet::pool::{LaunchPurpose, Provisioners, launch_machines};
use crate::fleet::snapshot::{self, Departure, Host, Scope, Snapshot};
use crate::loops::scale_down::{Confirmation, Confirmations};

enum Verdict {
    Launch(Vec<Launch>),
    Commit,
    Undo(String),
}

pub struct Review {
    snapshot: Snapshot,
    verdicts: Vec<(RunningCommand, Verdict)>,
}

impl Review {
    pub fn decide(
        disruption: &Disruption,
        provisioners: &Provisioners,
        confirmed: &Confirmations,
        now: Timestamp,
    ) -> Self {
        let running = Commands::observe(&disruption.fleet).running;
        let steps = commands::next_steps(&disruption.fleet, &running, now);
        let snapshot = snapshot(disruption, provisioners, now);
        let launches = simulate(&mut simulator(&snapshot.problem(), &snapshot, []), &snapshot, &running);

        let mut verdicts = Vec::new();
        for ((command, step), launches) in running.into_iter().zip(steps).zip(launches) {
            let confirmations: Option<Vec<_>> =
                command.machines.iter().map(|machine| confirmed.get(&machine.id.uid)).collect();
            let Some(confirmations) = confirmations.filter(|_| commands::needs_review(&step)) else { continue };
            let mut machines = command.machines.iter().zip(confirmations);
            let objection = machines
                .find_map(|(machine, confirmation)| objection(disruption, &command, machine, confirmation, now));
            let verdict = match (objection, launches) {
                (Some(why), _) => Verdict::Undo(why),
                (None, None) => Verdict::Undo("its pods no longer have a place at that price".into()),
                (None, Some(_)) if command.record.replacements.is_some() => Verdict::Commit,
                (None, Some(launches)) => Verdict::Launch(launches),
            };
            verdicts.push((command, verdict));
        }
        Self { snapshot, verdicts }
    }

    pub async fn apply(
        &self,
        disruption: &Disruption,
        provisioners: &Provisioners,
        now: Timestamp,
    ) -> Result<(), Error> {
        let mut failure = None;
        for (command, verdict) in &self.verdicts {
            let outcome = match verdict {
                Verdict::Commit => command.commit().await,
                Verdict::Undo(why) => command.undo(disruption, why, now).await,
                Verdict::Launch(launches) => {
                    let purpose = LaunchPurpose::Command(&command.record.id);
                    match launch_machines(&disruption.scheduling, provisioners, launches, &self.snapshot.pods, purpose)
                        .await
                    {
                        Ok(()) => command.record_launched(launches.len()).await,
                        Err(error) if error.is_permanent() => command.undo(disruption, &error.to_string(), now).await,
                        Err(error) => Err(error),
                    }
                }
            };
            failure = failure.or(outcome.err());
        }
        failure.map_or(Ok(()), Err)
    }
}

/// Returns why this `machine` of the `command` has to stay after all, if it has to.
fn objection(
    disruption: &Disruption,
    command: &RunningCommand,
    machine: &FleetMachine,
    confirmed: &Confirmation,
    now: Timestamp,
) -> Option<String> {
    let record = &command.record;
    let has_launched = record.replacements.is_some() || !command.replacements.is_empty();
    let Some(node) = &confirmed.node else { return Some("its Node is gone".into()) };
    let budget = machine.api.provisioner_of(&**machine).and_then(|provisioner| provisioner.budget().ok());
    if !budget.is_some_and(|budget| budget.allows_command(has_launched, now)) {
        return Some(CANCELLED.into());
    }
    let pods = disruption.scheduling.target.workload_of(node);
    if let Some(pod) = pods.iter().find(|pod| record.reason.is_cancelled_by(pod.created, record.since)) {
        return Some(format!("pod {} has come", pod.id.key));
    }
    // Once replacements are paid for, a disruption budget that other drains have used up only makes this drain wait.
    let mut blockers = candidates::blockers(machine, record.reason);
    blockers.retain(|blocker| !(has_launched && matches!(blocker, Blocker::Budget { .. })));
    let obstacle = candidates::obstacle(&disruption.scheduling, blockers.first(), node);
    obstacle.map(|why| why.message).or(confirmed.driver.clone().err().map(|trouble| trouble.message))
}

/// Returns a snapshot in which the pods of every Provisioner's machine may move.
pub fn snapshot(disruption: &Disruption, provisioners: &Provisioners, now: Timestamp) -> Snapshot {
    let scheduling = &disruption.scheduling;
    scheduling.snapshot(Scope {
        hosts: snapshot::hosts(&disruption.fleet, &scheduling.target, now),
        pools: provisioners.pools(),
        evacuates: &|host| match host.departure {
            Departure::Going => true,
            // `simulate` empties the nodes of the running commands, each at its own price.
            Departure::Planned | Departure::Surge => !host.is_provisioned(),
            Departure::Staying => false,
        },
        // A pod that no drain can evict until someone acts must not keep another node for that long.
        serves: &|pod| pod.node.is_none() || !scheduling.target.eviction_view(pod).needs_intervention(),
        counts: &|_| true,
        movable: Some(&|_, host| host.is_provisioned()),
    })
}

/// A node that a pending or moving pod is placed on cannot go. So such a pod gets a Provisioner's node only if no other
/// has room, and one of the `candidates` last of all.
pub fn simulator<'a>(
    problem: &'a Problem,
    snapshot: &Snapshot,
    candidates: impl IntoIterator<Item = usize>,
) -> Simulator<'a> {
    let provisioned = snapshot.hosts.iter().positions(Host::is_provisioned);
    Simulator::sparing(problem, &candidates.into_iter().chain(provisioned).unique().collect_vec())
}

/// Lets the running `commands` claim the room for their pods, those that are furthest first.
///
/// Returns what each command still has to launch, or `None` for one whose pods no longer have a place.
pub fn simulate(
    simulator: &mut Simulator,
    snapshot: &Snapshot,
    commands: &[RunningCommand],
) -> Vec<Option<Vec<Launch>>> {
    let hosts = snapshot.provisioned_hosts();
    let hosts_of = |machines: &[FleetMachine]| {
        machines.iter().filter_map(|machine| hosts.get(machine.name()).copied()).collect_vec()
    };
    simulator.expect(commands.len());
    let mut launches = vec![None; commands.len()];
    let order = commands
        .iter()
        .enumerate()
        .sorted_by_key(|(_, command)| (command.record.replacements.is_none(), command.record.since));
    for (index, command) in order {
        let may_launch = command.record.replacements.is_none();
        let max_price = if may_launch { command.left_to_spend() } else { 0 };
        let settled = simulator.settle(&Evacuation {
            nodes: &hosts_of(&command.machines),
            max_price,
            tries_several_orders: may_launch,
        });
        // Other pods may have got onto a replacement before it was reserved.
        let is_overfull = hosts_of(&command.replacements).into_iter().any(|host| simulator.is_overfull(host));
        launches[index] = settled.ok().filter(|_| !is_overfull);
    }
    launches
}
