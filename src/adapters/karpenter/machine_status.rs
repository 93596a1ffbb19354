//! Reading and writing a Machine's status. A condition of ours holds its stage, and upstream's conditions follow that.

use engine::Reason;
use engine::lifecycle::{Progress, Stage};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{Condition, HELD, READY, truncated};
use machinist::api::karpenter::{Machine, MachineStatus, Taint, names};
use machinist::api::labels::UNINITIALIZED;
use machinist::api::{names as own, quantities};
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use crate::fleet::machine::{Hold, MachineReport, ObservedMachine};

const STAGE: &str = "Stage";
const LAUNCHED: &str = "MachineLaunched";
const REGISTERED: &str = "MachineRegistered";
const INITIALIZED: &str = "MachineInitialized";

/// The name of each stage is stored as the reason of the `Stage` condition.
const STAGES: [(Stage, &str); 7] = [
    (Stage::Creating, "Creating"),
    (Stage::Joining, "Joining"),
    (Stage::Running, "Running"),
    (Stage::Unhealthy, "Unhealthy"),
    (Stage::Failed, "Failed"),
    (Stage::Draining, "Draining"),
    (Stage::Deleting, "Deleting"),
];

const MAX_LAUNCH_MESSAGE: usize = 300;

/// The reason and the message of a condition that is False.
type Unmet = (&'static str, String);

fn stage(status: &MachineStatus) -> Stage {
    let stored = status.conditions.reason(STAGE);
    STAGES.iter().find(|(_, name)| Some(*name) == stored).map(|(stage, _)| *stage).unwrap_or_default()
}

pub fn read(machine: &Stored<Machine>) -> ObservedMachine<'_> {
    let conditions = &machine.status.conditions;
    let stage = stage(&machine.status);
    let since = conditions.get(STAGE).and_then(Condition::since);
    let held = conditions.get(HELD);
    ObservedMachine {
        progress: Progress { stage, since, held_since: held.and_then(Condition::since) },
        leaving_since: since.filter(|_| !stage.is_in_service()),
        failing: conditions.get(STAGE).is_some_and(|stage| stage.severity.is_some()),
        // A machine that has been in service can only have failed for its health.
        failed_health_check: conditions.is(INITIALIZED, "True"),
        hold: held.map(|held| Hold::stored(held.reason_and_message())),
        provider_id: machine.provider_id(),
        node_name: machine.annotation(own::NODE_NAME),
        last_node_name: machine.annotation(own::NODE_NAME),
        has_registered: machine.status.node_name.is_some(),
        driver_state: machine.annotation(own::DRIVER_STATE),
        ..ObservedMachine::default()
    }
}

/// While a machine joins, what its Node lacks says more than its stage does.
pub fn message(status: &MachineStatus) -> Option<&str> {
    let conditions = &status.conditions;
    let is_joining = stage(status) == Stage::Joining && conditions.get(HELD).is_none();
    let condition = conditions.get(INITIALIZED).filter(|_| is_joining).or(conditions.get(STAGE))?;
    Some(condition.reason_and_message().1)
}

/// Returns what the machine's Node still lacks to be initialized.
pub fn awaited_on(machine: &Stored<Machine>, node: &Node) -> Option<Unmet> {
    let spec = machine.spec.as_ref().ok().filter(|_| !node.has_label(names::INITIALIZED))?;
    let mut startup_taints = spec.startup_taints.iter().map(Taint::read);
    let mut requests =
        spec.resources.iter().flat_map(|asked| &asked.requests).filter(|(_, amount)| amount.millis() > 0);
    if !node.is("Ready") {
        Some(("NodeNotReady", "The Node is not Ready".into()))
    } else if let Some(taint) =
        startup_taints.find(|startup| node.settings.taints.iter().any(|taint| taint.same_slot(startup)))
    {
        Some(("StartupTaintsExist", format!("The Node still has the startup taint {taint}")))
    } else if node.has_taint(UNINITIALIZED) {
        Some(("KnownEphemeralTaintsExist", format!("The Node still has the taint {UNINITIALIZED}")))
    } else {
        let (resource, _) = requests.find(|(resource, _)| node.allocatable.get(resource) == 0)?;
        Some(("ResourceNotRegistered", format!("The Node has no {resource} yet")))
    }
}

pub fn updated(machine: &Stored<Machine>, report: &MachineReport, node: Option<&Node>) -> MachineStatus {
    let mut status = machine.status.clone();
    if let Some((progress, note)) = &report.progress {
        let name = STAGES.iter().find(|(stage, _)| *stage == progress.stage).map_or("", |(_, name)| name);
        status.conditions.set(Condition {
            severity: note.is_failure().then(|| "Warning".into()),
            last_transition_time: progress.since.map(Time),
            ..Condition::new(STAGE, "True", name, &note.to_string())
        });
        status.conditions.report_obstacles(*progress, note);
    }

    let node = node.filter(|node| node.has_label(names::REGISTERED));
    status.provider_id = machine.provider_id().map(Into::into);
    if let Some(node) = node {
        status.node_name = Some(node.name().into());
        status.capacity = quantities(&node.capacity);
        status.allocatable = quantities(&node.allocatable);
    } else if let Some(launch) = machine.state.launch.as_ref().filter(|_| status.node_name.is_none()) {
        status.capacity.clone_from(&launch.capacity);
        status.allocatable.clone_from(&launch.allocatable);
    }
    write_upstream_conditions(machine, &mut status, node);
    status
}

fn write_upstream_conditions(machine: &Stored<Machine>, status: &mut MachineStatus, node: Option<&Node>) {
    let current = status.conditions.get(STAGE).cloned().unwrap_or_default();
    let (stage_name, stage_message) = current.reason_and_message();
    let launching = status.provider_id.is_none().then(|| {
        let reason = if current.severity.is_some() { Reason::LaunchFailed.as_str() } else { "Launching" };
        (reason, truncated(stage_message, MAX_LAUNCH_MESSAGE).unwrap_or_default())
    });
    let registering: Option<Unmet> = match (&status.provider_id, &status.node_name) {
        (None, _) => Some(("NotLaunched", "There is no VM yet".into())),
        (Some(_), None) => Some(("NodeNotFound", "The Node has not registered yet".into())),
        (Some(_), Some(_)) => None,
    };
    let initializing = registering.clone().or_else(|| awaited_on(machine, node?));

    for (kind, unmet) in [(LAUNCHED, launching), (REGISTERED, registering), (INITIALIZED, initializing)] {
        match unmet {
            // None of the three goes back once it is True.
            _ if status.conditions.is(kind, "True") => {}
            Some((reason, message)) => status.conditions.set(Condition::new(kind, "False", reason, &message)),
            None if kind == INITIALIZED && node.is_none() => {}
            None => status.conditions.set(Condition::holds(kind)),
        }
    }
    status.conditions.summarise(&[LAUNCHED, REGISTERED, INITIALIZED]);
    if matches!(stage(status), Stage::Unhealthy | Stage::Failed) {
        let not_ready = Condition::new(READY, "False", stage_name, stage_message);
        status.conditions.set(Condition { last_transition_time: current.last_transition_time.clone(), ..not_ready });
    }
}
