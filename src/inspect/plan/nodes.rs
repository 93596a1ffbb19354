//! The Nodes that deployments would end up with: which of today's pods they have no room for, and what pending pods
//! are planned against.

use engine::autoscale::template::NodeTemplate;
use engine::rollout::Strategy;
use engine::schedule::selection::{HOSTNAME, NOT_UP_YET};
use itertools::{EitherOrBoth, Itertools};
use jiff::Timestamp;
use machinist::api::{self, quantities};
use serde_json::{Value, json};

use crate::fleet::pool::describe_next_node;
use crate::fleet::rollout_room::{self, RolloutRoom};
use crate::fleet::snapshot::Scheduling;
use crate::inspect::Inspector;
use crate::inspect::preview::GroupViews;
use crate::inspect::views::DeploymentView;

/// A warning names at most this many pods.
const MAX_NAMED_PODS: usize = 5;

/// Returns a warning if the deployment's rollout would evict pods for which no node has room.
pub fn pods_without_room(inspector: &Inspector, view: &DeploymentView) -> Option<String> {
    let Scheduling { target, inputs, .. } = &*inspector.scheduling;
    let is_rolled = view.halt.is_none() && view.obstacle.is_none() && view.strategy != Strategy::Recreate;
    let forecast = is_rolled.then(|| view.forecast_input().forecast())?;
    let made: u32 = forecast.made.iter().sum();
    let going = forecast.removed.iter().map(|&(set, member)| &view.sets[set].machines[member].0);
    let going = going.filter(|machine| !machine.deleted && machine.node.is_some()).collect_vec();
    let old = going.iter().filter_map(|machine| machine.node.clone()).collect_vec();
    let in_use = old.iter().filter(|node| !target.workload_of(node).is_empty()).collect_vec();
    if made == 0 || !inspector.scheduling.is_joined_by(&*view.deployment) || in_use.is_empty() {
        return None;
    }
    let sample = inspector.fleet.api(view.subject.api?)?.machines.get(&going[0].subject.key)?;
    let next = rollout_room::next_node(&inspector.fleet.context, &*view.deployment, None, &*sample, Timestamp::now())?;
    let has_surge = forecast.peak as usize > view.machines().count();
    if has_surge
        && made as usize >= in_use.len()
        && in_use.iter().all(|node| rollout_room::can_stand_in(target, &next, node))
    {
        return None;
    }
    let room = RolloutRoom::observe(target, inputs, &old, &next);
    let waiting = room.waiting_pods(made, has_surge);
    let mut names = waiting.iter().map(|pod| pod.id.key.to_string()).sorted().take(MAX_NAMED_PODS).join(", ");
    if waiting.len() > MAX_NAMED_PODS {
        names = format!("{names} and {} more", waiting.len() - MAX_NAMED_PODS);
    }
    (!waiting.is_empty()).then(|| {
        format!(
            "The rollout of {} would evict pods that no node has room for, and that would wait: {names}.",
            view.subject
        )
    })
}

/// Edits the cache of Nodes. A replacement takes over the name and the pods of the Node that it replaces.
pub fn assume_after_rollouts(inspector: &Inspector, deployments: &[DeploymentView], groups: &GroupViews) {
    for deployment in deployments.iter().filter(|each| each.halt.is_none() && each.obstacle.is_none()) {
        let Some(next) = next_node(inspector, deployment) else { continue };
        let forecast = deployment.forecast_input().forecast();
        let going =
            forecast.removed.iter().filter_map(|&(set, member)| deployment.sets[set].machines[member].0.node.as_ref());
        for pair in going.zip_longest(0..forecast.made.iter().sum()) {
            let (name, provider_id) = match &pair {
                EitherOrBoth::Both(old, _) | EitherOrBoth::Left(old) => (old.name().into(), old.provider_id.clone()),
                // The scale-up loop itself expects the nodes that a group is short of.
                EitherOrBoth::Right(_) if groups.sizes.contains_key(&deployment.subject) => continue,
                EitherOrBoth::Right(index) => (format!("{}-{index}", deployment.subject.in_full()), None),
            };
            let mut node = next.clone();
            let metadata = json!({"name": name, "labels": {HOSTNAME: name, NOT_UP_YET: ""}});
            // A Node that goes without a replacement is cordoned.
            let spec = json!({"providerID": provider_id, "unschedulable": pair.is_left()});
            json_patch::merge(&mut node, &json!({"metadata": metadata, "spec": spec}));
            if let Ok(node) = api::read("", &node) {
                inspector.scheduling.target.nodes.assume(node);
            }
        }
    }
}

/// Returns `None` unless the class's catalogue has the deployment's instance type.
fn next_node(inspector: &Inspector, view: &DeploymentView) -> Option<Value> {
    let catalogue = inspector.catalogue(view.class_of(&view.template).as_ref())?;
    if catalogue.default_node(None).is_none() || !inspector.scheduling.is_joined_by(&*view.deployment) {
        return None;
    }
    let next =
        describe_next_node(&inspector.fleet.context, &*view.deployment, &NodeTemplate::default(), Timestamp::now())
            .template;
    let taints =
        next.taints.iter().map(|taint| json!({"key": taint.key, "value": taint.value, "effect": taint.effect}));
    let status = json!({
        "conditions": [{"type": "Ready", "status": "True"}],
        "capacity": quantities(&next.capacity),
        "allocatable": quantities(&next.allocatable),
    });
    Some(json!({"metadata": {"labels": next.labels}, "spec": {"taints": taints.collect_vec()}, "status": status}))
}
