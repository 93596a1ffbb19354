//! InfrastructureConfig, InfrastructureStatus and InfrastructureState.

use std::collections::BTreeMap;

use ipnet::{IpNet, Ipv6Net};
use serde::{Deserialize, Serialize};

use super::{Switch, Typed, given, unsupported};
use crate::api::{Invalid, is_default};

/// The purpose of the nodes' subnet and security group.
pub const NODES: &str = "nodes";
/// The purposes of the three IPv6 subnets of a dual-stack cluster.
pub const NODES_IPV6: &str = "nodes-ipv6";
pub const PODS: &str = "pods";
pub const SERVICES: &str = "services";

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
    pub ipv6: Option<Ipv6Config>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ipv6Config {
    #[serde(rename = "subnetPoolID")]
    pub subnet_pool_id: String,
    #[serde(rename = "nodeCIDR")]
    node_cidr: String,
    #[serde(rename = "podCIDR")]
    pod_cidr: String,
    #[serde(rename = "serviceCIDR")]
    service_cidr: String,
}

impl Ipv6Config {
    /// Returns the ranges of the nodes, the pods and the Services, each paired with its field's name.
    pub fn ranges(&self) -> [(&'static str, &str); 3] {
        [
            ("networks.ipv6.nodeCIDR", self.node_cidr.trim()),
            ("networks.ipv6.podCIDR", self.pod_cidr.trim()),
            ("networks.ipv6.serviceCIDR", self.service_cidr.trim()),
        ]
    }

    fn validate(&self) -> Result<(), Invalid> {
        for (name, range) in self.ranges() {
            let problem = match range.parse::<Ipv6Net>() {
                _ if range.is_empty() == self.subnet_pool_id.is_empty() => "give either it or subnetPoolID",
                Err(_) if !range.is_empty() => "must be an IPv6 CIDR",
                Ok(range) if range != range.trunc() => "has bits set beyond its prefix",
                Ok(range) if name.ends_with("nodeCIDR") && range.prefix_len() != 64 => "must be a /64, for SLAAC",
                _ => continue,
            };
            return Err(Invalid::new(field(name), problem));
        }
        Ok(())
    }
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
        networks.ipv6.as_ref().map_or(Ok(()), Ipv6Config::validate)?;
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
            return Err(Invalid::new(field, "must be an IPv4 CIDR: IPv6 ranges go into networks.ipv6"));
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
        self.subnet(NODES)
    }

    pub fn subnet(&self, purpose: &str) -> Option<&Part> {
        self.networks.subnets.iter().find(|subnet| subnet.purpose == purpose && !subnet.id.is_empty())
    }

    /// Returns the range of the subnet with this `purpose`. Gardener's extension leaves it out for IPv6.
    pub fn range(&self, purpose: &str) -> Option<&str> {
        given(&self.subnet(purpose)?.cidr)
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
            ("{workers: 10.250.0.0/19, ipv6: {}}", "networks.ipv6.nodeCIDR", "subnetPoolID"),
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
