//! Naming an object as kubectl does.

use std::fmt;

use machinist::api::capacity_buffer;
use machinist::api::crds::Api;
use machinist::api::karpenter::names::NODE_CLASS_GROUP;
use machinist::cluster::Key;
use serde::{Serialize, Serializer};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Kind {
    #[serde(rename = "MachineDeployment")]
    Deployment,
    Provisioner,
    NodePool,
    NodeClass,
    NodeOverlay,
    CapacityBuffer,
    #[serde(rename = "MachineSet")]
    Set,
    Machine,
    NodeClaim,
    Node,
    Pod,
}

impl Kind {
    /// The kinds that keep a number of machines, or launch them.
    pub const POOLS: [Self; 3] = [Self::Deployment, Self::Provisioner, Self::NodePool];

    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::Deployment | Self::Set | Self::Machine | Self::Pod | Self::CapacityBuffer)
    }
    pub fn word(self) -> &'static str {
        match self {
            Self::Deployment => "deployment",
            Self::Provisioner => "provisioner",
            Self::NodePool => "nodepool",
            Self::NodeClass => "nodeclass",
            Self::NodeOverlay => "nodeoverlay",
            Self::CapacityBuffer => "capacitybuffer",
            Self::Set => "set",
            Self::Machine => "machine",
            Self::NodeClaim => "nodeclaim",
            Self::Node => "node",
            Self::Pod => "pod",
        }
    }
}

/// The object that an answer is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subject {
    pub kind: Kind,
    pub key: Key,
    /// This is `None` for a Node, a pod or a buffer.
    pub api: Option<Api>,
}

impl Subject {
    /// The model's Provisioners and machines have kinds of their own in the NodePool API.
    pub fn new(kind: Kind, api: Api, key: &Key) -> Self {
        let kind = match (kind, api) {
            (Kind::Provisioner, Api::NodePool) => Kind::NodePool,
            (Kind::Machine, Api::NodePool) => Kind::NodeClaim,
            _ => kind,
        };
        Self { kind, api: Some(api), key: key.clone() }
    }

    fn group(&self) -> Option<&'static str> {
        match self.kind {
            Kind::NodeClass => Some(NODE_CLASS_GROUP),
            Kind::CapacityBuffer => Some(capacity_buffer::GROUP),
            _ => self.api.map(Api::group),
        }
    }

    /// Returns the name with its API group and its namespace, as it has to be typed to mean no other object.
    pub fn in_full(&self) -> String {
        let kind = if self.kind == Kind::Deployment { "machinedeployment" } else { self.kind.word() };
        let group = self.group().map(|group| format!(".{group}")).unwrap_or_default();
        let place = if self.key.namespace.is_empty() { String::new() } else { format!(" -n {}", self.key.namespace) };
        format!("{kind}{group}/{}{place}", self.key.name)
    }

    /// Whether the object is in the `namespace`, or has none. `None` stands for all namespaces.
    pub fn is_within(&self, namespace: Option<&str>) -> bool {
        self.key.namespace.is_empty() || namespace.is_none_or(|given| *self.key.namespace == *given)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.word(), self.key.name)
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Key { namespace, name } = &self.key;
        json!({"kind": self.kind, "apiGroup": self.group().unwrap_or_default(), "namespace": namespace, "name": name})
            .serialize(to)
    }
}
