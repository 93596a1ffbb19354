//! What one reconcile of an extension object knows, and how it writes the object.

use std::sync::Arc;

use jiff::Timestamp;
use machinist::api::extensions::names::OPERATION;
use machinist::api::extensions::{ClusterContext, Envelope, Status};
use machinist::api::openstack::infrastructure::InfrastructureState;
use machinist::cloud::protocol::Owner;
use machinist::cluster::{Cache, Cached, Error, Key, Lookup, Stored, patch};

use super::{Extension, Extensions};
use crate::adapters::extensions::{ClusterConfig, Problem, cluster_context, state};
use crate::fleet::Context;

/// The value of the operation annotation with which Gardener asks for a reconcile.
pub const RECONCILE: &str = "reconcile";

pub struct Pass<'a, K: Extension> {
    pub extensions: &'a Extensions,
    pub context: &'a Context,
    /// The latest version of the object, which each write replaces.
    pub object: Arc<Stored<K>>,
    pub spec: Envelope,
    /// The status that is to be written, whether the work succeeds or has a problem to report.
    pub status: Status<K::Details>,
    /// The spec has changed, or the operation annotation asks for a reconcile.
    pub is_requested: bool,
    pub now: Timestamp,
}

impl<'a, K: Extension> Pass<'a, K> {
    pub fn new(extensions: &'a Extensions, object: Arc<Stored<K>>, spec: Envelope, now: Timestamp) -> Self {
        let has_new_spec = object.status.observed_generation != object.generation;
        let is_requested = has_new_spec || object.annotation(OPERATION) == Some(RECONCILE);
        let status = object.status.clone();
        Self { extensions, context: &extensions.context, object, spec, status, is_requested, now }
    }

    pub fn cache(&self) -> &'a Cache<Stored<K>> {
        &K::controller(self.extensions).cache
    }

    pub fn region(&self) -> &str {
        &self.spec.common.region
    }

    pub fn namespace(&self) -> &str {
        &self.object.key().namespace
    }

    /// Returns the key of the object called `name` in this object's namespace.
    pub fn sibling(&self, name: &str) -> Key {
        self.object.key().sibling(name)
    }

    /// Returns the objects in the `cache` that were made for this object.
    pub fn owned<T: Cached>(&self, cache: &Cache<T>) -> Vec<Arc<T>> {
        cache.find(&Lookup::MadeFor(self.object.qualified_key()))
    }

    /// Returns the owner that this object's cloud resources are marked with.
    pub fn owner(&self) -> Owner {
        Owner {
            installation: self.context.settings.installation.clone(),
            api_group: K::group(&()).into(),
            kind: String::new(),
            namespace: self.namespace().into(),
            name: self.object.name().into(),
        }
    }

    /// Returns the Shoot and the CloudProfile in the namespace's Cluster, even if we cannot serve them.
    pub fn cluster_context(&self) -> Result<Arc<ClusterContext>, Problem> {
        let cluster = self.extensions.clusters.get(&Key::global(self.namespace()));
        cluster_context(self.namespace(), cluster.as_deref())
    }

    pub fn cluster(&self) -> Result<ClusterConfig, Problem> {
        ClusterConfig::read(self.namespace(), self.cluster_context()?)
    }

    pub fn state(&self) -> InfrastructureState {
        state::read(&self.status)
    }

    pub fn set_state(&mut self, new: &InfrastructureState) {
        state::write(&mut self.status, new);
    }

    /// Whether anything may have been made in the cloud. The project is recorded before the first resource is made.
    pub fn has_recorded_project(&self) -> bool {
        self.state().get(state::PROJECT).is_some()
    }

    pub async fn write_status(&mut self) -> Result<(), Error> {
        let changed = patch::between(&self.object.status, &self.status);
        self.object = self.cache().amend_status(&self.object, changed).await?;
        self.status = self.object.status.clone();
        Ok(())
    }
}
