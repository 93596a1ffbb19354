//! The parts of a status that several kinds share.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastOperation {
    /// The kind of operation, such as Create or Delete.
    pub r#type: Option<String>,
    /// Processing, Successful or Failed.
    pub state: Option<String>,
    /// What happened, or what is being waited for.
    pub description: Option<String>,
    /// The kind of failure, as a gRPC code such as ResourceExhausted, Unauthenticated or Unavailable.
    pub error_code: Option<String>,
    /// When this last changed.
    pub last_update_time: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Create,
    HealthCheck,
    DrainNode,
    InPlaceUpdate,
    Delete,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Processing,
    Successful,
    Failed,
}

impl LastOperation {
    pub fn new(operation: Operation, outcome: Outcome, description: String) -> Self {
        let r#type = Some(format!("{operation:?}"));
        let state = Some(format!("{outcome:?}"));
        Self { r#type, state, description: Some(description), ..Self::default() }
    }

    pub fn is_about(&self, operation: Operation) -> bool {
        self.r#type.as_ref().is_some_and(|kind| *kind == format!("{operation:?}"))
    }

    pub fn is(&self, outcome: Outcome) -> bool {
        self.state.as_ref().is_some_and(|state| *state == format!("{outcome:?}"))
    }

    /// Sets the update time to `now`, unless the operation only repeats `previous` and so keeps its time.
    #[must_use]
    pub fn timestamped(mut self, previous: Option<&Self>, now: jiff::Timestamp) -> Self {
        self.last_update_time = previous.and_then(|previous| previous.last_update_time.clone());
        if previous != Some(&self) {
            self.last_update_time = Some(Time(now));
        }
        self
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedMachine {
    /// The Machine's name.
    pub name: Option<String>,
    /// The cloud's name for its VM, if it has one.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The operation that failed.
    pub last_operation: Option<LastOperation>,
    /// The name of the MachineSet that owns it.
    pub owner_ref: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    pub r#type: String,
    /// True, False or Unknown.
    pub status: String,
    /// The cause, as one word for programs.
    pub reason: Option<String>,
    /// The cause, for people.
    pub message: Option<String>,
    /// When its status last changed.
    pub last_transition_time: Option<Time>,
}

impl Condition {
    pub const REPLICA_FAILURE: &str = "ReplicaFailure";
    pub const FROZEN: &str = "Frozen";
    pub const CLASS_EDITED: &str = "ClassEdited";

    pub fn new(r#type: &str, status: &str, reason: &str, message: String) -> Self {
        let r#type = r#type.to_owned();
        let status = status.to_owned();
        Self { r#type, status, reason: Some(reason.to_owned()), message: Some(message), last_transition_time: None }
    }

    /// Returns the reason and the message, if both are set.
    pub fn reason_and_message(&self) -> Option<(&str, &str)> {
        self.reason.as_deref().zip(self.message.as_deref())
    }

    pub fn replica_failure(reason: &str, message: String) -> Self {
        Self::new(Self::REPLICA_FAILURE, "True", reason, message)
    }

    /// Sets the transition time to `now`, unless `previous` had the same status, in which case its time is kept.
    #[must_use]
    pub fn timestamped(mut self, previous: Option<&Self>, now: jiff::Timestamp) -> Self {
        let unchanged = previous.filter(|previous| previous.status == self.status);
        self.last_transition_time = unchanged.map_or(Some(Time(now)), |previous| previous.last_transition_time.clone());
        self
    }
}
