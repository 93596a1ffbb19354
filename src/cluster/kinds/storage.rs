//! What ties a pod with a volume to some nodes.

use std::collections::BTreeMap;

use engine::schedule::selection::{Requirement, Term, Test};
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, TopologySelectorLabelRequirement, TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1 as storage;

use super::needs;
use crate::api::labels::{self, ZONE};
use crate::cluster::{Cached, Identity};

/// A PersistentVolumeClaim.
pub struct Claim {
    pub id: Identity,
    pub volume: Option<String>,
    pub class: Option<String>,
    /// Its volume is being made for this node.
    pub selected_node: Option<String>,
    pub deleted: bool,
}

/// A PersistentVolume.
pub struct Volume {
    pub id: Identity,
    /// Where it can be reached: anywhere if there are none.
    pub terms: Result<Vec<Term>, String>,
    pub driver: Option<String>,
}

pub struct StorageClass {
    pub id: Identity,
    /// Its driver, if that makes a volume once it knows the pod's node.
    pub follows_pod: Option<String>,
    pub terms: Vec<Term>,
}

/// A CSINode.
pub struct AttachLimits {
    pub id: Identity,
    pub by_driver: BTreeMap<String, i64>,
}

/// A CSI driver has a zone label of its own, which a Node gets only once the driver runs there.
fn by_usual_zone(mut terms: Vec<Term>) -> Vec<Term> {
    let own =
        terms.iter_mut().flatten().filter(|each| each.key.starts_with("topology.") && each.key.ends_with("/zone"));
    own.for_each(|requirement| requirement.key = ZONE.into());
    terms
}

impl Cached for Claim {
    type Wire = PersistentVolumeClaim;

    fn from_wire(id: Identity, PersistentVolumeClaim { metadata, spec, .. }: PersistentVolumeClaim) -> Self {
        let spec = spec.unwrap_or_default();
        Self {
            id,
            volume: spec.volume_name.filter(|name| !name.is_empty()),
            class: spec.storage_class_name.filter(|name| !name.is_empty()),
            selected_node: metadata.annotations.and_then(|mut all| all.remove("volume.kubernetes.io/selected-node")),
            deleted: metadata.deletion_timestamp.is_some(),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

impl Cached for Volume {
    type Wire = PersistentVolume;

    fn from_wire(id: Identity, volume: PersistentVolume) -> Self {
        let spec = volume.spec.unwrap_or_default();
        let required = spec.node_affinity.and_then(|affinity| affinity.required);
        let terms = needs::node_terms(required.as_ref()).map(by_usual_zone);
        Self { id, terms, driver: spec.csi.map(|csi| csi.driver) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

impl Cached for StorageClass {
    type Wire = storage::StorageClass;

    fn from_wire(id: Identity, class: storage::StorageClass) -> Self {
        let requirement = |TopologySelectorLabelRequirement { key, values }| {
            Requirement::new(labels::unaliased(&key), Test::In(values))
        };
        let term =
            |term: TopologySelectorTerm| term.match_label_expressions.into_iter().flatten().map(requirement).collect();
        let waits = class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer");
        Self {
            id,
            follows_pod: Some(class.provisioner).filter(|driver| waits && driver != "kubernetes.io/no-provisioner"),
            terms: by_usual_zone(class.allowed_topologies.into_iter().flatten().map(term).collect()),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

impl Cached for AttachLimits {
    type Wire = storage::CSINode;

    fn from_wire(id: Identity, node: storage::CSINode) -> Self {
        let limits =
            node.spec.drivers.into_iter().filter_map(|driver| Some((driver.name, driver.allocatable?.count?.into())));
        Self { id, by_driver: limits.collect() }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
