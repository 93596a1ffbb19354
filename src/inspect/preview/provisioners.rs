//! What the Provisioners would do now.

use std::sync::Arc;

use engine::disrupt::{Allowance, PerReason};
use engine::schedule::{self, Destination};
use engine::{Explanation, Reason};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::SIZE_SCHEDULE;

use super::{Horizon, Launches, Placement, Preview};
use crate::fleet::pool::{Provisioners, ReadyProvisioner, StaticPlan, allowance};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Fleet, FleetMachine};
use crate::inspect::price::Shape;
use crate::inspect::{Kind, Subject};
use crate::loops::scale_down::provisioners::{Disruption, Survey};
use crate::loops::scale_up::{Declined, ProvisionerPlan};

pub fn preview(
    fleet: &Arc<Fleet>,
    scheduling: &Arc<Scheduling>,
    declined: &Declined,
    horizon: Horizon,
    preview: &mut Preview,
    now: Timestamp,
) {
    let provisioners = Provisioners::observe(fleet, now);
    record_scale_up(&provisioners, &ProvisionerPlan::decide(fleet, scheduling, &provisioners, declined, now), preview);
    record_resizing(scheduling, &provisioners, preview, now);
    record_running_commands(&provisioners, preview);
    let allowance = match horizon {
        Horizon::Now => allowance(fleet, scheduling, &provisioners, now),
        Horizon::Eventually => eventual_allowance(&provisioners, now),
    };
    let survey = Survey::decide(&Disruption::new(fleet, scheduling), &provisioners, allowance, now);
    record_scale_down(&provisioners, &survey, preview);
}

fn eventual_allowance(provisioners: &Provisioners, now: Timestamp) -> Allowance {
    let of_pool = |ready: &ReadyProvisioner| {
        let budget = ready.provisioner.budget();
        let is_open = |reason| budget.as_ref().is_ok_and(|budget| budget.allows(reason, 1, 0, now) > 0);
        PerReason::new(|reason| if is_open(reason) { usize::MAX } else { 0 })
    };
    Allowance { pools: provisioners.ready.iter().map(of_pool).collect(), fleet: usize::MAX }
}

fn subject(ready: &ReadyProvisioner) -> Subject {
    Subject::new(Kind::Provisioner, ready.api.api, ready.provisioner.key())
}

fn machine_subject(machine: &FleetMachine) -> Subject {
    Subject::new(Kind::Machine, machine.api.api, machine.key())
}

pub fn new_machines(provisioners: &Provisioners, launches: &[schedule::Launch]) -> Vec<(Subject, Shape)> {
    let new_machine = |launch: &schedule::Launch| {
        let ready = &provisioners.ready[launch.pool];
        let offering = ready.resolved.offering(launch.instance_type, launch.offering);
        (
            subject(ready),
            Shape { instance_type: offering.instance_type, zone: offering.zone, price: Some(launch.price) },
        )
    };
    launches.iter().map(new_machine).collect()
}

fn record_scale_up(
    provisioners: &Provisioners,
    ProvisionerPlan { snapshot, plan }: &ProvisionerPlan,
    preview: &mut Preview,
) {
    let new = new_machines(provisioners, &plan.launches);
    for &(pod, destination) in &plan.placements {
        let placement = match destination {
            Destination::Node(host) => Placement::on(&snapshot.hosts[host]),
            Destination::Launch(launch) => {
                Placement::New { pool: new[launch].0.clone(), node: format!("a new {}", new[launch].1) }
            }
        };
        preview.place(&snapshot.pods[pod], placement);
    }
    let not_ready = provisioners.not_ready.iter().filter_map(|(api, provisioner, not_ready)| {
        let why = Explanation::new(Reason::NotReady, &not_ready.trouble()?.message);
        Some((Some(Subject::new(Kind::Provisioner, api.api, provisioner.key())), why))
    });
    for pods in &plan.unschedulable {
        let obstacles = provisioners.ready.iter().zip(&pods.obstacles);
        let objections = obstacles
            .map(|(ready, obstacle)| (Some(subject(ready)), Explanation::new(obstacle.reason(), obstacle.to_string())));
        let refused = Placement::Refused(objections.chain(not_ready.clone()).collect());
        for &pod in &pods.pods {
            preview.place(&snapshot.pods[pod], refused.clone());
        }
    }
    for (pod, why) in &snapshot.unserved {
        preview.placements.insert(pod.id.uid.clone(), Placement::refused(Reason::Unserved, why));
    }
    preview.launches.push(Launches { cause: "pending pods".into(), new, old: Vec::new() });
}

fn record_resizing(scheduling: &Scheduling, provisioners: &Provisioners, preview: &mut Preview, now: Timestamp) {
    for (index, ready) in provisioners.ready.iter().enumerate() {
        let Some(replicas) = ready.spec.replicas else { continue };
        let StaticPlan { launches, lacking, removals, .. } =
            StaticPlan::decide(scheduling, ready, index, usize::MAX, now);
        let is_scheduled = ready.provisioner.spec().is_ok_and(|spec| spec.replicas != Some(replicas));
        let cause = format!("{}: {replicas}", if is_scheduled { SIZE_SCHEDULE } else { "spec.replicas" });
        let old =
            removals.iter().map(|machine| Subject::new(Kind::Machine, ready.api.api, machine.key())).collect_vec();
        for machine in &old {
            preview.stays.insert(
                machine.clone(),
                (Explanation::new(Reason::Goes, format!("It is due to go, for {cause}")), None),
            );
        }
        if lacking > launches.len() {
            preview.shortfalls.insert(subject(ready), lacking - launches.len());
        }
        preview.launches.push(Launches { cause, new: new_machines(provisioners, &launches), old });
    }
}

/// The replacements of these commands exist already, so only their removals are still to come.
fn record_running_commands(provisioners: &Provisioners, preview: &mut Preview) {
    let mut old = Vec::new();
    for ready in &provisioners.ready {
        let going = ready.machines().into_iter().filter(|machine| machine.is_in_command() && !machine.deleted);
        old.extend(going.map(|machine| Subject::new(Kind::Machine, ready.api.api, machine.key())));
    }
    preview.launches.push(Launches { cause: "a move that is under way".into(), new: Vec::new(), old });
}

fn record_scale_down(provisioners: &Provisioners, Survey { candidates, commands, .. }: &Survey, preview: &mut Preview) {
    for candidate in candidates {
        let Some((why, stored)) = candidate.status.stays.as_ref().zip(candidate.machine.provisioned()) else {
            continue;
        };
        let has_stored_reason = stored.disruption_status().stays.is_some_and(|stored| stored.reason == why.reason);
        let since = stored.stays_since().filter(|_| has_stored_reason);
        preview.stays.entry(machine_subject(&candidate.machine)).or_insert((why.clone(), since));
    }
    for command in commands {
        let going = command.candidates.iter().map(|&index| &candidates[index]).collect_vec();
        let drift =
            going[0].status.drift.as_ref().filter(|_| command.reason == engine::disrupt::DisruptionReason::Drifted);
        let cause = drift.map_or_else(|| command.reason.to_string(), |drift| format!("drift: {}", drift.message));
        let old = going.iter().map(|candidate| machine_subject(&candidate.machine)).collect_vec();
        // A static pool's scale-in comes first.
        if old.iter().any(|machine| preview.stay_reason(machine) == Some(Reason::Goes)) {
            continue;
        }
        for machine in &old {
            let why = Explanation::new(Reason::Goes, format!("It is due to go, for {cause}"));
            preview.stays.insert(machine.clone(), (why, None));
        }
        preview.launches.push(Launches { cause, new: new_machines(provisioners, &command.launches), old });
    }
}
