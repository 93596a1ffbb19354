//! How Gardener's API spells a machine.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use crate::api::gardener::{
    Address, CurrentStatus, LastOperation, Machine, MachineCondition, MachineStatus, NodeTemplate, Operation, Outcome,
    Phase, names,
};
use crate::api::{GoDuration, Invalid, labels};
use crate::cloud::protocol::Vm;
use crate::cluster::Stored;
use crate::cluster::kinds::Node;
use crate::controllers::machine::{MachineKind, Record, Wishes};
use crate::engine::lifecycle::node::NodeSettings;
use crate::engine::lifecycle::{Cause, Note, Progress, Stage};

const HELD: &str = "Held";

/// machine-controller-manager keeps the step of a deletion at the end of its description. We read and write the same
/// words, so that either can finish what the other began.
const DRAIN_MARKER: &str = "Initiate node drain";
const DRAINED_MARKERS: [&str; 3] =
    ["Initiate VM deletion", "Initiate node object deletion", "Initiate machine object finalizer removal"];

impl MachineKind for Machine {
    const FINALIZER: &'static str = names::FINALIZER;
    const NODE_FINALIZER: &'static str = names::NODE_FINALIZER;

    fn wishes(machine: &Stored<Self>) -> Result<Wishes, &Invalid> {
        let spec = machine.spec.as_ref()?;
        let force = machine.labels.get(names::FORCE_DELETION).map(String::as_str);
        Ok(Wishes {
            class: machine.key().sibling(spec.class_name()),
            // With no time at all, every VM would be made only to be replaced, and every hiccup be fatal.
            creation_timeout: spec.creation_timeout.as_ref().map(GoDuration::get).filter(|timeout| !timeout.is_zero()),
            drain_timeout: spec.drain_timeout.as_ref().map(GoDuration::get),
            max_evict_retries: spec.max_evict_retries,
            health_timeout: spec.health_timeout.as_ref().map(GoDuration::get).filter(|timeout| !timeout.is_zero()),
            health_times_out: spec.disable_health_timeout != Some(true),
            node_conditions: spec.node_conditions.clone(),
            force_deletion: matches!(force, Some("1" | "t" | "T" | "true" | "TRUE" | "True")),
            node: spec.node_template.as_ref().map(NodeTemplate::settings).unwrap_or_default(),
        })
    }

    fn record(machine: &Stored<Self>) -> Record<'_> {
        let status = &machine.status;
        let description = status.last_operation.as_ref().and_then(|operation| operation.description.as_deref());
        let drained = description.is_some_and(|text| DRAINED_MARKERS.iter().any(|marker| text.ends_with(marker)));
        let stage = match status.phase() {
            // Restored with the status of a deletion, but not deleted.
            Phase::Terminating if !machine.deleted => Stage::Creating,
            Phase::Terminating if drained => Stage::Deleting,
            Phase::Terminating => Stage::Draining,
            Phase::Empty | Phase::CrashLoopBackOff => Stage::Creating,
            Phase::Pending => Stage::Joining,
            Phase::Unknown => Stage::Unhealthy,
            Phase::Failed => Stage::Failed,
            Phase::Available | Phase::Running | Phase::Other(_) => Stage::Running,
        };
        let since = status.current_status.as_ref().and_then(|current| current.last_update_time.as_ref());
        let held = status.conditions.iter().find(|condition| condition.r#type == HELD);
        let held_since = held.and_then(|held| held.last_transition_time.as_ref());
        Record {
            progress: Progress { stage, since: since.map(|time| time.0), held_since: held_since.map(|time| time.0) },
            failing: status.last_operation.as_ref().is_some_and(|operation| operation.is(Outcome::Failed)),
            condemned: is_condemned(status),
            held_for: held.and_then(|held| held.reason.as_deref()),
            provider_id: machine.spec.as_ref().ok().and_then(|spec| spec.provider_id()),
            node_name: status.node_name(),
            driver_state: status.last_known_state.as_deref(),
        }
    }

    fn claim_vm(machine: &Stored<Self>, vm: &Vm) -> Value {
        let mut patch = json!({"spec": {"providerID": Self::record(machine).provider_id.unwrap_or(&vm.provider_id)}});
        if !vm.node_name.is_empty() && labels::is_value(&vm.node_name) {
            patch["metadata"]["labels"][names::NODE] = json!(vm.node_name);
        }
        if machine.annotation(names::PRIORITY).is_none() {
            patch["metadata"]["annotations"][names::PRIORITY] = names::DEFAULT_PRIORITY.to_string().into();
        }
        patch
    }

    fn report_vm(status: &mut MachineStatus, vm: &Vm) {
        let given = vm.addresses.iter().filter_map(|entry| Some((entry.r#type().kubernetes_name()?, &entry.address)));
        let all = given.chain([(MachineStatus::HOSTNAME, &vm.node_name)]).filter(|(_, address)| !address.is_empty());
        status.addresses =
            all.map(|(kind, address)| Address { r#type: kind.into(), address: address.clone() }).collect();
        status.addresses.sort();
        status.addresses.dedup();
    }

    fn report_driver_state(status: &mut MachineStatus, state: String) {
        status.last_known_state = Some(state);
    }

    /// They are copied anew when a type or a status changes, and not for a new message.
    fn report_node(status: &mut MachineStatus, node: Option<&Node>) {
        let given = || node.into_iter().flat_map(|node| &node.conditions).filter(|condition| condition.type_ != HELD);
        let copied = status.conditions.iter().filter(|condition| condition.r#type != HELD);
        if copied
            .map(|copy| (&copy.r#type, &copy.status))
            .eq(given().map(|condition| (&condition.type_, &condition.status)))
        {
            return;
        }
        status.conditions.retain(|condition| condition.r#type == HELD);
        let fresh = given().cloned().map(|condition| MachineCondition {
            r#type: condition.type_,
            status: condition.status,
            reason: condition.reason,
            message: condition.message,
            last_heartbeat_time: None,
            last_transition_time: condition.last_transition_time,
        });
        status.conditions.splice(..0, fresh);
    }

    fn report_progress(status: &mut MachineStatus, progress: Progress, note: &Note, now: Timestamp) {
        let phase = match (progress.stage, status.phase()) {
            (Stage::Creating, _) if note.is_failure() => Some(Phase::CrashLoopBackOff),
            (Stage::Creating, _) => None,
            (Stage::Joining, _) => Some(Phase::Pending),
            (Stage::Running, _) if *note == Note::Created => Some(Phase::Available),
            (Stage::Running, joined @ (Phase::Available | Phase::Other(_))) => Some(joined.clone()),
            (Stage::Running, _) => Some(Phase::Running),
            (Stage::Unhealthy, _) => Some(Phase::Unknown),
            (Stage::Failed, _) => Some(Phase::Failed),
            (Stage::Draining | Stage::Deleting, _) => Some(Phase::Terminating),
        };
        status.current_status = Some(CurrentStatus {
            phase,
            last_update_time: progress.since.map(Time),
            timeout_active: (progress.stage == Stage::Joining).then_some(true),
            ..status.current_status.take().unwrap_or_default()
        });
        // That it failed for its health is what lets it come back.
        let stays_condemned = progress.stage == Stage::Failed && is_condemned(status);
        let mut operation = last_operation(progress.stage, note);
        if let Some(last) = status.last_operation.as_ref().filter(|_| stays_condemned) {
            operation.r#type.clone_from(&last.r#type);
        }
        status.last_operation = Some(operation.dated(status.last_operation.as_ref(), now));

        status.conditions.retain(|condition| condition.r#type != HELD);
        status.conditions.extend(note.holds().map(|trouble| MachineCondition {
            r#type: HELD.into(),
            status: "True".into(),
            reason: Some(note.reason().into()),
            message: Some(trouble.message.clone()),
            last_heartbeat_time: None,
            last_transition_time: progress.held_since.map(Time),
        }));
    }

    fn mark_node(machine: &Stored<Self>, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
        let stored = node.annotations.get(names::LAST_APPLIED);
        let previous =
            stored.and_then(|text| serde_json::from_str::<NodeTemplate>(text).ok()).unwrap_or_default().settings();
        let template = machine.spec.as_ref().ok().and_then(|spec| spec.node_template.clone()).unwrap_or_default();
        // Another spelling of the same template is left as it is.
        let applied = stored.filter(|_| previous == *wanted).cloned().unwrap_or_else(|| json!(template).to_string());
        wanted.annotations.insert(names::LAST_APPLIED.into(), applied);
        if labels::is_value(machine.name()) {
            wanted.labels.insert(names::MACHINE_NAME.into(), machine.name().into());
        }
        previous
    }

    fn farewell(node: &Node, now: Timestamp) -> Option<Value> {
        let (reason, message) = if node.is("Ready") {
            ("ScaleDown", "Machine Controller is scaling down machine")
        } else {
            ("Unhealthy", "Machine Controller is terminating failed machine")
        };
        (!node.is("Terminating")).then(|| {
            json!({
                "type": "Terminating",
                "status": "True",
                "reason": reason,
                "message": message,
                "lastHeartbeatTime": Time(now),
                "lastTransitionTime": Time(now),
            })
        })
    }
}

fn is_condemned(status: &MachineStatus) -> bool {
    status.last_operation.as_ref().is_some_and(|operation| operation.is_about(Operation::HealthCheck))
}

fn last_operation(stage: Stage, note: &Note) -> LastOperation {
    let (operation, description) = match stage {
        Stage::Draining => (Operation::Delete, format!("{note}. {DRAIN_MARKER}")),
        Stage::Deleting => (Operation::Delete, format!("{note}. {}", DRAINED_MARKERS[0])),
        _ if stage == Stage::Unhealthy || matches!(note, Note::Rejoined | Note::Condemned(_)) => {
            (Operation::HealthCheck, note.to_string())
        }
        _ => (Operation::Create, note.to_string()),
    };
    let outcome = match note {
        _ if note.is_failure() => Outcome::Failed,
        Note::Joined | Note::Created | Note::Rejoined => Outcome::Successful,
        _ => Outcome::Processing,
    };
    let code = match note {
        Note::Trouble(trouble) | Note::TimedOut { last: Some(trouble), .. } => Some(match trouble.cause {
            Cause::InvalidMachine | Cause::BadClass => "InvalidArgument",
            Cause::NotAuthorised => "Unauthenticated",
            Cause::DriverUnavailable => "Unavailable",
            Cause::OutOfCapacity => "ResourceExhausted",
            Cause::VmMissing => "NotFound",
            Cause::ClusterRefused | Cause::VmInDoubt | Cause::ForeignVm | Cause::Protected | Cause::HealingHalted => {
                "FailedPrecondition"
            }
        }),
        _ => None,
    };
    LastOperation { error_code: code.map(Into::into), ..LastOperation::new(operation, outcome, description) }
}
