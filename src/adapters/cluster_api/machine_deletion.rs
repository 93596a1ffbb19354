//! How far a Machine's deletion has come. The reason of its condition `Deleting` stores that.

use engine::drain::Wait;
use engine::lifecycle::deletion::{DrainProgress, Hook};
use engine::lifecycle::{Note, Progress, Stage};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{Condition, CrdSchema, HELD, Machine, MachineStatus, names};
use machinist::cluster::Stored;

use super::conditions::DELETING;
use super::machine::hooks;
use super::v1beta1;
use crate::fleet::machine::MachineReport;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    NotBegun,
    PreDrainHook,
    Pods,
    Volumes,
    PreTerminateHook,
    /// The drain and the hooks are over.
    Vm,
}

/// The first reason of each step is the one that we write, and upstream writes them all.
const REASONS: [(Step, &str); 9] = [
    (Step::NotBegun, DELETING),
    (Step::PreDrainHook, "WaitingForPreDrainHook"),
    (Step::Pods, "DrainingNode"),
    (Step::Volumes, "WaitingForVolumeDetach"),
    (Step::PreTerminateHook, "WaitingForPreTerminateHook"),
    (Step::Vm, "WaitingForInfrastructureDeletion"),
    (Step::Vm, "WaitingForBootstrapDeletion"),
    (Step::Vm, "DeletingNode"),
    (Step::Vm, "DeletionCompleted"),
];

impl Step {
    /// Returns the step of a deleted Machine, and when that began.
    pub fn of(status: &MachineStatus) -> (Self, Option<Timestamp>) {
        let Some(stored) = status.conditions.get(DELETING) else { return v1beta1::deletion_step(status) };
        let known = REASONS.iter().find(|(_, reason)| stored.reason.as_deref() == Some(reason));
        (known.map_or(Self::NotBegun, |(step, _)| *step), stored.since())
    }

    fn condition(self, message: &str) -> Condition {
        let (_, reason) = REASONS.iter().find(|(step, _)| *step == self).expect("each step is listed");
        Condition::new(DELETING, "True", reason, message)
    }
}

/// Returns the stage of a deleted Machine and when it began, unless the drain is yet to begin.
pub fn stage(status: &MachineStatus) -> Option<(Stage, Option<Timestamp>)> {
    let drain_began = status.deletion.as_ref().and_then(|times| Some(times.node_drain_start_time.as_ref()?.0));
    match Step::of(status) {
        (Step::NotBegun | Step::PreDrainHook, _) => None,
        (Step::Pods | Step::Volumes, since) => Some((Stage::Draining, drain_began.or(since))),
        (Step::PreTerminateHook, _) => drain_began.map(|began| (Stage::Draining, Some(began))),
        (Step::Vm, since) => Some((Stage::Deleting, since)),
    }
}

pub fn drain_progress(status: &MachineStatus) -> DrainProgress {
    let (step, since) = Step::of(status);
    let recorded = status.deletion.as_ref().and_then(|times| times.wait_for_node_volume_detach_start_time.as_ref());
    let is_complete = step == Step::PreTerminateHook && recorded.is_some();
    DrainProgress {
        pods_evicted: is_complete || step == Step::Volumes,
        volumes_awaited_since: recorded.map(|time| time.0).or(since.filter(|_| step == Step::Volumes)),
        is_complete,
    }
}

pub fn volume_message(wait: Option<&Wait>) -> String {
    wait.map_or("DaemonSets' pods are ending".into(), ToString::to_string)
}

pub fn hook_message(machine: &Stored<Machine>, hook: Hook) -> Option<String> {
    let prefix = if hook == Hook::PreDrain { names::PRE_DRAIN_HOOK } else { names::PRE_TERMINATE_HOOK };
    let annotations = hooks(machine, prefix).join(", ");
    (!annotations.is_empty()).then(|| format!("Waiting until these annotations are removed: {annotations}"))
}

/// Stores what the `report` says of a deleted `machine`.
pub fn write(
    machine: &Stored<Machine>,
    status: &mut MachineStatus,
    report: &MachineReport,
    schema: CrdSchema,
    now: Timestamp,
) {
    let (stored_step, since) = Step::of(&machine.status);
    let stored = machine.status.conditions.get(DELETING).filter(|stored| stored.status == "True");
    let mut step = stored_step;
    let mut message = stored.map(|stored| stored.reason_and_message().1.to_owned()).unwrap_or_default();
    if step == Step::PreDrainHook && hook_message(machine, Hook::PreDrain).is_none() {
        (step, message) = (Step::NotBegun, String::new());
    }
    if let Some((progress, wait)) = &report.drain {
        let times = status.deletion.get_or_insert_default();
        times.wait_for_node_volume_detach_start_time.get_or_insert(Time(progress.volumes_awaited_since.unwrap_or(now)));
        status.conditions.report_drain_wait(wait.as_ref());
        (step, message) = (Step::Volumes, volume_message(wait.as_ref()));
    }
    if let Some((progress, note)) = &report.progress {
        step = follow(status, step, *progress);
        if step == Step::Pods || step == Step::Vm || matches!(note, Note::Trouble(_)) {
            message = note.to_string();
        }
    }
    if let Some(hook) = report.awaited_hook {
        step = if hook == Hook::PreDrain { Step::PreDrainHook } else { Step::PreTerminateHook };
        message = hook_message(machine, hook).unwrap_or_default();
        status.conditions.remove(HELD);
        if schema.has_v1beta2() {
            let times = status.deletion.get_or_insert_default();
            match hook {
                Hook::PreDrain => times.wait_for_pre_drain_hook_start_time.get_or_insert(Time(now)),
                Hook::PreTerminate => times.wait_for_pre_terminate_hook_start_time.get_or_insert(Time(now)),
            };
        }
    }
    let began = since.filter(|_| step == stored_step && step != Step::NotBegun).map(Time);
    status.conditions.set(Condition { last_transition_time: began, ..step.condition(&message) });
}

/// Returns the step that follows the present `step` once the machine has made this `progress`.
fn follow(status: &mut MachineStatus, step: Step, progress: Progress) -> Step {
    let has_evicted =
        status.deletion.as_ref().is_some_and(|times| times.wait_for_node_volume_detach_start_time.is_some());
    match progress.stage {
        Stage::Deleting => Step::Vm,
        Stage::Draining if step == Step::Volumes || (step == Step::PreTerminateHook && has_evicted) => step,
        Stage::Draining => {
            status.deletion.get_or_insert_default().node_drain_start_time = progress.since.map(Time);
            Step::Pods
        }
        _ => step,
    }
}
