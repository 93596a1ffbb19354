//! Finds what a reconcile builds on: the Infrastructure's status, the credentials and the OpenStack project.

use machinist::api::Invalid;
use machinist::api::extensions::Embedded;
use machinist::api::openstack::Typed;
use machinist::api::openstack::infrastructure::InfrastructureStatus;
use machinist::cloud::openstack::{Credentials, Project};
use machinist::cluster::Lookup;

use super::pass::Pass;
use super::{Extension, secrets};
use crate::adapters::extensions::{ClusterConfig, Problem, credentials_secret, state};

/// Returns the status that is `given` in the spec, or else the status of the namespace's only Infrastructure.
pub fn infrastructure<K: Extension>(
    pass: &Pass<'_, K>,
    given: Option<&Embedded>,
) -> Result<InfrastructureStatus, Problem> {
    const FIELD: &str = "spec.infrastructureProviderStatus";
    if given.is_some_and(|given| !given.0.is_empty()) {
        return Ok(InfrastructureStatus::decode(FIELD, given)?);
    }
    let all = pass.extensions.infrastructures.cache.find(&Lookup::InNamespace(pass.namespace().into()));
    let [infrastructure] = &all[..] else {
        let message = format!("{FIELD} is not set, and the namespace has {} Infrastructures", all.len());
        return Err(Problem::missing(message));
    };
    let name = infrastructure.name();
    let Some(status) = &infrastructure.status.provider_status else {
        return Err(Problem::missing(format!("the Infrastructure {name} is not ready yet")));
    };
    Ok(InfrastructureStatus::decode(&format!("Infrastructure {name}: status.providerStatus"), Some(status))?)
}

/// Reads the object's credentials. The `keystone` settings fill in the keys that the Secret lacks.
pub async fn credentials<K: Extension>(pass: &Pass<'_, K>, keystone: &[(&str, &str)]) -> Result<Credentials, Problem> {
    let secret = credentials_secret(&pass.object).ok_or_else(|| Invalid::new("spec.secretRef.name", "is required"))?;
    let mut data = secrets::read(pass, "spec.secretRef", &secret).await?;
    for &(key, value) in keystone {
        data.entry(key.into()).or_insert_with(|| value.into());
    }
    if !data.contains_key("authURL") && !Credentials::is_clouds_yaml(&data) {
        let region = pass.region();
        let message = format!("the Secret {secret} has no authURL, and the profile no keystoneURL for region {region}");
        return Err(Problem::misconfigured(message));
    }
    Credentials::read(&data).map_err(|invalid| Problem::misconfigured(format!("spec.secretRef: {invalid}")))
}

/// Logs in, and keeps the credentials from being deleted. If the state records a project and a region, no others are
/// accepted.
pub async fn project<K: Extension>(pass: &Pass<'_, K>, credentials: Credentials) -> Result<Project, Problem> {
    let recorded = pass.state();
    let region = recorded.get(state::REGION).unwrap_or(pass.region());
    if region != pass.region() && !pass.object.deleted {
        return Err(Invalid::new("spec.region", format!("cannot change: this lives in region {region}")).into());
    }
    secrets::hold_credentials(pass).await?;
    let project = pass.context.classes.drivers.openstack().project(credentials, region).await?;
    if let Some(expected) = recorded.get(state::PROJECT) {
        project.ensure_is(expected)?;
    }
    project.check_region().await.map_err(|failure| failure.context("spec.region"))?;
    Ok(project)
}

/// Stores where resources are about to be made, so that their absence from another project is never taken to mean that
/// they are gone.
pub async fn record_project<K: Extension>(
    pass: &mut Pass<'_, K>,
    project: &Project,
    cluster: &ClusterConfig,
) -> Result<(), Problem> {
    let mut recorded = pass.state();
    recorded.set(state::PROJECT, &project.id);
    recorded.set(state::REGION, &project.region);
    state::set_keystone(&mut recorded, &cluster.profile.keystone(&project.region));
    pass.set_state(&recorded);
    Ok(pass.write_status().await?)
}

/// Logs in for a deletion, which needs nothing of the spec but the Secret. Returns `None` if the Shoot is
/// force-deleted, since the cloud is then to be left as it is.
pub async fn project_to_clean<K: Extension>(pass: &Pass<'_, K>) -> Result<Option<Project>, Problem> {
    if pass.cluster_context().is_ok_and(|context| context.shoot.is_force_deleted()) {
        return Ok(None);
    }
    let recorded = pass.state();
    let cluster = pass.cluster();
    let keystone = match &cluster {
        Ok(cluster) => cluster.profile.keystone(recorded.get(state::REGION).unwrap_or(pass.region())),
        Err(_) => state::keystone(&recorded),
    };
    let credentials = credentials(pass, &keystone).await?;
    Ok(Some(project(pass, credentials).await?))
}
