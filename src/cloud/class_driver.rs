//! A class together with its driver. Every driver call goes through here, and gets a timeout, metrics, a check
//! of its response, and an error message without secrets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::protocol::{
    CheckRequest, Class, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest,
    InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, NodeSetup, Notice, NoticesRequest, Owner,
    Placement, Vm,
};
use super::redact::redact;
use super::{Driver, Error, ErrorKind, class_title, is_node_class};
use crate::cluster::metrics::METRICS;
use crate::cluster::{Fence, Key};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const LIST_TIMEOUT: Duration = Duration::from_secs(300);
/// The most bytes of state that a driver may return. The state is stored on the Machine, whose size is limited.
const MAX_STATE_LENGTH: usize = 16 * 1024;

/// What identifies a VM to its driver.
#[derive(Clone, Debug)]
pub struct VmRef {
    pub owner: Owner,
    pub provider_id: String,
    pub state: String,
}

pub struct ClassDriver {
    driver: Arc<dyn Driver>,
    class: Class,
    user_data: Vec<u8>,
    fence: Fence,
}

impl ClassDriver {
    pub fn new(driver: Arc<dyn Driver>, mut class: Class, fence: Fence) -> Self {
        let user_data = class.secret_data.remove("userData").unwrap_or_default();
        Self { driver, class, user_data, fence }
    }

    /// Returns the class's user data, with its placeholders not yet filled in.
    pub fn user_data(&self) -> &[u8] {
        &self.user_data
    }

    #[must_use]
    pub fn with_user_data(self, user_data: Vec<u8>) -> Self {
        Self { user_data, ..self }
    }

    pub async fn instance_types(&self) -> Result<InstanceTypesResponse, Error> {
        let request = InstanceTypesRequest { class: self.class() };
        self.call("instance_types", CALL_TIMEOUT, &[], self.driver.instance_types(request)).await
    }

    pub async fn check(&self, peer_states: Vec<String>) -> Result<(), Error> {
        let request = CheckRequest { class: self.class(), peer_states };
        self.call("check", self.driver.check_timeout(), &[], self.driver.check(request)).await.map(drop)
    }

    /// Asks the driver to find or create the VM. `token` is the secret that was filled into `user_data`, if any, and is
    /// redacted from errors.
    pub async fn create(
        &self,
        vm: VmRef,
        user_data: &[u8],
        token: &[u8],
        placement: Option<Placement>,
        node: NodeSetup,
    ) -> Result<CreateResponse, Error> {
        let request = CreateRequest {
            class: self.class(),
            owner: Some(vm.owner),
            state: vm.state,
            user_data: user_data.to_vec(),
            placement,
            node: Some(node),
        };
        let response = self.call("create", CALL_TIMEOUT, &[user_data, token], self.driver.create(request)).await?;
        let vm = if response.done { Some(self.require_id(response.vm)?) } else { None };
        Ok(CreateResponse { vm, state: self.check_state_length(response.state)?, ..response })
    }

    /// Returns the VM and the driver's new state, or `None` if the driver says that there is no such VM.
    pub async fn get(&self, VmRef { owner, provider_id, state }: VmRef) -> Result<Option<(Vm, String)>, Error> {
        let request = GetRequest { class: self.class(), owner: Some(owner), state, provider_id };
        match self.call("get", CALL_TIMEOUT, &[], self.driver.get(request)).await {
            Ok(response) => Ok(Some((self.require_id(response.vm)?, self.check_state_length(response.state)?))),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// See [`Driver::listing_scope`].
    pub fn listing_scope(&self) -> Option<u64> {
        self.driver.listing_scope(&self.class)
    }

    pub async fn list(&self, installation: &str) -> Result<ListResponse, Error> {
        let request = ListRequest { class: self.class(), installation: installation.into() };
        let mut response = self.call("list", LIST_TIMEOUT, &[], self.driver.list(request)).await?;
        // A VM without an ID is dropped, because deleting it would delete everything that its owner has.
        response.vms.retain(has_id);
        for problem in &mut response.problems {
            *problem = self.redact(problem, &[]);
        }
        Ok(response)
    }

    /// Returns `None` if the driver never has notices.
    pub async fn notices(&self, installation: &str) -> Result<Option<Vec<Notice>>, Error> {
        let request = NoticesRequest { class: self.class(), installation: installation.into() };
        let response = self.call("notices", self.driver.check_timeout(), &[], self.driver.notices(request)).await?;
        let redacted = |notice: Notice| Notice { message: self.redact(&notice.message, &[]), ..notice };
        Ok(response.map(|response| response.notices.into_iter().map(redacted).collect()))
    }

    /// Deletes everything that the owner has or, with `keep_others`, only the VM with this provider ID.
    pub async fn delete(
        &self,
        VmRef { owner, provider_id, state }: VmRef,
        keep_others: bool,
    ) -> Result<DeleteResponse, Error> {
        let request = DeleteRequest { class: self.class(), owner: Some(owner), state, provider_id, keep_others };
        match self.call("delete", CALL_TIMEOUT, &[], self.driver.delete(request)).await {
            Ok(response) => Ok(DeleteResponse { state: self.check_state_length(response.state)?, ..response }),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(DeleteResponse { done: true, state: String::new() }),
            Err(error) => Err(error),
        }
    }

    #[expect(clippy::unnecessary_wraps, reason = "as the requests take it")]
    fn class(&self) -> Option<Class> {
        Some(self.class.clone())
    }

    /// Runs one driver call. The class's secrets and the `sent_secrets` are redacted from its error.
    async fn call<T>(
        &self,
        name: &str,
        timeout: Duration,
        sent_secrets: &[&[u8]],
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let started = Instant::now();
        let outcome = match tokio::time::timeout(timeout, self.fence.pass(call)).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(fenced)) => Err(ErrorKind::Transient.because(fenced.to_string())),
            Err(_) => Err(ErrorKind::Transient.because(format!("no answer in {} s", timeout.as_secs()))),
        };
        let driver = ("driver", self.class.provider.clone());
        let call = ("call", name.to_owned());
        let result = outcome.as_ref().map_or_else(|error| error.kind.label(), |_| "ok");
        METRICS.driver_calls.get_or_create(&[driver.clone(), call.clone(), ("result", result.into())]).inc();
        METRICS.driver_call_duration.get_or_create(&[driver, call]).observe(started.elapsed().as_secs_f64());

        outcome.map_err(|error| self.error(error.kind, &self.redact(&error.message, sent_secrets)))
    }

    fn redact(&self, message: &str, sent_secrets: &[&[u8]]) -> String {
        let private =
            self.class.secret_data.iter().filter(|(key, _)| !self.driver.public_keys().contains(&key.as_str()));
        let secrets = private.map(|(_, value)| value).chain([&self.user_data]).map(Vec::as_slice);
        redact(message, secrets.chain(sent_secrets.iter().copied()))
    }

    fn require_id(&self, vm: Option<Vm>) -> Result<Vm, Error> {
        vm.filter(has_id).ok_or_else(|| self.error(ErrorKind::Transient, "its answer has no usable provider ID"))
    }

    fn check_state_length(&self, state: String) -> Result<String, Error> {
        if state.len() > MAX_STATE_LENGTH {
            return Err(self.error(ErrorKind::Transient, &format!("its state is over {MAX_STATE_LENGTH} bytes long")));
        }
        Ok(state)
    }

    fn error(&self, kind: ErrorKind, message: &str) -> Error {
        let key = Key::new(&self.class.namespace, &self.class.name);
        let driver = if is_node_class(&key) { String::new() } else { format!("driver {} of ", self.class.provider) };
        kind.because(format!("{driver}{}: {message}", class_title(&key)))
    }
}

fn has_id(vm: &Vm) -> bool {
    !vm.provider_id.is_empty() && !vm.provider_id.ends_with('/') && vm.provider_id.len() <= 512
}
