//! Labels and annotations that propagate from a deployment to a set, to its Machines, and to their providers' objects.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use machinist::api::cluster_api::{Metadata, names};
use machinist::cluster::{Meta, patch};
use serde::Serialize;
use serde_json::{Value, json};

/// The keys of the labels, and those of the annotations, that were last propagated to an object.
type PropagatedKeys = [Vec<String>; 2];

/// The parts of an object's metadata that we write.
#[derive(Clone, Default, PartialEq)]
pub struct ManagedMetadata {
    pub entries: Metadata,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
}

impl ManagedMetadata {
    pub fn of(object: &Meta) -> Self {
        let entries = Metadata { labels: object.labels.clone(), annotations: object.annotations.clone() };
        Self { entries, finalizers: object.finalizers.clone(), owners: object.owners.clone() }
    }

    pub fn of_external(object: &ObjectMeta) -> Self {
        let ObjectMeta { labels, annotations, finalizers, owner_references, .. } = object.clone();
        let entries = Metadata { labels: labels.unwrap_or_default(), annotations: annotations.unwrap_or_default() };
        Self { entries, finalizers: finalizers.unwrap_or_default(), owners: owner_references.unwrap_or_default() }
    }

    /// Returns the metadata of a new child of the `parent`.
    pub fn for_child(parent: &Meta, propagated: &Metadata) -> Self {
        let mut metadata = Self { owners: vec![parent.as_controller()], ..Self::default() };
        metadata.receive(propagated);
        metadata
    }

    fn propagated_keys(&self) -> PropagatedKeys {
        self.entries
            .annotations
            .get(names::PROPAGATED)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    /// Returns what was propagated to the object, which is also what it propagates further.
    pub fn received(&self) -> Metadata {
        let [labels, annotations] = self.propagated_keys();
        let mut received = self.entries.clone();
        received.labels.retain(|key, _| labels.contains(key) || key == names::CLUSTER_NAME);
        received.annotations.retain(|key, _| annotations.contains(key));
        received
    }

    /// Takes on what is `propagated`, and drops what no longer is.
    pub fn receive(&mut self, propagated: &Metadata) {
        let Metadata { labels, mut annotations } = propagated.clone();

        annotations.remove(names::PROPAGATED);
        let keys: PropagatedKeys = [&labels, &annotations].map(|entries| entries.keys().cloned().collect());

        let [old_labels, old_annotations] = self.propagated_keys();
        self.entries.labels.retain(|key, _| !old_labels.contains(key));
        self.entries.labels.extend(labels);
        self.entries.annotations.retain(|key, _| !old_annotations.contains(key));
        self.entries.annotations.extend(annotations);
        self.annotate(names::PROPAGATED, Some(json!(keys).to_string()));
    }

    /// Sets an annotation, or with `None` removes it.
    pub fn annotate(&mut self, key: &str, value: Option<String>) {
        match value {
            Some(value) => self.entries.annotations.insert(key.into(), value),
            None => self.entries.annotations.remove(key),
        };
    }

    pub fn add_finalizer(&mut self, finalizer: &str) {
        if !self.finalizers.iter().any(|held| held == finalizer) {
            self.finalizers.push(finalizer.into());
        }
    }

    pub fn label_with_cluster(&mut self, cluster: &str) {
        self.entries.labels.insert(names::CLUSTER_NAME.into(), cluster.into());
    }

    /// Makes the Cluster an owner of an object that has no controller, so that they are deleted and moved together.
    pub fn own_by_cluster(&mut self, cluster: Option<OwnerReference>) {
        let Some(cluster) = cluster else { return };
        if !self.owners.iter().any(|owner| owner.controller == Some(true) || owner.uid == cluster.uid) {
            self.owners.retain(|owner| owner.kind != cluster.kind || owner.name != cluster.name);
            self.owners.push(cluster);
        }
    }

    /// Returns the patch that turns the metadata `before` into this.
    pub fn patch_from(&self, before: &Self) -> Option<Value> {
        self.patch_with_spec(before, &(), &())
    }

    /// Like [`Self::patch_from`], for a change of the spec too.
    pub fn patch_with_spec<S: Serialize + PartialEq>(
        &self,
        before: &Self,
        old_spec: &S,
        new_spec: &S,
    ) -> Option<Value> {
        // Most reconciles change nothing, and comparing is much cheaper than serialising.
        if self == before && new_spec == old_spec {
            return None;
        }
        patch::between(&before.json(old_spec), &self.json(new_spec))
    }

    fn json(&self, spec: &impl Serialize) -> Value {
        let Self { entries: Metadata { labels, annotations }, finalizers, owners } = self;
        let metadata =
            json!({"labels": labels, "annotations": annotations, "finalizers": finalizers, "ownerReferences": owners});
        json!({"metadata": metadata, "spec": spec})
    }

    pub fn into_object_meta(self, namespace: &str, name: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.into()),
            namespace: Some(namespace.into()),
            labels: Some(self.entries.labels),
            annotations: Some(self.entries.annotations),
            finalizers: Some(self.finalizers),
            owner_references: Some(self.owners),
            ..ObjectMeta::default()
        }
    }
}
