//! Replacing single machines of the current set: those that a user has asked to restart, and those that were made
//! before their class was last edited, where a deployment opts in.
//!
//! They are rolled within their set, whose two parts the engine sees as an old set and a current one. A second set with
//! the same template would make machine-controller-manager roll back to the first after a hand-back.

use std::collections::HashMap;
use std::sync::Arc;

use engine::count;
use engine::rollout::sizes::{self, Rollout, Sizes};
use engine::rollout::{SetView, Strategy};
use itertools::Itertools;
use machinist::cloud::Classes;
use machinist::cluster::Key;

use crate::fleet::ServedApi;
use crate::fleet::deployment::{ClassEdit, Deployment, MachineSet, SetSnapshot};
use crate::fleet::machine::Machine;

pub struct SplitSet {
    /// The machines that are to be replaced.
    pub stale: SetSnapshot,
    pub fresh: SetSnapshot,
    /// Some of the stale machines predate an edit of their class. Otherwise a user has asked for each.
    pub is_class_edit: bool,
}

impl SplitSet {
    /// Returns `None` unless some machines of the `set` are to be replaced now.
    pub fn of(api: &ServedApi, deployment: &dyn Deployment, set: &SetSnapshot, other_sets: &[SetView]) -> Option<Self> {
        let spec = deployment.spec().ok().filter(|spec| !spec.paused)?;
        let edited = if spec.rolls_on_class_edit { predating(&api.context.classes, set) } else { Vec::new() };
        let is_stale = |machine: &dyn Machine| {
            edited.binary_search_by_key(&machine.key(), |edited| edited.key()).is_ok()
                || (spec.strategy != Strategy::OnDelete && api.is_restart_requested(machine))
        };
        let has_stale = set.machines.iter().any(|(machine, _)| is_stale(&**machine));
        if !has_stale || !is_at_rest(deployment, &*set.set, other_sets) {
            return None;
        }
        let (stale, fresh): (Vec<_>, Vec<_>) =
            set.machines.iter().cloned().partition(|(machine, _)| is_stale(&**machine));
        Some(Self { stale: set.part(stale), fresh: set.part(fresh), is_class_edit: !edited.is_empty() })
    }

    /// Returns how the stale machines are replaced, for a deployment of this `strategy`.
    pub fn strategy(&self, strategy: Strategy, replicas: u32) -> Strategy {
        if self.is_class_edit { strategy.replacing(replicas) } else { strategy.surging_first(replicas) }
    }

    pub fn sizes(&self, strategy: Strategy, replicas: u32, obstacle: Option<&str>) -> Sizes {
        sizes::plan(&Rollout {
            replicas,
            strategy: self.strategy(strategy, replicas),
            paused: false,
            obstacle,
            current: Some(self.fresh.view),
            old: &[self.stale.view],
        })
    }
}

/// Whether the `set` is the deployment's only one. A rollout away from the `other_sets` comes first.
fn is_at_rest(deployment: &dyn Deployment, set: &dyn MachineSet, other_sets: &[SetView]) -> bool {
    !deployment.deleted
        && other_sets.iter().all(SetView::is_empty)
        && set.template_identity() == deployment.template_identity()
}

/// Returns the set's machines that predate the last edit of their class, in the order of their keys.
fn predating<'s>(classes: &Classes, set: &'s SetSnapshot) -> Vec<&'s Arc<dyn Machine>> {
    let mut hashes = HashMap::<Key, Option<String>>::new();
    let mut hash = |class| hashes.entry(class).or_insert_with_key(|class| classes.hash(class)).clone();
    let machines = set.machines.iter().map(|(machine, _)| machine);
    machines.filter(|machine| machine.predates_class_edit(&mut hash)).sorted_by_key(|machine| machine.key()).collect()
}

/// Returns what the status says of the machines that predate an edit of their class, if the `set` has any.
pub fn class_edit(classes: &Classes, set: &SetSnapshot, split: Option<&SplitSet>) -> Option<ClassEdit> {
    let machines = Some(predating(classes, set)).filter(|machines| !machines.is_empty())?;
    let names = machines.iter().filter_map(|machine| Some(machine.class()?.name.to_string()));
    Some(ClassEdit {
        machines: count(machines.iter()),
        classes: names.sorted().dedup().collect(),
        is_rolling: split.is_some_and(|split| split.is_class_edit),
    })
}
