//! The steps that only a Provisioner's machine has: registering its Node, giving way when its offering cannot be had,
//! and expiring where it has no pool.

use std::time::Duration;

use engine::Reason;
use engine::keep::Removal;
use engine::lifecycle::launch::{self, LaunchView, Step};
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::lifecycle::{NodeView, Stage, Trouble};
use engine::time::after;
use machinist::api::names;
use machinist::api::removal::POOL_DISCARDS_LOCAL_VOLUMES;
use machinist::api::state::DeletedBy;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Requeue, patch};
use serde_json::{Value, json};

use super::pass::Pass;
use super::steps::Flow;
use super::{local_volumes, node, observe, reservation, vm};
use crate::fleet::machine::Deletion;
use crate::fleet::machine::Provisioned;
use crate::fleet::pool::{OfferingId, launch_failure_reason, reservation_taint};

/// How often an expired machine without a pool is looked at, to see whether it has come to be empty.
const EXPIRY_POLL_INTERVAL: Duration = Duration::from_secs(30);

pub async fn step(pass: &mut Pass<'_>) -> Result<Option<Flow>, Error> {
    let discards_volumes = pass.api.pool_consent(&*pass.machine) == Some(true);
    pass.annotate(POOL_DISCARDS_LOCAL_VOLUMES, discards_volumes.then_some("true")).await?;
    let node = pass.node().filter(|_| vm::provider(pass).is_recorded(None));
    if let Some(node) = &node {
        register_and_taint(pass, node).await?;
        mark_initialized(pass).await?;
    }

    // Only the API server itself can say that the machine's pool does not exist.
    if is_spent(pass) && pass.api.catch_up_on_provisioners().await.map(|()| is_spent(pass))? {
        pass.api.delete_machine(&*pass.machine, DeletedBy::Manager).await?;
        pass.context.events.normal(&pass.machine, "Expired", "Deleting the machine: it has expired");
        return Ok(Some(Flow::Stop(Requeue::NOW)));
    }
    let machine = &pass.machine;
    let observed = machine.observed();
    let step = launch::next(LaunchView {
        deleted: machine.deleted,
        node_is_deleted: node.is_some_and(|node| node.deleted),
        stage: observed.progress.stage,
        has_vm: observed.provider_id.is_some(),
        was_planned: machine.was_planned(),
        is_giving_way: machine.annotation(names::GIVING_WAY).is_some(),
        vm: &pass.vm,
        failure: observed.launch_failure(pass.now),
    });
    apply(pass, step).await
}

/// Whether the machine has expired and may go, although it has no pool that would replace it.
fn is_spent(pass: &Pass) -> bool {
    let is_alone = |own: &&dyn Provisioned| {
        own.owner().is_none() && pass.api.provisioner_of(&*pass.machine).is_none() && !pass.machine.deleted
    };
    let Some(lifetime) = pass.machine.provisioned().filter(is_alone).map(Provisioned::lifetime) else { return false };
    let Some((expires_at, occupancy)) = lifetime.expires_at().zip(pass.occupancy()) else { return false };
    if pass.now < expires_at {
        pass.trigger_at(expires_at);
        return false;
    }
    pass.trigger_at(after(pass.now, EXPIRY_POLL_INTERVAL));
    let is_empty = occupancy.pods().iter().all(|pod| !pod.is_workload());
    pass.stage() == Stage::Running && lifetime.is_spent(is_empty, &occupancy.blockers(Removal::Replacement), pass.now)
}

async fn apply(pass: &mut Pass<'_>, step: Step) -> Result<Option<Flow>, Error> {
    match step {
        Step::Continue => return Ok(None),
        Step::AdmitPods => return reservation::admit_pods(pass).await,
        Step::StartOver => return start_over(pass).await.map(|requeue| Some(Flow::Stop(requeue))),
        Step::GiveWay(trouble) => {
            mark_offering_unavailable(pass, &trouble);
            pass.warn(launch_failure_reason(&trouble), &trouble.message);
            return pass.annotate(names::GIVING_WAY, Some("true")).await.map(|()| Some(Flow::Again));
        }
        Step::Abandon(trouble) => {
            mark_offering_unavailable(pass, &trouble);
            pass.api.delete_machine(&*pass.machine, DeletedBy::Manager).await?;
            pass.warn(launch_failure_reason(&trouble), &trouble.message);
        }
        Step::DeleteWithNode => {
            pass.api.delete_machine(&*pass.machine, DeletedBy::NodeDeletion).await?;
            pass.warn("NodeDeleted", "Deleting the machine: its Node was deleted");
        }
        // A machine with a local volume stays, and comes back into service if its Node recovers.
        Step::DeleteFailed if let Some(volume) = local_volumes::blocking_volume(pass) => {
            pass.warn(volume.reason(), &format!("The machine is kept: {}", volume.advice()));
            return Ok(None);
        }
        Step::DeleteFailed => pass.api.delete_machine(&*pass.machine, DeletedBy::Manager).await?,
    }
    Ok(Some(Flow::Stop(Requeue::NOW)))
}

fn mark_offering_unavailable(pass: &Pass, trouble: &Trouble) {
    let Some(launch) = pass.machine.state().launch.as_deref() else { return };
    pass.context.unavailable_offerings.record_failure(OfferingId::from(launch), trouble.clone(), pass.now);
    if trouble.reason != Reason::OutOfCapacity {
        pass.context.catalogues.invalidate(&launch.class_key());
    }
}

pub fn mark_offering_available(pass: &Pass) {
    if let Some(launch) = pass.machine.state().launch.as_deref() {
        pass.context.unavailable_offerings.record_success(OfferingId::from(launch), pass.now);
    }
}

/// Deletes whatever the driver has begun, which would be taken for a VM of the next offering, and forgets the launch.
async fn start_over(pass: &mut Pass<'_>) -> Result<Requeue, Error> {
    let deletion = vm::provider(pass).delete().await?;
    if !matches!(deletion, Deletion::Done) {
        if let Deletion::Unfinished(Some(state)) = deletion {
            pass.report.driver_state = Some(state);
        }
        return pass.write_status().await.map(|_| Requeue::Backoff);
    }
    let mut patch =
        json!({"metadata": {"annotations": {names::LAUNCH: null, names::GIVING_WAY: null, names::DRIVER_STATE: null}}});
    for label in &pass.machine.state().chosen_labels {
        patch["metadata"]["labels"][label] = Value::Null;
    }
    pass.api.machines.patch(&*pass.machine, patch).await.map(|_| Requeue::OnChange)
}

/// Gives a new Node the machine's labels and taints, and keeps the taints for a reservation and a removal up to date.
async fn register_and_taint(pass: &Pass<'_>, node: &Node) -> Result<(), Error> {
    let machine = &*pass.machine;
    let is_registered = node.has_label(names::REGISTERED);
    let is_reserved = reservation::holds(pass, node);
    let is_disrupted = machine.is_in_command() || machine.provisioned().is_some_and(Provisioned::is_closed);
    node::change(pass, |settings| {
        if is_registered {
            let disrupted = is_disrupted.then(|| Taint::new(names::DISRUPTED, "", "NoSchedule"));
            let wanted = reservation_taint(machine).filter(|_| is_reserved).into_iter().chain(disrupted);
            settings.taints.extend(wanted.filter(|taint| !node.has_taint(&taint.key)));
        } else {
            *settings = registered(settings, &pass.desired.node);
        }
        settings.taints.retain(|taint| match taint.key.as_str() {
            names::UNREGISTERED | names::KARPENTER_UNREGISTERED => false,
            names::RESERVED => is_reserved,
            names::DISRUPTED => is_disrupted,
            _ => true,
        });
    })
    .await
}

fn registered(node: &NodeSettings, wanted: &NodeSettings) -> NodeSettings {
    let mut wanted = wanted.clone();
    // A kubelet that registered with our taints may have lost a startup taint already, which must not come back.
    let keeps_taints = node.labels.get(names::DO_NOT_SYNC_TAINTS).is_some_and(|value| value == "true");
    if keeps_taints || node.taints.iter().any(|taint| taint.key == names::UNREGISTERED) {
        wanted.taints.retain(|taint| taint.key == names::RESERVED);
    }
    wanted.labels.insert(names::REGISTERED.into(), "true".into());
    node.following(&wanted, &NodeSettings::default(), &wanted.labels)
}

/// Puts our finalizer on the Node, and labels it as initialized once it lacks nothing.
async fn mark_initialized(pass: &Pass<'_>) -> Result<(), Error> {
    let Some((target, node)) = pass.target_and_node().filter(|(_, node)| !node.deleted && !pass.machine.deleted) else {
        return Ok(());
    };
    // Timing out a Node that is in use would drain pods that are doing well, past the limits on healing.
    let is_overdue_but_in_use = || {
        pass.stage() == Stage::Joining
            && pass.progress().deadline(observe::creation_timeout(pass), pass.now) <= pass.now
            && matches!(node.view(), NodeView::Usable { .. })
            && target.pods_on(&node).iter().any(|pod| !pod.belongs_to_node() && !pod.is_finished())
    };
    let mut patch = patch::finalizer(&node.finalizers, pass.api.machine_kind.node_finalizer, true);
    if !node.has_label(names::INITIALIZED) && (!pass.machine.is_node_initializing(&node) || is_overdue_but_in_use()) {
        patch.get_or_insert_default()["metadata"]["labels"][names::INITIALIZED] = "true".into();
    }
    match patch {
        Some(patch) => target.nodes.patch(&node, patch).await.map(drop),
        None => Ok(()),
    }
}
