//! Noticing that an object was deleted only because its namespace or a CRD was. One such slip must not delete a fleet.

use std::collections::HashMap;
use std::sync::Arc;

use engine::lifecycle::Cascade;
use engine::schedule::Shared;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use machinist::cluster::kinds::is_namespace_deleted;
use machinist::cluster::{Cluster, Error, SharedRead};
use parking_lot::Mutex;

use super::Context;

/// The reads that all objects of one kind share which are deleted at the same time.
#[derive(Default)]
pub struct Cascades {
    namespaces: Mutex<HashMap<Shared<str>, Arc<SharedRead<bool>>>>,
    crds: SharedRead<Option<&'static str>>,
}

impl Cascades {
    /// This reads from the API server itself, since a Machine's deletion may reach us before its cause does.
    pub async fn find(
        &self,
        context: &Context,
        namespace: Option<&Shared<str>>,
        crds: &[&'static str],
    ) -> Result<Option<Cascade>, Error> {
        // The role of machine-controller-manager, which a take-over runs with, may read neither namespaces nor CRDs.
        let may_read = !context.settings.take_over;
        if let Some(namespace) = namespace.filter(|namespace| !namespace.is_empty()) {
            let read = self.namespaces.lock().entry(namespace.clone()).or_default().clone();
            if read.get(is_namespace_deleted(&context.control, namespace, may_read)).await? {
                return Ok(Some(Cascade::Namespace));
            }
        }
        let crds = if may_read { crds } else { &[] };
        Ok(self.crds.get(first_deleted(&context.control, crds)).await?.map(Cascade::Crd))
    }
}

async fn first_deleted(cluster: &Cluster, names: &[&'static str]) -> Result<Option<&'static str>, Error> {
    let crds = kube::Api::<CustomResourceDefinition>::all(cluster.client());
    for &name in names {
        match cluster.read(|| format!("get CustomResourceDefinition {name}"), crds.get_metadata_opt(name)).await {
            Ok(Some(stored)) if stored.metadata.deletion_timestamp.is_none() => {}
            Ok(_) => return Ok(Some(name)),
            // The right to read CRDs is optional.
            Err(error) if error.is_forbidden() => break,
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}
