//! Translates an Infrastructure into the spec of its network, and the network that was built into its status.

use std::net::IpAddr;

use ipnet::IpNet;
use machinist::api::Invalid;
use machinist::api::extensions::names::SECURITY_GROUP_RULES;
use machinist::api::extensions::{Bytes, InfrastructureSpec, Networking, Ranges, Status};
use machinist::api::openstack::infrastructure::{
    InfrastructureConfig, InfrastructureState, InfrastructureStatus, NODES_IPV6, PODS, Part, SERVICES, field,
};
use machinist::api::openstack::rules::Rule;
use machinist::api::openstack::{Pattern, Typed, given};
use machinist::cloud::openstack::network::NetworkSpec;
use machinist::cluster::Meta;

use super::ClusterConfig;
use super::state::FLOATING_POOL_NAME;

/// An Infrastructure's spec, validated as far as that is possible without credentials.
pub struct DesiredNetwork<'a> {
    pub config: InfrastructureConfig,
    spec: &'a InfrastructureSpec,
    cluster: &'a ClusterConfig,
    rules: Vec<Rule>,
    public_key: &'a str,
}

impl<'a> DesiredNetwork<'a> {
    pub fn read(object: &Meta, spec: &'a InfrastructureSpec, cluster: &'a ClusterConfig) -> Result<Self, Invalid> {
        let config = InfrastructureConfig::decode("spec.providerConfig", spec.common.provider_config.as_ref())?;
        config.validate(cluster.context.shoot.spec.networking.nodes.as_deref())?;
        let is_dual_stack = config.networks.ipv6.is_some();
        if !is_dual_stack && cluster.context.shoot.has_ip_family("IPv6") {
            return Err(Invalid::new(field("networks.ipv6"), "is required, since the Shoot's ipFamilies has IPv6"));
        }
        let rules = Rule::all(is_dual_stack, object.annotation(SECURITY_GROUP_RULES).unwrap_or_default())?;
        let public_key = public_key(spec.ssh_public_key.as_ref())?;
        Ok(Self { config, spec, cluster, rules, public_key })
    }

    /// Checks that the profile offers the floating pool to this Keystone `domain`, and returns the pattern for the
    /// pool's subnets in which the router may get its address.
    pub fn gateway_subnets(&self, domain: &str, state: &InfrastructureState) -> Result<Option<Pattern>, Invalid> {
        let name = &self.config.floating_pool_name;
        let pool = match self.cluster.profile.constraints.floating_pool(name, &self.spec.common.region, domain) {
            Ok(pool) => pool,
            // A pool that has left the profile stays usable where it is in use.
            Err(_) if state.get(FLOATING_POOL_NAME) == Some(name) => None,
            Err(problem) => return Err(Invalid::new(field("floatingPoolName"), problem)),
        };
        let default = pool.and_then(|pool| given(&pool.default_floating_subnet));
        let pattern = given(&self.config.floating_pool_subnet_name).or(default);
        pattern.map(str::parse).transpose().map_err(|problem| Invalid::new(field("floatingPoolSubnetName"), problem))
    }

    pub fn network_spec(&self, floating_pool: Part, gateway_subnets: Option<Pattern>) -> NetworkSpec<'_> {
        let profile = &self.cluster.profile;

        NetworkSpec {
            config: &self.config,
            floating_pool,
            gateway_subnets,
            snat: profile.use_snat,
            dns_servers: profile.dns_servers.clone(),
            rules: self.rules.clone(),
            public_key: self.public_key,
        }
    }
}

/// Describes the network that was `built` in the Infrastructure's `status`.
pub fn report(status: &mut Status<Ranges>, built: &InfrastructureStatus, cluster: &ClusterConfig) {
    let addresses = built.networks.router.external_fixed_ips.iter().filter_map(|text| text.parse::<IpAddr>().ok());
    status.details.egress_cidrs = Some(addresses.map(|address| IpNet::from(address).to_string()).collect());

    let networking = &cluster.context.shoot.spec.networking;
    let nodes = networking.nodes.clone().or(built.nodes_subnet().map(|subnet| subnet.cidr.clone()));
    let ipv6 = |purpose| built.range(purpose).map(String::from);
    status.details.networking = Some(Networking {
        nodes: nodes.into_iter().chain(ipv6(NODES_IPV6)).collect(),
        pods: networking.pods.iter().cloned().chain(ipv6(PODS)).collect(),
        services: networking.services.iter().cloned().chain(built.range(SERVICES).and_then(service_range)).collect(),
    });
    status.provider_status = Some(built.encode());
}

/// Returns the start of the Services' IPv6 `subnet`, since an API server takes no range as large as a /64.
fn service_range(subnet: &str) -> Option<String> {
    const PREFIX_LENGTH: u8 = 112;
    let subnet: IpNet = subnet.parse().ok()?;
    Some(IpNet::new(subnet.addr(), subnet.prefix_len().max(PREFIX_LENGTH)).ok()?.to_string())
}

/// Returns the SSH key as one line of text, which is empty if the spec has no key.
fn public_key(given: Option<&Bytes>) -> Result<&str, Invalid> {
    let text = str::from_utf8(given.map_or(&[], Bytes::get)).map(|text| text.trim_start_matches('\u{feff}').trim());
    match text {
        Ok(text) if !text.contains(['\n', '\r', '\0']) => Ok(text),
        _ => Err(Invalid::new("spec.sshPublicKey", "must be one public key, as in id_ed25519.pub, in base64")),
    }
}
