//! The providerSpec of a MachineClass whose provider is OpenStack.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::node_class::DataVolume;
use super::{Typed, given};

use crate::api::{Invalid, is_default};

pub const PROVIDER: &str = "OpenStack";
/// The MachineClass annotation that gives a security group's ID, for when several groups have the same name.
pub const SECURITY_GROUP_ID: &str = "machinist/security-group-id";
/// The substrings in the keys of the two tags by which machine-controller-manager recognizes its servers.
pub const OWNERSHIP_TAGS: [&str; 2] = ["kubernetes.io-cluster-", "kubernetes.io-role-"];

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MachineProviderConfig {
    pub spec: ServerSpec,
}

impl Typed for MachineProviderConfig {
    const API_VERSION: &'static str = "openstack.machine.gardener.cloud/v1alpha1";
    const KIND: &'static str = "MachineProviderConfig";
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ServerSpec {
    pub region: String,
    pub availability_zone: String,
    pub flavor_name: String,
    pub key_name: String,
    #[serde(rename = "imageID")]
    pub image_id: String,
    pub image_name: String,
    pub security_groups: Vec<String>,
    pub tags: BTreeMap<String, String>,
    #[serde(rename = "networkID")]
    pub network_id: String,
    pub networks: Vec<NetworkRef>,
    #[serde(rename = "subnetID")]
    pub subnet_id: String,
    #[serde(rename = "subnetIDs")]
    pub subnet_ids: Vec<String>,
    pub pod_network_cidr: String,
    #[serde(rename = "podNetworkCIDRs")]
    pub pod_network_cidrs: Vec<String>,
    pub root_disk_size: u32,
    pub root_disk_type: String,
    /// This field and `data_volumes` are ours: machine-controller-manager does not know them.
    pub root_disk_zone: String,
    pub data_volumes: Vec<DataVolume>,
    pub use_config_drive: bool,
    #[serde(rename = "serverGroupID")]
    pub server_group_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NetworkRef {
    pub id: String,
    pub name: String,
    pub pod_network: bool,
}

/// Returns the full path of a field of the spec, for error messages.
pub fn field(name: &str) -> String {
    format!("providerSpec.spec.{name}")
}

impl ServerSpec {
    pub fn subnets(&self) -> BTreeSet<&str> {
        self.subnet_ids.iter().chain([&self.subnet_id]).filter_map(|id| given(id)).collect()
    }

    pub fn pod_ranges(&self) -> BTreeSet<&str> {
        self.pod_network_cidrs.iter().chain([&self.pod_network_cidr]).filter_map(|range| given(range)).collect()
    }

    pub fn ownership_tags(&self) -> impl Iterator<Item = &str> {
        self.tags.keys().map(String::as_str).filter(|key| OWNERSHIP_TAGS.iter().any(|part| key.contains(part)))
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let require = |holds: bool, name: &str, problem: &str| {
            if holds { Ok(()) } else { Err(Invalid::new(field(name), problem)) }
        };
        require(!self.region.is_empty(), "region", "is required")?;
        require(!self.availability_zone.is_empty(), "availabilityZone", "is required")?;
        require(!self.flavor_name.is_empty(), "flavorName", "is required")?;
        require(!self.image_id.is_empty() || !self.image_name.is_empty(), "imageID", "is required, or imageName")?;
        require(self.network_id.is_empty() != self.networks.is_empty(), "networkID", "give either it or networks")?;
        require(self.subnets().is_empty() || !self.network_id.is_empty(), "subnetIDs", "needs networkID")?;
        for (name, value) in [("rootDiskType", &self.root_disk_type), ("rootDiskZone", &self.root_disk_zone)] {
            require(value.is_empty() || self.root_disk_size > 0, name, "needs rootDiskSize")?;
        }
        for (index, network) in self.networks.iter().enumerate() {
            let named_once = network.id.is_empty() != network.name.is_empty();
            require(named_once, &format!("networks[{index}]"), "give either id or name")?;
        }
        for range in self.pod_ranges() {
            let problem = format!("{range:?} is not a CIDR such as 100.96.0.0/11");
            require(range.parse::<IpNet>().is_ok(), "podNetworkCIDRs", &problem)?;
        }
        for part in OWNERSHIP_TAGS {
            let problem = format!("needs a key that contains {part:?}");
            require(self.tags.keys().any(|key| key.contains(part)), "tags", &problem)?;
        }
        Ok(())
    }
}
