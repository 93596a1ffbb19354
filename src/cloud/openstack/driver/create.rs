//! One step towards a server that is built and connected.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::Estate;
use super::boots::Boots;
use super::recipe::Recipe;
use super::state::State;
use crate::api::Invalid;
use crate::api::openstack::class::{ServerSpec, field};
use crate::api::openstack::given;
use crate::cloud::openstack::api::resources::Server;
use crate::cloud::openstack::{Failure, marks};
use crate::cloud::protocol::{Class, CreateRequest, ON_DEMAND, Vm, VmStatus};

/// Nova's limit of 65,535 characters, before base64.
const LONGEST_USER_DATA: usize = 49_149;

/// A server that has been building for longer is not failing as the last one did, and its timeout has to run.
const FAULT_STANDS_SECONDS: u64 = 60;

impl Estate<'_> {
    /// `None` while there is more to do. What must outlive the call is put into the `state`.
    pub(super) async fn create(
        &self,
        request: &CreateRequest,
        class: &Class,
        state: &mut State,
        boots: &Boots,
    ) -> Result<Option<Vm>, Failure> {
        if !state.server.is_empty() && boots.is_building(self, &state.server).await? {
            return Ok(None);
        }
        let spec = placed(ServerSpec::parse(&class.provider_spec)?, request)?;
        if state.project.is_empty() || (spec.has_own_volume() && state.volume == Some(false)) {
            let volume = Some(spec.has_own_volume());
            self.recipe(spec, class).await?;
            *state = State { volume, server: state.server.clone(), ..State::found_in(self.project) };
            return Ok(None);
        }

        let mut servers = self.servers(&state.server).await?;
        if servers.is_empty() && !state.server.is_empty() {
            // A list leaves out the servers of a cell that is down. Asking for one of them fails instead.
            servers.extend(self.project.get::<Server>(&state.server).await?);
            servers.retain(|server| self.owns(server));
        }
        let Some(first) = servers.first() else {
            let id = self.launch(&self.recipe(spec, class).await?, &request.user_data, state).await?;
            if let Some(id) = id.filter(|_| state.fault.is_empty()) {
                boots.note(self, &id).await;
                state.server = id;
            }
            return Ok(None);
        };

        // A failed server counts against the quota, and a second one may take the first one's port as it goes.
        if !first.is_sound() || servers.len() > 1 {
            if first.state() == VmStatus::Failed {
                // A list leaves out the fault of a server that never reached a host.
                let fault = self.project.get::<Server>(&first.id).await?.as_ref().unwrap_or(first).fault();
                (state.fault, state.server) = (fault, String::new());
            }
            for server in &servers[usize::from(first.is_sound())..] {
                self.delete_server(server).await?;
            }
            return Ok(None);
        }
        if first.state() == VmStatus::Starting {
            if state.fault.is_empty() || first.created.age_seconds() > FAULT_STANDS_SECONDS {
                boots.note(self, &first.id).await;
                (state.fault, state.server) = (String::new(), first.id.clone());
            }
            return Ok(None);
        }
        if !self.connect(first, &spec).await? {
            (state.fault, state.server) = ("the server failed: it has no port".into(), String::new());
            return self.delete_server(first).await.map(|()| None);
        }
        (state.fault, state.server) = (String::new(), first.id.clone());
        Ok(Some(self.vm(first)))
    }

    async fn recipe(&self, spec: ServerSpec, class: &Class) -> Result<Recipe, Failure> {
        if spec.region != self.project.region {
            let problem =
                format!("this Machine was begun in region {}; delete it to get one elsewhere", self.project.region);
            return Err(Invalid::new(field("region"), problem).into());
        }
        Recipe::resolve(self.project, spec, class).await
    }

    /// The new server's ID, or `None` while its volume is not ready.
    async fn launch(&self, recipe: &Recipe, user_data: &[u8], state: &mut State) -> Result<Option<String>, Failure> {
        let spec = &recipe.spec;
        let mut server = json!({
            "name": self.owner.name,
            "flavorRef": recipe.flavor.id,
            "availability_zone": spec.availability_zone,
            "config_drive": spec.use_config_drive,
            "metadata": self.metadata(spec),
            "tags": [marks::installation_tag(&self.owner.installation), marks::owner_tag(self.owner)],
        });
        let mut disk =
            json!({"boot_index": 0, "destination_type": "volume", "delete_on_termination": !spec.has_own_volume()});
        if spec.has_own_volume() {
            let Some(volume) = self.root_volume(recipe, state).await? else { return Ok(None) };
            (disk["source_type"], disk["uuid"]) = ("volume".into(), volume.into());
        } else {
            (disk["source_type"], disk["uuid"]) = ("image".into(), recipe.image.id.as_str().into());
            disk["volume_size"] = spec.root_disk_size.into();
        }
        if spec.root_disk_size > 0 {
            server["block_device_mapping_v2"] = json!([disk]);
        } else {
            server["imageRef"] = recipe.image.id.as_str().into();
        }
        if spec.subnets().is_empty() {
            server["networks"] = recipe.networks.iter().map(|id| json!({"uuid": id})).collect();
            server["security_groups"] = recipe.security_groups.iter().map(|id| json!({"name": id})).collect();
        } else {
            server["networks"] = json!([{"port": self.own_port(recipe).await?}]);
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

    /// The class's tags, with the owner's marks beside them.
    pub(super) fn metadata(&self, spec: &ServerSpec) -> Value {
        spec.tags.clone().into_iter().chain(marks::metadata(self.owner)).collect()
    }
}

/// The class's spec, with what the request chooses instead.
fn placed(mut spec: ServerSpec, request: &CreateRequest) -> Result<ServerSpec, Invalid> {
    if request.user_data.len() > LONGEST_USER_DATA {
        let problem = format!("has {} bytes, and Nova takes {LONGEST_USER_DATA}", request.user_data.len());
        return Err(Invalid::new("the Secret's userData", problem));
    }
    let placement = request.placement.clone().unwrap_or_default();
    if given(&placement.capacity_type).is_some_and(|kind| kind != ON_DEMAND) {
        return Err(Invalid::new("capacity type", format!("OpenStack has only {ON_DEMAND}")));
    }
    for (own, chosen) in
        [(&mut spec.flavor_name, placement.instance_type), (&mut spec.availability_zone, placement.zone)]
    {
        if !chosen.is_empty() {
            *own = chosen;
        }
    }
    Ok(spec)
}
