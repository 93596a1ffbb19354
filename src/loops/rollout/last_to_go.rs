//! Finds the old machines that a rollout removes last, since one of their pods fits no node that is to come.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::rollout::set::Kept;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::Error;
use parking_lot::Mutex;

use super::RolloutLoop;
use crate::fleet::deployment::{Deployment, SetSnapshot};
use crate::fleet::rollout_room::{RolloutRoom, can_stand_in, next_node};
use crate::fleet::snapshot::spawn_blocking;

/// Finding them takes a look at every pod, so the answer serves for this long.
const LIFETIME: Duration = Duration::from_secs(30);

/// The names of such machines' Nodes, and when they were found, by the uid of the old set.
#[derive(Default)]
pub struct LastToGo(Mutex<HashMap<Arc<str>, Found>>);

#[derive(Clone)]
struct Found {
    at: Timestamp,
    nodes: HashSet<Arc<str>>,
}

/// Marks such machines in this `part` of a set, which a rollout is shrinking.
pub async fn mark(
    rollouts: &RolloutLoop,
    deployment: &dyn Deployment,
    part: &mut SetSnapshot,
    now: Timestamp,
) -> Result<(), Error> {
    let known = {
        let mut all = rollouts.last_to_go.0.lock();
        all.retain(|_, found| now < after(found.at, LIFETIME));
        all.get(&part.set.id.uid).cloned()
    };
    let found = match known {
        Some(found) => found,
        None => Found { at: now, nodes: find(rollouts, deployment, part, now).await? },
    };
    for (machine, member) in &mut part.machines {
        if machine.node().is_some_and(|node| found.nodes.contains(node.name())) {
            member.kept = member.kept.max(Kept::ByLackOfRoom);
        }
    }
    rollouts.last_to_go.0.lock().insert(part.set.id.uid.clone(), found);
    Ok(())
}

async fn find(
    rollouts: &RolloutLoop,
    deployment: &dyn Deployment,
    part: &SetSnapshot,
    now: Timestamp,
) -> Result<HashSet<Arc<str>>, Error> {
    let Some((sample, _)) = part.machines.iter().find(|(machine, _)| machine.node().is_some()) else {
        return Ok(HashSet::new());
    };
    let connection = sample.connection();
    let Some(target) = connection.target() else { return Ok(HashSet::new()) };
    let (old, new): (Vec<_>, Vec<_>) =
        rollouts.caches.machines_of(deployment).into_iter().partition(|machine| machine.rollout_role().is_outdated);
    let old = old.iter().filter_map(|machine| machine.node()).collect_vec();
    if old.iter().all(|node| target.workload_of(node).is_empty()) {
        return Ok(HashSet::new());
    }
    let new = new
        .iter()
        .filter(|machine| !machine.observed().progress.stage.needs_token())
        .find_map(|machine| machine.node());
    let Some(next) = next_node(&rollouts.api.context, deployment, new.as_deref(), &**sample, now) else {
        return Ok(HashSet::new());
    };
    if old.iter().all(|node| can_stand_in(target, &next, node)) {
        return Ok(HashSet::new());
    }
    let room = RolloutRoom::observe(target, target.inputs().await?, &old, &next);
    spawn_blocking(move || {
        room.misfits().into_iter().filter_map(|pod| Some(Arc::from(&**pod.node.as_ref()?))).collect()
    })
    .await
}
