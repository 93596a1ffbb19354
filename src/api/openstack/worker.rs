//! WorkerConfig and WorkerStatus.

use serde::{Deserialize, Serialize};

use super::profile::DEFAULT_ARCHITECTURE;
use super::{Typed, given};
use crate::api::extensions::Capacities;
use crate::api::is_default;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct WorkerConfig {
    pub server_group: Option<ServerGroupPolicy>,
    pub node_template: Capacities,
    pub machine_labels: Vec<MachineLabel>,
    pub additional_security_groups: Vec<String>,
}

impl Typed for WorkerConfig {
    const KIND: &'static str = "WorkerConfig";
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerGroupPolicy {
    pub policy: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct MachineLabel {
    pub name: String,
    pub value: String,
    pub trigger_rolling_on_update: bool,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerStatus {
    pub machine_images: Vec<ImageInUse>,
    pub server_group_dependencies: Vec<ServerGroupInUse>,
}

impl Typed for WorkerStatus {
    const KIND: &'static str = "WorkerStatus";
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct ImageInUse {
    pub name: String,
    pub version: String,
    pub architecture: String,
    /// The image's name in Glance, which is used if there is no `id`.
    pub image: String,
    pub id: String,
}

impl ImageInUse {
    pub fn architecture(&self) -> &str {
        given(&self.architecture).unwrap_or(DEFAULT_ARCHITECTURE)
    }

    /// Whether both images have the same name, version and architecture, which is all that a pool specifies.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.name, &self.version, self.architecture()) == (&other.name, &other.version, other.architecture())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerGroupInUse {
    pub pool_name: String,
    pub id: String,
    pub name: String,
}
