use std::sync::Arc;

use crate::api::Invalid;
use crate::api::extensions::{self, ClusterContext, ControlPlane, Envelope, Infrastructure, Worker};
use crate::cluster::{Cached, Identity, Indexed, Key, Lookup, Stored};

/// Gardener's Cluster, which is named after the namespace that it describes.
pub struct Description {
    pub id: Identity,
    pub context: Result<Arc<ClusterContext>, Invalid>,
}

impl Cached for Description {
    type Wire = extensions::Cluster;

    fn from_wire(id: Identity, cluster: Self::Wire) -> Self {
        Self { id, context: ClusterContext::read(&cluster.spec).map(Arc::new) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

fn lookups<K: Indexed<Spec = Envelope>>(object: &Stored<K>) -> Vec<Lookup> {
    let Ok(spec) = &object.spec else { return Vec::new() };
    if !spec.is_ours() {
        return Vec::new();
    }
    let key = object.key();
    let credentials = spec.common.secret_ref.resolve(&key.namespace).map(|(namespace, name)| Key::new(namespace, name));
    let pools = spec.rest.0.get("pools").and_then(|pools| pools.as_array()).into_iter().flatten();
    let user_data = pools.filter_map(|pool| Some(key.sibling(pool["userDataSecretRef"]["name"].as_str()?)));
    let secrets: std::collections::BTreeSet<Key> = credentials.into_iter().chain(user_data).collect();
    secrets.into_iter().map(Lookup::UsesSecret).chain([Lookup::InNamespace(key.namespace.clone())]).collect()
}

impl Indexed for Infrastructure {
    type State = ();

    fn lookups(object: &Stored<Self>) -> Vec<Lookup> {
        lookups(object)
    }
}

impl Indexed for ControlPlane {
    type State = ();

    fn lookups(object: &Stored<Self>) -> Vec<Lookup> {
        lookups(object)
    }
}

impl Indexed for Worker {
    type State = ();

    fn lookups(object: &Stored<Self>) -> Vec<Lookup> {
        lookups(object)
    }
}
