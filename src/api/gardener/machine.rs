use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{LastOperation, NodeTemplate};
use crate::api::{GoDuration, Invalid, Kind};

/// Which VM is wanted, and how long each part of its life may take.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "machine.sapcloud.io", version = "v1alpha1", kind = "Machine", namespaced, status = "MachineStatus")]
#[kube(shortname = "mc", doc = "A Machine is one VM and the Node on it. Deleting it drains the Node first.")]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.currentStatus.phase"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Node", type_ = "string", json_path = ".metadata.labels.node"))]
#[kube(printcolumn(name = "ProviderID", type_ = "string", json_path = ".spec.providerID", priority = "1"))]
#[kube(validation = kube::core::Rule::new("has(self.spec.class) && has(self.spec.class.name) && self.spec.class.name != ''")
    .message("spec.class.name must name a MachineClass"))]
#[serde(rename_all = "camelCase")]
pub struct MachineSpec {
    /// The MachineClass that says how to make the VM.
    pub class: Option<ClassRef>,
    /// The cloud's name for the VM, filled in once it exists. A Machine that has one never gets another VM. It is not
    /// copied from a template.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// What to keep on the Node. A change needs no new VM.
    pub node_template: Option<NodeTemplate>,
    /// How long making the VM may take, and then how long its Node may take to join, before the Machine is Failed. The
    /// default, also for 0s, is the manager's, 20m.
    pub creation_timeout: Option<GoDuration>,
    /// How long a drain may take before the remaining pods are deleted in spite of their budgets and
    /// protections. By default a drain waits for them.
    pub drain_timeout: Option<GoDuration>,
    /// How patient a drain is with a pod that cannot be evicted, in steps of 20s. After that the pod is deleted in
    /// spite of its disruption budget. By default there is no limit.
    pub max_evict_retries: Option<u32>,
    /// How long a Node may be unhealthy before its Machine is Failed. The default, also for 0s, is the manager's, 10m.
    pub health_timeout: Option<GoDuration>,
    /// If true, bad health never fails the Machine. It is still given up if its VM is gone, or its Node is deleted.
    pub disable_health_timeout: Option<bool>,
    /// Node condition types, separated by commas, that mean bad health unless they are False.
    pub node_conditions: Option<String>,
    /// How long an update in place may take before it counts as failed. The default, also for 0s, is the manager's, 20m.
    pub in_place_update_timeout: Option<GoDuration>,
    /// How long a preserved Machine is kept for debugging. The default, also for 0s, is the manager's, 96h.
    pub machine_preserve_timeout: Option<GoDuration>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassRef {
    /// The class's API group. It may be left out.
    pub api_group: Option<String>,
    /// MachineClass. It may be left out: a class is found by its name alone.
    pub kind: Option<String>,
    /// The name of a MachineClass in the same namespace.
    pub name: Option<String>,
}

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineStatus {
    /// The VM's addresses. The Hostname entry is the name that its Node registers under.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// The Node's conditions, and Held, which is True while something outside the Machine stops it. No timeout runs out
    /// meanwhile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<MachineCondition>,
    /// Where the Machine is in its life.
    pub current_status: Option<CurrentStatus>,
    /// What the driver asked to have kept about this VM. Only the driver reads it.
    pub last_known_state: Option<String>,
    /// What the manager is doing or last did, and why it waits or failed.
    pub last_operation: Option<LastOperation>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
pub struct Address {
    /// Hostname, InternalIP, ExternalIP, InternalDNS or ExternalDNS.
    pub r#type: String,
    /// The name or IP address.
    pub address: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineCondition {
    /// What the condition is about.
    pub r#type: String,
    /// True, False or Unknown.
    pub status: String,
    /// The cause, as one word for programs.
    pub reason: Option<String>,
    /// The cause, for people.
    pub message: Option<String>,
    /// When the condition was last reported.
    pub last_heartbeat_time: Option<Time>,
    /// When its status last changed.
    pub last_transition_time: Option<Time>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CurrentStatus {
    /// Empty while the VM is made, CrashLoopBackOff while that fails, Pending until the Node can take pods, then
    /// Running (Available where there is no cluster to join). Unknown while the Node is unhealthy. InPlaceUpdating,
    /// InPlaceUpdateSuccessful or InPlaceUpdateFailed in an update in place. Failed after a timeout, and Terminating
    /// once deleted.
    #[schemars(with = "Option<String>")]
    pub phase: Option<Phase>,
    /// Where the phase's timeout counts from: when the phase began, moved on by any time spent held.
    pub last_update_time: Option<Time>,
    /// True while the Machine is Pending.
    pub timeout_active: Option<bool>,
    /// When a preserved Machine stops being kept.
    pub preserve_expiry_time: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Phase {
    #[serde(rename = "")]
    Empty,
    CrashLoopBackOff,
    Pending,
    Available,
    Running,
    Unknown,
    InPlaceUpdating,
    InPlaceUpdateSuccessful,
    InPlaceUpdateFailed,
    Failed,
    Terminating,
    /// A phase that another controller wrote. The machine is taken to have joined.
    #[serde(untagged)]
    Other(String),
}

impl MachineSpec {
    /// Returns the name of the MachineClass, or an empty string if the spec names none.
    pub fn class_name(&self) -> &str {
        self.class.as_ref().and_then(|class| class.name.as_deref()).unwrap_or_default()
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.provider_id.as_deref().filter(|id| !id.is_empty())
    }

    pub(super) fn validate(&self, field: &str) -> Result<(), Invalid> {
        if self.class_name().is_empty() {
            return Err(Invalid::new(format!("{field}.class.name"), "must name a MachineClass"));
        }
        match &self.node_template {
            Some(template) => template.validate(&format!("{field}.nodeTemplate")),
            None => Ok(()),
        }
    }
}

impl Address {
    pub const HOSTNAME: &str = "Hostname";

    pub fn hostname(all: &[Self]) -> Option<&str> {
        all.iter().find(|entry| entry.r#type == Self::HOSTNAME).map(|entry| entry.address.as_str())
    }
}

impl MachineStatus {
    /// Returns the Node's name as the driver reported it. The label `node` has the same value, but anyone may have
    /// edited the label.
    pub fn node_name(&self) -> Option<&str> {
        Address::hostname(&self.addresses)
    }

    pub fn preserved_until(&self) -> Option<jiff::Timestamp> {
        Some(self.current_status.as_ref()?.preserve_expiry_time.as_ref()?.0)
    }

    pub fn phase(&self) -> &Phase {
        self.current_status.as_ref().and_then(|current| current.phase.as_ref()).unwrap_or(&Phase::Empty)
    }
}

impl Kind for Machine {
    type Spec = MachineSpec;
    type Status = MachineStatus;

    fn validate(spec: &MachineSpec) -> Result<(), Invalid> {
        spec.validate("spec")
    }
}
