//! Replacing the machines that were made before their class was last edited, where a deployment opts in.
//!
//! They are rolled within their set, whose two parts the engine sees as an old set and a current one. A second set with
//! the same template would make machine-controller-manager roll back to the first after a hand-back.

use std::collections::HashMap;

use engine::rollout::sizes::{self, Rollout, Sizes};
use engine::rollout::{SetView, Strategy};
use itertools::Itertools;
use machinist::cloud::Classes;
use machinist::cluster::Key;

use crate::fleet::deployment::{ClassEdit, Deployment, MachineSet, SetSnapshot};
use crate::fleet::machine::Machine;

pub struct SplitSet {
    /// The machines that predate the last edit of their class.
    pub stale: SetSnapshot,
    pub fresh: SetSnapshot,
}

impl SplitSet {
    /// Returns `None` if no machine of the set predates an edit.
    pub fn of(classes: &Classes, set: &SetSnapshot) -> Option<Self> {
        let mut hashes = HashMap::<Key, Option<String>>::new();
        let mut is_stale = |machine: &dyn Machine| {
            machine.predates_class_edit(|class| {
                hashes.entry(class).or_insert_with_key(|class| classes.hash(class)).clone()
            })
        };
        let (stale, fresh): (Vec<_>, Vec<_>) =
            set.machines.iter().cloned().partition(|(machine, _)| is_stale(&**machine));
        (!stale.is_empty()).then(|| Self { stale: set.part(stale), fresh: set.part(fresh) })
    }

    pub fn sizes(&self, strategy: Strategy, replicas: u32, obstacle: Option<&str>) -> Sizes {
        let strategy = strategy.replacing(replicas);
        sizes::plan(&Rollout {
            replicas,
            strategy,
            paused: false,
            obstacle,
            current: Some(self.fresh.view),
            old: &[self.stale.view],
        })
    }

    pub fn report(&self, is_rolling: bool) -> ClassEdit {
        let classes = self.stale.machines.iter().filter_map(|(machine, _)| Some(machine.class()?.name.to_string()));
        ClassEdit { machines: self.stale.view.counts.total, classes: classes.sorted().dedup().collect(), is_rolling }
    }
}

/// Whether the stale machines of this `set` are to be replaced now. A rollout away from the `other_sets` comes first.
pub fn may_roll(deployment: &dyn Deployment, set: &dyn MachineSet, other_sets: &[SetView]) -> bool {
    deployment.spec().is_ok_and(|spec| spec.rolls_on_class_edit && !spec.paused)
        && !deployment.deleted
        && other_sets.iter().all(SetView::is_empty)
        && set.template_identity() == deployment.template_identity()
}
