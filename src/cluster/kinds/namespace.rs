use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{ListParams, ObjectMeta, PostParams};

use crate::api::labels::Labels;
use crate::cluster::{Cached, Cluster, Error, Identity};

/// Reads a namespace's metadata from the API server. The control cluster's namespaces are not watched, since we may
/// only have permission to get a few by name.
pub async fn namespace(cluster: &Cluster, name: &str) -> Result<ObjectMeta, Error> {
    let namespaces = Api::<core::Namespace>::all(cluster.client());
    Ok(cluster.read(|| format!("get the namespace {name}"), namespaces.get(name)).await?.metadata)
}

/// Returns the uid of `kube-system`, which tells one cluster from another, or `None` if it may not be read.
pub async fn cluster_uid(cluster: &Cluster) -> Result<Option<String>, Error> {
    let namespaces = Api::<core::Namespace>::all(cluster.client());
    let kube_system = ListParams::default().fields("metadata.name=kube-system");
    match cluster.read(|| "list namespaces".into(), namespaces.list_metadata(&kube_system)).await {
        Err(error) if error.is_permanent() => Ok(None),
        listed => Ok(listed?.into_iter().find_map(|namespace| namespace.metadata.uid)),
    }
}

/// Asks the API server whether the namespace is being deleted. Without permission to read the namespace, a dry-run
/// create gives the answer, since a terminating namespace accepts no new object.
pub async fn is_namespace_deleted(cluster: &Cluster, name: &str, may_read: bool) -> Result<bool, Error> {
    if may_read {
        match namespace(cluster, name).await {
            Err(error) if error.is_forbidden() => {}
            read => return Ok(read?.deletion_timestamp.is_some()),
        }
    }
    let event = core::Event {
        metadata: ObjectMeta { generate_name: Some("machinist-".into()), ..ObjectMeta::default() },
        involved_object: core::ObjectReference { namespace: Some(name.into()), ..Default::default() },
        ..Default::default()
    };
    let events = Api::namespaced(cluster.client(), name);
    let dry_run = PostParams { dry_run: true, field_manager: None };
    let action = || format!("find out whether the namespace {name} is being deleted");
    match cluster.read(action, events.create(&dry_run, &event)).await {
        Err(error) if error.has_cause("NamespaceTerminating") => Ok(true),
        outcome => outcome.map(|_| false),
    }
}

/// A Namespace with its labels, by which a pod's affinity selects it.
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
