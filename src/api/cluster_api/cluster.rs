use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::Kind;

/// All that we read of a Cluster, whose CRD is upstream's.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta1", kind = "Cluster", namespaced)]
pub struct ClusterSpec {
    pub paused: Option<bool>,
}

/// A Cluster's status, of which no field is read.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Unread {}

impl Kind for Cluster {
    type Spec = Option<ClusterSpec>;
    type Status = Unread;
}
