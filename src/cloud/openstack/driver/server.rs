//! Finding a machine's servers, and what their fields mean.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::Estate;
use crate::api::gardener::names::GROUP;
use crate::cloud::openstack::api::resources::Server;
use crate::cloud::openstack::{Failure, marks};
use crate::cloud::protocol::{Address, AddressType, ON_DEMAND, Owner, Placement, Vm, VmStatus};

impl Estate<'_> {
    /// The one to keep comes first: the `recorded` one, else the oldest, unless it has failed or is going.
    pub(super) async fn servers(&self, recorded: &str) -> Result<Vec<Server>, Failure> {
        let mut servers = self.project.list::<Server>(&[("tags", &marks::owner_tag(self.owner))]).await?;
        servers.retain(|server| server.owner().as_ref() == Some(self.owner));
        servers.extend(self.inherited_servers().await?);
        servers.sort_by_cached_key(|server| {
            (!server.is_sound(), server.id != recorded, server.created.clone(), server.id.clone())
        });
        Ok(servers)
    }

    pub(super) fn vm(&self, server: &Server) -> Vm {
        let vm = server.vm(&self.project.region, &self.owner.api_group);
        if self.owns(server) { Vm { owner: Some(self.owner.clone()), foreign: false, ..vm } } else { vm }
    }
}

impl Server {
    pub(super) fn owner(&self) -> Option<Owner> {
        marks::from_metadata(&self.metadata)
    }

    pub(super) fn state(&self) -> VmStatus {
        match self.status.as_str() {
            _ if ["deleting", "soft-deleting"].contains(&self.task.as_str()) => VmStatus::Deleting,
            "DELETED" | "SOFT_DELETED" => VmStatus::Deleting,
            "BUILD" => VmStatus::Starting,
            "ERROR" => VmStatus::Failed,
            "SHUTOFF" | "SHELVED" | "SHELVED_OFFLOADED" | "SUSPENDED" | "PAUSED" => VmStatus::Stopped,
            // While it reboots or moves, and when Nova cannot tell, pods may be running.
            _ => VmStatus::Running,
        }
    }

    pub(super) fn is_sound(&self) -> bool {
        !matches!(self.state(), VmStatus::Failed | VmStatus::Deleting)
    }

    /// Without the IDs of the server, its port or its volume, so that the same cause reads the same on each try.
    pub(super) fn fault(&self) -> String {
        static ID: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(" ?(req-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").expect("the pattern is valid")
        });
        let said = self.fault["message"].as_str().unwrap_or("Nova gives no reason");
        format!("the server failed: {}", ID.replace_all(said, "").trim())
    }

    /// With the provider ID that a Machine of the `api_group` records.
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
            // machine-controller-manager compares whole strings, and has the region in them.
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
            }),
            region: region.into(),
            age_seconds: self.created.age_seconds(),
            foreign: owner.is_none(),
            owner,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_gardeners_provider_id_has_the_region() {
        let server: Server = serde_json::from_value(json!({"id": "1", "addresses": null, "created": 5})).unwrap();
        assert_eq!(server.vm("eu", GROUP).provider_id, "openstack:///eu/1");
        assert_eq!(server.vm("eu", "karpenter.sh").provider_id, "openstack:///1");
    }

    #[test]
    fn a_fault_reads_the_same_on_each_try() {
        let (one, other) = (uuid::Uuid::new_v4(), uuid::Uuid::new_v4());
        let server = json!({"id": one.to_string(), "fault": {"message": format!("Build of instance {one} aborted: port {other} failed")}});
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
