use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Bytes, CommonSpec, Envelope, Status};
use crate::api::Kind;

/// Where the nodes' network is wanted. providerConfig is an InfrastructureConfig.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "extensions.gardener.cloud", version = "v1alpha1", kind = "Infrastructure", namespaced)]
#[kube(status = "InfrastructureProgress", shortname = "infra")]
#[kube(doc = "An Infrastructure is the router, network, subnet, security group and key pair of a cluster's nodes.")]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"))]
#[kube(printcolumn(name = "Region", type_ = "string", json_path = ".spec.region"))]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.lastOperation.state"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct InfrastructureSpec {
    #[serde(flatten)]
    pub common: CommonSpec,
    /// An SSH public key, in base64, for the nodes' key pair. Without one there is no key pair.
    pub ssh_public_key: Option<Bytes>,
}

type InfrastructureProgress = Status<Ranges>;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Ranges {
    /// The addresses that the nodes' traffic leaves the router with.
    #[serde(rename = "egressCIDRs")]
    pub egress_cidrs: Option<Vec<String>>,
    /// The cluster's address ranges.
    pub networking: Option<Networking>,
    /// Not set: see networking.nodes.
    #[serde(rename = "nodesCIDR")]
    pub nodes_cidr: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Networking {
    /// The ranges of the nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// The ranges of the pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// The ranges of the Services.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
}

impl Kind for Infrastructure {
    type Spec = Envelope;
    type Status = Status<Ranges>;
}
