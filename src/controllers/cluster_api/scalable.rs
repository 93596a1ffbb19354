//! Cluster API's deployments as the autoscaler sees them.

use std::sync::Arc;

use engine::Reason;
use engine::autoscale::ErrorInfo;
use machinist::api::autoscaler::Promise;
use machinist::api::cluster_api::{Condition, DeploymentSpec, Machine, MachineDeployment, names};
use machinist::api::crds::Api;
use machinist::api::gardener::NodeTemplate;
use machinist::api::karpenter::resources;
use machinist::api::labels::{ARCHITECTURE, OS, ZONE};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, Stored};
use serde_json::Value;

use super::machine::conditions::INFRASTRUCTURE_READY;
use super::{ClusterApi, Management};
use crate::controllers::Reach;
use crate::controllers::autoscaler::{Annotations, Deployment, Scalable, Sketch, Wake, extended};
use crate::controllers::scheduling::Scheduling;

/// The names of the Machines that the autoscaler has chosen.
pub fn dismissed(deployment: &Stored<MachineDeployment>) -> impl Iterator<Item = &str> {
    deployment.listed_annotation(names::DISMISSED)
}

fn fault(machine: &Stored<Machine>) -> Option<ErrorInfo> {
    let status = &machine.status;
    let refusal = status.conditions.get(INFRASTRUCTURE_READY).map(Condition::reason_and_message);
    let refusal = refusal.filter(|(reason, _)| *reason == Reason::OutOfCapacity.as_str()).map(|(_, message)| message);
    let message = status.failure_message.as_deref().or(status.failure_reason.as_deref()).or(refusal)?;
    Some(ErrorInfo::new("ProvisioningFailed", message))
}

impl Management {
    fn joins(&self, scheduling: &Scheduling, cluster: &Key, spec: &DeploymentSpec) -> bool {
        let is_target =
            |uid: String| scheduling.namespaces.get(&Key::global("kube-system")).is_some_and(|own| *own.id.uid == uid);
        (spec.template.spec.infrastructure_ref.is_ours() && self.clusters.get(cluster).is_none())
            || self.workloads.identity(cluster).is_some_and(is_target)
            || (self.context.control.is_read_only() && self.has_node_in_target(cluster))
    }

    fn sketch(&self, key: &Key, spec: &DeploymentSpec) -> Sketch {
        let (machine, mut sketch) = (&spec.template.spec, Sketch::default());
        let template = self
            .templates
            .get(&key.sibling(&machine.infrastructure_ref.name))
            .filter(|_| machine.infrastructure_ref.is_ours());
        if let Some(template) = template.as_ref().and_then(|template| template.spec.as_ref().ok()) {
            let node = template.template.spec.node_template.as_ref().map(NodeTemplate::settings).unwrap_or_default();
            sketch.class = Some(key.sibling(template.template.spec.class_name()));
            sketch.promise = Promise { labels: node.labels, taints: node.taints, ..Promise::default() };
        }
        let synced = spec.template.metadata.labels.clone().into_iter().filter(|(key, _)| names::is_node_label(key));
        sketch.promise.labels.extend(synced.chain(machine.zone().map(|zone| (ZONE.into(), zone.into()))));
        sketch
    }
}

#[async_trait::async_trait]
impl Scalable for ClusterApi {
    fn deployments(&self, scheduling: &Scheduling, wanted: &dyn Fn(&Key, &Annotations) -> bool) -> Vec<Deployment> {
        let management = &self.management;
        let read = |stored: Arc<Stored<MachineDeployment>>| {
            let (spec, key) = (stored.spec.as_ref().ok()?, stored.key());
            management.joins(scheduling, &key.sibling(&spec.cluster_name), spec).then_some(())?;
            let mut deployment =
                management.families.for_autoscaler(Api::ClusterApi, &stored, &scheduling.target, |own, machine| {
                    machine.going |= dismissed(&stored).any(|name| name == own.name());
                    machine.fault = fault(own);
                });
            deployment.sketch = management.sketch(key, spec);
            let sets = management.families.sets.find(&stored.children());
            if management.is_paused(&stored, Some(&spec.cluster_name))
                || sets.iter().any(|set| management.is_paused(set, None))
            {
                deployment.replicas = Err("it, or a set of it, is paused".into());
            }
            Some(deployment)
        };
        let served = management.families.deployments.all().into_iter().filter(|stored| management.serves(stored));
        served.filter(|stored| wanted(stored.key(), &stored.annotations)).filter_map(read).collect()
    }

    fn is_connecting(&self, wanted: &dyn Fn(&Key, &Annotations) -> bool) -> bool {
        let management = &self.management;
        let served = management.families.deployments.all().into_iter().filter(|stored| management.serves(stored));
        let clusters = served
            .filter(|stored| wanted(stored.key(), &stored.annotations))
            .filter_map(|stored| Some(stored.key().sibling(&stored.spec.as_ref().ok()?.cluster_name)));
        clusters
            .filter(|cluster| management.clusters.get(cluster).is_some())
            .any(|cluster| matches!(management.workloads.reach(&cluster), Reach::Connecting))
    }

    async fn promise(&self, deployment: &Key) -> Result<Promise, Error> {
        let stored = self.management.families.deployments.get(deployment);
        let reference =
            stored.as_ref().and_then(|stored| Some(&stored.spec.as_ref().ok()?.template.spec.infrastructure_ref));
        let Some(reference) = reference.filter(|reference| !reference.is_ours()) else { return Ok(Promise::default()) };
        let Some(template) = self.management.externals.get(&deployment.namespace, reference).await? else {
            return Ok(Promise::default());
        };
        let platform = [(ARCHITECTURE, "/status/nodeInfo/architecture"), (OS, "/status/nodeInfo/operatingSystem")];
        Ok(Promise {
            capacity: resources(&serde_json::from_value(template.at("/status/capacity").clone()).unwrap_or_default()),
            labels: platform
                .into_iter()
                .filter_map(|(key, field)| Some((key.into(), template.text(&[field])?.into())))
                .collect(),
            taints: Vec::new(),
        })
    }

    async fn resize(&self, deployment: &Deployment, mut patch: Value, dismissed: &[&Key]) -> Result<(), Error> {
        if !dismissed.is_empty() {
            let entries = dismissed.iter().map(|machine| machine.name.to_string());
            patch["metadata"]["annotations"][names::DISMISSED] =
                extended(&deployment.annotations, names::DISMISSED, entries).into();
        }
        self.management.families.rescale(deployment, patch, dismissed).await
    }

    fn owns(&self, node: &Node) -> bool {
        self.machine_loop.near(node).iter().any(|machine| !machine.deleted && self.management.serves(machine))
    }

    fn subscribe(self: Arc<Self>, wake: Wake) {
        let Management { families, clusters, templates, .. } = &*self.management;
        let [for_clusters, for_templates, for_status] = [(); 3].map(|()| wake.clone());
        clusters.subscribe(move |_| for_clusters());
        templates.subscribe(move |_| for_templates());
        // Its phase follows the connection to its cluster.
        families
            .deployments
            .subscribe(move |change| change.affects(|each| &each.status.phase).then(&*for_status).unwrap_or_default());
        families.wake_autoscaler(wake);
    }
}
