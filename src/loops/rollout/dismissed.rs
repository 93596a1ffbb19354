//! Making a scale-down take the machines that an autoscaler or a user has chosen, whichever sets they are in.

use std::sync::Arc;
use std::time::Duration;

use engine::keep::Removal;
use engine::rollout::marked;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::{DISMISSED, TAKEN};
use machinist::cluster::{Cache, Error, Requeue};

use super::deployment::Pass;
use super::set;
use crate::fleet::Suspension;
use crate::fleet::deployment::{Deployment, Deployments, Scalable};
use crate::fleet::machine::Machine;

/// How long the count may take to fall after a machine was marked, and upstream's controller to see that.
const UPSTREAM_GRACE: Duration = Duration::from_secs(30);

/// Returns by how much the `parent` has shrunk from its count `before`.
///
/// If the parent has shrunk, its Machines are read anew. The mark that chooses a Machine for deletion arrives by
/// another watch than the lower count, and may lag behind it.
pub async fn refresh_if_shrunk(
    machines: &Cache<dyn Machine>,
    parent: &dyn Scalable,
    before: Option<u32>,
) -> Result<u32, Error> {
    let Some((replicas, selector)) = parent.replicas().zip(parent.selector()) else { return Ok(0) };
    let shrinkage = before.unwrap_or(0).saturating_sub(replicas);
    if shrinkage > 0 && replicas > 0 {
        machines.refresh_labelled(&parent.key().namespace, &selector.match_labels).await?;
    }
    Ok(shrinkage)
}

/// Deletes the chosen machines. That comes before any set is resized, and the sizes then follow.
pub async fn delete(pass: &mut Pass<'_>) -> Result<(), Error> {
    let Deployments { kind, deployments, machines, .. } = pass.caches;
    let before = kind.annotations.last_desired_replicas(&pass.caches.sets_of(&pass.deployment));
    let shrinkage = refresh_if_shrunk(machines, &*pass.deployment, before).await?;

    pass.deployment.prepare(pass.now).await?;
    let latest = deployments.get(pass.deployment.key());
    let latest = latest
        .filter(|latest| latest.id.uid == pass.deployment.id.uid && latest.generation == pass.deployment.generation);
    pass.deployment =
        latest.ok_or_else(|| Error::conflict(&format!("act on {}", pass.deployment.key()), "it has changed"))?;

    let deployment = pass.deployment.clone();
    let dismissed = deployment.listed_annotation(DISMISSED).collect_vec();
    let wanted = (shrinkage as usize).saturating_sub(dismissed.len());
    let mut sets = pass.caches.sets_of(&deployment);
    // A set that another controller acts on shrinks too, and would choose a machine of its own.
    sets.retain(|set| (wanted > 0 || !dismissed.is_empty()) && set.suspension() != Some(Suspension::Paused));

    let mut marked = sets.iter().flat_map(|set| machines.find(&set.children())).collect_vec();
    marked.retain(|machine| machine.is_marked_for_deletion() && !dismissed.contains(&machine.name()));
    // The set of a marked machine with a local volume waits for consent, and takes no other machine in its place.
    let has_volume = |machine: &dyn Machine| {
        pass.rollouts
            .api
            .occupancy(machine)
            .is_some_and(|occupancy| occupancy.blocking_volume(Removal::Replacement).is_some())
    };
    let marked = marked.iter().filter(|machine| !has_volume(&***machine)).map(|machine| machine.name()).collect_vec();
    let is_gone = |name: &str| machines.get(&deployment.key().sibling(name)).is_none_or(|machine| machine.deleted);
    let taken = marked::take(wanted, &marked, &deployment.listed_annotation(TAKEN).collect_vec(), is_gone);
    pass.deployment = deployments.annotate(&deployment, TAKEN, as_list(&taken).as_deref()).await?;

    let is_chosen = |machine: &Arc<dyn Machine>| {
        !machine.deleted && (dismissed.contains(&machine.name()) || taken.contains(&machine.name()))
    };
    for set in &sets {
        let chosen = machines.find(&set.children()).into_iter().filter(is_chosen).collect_vec();
        if !chosen.is_empty() {
            deployments.confirm(&*pass.deployment).await?;
            if let Some(refusal) = set::delete_machines(pass.rollouts, &**set, &chosen, &[]).await?.error {
                return Err(refusal);
            }
        }
    }
    Ok(())
}

/// Takes the machines that have been deleted off the deployment's lists. Those of a paused set are still to go.
pub async fn forget(pass: &mut Pass<'_>) -> Result<(), Error> {
    let Deployments { deployments, machines, .. } = pass.caches;
    let deployment = deployments.annotate(&pass.deployment, TAKEN, None).await?;
    let is_left = |name: &&str| {
        let machine = machines.get(&deployment.key().sibling(name)).filter(|machine| !machine.deleted);
        machine.and_then(|machine| pass.rollouts.api.set_of(&*machine)).is_some_and(|set| set.is_owned_by(&deployment))
    };
    let left = deployment.listed_annotation(DISMISSED).filter(is_left).collect_vec();
    pass.deployment = deployments.annotate(&deployment, DISMISSED, as_list(&left).as_deref()).await?;
    Ok(())
}

/// Keeps the records of a deployment that upstream's controller shrinks, which deletes the machines that we have
/// marked.
///
/// A mark is taken off again if the count never fell for it, or has risen again, since it would decide a later
/// scale-down.
pub async fn follow_upstream(
    caches: &Deployments,
    deployment: &Arc<dyn Deployment>,
    now: Timestamp,
) -> Result<Requeue, Error> {
    let mut staying = caches.machines_of(deployment);
    staying.retain(|machine| !machine.deleted);
    let listed = deployment.dismissed();
    let has_surplus = deployment.replicas().is_some_and(|replicas| staying.len() > replicas as usize);
    let mut left = Vec::new();
    let mut moments = Vec::new();
    for machine in &staying {
        let is_listed = listed.contains(&machine.name());
        let grace_ends = machine.dismissed_at().map(|marked| after(marked, UPSTREAM_GRACE));
        let grace_ends = grace_ends.filter(|end| now < *end);
        moments.extend(grace_ends);
        if grace_ends.is_some() || (is_listed && has_surplus) {
            left.extend(is_listed.then(|| machine.name()));
        } else if machine.dismissed_at().is_some() {
            caches.machines.amend(machine, machine.dismissal_patch(None)).await?;
        }
    }
    if left.len() != listed.len() {
        caches.deployments.annotate(deployment, DISMISSED, as_list(&left).as_deref()).await?;
    }
    Ok(Requeue::earliest(moments))
}

fn as_list(names: &[&str]) -> Option<String> {
    (!names.is_empty()).then(|| names.join(","))
}
