use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Condition, Conditions, Reference, Unread, unread_schema};
use crate::api::gardener::Address;

/// Our condition for a failure that the Machine never recovers from, for which v1beta2 has no field.
pub const FAILED: &str = "Failed";

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineStatus {
    /// Pending, Provisioning once there is user data, Provisioned once there is a VM, and Running once there is a Node,
    /// however healthy. Failed if a provider says so, and Deleting.
    pub phase: Option<String>,
    /// When the phase last changed.
    pub last_updated: Option<Time>,
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// What has been done for the Machine. Neither field goes back.
    pub initialization: Option<MachineInitialization>,
    /// The zone that the VM is in.
    pub failure_domain: Option<String>,
    /// The VM's addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// The Node, once it has registered.
    pub node_ref: Option<Reference>,
    /// A copy of the Node's.
    #[schemars(schema_with = "unread_schema")]
    pub node_info: Option<Value>,
    /// When the steps of its deletion began.
    pub deletion: Option<DeletionTimes>,
    /// Set by a control plane's provider.
    pub certificates_expiry_date: Option<Time>,
    /// Upstream's, and three more: Held while something outside the Machine stops it, DrainBlocked, and Failed for a
    /// final failure, after which only a MachineHealthCheck replaces the Machine.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// In v1beta1, in place of initialization.bootstrapDataSecretCreated.
    pub bootstrap_ready: bool,
    /// In v1beta1, in place of initialization.infrastructureProvisioned.
    pub infrastructure_ready: bool,
    /// In v1beta1, the reason of the condition Failed.
    pub failure_reason: Option<String>,
    /// In v1beta1, the message of the condition Failed.
    pub failure_message: Option<String>,
    /// In v1beta2, failureReason and failureMessage are here under v1beta1, where the Cluster Autoscaler reads them.
    #[schemars(schema_with = "unread_schema")]
    pub deprecated: Option<Value>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub v1beta2: Option<Unread>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineInitialization {
    /// Whether there is user data.
    pub bootstrap_data_secret_created: Option<bool>,
    /// Whether the VM has been made.
    pub infrastructure_provisioned: Option<bool>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeletionTimes {
    /// Where the timeout of the drain counts from.
    pub node_drain_start_time: Option<Time>,
    /// Where the timeout for volumes counts from.
    pub wait_for_node_volume_detach_start_time: Option<Time>,
    /// When a pre-drain hook was first waited for.
    pub wait_for_pre_drain_hook_start_time: Option<Time>,
    /// When a pre-terminate hook was first waited for.
    pub wait_for_pre_terminate_hook_start_time: Option<Time>,
}

impl MachineStatus {
    pub fn hostname(&self) -> Option<&str> {
        Address::hostname(&self.addresses)
    }

    pub fn has_user_data(&self) -> bool {
        self.bootstrap_ready || self.initialization.is_some_and(|done| done.bootstrap_data_secret_created == Some(true))
    }

    pub fn has_vm(&self) -> bool {
        self.infrastructure_ready
            || self.initialization.is_some_and(|done| done.infrastructure_provisioned == Some(true))
    }

    pub fn kubelet_version(&self) -> Option<&str> {
        self.node_info.as_ref()?["kubeletVersion"].as_str().filter(|version| !version.is_empty())
    }

    /// Returns the reason and the message of a final failure, wherever it is stored. Either may be empty.
    pub fn terminal_failure(&self) -> Option<(&str, &str)> {
        let deprecated = |field| self.deprecated.as_ref()?["v1beta1"][field].as_str();
        let reason = self.failure_reason.as_deref().or(deprecated("failureReason"));
        let message = self.failure_message.as_deref().or(deprecated("failureMessage"));
        let in_fields = reason.or(message).map(|_| (reason.unwrap_or_default(), message.unwrap_or_default()));
        in_fields.or(self.conditions.get(FAILED).map(Condition::reason_and_message))
    }

    pub fn has_failed(&self) -> bool {
        self.terminal_failure().is_some()
    }
}
