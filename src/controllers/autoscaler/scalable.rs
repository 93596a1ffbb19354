//! What an API's deployments have to tell the autoscaler, and to let it do.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::autoscale::ErrorInfo;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use machinist::api::autoscaler::Promise;
use machinist::api::crds::Api;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Identity, Key};
use serde_json::Value;

use crate::controllers::Occupancy;
use crate::controllers::scheduling::Scheduling;

pub type Wake = Arc<dyn Fn() + Send + Sync>;
pub type Annotations = BTreeMap<String, String>;

pub struct Deployment {
    pub api: Api,
    pub id: Identity,
    pub generation: Option<i64>,
    pub reference: ObjectReference,
    pub annotations: Annotations,
    /// Or else why it cannot be scaled now.
    pub replicas: Result<u32, String>,
    pub newest_set: Option<Arc<str>>,
    pub sketch: Sketch,
    pub machines: Vec<Machine>,
}

/// What a deployment says of its next Node.
#[derive(Default)]
pub struct Sketch {
    pub class: Option<Key>,
    pub promise: Promise,
}

pub struct Machine {
    pub key: Key,
    pub created: Timestamp,
    pub node: Option<Arc<Node>>,
    pub occupancy: Option<Occupancy>,
    pub class: Option<Key>,
    pub outdated: bool,
    pub going: bool,
    pub set_up: bool,
    pub held: bool,
    pub fault: Option<ErrorInfo>,
}

#[async_trait::async_trait]
pub trait Scalable: Send + Sync {
    /// Those of the `wanted` whose Nodes join the target cluster.
    fn deployments(&self, scheduling: &Scheduling, wanted: &dyn Fn(&Key, &Annotations) -> bool) -> Vec<Deployment>;

    /// Whether it is yet to find out, of one of the `wanted`, which cluster its Nodes join.
    fn is_connecting(&self, _wanted: &dyn Fn(&Key, &Annotations) -> bool) -> bool {
        false
    }

    /// What a provider's template says of its Nodes. It takes a request.
    async fn promise(&self, _deployment: &Key) -> Result<Promise, Error> {
        Ok(Promise::default())
    }

    /// One write has the `patch`, and names the machines that go with it. So a crash cannot part them.
    async fn resize(&self, deployment: &Deployment, patch: Value, dismissed: &[&Key]) -> Result<(), Error>;

    fn owns(&self, node: &Node) -> bool;

    fn subscribe(self: Arc<Self>, wake: Wake);
}

/// The entries of an annotation that is separated by commas, and then `more`.
pub fn extended(annotations: &Annotations, key: &str, more: impl Iterator<Item = String>) -> String {
    annotations.get(key).cloned().into_iter().chain(more).collect::<Vec<_>>().join(",")
}
