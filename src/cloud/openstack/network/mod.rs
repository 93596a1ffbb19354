//! The network, subnet, router, security group and key pair of an Infrastructure.
//!
//! Each resource that we create gets the owner's mark as its description, in the request that creates it. Only the key
//! pair, which has no description, is found by its name.

mod ipv6;
mod key_pair;
mod ownership;
mod router;
mod security_group;
mod subnet;
mod teardown;

use std::net::IpAddr;

use super::api::resources::Network;
use super::{Failure, Project, marks};
use crate::api::openstack::Pattern;
use crate::api::openstack::infrastructure::{
    InfrastructureConfig, InfrastructureState, InfrastructureStatus, NODES, NetworkStatus, NodeStatus, Part,
    RouterStatus, field,
};
use crate::api::openstack::rules::Rule;
use crate::cloud::ErrorKind;
use crate::cloud::protocol::Owner;

/// The desired state of an Infrastructure's network.
pub struct NetworkSpec<'a> {
    pub config: &'a InfrastructureConfig,
    pub floating_pool: Part,
    /// Selects the floating pool's subnets in which a new router may get its external address.
    pub gateway_subnets: Option<Pattern>,
    pub snat: Option<bool>,
    pub dns_servers: Vec<IpAddr>,
    pub rules: Vec<Rule>,
    pub public_key: &'a str,
}

impl NetworkSpec<'_> {
    /// Returns the DNS servers for a subnet of one IP family.
    fn dns_servers(&self, is_ipv6: bool) -> Vec<String> {
        self.dns_servers.iter().filter(|server| server.is_ipv6() == is_ipv6).map(ToString::to_string).collect()
    }
}

/// The resources of one Infrastructure in a project. Each resource is recorded in the `state` as soon as it is found or
/// created.
pub struct Site<'a> {
    project: &'a Project,
    owner: Owner,
    mark: String,
    state: &'a mut InfrastructureState,
}

/// Finds the external network with this `name`.
pub async fn floating_pool(project: &Project, name: &str) -> Result<Part, Failure> {
    let mut external = project.list::<Network>(&[("router:external", "true")]).await?;
    external.retain(|network| network.external);
    let problem = match external.iter().filter(|network| network.name == name).collect::<Vec<_>>()[..] {
        [network] => return Ok(Part { id: network.id.clone(), name: name.into(), ..Part::default() }),
        [] => {
            let names: Vec<_> = external.iter().map(|network| &network.name).collect();
            format!("Network {name} could not be found. The external networks are {names:?}")
        }
        _ => format!("several external networks are called {name}"),
    };
    Err(misconfigured("floatingPoolName", problem))
}

fn misconfigured(name: &str, problem: impl Into<String>) -> Failure {
    Failure::new(ErrorKind::BadClass, problem).context(field(name))
}

impl<'a> Site<'a> {
    pub fn new(project: &'a Project, owner: Owner, state: &'a mut InfrastructureState) -> Self {
        Self { project, mark: marks::description(&owner), owner, state }
    }

    /// Creates what is missing and corrects what has drifted.
    pub async fn build(&mut self, spec: &NetworkSpec<'_>) -> Result<InfrastructureStatus, Failure> {
        let network = subnet::ensure_network(self, &spec.config.networks.id).await?;
        let subnet = subnet::ensure(self, &network, spec).await?;
        let router = router::ensure(self, &subnet, spec).await?;
        router::attach(self.project, &router, &subnet).await?;
        let for_nodes = Part { purpose: NODES.into(), ..Part::default() };
        let mut subnets = vec![Part { id: subnet.id, cidr: subnet.cidr, ..for_nodes.clone() }];
        if let Some(config) = &spec.config.networks.ipv6 {
            let (of_nodes, parts) = ipv6::ensure_all(self, &network, config, spec).await?;
            router::attach(self.project, &router, &of_nodes).await?;
            subnets.extend(parts);
        } else if self.recorded::<ipv6::NodeSubnet>().is_some() {
            return Err(misconfigured("networks.ipv6", "cannot be removed once its subnets exist"));
        }
        let group = security_group::ensure(self, &spec.rules).await?;
        let key_name = key_pair::ensure(self, spec.public_key).await?;

        let addresses: Vec<String> =
            router.external_gateway_info.external_fixed_ips.into_iter().map(|address| address.ip_address).collect();
        Ok(InfrastructureStatus {
            node: NodeStatus { key_name },
            security_groups: vec![Part { id: group.id, name: group.name, ..for_nodes }],
            networks: NetworkStatus {
                id: network.id,
                name: network.name,
                floating_pool: spec.floating_pool.clone(),
                router: RouterStatus {
                    id: router.id,
                    ip: addresses.first().cloned().unwrap_or_default(),
                    external_fixed_ips: addresses,
                },
                subnets,
            },
        })
    }
}
