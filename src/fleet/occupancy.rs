//! What is on a machine's node, as the engine needs it to say what blocks the removal of that node.

use std::sync::Arc;

use super::{emptying, successors};
use engine::keep::{self, Blocker, Forbids, LocalVolume, Mark, Removal};
use engine::schedule::selection::{HOSTNAME, NODE_NAME};
use itertools::Itertools;
use machinist::api::labels::Labels;
use machinist::api::names::{DO_NOT_CONSOLIDATE, DO_NOT_DISRUPT, SCALE_DOWN_DISABLED, SCALE_DOWN_DISABLED_BY_US};
use machinist::api::removal::{self, VM_GONE};
use machinist::api::state::DeletedBy;
use machinist::cluster::Lookup;
use machinist::cluster::kinds::{Node, Pod, Volume};

use super::machine::Machine;
use super::{Connection, Target};

#[derive(Clone)]
pub struct Occupancy {
    pub target: Arc<Target>,
    /// The name is kept beside the Node, since volumes go on naming a Node that has been deleted.
    node_name: Arc<str>,
    node: Option<Arc<Node>>,
    /// These labels stand in for those of a Node that has been deleted.
    recorded_pins: Labels,
    protections: Vec<Mark>,
    may_discard_volumes: bool,
    /// Whether a scale-down, and whether a replacement, would start successors first.
    is_emptied_first: bool,
    is_replaced_voluntarily: bool,
}

fn protections(annotations: &Labels) -> impl Iterator<Item = Mark> {
    let is_true = |key| annotations.get(key).is_some_and(|value| value == "true");
    let known = [
        (DO_NOT_DISRUPT, Forbids::Disruption, annotations.contains_key(DO_NOT_DISRUPT)),
        (SCALE_DOWN_DISABLED, Forbids::ScaleDown, is_true(SCALE_DOWN_DISABLED) && !is_true(SCALE_DOWN_DISABLED_BY_US)),
        (DO_NOT_CONSOLIDATE, Forbids::Consolidation, is_true(DO_NOT_CONSOLIDATE)),
    ];
    known.into_iter().filter_map(|(annotation, forbids, is_set)| is_set.then_some(Mark { annotation, forbids }))
}

impl Occupancy {
    /// Returns what is on the machine's node, unless it never had one or its cluster cannot be seen.
    ///
    /// Consent to lose local volumes is looked for on the Node, then on the Machine, and then on its pool.
    pub fn of(machine: &dyn Machine, connection: &Connection, pool_consent: Option<bool>) -> Option<Self> {
        let observed = machine.observed();
        let consent = removal::consent(&machine.annotations).or(pool_consent);
        let target = connection.target()?.clone();
        let mut occupancy = Self::of_node(target, connection.node(&observed), observed.last_node_name, consent)?;
        occupancy.protections.extend(protections(&machine.annotations));
        occupancy.protections.dedup();
        occupancy.may_discard_volumes |= machine.annotation(VM_GONE).is_some();
        occupancy.recorded_pins = machine.state().volume_pins.clone().unwrap_or_default();
        occupancy.is_emptied_first = occupancy.node.as_ref().is_some_and(|node| emptying::is_possible(machine, node));
        occupancy.is_replaced_voluntarily =
            machine.deleted && machine.state().deleted_by.is_some_and(DeletedBy::is_voluntary);
        Some(occupancy)
    }

    /// Returns what is on the `node`, or was on the deleted Node of this `name`. The Node's own consent wins.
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
            protections: annotations.into_iter().flat_map(protections).collect(),
            may_discard_volumes: annotations.and_then(removal::consent).or(consent).unwrap_or(false),
            is_emptied_first: false,
            is_replaced_voluntarily: false,
            node,
        })
    }

    /// Returns the occupancy for a replacement whose moment we choose: a rollout, drift or expiry.
    #[must_use]
    pub fn replaced_voluntarily(self) -> Self {
        Self { is_replaced_voluntarily: true, ..self }
    }

    pub fn blockers(&self, removal: Removal) -> Vec<Blocker> {
        self.blockers_among(&self.pods(), removal)
    }

    /// Returns the blockers that the node would have with these `pods` in place of its own.
    pub fn blockers_among(&self, pods: &[Arc<Pod>], removal: Removal) -> Vec<Blocker> {
        let is_voluntary = match removal {
            Removal::Consolidation | Removal::Emptiness => self.is_emptied_first,
            Removal::Replacement => self.is_replaced_voluntarily,
            Removal::Maintenance => true,
            Removal::NodeDeletion | Removal::MachineDeletion => false,
        };
        let view = if is_voluntary { successors::eviction_view } else { Target::eviction_view };
        let node = keep::Node {
            name: self.node_name.to_string(),
            marks: self.protections.clone(),
            local_volumes: self.local_volumes(),
            may_discard_volumes: self.may_discard_volumes,
            pods: pods.iter().map(|pod| view(&self.target, pod)).collect(),
        };
        keep::blockers(&node, removal)
    }

    /// Returns the first local volume that blocks the removal. That is cheap where the cluster has none.
    pub fn blocking_volume(&self, removal: Removal) -> Option<Blocker> {
        if !self.target.has_local_volumes() {
            return None;
        }
        self.blockers_among(&[], removal).into_iter().find(Blocker::is_local_volume)
    }

    pub fn may_discard_volumes(&self) -> bool {
        self.may_discard_volumes
    }

    /// Returns all volumes whose data would go with the VM, with consent or without.
    pub fn local_volumes(&self) -> Vec<LocalVolume> {
        let describe = |volume: &Arc<Volume>| {
            Some(LocalVolume { name: volume.id.key.name.to_string(), claim: volume.bound_to.as_ref()?.to_string() })
        };
        self.lasting_volumes().iter().filter_map(describe).collect()
    }

    /// Returns the value for [`removal::VOLUME_PINS`], if the node has local volumes.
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
        if self.node.is_none() {
            lookups.push(Lookup::OnNode((*self.node_name).into()));
        }
        let found = lookups.iter().flat_map(|lookup| self.target.volumes.find(lookup));
        found.unique_by(|volume| volume.id.uid.clone()).filter(|volume| !self.is_ephemeral(volume)).collect()
    }

    /// An ephemeral volume ends with its pod, wherever that pod goes.
    fn is_ephemeral(&self, volume: &Volume) -> bool {
        volume.bound_to.as_ref().is_some_and(|claim| self.pods().iter().any(|pod| pod.owns_claim(claim)))
    }

    pub fn pods(&self) -> Vec<Arc<Pod>> {
        self.node.as_ref().map(|node| self.target.pods_on(node)).unwrap_or_default()
    }
}
