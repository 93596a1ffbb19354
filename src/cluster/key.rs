//! How cached objects are named and found.

use std::fmt;
use std::sync::Arc;

use engine::schedule::Shared;
use kube::api::ObjectMeta;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// Empty for a kind without namespaces.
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

    /// For a queue whose loop looks at everything in each pass.
    pub fn all() -> Self {
        Self::global("all")
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }

    /// The object called `name` in the same namespace.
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
    /// The resource version. Within a kind, the API server only ever counts it up.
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

/// A question that a cache can answer without a scan.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lookup {
    InNamespace(Shared<str>),
    /// By the uid of its controller.
    OwnedBy(Arc<str>),
    OwnerlessIn(Shared<str>),
    UnreadableIn(Shared<str>),
    OnNode(Shared<str>),
    /// By the id that a provider ID ends in.
    OnVm(Arc<str>),
    /// The Bound volumes that live on some node.
    LocalVolume,
    /// Those of them that live where a Node has this label, given as `key=value`.
    PinnedTo(Arc<str>),
    /// The pods that have no node.
    Unbound,
    /// One of those, by the last group of its uid.
    UnboundPod(Arc<str>),
    /// By the name of its Provisioner.
    ProvisionedBy(Arc<str>),
    UsesClass(Key),
    UsesSecret(Key),
    /// By the Cluster API cluster that it belongs to.
    InCluster(Key),
    /// By the object that it was made for, whose name is given as `Kind/name`.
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

/// Providers differ in how they spell an ID, even for one VM, but not in its last segment.
pub fn vm_id(provider_id: &str) -> &str {
    provider_id.rsplit('/').next().unwrap_or_default()
}
