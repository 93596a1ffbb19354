//! One step towards a machine that owns nothing.

use http::Method;
use serde_json::json;

use super::Estate;
use super::state::State;
use crate::api::openstack::given;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::Service;
use crate::cloud::openstack::api::resources::Server;
use crate::cloud::protocol::VmStatus;

impl Estate<'_> {
    /// Whether nothing is left. Ports and volumes go only once no server can be using them.
    pub(super) async fn delete(&self, recorded: Option<&str>, state: &State) -> Result<bool, Failure> {
        if let Some(id) = recorded.or(given(&state.server))
            && !self.delete_by_id(id).await?
        {
            return Ok(false);
        }
        let servers = self.servers("").await?;
        for server in &servers {
            self.delete_server(server).await?;
        }
        if !servers.is_empty() {
            return Ok(false);
        }
        for port in self.own_ports().await? {
            self.delete_port(&port).await?;
        }
        if state.volume == Some(false) || !self.project.offers(Service::Cinder).await? {
            return Ok(true);
        }
        let volumes = self.own_volumes().await?;
        for volume in &volumes {
            self.delete_volume(volume).await?;
        }
        Ok(volumes.is_empty())
    }

    /// Whether it is gone. Only "not found" is final: a server that is going may show any status.
    pub(super) async fn delete_by_id(&self, id: &str) -> Result<bool, Failure> {
        match self.project.get::<Server>(id).await? {
            Some(server) => self.delete_server(&server).await.map(|()| false),
            None => Ok(true),
        }
    }

    /// Every deletion of a server comes through here.
    pub(super) async fn delete_server(&self, server: &Server) -> Result<(), Failure> {
        if !self.owns(server) {
            let message = format!("the server {} does not have this Machine's marks, and is left alone", server.id);
            return Err(Failure::new(ErrorKind::BadClass, message));
        }
        match (server.status.as_str(), server.state()) {
            // A cloud that keeps deleted servers for a while also keeps their ports and volumes.
            ("SOFT_DELETED", _) => {
                self.project.act::<Server>(Method::POST, &server.id, "action", json!({"forceDelete": null})).await
            }
            // If its host has died meanwhile, only another request makes Nova finish.
            (_, VmStatus::Deleting) if server.updated.age_seconds() < 60 => Ok(()),
            _ => self.project.delete::<Server>(&server.id).await,
        }
    }
}
