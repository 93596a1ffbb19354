//! Creating the machines that a plan has chosen from Provisioners, be it for pending pods or as replacements.

use std::sync::Arc;

use engine::lifecycle::Stage;
use engine::rollout::naming;
use engine::schedule;
use futures::FutureExt;
use futures::future::join_all;
use itertools::Itertools;
use machinist::api::labels::Labels;
use machinist::api::names;
use machinist::api::state::{Inherited, Replacement, Reservation};
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Cached, Error, Key};
use serde_json::{Value, json};

use super::{Alternatives, NewMachine, OfferingId, Provisioners, ReadyProvisioner};
use crate::fleet::numbering::{NewName, Numbering};
use crate::fleet::snapshot::{ATTACHMENTS, Scheduling};

/// At most this many pods of one pool and one plan get an event. The machine's own event stands for the rest.
const MAX_NOMINATION_EVENTS: usize = 50;

#[derive(Clone, Copy)]
pub enum LaunchPurpose<'a> {
    /// The machine is the only one that is starting, or is for no pods, so it needs no reservation.
    Single,
    /// The machines are reserved for their pods.
    Burst,
    /// The machines are the replacements of the command with this id.
    Command(&'a str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launched {
    All,
    /// Some launches wait for a new report of their quotas, or until a first machine has shown that their offering can
    /// be had.
    Probing,
}

/// The `launches` name their pods by indexes into `pods`, and their pools by indexes into the ready `provisioners`.
pub async fn launch_machines(
    scheduling: &Scheduling,
    provisioners: &Provisioners,
    launches: &[schedule::Launch],
    pods: &[Arc<Pod>],
    purpose: LaunchPurpose<'_>,
) -> Result<Launched, Error> {
    if launches.is_empty() {
        return Ok(Launched::All);
    }
    let pools = launches.iter().map(|launch| launch.pool).unique();
    let stale = pools.filter(|&pool| !provisioners.ready[pool].ensure_fresh_quotas()).collect_vec();
    let mut allowed = without_doubtful(provisioners, launches);
    allowed.retain(|launch| !stale.contains(&launch.pool));
    let outcome = if allowed.len() < launches.len() { Launched::Probing } else { Launched::All };
    let mut batches = Vec::new();
    for (pool, launches) in allowed.into_iter().into_group_map_by(|launch| launch.pool) {
        batches.push(launch_from(scheduling, &provisioners.ready[pool], launches, pods, purpose));
    }
    join_all(batches).await.into_iter().try_collect().map(|()| outcome)
}

/// Returns the `launches`, less all but one for each offering that is in doubt.
fn without_doubtful<'a>(provisioners: &Provisioners, launches: &'a [schedule::Launch]) -> Vec<&'a schedule::Launch> {
    let machines = provisioners.ready.iter().flat_map(ReadyProvisioner::machines).collect_vec();
    let creating =
        machines.iter().filter(|machine| !machine.deleted && machine.observed().progress.stage == Stage::Creating);
    let mut in_flight = creating.filter_map(|machine| machine.state().launch.as_deref().map(OfferingId::from)).counts();
    let is_allowed = |launch: &&schedule::Launch| {
        let ReadyProvisioner { api, resolved, .. } = &provisioners.ready[launch.pool];
        let offering = resolved.offering(launch.instance_type, launch.offering);
        let in_flight = in_flight.entry(offering.clone()).or_default();
        *in_flight += 1;
        api.context.unavailable_offerings.may_launch(&offering, *in_flight - 1) > 0
    };
    launches.iter().filter(is_allowed).collect()
}

async fn launch_from(
    scheduling: &Scheduling,
    pool: &ReadyProvisioner,
    launches: Vec<&schedule::Launch>,
    pods: &[Arc<Pod>],
    purpose: LaunchPurpose<'_>,
) -> Result<(), Error> {
    let ReadyProvisioner { api, provisioner, resolved, .. } = pool;
    let Some(parents) = &api.provisioners else { return Ok(()) };
    let create = |new: NewName| {
        let chosen = launches[new.index];
        async move {
            let wire = new_machine(pool, &new, chosen, pods, purpose);
            let machine = api.machines.create_json(&Key::global(&new.name), &wire).await?;
            let offering = resolved.offering(chosen.instance_type, chosen.offering);
            let message = match chosen.pods.len() {
                0 => format!("Launching {offering} as one of its pool's replicas"),
                _ if chosen.pods.iter().all(|&pod| pods[pod].needs.is_placeholder) => {
                    format!("Launching {offering} for {}", pods[chosen.pods[0]].title())
                }
                pods => format!("Launching {offering} for {pods} pods, which ask for {}", chosen.requests),
            };
            api.context.events.normal(&machine, "Planned", &message);
            Ok(())
        }
        .boxed()
    };
    let numbering = Numbering {
        parents,
        parent: &**provisioner,
        next_ordinal: provisioner.state().next_ordinal,
        machines: &api.machines,
        own: pool.machines(),
        name: |provisioner, ordinal| naming::machine_name(provisioner.name(), &provisioner.id.uid, ordinal),
    };
    let outcomes = numbering.create(launches.len(), &create).await?;

    let created = launches.iter().zip(&outcomes).filter_map(|(launch, name)| Some((launch, name.as_ref().ok()?)));
    let nominated = created.flat_map(|(launch, name)| launch.pods.iter().map(move |&pod| (&pods[pod], name)));
    let kind = api.machines.resource().kind.to_lowercase();
    for (pod, machine) in nominated.filter(|(pod, _)| pod.pending.is_some()).take(MAX_NOMINATION_EVENTS) {
        scheduling.events.record(
            pod.reference(),
            "Normal",
            "Nominated",
            &format!("Pod should schedule on: {kind}/{machine}"),
        );
    }
    let Some(error) = outcomes.into_iter().find_map(Result::err) else { return Ok(()) };
    if error.is_permanent() {
        api.context.events.warning(provisioner, "FailedCreate", &error.to_string());
    }
    Err(error)
}

fn new_machine(
    pool: &ReadyProvisioner,
    new: &NewName,
    chosen: &schedule::Launch,
    pods: &[Arc<Pod>],
    purpose: LaunchPurpose,
) -> Value {
    let (mut launch, labels) = pool.resolved.record(chosen);
    launch.inherited =
        Some(Inherited { labels: pool.spec.node.labels.clone(), annotations: pool.spec.node.annotations.clone() });
    let mut annotations = Labels::from([
        (names::ORDINAL.into(), new.ordinal.to_string()),
        (names::LAUNCH.into(), json!(launch).to_string()),
        (names::PLANNED_PODS.into(), chosen.pods.iter().map(|&pod| pods[pod].tag()).join(",")),
    ]);
    match purpose {
        LaunchPurpose::Single => {}
        LaunchPurpose::Burst => {
            annotations.insert(names::RESERVED.into(), Reservation::ForPlannedPods.as_str().into());
        }
        LaunchPurpose::Command(id) => {
            annotations.insert(names::REPLACES.into(), json!(Replacement { id: id.into() }).to_string());
        }
    }
    let requests = chosen.requests.iter().filter(|(resource, _)| !resource.starts_with(ATTACHMENTS)).collect();
    let class = &pool.resolved.catalogue.class;
    let alternatives = chosen.alternatives.as_ref().map(|alternatives| Alternatives {
        instance_types: alternatives
            .instance_types
            .iter()
            .map(|&each| pool.resolved.pool.types[each].name.clone())
            .collect(),
        meet_min_values: alternatives.price.is_some(),
    });
    let overlaid = &pool.resolved.overlaid;
    pool.provisioner.new_machine(NewMachine {
        name: &new.name,
        class,
        labels,
        annotations,
        requests: &requests,
        alternatives,
        is_repriced: overlaid.repriced.contains(&(chosen.instance_type, chosen.offering)),
        is_extended: overlaid.extended.contains(&chosen.instance_type),
    })
}
