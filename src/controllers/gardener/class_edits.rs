//! Machines that were made before their class was last edited, and replacing them where a deployment opts in.
//!
//! They are rolled within their set, whose two parts the engine sees as an old set and a current one. A second set with
//! the same template would make machine-controller-manager roll back to the first after a hand-back.

use std::collections::{BTreeSet, HashMap};

use engine::rollout::sizes::{self, Rollout, Sizes};
use engine::rollout::{ReplicaCounts, SetView};
use machinist::api::gardener::{Condition, DeploymentSpec, Machine, MachineDeployment, MachineSpec, names};
use machinist::cluster::Stored;

use super::Gardener;
use super::family::Survey;

const RENEWING: &str = "Replacing";

pub fn predates(machine: &Stored<Machine>, class_hash: impl FnOnce(&str) -> Option<String>) -> bool {
    let (Some(made_from), Ok(spec)) = (machine.annotation(names::CLASS_HASH), &machine.spec) else { return false };
    // One that has no VM yet may still get it from the class as it is now.
    spec.provider_id().is_some() && class_hash(spec.class_name()).is_some_and(|hash| hash != made_from)
}

pub fn is_renewing(deployment: &Stored<MachineDeployment>) -> bool {
    let mut conditions = deployment.status.conditions.iter().map(|entry| &entry.condition);
    conditions.any(|found| found.r#type == Condition::CLASS_EDITED && found.reason.as_deref() == Some(RENEWING))
}

/// A set in two parts.
pub struct Split {
    pub stale: Survey,
    pub fresh: Survey,
}

impl Split {
    pub fn sizes(&self, spec: &DeploymentSpec, obstacle: Option<&str>) -> Sizes {
        let replicas = spec.replicas.unwrap_or(0);
        let (strategy, current, old) = (spec.strategy().replacing(replicas), Some(self.fresh.view), [self.stale.view]);
        sizes::plan(&Rollout { replicas, strategy, paused: false, obstacle, current, old: &old })
    }

    pub fn condition(&self, renewing: bool) -> Condition {
        let specs = self.stale.machines.iter().flat_map(|(machine, _)| &machine.spec);
        let classes = Vec::from_iter(specs.map(MachineSpec::class_name).collect::<BTreeSet<_>>()).join(", ");
        let count = self.stale.view.counts.total;
        let verb = if count == 1 { "machine predates" } else { "machines predate" };
        let mut message = format!("{count} {verb} the last edit of MachineClass {classes}.");
        if !renewing {
            message =
                format!("{message} The annotation {}=true replaces them, unless paused.", names::ROLL_ON_CLASS_EDIT);
        }
        Condition::new(Condition::CLASS_EDITED, "True", if renewing { RENEWING } else { "NotReplacing" }, message)
    }
}

impl Gardener {
    /// `None` if no machine predates an edit.
    pub(super) fn split(&self, survey: &Survey) -> Option<Split> {
        let mut hashes = HashMap::new();
        let mut is_stale = |machine: &Stored<Machine>| {
            predates(machine, |class| {
                let hash = || self.context.classes.hash(&machine.key().sibling(class));
                hashes.entry(class.to_owned()).or_insert_with(hash).clone()
            })
        };
        let (stale, fresh): (Vec<_>, _) = survey.machines.iter().cloned().partition(|(machine, _)| is_stale(machine));
        let part = |machines| {
            let mut part =
                Survey { set: survey.set.clone(), machines, view: SetView::default(), ripens: survey.ripens };
            let counts: ReplicaCounts = part.machines.iter().map(|(_, member)| *member).collect();
            part.view = SetView { replicas: counts.staying(), counts };
            part
        };
        (!stale.is_empty()).then(|| Split { stale: part(stale), fresh: part(fresh) })
    }
}

/// Whether the stale machines of the `current` set are to be replaced now. A rollout from the `others` comes first.
pub fn may_renew(deployment: &Stored<MachineDeployment>, current: &Survey, others: &[SetView]) -> bool {
    let (Ok(spec), Ok(set)) = (&deployment.spec, &current.set.spec) else { return false };
    deployment.is_marked(names::ROLL_ON_CLASS_EDIT)
        && !deployment.deleted
        && !spec.is_paused()
        && others.iter().all(SetView::is_empty)
        && set.effective_template().identity() == spec.template.identity()
}
