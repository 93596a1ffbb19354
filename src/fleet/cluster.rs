//! The model of a workload cluster whose control plane is hosted or managed elsewhere.

use std::sync::Arc;

use engine::cluster::Part;
use engine::lifecycle::Trouble;
use jiff::Timestamp;
use machinist::api::condition::Condition;
use machinist::cluster::Error;
use serde_json::Value;

use super::machine::{Deletion, Machine};
use super::{Connection, Object, StatusUpdate};

/// What holds for all clusters of one API.
pub struct ClusterKind {
    pub finalizer: &'static str,
    /// The CRD whose deletion deletes every cluster.
    pub crd: &'static str,
}

/// A method that takes a [`Part`] is for the two that a provider makes: the infrastructure and the control plane.
#[async_trait::async_trait]
pub trait WorkloadCluster: Object {
    fn cluster_kind(&self) -> &'static ClusterKind;

    fn connection(&self) -> Connection;

    /// Fails if the cluster needs a controller that we do not have.
    async fn check_support(&self) -> Result<(), Error>;

    /// Returns the patch that adds our finalizer, and the defaults that upstream's webhook would have filled in.
    async fn defaults_patch(&self) -> Option<Value>;

    /// Hands the part's object to its provider, and returns what that says. Returns `None` if there is no such part.
    async fn follow(&self, part: Part) -> Result<Option<PartStatus>, Error>;

    /// Returns the patch that gives a cluster without an endpoint the one that a provider has made.
    fn endpoint_patch(&self, endpoint: &Value) -> Option<Value>;

    /// Writes the kubeconfig, unless someone else does. Returns when it has to be renewed.
    async fn ensure_kubeconfig(&self, now: Timestamp) -> Result<Option<Timestamp>, Error>;

    async fn delete(&self, part: Part) -> Result<Deletion, Error>;

    fn status_update(&self, report: &ClusterReport) -> StatusUpdate;
}

/// What a provider says of its part of a cluster.
pub struct PartStatus {
    pub is_initialized: bool,
    /// The cluster's condition that mirrors the provider's.
    pub condition: Condition,
    pub endpoint: Option<Value>,
    pub failure_domains: Option<Value>,
}

/// What a reconcile has found. A part that is `None` was not looked at.
#[derive(Default)]
pub struct ClusterReport {
    /// Why nothing is done about the cluster.
    pub refusal: Option<Trouble>,
    pub infrastructure: Option<Result<Option<PartStatus>, Trouble>>,
    pub control_plane: Option<Result<Option<PartStatus>, Trouble>>,
    pub kubeconfig_problem: Option<Trouble>,
    pub machines: Vec<Arc<dyn Machine>>,
    pub deletion: Option<ClusterDeletion>,
}

pub enum ClusterDeletion {
    /// The deletion waits for this part. The message says for what of it.
    Awaits(Part, String),
    Held(Trouble),
}
