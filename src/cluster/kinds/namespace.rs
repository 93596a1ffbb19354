use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};

use crate::api::labels::Labels;
use crate::cluster::{Cached, Cluster, Error, Identity};

/// Read live: those of the control cluster are not watched, since we may get only a few by name.
pub async fn namespace(cluster: &Cluster, name: &str) -> Result<ObjectMeta, Error> {
    let namespaces = Api::<core::Namespace>::all(cluster.client());
    Ok(cluster.read(|| format!("get the namespace {name}"), namespaces.get(name)).await?.metadata)
}

/// Read live. Without the right to read it, a dry run tells: a namespace that is being deleted takes no new object.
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
    let (events, dry_run) =
        (Api::namespaced(cluster.client(), name), PostParams { dry_run: true, field_manager: None });
    let action = || format!("find out whether the namespace {name} is being deleted");
    match cluster.read(action, events.create(&dry_run, &event)).await {
        Err(error) if error.has_cause("NamespaceTerminating") => Ok(true),
        outcome => outcome.map(|_| false),
    }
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
