//! A deployment's part in an update in place: selecting Nodes, and moving the updated machines to the current set.

use serde_json::{Value, json};

use super::{Deployment, Family};
use crate::api::gardener::{Machine, Phase, names};
use crate::cluster::Error;
use crate::controllers::gardener::Gardener;
use crate::controllers::machine::MachineKind;
use crate::engine::rollout::Standing;

impl Gardener {
    /// A machine moves with a label that keeps its new set from deleting it, until that set's size includes it.
    pub(super) async fn hand_over(&self, family: &Family) -> Result<(), Error> {
        let closed = || family.old.iter().filter(|old| old.is_closed());
        let Some(current) = family.current.as_ref().filter(|_| closed().next().is_some()) else { return Ok(()) };
        let Ok(new) = &current.set.spec else { return Ok(()) };
        if let Some(target) = &self.context.target {
            // A selection whose answer was lost has spent its share all the same.
            target.nodes.settle("").await?;
        }
        for old in closed() {
            let Ok(before) = old.set.spec.as_ref().map(|spec| &spec.template.metadata) else { continue };
            let machines = old.machines.iter().map(|(machine, _)| machine);
            for machine in
                machines.filter(|machine| !machine.deleted && *machine.status.phase() == Phase::InPlaceUpdateSuccessful)
            {
                let others = machine.owners.iter().filter(|owner| *owner.uid != *old.set.id.uid).cloned();
                let owners: Vec<_> = std::iter::once(current.set.as_controller()).chain(others).collect();
                let mut metadata = json!({"ownerReferences": owners});
                let after = &new.template.metadata;
                for (field, before, after) in [
                    ("labels", &before.labels, &after.labels),
                    ("annotations", &before.annotations, &after.annotations),
                ] {
                    let removed = before.keys().map(|key| (key.clone(), Value::Null));
                    metadata[field] =
                        removed.chain(after.iter().map(|(key, value)| (key.clone(), json!(value)))).collect();
                }
                metadata["labels"][names::UPDATE_RESULT] = names::UPDATE_SUCCESSFUL.into();
                self.machines.patch(machine, json!({"metadata": metadata})).await?;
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
        let mut candidates: Vec<_> = candidates.filter(|(_, member)| member.standing == Standing::Available).collect();
        // A drain is not what a preserved machine is kept for.
        candidates.sort_by_key(|(_, member)| member.kept_until.is_some());
        candidates.truncate(count as usize);
        let Some(target) = self.context.target.as_ref().filter(|_| !candidates.is_empty()) else { return Ok(()) };
        self.deployments.confirm(deployment).await?;
        for node in candidates.iter().filter_map(|(machine, _)| self.machine_loop.node_of(&Machine::record(machine))) {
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
