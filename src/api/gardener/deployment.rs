use engine::rollout::{Bounds, Strategy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::template::{TEMPLATE_HAS_CLASS, spec_rules};
use super::{Condition, FailedMachine, MachineTemplate, names};
use crate::api::is_default;
use crate::api::labels::Selector;
use crate::api::{IntOrPercent, Invalid, Kind};

const RESERVED_LABELS: [&str; 2] = [names::NODE, names::TEMPLATE_HASH];

/// How many machines are wanted, of what kind, and how to get there.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "machine.sapcloud.io", version = "v1alpha1", kind = "MachineDeployment", namespaced)]
#[kube(status = "DeploymentStatus", shortname = "mcd")]
#[kube(doc = "A MachineDeployment keeps a pool of Machines, and replaces them in steps when its template changes.")]
#[kube(scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Up-to-date", type_ = "integer", json_path = ".status.updatedReplicas"))]
#[kube(printcolumn(name = "Available", type_ = "integer", json_path = ".status.availableReplicas"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules(TEMPLATE_HAS_CLASS, &RESERVED_LABELS)))]
pub struct DeploymentSpec {
    /// The number of machines. If it is left out, there are none.
    pub replicas: Option<u32>,
    /// Which MachineSets belong to the deployment. It must match the template's labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: Selector,
    /// What each machine is made from.
    pub template: MachineTemplate,
    /// How old machines are replaced by new ones.
    #[schemars(extend("default" = {}))]
    pub strategy: Option<DeploymentStrategy>,
    /// How long a machine's Node must have been able to take pods before the machine counts as available.
    pub min_ready_seconds: Option<u32>,
    /// How many old, empty MachineSets to keep for rollbacks. By default all are kept.
    pub revision_history_limit: Option<u32>,
    /// If true, no rollout or rollback starts or goes on. Scaling still works.
    pub paused: Option<bool>,
    /// Set this to go back to an earlier template. The manager then clears it.
    pub rollback_to: Option<Rollback>,
    /// How long a rollout may go without progress before the Progressing condition turns False. Nothing is undone. By
    /// default there is no deadline.
    pub progress_deadline_seconds: Option<u32>,
    /// How many Failed machines to keep for debugging.
    pub auto_preserve_failed_machine_max: Option<u32>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.type) || self.type != 'RollingUpdate' || !(self.rollingUpdate.maxSurge in [dyn(0), dyn('0%')] \
             && self.rollingUpdate.maxUnavailable in [dyn(0), dyn('0%')])",
    "fieldPath": ".rollingUpdate",
    "message": "maxSurge and maxUnavailable may not both be 0",
}]))]
pub struct DeploymentStrategy {
    /// RollingUpdate replaces a few machines at a time. Recreate deletes all the old ones before it makes any.
    /// InPlaceUpdate keeps the VMs, and has an agent on each Node update it.
    #[schemars(extend("default" = "RollingUpdate"))]
    pub r#type: Option<StrategyType>,
    /// The bounds of a RollingUpdate.
    #[schemars(extend("default" = {}))]
    pub rolling_update: Option<RollingUpdate>,
    /// The bounds of an InPlaceUpdate.
    pub in_place_update: Option<InPlaceUpdate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum StrategyType {
    #[serde(alias = "")]
    RollingUpdate,
    Recreate,
    InPlaceUpdate,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up.
    #[schemars(extend("default" = 1))]
    pub max_surge: Option<IntOrPercent>,
    /// How far the available machines may fall below replicas: a count, or a percentage that rounds down.
    #[schemars(extend("default" = 1))]
    pub max_unavailable: Option<IntOrPercent>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InPlaceUpdate {
    /// How many new VMs an Auto update may make, each of which replaces an old one: a count, or a percentage that
    /// rounds up. The default is 0.
    pub max_surge: Option<IntOrPercent>,
    /// How far the available machines may fall below replicas: a count, or a percentage that rounds down. The default is 1.
    pub max_unavailable: Option<IntOrPercent>,
    /// Who picks the next Node to update: the manager (Auto, the default) or the user (Manual).
    pub orchestration_type: Option<Orchestration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Orchestration {
    #[serde(alias = "")]
    Auto,
    Manual,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Rollback {
    /// The revision to go back to, as its MachineSet's deployment.kubernetes.io/revision annotation gives it. 0, or
    /// none, is the one before the newest.
    pub revision: Option<u64>,
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// All of the deployment's machines, those being deleted included.
    pub replicas: u32,
    /// The machines made from the current template.
    pub updated_replicas: u32,
    /// The machines whose Nodes can take pods.
    pub ready_replicas: u32,
    /// The machines that have been ready for minReadySeconds.
    pub available_replicas: u32,
    /// The machines that the sets are asked for, less the available ones.
    pub unavailable_replicas: u32,
    /// The Failed machines that are kept for debugging.
    pub preserved_failed_replicas: Option<u32>,
    /// Available says whether enough machines are available, and Progressing how the rollout is going.
    /// ReplicaFailure is present while the spec is invalid, or machines cannot be created or deleted. Protected
    /// is present while the machinist/protect annotation holds up a deletion, Frozen while a set has far too many
    /// machines, and ClassEdited while machines predate an edit of their class.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<DeploymentCondition>,
    /// How often the name for a new MachineSet was already taken. It goes into the next name.
    pub collision_count: Option<u32>,
    /// The machines whose last operation failed, up to 50.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed_machines: Vec<FailedMachine>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentCondition {
    #[serde(flatten)]
    pub condition: Condition,
    /// When its reason last changed. For Progressing it is the last progress, which the deadline counts from.
    pub last_update_time: Option<Time>,
}

impl DeploymentSpec {
    pub fn strategy(&self) -> Strategy {
        let or = IntOrPercent::or;
        match self.strategy.as_ref().and_then(|strategy| strategy.r#type) {
            Some(StrategyType::Recreate) => Strategy::Recreate,
            Some(StrategyType::InPlaceUpdate) => {
                let given = self.strategy.as_ref().and_then(|strategy| strategy.in_place_update).unwrap_or_default();
                let manual = given.orchestration_type == Some(Orchestration::Manual);
                Strategy::InPlace { surge: or(given.max_surge, 0), unavailable: or(given.max_unavailable, 1), manual }
            }
            Some(StrategyType::RollingUpdate) | None => {
                let given = self.strategy.as_ref().and_then(|strategy| strategy.rolling_update).unwrap_or_default();
                Strategy::Rolling { surge: or(given.max_surge, 1), unavailable: or(given.max_unavailable, 1) }
            }
        }
    }

    pub fn bounds(&self) -> Bounds {
        self.strategy().bounds(self.replicas.unwrap_or(0))
    }

    pub fn is_paused(&self) -> bool {
        self.paused == Some(true)
    }
}

impl Kind for MachineDeployment {
    type Spec = DeploymentSpec;
    type Status = DeploymentStatus;

    fn validate(spec: &DeploymentSpec) -> Result<(), Invalid> {
        crate::api::check_replicas(spec.replicas)?;
        spec.template.validate(&spec.selector, &RESERVED_LABELS)
    }
}
