//! The network and the nodes' subnet in it. Neither can be exchanged under running servers.

use serde_json::json;

use super::{Blueprint, Site, misconfigured};
use crate::api::openstack::infrastructure::field;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Network, Subnet};

impl Site<'_> {
    pub(super) async fn network(&mut self, id: &str) -> Result<Network, Failure> {
        if self.is_exchanged::<Network>(id) && self.recorded::<Subnet>().is_some() {
            return Err(misconfigured("networks.id", "cannot change once the subnet exists"));
        }
        if !id.is_empty() {
            return self.take(id).await.map_err(|failure| failure.context(field("networks.id")));
        }
        let Some(network) = self.existing::<Network>().await? else { return self.make(json!({})).await };
        let fields = vec![("admin_state_up", json!(true), !network.admin_state_up)];
        self.correct(network, fields).await
    }

    pub(super) async fn subnet(&mut self, network: &Network, blueprint: &Blueprint<'_>) -> Result<Subnet, Failure> {
        let (networks, dns_servers) = (&blueprint.config.networks, &blueprint.dns_servers);
        let Some(subnet) = self.existing::<Subnet>().await? else {
            let mut subnet = json!({"network_id": network.id, "ip_version": 4, "dns_nameservers": dns_servers});
            let mut source = field("networks.subnetPool");
            if let Some(pool) = &networks.subnet_pool {
                (subnet["subnetpool_id"], subnet["prefixlen"]) = (json!(pool.id), json!(pool.prefix_length));
            } else if let Some((field, range)) = networks.range() {
                (subnet["cidr"], source) = (json!(range), field);
            }
            return self.make(subnet).await.map_err(|failure| match failure.kind {
                ErrorKind::BadClass => failure.context(source),
                _ => failure,
            });
        };
        if subnet.network_id != network.id {
            return Err(misconfigured(
                "networks.id",
                format!("cannot change: the subnet is in network {}", subnet.network_id),
            ));
        }
        if let Some((field, _)) = networks.range().filter(|(_, range)| *range != subnet.cidr) {
            let problem = format!("cannot change: the subnet has the range {}", subnet.cidr);
            return Err(Failure::new(ErrorKind::BadClass, problem).context(field));
        }
        let fields = vec![
            ("dns_nameservers", json!(dns_servers), subnet.dns_nameservers != *dns_servers),
            ("enable_dhcp", json!(true), !subnet.enable_dhcp),
        ];
        self.correct(subnet, fields).await
    }
}
