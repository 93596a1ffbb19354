//! What `engine::successor_first` needs to know of a pod and its Deployment.

use std::collections::HashMap;
use std::sync::Arc;

use engine::keep::{self, Succession};
use engine::lifecycle::node::Taint;
use engine::successor_first::{Facts, Obstacle, RETRY_AFTER};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::autoscaler::names::TO_BE_DELETED;
use machinist::api::labels::{Labels, POD_TEMPLATE_HASH};
use machinist::api::names::DISRUPTED;
use machinist::api::state::Successor;
use machinist::cluster::Lookup;
use machinist::cluster::kinds::{Deployment, Pod};

use super::Target;
use super::snapshot::Inputs;

/// Returns why the pod's successor cannot start first, if it cannot.
pub fn obstacle(target: &Target, inputs: &Inputs, pod: &Pod, now: Timestamp) -> Option<Obstacle> {
    let deployment = inputs.owners_of(pod).map(|(_, deployment)| deployment);
    let mut labels = Labels::clone(&pod.labels);
    let has_hash = labels.remove(POD_TEMPLATE_HASH).is_some();
    let budgets = target.budgets_of(pod);
    let opt_ins = opt_ins(target, pod, deployment.as_deref());
    let tolerates = |key| pod.tolerates(&Taint::new(key, "", "NoSchedule"));
    let recent_failure = match pod.successor.as_deref() {
        Some(Successor::Failed { why, .. }) if retry_at(pod).is_some_and(|retry| now < retry) => Some(*why),
        _ => None,
    };
    let facts = Facts {
        pod: &target.eviction_view(pod),
        strategy: deployment.filter(|_| has_hash).map(|deployment| deployment.strategy),
        opt_ins,
        exclusive_volume: inputs.storage.volume_for_one_node(pod),
        tolerates_drain: pod.tolerates_cordon || tolerates(DISRUPTED) || tolerates(TO_BE_DELETED),
        would_leave_budget: budgets.iter().any(|budget| !budget.selects(&labels)),
        recent_failure,
        refusal: target.pacer.refusal_to_release(pod, now),
    };
    facts.obstacle()
}

/// Returns what the annotations of the pod, its Deployment and its budgets say.
pub fn opt_ins(target: &Target, pod: &Pod, deployment: Option<&Deployment>) -> Vec<bool> {
    let of_budgets = target.budgets_of(pod).into_iter().map(|budget| budget.successor_first);
    let own = [pod.successor_first, deployment.and_then(|deployment| deployment.successor_first)];
    own.into_iter().chain(of_budgets).flatten().collect()
}

/// Returns when the pod may be released again, if its successor has failed to start first.
pub fn retry_at(pod: &Pod) -> Option<Timestamp> {
    if let Successor::Failed { at, .. } = pod.successor.as_deref()? { Some(after(*at, RETRY_AFTER)) } else { None }
}

/// Returns the pod as a voluntary drain sees it, which may get past its budget by starting its successor first.
pub fn eviction_view(target: &Target, pod: &Pod) -> keep::Pod {
    let view = target.eviction_view(pod);
    // For most pods it makes no difference to what keeps their node.
    let matters = pod.successor.is_some() || view.budgets.iter().any(|budget| budget.room == 0);
    let Some(inputs) = target.started_inputs().filter(|_| matters && pod.is_available()) else { return view };
    let obstacle = obstacle(target, inputs, pod, Timestamp::now());
    keep::Pod { succession: obstacle.map_or(Succession::MayStartFirst, |obstacle| obstacle.succession()), ..view }
}

/// Returns the pods of each of these Deployments that are neither finished nor terminating, by its uid.
pub fn pods_of<'d>(
    target: &Target,
    inputs: &Inputs,
    deployments: impl Iterator<Item = &'d str>,
) -> HashMap<&'d str, Vec<Arc<Pod>>> {
    let mut by_deployment: HashMap<_, _> = deployments.map(|uid| (uid, Vec::new())).collect();
    let mut owners = HashMap::new();
    for &deployment in by_deployment.keys() {
        let sets = inputs.replica_sets.find(&Lookup::OwnedBy(deployment.into()));
        owners.extend(sets.iter().map(|set| (set.id.uid.clone(), deployment)));
    }
    if by_deployment.is_empty() {
        return by_deployment;
    }
    for pod in target.pods.all().into_iter().filter(|pod| pod.is_workload()) {
        // A released pod's ReplicaSet may have been scaled to zero since.
        let of_release = pod.release().map(|release| release.deployment.uid.as_str());
        let owner = of_release.or_else(|| owners.get(pod.controller.as_deref()?.as_str()).copied());
        if let Some(own) = owner.and_then(|owner| by_deployment.get_key_value(owner)).map(|(uid, _)| *uid) {
            by_deployment.entry(own).or_default().push(pod);
        }
    }
    by_deployment
}

/// Returns how many evictions the pod's budget has to spare, if a successor would give it one more.
pub fn budget_room(target: &Target, pod: &Pod) -> Option<u32> {
    target.budgets_of(pod).first().filter(|budget| budget.state.yields_to_surge).map(|budget| budget.state.room)
}
