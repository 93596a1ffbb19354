//! Preserving a machine for debugging, and updating it in place. Both are protocols with other programs, whose labels
//! and conditions only the adapter knows.

use std::time::Duration;

use engine::drain::Wait;
use engine::lifecycle::UnhealthyReason;
use engine::lifecycle::node::NodeSettings;
use engine::lifecycle::preserve::Preservation;
use engine::lifecycle::update::Update;
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::cluster::kinds::Node;
use serde_json::Value;

use super::{DesiredMachine, NodeCondition};

pub trait Preservable: Send + Sync {
    fn preservation(&self, node: Option<&Node>) -> Preservation;

    fn preserve_timeout(&self) -> Duration;

    /// Whether the user wants the drain of the preserved machine forced.
    fn forces_drain(&self) -> bool;

    /// Returns the patch that copies the Node's request to the machine, so that the request outlasts the Node.
    fn copy_request_patch(&self, node: Option<&Node>) -> Result<Option<Value>, Invalid>;

    /// Returns the Node's settings without the request for a preservation.
    fn without_request(&self, node: &NodeSettings) -> NodeSettings;

    /// Returns the patch that removes the request from the machine.
    fn withdraw_patch(&self) -> Option<Value>;

    /// Returns the patch with which the machine's set begins or ends a preservation of its own accord.
    fn auto_preserve_patch(&self, preserve: bool) -> Option<Value>;

    /// Whether the Node has a condition about a preservation, present or past.
    fn is_reported_on(&self, node: &Node) -> bool;

    /// Whether the Node's condition says that it has been drained for this preservation.
    fn is_drained(&self, node: &Node) -> bool;

    /// Returns the condition that says how the preservation stands, if the Node is to have one.
    fn condition(&self, node: &Node, drain: PreservedDrain) -> Option<NodeCondition>;
}

#[derive(Clone, Copy)]
pub enum PreservationChange {
    Begin { expiry: Timestamp },
    End,
}

/// How the drain of a failed machine that is preserved stands.
#[derive(Clone, Copy)]
pub enum PreservedDrain<'a> {
    NotBlocked,
    Blocked(&'a Wait),
    Done,
}

pub trait InPlaceUpdatable: Send + Sync {
    /// Returns what the Node and the machine say of the update. The loop fills in `candidate` and `arrived`.
    fn update(&self, desired: &DesiredMachine, node: Option<&Node>) -> Update;

    /// Whether the Node has any of an update's marks, even one that the machine's own template has put there.
    fn is_announced_on(&self, node: &Node) -> bool;

    /// Whether the user wants the drain before the update forced.
    fn forces_drain(&self) -> bool;

    /// Returns the Node condition that tells the node's agent where the update stands.
    fn condition(&self, status: UpdateStatus) -> NodeCondition;

    /// Returns the Node's settings without the marks of an update, which may have succeeded.
    fn without_marks(&self, node: &NodeSettings, has_succeeded: bool) -> NodeSettings;

    /// Returns the patch of a Node that selects it for an update.
    fn select_node_patch(&self) -> Value;

    /// Returns the patch that takes the mark of an arriving machine off again.
    fn arrived_patch(&self) -> Value;
}

pub enum UpdateStatus {
    Candidate,
    Draining,
    Drained,
    /// The node's agent may begin.
    Ready,
    Succeeded,
    Failed(UnhealthyReason),
}
