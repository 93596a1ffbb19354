//! Who makes a machine's VM, and who writes its user data.

use engine::lifecycle::{Trouble, VmView};
use machinist::api::Address;
use machinist::api::condition::Condition;
use machinist::api::labels::Labels;
use machinist::cluster::Error;
use serde_json::Value;

/// Makes, finds and deletes the VM of one machine.
///
/// A class's driver is one implementation (`adapters/driver/`), and a Cluster API provider the other. No method waits
/// for the VM. A failure that the machine's status is to report comes as a [`VmView::Trouble`], not as an error.
#[async_trait::async_trait]
pub trait InfrastructureProvider: Send + Sync {
    /// Checks that a VM could be made now.
    async fn check(&self) -> Result<(), Trouble>;

    /// Asks for the VM, or has the work on it go on.
    async fn ensure(&self) -> Result<VmStatus, Error>;

    async fn observe(&self) -> Result<VmStatus, Error>;

    async fn delete(&self) -> Result<Deletion, Error>;

    /// Whether the machine records its VM. `found` is what this provider has last said, if it has been asked.
    fn is_recorded(&self, found: Option<&FoundVm>) -> bool;

    /// Returns the patch that makes the machine record the VM.
    fn record_patch(&self, found: &FoundVm) -> Value;

    /// Takes back whatever the VM was given to join its cluster.
    async fn revoke_join_credentials(&self) -> Result<(), Error>;
}

/// What a provider says of a VM.
#[derive(Default)]
pub struct VmStatus {
    pub view: VmView,
    pub found: Option<FoundVm>,
    pub addresses: Option<Vec<Address>>,
    /// What a driver wants to be told in its next call.
    pub driver_state: Option<String>,
    /// The machine's condition that mirrors the readiness of an external provider's object.
    pub condition: Option<Condition>,
    pub failure: Option<TerminalFailure>,
    /// The labels that an external provider wants on the Node.
    pub node_labels: Labels,
}

impl From<VmView> for VmStatus {
    fn from(view: VmView) -> Self {
        Self { view, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct FoundVm {
    pub provider_id: String,
    /// The name that the Node registers under, if the provider knows it.
    pub node_name: Option<String>,
    /// The VM's zone, region and instance type, under the keys of their Node labels, as far as they are known.
    pub placement: Labels,
    pub image_id: Option<String>,
}

/// A failure that the machine never recovers from.
#[derive(Clone)]
pub struct TerminalFailure {
    /// The reason is a provider's own word, and may be empty.
    pub reason: String,
    pub message: String,
}

impl TerminalFailure {
    /// Returns the failure of a machine whose VM has gone behind our back.
    pub fn lost_vm(message: impl Into<String>) -> Self {
        Self { reason: "InvalidConfiguration".into(), message: message.into() }
    }
}

pub enum Deletion {
    Done,
    /// We have just deleted an external object, which may be gone at once.
    Requested,
    /// A watch will say when the external object is gone.
    Awaited,
    /// A driver has to be asked again. It may have a new state to be told then.
    Unfinished(Option<String>),
    /// The driver could not be asked, or has failed.
    Failed(VmView),
}

/// Another controller that writes a machine's user data.
#[async_trait::async_trait]
pub trait BootstrapProvider: Send + Sync {
    async fn ensure(&self) -> Result<BootstrapStatus, Error>;

    async fn delete(&self) -> Result<Deletion, Error>;
}

pub struct BootstrapStatus {
    /// The machine's condition that mirrors the readiness of the provider's object.
    pub condition: Condition,
    pub failure: Option<TerminalFailure>,
    /// The patch that makes the machine name its user data, once there is some.
    pub patch: Option<Value>,
}
