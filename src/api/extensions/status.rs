//! The status fields that Infrastructure, ControlPlane and Worker share.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Embedded;

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status<Details> {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// What the manager is doing or last did.
    pub last_operation: Option<Operation>,
    /// Why the last operation failed. It is absent unless it did.
    pub last_error: Option<LastError>,
    /// The outcome, for other objects to build on.
    pub provider_status: Option<Embedded>,
    /// What the manager must remember, such as the project and the IDs of what it made.
    pub state: Option<Embedded>,
    /// Left to other controllers, such as Gardener's health checks.
    pub conditions: Option<Vec<ExtensionCondition>>,
    /// Left to other controllers.
    pub resources: Option<Vec<NamedResource>>,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    /// Create, Reconcile or Delete.
    pub r#type: String,
    /// Processing, Succeeded or Error.
    pub state: String,
    /// A percentage.
    pub progress: i32,
    /// What happened, or what is being waited for.
    pub description: String,
    /// When this last changed.
    pub last_update_time: Time,
}

impl Operation {
    pub const PROCESSING: &str = "Processing";
    pub const SUCCEEDED: &str = "Succeeded";
    pub const ERROR: &str = "Error";
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastError {
    /// The cause, with the cloud's own words.
    pub description: String,
    /// The kind of cause, such as ERR_INFRA_QUOTA_EXCEEDED or ERR_CONFIGURATION_PROBLEM.
    pub codes: Option<Vec<String>>,
    /// When this last changed.
    pub last_update_time: Option<Time>,
    /// Not set by the manager.
    #[serde(rename = "taskID")]
    pub task_id: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExtensionCondition {
    #[serde(flatten)]
    pub condition: crate::api::gardener::Condition,
    /// When it was last reported.
    pub last_update_time: Option<Time>,
    /// The kinds of cause.
    pub codes: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NamedResource {
    /// What the state calls the object.
    pub name: String,
    /// The object.
    pub resource_ref: ResourceRef,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceRef {
    /// Its API group and version.
    pub api_version: Option<String>,
    /// Its kind.
    pub kind: String,
    /// Its name.
    pub name: String,
}

impl<Details> Status<Details> {
    pub fn is(&self, state: &str) -> bool {
        self.last_operation.as_ref().is_some_and(|operation| operation.state == state)
    }
}
