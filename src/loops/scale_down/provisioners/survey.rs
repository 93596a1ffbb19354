//! Looking at every machine: choosing the commands to begin, and saying why the other machines stay.
//!
//! `inspect` previews with [`Survey::decide`].

use std::collections::HashSet;
use std::sync::Arc;

use engine::disrupt::balanced::Threshold;
use engine::disrupt::{self, Allowance, DisruptionReason, Situation, Stay};
use engine::schedule::Launch;
use engine::time::{after, next_minute};
use engine::{Explanation, Reason};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::names;
use machinist::api::state::{Command, DeletedBy};
use machinist::cluster::Error;

use super::candidates::{self, Candidate};
use super::commands::{self, Commands, RunningCommand};
use super::plans::{self, PlanUpdate, Planner, RememberedPlan, Simulation};
use super::{Disruption, watches};
use crate::fleet::FleetMachine;
use crate::fleet::machine::Machine;
use crate::fleet::pool::{Provisioner, Provisioners, ReadyProvisioner};
use crate::fleet::snapshot::{Departure, Host, Scheduling, Snapshot};

/// One reconcile writes at most this many statuses, so that the running commands do not wait for thousands.
const MAX_STATUS_WRITES: usize = 100;

#[derive(Default)]
pub struct Survey {
    /// The machines that are simply in service, the oldest first.
    pub candidates: Vec<Candidate>,
    pub commands: Vec<NewCommand>,
    /// The Nodes that node groups were removing when the survey began. It has left room for their pods.
    group_removals: HashSet<Arc<str>>,
    plans: PlanUpdate,
    /// These two are as in [`disrupt::Choice`], by the Nodes' names.
    going_later: HashSet<Arc<str>>,
    receiving: Option<HashSet<Arc<str>>>,
}

pub struct NewCommand {
    /// The indexes of the candidates that go.
    pub candidates: Vec<usize>,
    pub reason: DisruptionReason,
    pub launches: Vec<Launch>,
    max_price: u64,
    plan: RememberedPlan,
}

impl Survey {
    pub fn decide(disruption: &Disruption, provisioners: &Provisioners, allowance: Allowance, now: Timestamp) -> Self {
        let mut candidates = Vec::new();
        for (pool, ready) in provisioners.ready.iter().enumerate() {
            let budget = ready.provisioner.budget().ok();
            let machines = ready.machines().into_iter().map(|machine| FleetMachine { api: ready.api.clone(), machine });
            candidates.extend(machines.filter_map(|machine| {
                Candidate::observe(disruption, provisioners, pool, budget.as_ref(), machine, now)
            }));
        }
        candidates.sort_by_key(|candidate| candidate.machine.created);
        let mut survey = Self { candidates, ..Self::default() };
        let running = Commands::observe(&disruption.fleet).running;
        if survey.candidates.iter().any(Candidate::is_due) || running.iter().any(RunningCommand::has_machines_left) {
            survey.simulate(disruption, provisioners, &running, allowance, now);
        } else {
            let emptied =
                survey.candidates.iter().filter(|candidate| candidate.is_empty && candidate.prospect.is_some());
            survey.going_later =
                emptied.filter_map(|candidate| Some(candidate.machine.node()?.id.key.name.clone())).collect();
            survey.receiving = Some(HashSet::new());
        }
        survey
    }

    fn simulate(
        &mut self,
        disruption: &Disruption,
        provisioners: &Provisioners,
        running: &[RunningCommand],
        allowance: Allowance,
        now: Timestamp,
    ) {
        self.group_removals = group_removals(&disruption.scheduling);
        let snapshot = plans::snapshot(disruption, provisioners, now);
        let problem = snapshot.problem();
        let planner = Planner::new(disruption, provisioners, &snapshot);
        let replacement =
            |candidate: &Candidate| candidate.prospect.and_then(|_| planner.replacements.of(&candidate.machine));
        let static_replacements = self.candidates.iter().map(replacement).collect_vec();
        let (indexes, eligible) = self.eligible(&disruption.scheduling, provisioners, &snapshot, &static_replacements);
        let most_urgent_first = eligible.iter().sorted_by_key(|candidate| (candidate.reason, !candidate.was_going));

        let Simulation { mut simulator, outlooks, replacements } =
            planner.simulate(&problem, running, most_urgent_first.map(|candidate| candidate.node));
        self.plans = planner.update(running, &outlooks);

        // Which of the Provisioners' nodes go later is decided anew.
        simulator.put_back(&snapshot.hosts.iter().positions(Host::is_provisioned).collect_vec());
        let settings = &disruption.fleet.context.settings;
        let is_consolidating = running.iter().any(|RunningCommand { record, .. }| {
            record.reason == DisruptionReason::Underutilized
                && now < after(record.since, settings.defaults.creation_timeout)
        });
        let min_savings = settings.provisioner.disruption.min_savings;
        let situation = Situation { allowance, min_savings, replacements: &replacements, is_consolidating };
        let choice = disrupt::choose(&mut simulator, &eligible, situation);

        for (&index, stay) in indexes.iter().zip(&choice.stays) {
            let candidate = &mut self.candidates[index];
            let Some(stay) = stay.as_ref().filter(|_| candidate.is_due()) else { continue };
            let stay = if candidate.is_held_by_budget { &Stay::PoolBudget } else { stay };
            candidate.status.stays = Some(match (stay, &candidate.only_for_buffer) {
                (Stay::NotCheaper | Stay::NoPlace(_), Some(buffer)) => candidates::holds_headroom(buffer),
                _ => explain(stay, &provisioners.ready[candidate.pool], provisioners, &snapshot, now),
            });
            // A node that cannot go for lack of room had better be used.
            candidate.status.is_closed &= !matches!(stay, Stay::NoPlace(_));
        }
        let name = |host: usize| Arc::from(snapshot.hosts[host].name());
        self.going_later = choice.going_later.into_iter().map(name).collect();
        self.receiving = choice.receiving.map(|hosts| hosts.into_iter().map(name).collect());
        let new_command = |command: disrupt::Command| NewCommand {
            candidates: command.candidates.iter().map(|&chosen| indexes[chosen]).collect(),
            reason: eligible[command.candidates[0]].reason,
            max_price: command.max_price,
            plan: RememberedPlan::of(&command.plan, &snapshot, provisioners),
            launches: command.plan.launches,
        };
        self.commands = choice.commands.into_iter().map(new_command).collect();
    }

    /// Returns the candidates that may go, as their indexes and as the engine takes them.
    fn eligible<'l>(
        &self,
        scheduling: &Scheduling,
        provisioners: &Provisioners,
        snapshot: &Snapshot,
        replacements: &'l [Option<Launch>],
    ) -> (Vec<usize>, Vec<disrupt::Candidate<'l>>) {
        let hosts = snapshot.provisioned_hosts();
        let thresholds = provisioners.ready.iter().map(|ready| threshold(scheduling, ready)).collect_vec();
        let describe = |(index, candidate): (usize, &Candidate)| {
            let Candidate { pool, price, has_moved_pods, is_overdue, .. } = *candidate;
            let (reason, timing) = candidate.prospect?;
            let node = *hosts.get(&*candidate.machine.id.uid)?;
            let host = &snapshot.hosts[node];
            let min_saving = thresholds[pool]
                .map_or(0, |threshold| threshold.min_saving(scheduling.target.disruption_cost(host.node.as_deref())));
            let was_going = host.departure == Departure::Later;
            let replacement = replacements[index].as_ref();
            Some((
                index,
                disrupt::Candidate {
                    node,
                    pool,
                    price,
                    reason,
                    timing,
                    was_going,
                    has_moved_pods,
                    min_saving,
                    is_overdue,
                    replacement,
                },
            ))
        };
        self.candidates.iter().enumerate().filter_map(describe).unzip()
    }

    /// Returns when to decide again.
    pub(super) async fn apply(
        mut self,
        disruption: &Disruption,
        provisioners: &Provisioners,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, Error> {
        if let Some(receiving) = self.receiving.take() {
            disruption.memory.lock().receiving = receiving;
        }
        self.plans.publish(disruption, std::mem::take(&mut self.going_later), now);

        // One Machine that may not be written must not stop the others.
        let mut refusal = None;
        if !self.commands.is_empty() {
            // A survey takes too long to hold the lock, so a group may have come to count on one of these nodes since.
            let _lock = disruption.scheduling.commit_lock.lock().await;
            if !group_removals(&disruption.scheduling).is_subset(&self.group_removals) {
                return Ok(Some(now));
            }
            for command in &self.commands {
                match self.begin(disruption, command, now).await {
                    Err(error) if error.is_permanent() => refusal = Some(error),
                    outcome => outcome?,
                }
            }
        }
        let is_outdated = |candidate: &&Candidate| {
            candidate.machine.provisioned().is_some_and(|own| own.disruption_patch(&candidate.status).is_some())
        };
        let outdated = self.candidates.iter().filter(is_outdated).take(MAX_STATUS_WRITES + 1).collect_vec();
        for candidate in outdated.iter().take(MAX_STATUS_WRITES) {
            match write_status(candidate).await {
                Err(error) if error.is_conflict() => disruption.trigger_after(watches::LATER),
                Err(error) if error.is_permanent() => refusal = Some(error),
                outcome => outcome?,
            }
        }
        for candidate in
            self.candidates.iter().filter(|candidate| candidate.is_overdue && candidate.status.stays.is_some())
        {
            match delete_overdue(candidate).await {
                Err(error) if error.is_permanent() => refusal = Some(error),
                outcome => outcome?,
            }
        }
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        if outdated.len() > MAX_STATUS_WRITES {
            return Ok(Some(now));
        }

        // No watch tells of a disruption window that opens, which it does on the minute, or of capacity that comes
        // back.
        let context = &disruption.fleet.context;
        let has_failed_launch = |ready: &ReadyProvisioner| {
            context.unavailable_offerings.of(&ready.resolved.catalogue, now).last_failure.is_some()
        };
        let mut stays = self.candidates.iter().filter_map(|candidate| candidate.status.stays.as_ref());
        let must_poll = provisioners.ready.iter().any(has_failed_launch)
            || self.candidates.iter().any(|candidate| candidate.is_held_by_budget)
            || stays.any(|why| {
                matches!(why.reason, Reason::Budget | Reason::Needed | Reason::NoPlace | Reason::RunningJob)
            });
        let is_any_stranded = disruption.memory.lock().commands.values().any(|own| own.stranded_since.is_some());
        let moments =
            [must_poll.then(|| next_minute(now)), is_any_stranded.then(|| after(now, commands::MAX_STRANDED_TIME))];
        Ok(self.candidates.iter().map(|candidate| candidate.requeue_at).chain(moments).flatten().min())
    }

    async fn begin(&self, disruption: &Disruption, command: &NewCommand, now: Timestamp) -> Result<(), Error> {
        let machines = command.candidates.iter().map(|&index| self.candidates[index].machine.clone()).collect_vec();
        let record = Command {
            id: uuid::Uuid::new_v4().to_string(),
            reason: command.reason,
            machines: machines.iter().map(|machine| machine.name().into()).collect(),
            since: now,
            max_price: Some(command.max_price).filter(|&limit| limit < u64::MAX),
            replacements: None,
            draining: false,
        };
        disruption.memory.lock().command(&record.id).plan = command.plan.clone();
        let stored = commands::store(&machines, &record).await;
        if let Some(refusal) = stored.as_ref().err().filter(|error| error.is_permanent()) {
            for machine in &machines {
                disruption.memory.lock().record_undone(machine.name(), &refusal.to_string(), now);
            }
        }
        stored
    }
}

/// Returns what a consolidation has to save in a pool whose policy is `Balanced`.
fn threshold(scheduling: &Scheduling, ready: &ReadyProvisioner) -> Option<Threshold> {
    let describe = |machine: Arc<dyn Machine>| {
        let price = ready.resolved.current_price(machine.state().launch.as_deref()?);
        Some((price, scheduling.target.disruption_cost(machine.node().as_deref())))
    };
    ready.spec.disruption.is_balanced.then(|| Threshold::of_pool(ready.machines().into_iter().filter_map(describe)))
}

/// Deletes a machine that is overdue, and that no move can take. Its pods get new machines as they can.
async fn delete_overdue(Candidate { machine, .. }: &Candidate) -> Result<(), Error> {
    let api = &machine.api;
    api.catch_up_on_provisioners().await?;
    let now = Timestamp::now();
    let still_holds = |provisioner: Arc<dyn Provisioner>| {
        candidates::is_overdue(&*provisioner, &**machine, now)
            && ReadyProvisioner::observe(api, &provisioner, now).is_ok()
    };
    let latest = api.machines.get(machine.key()).filter(|latest| latest.id.uid == machine.id.uid && !latest.deleted);
    if let Some(latest) = latest.filter(|_| api.provisioner_of(&**machine).is_some_and(still_holds)) {
        api.delete_machine(&*latest, DeletedBy::Manager).await?;
        let message = "Deleting it without a replacement: expireAfter and terminationGracePeriod are over";
        commands::announce(machine, |events| events.terminating, message);
    }
    Ok(())
}

fn group_removals(scheduling: &Scheduling) -> HashSet<Arc<str>> {
    let tainted = scheduling.target.nodes.all().into_iter().filter(|node| node.has_taint(TO_BE_DELETED));
    tainted.map(|node| node.id.uid.clone()).collect()
}

/// Writes the candidate's status, and records an event if there is a new reason for it to stay that a user should know.
async fn write_status(Candidate { machine, status, .. }: &Candidate) -> Result<(), Error> {
    let api = &machine.api;
    let is_unchanged = |latest: &dyn Machine| {
        latest.id.uid == machine.id.uid && latest.observed().progress == machine.observed().progress
    };
    let Some(latest) = api.machines.get(machine.key()).filter(|latest| is_unchanged(&**latest)) else { return Ok(()) };
    let Some(provisioned) = latest.provisioned() else { return Ok(()) };
    api.machines.amend_status(&latest, provisioned.disruption_patch(status)).await?;

    let Some(why) = status.stays.as_ref().filter(|_| provisioned.disruption_status().stays != status.stays) else {
        return Ok(());
    };
    match why.reason {
        Reason::Waiting | Reason::NotEmpty | Reason::Needed | Reason::MoveUndone | Reason::Headroom => {}
        Reason::NoCheaperOption => api.context.events.normal(machine, "Unconsolidatable", &why.message),
        _ => commands::announce(machine, |events| events.blocked, &why.message),
    }
    Ok(())
}

fn explain(
    stay: &Stay,
    own: &ReadyProvisioner,
    provisioners: &Provisioners,
    snapshot: &Snapshot,
    now: Timestamp,
) -> Explanation {
    let pool = own.provisioner.title();
    match stay {
        Stay::Needed => Explanation::new(Reason::Needed, "A pod that is pending or being moved is about to use it"),
        Stay::PoolBudget => {
            let message = match own.provisioner.budget() {
                Err(invalid) => format!("{pool}: {invalid}"),
                Ok(_) if own.provisioner.is_marked(names::PAUSED) => format!("{pool} is paused"),
                Ok(budget) if !budget.is_open(now) => format!("{pool} is outside its {}", names::WINDOWS),
                Ok(_) => format!("The {} of {pool} allows no more", own.spec.node.kind.spelling.budget),
            };
            Explanation::new(Reason::Budget, message)
        }
        Stay::FleetBudget => Explanation::new(Reason::Budget, "--max-disrupted-nodes allows no more"),
        Stay::NotCheaper => Explanation::new(Reason::NoCheaperOption, "No other place for its pods saves enough"),
        Stay::LaterWave => Explanation::new(Reason::Waiting, "It goes in a later move, together with other nodes"),
        Stay::NoPlace(all) => {
            let Some(pods) = all.first() else {
                return Explanation::new(Reason::NoPlace, "Its pods have no other place");
            };
            let pod = pods.pods.first().map(|&pod| snapshot.pods[pod].title()).unwrap_or_default();
            Explanation::new(
                Reason::NoPlace,
                format!("There is no other place for {pod}: {}", provisioners.obstacles(pods).join("; ")),
            )
        }
    }
}
