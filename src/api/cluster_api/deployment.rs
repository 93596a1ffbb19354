use engine::rollout::{Bounds, Portion, Strategy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Conditions, DeletePolicy, Naming, Successor, Template, same_cluster};
use crate::api::labels::Selector;
use crate::api::{IntOrPercent, Invalid, Kind};

/// How many machines are wanted, of what kind, and how to get there.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta1", kind = "MachineDeployment", namespaced)]
#[kube(status = "DeploymentStatus", shortname = "md", category = "cluster-api")]
#[kube(doc = "A MachineDeployment keeps a pool of Machines, and replaces them in steps when its template changes.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas", priority = "10"))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(name = "Updated", type_ = "integer", json_path = ".status.updatedReplicas"))]
#[kube(printcolumn(name = "Unavailable", type_ = "integer", json_path = ".status.unavailableReplicas"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.template.spec.version"))]
#[kube(validation = same_cluster())]
#[kube(validation = kube::core::Rule::new("size(self.metadata.name) <= 63")
    .message("metadata.name becomes the value of a label, and so may have at most 63 characters"))]
#[serde(rename_all = "camelCase")]
pub struct DeploymentSpec {
    /// The cluster that the machines join.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// The number of machines. The manager fills in 1, or with an autoscaler's size annotations, a number within those.
    pub replicas: Option<u32>,
    /// Which Machines are the deployment's. The manager adds the cluster's name, and the deployment's if it is empty.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-map-type" = "granular"))]
    pub selector: Selector,
    /// What each machine is made from.
    pub template: Template,
    /// How old machines are replaced by new ones.
    #[schemars(extend("default" = {}))]
    pub strategy: Option<DeploymentStrategy>,
    /// How long a machine's Node must have been able to take pods before the machine counts as available.
    #[schemars(extend("default" = 0))]
    pub min_ready_seconds: Option<u32>,
    /// How many old, empty MachineSets to keep.
    #[schemars(extend("default" = DeploymentSpec::HISTORY))]
    pub revision_history_limit: Option<u32>,
    /// If true, no rollout starts or goes on. Scaling and changes in place still work.
    pub paused: Option<bool>,
    /// How long a rollout may go without progress before the phase is Failed. Nothing is undone.
    #[schemars(extend("default" = DeploymentSpec::DEADLINE))]
    pub progress_deadline_seconds: Option<u32>,
    /// Once this time has passed, machines of sets that are older are replaced.
    pub rollout_after: Option<Time>,
    /// How new Machines are named.
    pub machine_naming_strategy: Option<Naming>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentStrategy {
    /// RollingUpdate replaces a few machines at a time. OnDelete replaces an old machine once you have deleted it.
    #[schemars(extend("default" = "RollingUpdate"))]
    pub r#type: Option<StrategyType>,
    /// The bounds of a RollingUpdate.
    #[schemars(extend("default" = {}))]
    pub rolling_update: Option<RollingUpdate>,
    /// How a MachineHealthCheck's verdicts are carried out.
    pub remediation: Option<Remediation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum StrategyType {
    RollingUpdate,
    OnDelete,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up.
    #[schemars(extend("default" = 1))]
    pub max_surge: Option<IntOrPercent>,
    /// How far the available machines may fall below replicas: a count, or a percentage that rounds down.
    #[schemars(extend("default" = 0))]
    pub max_unavailable: Option<IntOrPercent>,
    /// Which of the healthy machines go first. Random, the default, goes by name.
    pub delete_policy: Option<DeletePolicy>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Remediation {
    /// How many unhealthy machines are replaced at once: a count, or a percentage that rounds up. The default is 1.
    pub max_in_flight: Option<IntOrPercent>,
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// The selector, as text.
    pub selector: Option<String>,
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
    /// Running; ScalingUp, also during a rollout; ScalingDown; Failed after a missed deadline; or Unknown while the
    /// cluster cannot be reached.
    pub phase: Option<String>,
    /// Available and Ready say whether enough machines are available, and Progressing how the rollout is going.
    /// MachineSetReady is the current set's Ready. ReplicaFailure is present while something is missing or has failed.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Not written.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub v1beta2: Option<Successor>,
}

impl DeploymentSpec {
    /// The default of `revisionHistoryLimit`.
    pub const HISTORY: u32 = 1;
    /// The default of `progressDeadlineSeconds`.
    pub const DEADLINE: u32 = 600;

    pub fn rolling_update(&self) -> RollingUpdate {
        self.strategy.and_then(|strategy| strategy.rolling_update).unwrap_or_default()
    }

    pub fn strategy(&self) -> Strategy {
        if self.strategy.and_then(|strategy| strategy.r#type) == Some(StrategyType::OnDelete) {
            return Strategy::OnDelete;
        }
        let RollingUpdate { max_surge, max_unavailable, .. } = self.rolling_update();
        Strategy::Rolling { surge: IntOrPercent::or(max_surge, 1), unavailable: IntOrPercent::or(max_unavailable, 0) }
    }

    /// Returns the rollout's bounds, or `None` until `replicas` has been defaulted.
    pub fn bounds(&self) -> Option<Bounds> {
        self.replicas.map(|replicas| self.strategy().bounds(replicas))
    }

    pub fn max_in_flight(&self) -> Portion {
        IntOrPercent::or(self.strategy.and_then(|strategy| strategy.remediation?.max_in_flight), 1)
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
        spec.template.validate(&spec.cluster_name, spec.machine_naming_strategy.as_ref())
    }
}
