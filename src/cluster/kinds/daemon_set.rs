use engine::schedule::{Needs, Shared};
use k8s_openapi::api::apps::v1 as apps;

use super::needs;
use crate::api::labels::Labels;
use crate::cluster::{Cached, Identity};

pub struct DaemonSet {
    pub id: Identity,
    /// The scheduling needs of the pod template, or `None` if they cannot be read or the DaemonSet is being deleted.
    pub needs: Option<Needs>,
    pub labels: Shared<Labels>,
    pub generation: Option<i64>,
}

impl Cached for DaemonSet {
    type Wire = apps::DaemonSet;

    fn from_wire(id: Identity, set: apps::DaemonSet) -> Self {
        let template = set.spec.unwrap_or_default().template;
        let labels = template.metadata.and_then(|metadata| metadata.labels).unwrap_or_default();
        let needs = if set.metadata.deletion_timestamp.is_some() {
            None
        } else {
            template.spec.and_then(|spec| needs::read(&id.key.namespace, &labels, &spec, None).into_complete())
        };
        Self { id, needs, labels: Shared::new(labels), generation: set.metadata.generation }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
