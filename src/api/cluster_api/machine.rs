use std::fmt;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::{Conditions, Reference, Successor, same_cluster};
use crate::api::gardener::{Address, NodeTemplate};
use crate::api::{GoDuration, Invalid, Kind, labels};

const HAS_BOOTSTRAP: &str = "has(self.spec.bootstrap.configRef) || has(self.spec.bootstrap.dataSecretName) \
    || has(self.spec.infrastructureRef.kind) && self.spec.infrastructureRef.kind == 'MachineTemplate'";
const NEEDS_BOOTSTRAP: &str = "needs a configRef or a dataSecretName, unless infrastructureRef is a MachineTemplate";

/// Which VM is wanted, and how long its deletion may wait.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta1", kind = "Machine", namespaced, status = "MachineStatus")]
#[kube(shortname = "ma", category = "cluster-api")]
#[kube(doc = "A Machine is one VM and the Node on it. Deleting it drains the Node first.")]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "NodeName", type_ = "string", json_path = ".status.nodeRef.name"))]
#[kube(printcolumn(name = "ProviderID", type_ = "string", json_path = ".spec.providerID"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.version"))]
#[kube(validation = same_cluster())]
#[kube(validation = kube::core::Rule::new(HAS_BOOTSTRAP).message(&*format!("spec.bootstrap {NEEDS_BOOTSTRAP}")))]
#[serde(rename_all = "camelCase")]
pub struct MachineSpec {
    /// The Cluster that it joins. For a MachineTemplate there need be none: it then joins the manager's target cluster.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// Where its user data comes from. For a MachineTemplate it may be empty, and the class's is then used.
    #[serde(default)]
    pub bootstrap: Bootstrap,
    /// What makes the VM: a MachineTemplate of machine.sapcloud.io, or a provider's object (in a template, its template).
    pub infrastructure_ref: Reference,
    /// The Kubernetes version, for providers to install.
    #[schemars(
        length(min = 1, max = 256),
        pattern(r"^v?(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)([-0-9a-zA-Z_\.+]*)?$")
    )]
    pub version: Option<String>,
    /// The cloud's name for the VM, filled in once it exists. It is not copied from a template.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The zone.
    pub failure_domain: Option<String>,
    /// How long pods are evicted before the deletion goes on regardless. By default, and for 0s, there is no limit.
    pub node_drain_timeout: Option<GoDuration>,
    /// How long volumes may take to detach after that. By default, and for 0s, there is no limit.
    pub node_volume_detach_timeout: Option<GoDuration>,
    /// How long deleting the Node is tried before it is left behind. The default is 10s, and 0s is for ever.
    pub node_deletion_timeout: Option<GoDuration>,
    /// Passed on, and not applied: they bear only on v1beta2's conditions.
    #[schemars(length(max = 32))]
    pub readiness_gates: Option<Vec<ReadinessGate>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bootstrap {
    /// A bootstrap provider's object (in a template, its template), which fills in dataSecretName.
    pub config_ref: Option<Reference>,
    /// The Secret whose key `value` is the user data.
    pub data_secret_name: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReadinessGate {
    /// One of the Machine's conditions.
    pub condition_type: String,
    /// Positive or Negative.
    pub polarity: Option<String>,
}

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
    /// Whether there is user data.
    pub bootstrap_ready: bool,
    /// Whether the VM has been made. It never goes back.
    pub infrastructure_ready: bool,
    /// The VM's addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// The Node, once it has registered.
    pub node_ref: Option<Reference>,
    /// A copy of the Node's.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub node_info: Option<Value>,
    /// A final failure, as one word. Only a MachineHealthCheck replaces such a Machine.
    pub failure_reason: Option<String>,
    /// That failure, for people.
    pub failure_message: Option<String>,
    /// When the steps of its deletion began.
    pub deletion: Option<Deletion>,
    /// Set by a control plane's provider.
    pub certificates_expiry_date: Option<Time>,
    /// Upstream's, and Held, which is True while something outside the Machine stops it.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Not written.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub v1beta2: Option<Successor>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Deletion {
    /// Where nodeDrainTimeout counts from.
    pub node_drain_start_time: Option<Time>,
    /// Where nodeVolumeDetachTimeout counts from.
    pub wait_for_node_volume_detach_start_time: Option<Time>,
}

/// The copy that a Machine keeps of its MachineTemplate, since the template may be changed or deleted. The copy is
/// stored, so later releases must be able to read it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Blueprint {
    pub class: String,
    pub node_template: NodeTemplate,
    /// Whether the Machine was created without a Cluster, and so joins the manager's target cluster.
    pub joins_target: bool,
}

impl FromStr for Blueprint {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

impl fmt::Display for Blueprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        json!(self).fmt(f)
    }
}

fn non_empty(text: Option<&String>) -> Option<&str> {
    text.map(String::as_str).filter(|text| !text.is_empty())
}

impl Bootstrap {
    pub fn data_secret(&self) -> Option<&str> {
        non_empty(self.data_secret_name.as_ref())
    }
}

impl MachineSpec {
    pub const NODE_DELETION_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

    pub fn provider_id(&self) -> Option<&str> {
        non_empty(self.provider_id.as_ref())
    }

    pub fn zone(&self) -> Option<&str> {
        non_empty(self.failure_domain.as_ref())
    }

    /// Returns the Kubernetes version with a leading `v`, as providers expect it.
    pub fn full_version(&self) -> Option<String> {
        non_empty(self.version.as_ref()).map(|version| format!("v{}", version.strip_prefix('v').unwrap_or(version)))
    }

    /// Returns, as text, the fields that can be changed only by replacing the machine. Two templates with the same
    /// identity share a MachineSet.
    pub fn identity(&self) -> String {
        let config = self.bootstrap.config_ref.as_ref().map(Reference::identity);
        let infrastructure = self.infrastructure_ref.identity();
        json!([self.full_version(), self.zone(), self.bootstrap.data_secret(), config, infrastructure]).to_string()
    }

    /// Returns this spec with the fields that change in place copied from `template`.
    #[must_use]
    pub fn following(&self, template: &Self) -> Self {
        let Self { node_drain_timeout, node_volume_detach_timeout, node_deletion_timeout, readiness_gates, .. } =
            template.clone();
        // Keep a timeout that equals Cluster API's default: its webhook would put the default back after each removal.
        let defaulted = self.node_deletion_timeout.clone().filter(|own| own.get() == Self::NODE_DELETION_TIMEOUT);
        let node_deletion_timeout = node_deletion_timeout.or(defaulted);
        Self { node_drain_timeout, node_volume_detach_timeout, node_deletion_timeout, readiness_gates, ..self.clone() }
    }

    /// Checks that no reference points outside `namespace`.
    pub fn ensure_within(&self, field: &str, namespace: &str) -> Result<(), Invalid> {
        self.infrastructure_ref.ensure_within(&format!("{field}.infrastructureRef"), namespace)?;
        match &self.bootstrap.config_ref {
            Some(config) => config.ensure_within(&format!("{field}.bootstrap.configRef"), namespace),
            None => Ok(()),
        }
    }

    pub(super) fn validate(&self, field: &str, is_template: bool) -> Result<(), Invalid> {
        let infrastructure = &self.infrastructure_ref;
        let at = |part| format!("{field}.{part}");
        if let Some(config) = &self.bootstrap.config_ref {
            config.validate(&at("bootstrap.configRef"), is_template)?;
        }
        if self.bootstrap.data_secret().is_some_and(|name| !labels::is_domain(name)) {
            return Err(Invalid::new(at("bootstrap.dataSecretName"), "must name a Secret"));
        }
        if infrastructure.is_ours() {
            return infrastructure.validate_name(&at("infrastructureRef"));
        }
        infrastructure.validate(&at("infrastructureRef"), is_template)?;
        let has_bootstrap = self.bootstrap.config_ref.is_some() || self.bootstrap.data_secret_name.is_some();
        if !has_bootstrap {
            return Err(Invalid::new(at("bootstrap"), NEEDS_BOOTSTRAP));
        }
        Ok(())
    }
}

pub(super) fn validate_cluster_name(name: &str) -> Result<(), Invalid> {
    let valid = labels::is_domain(name) && labels::is_value(name);
    if !valid {
        return Err(Invalid::new("spec.clusterName", "must be at most 63 of a-z, 0-9, '-' and '.'"));
    }
    Ok(())
}

impl MachineStatus {
    pub fn hostname(&self) -> Option<&str> {
        Address::hostname(&self.addresses)
    }

    pub fn has_failed(&self) -> bool {
        self.failure_reason.is_some() || self.failure_message.is_some()
    }
}

impl Kind for Machine {
    type Spec = MachineSpec;
    type Status = MachineStatus;

    fn validate(spec: &MachineSpec) -> Result<(), Invalid> {
        validate_cluster_name(&spec.cluster_name).and(spec.validate("spec", false))
    }
}
