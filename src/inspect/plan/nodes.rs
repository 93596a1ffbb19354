//! The Nodes that deployments would end up with, so that pending pods are planned against those.

use engine::autoscale::template::NodeTemplate;
use engine::schedule::selection::HOSTNAME;
use itertools::{EitherOrBoth, Itertools};
use jiff::Timestamp;
use machinist::api::{self, quantities};
use serde_json::{Value, json};

use crate::fleet::pool::describe_next_node;
use crate::inspect::Inspector;
use crate::inspect::preview::GroupViews;
use crate::inspect::views::DeploymentView;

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
            let metadata = json!({"name": name, "labels": {HOSTNAME: name}});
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
