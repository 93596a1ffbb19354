//! The Nodes that deployments would end up with, for pending pods to be planned against.

use std::collections::HashMap;
use std::sync::Arc;

use engine::rollout::forecast::Forecast;
use engine::schedule::selection::HOSTNAME;
use itertools::{EitherOrBoth, Itertools};
use machinist::api;
use machinist::api::karpenter::quantities;
use machinist::api::labels::ZONE;
use serde_json::{Value, json};

use super::Inspector;
use super::model::{Deployment, Kind, Subject};
use crate::controllers::autoscaler::{Scalable, Sketch};

impl Inspector {
    /// A replacement takes over the name and the pods of the Node that it replaces.
    pub(super) fn assume_nodes(&self, deployments: &[Deployment]) {
        let (loops, nodes) = (&self.loops, &self.scheduling.target.nodes);
        let apis =
            [loops.gardener.clone().map(|api| api as Arc<dyn Scalable>), loops.cluster_api.clone().map(|api| api as _)];
        let sketches = apis.iter().flatten().flat_map(|api| api.deployments(&self.scheduling, &|_, _| true));
        let sketches: HashMap<_, _> =
            sketches.map(|each| (Subject::new(Kind::Deployment, each.api, &each.id.key), each.sketch)).collect();
        let groups = loops.autoscaler.as_ref().map(|autoscaler| autoscaler.standings().0).unwrap_or_default();

        for deployment in deployments.iter().filter(|each| each.halt.is_none() && each.obstacle.is_none()) {
            let Some(next) = sketches.get(&deployment.subject).and_then(|sketch| self.next_node(sketch)) else {
                continue;
            };
            let Forecast { made, removed, .. } = deployment.pool().forecast();
            let going =
                removed.iter().filter_map(|&(set, member)| deployment.sets[set].machines[member].0.node.as_ref());
            for pair in going.zip_longest(0..made.iter().sum()) {
                let (name, provider_id) = match &pair {
                    EitherOrBoth::Both(old, _) | EitherOrBoth::Left(old) => {
                        (old.name().into(), old.provider_id.clone())
                    }
                    // The autoscaler expects those of its groups.
                    EitherOrBoth::Right(_) if groups.contains_key(&deployment.subject) => continue,
                    EitherOrBoth::Right(index) => (format!("{}-{index}", deployment.subject.in_full()), None),
                };
                let mut node = next.clone();
                let metadata = json!({"name": name, "labels": {HOSTNAME: name}});
                let spec = json!({"providerID": provider_id, "unschedulable": pair.is_left()});
                json_patch::merge(&mut node, &json!({"metadata": metadata, "spec": spec}));
                if let Ok(node) = api::read("", &node) {
                    nodes.assume(node);
                }
            }
        }
    }

    fn next_node(&self, Sketch { class, promise }: &Sketch) -> Option<Value> {
        let catalogue = self.catalogue(class.as_ref())?;
        let kind = catalogue.types.iter().find(|kind| kind.name == catalogue.default_type)?;
        let mut labels = kind.labels.clone();
        labels.insert(ZONE.into(), catalogue.default_zone.clone());
        labels.extend(promise.labels.clone());
        let taints =
            promise.taints.iter().map(|taint| json!({"key": taint.key, "value": taint.value, "effect": taint.effect}));
        let status = json!({
            "conditions": [{"type": "Ready", "status": "True"}],
            "capacity": quantities(&kind.capacity),
            "allocatable": quantities(&kind.allocatable),
        });
        Some(json!({"metadata": {"labels": labels}, "spec": {"taints": taints.collect_vec()}, "status": status}))
    }
}
