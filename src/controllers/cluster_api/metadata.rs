//! Labels and annotations that flow from a deployment to a set, its Machines and their providers' objects.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use machinist::api::Kind;
use machinist::api::cluster_api::{Metadata, names};
use machinist::cluster::Stored;
use serde_json::{Value, json};

/// The keys of the labels and of the annotations that were last passed on to an object.
type Record = [Vec<String>; 2];

/// The parts of an object's metadata that we write.
#[derive(Clone, Default)]
pub struct Marks {
    pub metadata: Metadata,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
}

impl Marks {
    pub fn of<K: Kind>(object: &Stored<K>) -> Self {
        let metadata = Metadata { labels: object.labels.clone(), annotations: object.annotations.clone() };
        Self { metadata, finalizers: object.finalizers.clone(), owners: object.owners.clone() }
    }

    pub fn of_external(object: &ObjectMeta) -> Self {
        let ObjectMeta { labels, annotations, finalizers, owner_references, .. } = object.clone();
        let metadata = Metadata { labels: labels.unwrap_or_default(), annotations: annotations.unwrap_or_default() };
        Self { metadata, finalizers: finalizers.unwrap_or_default(), owners: owner_references.unwrap_or_default() }
    }

    /// For a new object, which is for the same controller as its `parent`.
    pub fn inheriting<K: Kind>(parent: &Stored<K>, flowing: &Metadata) -> Self {
        let mut marks = Self { owners: vec![parent.as_controller()], ..Self::default() };
        marks.receive(flowing);
        let filter = parent.labels.get(names::WATCH_FILTER).or(flowing.labels.get(names::WATCH_FILTER));
        marks.metadata.labels.extend(filter.map(|value| (names::WATCH_FILTER.into(), value.clone())));
        marks
    }

    fn record(&self) -> Record {
        self.metadata
            .annotations
            .get(names::PROPAGATED)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    /// What was passed on to it, and goes further.
    pub fn received(&self) -> Metadata {
        let ([labels, annotations], mut received) = (self.record(), self.metadata.clone());
        received.labels.retain(|key, _| labels.contains(key) || key == names::CLUSTER_NAME);
        received.annotations.retain(|key, _| annotations.contains(key));
        received
    }

    /// Takes on what is `flowing`, and drops what no longer is. The watch filter stays: changing it is a hand-over.
    pub fn receive(&mut self, flowing: &Metadata) {
        let (before, mut flowing) = (self.record(), flowing.clone());
        flowing.labels.remove(names::WATCH_FILTER);
        flowing.annotations.remove(names::PROPAGATED);
        let now: Record = [&flowing.labels, &flowing.annotations].map(|entries| entries.keys().cloned().collect());
        let Metadata { labels, annotations } = &mut self.metadata;
        for ((entries, before), new) in
            [labels, annotations].into_iter().zip(before).zip([flowing.labels, flowing.annotations])
        {
            entries.retain(|key, _| !before.contains(key));
            entries.extend(new);
        }
        self.annotate(names::PROPAGATED, Some(json!(now).to_string()));
    }

    pub fn annotate(&mut self, key: &str, value: Option<String>) {
        self.metadata.annotations.remove(key);
        self.metadata.annotations.extend(value.map(|value| (key.into(), value)));
    }

    pub fn hold(&mut self, finalizer: &str) {
        if !self.finalizers.iter().any(|held| held == finalizer) {
            self.finalizers.push(finalizer.into());
        }
    }

    /// Labels it, and makes the Cluster an owner of one that nothing controls, so that they go and move together.
    pub fn place(&mut self, cluster: &str, owner: Option<OwnerReference>) {
        self.metadata.labels.insert(names::CLUSTER_NAME.into(), cluster.into());
        if let Some(owner) = owner.filter(|_| !self.owners.iter().any(|other| other.controller == Some(true))) {
            let is_namesake = |other: &OwnerReference| (&other.kind, &other.name) == (&owner.kind, &owner.name);
            if !self.owners.iter().any(|other| other.uid == owner.uid) {
                self.owners.retain(|other| !is_namesake(other));
                self.owners.push(owner);
            }
        }
    }

    /// As it stands in an object, for comparing.
    pub fn beside(&self, spec: &impl serde::Serialize) -> Value {
        let Self { metadata: Metadata { labels, annotations }, finalizers, owners } = self;
        let metadata =
            json!({"labels": labels, "annotations": annotations, "finalizers": finalizers, "ownerReferences": owners});
        json!({"metadata": metadata, "spec": spec})
    }

    pub fn named(self, namespace: &str, name: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.into()),
            namespace: Some(namespace.into()),
            labels: Some(self.metadata.labels),
            annotations: Some(self.metadata.annotations),
            finalizers: Some(self.finalizers),
            owner_references: Some(self.owners),
            ..ObjectMeta::default()
        }
    }
}
