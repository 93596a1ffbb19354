//! A machine's ports. The ports that we create are found by their marks, never through a server, which may be gone.

use std::collections::BTreeSet;

use http::Method;
use serde_json::json;

use super::resolve::{self, ResolvedSpec};
use crate::api::openstack::class::ServerSpec;
use crate::cloud::openstack::api::resources::{AddressPair, Port, Server};
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

/// The ports of one owner.
pub(super) struct Ports<'a> {
    pub project: &'a Project,
    pub owner: &'a Owner,
}

impl Ports<'_> {
    pub(super) async fn list(&self) -> Result<Vec<Port>, Failure> {
        let mark = marks::description(self.owner);
        let mut ports = self.project.list::<Port>(&[("description", &mark), ("project_id", &self.project.id)]).await?;
        ports.retain(|port| port.description == mark);
        Ok(ports)
    }

    /// Returns the ID of the port for a new server, and deletes the owner's other ports. The same port is reused for
    /// every attempt, unless the class has changed. Call this only while the machine has no server.
    pub(super) async fn ensure(&self, resolved: &ResolvedSpec) -> Result<String, Failure> {
        let spec = &resolved.spec;
        let is_reusable = |port: &Port| {
            let subnets: BTreeSet<&str> = port.fixed_ips.iter().map(|address| address.subnet_id.as_str()).collect();
            let has_groups = resolved.security_groups.is_empty()
                || resolved.security_groups == port.security_groups.iter().cloned().collect();
            port.device_id.is_empty() && subnets == spec.subnets() && has_groups
        };
        let mut kept = None;
        for port in self.list().await? {
            if kept.is_none() && is_reusable(&port) {
                kept = Some(port.id);
            } else {
                self.delete(&port).await?;
            }
        }
        if let Some(id) = kept {
            return Ok(id);
        }
        let mut port = json!({
            "name": self.owner.name,
            "description": marks::description(self.owner),
            "network_id": spec.network_id,
            "fixed_ips": spec.subnets().iter().map(|id| json!({"subnet_id": id})).collect::<Vec<_>>(),
        });
        // An empty list would mean no group at all, rather than the project's default one.
        if !resolved.security_groups.is_empty() {
            port["security_groups"] = json!(resolved.security_groups);
        }
        Ok(self.project.create::<Port>(port).await?.id)
    }

    /// Allows the pod ranges on the ports of a built `server`, tags our ports, and deletes unused ones. Returns `false`
    /// if the server has no port, and so could never join the cluster.
    pub(super) async fn configure(&self, server: &Server, spec: &ServerSpec) -> Result<bool, Failure> {
        // Only the networks are resolved: the server is built, so it no longer matters whether its image exists.
        let networks = resolve::networks(&self.project.cached(), spec).await?;
        let pod_networks: Vec<String> =
            networks.into_iter().filter(|(_, for_pods)| *for_pods).map(|(id, _)| id).collect();
        let mut ports = self.project.list::<Port>(&[("device_id", &server.id)]).await?;
        ports.retain(|port| port.device_id == server.id);
        for port in &ports {
            let is_allowed = |range: &&str| port.allowed_address_pairs.iter().any(|pair| pair.ip_address == *range);
            let missing: Vec<&str> = spec.pod_ranges().into_iter().filter(|range| !is_allowed(range)).collect();

            if port.security_enabled != Some(false) && pod_networks.contains(&port.network_id) && !missing.is_empty() {
                let added =
                    missing.into_iter().map(|range| AddressPair { ip_address: range.into(), mac_address: None });
                let pairs: Vec<_> = port.allowed_address_pairs.iter().cloned().chain(added).collect();
                self.project.update::<Port>(&port.id, json!({"allowed_address_pairs": pairs})).await?;
            }
            let tags: BTreeSet<&str> = spec.ownership_tags().chain(port.tags.iter().map(String::as_str)).collect();
            if port.description == marks::description(self.owner) && tags.len() > port.tags.len() {
                self.project.act::<Port>(Method::PUT, &port.id, "tags", json!({"tags": tags})).await?;
            }
        }
        // An unused port is a duplicate, from a request that was repeated while the first was still under way.
        if !spec.subnets().is_empty() {
            for duplicate in self.list().await?.iter().filter(|port| port.device_id.is_empty()) {
                self.delete(duplicate).await?;
            }
        }
        Ok(!ports.is_empty())
    }

    /// Deletes the port, or fails if a server uses it. Somebody may have attached the port to a server of their own,
    /// and Neutron would delete it regardless.
    pub(super) async fn delete(&self, port: &Port) -> Result<(), Failure> {
        if !port.device_id.is_empty() && self.project.get::<Server>(&port.device_id).await?.is_some() {
            let message = format!("the port {} is in use by the server {}; detach it", port.id, port.device_id);
            return Err(Failure::new(crate::cloud::ErrorKind::Transient, message));
        }
        self.project.delete::<Port>(&port.id).await
    }
}
