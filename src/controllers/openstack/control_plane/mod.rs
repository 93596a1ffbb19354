//! ControlPlane: the Secrets that configure the cloud-controller-manager and the Cinder CSI driver.

mod config;

use machinist::api::Invalid;
use machinist::api::extensions::{ControlPlane, ControlPlaneSpec, NoDetails};
use machinist::api::openstack::control_plane::ControlPlaneConfig;
use machinist::api::openstack::infrastructure::field;
use machinist::api::openstack::{Typed, given};
use machinist::cloud::ErrorKind;
use machinist::cluster::kinds::SecretData;

use self::config::CloudConfig;
use super::pass::{Extension, Outcome, Pass};
use super::problem::Problem;
use super::{Extensions, Loop};

impl Extension for ControlPlane {
    type Details = NoDetails;

    const CONTROLLER: &'static str = "controlplane";
    const FINALIZER: &'static str = "extensions.gardener.cloud/controlplane";

    fn of(extensions: &Extensions) -> &Loop<Self> {
        &extensions.control_planes
    }

    async fn reconcile(pass: &mut Pass<Self>) -> Result<Outcome, Problem> {
        let (spec, setting) = (pass.spec.open::<ControlPlaneSpec>()?, pass.setting()?);
        let (profile, region) = (&setting.profile, pass.region());
        let config = ControlPlaneConfig::decode("spec.providerConfig", spec.common.provider_config.as_ref())?;
        config.validate(&profile.constraints, region)?;
        let infrastructure = pass.infrastructure(spec.infrastructure_provider_status.as_ref())?;
        let credentials = pass.credentials(&profile.keystone(region)).await?;
        let pool = profile.constraints.floating_pool(
            &infrastructure.networks.floating_pool.name,
            region,
            &credentials.domain.name,
        );
        let files = CloudConfig {
            credentials: &credentials,
            region,
            profile,
            provider: &config.load_balancer_provider,
            // Whether the pool is allowed is the Infrastructure's to say.
            classes: &config.classes(pool.unwrap_or_default())?,
            infrastructure: &infrastructure,
            routes: !setting.surroundings.shoot.has_overlay(),
        }
        .files()?;

        if let Some(zone) = given(&config.zone) {
            let checked = pass.project(credentials.clone()).await?.check_zone(zone).await;
            checked.map_err(|failure| match failure.kind {
                ErrorKind::BadClass => Invalid::new(field("zone"), failure.message).into(),
                _ => Problem::from(failure),
            })?;
        }
        for (name, file) in files {
            let mut data = SecretData::from([("cloudprovider.conf".into(), file.into())]);
            data.extend(
                given(&credentials.authority).map(|pem| (config::AUTHORITY_KEY.into(), format!("{pem}\n").into())),
            );
            data.extend(
                (name == config::MAIN).then(|| ("feature-gates".into(), config.feature_gates_argument().into())),
            );
            pass.put_secret(name, &data, false).await?;
        }
        Ok(Outcome::Done { not_applied: profile.not_applied() })
    }

    async fn delete(pass: &mut Pass<Self>) -> Result<Outcome, Problem> {
        for secret in pass.own_secrets() {
            pass.parent.context.classes.secrets.delete(&secret).await?;
        }
        Ok(Outcome::DONE)
    }
}
