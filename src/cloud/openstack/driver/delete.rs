//! Deletes a machine's resources, one step for each call, until none is left.

use super::MachineScope;
use super::state::State;
use crate::api::openstack::given;
use crate::cloud::openstack::Failure;

impl MachineScope<'_> {
    /// Takes the next step, and returns whether nothing is left. The other resources are deleted only once no server
    /// can be using them.
    pub(super) async fn delete(&self, recorded: Option<&str>, state: &State) -> Result<bool, Failure> {
        if let Some(id) = recorded.or(given(&state.server))
            && !self.servers.delete_by_id(id).await?
        {
            return Ok(false);
        }
        let servers = self.servers.list("").await?;
        for server in &servers {
            self.servers.delete(server).await?;
        }
        if !servers.is_empty() {
            return Ok(false);
        }
        let ports = self.ports.list().await?;
        for address in list_if_made(state.floating_ip, self.floating_ips.list()).await? {
            self.floating_ips.delete(&address, &ports).await?;
        }
        for port in &ports {
            self.ports.delete(port).await?;
        }
        let volumes = list_if_made(state.volume, self.volumes.list()).await?;
        for volume in &volumes {
            self.volumes.delete(volume).await?;
        }
        Ok(volumes.is_empty())
    }
}

/// Lists a kind of resource that most machines have none of. Unless the machine is known to have some, a service that
/// is missing, down or closed to us does not hold up its deletion: the sweep finds what is left by its marks.
async fn list_if_made<T>(
    is_made: Option<bool>,
    list: impl Future<Output = Result<Vec<T>, Failure>>,
) -> Result<Vec<T>, Failure> {
    match is_made {
        Some(true) => list.await,
        Some(false) => Ok(Vec::new()),
        None => Ok(list.await.unwrap_or_default()),
    }
}
