use engine::schedule::{Needs, Shared};
use jiff::Timestamp;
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
    /// When anything but its status was last written.
    pub edited: Timestamp,
}

impl Cached for DaemonSet {
    type Wire = apps::DaemonSet;

    fn from_wire(id: Identity, set: apps::DaemonSet) -> Self {
        let edits = set.metadata.managed_fields.iter().flatten().filter(|write| write.subresource.is_none());
        let times = edits.map(|write| &write.time).chain([&set.metadata.creation_timestamp]);
        let edited = times.flatten().map(|time| time.0).max().unwrap_or_default();
        let template = set.spec.unwrap_or_default().template;
        let labels = template.metadata.and_then(|metadata| metadata.labels).unwrap_or_default();
        let needs = if set.metadata.deletion_timestamp.is_some() {
            None
        } else {
            template.spec.and_then(|spec| needs::read(&id.key.namespace, &labels, &spec, None).into_complete())
        };
        Self { id, needs, labels: Shared::new(labels), generation: set.metadata.generation, edited }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
