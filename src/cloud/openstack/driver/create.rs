//! Creates a machine's server, one step for each call, until it is built and its ports are configured.

use super::MachineScope;
use super::builds::BuildTracker;
use super::resolve::Resolved;
use super::server_request;
use super::state::State;
use crate::api::Invalid;
use crate::api::openstack::given;
use crate::api::openstack::template::ServerTemplate;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::Server;
use crate::cloud::protocol::{Class, CreateRequest, ON_DEMAND, Vm, VmStatus};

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
        let template = apply_request(ServerTemplate::parse(&class.provider_spec)?, request)?;
        if let Some(announced) = state.announcing(&template, self.project) {
            self.resolve(template, class).await?;
            *state = announced;
            return Ok(None);
        }

        let mut servers = self.servers.list(&state.server).await?;
        if servers.is_empty() && !state.server.is_empty() {
            // A list silently omits the servers of a Nova cell that is down, whereas a GET of such a server fails.
            servers.extend(self.project.get::<Server>(&state.server).await?);
            servers.retain(|server| self.servers.owns(server));
        }
        let Some(first) = servers.first() else {
            let id = self.launch(&self.resolve(template, class).await?, &request.user_data, state).await?;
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
        if !self.ports.configure(first, &template).await? {
            state.fault = "the server failed: it has lost a port".into();
            state.server.clear();
            self.servers.delete(first).await?;
            return Ok(None);
        }
        state.fault.clear();
        state.server.clone_from(&first.id);
        Ok(Some(self.servers.vm(first)))
    }

    async fn resolve(&self, template: ServerTemplate, class: &Class) -> Result<Resolved, Failure> {
        if let Some(region) = template.region.given().filter(|region| region.value != self.project.region) {
            let problem =
                format!("this Machine was begun in region {}; delete it to get one elsewhere", self.project.region);
            return Err(Invalid::new(&region.field, problem).into());
        }
        Resolved::new(self.project, template, class).await
    }

    /// Asks Nova for a server and returns its ID, or returns `None` while a volume is not ready. Ports and floating IPs
    /// come first, since they are refused at once, whereas a volume may take minutes.
    async fn launch(
        &self,
        resolved: &Resolved,
        user_data: &[u8],
        state: &mut State,
    ) -> Result<Option<String>, Failure> {
        if let Some(zone) = resolved.zone.as_ref().filter(|zone| !zone.is_available()) {
            let message = format!("the availability zone {} has no host in service", zone.name);
            return Err(Failure::new(ErrorKind::Exhausted, message));
        }
        let ports = self.ports.ensure(&resolved.ports).await?;
        if state.floating_ip == Some(true) {
            self.floating_ips.ensure(&resolved.ports, &ports).await?;
        }
        let mut volumes = Vec::new();
        if !resolved.volumes.is_empty() {
            let Some(ready) = self.volumes.ensure(resolved, state).await? else { return Ok(None) };
            volumes = ready;
        }
        let body = server_request::body(resolved, self.owner, user_data, &ports, &volumes)?;
        Ok(Some(self.project.create_from::<Server>(body).await?.id))
    }
}

/// Validates the `request`, and returns the class's `template` with the flavor and the zone that the request asks for,
/// if any.
fn apply_request(mut template: ServerTemplate, request: &CreateRequest) -> Result<ServerTemplate, Invalid> {
    server_request::check_user_data(&request.user_data)?;
    let placement = request.placement.clone().unwrap_or_default();
    if given(&placement.capacity_type).is_some_and(|kind| kind != ON_DEMAND) {
        return Err(Invalid::new("capacity type", format!("OpenStack has only {ON_DEMAND}")));
    }
    if !placement.instance_type.is_empty() {
        template.flavor.value = placement.instance_type;
    }
    if !placement.zone.is_empty() {
        template.zone.value = placement.zone;
    }
    Ok(template)
}
