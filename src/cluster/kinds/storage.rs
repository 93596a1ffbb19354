//! The storage objects that restrict which nodes a pod with a volume can run on.

use std::collections::BTreeMap;

use engine::schedule::selection::{NODE_NAME, NOT_UP_YET, Requirement, Term, Test};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{
    PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, TopologySelectorLabelRequirement,
    TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1 as storage;

use super::needs;
use crate::api::Quantity;
use crate::api::labels::{self, Labels, REGION, ZONE};
use crate::cluster::{Cached, Identity, Key, Lookup};

/// A PersistentVolumeClaim.
pub struct Claim {
    pub id: Identity,
    pub volume: Option<String>,
    pub class: Option<String>,
    /// The node for which the claim's volume is being provisioned.
    pub selected_node: Option<String>,
    /// The size that the claim asks for, in thousandths of a byte.
    pub size: i64,
    /// The claim's access mode is `ReadWriteOncePod`.
    pub is_for_one_pod: bool,
    /// The claim has an access mode in which several nodes may mount it.
    pub is_shareable: bool,
    pub deleted: bool,
}

/// A PersistentVolume.
pub struct Volume {
    pub id: Identity,
    /// Where the volume can be used, by its node affinity and by its labels. One term of each list must match.
    pub terms: Result<Vec<Vec<Term>>, String>,
    /// The CSI driver that attaches the volume.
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

/// A CSIDriver.
pub struct CsiDriver {
    pub id: Identity,
    /// kube-scheduler puts a new volume only where the driver has published room for it.
    pub publishes_capacity: bool,
}

/// A CSIStorageCapacity: the room that a storage class has for the volumes of some nodes.
pub struct StorageCapacity {
    pub id: Identity,
    pub class: String,
    /// The nodes that it is about. Without a term, it is about none.
    pub nodes: Option<Term>,
    /// The largest volume that can be made, in thousandths of a byte.
    pub max_size: i64,
}

impl StorageCapacity {
    pub fn is_for_single_node(&self) -> bool {
        self.nodes.iter().flatten().any(|requirement| names_a_node(&requirement.key))
    }

    /// Returns the terms for the nodes that it is about, those that are still to come included.
    pub fn terms(&self) -> Vec<Term> {
        with_well_known_zone(self.nodes.iter().cloned().collect())
    }
}

/// The number of volumes that each CSI driver can attach to a node, from its CSINode.
pub struct AttachLimits {
    pub id: Identity,
    pub by_driver: BTreeMap<String, i64>,
}

/// Adds terms for the nodes that are not up yet, with the well-known zone label in place of a CSI driver's own. A Node
/// gets a driver's label only once the driver runs there.
fn with_well_known_zone(mut terms: Vec<Term>) -> Vec<Term> {
    let is_drivers_zone = |key: &str| key != ZONE && key.starts_with("topology.") && key.ends_with("/zone");
    let well_known = |Requirement { key, test }: &Requirement| {
        Requirement::new(if is_drivers_zone(key) { ZONE } else { key }, test.clone())
    };
    let for_new_nodes = terms
        .iter()
        .filter(|term| term.iter().any(|requirement| is_drivers_zone(&requirement.key)))
        .map(|term| term.iter().map(well_known).chain([Requirement::new(NOT_UP_YET, Test::Exists)]).collect());
    terms.extend(for_new_nodes.collect_vec());
    terms
}

/// Returns the terms of kube-scheduler's `VolumeZone` filter, which goes by a volume's labels. It lets a node pass that
/// has neither a zone nor a region.
fn zone_terms(volume: &Labels) -> Vec<Term> {
    let topology = volume.iter().filter(|(key, _)| [ZONE, REGION].contains(&labels::unaliased(key)));
    let one_of = |(key, values): (&String, &String)| {
        Requirement::new(
            labels::unaliased(key),
            Test::In(values.split("__").map(|value| value.trim().into()).collect()),
        )
    };
    let term = topology.map(one_of).collect_vec();
    if term.is_empty() {
        return Vec::new();
    }
    vec![term, [ZONE, REGION].map(|key| Requirement::new(key, Test::DoesNotExist)).into()]
}

/// Returns the CSI driver that has taken the place of an in-tree provisioner, or else the `provisioner` itself.
fn migrated(provisioner: &str) -> &str {
    match provisioner.strip_prefix("kubernetes.io/") {
        Some("cinder") => "cinder.csi.openstack.org",
        Some("aws-ebs") => "ebs.csi.aws.com",
        Some("gce-pd") => "pd.csi.storage.gke.io",
        Some("azure-disk") => "disk.csi.azure.com",
        Some("portworx-volume") => "pxd.portworx.com",
        _ => provisioner,
    }
}

fn csi_driver(spec: &PersistentVolumeSpec) -> Option<String> {
    let in_tree = [
        (spec.cinder.is_some(), "kubernetes.io/cinder"),
        (spec.aws_elastic_block_store.is_some(), "kubernetes.io/aws-ebs"),
        (spec.gce_persistent_disk.is_some(), "kubernetes.io/gce-pd"),
        (spec.azure_disk.is_some(), "kubernetes.io/azure-disk"),
        (spec.portworx_volume.is_some(), "kubernetes.io/portworx-volume"),
    ];
    let in_tree = in_tree.into_iter().find_map(|(is_it, provisioner)| is_it.then(|| migrated(provisioner).to_owned()));
    spec.csi.as_ref().map(|csi| csi.driver.clone()).or(in_tree)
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
            size: needs::amounts(spec.resources.and_then(|resources| resources.requests).as_ref()).get("storage"),
            is_for_one_pod: spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteOncePod"),
            is_shareable: spec.access_modes.iter().flatten().any(|mode| mode.ends_with("Many")),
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
        let terms = needs::node_terms(spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref()));
        let by_labels = zone_terms(&volume.metadata.labels.unwrap_or_default());
        let lists =
            |terms| [with_well_known_zone(terms), by_labels].into_iter().filter(|list| !list.is_empty()).collect();
        let driver = csi_driver(&spec);
        let is_bound = volume.status.and_then(|status| status.phase).is_some_and(|phase| phase == "Bound");
        let claim = spec.claim_ref.unwrap_or_default();
        Self {
            id,
            pins: pins(terms.as_deref().unwrap_or_default(), spec.local.is_some() || spec.host_path.is_some()),
            terms: terms.map(lists),
            driver,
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
            follows_pod: (waits && class.provisioner != "kubernetes.io/no-provisioner")
                .then(|| migrated(&class.provisioner).into()),
            terms: with_well_known_zone(class.allowed_topologies.into_iter().flatten().map(term).collect()),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

impl Cached for CsiDriver {
    type Wire = storage::CSIDriver;

    fn from_wire(id: Identity, driver: storage::CSIDriver) -> Self {
        Self { id, publishes_capacity: driver.spec.storage_capacity == Some(true) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

impl Cached for StorageCapacity {
    type Wire = storage::CSIStorageCapacity;

    fn from_wire(id: Identity, wire: storage::CSIStorageCapacity) -> Self {
        let size = wire.maximum_volume_size.or(wire.capacity).and_then(|size| size.0.parse::<Quantity>().ok());
        Self {
            id,
            class: wire.storage_class_name,
            nodes: needs::label_term(wire.node_topology.as_ref()).ok().flatten(),
            max_size: size.map_or(0, |size| size.saturated_millis()),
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
