//! Finding the pools that give up their headroom, because a pending pod needs what it takes of a limit or a quota.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::schedule::{self, Destination, InstanceType, Obstacle, Plan, Pool, Resources, Unschedulable};
use machinist::api::labels::INSTANCE_TYPE;

use super::stage::Stage;
use crate::fleet::Fleet;
use crate::fleet::snapshot::Scheduling;

/// Returns the titles of those pools, by their uids.
pub fn contested_pools<'s>(fleet: &Fleet, scheduling: &Scheduling, stages: &[&'s Stage]) -> HashMap<Arc<str>, &'s str> {
    let Some(last) = stages.last() else { return HashMap::new() };
    let mut unserved = unserved(last, &last.plan);
    let mut contested = pools_in_the_way(stages, &unserved);
    if !contested.is_empty() && !stages.iter().any(|stage| stage.is_at_cluster_limit) {
        // A pod that is too large for the whole limit must not cost a pool its headroom.
        let served = served_without_headroom(fleet, scheduling, stages);
        unserved.retain(|pod| served.contains(pod));
        contested = pools_in_the_way(stages, &unserved);
    }
    contested
}

/// Returns the uids of those of the `pods` that are real and pending.
fn pending<'s>(stage: &'s Stage, pods: &'s Unschedulable) -> impl Iterator<Item = &'s Arc<str>> {
    let pods = pods.pods.iter().map(|&pod| &stage.snapshot.pods[pod]);
    pods.filter(|pod| pod.is_unschedulable()).map(|pod| &pod.id.uid)
}

fn unserved(stage: &Stage, plan: &Plan) -> HashSet<Arc<str>> {
    plan.unschedulable.iter().flat_map(|pods| pending(stage, pods)).cloned().collect()
}

fn pools_in_the_way<'s>(stages: &[&'s Stage], unserved: &HashSet<Arc<str>>) -> HashMap<Arc<str>, &'s str> {
    let mut limited = HashSet::new();
    let mut quotas = HashSet::new();
    for stage in stages.iter().filter(|_| !unserved.is_empty()) {
        limited.extend(stage.pools.iter().filter(|_| stage.is_at_cluster_limit).map(|pool| &pool.uid));
        let stranded =
            stage.plan.unschedulable.iter().filter(|pods| pending(stage, pods).any(|pod| unserved.contains(pod)));
        for (pool, obstacle) in stranded.flat_map(|pods| stage.pools.iter().zip(&pods.obstacles)) {
            match obstacle {
                Obstacle::Limit(_) => drop(limited.insert(&pool.uid)),
                Obstacle::Quota(quota) => drop(quotas.insert(&quota.id)),
                _ => {}
            }
        }
    }
    let pools = stages.iter().flat_map(|stage| &stage.pools);
    let contested =
        pools.filter(|pool| limited.contains(&pool.uid) || pool.quotas.iter().any(|id| quotas.contains(id)));
    contested.map(|pool| (pool.uid.clone(), pool.title.as_str())).collect()
}

/// Returns the uids of the pods that would get a node if the [`spare_machines`] counted against no limit or quota.
fn served_without_headroom(fleet: &Fleet, scheduling: &Scheduling, stages: &[&Stage]) -> HashSet<Arc<str>> {
    let mut freed_quotas = Resources::default();
    let mut problems = Vec::new();
    for stage in stages {
        let mut problem = stage.snapshot.problem();
        for (pool, instance_type) in spare_machines(fleet, scheduling, stage, &problem.pools) {
            problem.pools[pool].headroom.spend(&instance_type.capacity, -1);
            freed_quotas.add(&instance_type.quota_use);
        }
        problems.push(problem);
    }
    let mut served = HashSet::new();
    for (stage, mut problem) in stages.iter().zip(problems) {
        for quota in problem.pools.iter_mut().flat_map(|pool| &mut pool.quotas) {
            quota.left = quota.left.saturating_add(freed_quotas.get(&quota.id));
        }
        let placements = schedule::plan(&problem).placements;
        served.extend(placements.into_iter().map(|(pod, _)| stage.snapshot.pods[pod].id.uid.clone()));
    }
    served
}

/// Returns the pool's index and the type of each machine that may go once there is no headroom to keep.
fn spare_machines(fleet: &Fleet, scheduling: &Scheduling, stage: &Stage, pools: &[Pool]) -> Vec<(usize, InstanceType)> {
    let placeholders = stage.plan.placements.iter().filter(|(pod, _)| stage.snapshot.pods[*pod].needs.is_placeholder);
    let holders: HashSet<Destination> = placeholders.map(|(_, destination)| *destination).collect();
    let spare = stage.snapshot.hosts.iter().enumerate().filter_map(|(index, host)| {
        let is_empty = || host.node.as_ref().is_none_or(|node| scheduling.target.workload_of(node).is_empty());
        let place = Some(Destination::Node(index)).filter(|place| holders.contains(place) || is_empty())?;
        let uid = stage.pool_of(fleet, place)?;
        let pool = stage.pools.iter().position(|pool| pool.uid == uid)?;
        let is_its =
            |kind: &&InstanceType| !host.is_provisioned() || host.labels().get(INSTANCE_TYPE) == Some(&kind.name);
        Some((pool, pools[pool].types.iter().find(is_its)?.clone()))
    });
    spare.collect()
}
