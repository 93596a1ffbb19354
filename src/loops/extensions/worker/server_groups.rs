//! Creates and deletes the Nova server groups of a Worker's pools.

use machinist::api::extensions::Worker;
use machinist::api::openstack::worker::{ServerGroupInUse, WorkerStatus};
use machinist::cloud::openstack::{Project, server_groups};

use crate::adapters::extensions::state::SERVER_GROUP_PREFIX;
use crate::adapters::extensions::worker::Pool;
use crate::adapters::extensions::{ClusterConfig, Problem};
use crate::loops::extensions::access;
use crate::loops::extensions::pass::Pass;

/// Finds or creates a group for each pool that asks for one, and stores the group's ID in the pool.
pub async fn ensure(
    pass: &mut Pass<'_, Worker>,
    pools: &mut [Pool<'_>],
    cluster: &ClusterConfig,
    before: &WorkerStatus,
) -> Result<Vec<ServerGroupInUse>, Problem> {
    if pools.iter().all(|pool| pool.policy().is_none()) {
        return Ok(Vec::new());
    }
    let credentials = access::credentials(pass, &cluster.profile.keystone(pass.region())).await?;
    let project = access::project(pass, credentials).await?;
    let mut state = pass.state();
    let prefix = match state.get(SERVER_GROUP_PREFIX) {
        Some(recorded) => recorded.to_owned(),
        None => server_groups::prefix(&cluster.context.shoot.metadata.uid, &pass.owner()),
    };
    state.set(SERVER_GROUP_PREFIX, &prefix);
    pass.set_state(&state);
    access::record_project(pass, &project, cluster).await?;

    let mut groups = Vec::new();
    for pool in pools {
        let Some(policy) = pool.policy() else { continue };
        let pool_name = pool.given.name.clone();
        let recorded = before.server_group_dependencies.iter().find(|group| group.pool_name == pool_name);
        let name = pool.server_group_name(&prefix, policy);
        let (id, name) = server_groups::ensure(&project, recorded.map(|group| &*group.id), &name, policy).await?;
        pool.server_group.clone_from(&id);
        groups.push(ServerGroupInUse { pool_name, id, name });
    }
    Ok(groups)
}

/// Deletes the Worker's groups that are empty and not `wanted`.
pub async fn prune(pass: &Pass<'_, Worker>, project: &Project, wanted: &[ServerGroupInUse]) -> Result<(), Problem> {
    if let Some(prefix) = pass.state().get(SERVER_GROUP_PREFIX) {
        let wanted: Vec<&str> = wanted.iter().map(|group| &*group.id).collect();
        server_groups::prune(project, prefix, &wanted).await?;
    }
    Ok(())
}
