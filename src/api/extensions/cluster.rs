//! Gardener's Cluster, and the few fields that we read of the objects in it.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Embedded, Networking, names};
use crate::api::{self, Invalid, Quantity};

/// Whole objects of Gardener's own API, of which few fields are read.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "extensions.gardener.cloud", version = "v1alpha1", kind = "Cluster")]
#[kube(doc = "A Cluster describes the cloud, for the objects in the namespace that it is named after.")]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ClusterSpec {
    /// A CloudProfile. Its spec.providerConfig is a CloudProfileConfig, and its spec.machineTypes are the flavors that
    /// pools may use.
    pub cloud_profile: Option<Embedded>,
    /// A Shoot. Its spec.networking gives the cluster's address ranges, and spec.hibernation.enabled scales to zero.
    pub shoot: Option<Embedded>,
    /// Not read.
    pub seed: Option<Embedded>,
}

/// The fields that we read of the CloudProfile and the Shoot that a Cluster embeds.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterContext {
    pub cloud_profile: CloudProfile,
    pub shoot: Shoot,
}

impl ClusterContext {
    pub fn read(spec: &ClusterSpec) -> Result<Self, Invalid> {
        api::read("spec", &api::without_nulls(serde_json::json!(spec)))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CloudProfile {
    pub spec: CloudProfileSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudProfileSpec {
    pub provider_config: Option<Embedded>,
    pub machine_types: Vec<MachineType>,
    pub machine_capabilities: Vec<Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MachineType {
    pub name: String,
    pub cpu: Option<Quantity>,
    pub gpu: Option<Quantity>,
    pub memory: Option<Quantity>,
    pub architecture: Option<String>,
    pub storage: MachineStorage,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MachineStorage {
    pub r#type: String,
    pub size: Option<Quantity>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Shoot {
    pub metadata: ShootMeta,
    pub spec: ShootSpec,
    pub status: ShootStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShootMeta {
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
    pub deletion_timestamp: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ShootSpec {
    pub networking: ShootNetworking,
    pub hibernation: Hibernation,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShootNetworking {
    pub nodes: Option<String>,
    pub pods: Option<String>,
    pub services: Option<String>,
    pub ip_families: Vec<String>,
    pub provider_config: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Hibernation {
    pub enabled: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShootStatus {
    #[serde(rename = "technicalID")]
    pub technical_id: String,
    pub last_operation: Value,
    pub networking: Networking,
}

impl Shoot {
    /// Whether the Shoot's last operation failed for good. Gardener then expects extensions to change nothing.
    pub fn has_failed(&self) -> bool {
        self.status.last_operation["state"] == "Failed"
    }

    /// Whether the Shoot's owner has agreed that its deletion may leave cloud resources behind.
    pub fn is_force_deleted(&self) -> bool {
        self.metadata.annotations.get(names::FORCE_DELETION).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn has_ip_family(&self, family: &str) -> bool {
        self.spec.networking.ip_families.iter().any(|listed| listed == family)
    }

    pub fn has_overlay(&self) -> bool {
        self.spec.networking.provider_config["overlay"]["enabled"] != false
    }

    pub fn pod_ranges(&self) -> Vec<String> {
        let all = self.spec.networking.pods.iter().chain(&self.status.networking.pods).cloned();
        all.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}
