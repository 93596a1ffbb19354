//! The pods that a workload's manifest would add or take away, and the room that a budget's would leave.

use engine::count;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetStatus};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::Resource;
use machinist::api::labels::Selector;
use machinist::api::manifest::Manifest;
use machinist::api::{self, IntOrPercent};
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Cached, Identity, Key};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::overlay::Overlaid;
use super::overlay::apply_to_stored;
use super::{Error, Inspector};

const MOST_PODS: u64 = 200_000;

/// One of its pods, as kube-scheduler would leave it if it had no room.
fn pending(key: &Key, workload: &Value) -> Result<core::Pod, api::Invalid> {
    let is_bare = workload["kind"] == "Pod";
    let template = if is_bare { workload } else { &workload["spec"]["template"] };
    let kind = if workload["kind"] == "Deployment" { "ReplicaSet".into() } else { workload["kind"].clone() };
    let owner = json!({"apiVersion": "", "kind": kind, "name": key.name, "uid": key.to_string(), "controller": true});
    let (labels, annotations) = (&template["metadata"]["labels"], &template["metadata"]["annotations"]);
    let metadata = json!({"namespace": key.namespace, "name": key.name, "labels": labels, "annotations": annotations, "ownerReferences": (!is_bare).then_some([owner])});
    let status = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
    api::read("", &json!({"metadata": metadata, "spec": template["spec"], "status": status}))
}

impl Inspector {
    /// One whose pods would ask for something else is taken to have replaced them all.
    pub(super) async fn overlay_workload<K>(
        &self,
        manifest: &Manifest,
        namespace: &str,
        overlaid: &mut Overlaid,
    ) -> Result<(), Error>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let target = &self.scheduling.target;
        let (key, stored, applied) = apply_to_stored::<K>(manifest, &target.cluster, namespace).await?;
        manifest.typed::<K>(&applied)?;
        let (spec, pod) = (&applied["spec"], pending(&key, &applied).map_err(|invalid| manifest.flaw(invalid))?);
        let number = |field: &str| spec[field].as_u64();
        let wanted = match manifest.kind.as_str() {
            "Pod" | "Job" if stored.is_some() || spec["suspend"] == true => return Ok(()),
            "Job" => number("parallelism").unwrap_or(1).min(number("completions").unwrap_or(u64::MAX)),
            _ => number("replicas").unwrap_or(1),
        };
        if wanted > MOST_PODS {
            return Err(manifest.flaw(format!("spec: a preview takes at most {MOST_PODS} pods of a workload")).into());
        }

        let needs = |pod: core::Pod| Pod::from_wire(Identity::of(&pod.metadata), pod).needs;
        let is_alike =
            stored.as_ref().and_then(|stored| pending(&key, stored).ok()).map(needs) == Some(needs(pod.clone()));
        let selector = api::read::<Selector>("", &spec["selector"])
            .ok()
            .filter(|selector| stored.is_some() && !selector.is_empty());
        let mut own = if selector.is_some() { target.pods.all() } else { Vec::new() };
        own.retain(|pod| {
            pod.id.key.namespace == key.namespace
                && pod.is_workload()
                && selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
        });
        own.sort_by_key(|pod| (pod.node.is_none(), pod.created));
        let lasting = own.len().min(usize::try_from(wanted).unwrap_or(usize::MAX));
        let kept = if is_alike { lasting } else { 0 };
        for (node, pod) in own[kept..lasting].iter().filter_map(|pod| Some((pod.node.as_deref()?, pod))) {
            overlaid.succeeded.entry(node.into()).or_default().push(pod.clone());
        }
        own[kept..].iter().for_each(|pod| target.pods.assume_gone(pod));
        for index in kept as u64..wanted {
            let mut pod = pod.clone();
            if manifest.kind != "Pod" {
                pod.metadata.name = Some(format!("{}-(new {index})", key.name));
            }
            target.pods.assume(pod);
        }
        Ok(())
    }

    /// With the status that Kubernetes would give it once all of its pods run.
    pub(super) async fn overlay_budget(&self, manifest: &Manifest, namespace: &str) -> Result<(), Error> {
        let target = &self.scheduling.target;
        let (key, _, applied) = apply_to_stored::<PodDisruptionBudget>(manifest, &target.cluster, namespace).await?;
        let mut budget: PodDisruptionBudget = manifest.typed(&applied)?;
        target.budgets.assume(budget.clone());
        let (known, spec) = (target.budgets.get(&key), budget.spec.clone().unwrap_or_default());
        let is_covered = |pod: &Pod| {
            pod.id.key.namespace == key.namespace
                && pod.is_workload()
                && known.as_ref().is_some_and(|known| known.covers(pod))
        };
        let pods = count(target.pods.all().iter().filter(|pod| is_covered(pod)));
        let amount = |field: &str, given: Option<IntOrString>| {
            let read = given.map(|given| api::read::<IntOrPercent>(field, &json!(given))).transpose();
            read.map(|portion| portion.map(|portion| portion.0.of(pods, u64::div_ceil)))
                .map_err(|invalid| manifest.flaw(invalid))
        };
        let needed = amount("spec.minAvailable", spec.min_available)?.unwrap_or(0);
        let room = amount("spec.maxUnavailable", spec.max_unavailable)?.unwrap_or(pods.saturating_sub(needed));
        let [pods, disruptions_allowed] = [pods, room].map(|count| count.try_into().unwrap_or(i32::MAX));
        let observed_generation = budget.metadata.generation;
        budget.status = Some(PodDisruptionBudgetStatus {
            expected_pods: pods,
            current_healthy: pods,
            disruptions_allowed,
            observed_generation,
            ..Default::default()
        });
        target.budgets.assume(budget);
        Ok(())
    }
}
