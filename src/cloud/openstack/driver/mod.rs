//! The driver for `provider: OpenStack`.

mod boots;
mod create;
mod delete;
mod flavors;
mod inherit;
mod list;
mod port;
mod recipe;
mod server;
mod state;
mod volume;

use std::time::Duration;

use self::boots::Boots;
use self::inherit::Heritage;
use self::recipe::Recipe;
use self::state::State;
use super::api::resources::Server;
use super::api::{Credentials, Failure, Project};
use super::{OpenStack, marks};
use crate::api::gardener::names::GROUP;
use crate::api::openstack::class::ServerSpec;
use crate::cloud::protocol::{
    CheckRequest, CheckResponse, Class, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest,
    GetResponse, InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, Owner,
};
use crate::cloud::{Driver, Error, ErrorKind};
use crate::cluster::{Locks, vm_id};

/// How long a call that can answer "in progress" waits for its turn before it does.
const PATIENCE: Duration = Duration::from_secs(15);

/// What calls share.
#[derive(Default)]
pub struct Work {
    /// By the owner's description: one call at a time changes what a machine owns.
    owners: Locks<String>,
    boots: Boots,
}

/// One machine's belongings.
struct Estate<'a> {
    project: &'a Project,
    owner: &'a Owner,
    heritage: Option<Heritage>,
}

impl<'a> Estate<'a> {
    fn new(project: &'a Project, owner: &'a Owner, class: &Class) -> Self {
        Self { project, owner, heritage: Heritage::of(class).filter(|_| owner.api_group == GROUP) }
    }
}

impl OpenStack {
    /// Where the VM was made, if the `state` says so. Of the class, only the credentials must then still be right.
    async fn project_of(&self, class: &Class, state: &State) -> Result<Project, Failure> {
        let credentials = Credentials::read(&class.secret_data)?;
        if state.project.is_empty() {
            return self.project(credentials, &ServerSpec::parse(&class.provider_spec)?.region).await;
        }
        let project = self.project(credentials, &state.region).await?;
        project.ensure_is(&state.project).map(|()| project)
    }

    async fn recipe(&self, class: &Class) -> Result<(Project, Recipe), Failure> {
        let spec = ServerSpec::parse(&class.provider_spec)?;
        let project = self.project_of(class, &State::default()).await?;
        Recipe::resolve(&project, spec, class).await.map(|recipe| (project, recipe))
    }
}

fn given<T>(field: Option<T>) -> Result<T, Error> {
    field.ok_or_else(|| ErrorKind::BadClass.because("the request is incomplete"))
}

fn server_id(provider_id: &str) -> Result<Option<&str>, Error> {
    match vm_id(provider_id) {
        _ if provider_id.is_empty() => Ok(None),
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
        // What is cut short is not remembered, so one slow request would fail every check.
        Duration::from_secs(45)
    }

    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error> {
        let class = given(request.class)?;
        // A class that goes by names may work in any project, and a rollout would then move the pool there.
        let project = self.project_of(&class, &State::default()).await?;
        let peers = request.peer_states.iter().map(|state| State::read(state));
        peers.filter(|peer| peer.region == project.region).try_for_each(|peer| project.ensure_is(&peer.project))?;
        self.recipe(&class).await?;
        Ok(CheckResponse {})
    }

    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error> {
        let (class, owner) = (given(request.class.as_ref())?, given(request.owner.as_ref())?);
        let _alone = self.work.owners.lock(&marks::description(owner)).await;
        let before = State::read(&request.state);
        let project = self.project_of(class, &before).await?;
        let mut state = before.clone();
        let vm = match tokio::time::timeout(PATIENCE, project.turn()).await {
            Ok(_turn) => {
                let estate = Estate::new(&project, owner, class);
                if state.project.is_empty() {
                    estate.inherit().await?;
                }
                estate.create(&request, class, &mut state, &self.work.boots).await?
            }
            Err(_) => None,
        };
        // While the next try is under way the failure stands, so that the manager backs off and the status is steady.
        if let Some(failure) = state.failure().filter(|_| state == before) {
            return Err(failure.into());
        }
        Ok(CreateResponse { done: vm.is_some(), vm, state: state.write() })
    }

    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error> {
        let (class, owner, state) = (given(request.class)?, given(request.owner)?, State::read(&request.state));
        let project = self.project_of(&class, &state).await?;
        let _turn = project.turn().await;
        let (estate, id) = (Estate::new(&project, &owner, &class), server_id(&request.provider_id)?);
        if state.project.is_empty() {
            estate.inherit().await?;
        }
        let found = match id {
            Some(id) => project.get::<Server>(id).await?,
            None => estate.servers(&state.server).await?.into_iter().next(),
        };
        let server = found.ok_or_else(|| ErrorKind::NotFound.because("there is no such server"))?;
        // An administrator's credentials see every project's servers.
        project.ensure_is(&server.tenant_id)?;
        let state = if state.project.is_empty() { State::found_in(&project).write() } else { String::new() };
        Ok(GetResponse { vm: Some(estate.vm(&server)), state })
    }

    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error> {
        let class = given(request.class)?;
        Ok(list::all(&self.project_of(&class, &State::default()).await?, &class, &request.installation).await?)
    }

    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error> {
        let (class, owner, state) = (given(request.class)?, given(request.owner)?, State::read(&request.state));
        let _alone = self.work.owners.lock(&marks::description(&owner)).await;
        let project = self.project_of(&class, &state).await?;
        let (estate, id) = (Estate::new(&project, &owner, &class), server_id(&request.provider_id)?);
        let done = match tokio::time::timeout(PATIENCE, project.turn()).await {
            Ok(_turn) if request.keep_others => estate.delete_by_id(given(id)?).await?,
            Ok(_turn) => estate.delete(id, &state).await?,
            Err(_) => false,
        };
        Ok(DeleteResponse { done, state: String::new() })
    }

    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error> {
        let class = given(request.class)?;
        let (project, recipe) = self.recipe(&class).await?;
        let instance_types = flavors::instance_types(&project, &recipe, &class).await?;
        Ok(InstanceTypesResponse {
            instance_types,
            default_type: recipe.flavor.name,
            default_zone: recipe.spec.availability_zone,
        })
    }
}
