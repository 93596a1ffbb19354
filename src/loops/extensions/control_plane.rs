//! Writes and deletes the Secrets of a ControlPlane.

use machinist::api::Invalid;
use machinist::api::extensions::{ControlPlane, ControlPlaneSpec, NoDetails};
use machinist::api::openstack::given;
use machinist::api::openstack::infrastructure::field;
use machinist::cloud::openstack::{Cause, Project};

use super::pass::Pass;
use super::{Controller, Extension, Extensions, Outcome, access, secrets};
use crate::adapters::extensions::objects::SecretPurpose;
use crate::adapters::extensions::{Problem, control_plane};

impl Extension for ControlPlane {
    type Details = NoDetails;

    const LOOP_NAME: &'static str = "controlplane";
    const FINALIZER: &'static str = "extensions.gardener.cloud/controlplane";

    fn controller(extensions: &Extensions) -> &Controller<Self> {
        &extensions.control_planes
    }

    async fn reconcile(pass: &mut Pass<'_, Self>) -> Result<Outcome, Problem> {
        let spec = pass.spec.open::<ControlPlaneSpec>()?;
        let cluster = pass.cluster()?;
        let config = control_plane::read_config(&spec, &cluster)?;
        let infrastructure = access::infrastructure(pass, spec.infrastructure_provider_status.as_ref())?;
        let credentials = access::credentials(pass, &cluster.profile.keystone(pass.region())).await?;

        let desired = control_plane::secrets(&config, pass.region(), &cluster, &infrastructure, &credentials)?;
        if let Some(zone) = given(&config.zone) {
            let project = access::project(pass, credentials).await?;
            check_zone(&project, zone).await?;
        }

        for (name, data) in desired {
            secrets::write(pass, name, &data, SecretPurpose::CloudProvider).await?;
        }
        Ok(Outcome::Done { not_applied: cluster.profile.not_applied() })
    }

    async fn delete(pass: &mut Pass<'_, Self>) -> Result<Outcome, Problem> {
        let secrets = &pass.context.classes.secrets;
        for secret in pass.owned(secrets) {
            secrets.delete(&secret).await?;
        }
        Ok(Outcome::DONE)
    }
}

async fn check_zone(project: &Project, zone: &str) -> Result<(), Problem> {
    match project.check_zone(zone).await {
        Ok(()) => Ok(()),
        Err(failure) if failure.cause() == Cause::BadRequest => {
            Err(Invalid::new(field("zone"), failure.message).into())
        }
        Err(failure) => Err(failure.into()),
    }
}
