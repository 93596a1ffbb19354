//! The model of one machine: what it asks for, what it records, and what the machine loop reports on it.

mod features;
mod provider;
mod provisioned;

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::drain::{Policy, Wait};
use engine::lifecycle::deletion::{DrainProgress, Hook, Hooks};
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::lifecycle::{NodeView, Note, Progress, Trouble, UnhealthyReason, launch};
use engine::rollout::replica::ReplicaFacts;
use jiff::Timestamp;
use machinist::api::condition::Condition;
use machinist::api::state::{MachineState, VerifiedVm};
use machinist::api::{Address, Invalid, KubeletConfiguration, names};
use machinist::cloud::Classes;
use machinist::cloud::protocol::Placement;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key};
use serde_json::Value;

pub use self::features::{InPlaceUpdatable, Preservable, PreservationChange, PreservedDrain, UpdateStatus};
pub use self::provider::{
    BootstrapProvider, BootstrapStatus, Deletion, FoundVm, InfrastructureProvider, TerminalFailure, VmStatus,
};
pub use self::provisioned::{DisruptionStatus, NodeSpec, Provisioned};
use super::health::HealthChecked;
use super::{Connection, Object};

/// What holds for all machines of one kind.
pub struct MachineKind {
    /// The machine loop has this name in the metrics.
    pub loop_name: &'static str,
    pub is_namespaced: bool,
    pub finalizer: &'static str,
    /// The finalizer that we, or the API's own controller, may have put on a Node.
    pub node_finalizer: &'static str,
    /// The CRDs whose deletion deletes every machine of the kind: its own, and then its owners'.
    pub crds: &'static [&'static str],
    /// The status has a field for the driver's state. Otherwise that goes into [`names::DRIVER_STATE`].
    pub has_driver_state_field: bool,
    /// The name of the API's own controller, if that may run beside us and only `managedFields` would show it.
    pub rival_controller: Option<&'static str>,
}

#[async_trait::async_trait]
pub trait Machine: Object {
    fn state(&self) -> &MachineState;

    fn desired(&self) -> Result<DesiredMachine, &Invalid>;

    fn observed(&self) -> ObservedMachine<'_>;

    /// Returns the MachineClass whose driver makes the VM, if a driver does.
    fn class(&self) -> Option<Key>;

    /// Returns the workload cluster that the machine belongs to, where its API has those.
    fn cluster(&self) -> Option<Key> {
        None
    }

    fn connection(&self) -> Connection;

    /// Returns the phase, in the API's own word.
    fn phase(&self) -> String;

    /// Returns what the status says is going on.
    fn status_message(&self) -> Option<&str>;

    /// Returns when time alone will change the status.
    fn status_changes_at(&self) -> Option<Timestamp> {
        None
    }

    fn is_control_plane(&self) -> bool {
        false
    }

    /// Whether the machine only makes the VM of a NodeClaim, which stands for the Node wherever nodes are counted.
    fn backs_claim(&self) -> bool {
        false
    }

    fn rollout_role(&self) -> RolloutRole {
        RolloutRole::default()
    }

    /// Whether the user has marked the machine as the next to go when its deployment shrinks, whichever set it is in.
    fn is_marked_for_deletion(&self) -> bool {
        false
    }

    /// Returns when we marked the machine as the one that the API's own controller is to remove.
    fn dismissed_at(&self) -> Option<Timestamp> {
        None
    }

    /// Returns the patch that sets that mark, or with `None` takes it off. A user's own mark stays as it is.
    fn dismissal_patch(&self, _at: Option<Timestamp>) -> Option<Value> {
        None
    }

    fn replica_facts(&self, _node: Option<&Node>) -> ReplicaFacts {
        ReplicaFacts::default()
    }

    /// Returns the patch that fills in what the machine lacks before the loop can act on it, such as its defaults.
    async fn defaults_patch(&self) -> Result<Option<Value>, Error> {
        Ok(None)
    }

    /// Returns the patch that ties the machine to the VM that a driver has made.
    fn vm_patch(&self, vm: &FoundVm) -> Value;

    /// Returns the patch of the status that stores the `report`, and what follows from the `node`.
    fn status_patch(
        &self,
        report: &MachineReport,
        node: Option<&Node>,
        view: NodeView,
        now: Timestamp,
    ) -> Option<Value>;

    /// Returns what the machine wants on its Node, which now has the `current` settings.
    fn node_settings(&self, desired: &DesiredMachine, current: &NodeSettings) -> ManagedNodeSettings;

    /// Returns the condition that tells others that the Node is on its way out, unless the Node has it.
    fn terminating_condition(&self, _node: &Node) -> Option<NodeCondition> {
        None
    }

    /// Returns what is wrong with the machine in a way that only its API knows.
    fn unhealthy_reason(&self, _node: &Node) -> Option<UnhealthyReason> {
        None
    }

    /// Whether a Node that pods could use still lacks something that the machine waits for.
    fn is_node_initializing(&self, _node: &Node) -> bool {
        false
    }

    /// Whether the machine's whole workload cluster is being deleted.
    async fn is_cluster_deleted(&self) -> Result<bool, Error> {
        Ok(false)
    }

    // The rest are the features that only some APIs have.

    /// Returns the provider that makes the VM, if that is another controller rather than a class's driver.
    fn external_provider(&self) -> Option<&dyn InfrastructureProvider> {
        None
    }

    fn bootstrap_provider(&self) -> Option<&dyn BootstrapProvider> {
        None
    }

    fn preservable(&self) -> Option<&dyn Preservable> {
        None
    }

    fn updatable(&self) -> Option<&dyn InPlaceUpdatable> {
        None
    }

    fn health_checked(&self) -> Option<&dyn HealthChecked> {
        None
    }

    fn provisioned(&self) -> Option<&dyn Provisioned> {
        None
    }
}

impl dyn Machine {
    pub fn node(&self) -> Option<Arc<Node>> {
        self.connection().node(&self.observed())
    }

    /// Returns the record of the VM, unless the machine was restored, copied or edited since that was verified.
    pub fn verified_vm(&self, installation: &str) -> Option<&VerifiedVm> {
        let verified = self.state().vm.as_deref()?;
        let is_same_vm = self.observed().provider_id == Some(&verified.provider_id);
        (is_same_vm && verified.installation == installation).then_some(verified)
    }

    /// Whether anything shows that a VM was ever asked for.
    pub fn may_have_vm(&self) -> bool {
        let observed = self.observed();
        let traces =
            [observed.provider_id, observed.driver_state, observed.node_name, self.annotation(names::VERIFIED_VM)];
        traces.iter().any(Option::is_some)
    }

    /// Whether the machine's class was edited after the VM was made. `class_hash` is [`Classes::hash`], or a cache of
    /// it.
    pub fn predates_class_edit(&self, class_hash: impl FnOnce(Key) -> Option<String>) -> bool {
        let Some(made_from) = self.annotation(names::CLASS_HASH) else { return false };
        // A machine that has no VM yet may still get it from the class as it is now.
        self.observed().provider_id.is_some() && self.class().and_then(class_hash).is_some_and(|hash| hash != made_from)
    }

    /// Whether the machine was written by hand, and the scale-up loop has yet to choose its instance type.
    pub fn awaits_launch(&self) -> bool {
        self.provisioned().is_some()
            && !self.deleted
            && self.annotation(names::LAUNCH).is_none()
            && self.suspension().is_none()
    }

    /// Whether a command is removing the machine. A record that cannot be read counts, until it is dropped.
    pub fn is_in_command(&self) -> bool {
        self.annotation(names::COMMAND).is_some()
    }

    /// Whether a command that has not ended launched the machine. A record that cannot be read counts too.
    pub fn is_replacement(&self) -> bool {
        self.annotation(names::REPLACES).is_some()
    }

    /// Returns the pods that the machine was launched for, as [`Pod::tag`](machinist::cluster::kinds::Pod::tag) names
    /// them.
    pub fn planned_pods(&self) -> impl Iterator<Item = &str> {
        self.listed_annotation(names::PLANNED_PODS)
    }

    /// Whether the machine was launched for pods, as opposed to written by hand.
    pub fn was_planned(&self) -> bool {
        self.annotation(names::PLANNED_PODS).is_some()
    }

    /// Checks whether the machine's driver works. A machine without a driver has nothing to check.
    pub async fn check_driver(&self, classes: &Classes) -> Result<(), Trouble> {
        match self.class() {
            Some(class) => classes.check(&class).await,
            None => Ok(()),
        }
    }
}

/// What a machine asks for.
#[derive(Default)]
pub struct DesiredMachine {
    /// The placement wins over the class's.
    pub placement: Option<Placement>,
    /// The `value` of this Secret is the user data, in place of the class's.
    pub user_data: Option<Key>,
    /// A bootstrap provider has yet to write the user data.
    pub awaits_bootstrap: bool,
    pub creation_timeout: Option<Duration>,
    pub health_timeout: Option<Duration>,
    pub disables_health_timeout: bool,
    /// The types of the Node conditions that must be False, separated by commas.
    pub node_conditions: Option<String>,
    pub force_deletion: bool,
    pub drain: DesiredDrain,
    /// The lifecycle hooks that are set, or `None` where the API has none.
    pub hooks: Option<Hooks>,
    /// After this long, a Node that cannot be deleted is left behind.
    pub node_deletion_timeout: Option<Duration>,
    pub node: NodeSettings,
    pub kubelet: Option<KubeletConfiguration>,
}

pub struct DesiredDrain {
    /// The limits after which the drain uses force.
    pub policy: Policy,
    /// Where this is set, the drain's phases are reported one by one, and a timeout deletes no pod.
    pub phases: Option<DrainPhases>,
}

impl Default for DesiredDrain {
    fn default() -> Self {
        Self { policy: Policy::NEVER_FORCE, phases: None }
    }
}

#[derive(Clone, Copy)]
pub struct DrainPhases {
    pub skips_pods: bool,
    /// The annotation that sets `skips_pods`.
    pub skip_annotation: &'static str,
    pub skips_volumes: bool,
    pub volume_timeout: Option<Duration>,
}

/// What a machine records. It can be read even where the spec cannot.
#[derive(Default)]
pub struct ObservedMachine<'a> {
    pub progress: Progress,
    /// When the machine's deletion was first reported, or its stage began if that is not known.
    pub leaving_since: Option<Timestamp>,
    pub drain: DrainProgress,
    /// The status reports a failure.
    pub failing: bool,
    /// The machine failed for its health, as opposed to never joining.
    pub failed_health_check: bool,
    /// A health check has asked the machine's owner to replace it.
    pub awaits_remediation: bool,
    /// The machine is kept for debugging until then.
    pub preserved_until: Option<Timestamp>,
    pub hold: Option<Hold<'a>>,
    pub provider_id: Option<&'a str>,
    /// The name that the driver says the Node registers under.
    pub node_name: Option<&'a str>,
    /// The name that the Node has or had.
    pub last_node_name: Option<&'a str>,
    /// The machine's Node has registered at some time. This is known only where the API records it.
    pub has_registered: bool,
    pub driver_state: Option<&'a str>,
}

/// Why a machine's clock stands still.
#[derive(Clone, Copy)]
pub struct Hold<'a> {
    pub reason: Reason,
    pub message: &'a str,
}

impl<'a> Hold<'a> {
    pub fn stored((reason, message): (&str, &'a str)) -> Self {
        Self { reason: Reason::stored(reason), message }
    }
}

impl ObservedMachine<'_> {
    pub fn is_held_for(&self, reason: Reason) -> bool {
        self.hold.is_some_and(|hold| hold.reason == reason)
    }

    /// Returns what keeps the machine from getting a VM, once its pods had better look elsewhere.
    pub fn launch_failure(&self, now: Timestamp) -> Option<Trouble> {
        launch::failure(
            self.progress,
            self.provider_id.is_some(),
            self.hold.map(|hold| (hold.reason, hold.message)),
            now,
        )
    }
}

/// What a reconcile has to add to a machine's status. What is `None` or empty stays as it is stored.
#[derive(Default)]
pub struct MachineReport {
    pub progress: Option<(Progress, Note)>,
    pub addresses: Option<Vec<Address>>,
    pub driver_state: Option<String>,
    /// The conditions that mirror the readiness of external providers' objects.
    pub provider_conditions: Vec<Condition>,
    pub terminal_failure: Option<TerminalFailure>,
    /// How far a drain in phases has come, and what it waits for once the pods are evicted.
    pub drain: Option<(DrainProgress, Option<Wait>)>,
    pub awaited_hook: Option<Hook>,
    pub preservation: Option<PreservationChange>,
}

/// A machine's part in its deployment's rollout.
#[derive(Clone, Copy, Debug, Default)]
pub struct RolloutRole {
    /// An autoscaler must leave the Node alone for now.
    pub is_pinned: bool,
    /// The machine is to be replaced or updated, so new pods had better go elsewhere.
    pub is_outdated: bool,
    /// The machine is to be updated in place.
    pub is_update_candidate: bool,
}

/// The labels, annotations and taints that a machine manages on its Node.
#[derive(Default)]
pub struct ManagedNodeSettings {
    pub wanted: NodeSettings,
    /// These are ours, and are removed unless they are `wanted`.
    pub owned: NodeSettings,
}

impl ManagedNodeSettings {
    /// Puts the annotation on the Node, or with `None` takes it off.
    pub fn set_annotation(&mut self, key: &str, value: Option<String>) {
        self.owned.annotations.insert(key.into(), String::new());
        self.wanted.annotations.extend(value.map(|value| (key.into(), value)));
    }

    /// Puts the taint on the Node if it `applies`, and otherwise takes it off.
    pub fn set_taint(&mut self, taint: Taint, applies: bool) {
        if applies {
            self.wanted.taints.push(taint);
        } else {
            self.owned.taints.push(taint);
        }
    }
}

/// A condition of ours on a Node.
pub struct NodeCondition {
    pub kind: &'static str,
    pub status: bool,
    pub reason: &'static str,
    pub message: String,
}
