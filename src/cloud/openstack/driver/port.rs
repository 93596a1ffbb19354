//! A machine's ports. The ports that we create are found by their marks, never through a server, which may be gone.

use std::collections::BTreeSet;

use http::Method;
use itertools::Itertools;
use serde_json::json;

use super::resolve::{self, ResolvedPort};
use crate::api::openstack::template::{PortTemplate, ServerTemplate};
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{AddressPair, Port, Server};
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

impl ResolvedPort {
    fn address_pairs(&self) -> impl Iterator<Item = &str> {
        self.template.address_pairs.iter().filter(|_| self.is_secured).map(|pair| pair.value.as_str())
    }

    fn missing_pairs(&self, port: &Port) -> Vec<AddressPair> {
        let is_allowed = |range: &&str| port.allowed_address_pairs.iter().any(|pair| pair.ip_address == *range);
        let missing = self.address_pairs().filter(|range| !is_allowed(range)).unique();
        missing.map(|range| AddressPair { ip_address: range.into(), mac_address: None }).collect()
    }

    /// Whether a `port` from an earlier attempt is what would be made now. Neutron may add addresses of its own accord.
    fn is_met_by(&self, port: &Port) -> bool {
        let has_address = |subnet: &String| port.fixed_ips.iter().any(|address| address.subnet_id == *subnet);
        port.network_id == self.network
            && self.subnets.iter().all(has_address)
            && (self.security_groups.is_empty()
                || self.security_groups == port.security_groups.iter().cloned().collect())
            && self.template.vnic_type.as_ref().is_none_or(|vnic_type| *vnic_type == port.vnic_type)
            && self.is_secured == (port.security_enabled != Some(false))
            && self.missing_pairs(port).is_empty()
    }
}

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

    /// Returns the `wanted` ports for a new server, and deletes the owner's others. The same ports serve every attempt,
    /// unless the class has changed. Call this only while the machine has no server.
    pub(super) async fn ensure(&self, wanted: &[ResolvedPort]) -> Result<Vec<Port>, Failure> {
        let mut others = self.list().await?;
        let mut reused = Vec::new();
        for (index, wanted) in wanted.iter().enumerate() {
            let is_reusable =
                |port: &Port| port.name == self.name(index) && port.device_id.is_empty() && wanted.is_met_by(port);
            reused.push(others.iter().position(is_reusable).map(|found| others.swap_remove(found)));
        }
        for port in &others {
            self.delete(port).await?;
        }
        let mut ports = Vec::new();
        for (index, (wanted, reused)) in wanted.iter().zip(reused).enumerate() {
            ports.push(match reused {
                Some(port) => port,
                None => self.create(index, wanted).await?,
            });
        }
        Ok(ports)
    }

    fn name(&self, index: usize) -> String {
        if index == 0 { self.owner.name.clone() } else { format!("{}-{index}", self.owner.name) }
    }

    /// Everything that Neutron may refuse is in this one request, which comes before there is a server.
    async fn create(&self, index: usize, wanted: &ResolvedPort) -> Result<Port, Failure> {
        let template = &wanted.template;
        let mark = marks::description(self.owner);
        let mut port = json!({"name": self.name(index), "description": mark, "network_id": wanted.network});
        let fixed_ips = wanted.subnets.iter().map(|id| json!({"subnet_id": id})).collect_vec();
        let pairs = wanted.address_pairs().unique().map(|range| json!({"ip_address": range})).collect_vec();
        let groups = wanted.security_groups.iter().map(|id| json!(id)).collect_vec();
        // An empty list would mean no address or no group at all, rather than the default one.
        for (key, list) in [("fixed_ips", fixed_ips), ("allowed_address_pairs", pairs), ("security_groups", groups)] {
            if !list.is_empty() {
                port[key] = list.into();
            }
        }
        if let Some(vnic_type) = &template.vnic_type {
            port["binding:vnic_type"] = json!(vnic_type);
        }
        if let Some(is_secured) = template.port_security {
            port["port_security_enabled"] = is_secured.into();
        }
        self.project.create(port).await.map_err(|failure| blame(failure, template))
    }

    /// Completes the ports of a built `server`, and deletes unused ones. Returns `false` if the server lacks a port, and
    /// so could never join the cluster.
    pub(super) async fn configure(&self, server: &Server, template: &ServerTemplate) -> Result<bool, Failure> {
        let mut attached = self.project.list::<Port>(&[("device_id", &server.id)]).await?;
        attached.retain(|port| port.device_id == server.id);
        for port in &attached {
            if port.description == marks::description(self.owner) {
                self.add_tags(port, &template.port_tags).await?;
            } else {
                self.allow_pod_ranges(port, template).await?;
            }
        }
        let mut is_complete = !attached.is_empty();
        for unused in self.list().await?.iter().filter(|port| port.device_id.is_empty()) {
            // A request that was repeated while the first was still under way has made a second port of that name.
            if attached.iter().any(|port| port.name == unused.name) {
                self.delete(unused).await?;
            } else {
                is_complete = false;
            }
        }
        Ok(is_complete)
    }

    async fn add_tags(&self, port: &Port, wanted: &BTreeSet<String>) -> Result<(), Failure> {
        let tags: BTreeSet<&String> = wanted.iter().chain(&port.tags).collect();
        if tags.len() == port.tags.len() {
            return Ok(());
        }
        self.project.act::<Port>(Method::PUT, &port.id, "tags", json!({"tags": tags})).await
    }

    /// Adds the address pairs to a port that Nova made, for a server that another controller or release began.
    async fn allow_pod_ranges(&self, port: &Port, template: &ServerTemplate) -> Result<(), Failure> {
        for each in template.ports.iter().filter(|_| port.security_enabled != Some(false)) {
            let network_only = PortTemplate { security_groups: Vec::new(), ..each.clone() };
            let wanted = resolve::port(&self.project.cached(), &network_only, None).await?;
            let missing = wanted.missing_pairs(port);
            if wanted.network == port.network_id && !missing.is_empty() {
                let pairs = [port.allowed_address_pairs.clone(), missing].concat();
                let updated = self.project.update::<Port>(&port.id, json!({"allowed_address_pairs": pairs})).await;
                return updated.map(drop).map_err(|failure| blame(failure, each));
            }
        }
        Ok(())
    }

    /// Deletes the port, or fails if a server uses it. Somebody may have attached the port to a server of their own,
    /// and Neutron would delete it regardless.
    pub(super) async fn delete(&self, port: &Port) -> Result<(), Failure> {
        if !port.device_id.is_empty() && self.project.get::<Server>(&port.device_id).await?.is_some() {
            let message = format!("the port {} is in use by the server {}; detach it", port.id, port.device_id);
            return Err(Failure::new(ErrorKind::Transient, message));
        }
        self.project.delete::<Port>(&port.id).await
    }
}

/// Names the field that Neutron has refused a port for. Its policy lets only a network's owner set some attributes, and
/// other credentials would not help.
fn blame(mut failure: Failure, template: &PortTemplate) -> Failure {
    if !failure.is("PolicyNotAuthorized") {
        return failure.in_field(&template.network.field);
    }
    let (field, advice) = match template.address_pairs.first() {
        Some(pair) if failure.message.contains("allowed_address_pairs") => {
            (&pair.field, "only the network's owner may set address pairs, and a CNI with an overlay needs none")
        }
        _ if failure.message.contains("create_port:") => {
            (&template.network.field, "only the network's owner may ask for such a port")
        }
        _ => return failure,
    };
    failure.kind = ErrorKind::BadClass;
    failure.context(advice).context(field)
}
