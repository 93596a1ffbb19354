//! Deletes the resources that we created for a site, and nothing else.

use std::net::IpAddr;

use http::Method;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::ipv6::{NodeSubnet, PodSubnet, ServiceSubnet};
use super::ownership::SiteResource;
use super::{Site, key_pair};
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Network, Port, Router, SecurityGroup, SecurityGroupRule, Subnet};

/// A subnet of the site, in whichever role.
struct SiteSubnet {
    subnet: Subnet,
    is_managed: bool,
}

enum TeardownPlan<'a> {
    /// These routers, by their ids, are to be detached from these subnets first.
    Detach(Vec<(String, &'a Subnet)>),
    /// Something that is not ours is still in the network, and this says what.
    Blocked(String),
}

impl Site<'_> {
    /// Deletes the site's resources. Returns a message that says what blocks the teardown, or `None` once all are gone.
    ///
    /// Nothing is deleted while anything blocks the teardown: without their router, nodes could not even be drained.
    pub async fn tear_down(&mut self) -> Result<Option<String>, Failure> {
        let networks = self.find_managed::<Network>().await?;
        let routers = self.find_managed::<Router>().await?;
        let mut subnets = self.find_subnets::<Subnet>().await?;
        subnets.extend(self.find_subnets::<NodeSubnet>().await?);
        subnets.extend(self.find_subnets::<PodSubnet>().await?);
        subnets.extend(self.find_subnets::<ServiceSubnet>().await?);
        let interfaces = match self.plan_teardown(&networks, &subnets, &routers).await? {
            TeardownPlan::Detach(interfaces) => interfaces,
            TeardownPlan::Blocked(blocker) => return Ok(Some(format!("Waiting, because {blocker}"))),
        };
        for (router, subnet) in interfaces {
            self.detach(&router, subnet).await?;
        }
        for own in subnets.iter().filter(|each| each.is_managed) {
            self.project.delete::<Subnet>(&own.subnet.id).await?;
        }
        self.delete_all(&networks).await?;
        self.delete_all(&routers).await?;

        let groups = self.find::<SecurityGroup>().await?;
        let in_adopted = groups.iter().filter(|group| !self.is_managed(*group)).flat_map(|group| &group.rules);
        for rule in in_adopted.filter(|rule| rule.description == self.mark) {
            self.project.delete::<SecurityGroupRule>(&rule.id).await?;
        }
        self.delete_all(&groups).await?;
        key_pair::ensure(self, "").await?;
        Ok(None)
    }

    async fn plan_teardown<'a>(
        &self,
        networks: &[Network],
        subnets: &'a [SiteSubnet],
        routers: &[Router],
    ) -> Result<TeardownPlan<'a>, Failure> {
        let mut interfaces = Vec::new();
        for SiteSubnet { subnet, is_managed } in subnets {
            let mut ports = self.project.list::<Port>(&[("network_id", &subnet.network_id)]).await?;
            ports.retain(|port| port.is_in(subnet));
            let we_attached = |router: &str| {
                routers.iter().any(|ours| ours.id == router)
                    || (*is_managed && self.recorded::<Router>() == Some(router))
            };
            let (ours, others): (Vec<Port>, _) =
                ports.into_iter().partition(|port| port.is_router_interface() && we_attached(&port.device_id));
            // Neutron's own ports, such as those for DHCP, are deleted with the subnet.
            let blocking_port =
                others.iter().find(|port| port.is_router_interface() || !port.device_owner.starts_with("network:"));
            if let Some(port) = blocking_port
                && (*is_managed || !ours.is_empty())
            {
                return Ok(TeardownPlan::Blocked(format!("the subnet is still used by the port {}", port.id)));
            }
            interfaces.extend(ours.into_iter().map(|port| (port.device_id, subnet)));
        }
        for router in routers {
            let ports = self.project.list::<Port>(&[("device_id", &router.id)]).await?;
            let is_foreign =
                |port: &&Port| port.is_router_interface() && !subnets.iter().any(|each| port.is_in(&each.subnet));
            if let Some(port) = ports.iter().find(is_foreign) {
                return Ok(TeardownPlan::Blocked(format!(
                    "the router also serves another subnet, through the port {}",
                    port.id
                )));
            }
        }
        // Deleting a network would also delete every subnet in it.
        let is_ours = |id: &String| subnets.iter().any(|each| each.subnet.id == *id && each.is_managed);
        let other = networks.iter().flat_map(|network| &network.subnets).find(|id| !is_ours(id));
        Ok(match other {
            Some(other) => TeardownPlan::Blocked(format!("the network also holds the subnet {other}")),
            None => TeardownPlan::Detach(interfaces),
        })
    }

    /// Removes the router's interface to the subnet. The routes through the subnet go first, because the
    /// cloud-controller-manager's routes to pods would block the removal.
    async fn detach(&self, router: &str, subnet: &Subnet) -> Result<(), Failure> {
        let Some(router) = self.project.get::<Router>(router).await? else { return Ok(()) };
        let is_via_subnet = |route: &Value| {
            let hop = route["nexthop"].as_str().and_then(|hop| hop.parse::<IpAddr>().ok());
            subnet.cidr.parse::<IpNet>().ok().zip(hop).is_some_and(|(range, hop)| range.contains(&hop))
        };
        let kept: Vec<&Value> = router.routes.iter().filter(|route| !is_via_subnet(route)).collect();
        if kept.len() < router.routes.len() {
            self.project.update::<Router>(&router.id, json!({"routes": kept})).await?;
        }
        match self
            .project
            .act::<Router>(Method::PUT, &router.id, "remove_router_interface", json!({"subnet_id": subnet.id}))
            .await
        {
            Err(failure) if !failure.is_not_found() => Err(failure),
            _ => Ok(()),
        }
    }

    async fn find_subnets<T: SiteResource + Into<Subnet>>(&self) -> Result<Vec<SiteSubnet>, Failure> {
        let found = self.find::<T>().await?.into_iter();
        Ok(found.map(|subnet| SiteSubnet { is_managed: self.is_managed(&subnet), subnet: subnet.into() }).collect())
    }

    async fn find_managed<T: SiteResource>(&self) -> Result<Vec<T>, Failure> {
        Ok(self.find::<T>().await?.into_iter().filter(|resource| self.is_managed(resource)).collect())
    }

    async fn delete_all<T: SiteResource>(&self, resources: &[T]) -> Result<(), Failure> {
        for resource in resources.iter().filter(|resource| self.is_managed(*resource)) {
            self.project.delete::<T>(resource.id()).await?;
        }
        Ok(())
    }
}
