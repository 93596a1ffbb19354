//! Finds and deletes a machine's servers, and interprets a server's fields.

use std::sync::LazyLock;

use http::Method;
use regex_lite::Regex;
use serde_json::json;

use super::take_over::LegacyTags;
use crate::api::gardener::names::GROUP;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::Server;
use crate::cloud::openstack::marks::ServerTag;
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::{Address, AddressType, ON_DEMAND, Owner, Placement, Vm, VmStatus};

/// The servers of one owner.
pub(super) struct Servers<'a> {
    pub project: &'a Project,
    pub owner: &'a Owner,
    /// Set in a take-over, where the owner also has the servers that machine-controller-manager created for it.
    pub legacy_tags: Option<LegacyTags>,
}

impl Servers<'_> {
    /// Lists the owner's servers, with the server to keep first: the `recorded` one, else the oldest. Servers that have
    /// failed or are being deleted come last.
    pub(super) async fn list(&self, recorded: &str) -> Result<Vec<Server>, Failure> {
        let mut servers = self.project.list::<Server>(&[ServerTag::of_owner(self.owner).filter()]).await?;
        servers.retain(|server| server.owner().as_ref() == Some(self.owner));
        servers.extend(self.list_legacy().await?);
        servers.sort_by_cached_key(|server| {
            (!server.is_viable(), server.id != recorded, server.created.clone(), server.id.clone())
        });
        Ok(servers)
    }

    pub(super) fn vm(&self, server: &Server) -> Vm {
        let vm = server.vm(&self.project.region, &self.owner.api_group);
        if self.owns(server) { Vm { owner: Some(self.owner.clone()), foreign: false, ..vm } } else { vm }
    }

    /// Returns whether the server is the owner's. Nova accepts no new marks on a server that is broken or busy, so a
    /// legacy server may never get ours.
    pub(super) fn owns(&self, server: &Server) -> bool {
        server.owner().as_ref() == Some(self.owner) || self.is_legacy(server)
    }

    /// Returns whether machine-controller-manager created the server for this owner, and it has no marks yet. The name
    /// must match: if a recorded ID were enough, a copy of the Machine could claim the server first.
    fn is_legacy(&self, server: &Server) -> bool {
        let has_same_name = server.name == self.owner.name && server.tenant_id == self.project.id;
        has_same_name && self.legacy_tags.as_ref().is_some_and(|tags| tags.matches(&server.metadata))
    }

    pub(super) async fn list_legacy(&self) -> Result<Vec<Server>, Failure> {
        if self.legacy_tags.is_none() {
            return Ok(Vec::new());
        }
        // Nova reads the name as a regular expression. The only special characters in a Machine's name are dots, which
        // also match themselves.
        let mut servers = self.project.list::<Server>(&[("name", &self.owner.name)]).await?;
        servers.retain(|server| self.is_legacy(server));
        Ok(servers)
    }

    /// Deletes the server with this `id`, and returns whether it is gone. Only "not found" is final, because a server
    /// that is being deleted may show any status.
    pub(super) async fn delete_by_id(&self, id: &str) -> Result<bool, Failure> {
        let Some(server) = self.project.get::<Server>(id).await? else { return Ok(true) };
        self.delete(&server).await?;
        Ok(false)
    }

    /// Deletes the server, or fails if it is not the owner's. Every deletion of a server goes through here.
    pub(super) async fn delete(&self, server: &Server) -> Result<(), Failure> {
        if !self.owns(server) {
            let message = format!("the server {} does not have this Machine's marks, and is left alone", server.id);
            return Err(Failure::new(ErrorKind::BadClass, message));
        }
        match (server.status.as_str(), server.state()) {
            // A cloud that keeps deleted servers for a while also keeps their ports and volumes.
            ("SOFT_DELETED", _) => {
                self.project.act::<Server>(Method::POST, &server.id, "action", json!({"forceDelete": null})).await
            }
            // After a minute the request is repeated: if the server's host has died, only that makes Nova finish.
            (_, VmStatus::Deleting) if server.updated.age_seconds() < 60 => Ok(()),
            _ => self.project.delete::<Server>(&server.id).await,
        }
    }
}

impl Server {
    pub(super) fn owner(&self) -> Option<Owner> {
        marks::from_metadata(&self.metadata)
    }

    pub(super) fn state(&self) -> VmStatus {
        if ["deleting", "soft-deleting"].contains(&self.task_state.as_str()) {
            return VmStatus::Deleting;
        }
        match self.status.as_str() {
            "DELETED" | "SOFT_DELETED" => VmStatus::Deleting,
            "BUILD" => VmStatus::Starting,
            "ERROR" => VmStatus::Failed,
            "SHUTOFF" | "SHELVED" | "SHELVED_OFFLOADED" | "SUSPENDED" | "PAUSED" => VmStatus::Stopped,
            // Pods may be running while a server reboots or migrates, and when Nova does not know its status.
            _ => VmStatus::Running,
        }
    }

    pub(super) fn is_viable(&self) -> bool {
        !matches!(self.state(), VmStatus::Failed | VmStatus::Deleting)
    }

    /// Returns why the server failed. The IDs of the server, its port and its volume are removed, so that the same
    /// cause gives the same message on each attempt.
    pub(super) fn fault(&self) -> String {
        static ID: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(" ?(req-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").expect("the pattern is valid")
        });
        let message = self.fault["message"].as_str().unwrap_or("Nova gives no reason");
        format!("the server failed: {}", ID.replace_all(message, "").trim())
    }

    /// Describes the server as a VM, with the form of provider ID that a Machine of the `api_group` records.
    pub(super) fn vm(&self, region: &str, api_group: &str) -> Vm {
        let addresses = self.addresses.values().flatten().map(|entry| {
            let kind = if entry.kind.as_deref() == Some("floating") {
                AddressType::ExternalIp
            } else {
                AddressType::InternalIp
            };
            Address { r#type: kind.into(), address: entry.addr.clone() }
        });
        let owner = self.owner();
        Vm {
            // machine-controller-manager compares whole provider IDs, and its IDs include the region.
            provider_id: if api_group == GROUP {
                format!("openstack:///{region}/{}", self.id)
            } else {
                format!("openstack:///{}", self.id)
            },
            node_name: owner.as_ref().map_or(&self.name, |owner| &owner.name).clone(),
            status: self.state().into(),
            message: if self.state() == VmStatus::Failed { self.fault() } else { String::new() },
            addresses: addresses.collect(),
            placement: Some(Placement {
                instance_type: self.flavor["original_name"].as_str().unwrap_or_default().into(),
                zone: self.zone.clone(),
                capacity_type: ON_DEMAND.into(),
                reservation_id: String::new(),
            }),
            // A server that boots from a volume names no image.
            image_id: self.image["id"].as_str().unwrap_or_default().into(),
            region: region.into(),
            age_seconds: self.created.age_seconds(),
            foreign: owner.is_none(),
            owner,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gardeners_provider_id_has_the_region() {
        let server: Server = serde_json::from_value(json!({"id": "1", "addresses": null, "created": 5})).unwrap();
        assert_eq!(server.vm("eu", GROUP).provider_id, "openstack:///eu/1");
        assert_eq!(server.vm("eu", "karpenter.sh").provider_id, "openstack:///1");
    }

    #[test]
    fn a_fault_reads_the_same_on_each_try() {
        let server_id = uuid::Uuid::new_v4();
        let port_id = uuid::Uuid::new_v4();
        let message = format!("Build of instance {server_id} aborted: port {port_id} failed");
        let server = json!({"id": server_id.to_string(), "fault": {"message": message}});
        assert_eq!(
            serde_json::from_value::<Server>(server).unwrap().fault(),
            "the server failed: Build of instance aborted: port failed"
        );
    }

    #[test]
    fn a_server_is_stopped_only_if_it_can_run_no_pod() {
        for (status, task, state) in [
            ("ACTIVE", None, VmStatus::Running),
            ("MIGRATING", Some("migrating"), VmStatus::Running),
            ("UNKNOWN", None, VmStatus::Running),
            ("SHUTOFF", None, VmStatus::Stopped),
            ("ERROR", None, VmStatus::Failed),
            ("ERROR", Some("deleting"), VmStatus::Deleting),
        ] {
            let server = json!({"id": "1", "status": status, "OS-EXT-STS:task_state": task});
            assert_eq!(serde_json::from_value::<Server>(server).unwrap().state(), state);
        }
    }
}
