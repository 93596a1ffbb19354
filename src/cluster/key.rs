//! How cached objects are named and found.

use std::fmt;
use std::sync::Arc;

use engine::schedule::Shared;
use kube::api::ObjectMeta;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// The namespace, which is empty for a cluster-scoped kind.
    pub namespace: Shared<str>,
    pub name: Arc<str>,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn global(name: &str) -> Self {
        Self::new("", name)
    }

    /// Returns the single key of a reconciler that looks at all objects in each reconcile.
    pub fn all() -> Self {
        Self::global("all")
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }

    /// Returns the key of the object called `name` in the same namespace.
    #[must_use]
    pub fn sibling(&self, name: &str) -> Self {
        Self { namespace: self.namespace.clone(), name: name.into() }
    }

    pub(super) fn scope(&self) -> Option<&str> {
        Some(&*self.namespace).filter(|namespace| !namespace.is_empty())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scope() {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// One version of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub key: Key,
    pub uid: Arc<str>,
    /// The resource version. Within a kind, the API server only ever increases it.
    pub version: u64,
}

impl Identity {
    /// The version of an object that a preview holds as if it were stored.
    pub(super) const ASSUMED: u64 = u64::MAX;

    pub fn is_assumed(&self) -> bool {
        self.version == Self::ASSUMED
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self {
            key: Key::of(metadata),
            uid: metadata.uid.as_deref().unwrap_or_default().into(),
            version: metadata.resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default(),
        }
    }
}

/// An index key, by which a cache finds objects without a scan.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lookup {
    InNamespace(Shared<str>),
    /// The object with this uid.
    Uid(Arc<str>),
    /// The objects whose controller has this uid.
    OwnedBy(Arc<str>),
    OwnerlessIn(Shared<str>),
    UnreadableIn(Shared<str>),
    OnNode(Shared<str>),
    /// The objects whose provider ID ends in this VM ID.
    OnVm(Arc<str>),
    /// The Bound PersistentVolumes that live on a node's own disks.
    LocalVolume,
    /// The local volumes that live on a Node with this label, given as `key=value`.
    PinnedTo(Arc<str>),
    /// The Nodes on which room is being made for a DaemonSet.
    MakingRoom,
    /// The pods that have no node.
    Unbound,
    /// The pod without a node whose uid ends in this dash-separated group.
    UnboundPod(Arc<str>),
    /// The pods that a drain has released from their ReplicaSets.
    Released,
    /// The objects that belong to the Provisioner or NodePool of this name.
    ProvisionedBy(Arc<str>),
    UsesClass(Key),
    UsesNodeClass(Arc<str>),
    UsesSecret(Key),
    /// The objects that belong to this Cluster API cluster.
    InCluster(Key),
    /// The objects that were made for this object. The key's name is given as `Kind/name`.
    MadeFor(Key),
}

impl Lookup {
    pub fn pinned_to(key: &str, value: &str) -> Self {
        Self::PinnedTo(format!("{key}={value}").into())
    }

    pub fn vm(provider_id: &str) -> Option<Self> {
        Some(vm_id(provider_id)).filter(|id| !id.is_empty()).map(|id| Self::OnVm(id.into()))
    }
}

/// Returns the last segment of a provider ID. Providers format the ID of one VM in different ways, but agree on that
/// segment.
pub fn vm_id(provider_id: &str) -> &str {
    provider_id.rsplit('/').next().unwrap_or_default()
}
