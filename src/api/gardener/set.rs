use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::template::{TEMPLATE_HAS_CLASS, spec_rules};
use super::{ClassRef, Condition, FailedMachine, LastOperation, MachineTemplate, names};
use crate::api::is_default;
use crate::api::labels::Selector;
use crate::api::{Invalid, Kind};

const RESERVED_LABELS: [&str; 1] = [names::NODE];

/// How many machines are wanted, and of what kind.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "machine.sapcloud.io", version = "v1alpha1", kind = "MachineSet", namespaced, status = "SetStatus")]
#[kube(shortname = "mcs", doc = "A MachineSet keeps a number of like Machines. A MachineDeployment usually makes it.")]
#[kube(scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Current", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules(&format!(
    "{TEMPLATE_HAS_CLASS} || has(self.machineClass) && has(self.machineClass.name) && self.machineClass.name != ''"
), &RESERVED_LABELS)))]
pub struct SetSpec {
    /// The number of machines. If it is left out, there are none.
    pub replicas: Option<u32>,
    /// Which Machines belong to the set. It adopts those without an owner that match, and releases those that stop
    /// matching. It must match the template's labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: Selector,
    /// What each new Machine is made from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template: MachineTemplate,
    /// The class to use when the template names none.
    pub machine_class: Option<ClassRef>,
    /// How long a machine's Node must have been able to take pods before the machine counts as available.
    pub min_ready_seconds: Option<u32>,
    /// How many Failed machines to keep for debugging.
    pub auto_preserve_failed_machine_max: Option<u32>,
}

/// What the manager last saw and did.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SetStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// All of the set's machines, those being deleted included.
    pub replicas: u32,
    /// The machines that have every label of the template.
    pub fully_labeled_replicas: u32,
    /// The machines whose Nodes can take pods.
    pub ready_replicas: u32,
    /// The machines that have been ready for minReadySeconds.
    pub available_replicas: u32,
    /// The Failed machines that are kept for debugging.
    pub preserved_failed_replicas: Option<u32>,
    /// How many of those the set itself chose to keep.
    pub auto_preserve_failed_machine_count: Option<u32>,
    /// ReplicaFailure is present while the spec is invalid, or machines cannot be created or deleted. Frozen is present
    /// while the set has far too many machines.
    #[serde(rename = "machineSetCondition", skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The set's last creation or deletion of machines, or what it waits for.
    pub last_operation: Option<LastOperation>,
    /// The machines whose last operation failed, up to 50.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed_machines: Vec<FailedMachine>,
}

impl SetSpec {
    /// Returns the template, with `machineClass` filled in if the template names no class.
    pub fn effective_template(&self) -> MachineTemplate {
        let mut template = self.template.clone();
        if template.spec.class_name().is_empty() {
            template.spec.class.clone_from(&self.machine_class);
        }
        template
    }
}

impl Kind for MachineSet {
    type Spec = SetSpec;
    type Status = SetStatus;

    fn validate(spec: &SetSpec) -> Result<(), Invalid> {
        crate::api::check_replicas(spec.replicas)?;
        spec.effective_template().validate(&spec.selector, &RESERVED_LABELS)
    }
}
