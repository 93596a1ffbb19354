//! InfrastructureConfig, InfrastructureStatus and InfrastructureState.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Switch, Typed, given, unsupported};
use crate::api::{Invalid, is_default};

/// The purpose of the nodes' subnet and security group.
pub const NODES: &str = "nodes";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct InfrastructureConfig {
    pub floating_pool_name: String,
    pub floating_pool_subnet_name: String,
    pub networks: Networks,
}

impl Typed for InfrastructureConfig {
    const KIND: &'static str = "InfrastructureConfig";
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Networks {
    pub id: String,
    pub router: RouterRef,
    worker: String,
    workers: String,
    pub subnet_pool: Option<SubnetPool>,
    share_network: Switch,
    ipv6: Option<Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RouterRef {
    pub id: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SubnetPool {
    pub id: String,
    pub prefix_length: u8,
}

/// Returns the full path of a field of the config, for error messages.
pub fn field(name: &str) -> String {
    format!("spec.providerConfig.{name}")
}

impl Networks {
    /// Returns the path of the field that holds the nodes' CIDR, and that CIDR.
    pub fn range(&self) -> Option<(String, &str)> {
        let fields = [("networks.workers", &self.workers), ("networks.worker", &self.worker)];
        fields.into_iter().find_map(|(name, range)| Some((field(name), given(range.trim())?)))
    }
}

impl InfrastructureConfig {
    /// Validates the config. `nodes` is the CIDR that the Shoot reserves for nodes, if it has one.
    pub fn validate(&self, nodes: Option<&str>) -> Result<(), Invalid> {
        let networks = &self.networks;
        if networks.ipv6.is_some() {
            return Err(unsupported(field("networks.ipv6"), "dual-stack"));
        }
        if networks.share_network.enabled {
            return Err(unsupported(field("networks.shareNetwork"), "Manila"));
        }
        if self.floating_pool_name.is_empty() {
            return Err(Invalid::new(field("floatingPoolName"), "must name an external network"));
        }
        if !self.floating_pool_subnet_name.is_empty() && !networks.router.id.is_empty() {
            return Err(Invalid::new(field("floatingPoolSubnetName"), "cannot be applied to a given router"));
        }
        if networks.range().is_some() == networks.subnet_pool.is_some() {
            return Err(Invalid::new(field("networks.workers"), "give either it or networks.subnetPool"));
        }
        // A text that is not a CIDR at all is left for Neutron to reject with its own message.
        let Some((field, Ok(range))) = networks.range().map(|(field, text)| (field, text.parse::<IpNet>())) else {
            return Ok(());
        };
        if matches!(range, IpNet::V6(_)) {
            return Err(unsupported(field, "IPv6"));
        }
        if range != range.trunc() {
            return Err(Invalid::new(field, format!("must be written {}", range.trunc())));
        }
        if let Some(nodes) = nodes.and_then(|nodes| nodes.parse::<IpNet>().ok())
            && !nodes.contains(&range)
        {
            return Err(Invalid::new(field, format!("must lie within the Shoot's spec.networking.nodes, {nodes}")));
        }
        Ok(())
    }
}

/// The cloud resources of an Infrastructure. Unknown fields are allowed, since a newer release of Gardener's extension
/// may have written the status.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InfrastructureStatus {
    pub node: NodeStatus,
    pub security_groups: Vec<Part>,
    pub networks: NetworkStatus,
}

impl Typed for InfrastructureStatus {
    const KIND: &'static str = "InfrastructureStatus";
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub key_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkStatus {
    pub id: String,
    pub name: String,
    pub floating_pool: Part,
    pub router: RouterStatus,
    pub subnets: Vec<Part>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct RouterStatus {
    pub id: String,
    pub ip: String,
    #[serde(rename = "externalFixedIP")]
    pub external_fixed_ips: Vec<String>,
}

/// A network, a subnet or a security group.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Part {
    pub purpose: String,
    pub id: String,
    pub name: String,
    pub cidr: String,
}

impl InfrastructureStatus {
    pub fn nodes_subnet(&self) -> Option<&Part> {
        self.networks.subnets.iter().find(|subnet| subnet.purpose == NODES && !subnet.id.is_empty())
    }

    pub fn nodes_security_group(&self) -> Option<&Part> {
        self.security_groups.iter().find(|group| group.purpose == NODES)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct InfrastructureState {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl Typed for InfrastructureState {
    const KIND: &'static str = "InfrastructureState";
}

impl InfrastructureState {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.data.get(key).and_then(|value| given(value)).filter(|value| *value != "<deleted>")
    }

    /// Stores `value` under `key`. An empty `value` removes the key.
    pub fn set(&mut self, key: &str, value: &str) {
        if value.is_empty() {
            self.data.remove(key);
        } else {
            self.data.insert(key.into(), value.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(networks: &str) -> Result<String, Invalid> {
        let object = serde_saphyr::from_str(&format!("floatingPoolName: public\nnetworks: {networks}")).unwrap();
        let config = InfrastructureConfig::decode("spec.providerConfig", Some(&object))?;
        config.validate(Some("10.250.0.0/16"))?;
        Ok(config.networks.range().map(|(_, range)| range.to_owned()).unwrap_or_default())
    }

    #[test]
    fn workers_wins_over_worker() {
        assert_eq!(check("{worker: 10.250.1.0/24}").unwrap(), "10.250.1.0/24");
        assert_eq!(check("{worker: 10.250.1.0/24, workers: 10.250.2.0/24, router: null}").unwrap(), "10.250.2.0/24");
    }

    #[test]
    fn what_cannot_be_done_is_refused_by_name() {
        for (networks, name, words) in [
            ("{workers: 10.250.0.0/19, ipv6: {}}", "networks.ipv6", "dual-stack"),
            ("{workers: 10.250.0.0/19, shareNetwork: {enabled: true}}", "networks.shareNetwork", "Manila"),
            ("{workers: 'fd00::/64'}", "networks.workers", "IPv6"),
            ("{worker: 10.250.0.1/19}", "networks.worker", "10.250.0.0/19"),
            ("{workers: 10.0.0.0/19}", "networks.workers", "10.250.0.0/16"),
            ("{}", "networks.workers", "subnetPool"),
            ("{wrokers: 10.250.0.0/19}", "networks.wrokers", "unknown field"),
        ] {
            let invalid = check(networks).unwrap_err();
            assert!(invalid.field == field(name) && invalid.problem.contains(words), "{invalid}");
        }
    }
}
