//! How Gardener's API spells a machine.

mod node;
pub mod preserve;
mod update;

use engine::Reason;
use engine::drain::Policy;
use engine::lifecycle::node::NodeSettings;
use engine::lifecycle::{NodeView, Note, Progress, Stage, UnhealthyReason};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{DRAIN_BLOCKED, HELD};
use machinist::api::gardener::{
    CurrentStatus, LastOperation, Machine, MachineCondition, MachineStatus, NodeTemplate, Operation, Outcome, Phase,
    names,
};
use machinist::api::{GoDuration, Invalid, labels};
use machinist::cloud::protocol::Vm;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Stored};
use serde_json::{Value, json};

use crate::controllers::MachineDefaults;
use crate::controllers::machine::{Condition, Flow, MachineKind, Pass, Record, Role, Wishes};

/// machine-controller-manager keeps the step of a deletion at the end of its description. We read and write the same
/// words, so that either can finish what the other began.
const DRAIN_MARKER: &str = "Initiate node drain";
const DRAINED_MARKERS: [&str; 3] =
    ["Initiate VM deletion", "Initiate node object deletion", "Initiate machine object finalizer removal"];
/// A drain for an update has no phase of its own.
const VACATING_MARKER: &str = "It is to be updated in place";

impl MachineKind for Machine {
    type Safeguard = super::safeguard::Protection;

    const FINALIZER: &'static str = names::FINALIZER;
    const NODE_FINALIZER: &'static str = names::NODE_FINALIZER;
    const DEFINITIONS: &[&str] =
        &["machines.machine.sapcloud.io", "machinesets.machine.sapcloud.io", "machinedeployments.machine.sapcloud.io"];
    const HEALS: bool = true;

    fn wishes(machine: &Stored<Self>) -> Result<Wishes, &Invalid> {
        let spec = machine.spec.as_ref()?;
        let overriding = machine.parsed_annotation(names::CREATION_TIMEOUT);
        Ok(Wishes {
            class: machine.key().sibling(spec.class_name()),
            // With no time at all, every VM would be made only to be replaced, and every hiccup be fatal.
            creation_timeout: GoDuration::unless_zero(overriding.as_ref().or(spec.creation_timeout.as_ref())),
            health_timeout: GoDuration::unless_zero(spec.health_timeout.as_ref()),
            health_times_out: spec.disable_health_timeout != Some(true),
            node_conditions: spec.node_conditions.clone(),
            force_deletion: names::forces_deletion(&machine.labels),
            node: spec.node_template.as_ref().map(NodeTemplate::settings).unwrap_or_default(),
            ..Wishes::default()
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
            Phase::InPlaceUpdating => Stage::Updating,
            Phase::InPlaceUpdateSuccessful => Stage::Updated,
            Phase::InPlaceUpdateFailed => Stage::UpdateFailed,
            Phase::Failed => Stage::Failed,
            Phase::Running if description.is_some_and(|text| text.ends_with(VACATING_MARKER)) => Stage::Vacating,
            Phase::Available | Phase::Running | Phase::Other(_) => Stage::Running,
        };
        let since = status.current_status.as_ref().and_then(|current| current.last_update_time.as_ref());
        let held = status.conditions.iter().find(|condition| condition.r#type == HELD);
        let held_since = held.and_then(|held| held.last_transition_time.as_ref());
        Record {
            external: false,
            progress: Progress { stage, since: since.map(|time| time.0), held_since: held_since.map(|time| time.0) },
            failing: status.last_operation.as_ref().is_some_and(|operation| operation.is(Outcome::Failed)),
            condemned: is_condemned(status),
            preserved: preserve::expiry(machine).is_some(),
            held_for: held.and_then(|held| held.reason.as_deref()),
            provider_id: machine.spec.as_ref().ok().and_then(|spec| spec.provider_id()),
            node_name: status.node_name(),
            driver_state: status.last_known_state.as_deref(),
        }
    }

    fn phase(status: &MachineStatus) -> String {
        match status.phase() {
            Phase::Empty => "Creating".into(),
            Phase::Other(phase) => phase.clone(),
            phase => format!("{phase:?}"),
        }
    }

    fn account(status: &MachineStatus) -> Option<&str> {
        let text = status.last_operation.as_ref()?.description.as_deref()?;
        let mut markers = DRAINED_MARKERS.into_iter().chain([DRAIN_MARKER]);
        Some(markers.find_map(|marker| text.strip_suffix(marker)).unwrap_or(text).trim_end_matches(['.', ' ']))
    }

    fn drain_policy(machine: &Stored<Self>, defaults: &MachineDefaults) -> Policy {
        let spec = machine.spec.as_ref().ok();
        let timeout = spec.and_then(|spec| spec.drain_timeout.as_ref()).map(GoDuration::get);
        let retries = spec.and_then(|spec| spec.max_evict_retries);
        Policy::new(timeout.or(defaults.drain_timeout), retries.or(defaults.max_evict_retries))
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
        status.addresses = vm.node_addresses();
    }

    fn report_driver_state(status: &mut MachineStatus, state: String) {
        status.last_known_state = Some(state);
    }

    /// They are copied anew when a type, a status or the step of an update changes, and not for a new message.
    fn report_node(_: &Stored<Self>, status: &mut MachineStatus, node: Option<&Node>, _: NodeView) {
        let given = || node.into_iter().flat_map(|node| &node.conditions).filter(|condition| !is_own(&condition.type_));
        let copied = status.conditions.iter().filter(|condition| !is_own(&condition.r#type));
        let step = |kind: &str, reason: &Option<String>| (kind == names::IN_PLACE_UPDATE).then(|| reason.clone());
        if copied
            .map(|copy| (&copy.r#type, &copy.status, step(&copy.r#type, &copy.reason)))
            .eq(given()
                .map(|condition| (&condition.type_, &condition.status, step(&condition.type_, &condition.reason))))
        {
            return;
        }
        status.conditions.retain(|condition| is_own(&condition.r#type));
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

    fn report_progress(_: &Stored<Self>, status: &mut MachineStatus, progress: Progress, note: &Note, now: Timestamp) {
        let phase = match (progress.stage, status.phase()) {
            (Stage::Creating, _) if note.is_failure() => Some(Phase::CrashLoopBackOff),
            (Stage::Creating, _) => None,
            (Stage::Joining, _) => Some(Phase::Pending),
            (Stage::Running, _) if *note == Note::Created => Some(Phase::Available),
            (Stage::Running, joined @ (Phase::Available | Phase::Other(_))) => Some(joined.clone()),
            (Stage::Running | Stage::Vacating, _) => Some(Phase::Running),
            (Stage::Updating, _) => Some(Phase::InPlaceUpdating),
            (Stage::Updated, _) => Some(Phase::InPlaceUpdateSuccessful),
            (Stage::UpdateFailed, _) => Some(Phase::InPlaceUpdateFailed),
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

        let own = |kind: &str, reason: &str, message, since| MachineCondition {
            r#type: kind.into(),
            status: "True".into(),
            reason: Some(reason.into()),
            message: Some(message),
            last_heartbeat_time: None,
            last_transition_time: since,
        };
        let blocked = status.conditions.iter().find(|condition| condition.r#type == DRAIN_BLOCKED);
        let blocked_since = blocked.map_or(Some(Time(now)), |blocked| blocked.last_transition_time.clone());
        status.conditions.retain(|condition| !is_own(&condition.r#type));
        status.conditions.extend(
            note.holds().map(|trouble| {
                own(HELD, note.reason().as_str(), trouble.message.clone(), progress.held_since.map(Time))
            }),
        );
        status.conditions.extend(
            note.drain_wait().map(|wait| own(DRAIN_BLOCKED, wait.reason().as_str(), wait.advice(), blocked_since)),
        );
    }

    fn mark_node(machine: &Stored<Self>, role: Role, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
        node::mark(machine, role, node, wanted)
    }

    fn farewell(node: &Node) -> Option<Condition> {
        let (reason, message) = if node.is("Ready") {
            ("ScaleDown", "Machine Controller is scaling down machine")
        } else {
            ("Unhealthy", "Machine Controller is terminating failed machine")
        };
        (!node.is("Terminating")).then(|| Condition {
            kind: "Terminating",
            status: true,
            reason,
            message: message.into(),
        })
    }

    fn own_ailment(machine: &Stored<Self>, node: &Node) -> Option<UnhealthyReason> {
        update::unhealthy_reason(machine, node)
    }

    async fn own_steps(pass: &mut Pass<'_, Self>, wishes: &Wishes) -> Result<Flow, Error> {
        if pass.machine.deleted || !pass.machine.has_finalizer(Self::FINALIZER) {
            return Ok(Flow::Common);
        }
        pass.note_class(wishes).await?;
        let prioritised = super::family::prioritised(&pass.machine).map(|version| version.to_string());
        pass.annotate(names::PRIORITISED, prioritised.as_deref()).await?;
        pass.follow_preservation().await?;
        if pass.progress().stage == Stage::Failed {
            return pass.tend_failed(wishes).await;
        }
        pass.report_preservation(None).await?;
        pass.follow_update(wishes).await
    }
}

impl Pass<'_, Machine> {
    /// Records what the class is like while the VM is made from it. A VM that was there before we knew is taken to fit.
    async fn note_class(&mut self, wishes: &Wishes) -> Result<(), Error> {
        let Record { progress, failing, provider_id, .. } = Machine::record(&self.machine);
        let trying_again = progress.stage == Stage::Creating && failing && provider_id.is_none();
        let unknown = self.machine.annotation(names::CLASS_HASH).is_none() && self.machine.controller().is_some();
        match (unknown || trying_again).then(|| self.context.classes.hash(&wishes.class)).flatten() {
            Some(hash) => self.annotate(names::CLASS_HASH, Some(&hash)).await,
            None => Ok(()),
        }
    }
}

/// The other conditions are copies of the Node's.
fn is_own(condition: &str) -> bool {
    [HELD, DRAIN_BLOCKED].contains(&condition)
}

fn is_condemned(status: &MachineStatus) -> bool {
    status.last_operation.as_ref().is_some_and(|operation| operation.is_about(Operation::HealthCheck))
}

fn last_operation(stage: Stage, note: &Note) -> LastOperation {
    let (operation, description) = match stage {
        Stage::Draining => (Operation::Delete, format!("{note}. {DRAIN_MARKER}")),
        Stage::Deleting => (Operation::Delete, format!("{note}. {}", DRAINED_MARKERS[0])),
        Stage::Vacating => (Operation::DrainNode, format!("{note}. {VACATING_MARKER}")),
        Stage::Updating | Stage::Updated | Stage::UpdateFailed => (Operation::InPlaceUpdate, note.to_string()),
        _ if stage == Stage::Unhealthy || matches!(note, Note::Rejoined | Note::HealthCheckFailed(_)) => {
            (Operation::HealthCheck, note.to_string())
        }
        _ => (Operation::Create, note.to_string()),
    };
    let outcome = match note {
        _ if note.is_failure() => Outcome::Failed,
        Note::Joined | Note::Created | Note::Rejoined | Note::Updated => Outcome::Successful,
        _ => Outcome::Processing,
    };
    let code = match note {
        Note::Trouble(trouble) | Note::TimedOut { last: Some(trouble), .. } => Some(match trouble.reason {
            Reason::Unsatisfiable | Reason::InvalidSpec | Reason::BadClass | Reason::ReferenceNotFound => {
                "InvalidArgument"
            }
            Reason::NotAuthorised => "Unauthenticated",
            Reason::DriverUnavailable | Reason::ClusterUnreachable => "Unavailable",
            Reason::OutOfCapacity => names::EXHAUSTED,
            Reason::VmMissing => "NotFound",
            _ => "FailedPrecondition",
        }),
        _ => None,
    };
    LastOperation { error_code: code.map(Into::into), ..LastOperation::new(operation, outcome, description) }
}
