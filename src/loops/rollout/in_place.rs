//! A deployment's part in an update in place: selecting Nodes, and moving the updated machines to their new set.

use engine::keep::Removal;
use engine::lifecycle::Stage;
use engine::rollout::ReplicaState;
use machinist::api::names::UPDATING_TO;
use machinist::cluster::Error;

use super::Rollout;
use super::deployment::Pass;
use crate::fleet::machine::Machine;

/// A machine moves with a mark that keeps its new set from deleting it, until that set's size includes it.
pub async fn move_updated_machines(pass: &Pass<'_>, rollout: &Rollout) -> Result<(), Error> {
    let sets = &rollout.sets;
    if let Some(target) = &pass.rollouts.api.context.target
        && sets.old.iter().any(|old| old.set.spec().is_updated_in_place)
    {
        // A selection whose answer was lost has used up its share of `maxUnavailable` all the same.
        target.nodes.settle("").await?;
    }
    for from in sets.all() {
        for (machine, _) in &from.machines {
            if machine.updatable().is_none() || machine.deleted || machine.observed().progress.stage != Stage::Updated {
                continue;
            }
            let goal = machine.annotation(UPDATING_TO);
            let to = sets
                .all()
                .find(|to| Some(to.set.name()) == goal && !to.set.deleted)
                .or(sets.current.as_ref())
                .unwrap_or(from);
            let has_arrived = to.set.name() == from.set.name() && goal == Some(from.set.name());
            if !has_arrived && let Some(patch) = to.set.adopt_updated_patch(machine, &*from.set) {
                pass.caches.machines.patch(&**machine, patch).await?;
            }
        }
    }
    Ok(())
}

/// Selects `count` more Nodes for the update. Call this once the sizes that were planned on the `rollout` are written.
pub async fn select_nodes(pass: &Pass<'_>, rollout: &Rollout, count: u32) -> Result<(), Error> {
    let api = &pass.rollouts.api;
    for set in rollout.sets.all() {
        for (machine, member) in &set.machines {
            if let Some(updatable) = machine.updatable().filter(|_| member.arriving) {
                pass.caches.machines.patch_any_version(&**machine, updatable.arrived_patch()).await?;
            }
        }
    }

    let Some(target) = api.context.target.as_ref().filter(|_| count > 0) else { return Ok(()) };
    let candidates =
        rollout.sets.old.iter().filter(|old| old.set.spec().is_updated_in_place).flat_map(|old| &old.machines);
    let mut candidates: Vec<_> = candidates.filter(|(_, member)| member.state == ReplicaState::Available).collect();
    // A preserved machine is not kept in order to be drained, and a blocked drain would hold up the other machines.
    let is_blocked = |machine: &dyn Machine| {
        api.occupancy(machine).is_some_and(|occupancy| !occupancy.blockers(Removal::Maintenance).is_empty())
    };
    candidates.sort_by_cached_key(|(machine, member)| (member.preserved_until.is_some(), is_blocked(&**machine)));
    candidates.truncate(count as usize);
    if !candidates.is_empty() {
        pass.caches.deployments.confirm(&*pass.deployment).await?;
    }
    for (machine, _) in candidates {
        let Some((updatable, node)) = machine.updatable().zip(machine.node()) else { continue };
        target.nodes.patch_any_version(&node, updatable.select_node_patch()).await?;
        api.context.events.normal(
            &pass.deployment,
            "SelectedForUpdate",
            &format!("Updating node {} in place", node.name()),
        );
    }
    Ok(())
}
