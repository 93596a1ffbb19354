//! The network and the nodes' subnet in it. Neither can be replaced, because servers may be running in them.

use serde_json::json;

use super::{NetworkSpec, Site, misconfigured};
use crate::api::openstack::infrastructure::field;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Network, Subnet};

/// Returns the network with this `id`. If `id` is empty, finds or creates our own network and corrects its drift.
pub(super) async fn ensure_network(site: &mut Site<'_>, id: &str) -> Result<Network, Failure> {
    if site.is_replaced::<Network>(id) && site.recorded::<Subnet>().is_some() {
        return Err(misconfigured("networks.id", "cannot change once the subnet exists"));
    }
    if !id.is_empty() {
        return site.use_given(id).await.map_err(|failure| failure.context(field("networks.id")));
    }
    let network = match site.existing::<Network>().await? {
        Some(network) => network,
        None => site.create(json!({})).await?,
    };
    // Where port security is off by default, the nodes' security group would have no effect. It is turned on
    // afterwards, since a cloud without that switch refuses a request that names it.
    let is_unsecured = site.is_managed(&network) && network.security_enabled == Some(false);
    let fields = vec![
        ("admin_state_up", json!(true), !network.admin_state_up),
        ("port_security_enabled", json!(true), is_unsecured),
    ];
    site.correct_drift(network, fields).await
}

/// Finds or creates the nodes' subnet, and corrects its drift.
pub(super) async fn ensure(site: &mut Site<'_>, network: &Network, spec: &NetworkSpec<'_>) -> Result<Subnet, Failure> {
    let networks = &spec.config.networks;
    let dns_servers = &spec.dns_servers(false);
    let Some(subnet) = site.existing::<Subnet>().await? else {
        let mut subnet = json!({"network_id": network.id, "ip_version": 4, "dns_nameservers": dns_servers});
        let mut source = field("networks.subnetPool");
        if let Some(pool) = &networks.subnet_pool {
            subnet["subnetpool_id"] = json!(pool.id);
            subnet["prefixlen"] = json!(pool.prefix_length);
        } else if let Some((field, range)) = networks.range() {
            subnet["cidr"] = json!(range);
            source = field;
        }
        return site.create(subnet).await.map_err(|failure| failure.in_field(&source));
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
    site.correct_drift(subnet, fields).await
}
