//! Deletes a machine's resources, one step for each call, until none is left.

use super::MachineScope;
use super::state::State;
use crate::api::openstack::given;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::Service;

impl MachineScope<'_> {
    /// Takes the next step, and returns whether nothing is left. Ports and volumes are deleted only once no server can
    /// be using them.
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
        for port in self.ports.list().await? {
            self.ports.delete(&port).await?;
        }
        if state.volume == Some(false) || !self.project.has_service(Service::Cinder).await? {
            return Ok(true);
        }
        let volumes = self.volumes.list().await?;
        for volume in &volumes {
            self.volumes.delete(volume).await?;
        }
        Ok(volumes.is_empty())
    }
}
