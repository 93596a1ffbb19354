//! Removing what a site has made, and nothing else.

use http::Method;
use serde_json::json;

use super::Site;
use super::parts::Part;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Network, Port, Router, SecurityGroup, Subnet};

impl Site<'_> {
    /// What is still in the way, or `None` once all is gone.
    ///
    /// Nothing is touched while a subnet is in use: without their router, nodes could not even be drained.
    pub async fn dismantle(&mut self) -> Result<Option<String>, Failure> {
        let (networks, routers) = (self.made::<Network>().await?, self.made::<Router>().await?);
        let subnets = self.find::<Subnet>().await?;
        let mut interfaces = Vec::new();
        for subnet in &subnets {
            let mut ports = self.project.list::<Port>(&[("network_id", &subnet.network_id)]).await?;
            ports.retain(|port| port.is_in(subnet));
            let is_ours =
                |port: &&Port| self.is_made(subnet) || routers.iter().any(|router| router.id == port.device_id);
            let ours: Vec<&Port> = ports.iter().filter(|port| port.is_router_interface()).filter(is_ours).collect();
            let users: Vec<&Port> = ports.iter().filter(|port| !port.device_owner.starts_with("network:")).collect();
            if let (Some(first), true) = (users.first(), self.is_made(subnet) || !ours.is_empty()) {
                return Ok(Some(format!(
                    "Waiting until the subnet is no longer used by {} ports, such as {}",
                    users.len(),
                    first.id
                )));
            }
            interfaces.extend(ours.into_iter().map(|port| (port.device_id.clone(), &subnet.id)));
        }
        // Deleting a network would take every subnet in it along.
        let is_ours = |id: &String| subnets.iter().any(|subnet| subnet.id == *id && self.is_made(subnet));
        if let Some(other) = networks.iter().flat_map(|network| &network.subnets).find(|id| !is_ours(id)) {
            return Err(Failure::new(
                ErrorKind::Passing,
                format!("the network holds the subnet {other}, which is not ours"),
            ));
        }

        // The cloud-controller-manager's routes to pods would keep the interface from being removed.
        for router in routers.iter().filter(|router| !router.routes.is_empty()) {
            self.project.update::<Router>(&router.id, json!({"routes": []})).await?;
        }
        for (router, subnet) in interfaces {
            match self
                .project
                .act::<Router>(Method::PUT, &router, "remove_router_interface", json!({"subnet_id": subnet}))
                .await
            {
                Err(failure) if !failure.is_not_found() => return Err(failure),
                _ => {}
            }
        }
        self.delete_all(&subnets).await?;
        self.delete_all(&networks).await?;
        self.delete_all(&routers).await?;
        self.delete_all(&self.made::<SecurityGroup>().await?).await?;
        self.key_pair("").await.map(|_| None)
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
