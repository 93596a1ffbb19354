//! What is on a machine's node, as the engine needs it to say what keeps that node.

use std::sync::Arc;

use engine::keep::{self, Blocker, Forbids, LocalVolume, Mark, Removal};
use engine::schedule::selection::{HOSTNAME, NODE_NAME};
use itertools::Itertools;
use machinist::api::gardener::names::{SCALE_DOWN_DISABLED, SCALE_DOWN_DISABLED_BY_US};
use machinist::api::karpenter::names::{DO_NOT_CONSOLIDATE, DO_NOT_DISRUPT};
use machinist::api::labels::Labels;
use machinist::api::removal::{self, VM_GONE, VOLUME_PINS};
use machinist::cluster::kinds::{Node, Pod, Volume};
use machinist::cluster::{Lookup, Stored};

use super::{MachineKind, Reach, Target};

#[derive(Clone)]
pub struct Occupancy {
    pub target: Arc<Target>,
    /// Volumes name a Node that has been deleted all the same.
    node_name: Arc<str>,
    node: Option<Arc<Node>>,
    /// They stand in for the labels of a Node that has been deleted.
    recorded_pins: Labels,
    marks: Vec<Mark>,
    may_discard_volumes: bool,
}

fn marks(annotations: &Labels) -> impl Iterator<Item = Mark> {
    let is_true = |key| annotations.get(key).is_some_and(|value| value == "true");
    let known = [
        (DO_NOT_DISRUPT, Forbids::Disruption, annotations.contains_key(DO_NOT_DISRUPT)),
        (SCALE_DOWN_DISABLED, Forbids::ScaleDown, is_true(SCALE_DOWN_DISABLED) && !is_true(SCALE_DOWN_DISABLED_BY_US)),
        (DO_NOT_CONSOLIDATE, Forbids::Consolidation, is_true(DO_NOT_CONSOLIDATE)),
    ];
    known.into_iter().filter_map(|(annotation, forbids, is_set)| is_set.then_some(Mark { annotation, forbids }))
}

impl Occupancy {
    /// `None` if the machine never had a Node, or its cluster cannot be seen.
    ///
    /// On local volumes the Node has the first word, then the Machine, and then its pool.
    pub fn of<K: MachineKind>(machine: &Stored<K>, reach: &Reach, pool_consent: Option<bool>) -> Option<Self> {
        let node = reach.node(&K::record(machine));
        let consent = removal::consent(&machine.annotations).or(pool_consent);
        let mut occupancy = Self::of_node(reach.target()?, node, K::last_node_name(machine), consent)?;
        occupancy.marks.extend(marks(&machine.annotations));
        occupancy.marks.dedup();
        occupancy.may_discard_volumes |= machine.annotation(VM_GONE).is_some();
        let pins = machine.annotation(VOLUME_PINS).unwrap_or_default().split(',').filter_map(|pin| pin.split_once('='));
        occupancy.recorded_pins = pins.map(|(key, value)| (key.into(), value.into())).collect();
        Some(occupancy)
    }

    /// The `consent` holds unless the Node speaks for itself.
    pub fn of_node(
        target: Arc<Target>,
        node: Option<Arc<Node>>,
        name: Option<&str>,
        consent: Option<bool>,
    ) -> Option<Self> {
        let annotations = node.as_ref().map(|node| &node.settings.annotations);
        Some(Self {
            target,
            node_name: node.as_ref().map(|node| node.id.key.name.clone()).or_else(|| name.map(Into::into))?,
            recorded_pins: Labels::new(),
            marks: annotations.into_iter().flat_map(marks).collect(),
            may_discard_volumes: annotations.and_then(removal::consent).or(consent).unwrap_or(false),
            node,
        })
    }

    pub fn blockers(&self, removal: Removal) -> Vec<Blocker> {
        self.blockers_among(&self.pods(), removal)
    }

    /// As if these were its pods.
    pub fn blockers_among(&self, pods: &[Arc<Pod>], removal: Removal) -> Vec<Blocker> {
        let node = keep::Node {
            name: self.node_name.to_string(),
            marks: self.marks.clone(),
            local_volumes: self.local_volumes(),
            may_discard_volumes: self.may_discard_volumes,
            pods: pods.iter().map(|pod| self.target.weigh(pod)).collect(),
        };
        keep::blockers(&node, removal)
    }

    /// The first of the keepers that are local volumes. It is cheap where the cluster has none.
    pub fn kept_volume(&self, removal: Removal) -> Option<Blocker> {
        let blockers = self.target.has_local_volumes().then(|| self.blockers_among(&[], removal))?;
        blockers.into_iter().find(Blocker::is_local_volume)
    }

    pub fn may_discard_volumes(&self) -> bool {
        self.may_discard_volumes
    }

    /// All whose data would go with the VM, with consent or without.
    pub fn local_volumes(&self) -> Vec<LocalVolume> {
        let describe = |volume: &Arc<Volume>| {
            Some(LocalVolume { name: volume.id.key.name.to_string(), claim: volume.bound_to.as_ref()?.to_string() })
        };
        self.lasting_volumes().iter().filter_map(describe).collect()
    }

    /// The value for [`VOLUME_PINS`], if it has local volumes.
    pub fn volume_pins(&self) -> Option<String> {
        let volumes = Some(self.lasting_volumes()).filter(|volumes| !volumes.is_empty())?;
        let labels = self.labels();
        let pins = volumes.iter().flat_map(|volume| &volume.pins);
        let own = pins.filter(|(key, value)| labels.get(key) == Some(value) || **value == *self.node_name);
        Some(own.map(|(key, value)| format!("{key}={value}")).sorted().dedup().join(","))
    }

    fn labels(&self) -> Labels {
        let mut labels = self.node.as_ref().map_or(&self.recorded_pins, |node| &node.settings.labels).clone();
        labels.insert(NODE_NAME.into(), self.node_name.to_string());
        labels.entry(HOSTNAME.into()).or_insert_with(|| self.node_name.to_string());
        labels
    }

    fn lasting_volumes(&self) -> Vec<Arc<Volume>> {
        if !self.target.has_local_volumes() {
            return Vec::new();
        }
        let mut lookups = self.labels().iter().map(|(key, value)| Lookup::pinned_to(key, value)).collect_vec();
        lookups.extend(self.node.is_none().then(|| Lookup::OnNode((*self.node_name).into())));

        let found = lookups.iter().flat_map(|lookup| self.target.volumes.find(lookup));
        found.unique_by(|volume| volume.id.uid.clone()).filter(|volume| !self.is_scratch(volume)).collect()
    }

    /// An ephemeral volume ends with its pod, wherever that goes.
    fn is_scratch(&self, volume: &Volume) -> bool {
        volume.bound_to.as_ref().is_some_and(|claim| self.pods().iter().any(|pod| pod.owns_claim(claim)))
    }

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.node.as_ref().map(|node| self.target.pods_on(node)).unwrap_or_default()
    }
}
