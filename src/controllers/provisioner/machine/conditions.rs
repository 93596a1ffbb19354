//! A Machine's status. Its stage and clock are in a condition of ours, from which upstream's follow.

use std::time::Duration;

use engine::Reason;
use engine::lifecycle::{Note, Progress, Stage, Trouble};
use engine::time::deadline;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::HELD;
use machinist::api::condition::{Condition, READY, clipped};
use machinist::api::karpenter::{Machine, MachineStatus, Taint, names, quantities};
use machinist::api::labels::UNINITIALIZED;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use crate::controllers::machine::report_obstacles;

pub const STAGE: &str = "Stage";
const LAUNCHED: &str = "MachineLaunched";
const REGISTERED: &str = "MachineRegistered";
const INITIALIZED: &str = "MachineInitialized";
pub const LAUNCH_FAILED: &str = "LaunchFailed";
/// Their names are stored.
const STAGES: [(Stage, &str); 7] = [
    (Stage::Creating, "Creating"),
    (Stage::Joining, "Joining"),
    (Stage::Running, "Running"),
    (Stage::Unhealthy, "Unhealthy"),
    (Stage::Failed, "Failed"),
    (Stage::Draining, "Draining"),
    (Stage::Deleting, "Deleting"),
];
/// A driver that did not answer may have made the VM all the same.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(30);

pub fn stage(status: &MachineStatus) -> Stage {
    let stored = status.conditions.reason(STAGE);
    STAGES.iter().find(|(_, name)| Some(*name) == stored).map(|(stage, _)| *stage).unwrap_or_default()
}

/// Whether it has been in service, so that only its health can have failed it.
pub fn was_initialized(status: &MachineStatus) -> bool {
    status.conditions.is(INITIALIZED, "True")
}

/// While it joins, what its Node lacks says more than its stage does.
pub fn account(status: &MachineStatus) -> Option<&str> {
    let lack = status
        .conditions
        .get(INITIALIZED)
        .filter(|_| stage(status) == Stage::Joining && status.conditions.get(HELD).is_none());
    lack.or(status.conditions.get(STAGE)).map(|condition| condition.reason_and_message().1)
}

/// What keeps it from getting a VM, once its pods had better look elsewhere.
pub fn launch_failure(machine: &Stored<Machine>, now: Timestamp) -> Option<Trouble> {
    let is_launching = machine.provider_id().is_none() && stage(&machine.status) == Stage::Creating;
    let held = machine.status.conditions.get(HELD).filter(|_| is_launching)?;
    let (reason, message) = held.reason_and_message();
    let is_in_doubt = reason == Reason::DriverUnavailable.as_str() && now < deadline(held.since()?, BENEFIT_OF_DOUBT);
    (!is_in_doubt).then(|| Trouble::new(Reason::BadClass, message))
}

/// For a Machine that nothing could be chosen for.
pub fn report_unchosen(machine: &Stored<Machine>, trouble: Trouble) -> MachineStatus {
    let (mut status, since) = (machine.status.clone(), Some(machine.created));
    advance(&mut status, Progress { stage: Stage::Creating, since, held_since: since }, &Note::Trouble(trouble));
    complete(machine, &mut status, None);
    status
}

pub fn advance(status: &mut MachineStatus, progress: Progress, note: &Note) {
    let name = STAGES.iter().find(|(stage, _)| *stage == progress.stage).map_or("", |(_, name)| name);
    status.conditions.set(Condition {
        severity: note.is_failure().then(|| "Warning".into()),
        last_transition_time: progress.since.map(Time),
        ..Condition::new(STAGE, "True", name, &note.to_string())
    });
    report_obstacles(&mut status.conditions, progress, note);
}

/// The reason and the message for what its Node still lacks.
pub fn awaited(machine: &Stored<Machine>, node: &Node) -> Option<(&'static str, String)> {
    let spec = machine.spec.as_ref().ok().filter(|_| !node.has_label(names::INITIALIZED))?;
    let mut startup_taints = spec.startup_taints.iter().map(Taint::read);
    let mut asked = spec.resources.iter().flat_map(|asked| &asked.requests).filter(|(_, amount)| amount.millis() > 0);
    if !node.is("Ready") {
        Some(("NodeNotReady", "The Node is not Ready".into()))
    } else if let Some(taint) = startup_taints.find(|own| node.settings.taints.iter().any(|taint| taint.same_slot(own)))
    {
        Some(("StartupTaintsExist", format!("The Node still has the startup taint {taint}")))
    } else if node.has_taint(UNINITIALIZED) {
        Some(("KnownEphemeralTaintsExist", format!("The Node still has the taint {UNINITIALIZED}")))
    } else {
        let (resource, _) = asked.find(|(resource, _)| node.allocatable.get(resource) == 0)?;
        Some(("ResourceNotRegistered", format!("The Node has no {resource} yet")))
    }
}

/// Upstream's fields and conditions. None of its three goes back once it is True.
pub fn complete(machine: &Stored<Machine>, status: &mut MachineStatus, node: Option<&Node>) {
    status.provider_id = machine.provider_id().map(Into::into);
    let node = node.filter(|node| node.has_label(names::REGISTERED));
    if let Some(node) = node {
        status.node_name = Some(node.name().into());
        (status.capacity, status.allocatable) = (quantities(&node.capacity), quantities(&node.allocatable));
    } else if let (None, Some(launch)) = (&status.node_name, machine.launch()) {
        (status.capacity, status.allocatable) = (launch.capacity, launch.allocatable);
    }
    let current = status.conditions.get(STAGE).cloned().unwrap_or_default();
    let message = clipped(current.reason_and_message().1, 300).unwrap_or_default();
    let (launching, registering) = match (&status.provider_id, &status.node_name) {
        (None, _) => (
            Some((if current.severity.is_some() { LAUNCH_FAILED } else { "Launching" }, message)),
            Some(("NotLaunched", "There is no VM yet".to_owned())),
        ),
        (Some(_), None) => (None, Some(("NodeNotFound", "The Node has not registered yet".into()))),
        (Some(_), Some(_)) => (None, None),
    };
    let initializing = registering.clone().or_else(|| awaited(machine, node?));
    for (kind, lack) in [(LAUNCHED, launching), (REGISTERED, registering), (INITIALIZED, initializing)] {
        if !status.conditions.is(kind, "True") && (lack.is_some() || kind != INITIALIZED || node.is_some()) {
            status.conditions.set(lack.map_or_else(
                || Condition::holds(kind),
                |(reason, message)| Condition::new(kind, "False", reason, &message),
            ));
        }
    }
    status.conditions.summarise(&[LAUNCHED, REGISTERED, INITIALIZED]);
    if matches!(stage(status), Stage::Unhealthy | Stage::Failed) {
        let (reason, message) = current.reason_and_message();
        status.conditions.set(Condition {
            last_transition_time: current.last_transition_time.clone(),
            ..Condition::new(READY, "False", reason, message)
        });
    }
}
