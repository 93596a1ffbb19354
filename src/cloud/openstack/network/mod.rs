//! The network, subnet, router, security group and key pair of an Infrastructure.
//!
//! What we make has the owner's mark as its description, from the request that makes it. Nothing is found by its name.

mod key_pair;
mod parts;
mod router;
mod security_group;
mod subnet;
mod teardown;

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

/// What is wanted.
pub struct Blueprint<'a> {
    pub config: &'a InfrastructureConfig,
    pub floating_pool: Part,
    /// Which of the floating pool's subnets a new router may have its address in.
    pub gateway_subnets: Option<Pattern>,
    pub snat: Option<bool>,
    pub dns_servers: Vec<String>,
    pub rules: Vec<Rule>,
    pub public_key: &'a str,
}

/// One Infrastructure's part of a project. Whatever is found or made is noted in the `state` at once.
pub struct Site<'a> {
    project: &'a Project,
    owner: Owner,
    mark: String,
    state: &'a mut InfrastructureState,
}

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

    /// Makes what is missing and corrects what has drifted.
    pub async fn build(&mut self, blueprint: &Blueprint<'_>) -> Result<InfrastructureStatus, Failure> {
        let network = self.network(&blueprint.config.networks.id).await?;
        let subnet = self.subnet(&network, blueprint).await?;
        let router = self.router(&subnet, blueprint).await?;
        self.attach(&router, &subnet).await?;
        let group = self.security_group(&blueprint.rules).await?;
        let key_name = self.key_pair(blueprint.public_key).await?;

        let addresses: Vec<String> =
            router.external_gateway_info.external_fixed_ips.into_iter().map(|address| address.ip_address).collect();
        let for_nodes = Part { purpose: NODES.into(), ..Part::default() };
        Ok(InfrastructureStatus {
            node: NodeStatus { key_name },
            security_groups: vec![Part { id: group.id, name: group.name, ..for_nodes.clone() }],
            networks: NetworkStatus {
                id: network.id,
                name: network.name,
                floating_pool: blueprint.floating_pool.clone(),
                router: RouterStatus {
                    id: router.id,
                    ip: addresses.first().cloned().unwrap_or_default(),
                    external_fixed_ips: addresses,
                },
                subnets: vec![Part { id: subnet.id, cidr: subnet.cidr, ..for_nodes }],
            },
        })
    }
}
