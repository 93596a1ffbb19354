//! A deployment's part in an update in place: selecting Nodes, and moving the updated machines to their new set.

use engine::keep::Removal;
use engine::rollout::ReplicaState;
use machinist::api::gardener::{Machine, MachineSet, Phase, names};
use machinist::cluster::{Error, Stored};
use serde_json::{Value, json};

use super::{Deployment, Family};
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::Survey;

impl Gardener {
    /// A machine moves with a label that keeps its new set from deleting it, until that set's size includes it.
    pub(super) async fn hand_over(&self, family: &Family) -> Result<(), Error> {
        if let Some(target) = self.context.target.as_ref().filter(|_| family.old.iter().any(Survey::is_closed)) {
            // A selection whose answer was lost has spent its share all the same.
            target.nodes.settle("").await?;
        }
        for from in family.all() {
            let machines = from.machines.iter().map(|(machine, _)| machine);
            for machine in
                machines.filter(|machine| !machine.deleted && *machine.status.phase() == Phase::InPlaceUpdateSuccessful)
            {
                let goal = machine.annotation(names::UPDATING_TO);
                let to =
                    family.all().find(|to| Some(to.set.name()) == goal && !to.set.deleted).or(family.current.as_ref());
                let to = to.unwrap_or(from);
                if (goal, to.set.name()) != (Some(from.set.name()), from.set.name()) {
                    self.machines.patch(machine, json!({"metadata": moved(machine, &from.set, &to.set)})).await?;
                }
            }
        }
        Ok(())
    }

    /// For once the sizes that were planned for the `family` are written.
    pub(super) async fn welcome_and_select(
        &self,
        deployment: &Deployment,
        family: &Family,
        count: u32,
    ) -> Result<(), Error> {
        for (machine, _) in family.all().flat_map(|survey| &survey.machines).filter(|(_, member)| member.arriving) {
            self.machines
                .patch_any_version(machine, json!({"metadata": {"labels": {names::UPDATE_RESULT: null}}}))
                .await?;
        }

        let candidates = family.old.iter().filter(|old| old.is_closed()).flat_map(|old| &old.machines);
        let mut candidates: Vec<_> = candidates.filter(|(_, member)| member.state == ReplicaState::Available).collect();
        // A drain is not what a preserved machine is kept for, and that of a kept node would hold up the others.
        let is_kept = |machine| self.occupancy(machine).is_some_and(|on| !on.blockers(Removal::Maintenance).is_empty());
        if count > 0 {
            candidates.sort_by_cached_key(|(machine, member)| (member.preserved_until.is_some(), is_kept(machine)));
        }
        candidates.truncate(count as usize);
        let Some(target) = self.context.target.as_ref().filter(|_| !candidates.is_empty()) else { return Ok(()) };
        self.deployments.confirm(deployment).await?;
        for node in candidates.iter().filter_map(|(machine, _)| self.machine_loop.node_of(machine)) {
            let labels = json!({names::CANDIDATE_FOR_UPDATE: "true", names::SELECTED_FOR_UPDATE: "true"});
            target.nodes.patch_any_version(&node, json!({"metadata": {"labels": labels}})).await?;
            self.context.events.normal(
                deployment,
                "SelectedForUpdate",
                &format!("Updating node {} in place", node.name()),
            );
        }
        Ok(())
    }
}

fn moved(machine: &Stored<Machine>, from: &Stored<MachineSet>, to: &Stored<MachineSet>) -> Value {
    let others = machine.owners.iter().filter(|owner| *owner.uid != *from.id.uid).cloned();
    let mut metadata =
        json!({"ownerReferences": std::iter::once(to.as_controller()).chain(others).collect::<Vec<_>>()});
    let [before, after] =
        [from, to].map(|set| set.spec.as_ref().map(|spec| spec.template.metadata.clone()).unwrap_or_default());
    for (field, before, after) in
        [("labels", before.labels, after.labels), ("annotations", before.annotations, after.annotations)]
    {
        let removed = before.into_keys().map(|key| (key, Value::Null));
        metadata[field] = removed.chain(after.into_iter().map(|(key, value)| (key, json!(value)))).collect();
    }
    metadata["labels"][names::UPDATE_RESULT] = names::UPDATE_SUCCESSFUL.into();
    metadata["annotations"][names::UPDATING_TO] = to.name().into();
    metadata
}
