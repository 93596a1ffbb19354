use std::time::Duration;

use engine::rollout::{Portion, Strategy};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Conditions, DeletePolicy, DeletionOrder, Naming, Template, Unread, VersionCount, names, one_spelling, same_cluster,
    seconds, unread_schema,
};
use crate::api::labels::{Labels, Selector};
use crate::api::{GoDuration, IntOrPercent, Invalid, Kind, read_annotation};

/// How many machines are wanted, of what kind, and how to get there.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "MachineDeployment", namespaced)]
#[kube(status = "DeploymentStatus", shortname = "md", category = "cluster-api")]
#[kube(doc = "A MachineDeployment keeps a pool of Machines, and replaces them in steps when its template changes.")]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"))]
#[kube(printcolumn(
    name = "Available",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Available")].status"#
))]
#[kube(printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(name = "Current", type_ = "integer", json_path = ".status.replicas"))]
#[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"))]
#[kube(printcolumn(name = "Available", type_ = "integer", json_path = ".status.availableReplicas"))]
#[kube(printcolumn(name = "Up-to-date", type_ = "integer", json_path = ".status.upToDateReplicas"))]
#[kube(printcolumn(
    name = "Paused",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Paused")].status"#,
    priority = "10"
))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.template.spec.version"))]
#[kube(validation = same_cluster())]
#[kube(validation = kube::core::Rule::new("size(self.metadata.name) <= 63")
    .message("metadata.name becomes the value of a label, and so may have at most 63 characters"))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    one_spelling("strategy.type", Some("'RollingUpdate'"), "rollout.strategy"),
    one_spelling("strategy.rollingUpdate.maxSurge", Some("1"), "rollout.strategy"),
    one_spelling("strategy.rollingUpdate.maxUnavailable", Some("0"), "rollout.strategy"),
    one_spelling("strategy.rollingUpdate.deletePolicy", None, "deletion.order"),
    one_spelling("strategy.remediation", None, "remediation"),
    one_spelling("machineNamingStrategy", None, "machineNaming"),
    one_spelling("minReadySeconds", Some("0"), "template.spec.minReadySeconds"),
]))]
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
    /// How and when old machines are replaced by new ones.
    pub rollout: Option<Rollout>,
    /// If true, no rollout starts or goes on. Scaling and changes in place still work.
    pub paused: Option<bool>,
    /// Which machines go first.
    pub deletion: Option<DeletionOrder>,
    /// How a MachineHealthCheck's verdicts are carried out.
    pub remediation: Option<Remediation>,
    /// How new Machines are named.
    pub machine_naming: Option<Naming>,
    /// In v1beta1, in place of rollout.strategy, deletion and remediation.
    #[schemars(extend("default" = {}))]
    pub strategy: Option<V1beta1Strategy>,
    /// In v1beta1, in place of rollout.after.
    pub rollout_after: Option<Time>,
    /// In v1beta1, in place of machineNaming.
    pub machine_naming_strategy: Option<Naming>,
    /// In v1beta1, in place of template.spec.minReadySeconds.
    #[schemars(extend("default" = 0))]
    pub min_ready_seconds: Option<u32>,
    /// In v1beta1, how many old, empty MachineSets to keep. The annotation machinist/revision-history-limit wins.
    #[schemars(extend("default" = DeploymentSpec::HISTORY))]
    pub revision_history_limit: Option<u32>,
    /// In v1beta1, how long a rollout may go without progress before the phase is Failed. Nothing is undone. The
    /// annotation machinist/progress-deadline wins.
    #[schemars(extend("default" = DeploymentSpec::DEADLINE))]
    pub progress_deadline_seconds: Option<u32>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Rollout {
    /// Once this time has passed, machines of sets that are older are replaced.
    pub after: Option<Time>,
    /// How old machines are replaced. The default is a RollingUpdate.
    pub strategy: Option<RolloutStrategy>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStrategy {
    /// RollingUpdate replaces a few machines at a time. OnDelete replaces an old machine once you have deleted it.
    pub r#type: StrategyType,
    /// The bounds of a RollingUpdate.
    pub rolling_update: Option<RollingUpdate>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many VMs may exist beyond replicas, those being drained included: a count, or a percentage that rounds up.
    /// The default is 1.
    pub max_surge: Option<IntOrPercent>,
    /// How far the available machines may fall below replicas: a count, or a percentage that rounds down. The default
    /// is 0.
    pub max_unavailable: Option<IntOrPercent>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct V1beta1Strategy {
    /// RollingUpdate replaces a few machines at a time. OnDelete replaces an old machine once you have deleted it.
    #[schemars(extend("default" = "RollingUpdate"))]
    pub r#type: Option<StrategyType>,
    /// The bounds of a RollingUpdate.
    #[schemars(extend("default" = {}))]
    pub rolling_update: Option<V1beta1RollingUpdate>,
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
pub struct V1beta1RollingUpdate {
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
    pub replicas: Option<u32>,
    /// The machines that are Ready.
    pub ready_replicas: Option<u32>,
    /// The machines that have been Ready for minReadySeconds.
    pub available_replicas: Option<u32>,
    /// The machines made from the current template.
    pub up_to_date_replicas: Option<u32>,
    /// How many of the machines run each version of the kubelet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<VersionCount>,
    /// Running; ScalingUp, also during a rollout; ScalingDown; Failed after a missed deadline; or Unknown while the
    /// cluster cannot be reached.
    pub phase: Option<String>,
    /// Upstream's, and two more: Progressing says how the rollout is going, and ReplicaFailure is present while
    /// something is missing or has failed.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// In v1beta1, in place of upToDateReplicas.
    pub updated_replicas: u32,
    /// In v1beta1, the machines that the sets are asked for, less the available ones.
    pub unavailable_replicas: u32,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub deprecated: Option<Unread>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub v1beta2: Option<Unread>,
}

impl DeploymentSpec {
    /// The default of `revisionHistoryLimit`.
    const HISTORY: u32 = 1;
    /// The default of `progressDeadlineSeconds`.
    const DEADLINE: u32 = 600;

    pub fn v1beta1_rolling_update(&self) -> V1beta1RollingUpdate {
        self.strategy.and_then(|strategy| strategy.rolling_update).unwrap_or_default()
    }

    /// Returns the strategy as v1beta2 spells it, with every default filled in.
    pub fn rollout_strategy(&self) -> RolloutStrategy {
        let given = self.rollout.as_ref().and_then(|rollout| rollout.strategy).unwrap_or_else(|| {
            let V1beta1RollingUpdate { max_surge, max_unavailable, .. } = self.v1beta1_rolling_update();
            RolloutStrategy {
                r#type: self.strategy.and_then(|strategy| strategy.r#type).unwrap_or(StrategyType::RollingUpdate),
                rolling_update: Some(RollingUpdate { max_surge, max_unavailable }),
            }
        });
        let RollingUpdate { max_surge, max_unavailable } = given.rolling_update.unwrap_or_default();
        let or = |given, count| Some(IntOrPercent(IntOrPercent::or(given, count)));
        let bounds = RollingUpdate { max_surge: or(max_surge, 1), max_unavailable: or(max_unavailable, 0) };
        RolloutStrategy { rolling_update: (given.r#type == StrategyType::RollingUpdate).then_some(bounds), ..given }
    }

    pub fn strategy(&self) -> Strategy {
        match self.rollout_strategy().rolling_update {
            Some(RollingUpdate { max_surge: Some(surge), max_unavailable: Some(unavailable) }) => {
                Strategy::Rolling { surge: surge.0, unavailable: unavailable.0 }
            }
            _ => Strategy::OnDelete,
        }
    }

    /// Returns the later of the two fields, since a restart sets one of them whichever the manifest has.
    pub fn rollout_after(&self) -> Option<Timestamp> {
        let newer = self.rollout.as_ref().and_then(|rollout| rollout.after.as_ref());
        newer.into_iter().chain(&self.rollout_after).map(|time| time.0).max()
    }

    pub fn deletion_order(&self) -> DeletePolicy {
        let older = self.v1beta1_rolling_update().delete_policy;
        self.deletion.and_then(|deletion| deletion.order).or(older).unwrap_or_default()
    }

    pub fn max_in_flight(&self) -> Portion {
        let remediation = self.remediation.or(self.strategy.and_then(|strategy| strategy.remediation));
        IntOrPercent::or(remediation.and_then(|remediation| remediation.max_in_flight), 1)
    }

    /// `annotations` are the deployment's.
    pub fn history_limit(&self, annotations: &Labels) -> Result<u32, Invalid> {
        let count = |text: &str| text.parse().map_err(|_| format!("{text:?} is not a count such as 2"));
        let annotated = read_annotation(annotations, names::HISTORY_LIMIT, count)?;
        Ok(annotated.or(self.revision_history_limit).unwrap_or(Self::HISTORY))
    }

    /// `annotations` are the deployment's.
    pub fn progress_deadline(&self, annotations: &Labels) -> Result<Duration, Invalid> {
        let annotated = read_annotation(annotations, names::PROGRESS_DEADLINE, GoDuration::above_zero)?;
        Ok(annotated.unwrap_or(seconds(self.progress_deadline_seconds.unwrap_or(Self::DEADLINE))))
    }

    pub fn is_paused(&self) -> bool {
        self.paused == Some(true)
    }
}

impl Kind for MachineDeployment {
    type Spec = DeploymentSpec;
    type Status = DeploymentStatus;

    const OLDER_VERSIONS: &[&str] = super::OLDER_VERSIONS;

    fn validate(spec: &DeploymentSpec) -> Result<(), Invalid> {
        crate::api::check_replicas(spec.replicas)?;
        spec.template
            .validate(&spec.cluster_name, [spec.machine_naming.as_ref(), spec.machine_naming_strategy.as_ref()])
    }
}
