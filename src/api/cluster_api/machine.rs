use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::skip_serializing_none;

use super::{MachineStatus, Reference, Taint, VERSION_PATTERN, one_spelling, same_cluster, seconds};
use crate::api::gardener::NodeTemplate;
use crate::api::{GoDuration, Invalid, Kind, labels};

const HAS_BOOTSTRAP: &str = "has(self.spec.bootstrap.configRef) || has(self.spec.bootstrap.dataSecretName) \
    || has(self.spec.infrastructureRef.kind) && self.spec.infrastructureRef.kind == 'MachineTemplate'";
const NEEDS_BOOTSTRAP: &str = "needs a configRef or a dataSecretName, unless infrastructureRef is a MachineTemplate";

/// Which VM is wanted, and how long its deletion may wait.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Machine", namespaced, status = "MachineStatus")]
#[kube(shortname = "ma", category = "cluster-api")]
#[kube(doc = "A Machine is one VM and the Node on it. Deleting it drains the Node first.")]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "Node Name", type_ = "string", json_path = ".status.nodeRef.name"))]
#[kube(printcolumn(name = "Provider ID", type_ = "string", json_path = ".spec.providerID", priority = "10"))]
#[kube(printcolumn(name = "Failure domain", type_ = "string", json_path = ".status.failureDomain"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(
    name = "Available",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Available")].status"#
))]
#[kube(printcolumn(
    name = "Up-to-date",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="UpToDate")].status"#
))]
#[kube(printcolumn(
    name = "Internal-IP",
    type_ = "string",
    json_path = r#".status.addresses[?(@.type=="InternalIP")].address"#,
    priority = "10"
))]
#[kube(printcolumn(
    name = "External-IP",
    type_ = "string",
    json_path = r#".status.addresses[?(@.type=="ExternalIP")].address"#,
    priority = "10"
))]
#[kube(printcolumn(name = "OS-Image", type_ = "string", json_path = ".status.nodeInfo.osImage", priority = "10"))]
#[kube(printcolumn(
    name = "Paused",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Paused")].status"#,
    priority = "10"
))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.version"))]
#[kube(validation = same_cluster())]
#[kube(validation = kube::core::Rule::new(HAS_BOOTSTRAP).message(&*format!("spec.bootstrap {NEEDS_BOOTSTRAP}")))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    one_spelling("nodeDrainTimeout", None, "deletion.nodeDrainTimeoutSeconds"),
    one_spelling("nodeVolumeDetachTimeout", None, "deletion.nodeVolumeDetachTimeoutSeconds"),
    one_spelling("nodeDeletionTimeout", None, "deletion.nodeDeletionTimeoutSeconds"),
]))]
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
    #[schemars(length(min = 1, max = 256), pattern(VERSION_PATTERN))]
    pub version: Option<String>,
    /// The cloud's name for the VM, filled in once it exists. It is not copied from a template.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// The zone.
    pub failure_domain: Option<String>,
    /// How long the Machine must have been Ready before it is Available.
    pub min_ready_seconds: Option<u32>,
    /// Further conditions of the Machine, which other controllers set, that must hold for it to be Ready.
    #[schemars(length(max = 32))]
    pub readiness_gates: Option<Vec<Gate>>,
    /// Taints for the Node.
    #[schemars(length(max = 64))]
    pub taints: Option<Vec<Taint>>,
    /// How long the steps of its deletion may take.
    pub deletion: Option<DeletionTimeouts>,
    /// In v1beta1, in place of deletion.nodeDrainTimeoutSeconds.
    pub node_drain_timeout: Option<GoDuration>,
    /// In v1beta1, in place of deletion.nodeVolumeDetachTimeoutSeconds.
    pub node_volume_detach_timeout: Option<GoDuration>,
    /// In v1beta1, in place of deletion.nodeDeletionTimeoutSeconds.
    pub node_deletion_timeout: Option<GoDuration>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeletionTimeouts {
    /// How long pods are evicted before the deletion goes on regardless. By default, and for 0, there is no limit.
    pub node_drain_timeout_seconds: Option<u32>,
    /// How long volumes may take to detach after that. By default, and for 0, there is no limit.
    pub node_volume_detach_timeout_seconds: Option<u32>,
    /// How long deleting the Node is tried before it is left behind. The default is 10, and 0 is for ever.
    pub node_deletion_timeout_seconds: Option<u32>,
}

/// The timeouts of a deletion, however they are spelled. `None` is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub drain: Option<Duration>,
    pub volume_detach: Option<Duration>,
    pub node_deletion: Option<Duration>,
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
pub struct Gate {
    /// The type of one of the object's conditions.
    pub condition_type: String,
    /// With Positive, the default, the condition must be True. With Negative it must be False.
    pub polarity: Option<String>,
}

impl Gate {
    /// Returns the status that the condition must have.
    pub fn wanted_status(&self) -> &'static str {
        if self.polarity.as_deref() == Some("Negative") { "False" } else { "True" }
    }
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
    const NODE_DELETION_TIMEOUT: Duration = Duration::from_secs(10);

    pub fn timeouts(&self) -> Timeouts {
        let given = self.deletion.unwrap_or_default();
        let read = |newer: Option<u32>, older: &Option<GoDuration>, default| {
            let timeout = newer.map(seconds).or(older.as_ref().map(GoDuration::get)).unwrap_or(default);
            Some(timeout).filter(|timeout| !timeout.is_zero())
        };
        Timeouts {
            drain: read(given.node_drain_timeout_seconds, &self.node_drain_timeout, Duration::ZERO),
            volume_detach: read(
                given.node_volume_detach_timeout_seconds,
                &self.node_volume_detach_timeout,
                Duration::ZERO,
            ),
            node_deletion: read(
                given.node_deletion_timeout_seconds,
                &self.node_deletion_timeout,
                Self::NODE_DELETION_TIMEOUT,
            ),
        }
    }

    pub fn gates(&self) -> &[Gate] {
        self.readiness_gates.as_deref().unwrap_or_default()
    }

    pub fn taints(&self) -> &[Taint] {
        self.taints.as_deref().unwrap_or_default()
    }

    /// Returns the references to providers' objects.
    pub fn provider_references_mut(&mut self) -> impl Iterator<Item = &mut Reference> {
        let infrastructure = Some(&mut self.infrastructure_ref).filter(|reference| !reference.is_ours());
        self.bootstrap.config_ref.iter_mut().chain(infrastructure)
    }

    pub fn provider_id(&self) -> Option<&str> {
        non_empty(self.provider_id.as_ref())
    }

    pub fn zone(&self) -> Option<&str> {
        non_empty(self.failure_domain.as_ref())
    }

    /// Returns the Kubernetes version with a leading `v`, as providers expect it.
    pub fn full_version(&self) -> Option<String> {
        non_empty(self.version.as_ref()).map(super::with_leading_v)
    }

    /// Returns, as text, the fields that can be changed only by replacing the machine. Two templates with the same
    /// identity share a MachineSet.
    pub fn identity(&self) -> String {
        let config = self.bootstrap.config_ref.as_ref().map(Reference::identity);
        let infrastructure = self.infrastructure_ref.identity();
        json!([self.full_version(), self.zone(), self.bootstrap.data_secret(), config, infrastructure]).to_string()
    }

    /// Copies the `template`'s timeouts, in its spelling. Timeouts that only look different stay, since Cluster API's
    /// webhook would put its default back after each removal.
    pub fn follow_timeouts(&mut self, template: &Self) {
        if self.timeouts() != template.timeouts() {
            self.deletion = template.deletion;
            self.node_drain_timeout.clone_from(&template.node_drain_timeout);
            self.node_volume_detach_timeout.clone_from(&template.node_volume_detach_timeout);
            self.node_deletion_timeout.clone_from(&template.node_deletion_timeout);
        }
    }

    /// Copies all fields of the `template` that change in place.
    pub fn follow(&mut self, template: &Self) {
        self.follow_timeouts(template);
        self.min_ready_seconds = template.min_ready_seconds;
        self.readiness_gates.clone_from(&template.readiness_gates);
        self.taints.clone_from(&template.taints);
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
        Taint::validate_all(&at("taints"), self.taints())?;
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

impl Kind for Machine {
    type Spec = MachineSpec;
    type Status = MachineStatus;

    const OLDER_VERSIONS: &[&str] = super::OLDER_VERSIONS;

    fn validate(spec: &MachineSpec) -> Result<(), Invalid> {
        validate_cluster_name(&spec.cluster_name).and(spec.validate("spec", false))
    }
}
