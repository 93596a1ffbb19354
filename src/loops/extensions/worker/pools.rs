//! Reads a Worker's pools, each with its user data.

use std::collections::HashSet;

use machinist::api::Invalid;
use machinist::api::extensions::{self as wire, Worker, WorkerSpec};
use machinist::api::openstack::unsupported;
use machinist::api::openstack::worker::WorkerStatus;

use crate::adapters::extensions::worker::Pool;
use crate::adapters::extensions::{ClusterConfig, Problem};
use crate::loops::extensions::pass::Pass;
use crate::loops::extensions::secrets;

pub async fn read<'a>(
    pass: &Pass<'_, Worker>,
    spec: &'a WorkerSpec,
    cluster: &'a ClusterConfig,
    before: &WorkerStatus,
) -> Result<Vec<Pool<'a>>, Problem> {
    if !cluster.context.cloud_profile.spec.machine_capabilities.is_empty() {
        let field = format!("Cluster {}: spec.cloudProfile.spec.machineCapabilities", pass.namespace());
        return Err(unsupported(field, "choosing by capabilities").into());
    }
    let mut pools = Vec::new();
    let mut names = HashSet::new();
    for (index, given) in spec.pools.iter().enumerate() {
        let field = format!("spec.pools[{index}]");
        if !names.insert(&given.name) {
            return Err(Invalid::new(format!("{field}.name"), format!("another pool is called {}", given.name)).into());
        }
        let user_data = user_data(pass, &field, given).await?;
        pools.push(Pool::read(field, given, user_data, cluster, pass.region(), &before.machine_images)?);
    }
    Ok(pools)
}

async fn user_data(pass: &Pass<'_, Worker>, pool_field: &str, pool: &wire::Pool) -> Result<Vec<u8>, Problem> {
    let field = format!("{pool_field}.userDataSecretRef");
    let Some(reference) = &pool.user_data_secret_ref else {
        let inline = pool.user_data.as_ref().ok_or_else(|| Invalid::new(field, "is required"))?;
        return Ok(inline.get().to_vec());
    };
    let secret = pass.sibling(reference.name.as_deref().unwrap_or_default());
    match secrets::read(pass, &field, &secret).await?.remove(&reference.key) {
        Some(data) if !data.is_empty() => Ok(data),
        _ => Err(Problem::missing(format!("{field}: Secret {secret} has nothing under the key {}", reference.key))),
    }
}
