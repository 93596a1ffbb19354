//! The conditions and fields that only v1beta1 has. They are written wherever the CRD stores them, and read only from
//! an object that has none of v1beta2's yet.

use engine::lifecycle::Stage;
use engine::lifecycle::deletion::Hook;
use engine::rollout::SetView;
use jiff::Timestamp;
use machinist::api::cluster_api::{
    ClusterStatus, Condition, Conditions, DeploymentStatus, Machine, MachineStatus, READY, SetStatus, Severity,
};
use machinist::cluster::Stored;

use super::conditions::{AVAILABLE, DELETING, INFRASTRUCTURE_READY, REPLICA_FAILURE};
use super::machine_deletion::{Step, hook_message, volume_message};
use super::machine_status::BOOTSTRAP_CONFIG_READY;
use super::{CapiSet, cluster_status};
use crate::fleet::deployment::{DeploymentReport, SetSnapshot};
use crate::fleet::machine::MachineReport;

pub const DRAINED: &str = "DrainingSucceeded";
const VOLUMES_DETACHED: &str = "VolumeDetachSucceeded";
const MACHINES_CREATED: &str = "MachinesCreated";
const RESIZED: &str = "Resized";
/// These reasons of a Machine's `InfrastructureReady` say that its drain and its hooks are over.
pub const VM_IS_GOING: [&str; 2] = [DELETING, "Deleted"];

pub fn deletion_step(status: &MachineStatus) -> (Step, Option<Timestamp>) {
    let get = |kind| status.conditions.get(kind);
    match (get(INFRASTRUCTURE_READY), get(DRAINED), get(VOLUMES_DETACHED)) {
        (Some(vm), ..) if VM_IS_GOING.contains(&vm.reason_and_message().0) => (Step::Vm, vm.since()),
        (_, Some(drain), volumes) if drain.status == "True" => (Step::Volumes, volumes.unwrap_or(drain).since()),
        (_, Some(drain), _) => (Step::Pods, drain.since()),
        _ => (Step::NotBegun, None),
    }
}

/// Sets the condition of this `kind` to a copy of the one of the type `source`.
fn copy(conditions: &mut Conditions, source: &str, kind: &str) {
    let copy = conditions.get(source).map(|found| Condition { observed_generation: None, ..found.renamed(kind) });
    conditions.put(kind, copy);
}

pub fn write_machine(machine: &Stored<Machine>, status: &mut MachineStatus, report: &MachineReport) {
    copy(&mut status.conditions, BOOTSTRAP_CONFIG_READY, "BootstrapReady");
    if !machine.deleted {
        return;
    }
    let conditions = &mut status.conditions;
    if let Some((progress, wait)) = &report.drain {
        conditions.set(Condition::holds(DRAINED));
        conditions.set(if progress.is_complete {
            Condition::holds(VOLUMES_DETACHED)
        } else {
            Condition::fails(VOLUMES_DETACHED, Severity::Info, "WaitingForVolumeDetach", &volume_message(wait.as_ref()))
        });
    }
    let stage = report.progress.as_ref().map(|(progress, _)| progress.stage);
    if let Some((_, note)) = report.progress.as_ref().filter(|_| stage == Some(Stage::Draining))
        && !conditions.is(DRAINED, "True")
    {
        let (severity, reason) =
            if note.is_failure() { (Severity::Warning, "DrainingFailed") } else { (Severity::Info, "Draining") };
        conditions.set(Condition::fails(DRAINED, severity, reason, &note.to_string()));
    }
    // A hook's condition is False while the deletion waits for that hook, and True once it has passed the hook.
    for (hook, kind, stage_after) in [
        (Hook::PreDrain, "PreDrainDeleteHookSucceeded", Stage::Draining),
        (Hook::PreTerminate, "PreTerminateDeleteHookSucceeded", Stage::Deleting),
    ] {
        match hook_message(machine, hook) {
            Some(message) if report.awaited_hook == Some(hook) => {
                conditions.set(Condition::fails(kind, Severity::Info, "WaitingExternalHook", &message));
            }
            None if stage == Some(stage_after) || conditions.get(kind).is_some() => {
                conditions.set(Condition::holds(kind));
            }
            _ => {}
        }
    }
}

pub fn write_set(status: &mut SetStatus, snapshot: &SetSnapshot) {
    status.fully_labeled_replicas = snapshot.fully_labelled();
    let conditions = &mut status.conditions;
    conditions.set(match conditions.get(REPLICA_FAILURE).map(Condition::reason_and_message) {
        Some((reason, message)) => Condition::fails(MACHINES_CREATED, Severity::Error, reason, message),
        None => Condition::holds(MACHINES_CREATED),
    });
    conditions.set(resized(snapshot.view, conditions.is(RESIZED, "True")));
    conditions.summarise(&[MACHINES_CREATED, RESIZED, "MachinesReady"]);
}

/// Once the set `was_resized`, a machine that stops being ready does not make the condition False again.
fn resized(SetView { replicas, counts }: SetView, was_resized: bool) -> Condition {
    let scaling = |reason, direction| {
        let message = format!("Scaling {direction} MachineSet to {replicas} replicas");
        Condition::fails(RESIZED, Severity::Warning, reason, &message)
    };
    if counts.total > replicas {
        scaling("ScalingDown", "down")
    } else if counts.total < replicas || (counts.ready < replicas && !was_resized) {
        scaling("ScalingUp", "up")
    } else {
        Condition::holds(RESIZED)
    }
}

pub fn write_deployment(status: &mut DeploymentStatus, report: &DeploymentReport) {
    const SET_READY: &str = "MachineSetReady";
    status.updated_replicas = report.counts.updated;
    status.unavailable_replicas = report.counts.unavailable;
    let current = report.sets.current.as_ref().map(|current| CapiSet::from_model(&*current.set));
    status.conditions.set(match current.and_then(|set| set.wire.status.conditions.get(READY)) {
        Some(ready) => Condition { observed_generation: None, ..ready.renamed(SET_READY) },
        None => Condition::fails(SET_READY, Severity::Info, "WaitingForMachineSet", ""),
    });
    copy(&mut status.conditions, AVAILABLE, READY);
}

pub fn write_cluster(status: &mut ClusterStatus) {
    const CONTROL_PLANE_READY: &str = "ControlPlaneReady";
    status.control_plane_ready = status.conditions.is(cluster_status::CONTROL_PLANE_INITIALIZED, "True");
    copy(&mut status.conditions, cluster_status::CONTROL_PLANE_AVAILABLE, CONTROL_PLANE_READY);
    status.conditions.summarise(&[INFRASTRUCTURE_READY, CONTROL_PLANE_READY]);
}
