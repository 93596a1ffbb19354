//! A Machine's conditions about its Node, and the `Ready` and `Available` that sum all conditions up.

use std::time::Duration;

use engine::lifecycle::NodeView;
use engine::rollout::replica::Gates;
use engine::time::deadline;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::cluster_api::{Condition, Gate, Machine, MachineSpec, MachineStatus, READY, Severity};
use machinist::cluster::Stored;
use machinist::cluster::kinds::Node;

use super::CapiMachine;
use super::conditions::{self, AVAILABLE, INFRASTRUCTURE_READY, NOT_READY};
use super::machine_status::{self, BOOTSTRAP_CONFIG_READY};

pub const NODE_HEALTHY: &str = "NodeHealthy";
const NODE_READY: &str = "NodeReady";
pub const HEALTH_CHECK: &str = "HealthCheckSucceeded";
pub const NODE_DELETED: &str = "NodeDeleted";
/// A Machine is Ready only while each of these that it has is True, and while its Node is healthy.
const REQUIRED: [&str; 3] = [BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY, HEALTH_CHECK];

/// Returns the Node's conditions that are not as they should be, each with its status.
fn node_problems(node: &Node) -> impl Iterator<Item = (&'static str, &str)> {
    let ready = Some(("Ready", node.status_of("Ready").unwrap_or("Unknown"))).filter(|(_, status)| *status != "True");
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"].into_iter();
    let pressures =
        pressures.filter_map(|kind| Some((kind, node.status_of(kind).filter(|status| *status != "False")?)));
    ready.into_iter().chain(pressures)
}

/// Returns the condition of this `kind` for a Node with these `problems`. `word` is the adjective in its reasons.
fn node_condition(kind: &str, word: &str, problems: &[(&str, &str)]) -> Condition {
    let listed = problems.iter().map(|(kind, status)| format!("{kind} is {status}")).join(", ");
    let message = format!("Node condition {listed}.");
    if problems.is_empty() {
        conditions::flag(kind, true, "")
    } else if problems.iter().all(|(_, status)| *status == "Unknown") {
        Condition::new(kind, "Unknown", &format!("{kind}Unknown"), &message)
    } else {
        Condition::fails(kind, Severity::Warning, &format!("NodeNot{word}"), &message)
    }
}

pub fn write_node_conditions(status: &mut MachineStatus, has_provider_id: bool, node: Option<&Node>, view: NodeView) {
    let problems = node.map(|node| node_problems(node).collect_vec());
    for (kind, word) in [(NODE_HEALTHY, "Healthy"), (NODE_READY, "Ready")] {
        let absent = |severity, reason, message| Some(Condition::fails(kind, severity, reason, message));
        let condition = match (&problems, view) {
            (Some(problems), _) => {
                let own = problems.iter().copied().filter(|(problem, _)| kind == NODE_HEALTHY || *problem == "Ready");
                Some(node_condition(kind, word, &own.collect_vec()))
            }
            (None, NodeView::NotExpected) => None,
            (None, _) if !has_provider_id => absent(Severity::Info, "NodeDoesNotExist", "Waiting for a VM"),
            (None, NodeView::Unseen) => {
                Some(Condition::new(kind, "Unknown", "ConnectionDown", "The cluster cannot be reached."))
            }
            (None, _) if status.node_ref.is_some() => {
                absent(Severity::Error, NODE_DELETED, "The Node has been deleted")
            }
            (None, _) => absent(Severity::Warning, "NodeDoesNotExist", "Waiting for the VM's Node to register"),
        };
        status.conditions.put(kind, condition);
    }
}

pub fn readiness_gates(machine: &Stored<Machine>) -> &[Gate] {
    machine.spec.as_ref().map(MachineSpec::gates).unwrap_or_default()
}

/// Returns the statuses of the conditions that others than the machine loop write, and that `Ready` depends on.
pub fn outside_inputs(machine: &Stored<Machine>) -> (Vec<Option<&str>>, bool) {
    let stored = &machine.status.conditions;
    let status_of = |gate: &Gate| Some(stored.get(&gate.condition_type)?.status.as_str());
    (readiness_gates(machine).iter().map(status_of).collect(), stored.is(HEALTH_CHECK, "False"))
}

impl CapiMachine {
    /// v1beta1 has `minReadySeconds` only on the set.
    fn min_ready(&self) -> Duration {
        let own = self.wire.spec.as_ref().ok().and_then(|spec| spec.min_ready_seconds);
        let of_set = || Some(self.api.sets.controller_by_name(self)?.spec.as_ref().ok()?.min_ready());
        own.map(|seconds| Duration::from_secs(seconds.into())).or_else(of_set).unwrap_or_default()
    }

    /// Returns what a rollout has to heed beyond a usable Node. The Node is read itself, since the status lags.
    pub(super) fn gates(&self, node: Option<&Node>) -> Gates {
        let stored = &self.wire.status.conditions;
        let gates = readiness_gates(&self.wire);
        let is_closed = node.is_some_and(|node| node_problems(node).next().is_some())
            || REQUIRED.iter().any(|kind| stored.get(kind).is_some_and(|found| found.status != "True"))
            || gates.iter().any(|gate| !stored.is(&gate.condition_type, gate.wanted_status()));
        let opened = gates.iter().filter_map(|gate| stored.get(&gate.condition_type)?.since()).max();
        if is_closed { Gates::Closed } else { opened.map_or(Gates::None, Gates::OpenSince) }
    }

    /// Returns when a Machine with this `status` has been Ready for long enough, if it is Ready.
    pub(super) fn available_at(&self, status: &MachineStatus) -> Option<Timestamp> {
        let ready = status.conditions.get(READY).filter(|ready| ready.status == "True")?;
        Some(deadline(ready.since()?, self.min_ready()))
    }

    /// Sets `Ready` and `Available` from the other conditions.
    pub(super) fn summarise(&self, status: &mut MachineStatus, now: Timestamp) {
        let required = [REQUIRED[0], REQUIRED[1], NODE_HEALTHY, REQUIRED[2]];
        let mut unmet = conditions::unmet(&status.conditions, &required, readiness_gates(&self.wire));
        if self.deleted {
            unmet = vec!["* Deleting: Machine deletion in progress".into()];
        } else if let Some((_, message)) = status.terminal_failure() {
            unmet.insert(0, format!("* Failed: {message}"));
        } else if unmet.is_empty() && !machine_status::is_running(status) {
            unmet.push("* Waiting for the Node to be initialized".into());
        }
        let is_unknown = matches!(&unmet[..], [_] if status.conditions.is(NODE_HEALTHY, "Unknown")) && !self.deleted;
        let message = unmet.join("\n");
        let is_bad = machine_status::failure(&self.wire, status).is_some();
        status.conditions.set(if unmet.is_empty() {
            conditions::ready(READY)
        } else if is_unknown {
            Condition::new(READY, "Unknown", "ReadyUnknown", &message)
        } else {
            Condition::fails(READY, if is_bad { Severity::Warning } else { Severity::Info }, NOT_READY, &message)
        });
        let unavailable = |reason| Condition::fails(AVAILABLE, Severity::Info, reason, "");
        status.conditions.set(match self.available_at(status) {
            Some(moment) if self.min_ready().is_zero() || moment <= now => conditions::flag(AVAILABLE, true, ""),
            Some(_) => unavailable("WaitingForMinReadySeconds"),
            None => unavailable(NOT_READY),
        });
    }
}
