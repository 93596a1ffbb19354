//! What the rollout loop reports on a deployment and on a set, for their adapter to store in the status.

use engine::lifecycle::Trouble;
use engine::rollout::progress::{Progress, State, Tally};
use engine::rollout::sizes::Wait;
use engine::rollout::{Bounds, set};
use jiff::Timestamp;
use machinist::cluster::Error;

use super::{DeploymentSets, SetSnapshot};

/// The type of the condition that every API's deployment has.
pub const PROGRESSING: &str = "Progressing";

/// The status and the reason of that condition in each state.
const PROGRESSING_STATES: [(State, &str, &str); 7] = [
    (State::SetCreated, "True", "NewMachineSetCreated"),
    (State::SetFound, "True", "FoundNewMachineSet"),
    (State::Advancing, "True", "MachineSetUpdated"),
    (State::Complete, "True", "NewMachineSetAvailable"),
    (State::Paused, "Unknown", "DeploymentPaused"),
    (State::Resumed, "Unknown", "DeploymentResumed"),
    (State::Overdue, "False", "ProgressDeadlineExceeded"),
];

pub fn progressing_state(reason: &str) -> Option<State> {
    PROGRESSING_STATES.iter().find(|(.., stored)| *stored == reason).map(|(state, ..)| *state)
}

/// Returns the status, the reason and the message of the Progressing condition, for a rollout to this `set`.
pub fn progressing_condition(state: State, set: &str, wait: Option<&Wait>) -> (&'static str, &'static str, String) {
    let (_, status, reason) =
        PROGRESSING_STATES.iter().find(|(listed, ..)| *listed == state).expect("each state is listed");
    let message = match (state, wait) {
        (_, Some(wait @ Wait::Deletions(_))) => format!("The strategy is OnDelete: {wait}."),
        (State::Paused, _) => "Deployment is paused.".into(),
        (State::Complete, _) | (_, None) => format!("MachineSet {set:?} has successfully progressed."),
        (State::Overdue, Some(wait)) => format!("MachineSet {set:?} has timed out progressing: {wait}."),
        (_, Some(wait)) => format!("MachineSet {set:?} is progressing: {wait}."),
    };
    (status, reason, message)
}

/// The counts in a deployment's status.
#[derive(Clone, Copy, Debug, Default)]
pub struct StatusCounts {
    pub replicas: u32,
    pub updated: u32,
    pub ready: u32,
    pub available: u32,
    pub unavailable: u32,
}

impl StatusCounts {
    pub fn tally(self) -> Tally {
        Tally::of(self.replicas, self.updated, self.ready, self.available)
    }
}

/// What a deployment's stored status says.
pub struct DeploymentStatus {
    /// The status is about the spec as it is now.
    pub is_current: bool,
    pub counts: StatusCounts,
    pub progress: Option<Progress>,
    pub progress_message: String,
    /// Why the deployment cannot get on, and since when.
    pub failure: Option<(String, Option<Timestamp>)>,
    /// The machines that predate an edit of their class are being replaced.
    pub is_rolling_class_edit: bool,
}

/// What a reconcile failed at. Each API has its own reasons for these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// The object cannot be read, and only an edit helps.
    Validate,
    Update,
    CreateSet,
    /// No machine can be made of the template now.
    CheckTemplate,
    ReachCluster,
}

pub struct Failure {
    pub operation: Operation,
    pub trouble: Trouble,
}

impl Failure {
    pub fn new(operation: Operation, trouble: impl Into<Trouble>) -> Self {
        Self { operation, trouble: trouble.into() }
    }
}

/// Some machines predate the last edit of their class.
#[derive(Clone)]
pub struct ClassEdit {
    pub machines: u32,
    pub classes: Vec<String>,
    pub is_rolling: bool,
}

pub struct DeploymentReport<'a> {
    pub sets: &'a DeploymentSets,
    pub counts: StatusCounts,
    /// This is `None` while the deployment cannot be read, or has no count.
    pub bounds: Option<Bounds>,
    /// This is `None` if the reconcile did not get as far as a plan.
    pub progress: Option<Progress>,
    pub wait: Option<&'a Wait>,
    pub class_edit: Option<ClassEdit>,
    pub failure: Option<&'a Failure>,
    pub is_unreachable: bool,
    /// The deployment is deleted, and keeps its machines because it is protected.
    pub keeps_machines: bool,
}

/// What became of a set's attempt to create or to delete some machines.
#[derive(Default)]
pub struct MachineBatch {
    /// Says what was done, if anything was.
    pub done: Option<String>,
    pub error: Option<Error>,
}

pub struct SetReport<'a> {
    pub snapshot: &'a SetSnapshot,
    pub wait: Option<set::Wait>,
    pub deleted: &'a MachineBatch,
    pub created: &'a MachineBatch,
    pub failure: Option<&'a Failure>,
    /// Says why the set may create no machines, if it has been frozen for having far too many.
    pub frozen: Option<String>,
}
