//! Bringing the Provisioners that have a fixed number of replicas to that size.

use engine::Reason;
use engine::time::{after, next_minute};
use jiff::Timestamp;
use machinist::api::names::SIZE_SCHEDULE;
use machinist::api::state::DeletedBy;
use machinist::cluster::Error;

use super::POLL_INTERVAL;
use crate::fleet::Fleet;
use crate::fleet::pool::{
    LaunchPurpose, NOTHING_LAUNCHES, Provisioners, ReadyProvisioner, StaticPlan, launch_machines,
};
use crate::fleet::snapshot::Scheduling;

/// One reconcile launches at most this many machines of a pool, so that pending pods do not wait for thousands.
const MAX_LAUNCHES: usize = 1000;

/// It adds to the `moments` at which the loop has to run again.
pub(super) async fn resize(
    fleet: &Fleet,
    scheduling: &Scheduling,
    moments: &mut Vec<Timestamp>,
    now: Timestamp,
) -> Result<(), Error> {
    // One pool that may not launch must not hold up the others.
    let mut outcome = Ok(());
    for (api, provisioner) in Provisioners::served(fleet) {
        let Some(spec) = provisioner.spec().ok().filter(|_| !provisioner.deleted) else { continue };
        if spec.replicas.is_none() {
            if provisioner.annotation(SIZE_SCHEDULE).is_some() {
                let message =
                    format!("{SIZE_SCHEDULE} has no effect without replicas. Schedule a CapacityBuffer instead");
                api.context.events.warning(&provisioner, Reason::InvalidAnnotation, &message);
            }
            continue;
        }
        moments.extend(provisioner.annotation(SIZE_SCHEDULE).map(|_| next_minute(now)));
        // Each pool is observed in its turn, since the last one's launches may have used up a reservation.
        let Ok(mut ready) = ReadyProvisioner::observe(&api, &provisioner, now) else { continue };
        ready.account_for(fleet);
        let plan = StaticPlan::decide(scheduling, &ready, 0, MAX_LAUNCHES, now);
        if plan.lacking > 0 || plan.is_postponed {
            moments.push(after(now, POLL_INTERVAL));
        }
        outcome = apply(scheduling, ready, plan).await.and(outcome);
    }
    outcome
}

async fn apply(scheduling: &Scheduling, ready: ReadyProvisioner, plan: StaticPlan) -> Result<(), Error> {
    let ReadyProvisioner { api, provisioner, spec, .. } = &ready;
    if plan.launches.is_empty() && plan.lacking > 0 {
        ready.ensure_fresh_quotas();
        let why = ready.quota_obstacle().unwrap_or(NOTHING_LAUNCHES.into());
        let message = format!("It has fewer machines than replicas: {why}");
        // A machine that is being drained counts against the limit only for a while.
        if ready.machines().iter().all(|machine| !machine.deleted) {
            api.context.events.warning(provisioner, "ReplicasLacking", &message);
        }
    }
    if let Some(provisioners) = api.provisioners.as_ref().filter(|_| !plan.removals.is_empty()) {
        provisioners.confirm(&**provisioner).await?;
    }
    let (by, why) = match provisioner.annotation(SIZE_SCHEDULE) {
        Some(_) => (DeletedBy::Schedule, format!("calls for fewer machines now, by its {SIZE_SCHEDULE}")),
        None => (DeletedBy::Manager, format!("has only {} replicas", spec.replicas.unwrap_or(0))),
    };
    for machine in &plan.removals {
        api.delete_machine(&**machine, by).await?;
        api.context.events.normal(machine, "ScaledIn", &format!("Deleting it, since {} {why}", provisioner.title()));
    }
    let provisioners = Provisioners { ready: vec![ready], not_ready: Vec::new() };
    launch_machines(scheduling, &provisioners, &plan.launches, &[], LaunchPurpose::Single).await.map(drop)
}
