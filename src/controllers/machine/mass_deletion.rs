//! Noticing that a Machine was deleted only because its namespace or a CRD was. One such slip must not delete a fleet.

use std::collections::HashMap;
use std::sync::Arc;

use engine::lifecycle::Cascade;
use engine::schedule::Shared;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use machinist::cluster::kinds::is_namespace_deleted;
use machinist::cluster::{Cluster, Error, SharedRead};
use parking_lot::Mutex;

use crate::controllers::Context;

#[derive(Default)]
pub struct MassDeletions {
    namespaces: Mutex<HashMap<Shared<str>, Arc<SharedRead<bool>>>>,
    definitions: SharedRead<Option<&'static str>>,
}

impl MassDeletions {
    /// Read live: a Machine's deletion may reach us before its cause does.
    pub async fn find(
        &self,
        context: &Context,
        namespace: &Shared<str>,
        definitions: &[&'static str],
    ) -> Result<Option<Cascade>, Error> {
        // Gardener's role may read neither.
        let (control, may_read) = (&context.control, !context.gardener.take_over);
        if !namespace.is_empty() {
            let read = self.namespaces.lock().entry(namespace.clone()).or_default().clone();
            if read.get(is_namespace_deleted(control, namespace, may_read)).await? {
                return Ok(Some(Cascade::Namespace));
            }
        }
        let definitions = if may_read { definitions } else { &[] };
        Ok(self.definitions.get(first_deleted(control, definitions)).await?.map(Cascade::Definition))
    }
}

async fn first_deleted(cluster: &Cluster, names: &[&'static str]) -> Result<Option<&'static str>, Error> {
    let definitions = kube::Api::<CustomResourceDefinition>::all(cluster.client());
    for &name in names {
        match cluster.read(|| format!("get CustomResourceDefinition {name}"), definitions.get_metadata_opt(name)).await
        {
            Ok(Some(stored)) if stored.metadata.deletion_timestamp.is_none() => {}
            Ok(_) => return Ok(Some(name)),
            // The manager runs without this right.
            Err(error) if error.is_forbidden() => break,
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}
