//! Deciding a command again on the cluster as it is now: before it launches its replacements, before it drains, and
//! when its pods have lost their places.

use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::progress::{CANCELLED, Step};
use engine::keep::Blocker;
use engine::lifecycle::node::Taint;
use engine::schedule::Launch;
use engine::schedule::selection::PREFER_NO_SCHEDULE;
use engine::time::after;
use itertools::{Itertools, izip};
use jiff::Timestamp;
use machinist::api::{names, resources};
use machinist::cluster::Error;

use super::commands::{self, Commands, RunningCommand};
use super::plans::{self, Outlook, PlanUpdate, Planner};
use super::{Disruption, candidates};
use crate::fleet::pool::{LaunchPurpose, Launched, Provisioner, Provisioners, launch_machines};
use crate::fleet::snapshot::Snapshot;
use crate::fleet::{FleetMachine, Learner};
use crate::loops::scale_down::{Confirmation, Confirmations};

/// How soon a command is reviewed again that has had to wait.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);

enum Verdict {
    Launch(Vec<Launch>),
    Commit,
    /// The command goes back to launch more.
    Extend,
    Wait,
    Undo(String),
}

pub struct Review {
    snapshot: Snapshot,
    plans: PlanUpdate,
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
        let steps = commands::next_steps(disruption, &running, now);
        // This is read before the snapshot. A replacement that loses its taint during the simulation still has it in
        // the snapshot, and its command must not be undone for that.
        let were_settling = running.iter().map(|command| has_settling_replacement(command, now)).collect_vec();
        let snapshot = plans::snapshot(disruption, provisioners, now);
        let planner = Planner::new(disruption, provisioners, &snapshot);
        let outlooks = planner.simulate(&snapshot.problem(), &running, []).outlooks;
        let plans = planner.update(&running, &outlooks);

        let mut verdicts = Vec::new();
        for (command, step, outlook, was_settling) in izip!(running, steps, outlooks, were_settling) {
            let confirmations: Option<Vec<_>> =
                command.machines.iter().map(|machine| confirmed.get(&machine.id.uid)).collect();
            let Some(confirmations) = confirmations.filter(|_| step.needs_review()) else { continue };
            let mut machines = command.machines.iter().zip(confirmations);
            let objection = machines
                .find_map(|(machine, confirmation)| objection(disruption, &command, machine, confirmation, now));
            let verdict = objection.map_or_else(|| verdict(&command, step, outlook, was_settling, now), Verdict::Undo);
            verdicts.push((command, verdict));
        }
        Self { snapshot, plans, verdicts }
    }

    pub async fn apply(
        &self,
        disruption: &Disruption,
        provisioners: &Provisioners,
        now: Timestamp,
    ) -> Result<(), Error> {
        // The steering has to be in place before a drain asks to evict.
        self.plans.publish(disruption, disruption.scheduling.target.pacer.steering().going_later.clone(), now);
        let mut failure = None;
        for (command, verdict) in &self.verdicts {
            let outcome = match verdict {
                Verdict::Launch(launches) => self.launch(disruption, provisioners, command, launches, now).await,
                Verdict::Commit => command.commit(disruption, now).await,
                Verdict::Extend => command.extend(disruption).await,
                Verdict::Wait => {
                    postpone(disruption, command, now);
                    Ok(())
                }
                Verdict::Undo(why) => learn_taints(command, now).await.and(command.undo(disruption, why, now).await),
            };
            failure = failure.or(outcome.err());
        }
        failure.map_or(Ok(()), Err)
    }

    async fn launch(
        &self,
        disruption: &Disruption,
        provisioners: &Provisioners,
        command: &RunningCommand,
        launches: &[Launch],
        now: Timestamp,
    ) -> Result<(), Error> {
        let purpose = LaunchPurpose::Command(&command.record.id);
        match launch_machines(&disruption.scheduling, provisioners, launches, &self.snapshot.pods, purpose).await {
            Ok(Launched::All) => command.record_launched(launches.len()).await,
            Ok(Launched::Probing) => {
                postpone(disruption, command, now);
                Ok(())
            }
            Err(error) if error.is_permanent() => command.undo(disruption, &error.to_string(), now).await,
            Err(error) => Err(error),
        }
    }
}

fn postpone(disruption: &Disruption, command: &RunningCommand, now: Timestamp) {
    disruption.memory.lock().command(&command.record.id).next_review = Some(after(now, REVIEW_INTERVAL));
}

fn verdict(command: &RunningCommand, step: Step, outlook: Outlook, was_settling: bool, now: Timestamp) -> Verdict {
    let surprising_taint = || command.replacements.iter().flat_map(undeclared_taints).next();
    match (outlook, step) {
        (Outlook::Placed(plan), Step::Launch) => Verdict::Launch(plan.launches),
        (Outlook::Placed(_), Step::Commit) => Verdict::Commit,
        (Outlook::Placed(_), _) => Verdict::Wait,
        // Undoing the command now would delete a node that is about to be used.
        (Outlook::Contested, _) if command.replacements.iter().any(|each| each.observed().progress.is_recent(now)) => {
            Verdict::Wait
        }
        _ if was_settling || has_settling_replacement(command, now) => Verdict::Wait,
        (outlook, _) => match (surprising_taint(), outlook) {
            (Some(taint), _) => {
                Verdict::Undo(format!("a replacement has the taint {}, which is not declared", taint.key))
            }
            (None, Outlook::NeedsMore(_)) => Verdict::Extend,
            (None, _) => Verdict::Undo("its pods no longer have a place at that price".into()),
        },
    }
}

/// Returns the taints that keep pods off the machine's Node, although the machine does not declare them.
fn undeclared_taints(machine: &FleetMachine) -> Vec<Taint> {
    let Some((node, Ok(spec))) = machine.node().zip(machine.provisioned().map(|own| own.node_spec())) else {
        return Vec::new();
    };
    let is_declared = |taint: &Taint| spec.taints.iter().chain(&spec.startup_taints).any(|own| own.same_slot(taint));
    let blocking =
        node.settings.taints.iter().filter(|taint| taint.effect != PREFER_NO_SCHEDULE && !names::is_transient(taint));
    blocking.filter(|taint| !is_declared(taint)).cloned().collect()
}

fn has_settling_replacement(command: &RunningCommand, now: Timestamp) -> bool {
    command.replacements.iter().any(|replacement| is_settling(replacement, now))
}

/// Whether an agent may be about to take a taint off the machine's Node, or to announce its devices.
fn is_settling(machine: &FleetMachine, now: Timestamp) -> bool {
    let lacks_devices = machine.node().zip(machine.state().launch.as_ref()).is_some_and(|(node, launch)| {
        resources(&launch.allocatable).iter().any(|(name, amount)| amount > 0 && node.allocatable.get(name) == 0)
    });
    machine.observed().progress.is_recent(now) && (lacks_devices || !undeclared_taints(machine).is_empty())
}

/// Has the Provisioners of the command's unused replacements expect those Nodes' taints on their next.
async fn learn_taints(command: &RunningCommand, now: Timestamp) -> Result<(), Error> {
    let settled =
        command.replacements.iter().filter(|machine| !machine.observed().progress.is_recent(now)).collect_vec();
    for machine in settled {
        let taints = undeclared_taints(machine);
        let Some((provisioner, node)) = machine.api.provisioner_of(&**machine).zip(machine.node()) else { continue };
        if !taints.is_empty() {
            let pool = Learner::Provisioner(provisioner);
            let mut lessons = pool.lessons(&machine.api.context);
            lessons.learn_taints(taints, node.name(), now);
            pool.store(&machine.api, lessons).await?;
        }
    }
    Ok(())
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
    let has_begun = command.has_launched() || !command.replacements.is_empty();
    let Some(node) = &confirmed.node else { return Some("its Node is gone".into()) };
    let allows = |provisioner: Arc<dyn Provisioner>| {
        candidates::is_overdue(&*provisioner, &**machine, now)
            || provisioner.budget().is_ok_and(|budget| budget.allows_command(record.reason, has_begun, now))
    };
    if !machine.api.provisioner_of(&**machine).is_some_and(allows) {
        return Some(CANCELLED.into());
    }
    let pods = disruption.scheduling.target.workload_of(node);
    if let Some(pod) = pods.iter().find(|pod| record.reason.is_cancelled_by(pod.created, record.since)) {
        return Some(format!("pod {} has come", pod.id.key));
    }
    // Once a command has begun, a disruption budget that other drains have used up only makes its drain wait.
    let mut blockers = candidates::blockers(machine, record.reason, now);
    blockers.retain(|blocker| !(has_begun && matches!(blocker, Blocker::Budget { .. })));
    let obstacle = candidates::obstacle(&disruption.scheduling, blockers.first(), node, record.reason);
    obstacle.map(|why| why.message).or(confirmed.driver.clone().err().map(|trouble| trouble.message))
}
