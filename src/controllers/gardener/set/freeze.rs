//! The label and the condition of a set that has far too many machines.

use engine::rollout::overshoot::Count;
use machinist::api::gardener::{Condition, MachineSet, names};
use machinist::cluster::{Error, Stored};

use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::Survey;

pub fn is_frozen(set: &Stored<MachineSet>) -> bool {
    set.labels.contains_key(names::FREEZE) && set.annotation(names::UNFREEZE).is_none()
}

pub fn condition(set: &Stored<MachineSet>) -> Option<&Condition> {
    set.status.conditions.iter().find(|condition| condition.r#type == Condition::FROZEN)
}

impl Gardener {
    /// Freezes or thaws the set, and returns the condition that it should have.
    pub(super) async fn follow_overshoot(&self, survey: &mut Survey) -> Result<Option<Condition>, Error> {
        let (set, margins) = (&mut survey.set, self.context.gardener.overshoot);
        let deployment = self.families.deployment_of(set);
        let unchanged = set.status.observed_generation.or(Some(1)) == set.generation;
        let count = Count {
            replicas: survey.view.replicas,
            ceiling: deployment.and_then(|deployment| Some(deployment.spec.as_ref().ok()?.bounds().ceiling)),
            machines: survey.view.counts.total,
            before: unchanged.then_some(set.status.replicas),
        };
        let was_frozen = set.labels.contains_key(names::FREEZE);
        let frozen = !set.deleted && set.annotation(names::UNFREEZE).is_none() && count.is_frozen(was_frozen, margins);
        *set = self.sets.label(set, names::FREEZE, frozen.then_some("True")).await?;
        *set = self.sets.annotate(set, names::UNFREEZE, None).await?;

        let message = format!(
            "MachineSet {} came to have {} or more machines, and creates none until it has fewer, or is annotated {}.",
            set.name(),
            count.limit(margins),
            names::UNFREEZE,
        );
        match (was_frozen, frozen) {
            (false, true) => self.context.events.warning(set, "FrozeMachineSet", &message),
            (true, false) => self.context.events.normal(set, "UnfrozeMachineSet", "The set may create machines again"),
            _ => {}
        }
        Ok(frozen.then(|| Condition::new(Condition::FROZEN, "True", "OverShootingReplicaCount", message)))
    }
}
