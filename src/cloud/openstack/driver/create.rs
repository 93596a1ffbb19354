//! Creates a machine's server, one step for each call, until it is built and its ports are configured.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::MachineScope;
use super::builds::BuildTracker;
use super::resolve::ResolvedSpec;
use super::state::State;
use crate::api::Invalid;
use crate::api::openstack::class::{ServerSpec, field};
use crate::api::openstack::given;
use crate::cloud::openstack::api::resources::Server;
use crate::cloud::openstack::{Failure, marks};
use crate::cloud::protocol::{Class, CreateRequest, ON_DEMAND, Owner, Vm, VmStatus};

/// The most bytes of user data that fit Nova's limit of 65,535 characters once they are in base64.
const MAX_USER_DATA_LENGTH: usize = 49_149;

/// How long the last server's fault is still reported while its replacement builds. A server that builds for longer is
/// not failing in the same way, and its own timeout has to run.
const FAULT_RETENTION_SECONDS: u64 = 60;

impl MachineScope<'_> {
    /// Takes the next step, and returns the VM once it is complete, or `None` while there is more to do. Whatever the
    /// next call needs to know is put into the `state`.
    pub(super) async fn create(
        &self,
        request: &CreateRequest,
        class: &Class,
        state: &mut State,
        builds: &BuildTracker,
    ) -> Result<Option<Vm>, Failure> {
        if !state.server.is_empty() && builds.is_building(self, &state.server).await? {
            return Ok(None);
        }
        let spec = apply_request(ServerSpec::parse(&class.provider_spec)?, request)?;
        if state.project.is_empty() || (spec.has_own_volume() && state.volume == Some(false)) {
            let volume = Some(spec.has_own_volume());
            self.resolve(spec, class).await?;
            *state = State { volume, server: state.server.clone(), ..State::found_in(self.project) };
            return Ok(None);
        }

        let mut servers = self.servers.list(&state.server).await?;
        if servers.is_empty() && !state.server.is_empty() {
            // A list silently omits the servers of a Nova cell that is down, whereas a GET of such a server fails.
            servers.extend(self.project.get::<Server>(&state.server).await?);
            servers.retain(|server| self.servers.owns(server));
        }
        let Some(first) = servers.first() else {
            let id = self.launch(&self.resolve(spec, class).await?, &request.user_data, state).await?;
            if let Some(id) = id
                && state.fault.is_empty()
            {
                builds.track(self, &id).await;
                state.server = id;
            }
            return Ok(None);
        };

        // Delete failed and duplicate servers first. A failed server counts against the quota, and deleting a duplicate
        // may take the port of the server that stays.
        if !first.is_viable() || servers.len() > 1 {
            if first.state() == VmStatus::Failed {
                // A list leaves out the fault of a server that never reached a host.
                let fault = self.project.get::<Server>(&first.id).await?.as_ref().unwrap_or(first).fault();
                state.fault = fault;
                state.server.clear();
            }
            for server in &servers[usize::from(first.is_viable())..] {
                self.servers.delete(server).await?;
            }
            return Ok(None);
        }
        if first.state() == VmStatus::Starting {
            if state.fault.is_empty() || first.created.age_seconds() > FAULT_RETENTION_SECONDS {
                builds.track(self, &first.id).await;
                state.fault.clear();
                state.server.clone_from(&first.id);
            }
            return Ok(None);
        }
        if !self.ports.configure(first, &spec).await? {
            state.fault = "the server failed: it has no port".into();
            state.server.clear();
            self.servers.delete(first).await?;
            return Ok(None);
        }
        state.fault.clear();
        state.server.clone_from(&first.id);
        Ok(Some(self.servers.vm(first)))
    }

    async fn resolve(&self, spec: ServerSpec, class: &Class) -> Result<ResolvedSpec, Failure> {
        if spec.region != self.project.region {
            let problem =
                format!("this Machine was begun in region {}; delete it to get one elsewhere", self.project.region);
            return Err(Invalid::new(field("region"), problem).into());
        }
        ResolvedSpec::resolve(self.project, spec, class).await
    }

    /// Asks Nova for a server and returns its ID, or returns `None` while the root volume is not ready.
    async fn launch(
        &self,
        resolved: &ResolvedSpec,
        user_data: &[u8],
        state: &mut State,
    ) -> Result<Option<String>, Failure> {
        let spec = &resolved.spec;
        let mut server = json!({
            "name": self.owner.name,
            "flavorRef": resolved.flavor.id,
            "availability_zone": spec.availability_zone,
            "config_drive": spec.use_config_drive,
            "metadata": metadata(spec, self.owner),
            "tags": [marks::installation_tag(&self.owner.installation), marks::owner_tag(self.owner)],
        });
        let mut disk =
            json!({"boot_index": 0, "destination_type": "volume", "delete_on_termination": !spec.has_own_volume()});
        if spec.has_own_volume() {
            let Some(volume) = self.volumes.ensure_root(resolved, state).await? else { return Ok(None) };
            disk["source_type"] = "volume".into();
            disk["uuid"] = volume.into();
        } else {
            disk["source_type"] = "image".into();
            disk["uuid"] = resolved.image.id.as_str().into();
            disk["volume_size"] = spec.root_disk_size.into();
        }
        if spec.root_disk_size > 0 {
            server["block_device_mapping_v2"] = json!([disk]);
        } else {
            server["imageRef"] = resolved.image.id.as_str().into();
        }
        if spec.subnets().is_empty() {
            server["networks"] = resolved.networks.iter().map(|id| json!({"uuid": id})).collect();
            server["security_groups"] = resolved.security_groups.iter().map(|id| json!({"name": id})).collect();
        } else {
            server["networks"] = json!([{"port": self.ports.ensure(resolved).await?}]);
        }
        for (key, value) in [("key_name", spec.key_name.clone()), ("user_data", STANDARD.encode(user_data))] {
            if !value.is_empty() {
                server[key] = value.into();
            }
        }
        let mut body = json!({"server": server});
        if let Some(group) = given(&spec.server_group_id) {
            body["os:scheduler_hints"] = json!({"group": group});
        }
        Ok(Some(self.project.create_from::<Server>(body).await?.id))
    }
}

/// Returns the metadata for a new server or volume: the class's tags and the owner's marks.
pub(super) fn metadata(spec: &ServerSpec, owner: &Owner) -> Value {
    spec.tags.clone().into_iter().chain(marks::metadata(owner)).collect()
}

/// Validates the `request`, and returns the class's `spec` with the flavor and the zone that the request asks for, if
/// any.
fn apply_request(mut spec: ServerSpec, request: &CreateRequest) -> Result<ServerSpec, Invalid> {
    if request.user_data.len() > MAX_USER_DATA_LENGTH {
        let problem = format!("has {} bytes, and Nova takes {MAX_USER_DATA_LENGTH}", request.user_data.len());
        return Err(Invalid::new("the Secret's userData", problem));
    }
    let placement = request.placement.clone().unwrap_or_default();
    if given(&placement.capacity_type).is_some_and(|kind| kind != ON_DEMAND) {
        return Err(Invalid::new("capacity type", format!("OpenStack has only {ON_DEMAND}")));
    }
    if !placement.instance_type.is_empty() {
        spec.flavor_name = placement.instance_type;
    }
    if !placement.zone.is_empty() {
        spec.availability_zone = placement.zone;
    }
    Ok(spec)
}
