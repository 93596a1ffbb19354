use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Bytes, CommonSpec, Embedded, Envelope, Status};
use crate::api::gardener::Taint;
use crate::api::{GoDuration, IntOrPercent, Kind, Quantity};

/// The pools that are wanted.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "extensions.gardener.cloud", version = "v1alpha1", kind = "Worker", namespaced)]
#[kube(status = "WorkerProgress")]
#[kube(doc = "A Worker is a cluster's pools of nodes. Each pool and zone becomes a MachineDeployment.")]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"))]
#[kube(printcolumn(name = "Region", type_ = "string", json_path = ".spec.region"))]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.lastOperation.state"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct WorkerSpec {
    #[serde(flatten)]
    pub common: CommonSpec,
    /// An InfrastructureStatus. By default it is that of the namespace's Infrastructure.
    pub infrastructure_provider_status: Option<Embedded>,
    /// Not applied: the servers get the Infrastructure's key pair.
    pub ssh_public_key: Option<Bytes>,
    /// The pools. One that is taken out loses its machines, once the others are available.
    #[schemars(length(max = 500))]
    pub pools: Vec<Pool>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    /// The pool's name, which goes into the names of its machines.
    pub name: String,
    /// The flavor's name.
    pub machine_type: String,
    /// One of the profile's machineImages.
    pub machine_image: Option<ImageRef>,
    /// The processor architecture. By default it is the machine type's in the profile, or amd64.
    pub architecture: Option<String>,
    /// The zones that the machines are spread over. Zones may only be added, or taken away, at the end.
    #[serde(default)]
    pub zones: Vec<String>,
    /// The fewest machines, over all zones.
    pub minimum: u32,
    /// The most machines, over all zones.
    pub maximum: u32,
    /// How many more VMs may exist during a rollout, over all zones.
    #[schemars(schema_with = "IntOrPercent::cheap_schema")]
    pub max_surge: IntOrPercent,
    /// How many machines may be unavailable during a rollout, over all zones.
    #[schemars(schema_with = "IntOrPercent::cheap_schema")]
    pub max_unavailable: IntOrPercent,
    /// AutoRollingUpdate, which is the default.
    pub update_strategy: Option<String>,
    /// The key, of a Secret in the same namespace, that holds the user data.
    pub user_data_secret_ref: Option<SecretKeyRef>,
    /// The user data itself, in base64, for a pool without userDataSecretRef.
    pub user_data: Option<Bytes>,
    /// Set by Gardener, which changes it to replace the machines. Without it, a change of the image, the machine type,
    /// the volume or the user data replaces them.
    pub node_agent_secret_name: Option<String>,
    /// The root volume. Without one, a server has its flavor's disk.
    pub volume: Option<RootVolume>,
    /// Further volumes for each new server, which are empty, and are deleted with it.
    #[serde(default)]
    pub data_volumes: Vec<DataVolume>,
    /// Labels for the Nodes, which also become the servers' metadata.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Annotations for the Nodes.
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    /// Taints for the Nodes.
    #[serde(default)]
    pub taints: Vec<Taint>,
    /// What a Node of the pool has. By default it is what the profile says of the machine type.
    pub node_template: Option<Capacities>,
    /// Timeouts and limits for each Machine.
    pub machine_controller_manager: Option<MachineSettings>,
    /// Settings for an autoscaler, which become annotations of the deployments.
    pub cluster_autoscaler: Option<AutoscalerSettings>,
    /// The pool's rank for an autoscaler. It is passed on in the status.
    pub priority: Option<i32>,
    /// A WorkerConfig.
    pub provider_config: Option<Embedded>,
    /// The kubelet's version. The user data has to install it.
    pub kubernetes_version: Option<String>,
    /// The kubelet's settings. The user data has to apply them.
    pub kubelet_config: Option<Embedded>,
    /// Not applied.
    pub kubelet_data_volume_name: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ImageRef {
    /// The image's name in the profile.
    pub name: String,
    /// Its version.
    pub version: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct SecretKeyRef {
    /// The Secret's name.
    pub name: Option<String>,
    /// The key.
    pub key: String,
    /// Not applied: the key must exist.
    pub optional: Option<bool>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct RootVolume {
    /// Its size, such as 50Gi.
    pub size: String,
    /// Its Cinder volume type.
    pub r#type: Option<String>,
    /// Not applied: the volume type decides.
    pub encrypted: Option<bool>,
    /// Not applied: the volume is named like its Machine.
    pub name: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DataVolume {
    /// Its name.
    pub name: String,
    /// Its size.
    pub size: String,
    /// Its volume type.
    pub r#type: Option<String>,
    /// Not applied: the volume type decides.
    pub encrypted: Option<bool>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(!deny_unknown_fields)]
pub struct Capacities {
    /// The Node's resources, such as cpu, memory and gpu.
    #[serde(default)]
    pub capacity: BTreeMap<String, Quantity>,
    /// Resources that the Node is to advertise although no hardware backs them.
    #[serde(default)]
    pub virtual_capacity: BTreeMap<String, Quantity>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineSettings {
    /// Each Machine's creationTimeout.
    pub machine_creation_timeout: Option<GoDuration>,
    /// Each Machine's drainTimeout.
    pub machine_drain_timeout: Option<GoDuration>,
    /// Each Machine's healthTimeout.
    pub machine_health_timeout: Option<GoDuration>,
    /// Each Machine's disableHealthTimeout.
    pub disable_health_timeout: Option<bool>,
    /// Each Machine's inPlaceUpdateTimeout.
    pub in_place_update_timeout: Option<GoDuration>,
    /// Each Machine's machinePreserveTimeout.
    pub machine_preserve_timeout: Option<GoDuration>,
    /// Each Machine's maxEvictRetries.
    pub max_evict_retries: Option<u32>,
    /// Each Machine's nodeConditions.
    pub node_conditions: Option<Vec<String>>,
    /// How many Failed machines to keep for debugging, over all zones.
    pub auto_preserve_failed_machine_max: Option<u32>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AutoscalerSettings {
    /// The share of a Node's resources in use below which it may be removed.
    pub scale_down_utilization_threshold: Option<String>,
    /// The same for GPUs.
    pub scale_down_gpu_utilization_threshold: Option<String>,
    /// How long a Node must be unneeded before it is removed.
    pub scale_down_unneeded_time: Option<String>,
    /// The same for a Node that is not Ready.
    pub scale_down_unready_time: Option<String>,
    /// How long to wait for a new Node.
    pub max_node_provision_time: Option<String>,
}

type WorkerProgress = Status<Deployments>;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Deployments {
    /// The deployment of each pool and zone.
    pub machine_deployments: Option<Vec<DeploymentRange>>,
    /// When machineDeployments was last confirmed by an operation.
    pub machine_deployments_last_update_time: Option<Time>,
    /// What the pools that are updated in place have reached.
    pub in_place_updates: Option<InPlaceUpdates>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentRange {
    /// The MachineDeployment's name.
    pub name: String,
    /// Its share of the pool's minimum.
    pub minimum: u32,
    /// Its share of the pool's maximum.
    pub maximum: u32,
    /// The pool's priority.
    pub priority: Option<i32>,
    /// Its share of the Failed machines that are kept.
    pub auto_preserve_failed_machine_max: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InPlaceUpdates {
    /// For each pool, a hash of the settings that all of its machines have.
    #[serde(default)]
    pub worker_pool_to_hash_map: BTreeMap<String, String>,
}

impl Kind for Worker {
    type Spec = Envelope;
    type Status = Status<Deployments>;
}
