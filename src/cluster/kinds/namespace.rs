use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::ObjectMeta;

use crate::api::labels::Labels;
use crate::cluster::{Cached, Cluster, Error, Identity};

/// Read live: those of the control cluster are not watched, since we may get only a few by name.
pub async fn namespace(cluster: &Cluster, name: &str) -> Result<ObjectMeta, Error> {
    let namespaces = Api::<core::Namespace>::all(cluster.client());
    Ok(cluster.read(|| format!("get the namespace {name}"), namespaces.get(name)).await?.metadata)
}

/// As a pod's affinity selects it.
pub struct Namespace {
    pub id: Identity,
    pub labels: Labels,
}

impl Cached for Namespace {
    type Wire = core::Namespace;

    fn from_wire(id: Identity, namespace: core::Namespace) -> Self {
        Self { id, labels: namespace.metadata.labels.unwrap_or_default() }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
