//! A machine's ports. Those that we make are found by their marks, never through a server, which may be gone.

use std::collections::BTreeSet;

use http::Method;
use serde_json::json;

use super::Estate;
use super::recipe::{self, Recipe};
use crate::api::openstack::class::ServerSpec;
use crate::cloud::openstack::api::resources::{AddressPair, Port, Server};
use crate::cloud::openstack::{Failure, marks};

impl Estate<'_> {
    pub(super) async fn own_ports(&self) -> Result<Vec<Port>, Failure> {
        let mark = marks::description(self.owner);
        let mut ports = self.project.list::<Port>(&[("description", &mark), ("project_id", &self.project.id)]).await?;
        ports.retain(|port| port.description == mark);
        Ok(ports)
    }

    /// One port serves every try, unless the class has changed meanwhile. The machine has no server now.
    pub(super) async fn own_port(&self, recipe: &Recipe) -> Result<String, Failure> {
        let spec = &recipe.spec;
        let fits = |port: &Port| {
            let subnets: BTreeSet<&str> = port.fixed_ips.iter().map(|address| address.subnet_id.as_str()).collect();
            let guarded = recipe.security_groups.is_empty()
                || recipe.security_groups == port.security_groups.iter().cloned().collect();
            port.device_id.is_empty() && subnets == spec.subnets() && guarded
        };
        let mut kept = None;
        for port in self.own_ports().await? {
            if kept.is_none() && fits(&port) {
                kept = Some(port.id);
            } else {
                self.delete_port(&port).await?;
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
        if !recipe.security_groups.is_empty() {
            port["security_groups"] = json!(recipe.security_groups);
        }
        Ok(self.project.create::<Port>(port).await?.id)
    }

    /// Lets pods send from the built `server`'s ports. False if it has none, and so could never join.
    pub(super) async fn connect(&self, server: &Server, spec: &ServerSpec) -> Result<bool, Failure> {
        // Not the whole recipe: the server is built, whatever has since become of its image.
        let networks = recipe::networks(&self.project.recently(), spec).await?;
        let pod_networks: Vec<String> =
            networks.into_iter().filter_map(|(id, for_pods)| for_pods.then_some(id)).collect();
        let mut ports = self.project.list::<Port>(&[("device_id", &server.id)]).await?;
        ports.retain(|port| port.device_id == server.id);
        for port in &ports {
            let is_allowed = |range: &&str| port.allowed_address_pairs.iter().any(|pair| pair.ip_address == *range);
            let missing: Vec<&str> = spec.pod_ranges().into_iter().filter(|range| !is_allowed(range)).collect();

            if port.filtered != Some(false) && pod_networks.contains(&port.network_id) && !missing.is_empty() {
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
        // A spare comes from a request that was repeated while it was under way.
        if !spec.subnets().is_empty() {
            for spare in self.own_ports().await?.iter().filter(|port| port.device_id.is_empty()) {
                self.delete_port(spare).await?;
            }
        }
        Ok(!ports.is_empty())
    }

    /// Neutron would delete a port from under a server, so one that somebody gave to theirs is refused.
    pub(super) async fn delete_port(&self, port: &Port) -> Result<(), Failure> {
        if !port.device_id.is_empty() && self.project.get::<Server>(&port.device_id).await?.is_some() {
            let message = format!("the port {} is in use by the server {}; detach it", port.id, port.device_id);
            return Err(Failure::new(crate::cloud::ErrorKind::Passing, message));
        }
        self.project.delete::<Port>(&port.id).await
    }
}
