//! Drivers, which make and delete VMs, and the classes that say how.

pub mod catalogue;
mod class_driver;
mod classes;
mod drivers;
pub mod join;
pub mod kubeconfig;
pub mod openstack;
mod placeholders;
pub mod protocol;
mod quotas;
mod redact;
pub mod remote;
mod stored_class;

use std::time::Duration;

pub use class_driver::{ClassDriver, VmRef};
pub use classes::{ClassOptions, Classes};
pub use drivers::Drivers;
use engine::Reason;
use engine::lifecycle::Trouble;
use protocol::{
    CheckRequest, CheckResponse, Class, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest,
    GetResponse, InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, NoticesRequest,
    NoticesResponse,
};
pub use stored_class::{Spec, StoredClass, bad_class, class_title, is_node_class};

/// A driver, built in or remote. `proto/machinist/driver/v1/driver.proto` is its contract.
#[async_trait::async_trait]
pub trait Driver: Send + Sync + 'static {
    /// The keys of a Secret whose values may stay in an error's message.
    fn public_keys(&self) -> &'static [&'static str] {
        &[]
    }

    fn check_timeout(&self) -> Duration {
        Duration::from_secs(10)
    }

    /// Returns a value that two classes share only if `list` gives the same answer for both, so that a sweep asks once.
    fn listing_scope(&self, _class: &Class) -> Option<u64> {
        None
    }

    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error>;
    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error>;
    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error>;
    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error>;
    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error>;
    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error>;

    /// Returns `None` if the driver never has notices.
    async fn notices(&self, _request: NoticesRequest) -> Result<Option<NoticesResponse>, Error> {
        Ok(None)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    NotFound,
    /// Out of capacity or quota.
    Exhausted,
    BadClass,
    NotAuthorised,
    /// The cloud accepted the VM and could not build it, for another reason than capacity. The driver protocol has no
    /// status for this, so only a built-in driver reports it.
    BuildFailed,
    /// The outcome is unknown, and trying again may help.
    Transient,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl From<Error> for Trouble {
    fn from(Error { kind, message }: Error) -> Self {
        let reason = match kind {
            ErrorKind::Exhausted => Reason::OutOfCapacity,
            // Where no VM was asked about, what was not found is something that the class names.
            ErrorKind::BadClass | ErrorKind::NotFound => Reason::BadClass,
            ErrorKind::NotAuthorised => Reason::NotAuthorised,
            ErrorKind::BuildFailed => Reason::LaunchFailed,
            ErrorKind::Transient => Reason::DriverUnavailable,
        };
        Self { reason, message }
    }
}

impl ErrorKind {
    /// Returns the kind's label value in the metrics.
    fn label(self) -> &'static str {
        match self {
            Self::NotFound => "not_found",
            Self::Exhausted => "exhausted",
            Self::BadClass => "bad_class",
            Self::NotAuthorised => "not_authorised",
            Self::BuildFailed => "build_failed",
            Self::Transient => "passing",
        }
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}
