//! Removing what a site has made, and nothing else.

use std::net::IpAddr;

use http::Method;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::Site;
use super::parts::Part;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Network, Port, Router, SecurityGroup, SecurityGroupRule, Subnet};

/// The interfaces to remove, by router and subnet; or else what is in the way.
type Survey<'a> = Result<Vec<(String, &'a Subnet)>, String>;

impl Site<'_> {
    /// What is still in the way, or `None` once all is gone.
    ///
    /// Nothing is touched while anything is: without their router, nodes could not even be drained.
    pub async fn dismantle(&mut self) -> Result<Option<String>, Failure> {
        let (networks, routers) = (self.made::<Network>().await?, self.made::<Router>().await?);
        let subnets = self.find::<Subnet>().await?;
        let interfaces = match self.survey(&networks, &subnets, &routers).await? {
            Ok(interfaces) => interfaces,
            Err(obstacle) => return Ok(Some(format!("Waiting, because {obstacle}"))),
        };
        for (router, subnet) in interfaces {
            self.detach(&router, subnet).await?;
        }
        self.delete_all(&subnets).await?;
        self.delete_all(&networks).await?;
        self.delete_all(&routers).await?;

        let groups = self.find::<SecurityGroup>().await?;
        let in_adopted = groups.iter().filter(|group| !self.is_made(*group)).flat_map(|group| &group.rules);
        for rule in in_adopted.filter(|rule| rule.description == self.mark) {
            self.project.delete::<SecurityGroupRule>(&rule.id).await?;
        }
        self.delete_all(&groups).await?;
        self.key_pair("").await.map(|_| None)
    }

    async fn survey<'a>(
        &self,
        networks: &[Network],
        subnets: &'a [Subnet],
        routers: &[Router],
    ) -> Result<Survey<'a>, Failure> {
        let mut interfaces = Vec::new();
        for subnet in subnets {
            let mut ports = self.project.list::<Port>(&[("network_id", &subnet.network_id)]).await?;
            ports.retain(|port| port.is_in(subnet));
            let we_attached = |router: &str| {
                routers.iter().any(|ours| ours.id == router)
                    || (self.is_made(subnet) && self.recorded::<Router>() == Some(router))
            };
            let (ours, others): (Vec<Port>, _) =
                ports.into_iter().partition(|port| port.is_router_interface() && we_attached(&port.device_id));
            // Neutron's own, such as those for DHCP, go with the subnet.
            let user =
                others.iter().find(|port| port.is_router_interface() || !port.device_owner.starts_with("network:"));
            if let Some(port) = user.filter(|_| self.is_made(subnet) || !ours.is_empty()) {
                return Ok(Err(format!("the subnet is still used by the port {}", port.id)));
            }
            interfaces.extend(ours.into_iter().map(|port| (port.device_id, subnet)));
        }
        for router in routers {
            let ports = self.project.list::<Port>(&[("device_id", &router.id)]).await?;
            let is_foreign =
                |port: &&Port| port.is_router_interface() && !subnets.iter().any(|subnet| port.is_in(subnet));
            if let Some(port) = ports.iter().find(is_foreign) {
                return Ok(Err(format!("the router also serves another subnet, through the port {}", port.id)));
            }
        }
        // Deleting a network would take every subnet in it along.
        let is_ours = |id: &String| subnets.iter().any(|subnet| subnet.id == *id && self.is_made(subnet));
        let other = networks.iter().flat_map(|network| &network.subnets).find(|id| !is_ours(id));
        Ok(other.map_or(Ok(interfaces), |other| Err(format!("the network also holds the subnet {other}"))))
    }

    /// The cloud-controller-manager's routes to pods would keep the interface from being removed.
    async fn detach(&self, router: &str, subnet: &Subnet) -> Result<(), Failure> {
        let Some(router) = self.project.get::<Router>(router).await? else { return Ok(()) };
        let leads_there = |route: &Value| {
            let hop = route["nexthop"].as_str().and_then(|hop| hop.parse::<IpAddr>().ok());
            subnet.cidr.parse::<IpNet>().ok().zip(hop).is_some_and(|(range, hop)| range.contains(&hop))
        };
        let kept: Vec<&Value> = router.routes.iter().filter(|route| !leads_there(route)).collect();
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

    async fn made<T: Part>(&self) -> Result<Vec<T>, Failure> {
        Ok(self.find::<T>().await?.into_iter().filter(|part| self.is_made(part)).collect())
    }

    async fn delete_all<T: Part>(&self, parts: &[T]) -> Result<(), Failure> {
        for part in parts.iter().filter(|part| self.is_made(*part)) {
            self.project.delete::<T>(part.id()).await?;
        }
        Ok(())
    }
}
