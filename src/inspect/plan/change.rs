//! What a plan says of one deployment or Provisioner.

use std::collections::HashSet;

use engine::count;
use engine::keep::{Blocker, Removal};
use itertools::Itertools;
use serde::Serialize;

use super::Inputs;
use crate::inspect::Subject;
use crate::inspect::price::{Price, Shape};
use crate::inspect::views::MachineView;

/// Machines are given by their names.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub object: Subject,
    pub causes: Vec<String>,
    /// How many machines would be created beyond those that replace one.
    pub created: u32,
    pub replaced: Vec<String>,
    pub updated_in_place: Vec<String>,
    pub removed: Vec<String>,
    /// All the VMs that would be made, replacements included.
    pub new_machines: Vec<NewMachines>,
    pub waves: u32,
    pub peak_machines: u32,
    pub lowest_available: u32,
    pub pods_moved: Vec<String>,
    pub blockers: Vec<String>,
    /// The local volumes of the machines that would go, or that wait for consent to go.
    pub local_volumes: Vec<LocalVolume>,
    /// What the rollout would be left waiting for.
    pub then_waits: Option<String>,
    pub price_before: Price,
    pub price_after: Price,
}

#[derive(Debug, Serialize)]
pub struct NewMachines {
    pub count: usize,
    #[serde(flatten)]
    pub shape: Shape,
}

#[derive(Debug, Serialize)]
pub struct LocalVolume {
    pub machine: String,
    pub volume: String,
    pub claim: String,
    /// The volume's data would be lost. Otherwise the volume keeps its machine.
    pub discarded: bool,
}

/// What becomes of a pool's machines.
#[derive(Default)]
pub struct Outcome<'a> {
    pub causes: Vec<String>,
    pub all: Vec<&'a MachineView>,
    pub new: Vec<Shape>,
    pub removed: Vec<&'a MachineView>,
    pub replaced: Vec<&'a MachineView>,
    /// These machines would go, but for their local volumes.
    pub withheld: Vec<&'a MachineView>,
    /// These machines are drained and updated in place.
    pub updated: Vec<&'a MachineView>,
    /// These machines only get new settings.
    pub reconfigured: Vec<&'a MachineView>,
    /// The machines go by a rollout or a move, and not by a lower count.
    pub starts_successors_first: bool,
    pub waves: u32,
    pub peak_machines: u32,
    pub lowest_available: u32,
    pub then_waits: Option<String>,
}

impl Change {
    /// Returns `None` if nothing would change.
    pub(super) fn of(Inputs { overlaid, prices, .. }: &Inputs, object: &Subject, outcome: Outcome) -> Option<Self> {
        let Outcome { all, new, removed, replaced, withheld, updated, reconfigured, .. } = &outcome;
        let gone = [&removed[..], replaced].concat();
        if new.is_empty() && [&gone, withheld, updated, reconfigured].iter().all(|machines| machines.is_empty()) {
            return None;
        }
        let mut pods_moved = Vec::new();
        let mut blockers = Vec::new();
        let drained = gone.iter().map(|machine| (machine, Removal::Replacement));
        for (machine, removal) in drained.chain(updated.iter().map(|machine| (machine, Removal::Maintenance))) {
            let Some((occupancy, node)) = machine.occupancy.as_ref().zip(machine.node.as_ref()) else { continue };
            let mut pods = occupancy.pods();
            pods.extend(overlaid.superseded_pods.get(node.name()).into_iter().flatten().cloned());
            pods_moved.extend(pods.iter().filter(|pod| pod.is_workload()).map(|pod| pod.id.key.to_string()));
            let occupancy = if outcome.starts_successors_first {
                occupancy.clone().replaced_voluntarily()
            } else {
                occupancy.clone()
            };
            blockers.extend(occupancy.blockers_among(&pods, removal));
        }
        pods_moved.sort();
        let going: HashSet<&Subject> = gone.iter().map(|machine| &machine.subject).collect();
        let staying = all.iter().filter(|machine| !machine.deleted && !going.contains(&machine.subject));
        let price = |machine: &&MachineView| prices.of(machine);
        let names =
            |machines: &[&MachineView]| machines.iter().map(|machine| machine.name().to_owned()).sorted().collect();
        Some(Self {
            object: object.clone(),
            created: count(replaced.len()..new.len()),
            replaced: names(replaced),
            updated_in_place: names(&[&updated[..], reconfigured].concat()),
            removed: names(removed),
            new_machines: new
                .iter()
                .cloned()
                .sorted()
                .dedup_with_count()
                .map(|(count, shape)| NewMachines { count, shape })
                .collect(),
            pods_moved,
            blockers: describe_blockers(&blockers),
            local_volumes: gone.iter().chain(withheld).flat_map(|machine| local_volumes(machine)).collect(),
            price_before: all.iter().map(price).sum(),
            price_after: staying.map(price).chain(new.iter().map(|shape| Price::of(shape.price))).sum(),
            causes: outcome.causes,
            waves: outcome.waves,
            peak_machines: outcome.peak_machines,
            lowest_available: outcome.lowest_available,
            then_waits: outcome.then_waits,
        })
    }
}

fn local_volumes(machine: &MachineView) -> Vec<LocalVolume> {
    let Some(occupancy) = &machine.occupancy else { return Vec::new() };
    let describe = |volume: engine::keep::LocalVolume| LocalVolume {
        machine: machine.name().into(),
        volume: volume.name,
        claim: volume.claim,
        discarded: occupancy.may_discard_volumes(),
    };
    occupancy.local_volumes().into_iter().map(describe).collect()
}

/// A PodDisruptionBudget gets one line, however many pods it blocks.
fn describe_blockers(blockers: &[Blocker]) -> Vec<String> {
    let cause = |blocker: &Blocker| match blocker {
        Blocker::Budget { budget, .. } | Blocker::ImpossibleBudget { budget, .. } => budget.clone(),
        Blocker::SeveralBudgets { budgets, .. } => budgets.concat(),
        other => other.to_string(),
    };
    let lines = blockers.iter().map(|blocker| (cause(blocker), blocker.to_string())).sorted();
    let lines = lines.dedup_by_with_count(|one, other| one.0 == other.0);
    lines.map(|(pods, (_, first))| if pods > 1 { format!("{first} ({pods} pods in all)") } else { first }).collect()
}
