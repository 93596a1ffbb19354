//! What only a Provisioner's machine has: its own description of its Node, and its part in disruption.

use std::collections::BTreeMap;

use engine::Explanation;
use engine::disrupt::{DisruptionReason, Lifetime};
use engine::lifecycle::Trouble;
use engine::lifecycle::node::Taint;
use engine::schedule::selection::Requirement;
use engine::schedule::{MinValues, Resources};
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::{Invalid, KubeletConfiguration};
use machinist::cluster::Key;
use serde_json::Value;

use crate::fleet::PoolKind;

/// A machine of a Provisioner's API. A Provisioner has launched it, or a user has written it by hand.
pub trait Provisioned: Send + Sync {
    fn pool_kind(&self) -> &'static PoolKind;

    /// Returns the Provisioner that the machine counts against.
    fn provisioner(&self) -> Option<Key>;

    /// Returns the Provisioner whose deletion deletes the machine.
    fn owner(&self) -> Option<Key>;

    fn node_spec(&self) -> Result<NodeSpec, &Invalid>;

    /// Returns the class that a handwritten machine names, and what must be allocatable on its Node.
    fn request(&self) -> Result<(Key, Resources), Trouble>;

    fn lifetime(&self) -> Lifetime;

    /// Whether the Node is to take no new pods, so that it comes free of its Jobs.
    fn is_closed(&self) -> bool;

    fn disruption_status(&self) -> DisruptionStatus;

    /// Returns when the status came to give its present reason for the machine to stay.
    fn stays_since(&self) -> Option<Timestamp>;

    /// Returns the patch of the status that stores this `status`.
    fn disruption_patch(&self, status: &DisruptionStatus) -> Option<Value>;
}

/// What a machine's status says of its removal.
#[derive(Clone, Debug, Default)]
pub struct DisruptionStatus {
    pub empty_since: Option<Timestamp>,
    /// When a pod last came or went, or else when the Node came up.
    pub quiet_since: Option<Timestamp>,
    /// The first reason that the machine has to go.
    pub reason: Option<DisruptionReason>,
    pub drift: Option<Explanation>,
    pub is_closed: bool,
    pub stays: Option<Explanation>,
}

/// What a Provisioner wants of its Nodes, or a machine of its own Node.
pub struct NodeSpec {
    pub kind: &'static PoolKind,
    pub labels: Labels,
    pub annotations: Labels,
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub requirements: Vec<Requirement>,
    pub min_values: Vec<MinValues>,
    pub kubelet: KubeletConfiguration,
    /// The further fields whose change is drift, such as `expireAfter`, by their names.
    pub others: BTreeMap<&'static str, String>,
}
