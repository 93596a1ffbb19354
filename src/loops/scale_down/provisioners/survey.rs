//! Looking at every machine: choosing the commands to begin, and saying why the other machines stay.
//!
//! `inspect` previews with [`Survey::decide`].

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::spending::{self, ClusterNode, PoolMachine};
use engine::disrupt::{self, Allowance, DisruptionReason, Stay};
use engine::keep::Removal;
use engine::time::after;
use engine::{Explanation, Reason};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::names;
use machinist::api::state::Command;
use machinist::cluster::{Error, Key};

use super::candidates::Candidate;
use super::commands::{self, Commands};
use super::{Disruption, review, watches};
use crate::fleet::machine::Machine;
use crate::fleet::pool::{Provisioners, ReadyProvisioner};
use crate::fleet::snapshot::{Scheduling, Snapshot};
use crate::fleet::{Fleet, FleetMachine, ServedApi};

/// One reconcile writes at most this many statuses, so that the running commands do not wait for thousands.
const MAX_STATUS_WRITES: usize = 100;

pub struct Survey {
    /// The machines that are simply in service, the oldest first.
    pub candidates: Vec<Candidate>,
    pub commands: Vec<NewCommand>,
    /// The Nodes that node groups were removing when the survey began. It has left room for their pods.
    group_removals: HashSet<Arc<str>>,
}

pub struct NewCommand {
    /// The indexes of the candidates that go.
    pub candidates: Vec<usize>,
    pub reason: DisruptionReason,
    pub plan: disrupt::Command,
}

impl Survey {
    pub fn decide(disruption: &Disruption, provisioners: &Provisioners, allowance: Allowance, now: Timestamp) -> Self {
        let mut candidates = Vec::new();
        for (pool, ready) in provisioners.ready.iter().enumerate() {
            let machines = ready.machines().into_iter().map(|machine| FleetMachine { api: ready.api.clone(), machine });
            candidates.extend(
                machines.filter_map(|machine| Candidate::observe(disruption, provisioners, pool, machine, now)),
            );
        }
        candidates.sort_by_key(|candidate| candidate.machine.created);
        if candidates.iter().all(|candidate| candidate.reason.is_none()) {
            return Self { candidates, commands: Vec::new(), group_removals: HashSet::new() };
        }

        let group_removals = group_removals(&disruption.scheduling);
        let snapshot = review::snapshot(disruption, provisioners, now);
        let problem = snapshot.problem();
        let hosts = snapshot.provisioned_hosts();
        let eligible =
            candidates.iter().enumerate().filter_map(|(index, Candidate { machine, pool, price, reason, .. })| {
                Some((
                    index,
                    disrupt::Candidate {
                        node: *hosts.get(machine.name())?,
                        pool: *pool,
                        price: *price,
                        reason: (*reason)?,
                    },
                ))
            });
        let (indexes, eligible): (Vec<_>, Vec<_>) = eligible.unzip();
        let most_urgent_first = eligible.iter().sorted_by_key(|candidate| candidate.reason);
        let mut simulator = review::simulator(&problem, &snapshot, most_urgent_first.map(|candidate| candidate.node));
        review::simulate(&mut simulator, &snapshot, &Commands::observe(&disruption.fleet).running);
        let min_savings = disruption.fleet.context.settings.provisioner.disruption.min_savings;
        let choice = disrupt::choose(&mut simulator, &eligible, allowance, min_savings);

        for (&index, stay) in indexes.iter().zip(&choice.stays) {
            let Some(stay) = stay else { continue };
            let candidate = &mut candidates[index];
            candidate.reason = None;
            candidate.status.stays =
                Some(explain(stay, &provisioners.ready[candidate.pool], provisioners, &snapshot, now));
            // A node that cannot go for lack of room had better be used.
            candidate.status.is_closed &= !matches!(stay, Stay::NoPlace(_));
        }
        let new_command = |plan: disrupt::Command| NewCommand {
            candidates: plan.candidates.iter().map(|&chosen| indexes[chosen]).collect(),
            reason: eligible[plan.candidates[0]].reason,
            plan,
        };
        Self { commands: choice.commands.into_iter().map(new_command).collect(), candidates, group_removals }
    }

    /// Returns when to decide again.
    pub(super) async fn apply(
        self,
        disruption: &Disruption,
        provisioners: &Provisioners,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, Error> {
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
            context.unavailable_offerings.of(&ready.resolved.catalogue).last_failure.is_some()
        };
        let mut stays = self.candidates.iter().filter_map(|candidate| candidate.status.stays.as_ref());
        let must_poll = provisioners.ready.iter().any(has_failed_launch)
            || stays.any(|why| {
                matches!(why.reason, Reason::Budget | Reason::Needed | Reason::NoPlace | Reason::RunningJob)
            });
        let next_minute = after(now, Duration::from_secs((60 - now.as_second().rem_euclid(60)).unsigned_abs()));
        Ok(self
            .candidates
            .iter()
            .filter_map(|candidate| candidate.requeue_at)
            .chain(must_poll.then_some(next_minute))
            .min())
    }

    async fn begin(&self, disruption: &Disruption, command: &NewCommand, now: Timestamp) -> Result<(), Error> {
        let machines = command.candidates.iter().map(|&index| self.candidates[index].machine.clone()).collect_vec();
        let record = Command {
            id: uuid::Uuid::new_v4().to_string(),
            reason: command.reason,
            machines: machines.iter().map(|machine| machine.name().into()).collect(),
            since: now,
            max_price: Some(command.plan.max_price).filter(|&limit| limit < u64::MAX),
            replacements: None,
            draining: false,
        };
        let stored = commands::store(&machines, &record).await;
        if let Some(refusal) = stored.as_ref().err().filter(|error| error.is_permanent()) {
            for machine in &machines {
                disruption.record_undone(machine.name(), &refusal.to_string(), now);
            }
        }
        stored
    }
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
        Reason::Waiting | Reason::NotEmpty | Reason::Needed | Reason::MoveUndone => {}
        Reason::NoCheaperOption => api.context.events.normal(machine, "Unconsolidatable", &why.message),
        _ => api.context.events.normal(machine, "DeprovisioningBlocked", &why.message),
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
    let name = own.provisioner.name();
    match stay {
        Stay::Needed => Explanation::new(Reason::Needed, "A pod that is pending or being moved is about to use it"),
        Stay::PoolBudget => {
            let message = match own.provisioner.budget() {
                Err(invalid) => format!("Provisioner {name}: {invalid}"),
                Ok(_) if own.provisioner.is_marked(names::PAUSED) => format!("Provisioner {name} is paused"),
                Ok(budget) if !budget.is_open(now) => format!("Provisioner {name} is outside its {}", names::WINDOWS),
                Ok(_) => format!("The {} of Provisioner {name} allows no more", names::BUDGET),
            };
            Explanation::new(Reason::Budget, message)
        }
        Stay::FleetBudget => Explanation::new(Reason::Budget, "--max-disrupted-nodes allows no more"),
        Stay::NotCheaper => Explanation::new(Reason::NoCheaperOption, "No other place for its pods saves enough"),
        Stay::NoPlace(pods) => {
            let pod = pods.pods.first().map(|&pod| snapshot.pods[pod].id.key.to_string()).unwrap_or_default();
            Explanation::new(
                Reason::NoPlace,
                format!("There is no other place for pod {pod}: {}", provisioners.obstacles(pods).join("; ")),
            )
        }
    }
}

fn pool_machine(api: &ServedApi, machine: &dyn Machine) -> PoolMachine {
    let observed = machine.observed();
    let mut view = PoolMachine {
        has_registered: observed.has_registered,
        is_replacement: machine.is_replacement(),
        is_deleted: machine.deleted,
        is_in_command: machine.is_in_command(),
        stage: observed.progress.stage,
        is_kept_for_volume: false,
    };
    // Volumes matter only for a machine that would otherwise be leaving, and looking for them is not cheap.
    if view.is_leaving() {
        view.is_kept_for_volume =
            api.occupancy(machine).is_some_and(|occupancy| occupancy.blocking_volume(Removal::Replacement).is_some());
    }
    view
}

/// Returns the Provisioner's machines as its disruption budget counts them.
pub fn budgeted_machines(api: &ServedApi, provisioner: &Key) -> Vec<PoolMachine> {
    let machines = api.machines_of_provisioner(provisioner);
    machines.iter().map(|machine| pool_machine(api, &**machine)).filter(|machine| machine.is_budgeted()).collect()
}

/// Returns how many more nodes may begin to leave, of each ready Provisioner and of the whole cluster.
pub fn allowance(fleet: &Fleet, scheduling: &Scheduling, provisioners: &Provisioners, now: Timestamp) -> Allowance {
    let of_pool = |ReadyProvisioner { api, provisioner, .. }: &ReadyProvisioner| {
        provisioner
            .budget()
            .map_or(0, |budget| spending::pool_allowance(&budget, &budgeted_machines(api, provisioner.key()), now))
    };
    let mut leaving = HashSet::new();
    for api in fleet.provisioner_apis() {
        let machines = api.machines.all().into_iter().filter(|machine| pool_machine(api, &**machine).is_leaving());
        leaving.extend(machines.filter_map(|machine| Some(machine.node()?.id.uid.clone())));
    }
    let nodes = scheduling.target.nodes.all().into_iter().map(|node| ClusterNode {
        is_leaving: node.deleted || node.settings.unschedulable || leaving.contains(&node.id.uid),
        is_ready: node.is("Ready"),
        created: node.created,
    });
    let settings = &fleet.context.settings;
    let limit = settings.provisioner.disruption.max_disrupted_nodes;
    Allowance {
        pools: provisioners.ready.iter().map(of_pool).collect(),
        fleet: spending::cluster_allowance(limit, &nodes.collect_vec(), settings.defaults.creation_timeout, now),
    }
}
