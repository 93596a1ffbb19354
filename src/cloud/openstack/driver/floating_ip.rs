//! A machine's floating IPs, which are found by their marks.

use std::net::Ipv4Addr;

use serde_json::json;

use super::resolve::ResolvedPort;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{FloatingIp, Port};
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

/// The floating IPs of one owner.
pub(super) struct FloatingIps<'a> {
    pub project: &'a Project,
    pub owner: &'a Owner,
}

impl FloatingIps<'_> {
    pub(super) async fn list(&self) -> Result<Vec<FloatingIp>, Failure> {
        let mark = marks::description(self.owner);
        let filters = [("description", &*mark), ("project_id", &self.project.id)];
        let mut addresses = self.project.list::<FloatingIp>(&filters).await?;
        addresses.retain(|address| address.description == mark);
        Ok(addresses)
    }

    /// Gives each of the `ports` the floating IP that is `wanted` for it, and deletes the owner's others.
    pub(super) async fn ensure(&self, wanted: &[ResolvedPort], ports: &[Port]) -> Result<(), Failure> {
        let mut others = self.list().await?;
        let mut missing = Vec::new();
        for (wanted, port) in wanted.iter().zip(ports) {
            let Some(network) = &wanted.floating_network else { continue };
            match others.iter().position(|each| each.port_id == port.id && each.floating_network_id == *network) {
                Some(found) => drop(others.swap_remove(found)),
                None => missing.push((network, port, &wanted.template.floating_network.field)),
            }
        }
        for address in &others {
            self.delete(address, ports).await?;
        }
        for (network, port, field) in missing {
            let mark = marks::description(self.owner);
            let mut fields = json!({"floating_network_id": network, "port_id": port.id, "description": mark});
            // Neutron does not choose among several IPv4 addresses.
            if let Some(fixed) = port.fixed_ips.iter().find(|fixed| fixed.ip_address.parse::<Ipv4Addr>().is_ok()) {
                fields["fixed_ip_address"] = json!(fixed.ip_address);
            }
            self.project.create::<FloatingIp>(fields).await.map_err(|mut failure| {
                if failure.is("ExternalGatewayForFloatingIPNotFound") {
                    failure.message = "no router connects the port's subnet to that network".into();
                }
                failure.in_field(field)
            })?;
        }
        Ok(())
    }

    /// Deletes the address, or fails if somebody has moved it to a port that is not among the `own_ports`.
    pub(super) async fn delete(&self, address: &FloatingIp, own_ports: &[Port]) -> Result<(), Failure> {
        let FloatingIp { id, port_id, .. } = address;
        if !port_id.is_empty() && own_ports.iter().all(|port| port.id != *port_id) {
            let message =
                format!("the floating IP {id} is in use by the port {port_id}; clear its description to keep it");
            return Err(Failure::new(ErrorKind::Transient, message));
        }
        self.project.delete::<FloatingIp>(id).await
    }
}
