//! The three IPv6 subnets of a dual-stack site. The nodes have addresses in one. The other two only reserve the ranges
//! of the pods and the Services.

use serde::Deserialize;
use serde_json::{Value, json};

use super::ownership::SiteResource;
use super::{NetworkSpec, Site, misconfigured};
use crate::api::openstack::given;
use crate::api::openstack::infrastructure::{Ipv6Config, NODES_IPV6, PODS, Part, SERVICES, field};
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Network, Resource, Subnet};
use crate::cloud::openstack::api::{Named, Service};

/// A subnet as one of several resources of a site, each of which has a key and a mark of its own.
pub(super) trait Ipv6Subnet: SiteResource + Into<Subnet> + AsRef<Subnet> {}

macro_rules! ipv6_subnets {
    ($($kind:ident at $key:literal named $suffix:literal,)*) => {$(
        #[derive(Deserialize)]
        #[serde(transparent)]
        pub(super) struct $kind(Subnet);

        impl Resource for $kind {
            const SERVICE: Service = Subnet::SERVICE;
            const PATH: &'static str = Subnet::PATH;
            const LISTING: &'static [&'static str] = Subnet::LISTING;
            const ONE: &'static str = Subnet::ONE;
            const MANY: &'static str = Subnet::MANY;
        }

        impl Named for $kind {
            const NOUN: &'static str = Subnet::NOUN;

            fn id(&self) -> &str { &self.0.id }
            fn name(&self) -> &str { &self.0.name }
        }

        impl SiteResource for $kind {
            const KEY: &'static str = $key;
            const SUFFIX: &'static str = $suffix;

            fn description(&self) -> &str { &self.0.description }
        }

        impl From<$kind> for Subnet {
            fn from(subnet: $kind) -> Self { subnet.0 }
        }

        impl AsRef<Subnet> for $kind {
            fn as_ref(&self) -> &Subnet { &self.0 }
        }

        impl Ipv6Subnet for $kind {}
    )*};
}

ipv6_subnets! {
    NodeSubnet at "SubnetIPv6" named "-ipv6",
    PodSubnet at "SubnetIPv6Pod" named "-ipv6-pod",
    ServiceSubnet at "SubnetIPv6Svc" named "-ipv6-svc",
}

/// Finds or creates the subnets. Returns the nodes' subnet, and the entries of all three in the status.
pub(super) async fn ensure_all(
    site: &mut Site<'_>,
    network: &Network,
    config: &Ipv6Config,
    spec: &NetworkSpec<'_>,
) -> Result<(Subnet, Vec<Part>), Failure> {
    let dns_servers = spec.dns_servers(true);
    let mut common = json!({"network_id": network.id, "ip_version": 6, "dns_nameservers": dns_servers});
    if let Some(pool) = given(&config.subnet_pool_id) {
        common["subnetpool_id"] = pool.into();
    }
    let mut for_nodes = common.clone();
    for_nodes["ipv6_ra_mode"] = "slaac".into();
    for_nodes["ipv6_address_mode"] = "slaac".into();
    let [nodes, pods, services] = config.ranges();
    let nodes = ensure::<NodeSubnet>(site, for_nodes, nodes, &dns_servers).await?;
    let pods = ensure::<PodSubnet>(site, common.clone(), pods, &dns_servers).await?;
    let services = ensure::<ServiceSubnet>(site, common, services, &dns_servers).await?;
    let parts = [(NODES_IPV6, &nodes), (PODS, &pods), (SERVICES, &services)].map(|(purpose, subnet)| Part {
        purpose: purpose.into(),
        id: subnet.id.clone(),
        cidr: subnet.cidr.clone(),
        ..Part::default()
    });
    Ok((nodes, parts.into()))
}

/// The `range` is empty if it comes from a subnet pool.
async fn ensure<T: Ipv6Subnet>(
    site: &mut Site<'_>,
    mut fields: Value,
    (range_field, range): (&str, &str),
    dns_servers: &[String],
) -> Result<Subnet, Failure> {
    let Some(found) = site.existing::<T>().await? else {
        if !range.is_empty() {
            fields["cidr"] = range.into();
        }
        let source = field(if range.is_empty() { "networks.ipv6.subnetPoolID" } else { range_field });
        return site.create::<T>(fields).await.map(Into::into).map_err(|failure| failure.in_field(&source));
    };
    let subnet = found.as_ref();
    if !range.is_empty() && range.parse::<ipnet::IpNet>().ok() != subnet.cidr.parse().ok() {
        return Err(misconfigured(range_field, format!("cannot change: the subnet has the range {}", subnet.cidr)));
    }
    let fields = vec![("dns_nameservers", json!(dns_servers), subnet.dns_nameservers != dns_servers)];
    site.correct_drift(found, fields).await.map(Into::into)
}
