//! Gardener's deployments as the autoscaler sees them.

use std::sync::Arc;

use engine::autoscale::ErrorInfo;
use jiff::Timestamp;
use machinist::api::autoscaler::Promise;
use machinist::api::crds::Api;
use machinist::api::gardener::{MachineDeployment, NodeTemplate, Outcome, names};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, Stored};
use serde_json::Value;

use super::Gardener;
use crate::controllers::autoscaler::{Annotations, Deployment, Scalable, Sketch, Wake, extended};
use crate::controllers::scheduling::Scheduling;

#[async_trait::async_trait]
impl Scalable for Gardener {
    fn deployments(&self, scheduling: &Scheduling, wanted: &dyn Fn(&Key, &Annotations) -> bool) -> Vec<Deployment> {
        let read = |stored: Arc<Stored<MachineDeployment>>| {
            let listed = stored.annotation(names::TRIGGER_DELETION).unwrap_or_default();
            let mut deployment =
                self.families.for_autoscaler(Api::Gardener, &stored, &scheduling.target, |stored, machine| {
                    machine.going |= super::family::lists(listed, stored.name());
                    let last = stored.status.last_operation.as_ref();
                    let refusal = last.filter(|last| {
                        last.is(Outcome::Failed) && last.error_code.as_deref() == Some(names::EXHAUSTED)
                    });
                    machine.fault = refusal
                        .map(|last| ErrorInfo::new(names::EXHAUSTED, last.description.as_deref().unwrap_or_default()));
                });
            if let (Ok(spec), false) = (&stored.spec, stored.deleted) {
                let node = spec.template.spec.node_template.as_ref().map(NodeTemplate::settings).unwrap_or_default();
                deployment.sketch = Sketch {
                    class: Some(stored.key().sibling(spec.template.spec.class_name())),
                    promise: Promise { labels: node.labels, taints: node.taints, ..Promise::default() },
                };
                if stored.labels.contains_key(names::FREEZE) {
                    deployment.replicas = Err("it is frozen".into());
                } else if !self.has_lost_replicas(&stored) {
                    deployment.replicas = Ok(spec.replicas.unwrap_or(0));
                }
            }
            deployment
        };
        self.deployments
            .all()
            .into_iter()
            .filter(|stored| wanted(stored.key(), &stored.annotations))
            .map(read)
            .collect()
    }

    async fn resize(&self, deployment: &Deployment, mut patch: Value, dismissed: &[&Key]) -> Result<(), Error> {
        if !dismissed.is_empty() {
            let entries = dismissed.iter().map(|machine| format!("{}~{:.0}", machine.name, Timestamp::now()));
            patch["metadata"]["annotations"][names::TRIGGER_DELETION] =
                extended(&deployment.annotations, names::TRIGGER_DELETION, entries).into();
        }
        self.families.rescale(deployment, patch, dismissed).await
    }

    fn owns(&self, node: &Node) -> bool {
        self.machine_loop.near(node).iter().any(|machine| !machine.deleted)
    }

    fn subscribe(self: Arc<Self>, wake: Wake) {
        self.families.wake_autoscaler(wake);
    }
}
