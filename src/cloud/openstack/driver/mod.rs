//! The driver for `provider: OpenStack`.

mod builds;
mod create;
mod delete;
mod flavors;
mod floating_ip;
pub(super) mod image;
mod list;
mod port;
mod quota;
pub(super) mod resolve;
mod server;
mod server_request;
mod state;
mod take_over;
mod volume;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use self::builds::BuildTracker;
use self::floating_ip::FloatingIps;
use self::port::Ports;
use self::resolve::Resolved;
use self::server::Servers;
pub use self::server_request::NODE_IPS;
use self::state::State;
use self::take_over::LegacyTags;
use self::volume::Volumes;
use super::api::resources::Server;
use super::api::{Credentials, Failure, Project};
use super::{OpenStack, marks};
use crate::api::gardener::names::GROUP;
use crate::api::openstack::template::ServerTemplate;
use crate::cloud::protocol::{
    CheckRequest, CheckResponse, Class, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest,
    GetResponse, InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, Owner,
};
use crate::cloud::{Driver, Error, ErrorKind};
use crate::cluster::{Locks, vm_id};

/// How long `create` and `delete` wait for a permit before they answer "in progress".
const PERMIT_TIMEOUT: Duration = Duration::from_secs(15);

/// The in-memory state that all calls of the driver share.
#[derive(Default)]
pub struct SharedState {
    /// A lock for each owner, keyed by its description, so that only one call at a time changes a machine's resources.
    owner_locks: Locks<String>,
    builds: BuildTracker,
}

/// The OpenStack resources of one machine. `create.rs` and `delete.rs` decide in which order they are changed.
struct MachineScope<'a> {
    project: &'a Project,
    owner: &'a Owner,
    servers: Servers<'a>,
    ports: Ports<'a>,
    floating_ips: FloatingIps<'a>,
    volumes: Volumes<'a>,
}

impl<'a> MachineScope<'a> {
    fn new(project: &'a Project, owner: &'a Owner, class: &Class) -> Self {
        let legacy_tags = if owner.api_group == GROUP { LegacyTags::of(class) } else { None };
        Self {
            project,
            owner,
            servers: Servers { project, owner, legacy_tags },
            ports: Ports { project, owner },
            floating_ips: FloatingIps { project, owner },
            volumes: Volumes { project, owner },
        }
    }
}

impl OpenStack {
    /// Returns the project in the region that the `state` records, or else in the class's region. Once the `state`
    /// records a project, nothing in the class but its credentials has to be valid.
    async fn project_of(&self, class: &Class, state: &State) -> Result<Project, Failure> {
        let credentials = Credentials::read(&class.secret_data)?;
        if state.project.is_empty() {
            let region = ServerTemplate::parse(&class.provider_spec)?.region;
            let project = self.project(credentials, &region.value).await;
            return project
                .map_err(|failure| if failure.is_login() { failure } else { failure.in_field(&region.field) });
        }
        let project = self.project(credentials, &state.region).await?;
        project.ensure_is(&state.project)?;
        Ok(project)
    }

    async fn resolve_class(&self, class: &Class) -> Result<(Project, Resolved), Failure> {
        let template = ServerTemplate::parse(&class.provider_spec)?;
        let project = self.project_of(class, &State::default()).await?;
        Resolved::new(&project, template, class).await.map(|resolved| (project, resolved))
    }
}

fn required<T>(field: Option<T>) -> Result<T, Error> {
    field.ok_or_else(|| ErrorKind::BadClass.because("the request is incomplete"))
}

/// Returns the server's UUID from a provider ID, or `None` if the provider ID is empty.
fn server_id(provider_id: &str) -> Result<Option<&str>, Error> {
    if provider_id.is_empty() {
        return Ok(None);
    }
    match vm_id(provider_id) {
        id if uuid::Uuid::try_parse(id).is_ok() => Ok(Some(id)),
        _ => Err(ErrorKind::BadClass.because(format!("the provider ID {provider_id} does not end in a server's UUID"))),
    }
}

#[async_trait::async_trait]
impl Driver for OpenStack {
    fn public_keys(&self) -> &'static [&'static str] {
        &Credentials::PUBLIC_KEYS
    }

    fn check_timeout(&self) -> Duration {
        // A request that times out is not cached, so with a short timeout one slow request would fail every check.
        Duration::from_secs(45)
    }

    fn listing_scope(&self, class: &Class) -> Option<u64> {
        let region = ServerTemplate::parse(&class.provider_spec).ok()?.region.value;
        let legacy = LegacyTags::of(class).map(|tags| (tags, &class.namespace));
        let scope = (Credentials::read(&class.secret_data).ok()?, region, legacy);
        Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(scope))
    }

    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error> {
        let class = required(request.class)?;
        // A class that refers to resources by name may also be valid in another project, and a rollout would then move
        // the pool there.
        let project = self.project_of(&class, &State::default()).await?;
        let peers = request.peer_states.iter().map(|state| State::read(state));
        for peer in peers.filter(|peer| peer.region == project.region) {
            project.ensure_is(&peer.project)?;
        }
        self.resolve_class(&class).await?;
        Ok(CheckResponse {})
    }

    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error> {
        let class = required(request.class.as_ref())?;
        let owner = required(request.owner.as_ref())?;
        let _owner_lock = self.shared.owner_locks.lock(&marks::description(owner)).await;
        let before = State::read(&request.state);
        let project = self.project_of(class, &before).await?;
        let mut state = before.clone();
        let vm = match tokio::time::timeout(PERMIT_TIMEOUT, project.acquire_permit()).await {
            Ok(_permit) => {
                let scope = MachineScope::new(&project, owner, class);
                if state.project.is_empty() {
                    take_over::add_marks(&scope).await?;
                }
                scope.create(&request, class, &mut state, &self.shared.builds).await?
            }
            Err(_) => None,
        };
        // The last failure is reported while the next attempt is under way, so that the manager backs off and the
        // Machine's status stays steady.
        if state == before
            && let Some(failure) = state.failure()
        {
            return Err(failure.into());
        }
        Ok(CreateResponse { done: vm.is_some(), vm, state: state.write() })
    }

    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error> {
        let class = required(request.class)?;
        let owner = required(request.owner)?;
        let state = State::read(&request.state);
        let project = self.project_of(&class, &state).await?;
        let _permit = project.acquire_permit().await;
        let scope = MachineScope::new(&project, &owner, &class);
        let id = server_id(&request.provider_id)?;
        if state.project.is_empty() {
            take_over::add_marks(&scope).await?;
        }
        let found = match id {
            Some(id) => project.get::<Server>(id).await?,
            None => scope.servers.list(&state.server).await?.into_iter().next(),
        };
        let server = found.ok_or_else(|| ErrorKind::NotFound.because("there is no such server"))?;
        // An administrator's credentials see every project's servers.
        project.ensure_is(&server.tenant_id)?;
        let state = if state.project.is_empty() { State::found_in(&project).write() } else { String::new() };
        Ok(GetResponse { vm: Some(scope.servers.vm(&server)), state })
    }

    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error> {
        let class = required(request.class)?;
        Ok(list::all(&self.project_of(&class, &State::default()).await?, &class, &request.installation).await?)
    }

    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error> {
        let class = required(request.class)?;
        let owner = required(request.owner)?;
        let state = State::read(&request.state);
        let _owner_lock = self.shared.owner_locks.lock(&marks::description(&owner)).await;
        let project = self.project_of(&class, &state).await?;
        let scope = MachineScope::new(&project, &owner, &class);
        let id = server_id(&request.provider_id)?;
        let done = match tokio::time::timeout(PERMIT_TIMEOUT, project.acquire_permit()).await {
            Ok(_permit) if request.keep_others => scope.servers.delete_by_id(required(id)?).await?,
            Ok(_permit) => scope.delete(id, &state).await?,
            Err(_) => false,
        };
        Ok(DeleteResponse { done, state: String::new() })
    }

    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error> {
        let class = required(request.class)?;
        let (project, resolved) = self.resolve_class(&class).await?;
        Ok(flavors::instance_types(&project, &resolved, &class).await?)
    }
}
