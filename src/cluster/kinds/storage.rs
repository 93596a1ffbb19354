//! The storage objects that restrict which nodes a pod with a volume can run on.

use std::collections::BTreeMap;

use engine::schedule::selection::{NODE_NAME, Requirement, Term, Test};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, TopologySelectorLabelRequirement, TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1 as storage;

use super::needs;
use crate::api::labels::{self, ZONE};
use crate::cluster::{Cached, Identity, Key, Lookup};

/// A PersistentVolumeClaim.
pub struct Claim {
    pub id: Identity,
    pub volume: Option<String>,
    pub class: Option<String>,
    /// The node for which the claim's volume is being provisioned.
    pub selected_node: Option<String>,
    pub deleted: bool,
}

/// A PersistentVolume.
pub struct Volume {
    pub id: Identity,
    /// The node affinity terms that say where the volume can be used. With no terms it can be used anywhere.
    pub terms: Result<Vec<Term>, String>,
    pub driver: Option<String>,
    /// The volume's claim, while the volume is Bound.
    pub bound_to: Option<Key>,
    /// The keys and values of the labels that select the nodes on whose own disks the volume lives.
    pub pins: Vec<(String, String)>,
}

pub struct StorageClass {
    pub id: Identity,
    /// The class's provisioner, if it creates a volume only once the pod's node is known (`WaitForFirstConsumer`).
    pub follows_pod: Option<String>,
    pub terms: Vec<Term>,
}

/// The number of volumes that each CSI driver can attach to a node, from its CSINode.
pub struct AttachLimits {
    pub id: Identity,
    pub by_driver: BTreeMap<String, i64>,
}

/// Replaces CSI drivers' own zone labels with the well-known zone label, since a Node gets a driver's label only once
/// the driver runs there.
fn with_well_known_zone(mut terms: Vec<Term>) -> Vec<Term> {
    for requirement in terms.iter_mut().flatten() {
        if requirement.key.starts_with("topology.") && requirement.key.ends_with("/zone") {
            requirement.key = ZONE.into();
        }
    }
    terms
}

/// Whether the label identifies a single node. Each driver of local storage has its own such label, for example
/// `topology.topolvm.io/node` or `openebs.io/nodeid`.
fn names_a_node(key: &str) -> bool {
    let word = key.rsplit(['/', '.']).next().unwrap_or_default().replace(['-', '_'], "").to_ascii_lowercase();
    key == NODE_NAME || ["hostname", "host", "node", "nodename", "nodeid"].iter().any(|end| word.ends_with(end))
}

/// Returns the labels that pin a volume to nodes. A `local` or `hostPath` volume (`is_local_path`) is pinned whichever
/// label selects its node.
fn pins(terms: &[Term], is_local_path: bool) -> Vec<(String, String)> {
    let mut pins = Vec::new();
    for term in terms {
        let by_any_label = is_local_path && !term.iter().any(|requirement| names_a_node(&requirement.key));
        for Requirement { key, test } in term {
            if let Test::In(values) = test
                && (by_any_label || names_a_node(key))
            {
                pins.extend(values.iter().map(|value| (key.clone(), value.clone())));
            }
        }
    }
    pins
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
        let terms = needs::node_terms(required.as_ref());
        let is_bound = volume.status.and_then(|status| status.phase).is_some_and(|phase| phase == "Bound");
        let claim = spec.claim_ref.unwrap_or_default();
        Self {
            id,
            pins: pins(terms.as_deref().unwrap_or_default(), spec.local.is_some() || spec.host_path.is_some()),
            terms: terms.map(with_well_known_zone),
            driver: spec.csi.map(|csi| csi.driver),
            bound_to: is_bound.then(|| Key::new(&claim.namespace.unwrap_or_default(), &claim.name.unwrap_or_default())),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    /// Indexes a Bound local volume by its pins. A pin's value is also indexed as a node name: most often it is the
    /// Node's name, and the name is all that is known once the Node is deleted.
    fn lookups(&self) -> Vec<Lookup> {
        if self.bound_to.is_none() {
            return Vec::new();
        }
        let each = |(key, value): &(String, String)| {
            [Lookup::LocalVolume, Lookup::pinned_to(key, value), Lookup::OnNode(value.as_str().into())]
        };
        self.pins.iter().flat_map(each).unique().collect()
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
            terms: with_well_known_zone(class.allowed_topologies.into_iter().flatten().map(term).collect()),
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bound_volume_is_local_if_its_affinity_names_a_node() {
        let csi = json!({"csi": {"driver": "d", "volumeHandle": "1"}});
        let path = json!({"local": {"path": "/disk"}});
        for (source, key, phase, is_local) in [
            (&path, "kubernetes.io/hostname", "Bound", true),
            (&path, "kubernetes.io/hostname", "Released", false),
            (&path, "kubernetes.io/hostname", "Available", false),
            (&path, "example.com/disk", "Bound", true),
            (&csi, "kubernetes.io/hostname", "Bound", true),
            (&csi, "topology.topolvm.io/node", "Bound", true),
            (&csi, "openebs.io/nodeid", "Bound", true),
            (&csi, "topology.kubernetes.io/zone", "Bound", false),
            (&csi, "topology.cinder.csi.openstack.org/zone", "Bound", false),
        ] {
            let mut spec = source.clone();
            let term = json!([{"key": key, "operator": "In", "values": ["one"]}]);
            spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": term}]}});
            let wire: PersistentVolume =
                serde_json::from_value(json!({"spec": spec, "status": {"phase": phase}})).unwrap();
            let lookups = Volume::from_wire(Identity::of(&wire.metadata), wire).lookups();
            assert_eq!(lookups.contains(&Lookup::pinned_to(key, "one")), is_local, "{key} {phase}");
        }
    }
}
