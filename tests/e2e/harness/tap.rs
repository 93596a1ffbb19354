//! A driver in front of the simulated cloud, which records the manager's calls and can answer in the cloud's place.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use machinist::cloud::protocol::{
    CheckRequest, CheckResponse, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest, GetResponse,
    InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, NoticesRequest, NoticesResponse,
};
use machinist::cloud::remote::{self, Listener, Remote};
use machinist::cloud::{Driver, Error, ErrorKind};
use machinist::sandbox::free_port;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use super::World;
use super::objects::{Merge, class};
use super::proxy::Proxy;

/// The calls that the tap has seen, and how it answers the next ones.
#[derive(Default)]
pub struct Script {
    pub creates: Vec<CreateRequest>,
    pub deletes: Vec<DeleteRequest>,
    /// Creates and deletes answer "in progress", with a state that counts them.
    pub slow: bool,
    /// Creates fail with a message that repeats the secrets and the user data that they were sent.
    pub echo_secrets: bool,
    /// Gets find nothing, as with credentials for the wrong project.
    pub get_finds_nothing: bool,
    /// The call for notices is unimplemented, as in an older driver.
    pub lacks_notices: bool,
    /// Lists leave out some of the VMs, or all.
    pub truncate_lists: bool,
    /// So many of the next lists fail.
    pub failing_lists: usize,
    /// So many of the next deletes fail.
    pub failing_deletes: usize,
    /// If not zero, creates answer with a state of so many bytes.
    pub state_bytes: usize,
    /// Creates and deletes pass through this proxy, which counts, cuts off, refuses and loses them like writes to the
    /// API server.
    pub proxy: Option<Proxy>,
}

pub struct Tap {
    address: String,
    cloud: Remote,
    script: Mutex<Script>,
    listings: AtomicUsize,
}

impl Tap {
    pub async fn start(world: &World) -> Arc<Self> {
        let cloud = Remote::new(&world.cloud_address.parse().unwrap(), None).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let tap = Arc::new(Self { address, cloud, script: Mutex::default(), listings: AtomicUsize::default() });
        let listener = Listener::bind(&tap.address.parse().unwrap(), None).await.unwrap();
        tokio::spawn(listener.serve(remote::routes(tap.clone())));
        tap
    }

    pub fn class(&self, name: &str, provider_spec: Value) -> Value {
        class(name, provider_spec).with(json!({"provider": format!("tap//{}", self.address)}))
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock()
    }

    async fn write<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let Some(proxy) = self.script().proxy.clone() else { return call.await };
        let answer = proxy.intercept(Some("cloud"), call).await;
        answer.unwrap_or_else(|status| Err(ErrorKind::Transient.because(status.to_string())))
    }

    pub fn user_data_of(&self, machine: &str) -> Option<String> {
        let creates = &self.script().creates;
        let create = creates.iter().find(|create| create.owner.as_ref().unwrap().name == machine)?;
        Some(String::from_utf8(create.user_data.clone()).unwrap())
    }
}

fn fail_if_due(failures: &mut usize) -> Result<(), Error> {
    let Some(left) = failures.checked_sub(1) else { return Ok(()) };
    *failures = left;
    Err(ErrorKind::Transient.because("not now"))
}

#[async_trait::async_trait]
impl Driver for Tap {
    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error> {
        self.cloud.check(request).await
    }

    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error> {
        {
            let mut script = self.script();
            script.creates.push(request.clone());
            if script.echo_secrets {
                let secrets = request.class.unwrap().secret_data.into_values().chain([request.user_data]);
                let secrets: Vec<_> = secrets.map(|secret| String::from_utf8(secret).unwrap()).collect();
                return Err(ErrorKind::NotAuthorised.because(format!("we refuse {secrets:?}")));
            }
            if script.state_bytes > 0 {
                return Ok(CreateResponse { done: false, vm: None, state: "x".repeat(script.state_bytes) });
            }
            if script.slow {
                return Ok(CreateResponse { done: false, vm: None, state: format!("create {}", script.creates.len()) });
            }
        }
        self.write(self.cloud.create(request)).await
    }

    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error> {
        if self.script().get_finds_nothing {
            return Err(ErrorKind::NotFound.because("never heard of it"));
        }
        self.cloud.get(request).await
    }

    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error> {
        fail_if_due(&mut self.script().failing_lists)?;
        let mut listed = self.cloud.list(request).await?;
        if self.script().truncate_lists {
            let turn = self.listings.fetch_add(1, Ordering::Relaxed);
            listed.vms.truncate(turn % listed.vms.len().max(1));
        }
        Ok(listed)
    }

    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error> {
        {
            let mut script = self.script();
            script.deletes.push(request.clone());
            fail_if_due(&mut script.failing_deletes)?;
            if script.slow {
                return Ok(DeleteResponse { done: false, state: format!("delete {}", script.deletes.len()) });
            }
        }
        self.write(self.cloud.delete(request)).await
    }

    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error> {
        self.cloud.instance_types(request).await
    }

    async fn notices(&self, request: NoticesRequest) -> Result<Option<NoticesResponse>, Error> {
        if self.script().lacks_notices {
            return Ok(None);
        }
        self.cloud.notices(request).await
    }
}
