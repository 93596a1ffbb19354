//! Reads Gardener's Cluster, which carries the Shoot and the cloud profile for one namespace.

use std::sync::Arc;

use machinist::api::Invalid;
use machinist::api::extensions::ClusterContext;
use machinist::api::openstack::profile::{self, CloudProfileConfig};
use machinist::api::openstack::{Typed, unsupported};
use machinist::cluster::kinds::Description;

use super::Problem;

/// The content of a Cluster that this provider can serve, with the profile's OpenStack settings decoded.
pub struct ClusterConfig {
    pub context: Arc<ClusterContext>,
    pub profile: CloudProfileConfig,
}

impl ClusterConfig {
    pub fn read(namespace: &str, context: Arc<ClusterContext>) -> Result<Self, Problem> {
        if context.shoot.has_ip_family("IPv6") && !context.shoot.has_ip_family("IPv4") {
            let invalid = unsupported("spec.shoot.spec.networking.ipFamilies", "IPv6 without IPv4");
            return Err(invalid_cluster(namespace, &invalid));
        }
        let given = context.cloud_profile.spec.provider_config.as_ref();
        let profile = CloudProfileConfig::decode(profile::FIELD, given)
            .map_err(|invalid| invalid_cluster(namespace, &invalid))?;
        Ok(Self { context, profile })
    }
}

/// Returns the Shoot and the CloudProfile in the `cluster` that is named after the `namespace`.
pub fn cluster_context(namespace: &str, cluster: Option<&Description>) -> Result<Arc<ClusterContext>, Problem> {
    let Some(cluster) = cluster else {
        let message = format!("there is no Cluster named {namespace}, like the namespace, to carry the profile");
        return Err(Problem::missing(message));
    };
    cluster.context.clone().map_err(|invalid| invalid_cluster(namespace, &invalid))
}

fn invalid_cluster(name: &str, invalid: &Invalid) -> Problem {
    Problem::misconfigured(format!("Cluster {name}: {invalid}"))
}
