//! Translates a ControlPlane into the Secrets that configure the cloud-controller-manager and the Cinder CSI driver.

mod config;

use machinist::api::Invalid;
use machinist::api::extensions::ControlPlaneSpec;
use machinist::api::openstack::control_plane::ControlPlaneConfig;
use machinist::api::openstack::infrastructure::InfrastructureStatus;
use machinist::api::openstack::{Typed, given};
use machinist::cloud::openstack::Credentials;
use machinist::cluster::kinds::SecretData;

use self::config::CloudConfig;
use super::ClusterConfig;

/// Decodes the `providerConfig`, and validates it against the profile.
pub fn read_config(spec: &ControlPlaneSpec, cluster: &ClusterConfig) -> Result<ControlPlaneConfig, Invalid> {
    let config = ControlPlaneConfig::decode("spec.providerConfig", spec.common.provider_config.as_ref())?;
    config.validate(&cluster.profile.constraints, &spec.common.region)?;
    Ok(config)
}

/// Returns the name and the data of each Secret.
pub fn secrets(
    config: &ControlPlaneConfig,
    region: &str,
    cluster: &ClusterConfig,
    infrastructure: &InfrastructureStatus,
    credentials: &Credentials,
) -> Result<Vec<(&'static str, SecretData)>, Invalid> {
    let pool_name = &infrastructure.networks.floating_pool.name;
    // A pool that the profile does not allow is no error here, since the Infrastructure reports that.
    let pool =
        cluster.profile.constraints.floating_pool(pool_name, region, &credentials.domain.name).unwrap_or_default();
    let cloud_config = CloudConfig {
        credentials,
        region,
        profile: &cluster.profile,
        provider: &config.load_balancer_provider,
        classes: &config.classes(pool)?,
        infrastructure,
        routes: !cluster.context.shoot.has_overlay(),
    };

    let mut secrets = Vec::new();
    for (name, file) in cloud_config.files()? {
        let mut data = SecretData::from([("cloudprovider.conf".into(), file.into())]);
        if let Some(pem) = given(&credentials.authority) {
            data.insert(config::AUTHORITY_KEY.into(), format!("{pem}\n").into());
        }
        if name == config::MAIN {
            data.insert("feature-gates".into(), config.feature_gates_argument().into());
        }
        secrets.push((name, data));
    }
    Ok(secrets)
}
