//! The pods that a workload's manifest would add or take away, and the room that a budget's manifest would leave.

use std::sync::Arc;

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

use super::{Applied, Overlaid};
use crate::fleet::Target;
use crate::inspect::Error;

const MAX_PODS: u64 = 200_000;

/// A workload whose pods would ask for something else is taken to have replaced them all.
pub async fn overlay<K>(
    target: &Target,
    manifest: &Manifest,
    namespace: &str,
    overlaid: &mut Overlaid,
) -> Result<(), Error>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let Applied { key, before, after } = Applied::of::<K>(manifest, &target.cluster, namespace).await?;
    manifest.typed::<K>(&after)?;
    let spec = &after["spec"];
    let pod = pending_pod(&key, &after).map_err(|invalid| manifest.error(invalid))?;
    let number = |field: &str| spec[field].as_u64();
    let wanted = match manifest.kind.as_str() {
        "Pod" | "Job" if before.is_some() || spec["suspend"] == true => return Ok(()),
        "Job" => number("parallelism").unwrap_or(1).min(number("completions").unwrap_or(u64::MAX)),
        _ => number("replicas").unwrap_or(1),
    };
    if wanted > MAX_PODS {
        return Err(manifest.error(format!("spec: a preview takes at most {MAX_PODS} pods of a workload")).into());
    }
    let needs = |pod: core::Pod| Pod::from_wire(Identity::of(&pod.metadata), pod).needs;
    let old_needs = before.as_ref().and_then(|before| pending_pod(&key, before).ok()).map(needs);
    let existing = if before.is_some() { selected_pods(target, &key, &spec["selector"]) } else { Vec::new() };
    let still_wanted = existing.len().min(usize::try_from(wanted).unwrap_or(usize::MAX));
    let kept = if old_needs == Some(needs(pod.clone())) { still_wanted } else { 0 };
    for old in &existing[kept..still_wanted] {
        if let Some(node) = old.node.as_deref() {
            overlaid.superseded_pods.entry(node.into()).or_default().push(old.clone());
        }
    }
    for old in &existing[kept..] {
        target.pods.assume_gone(old);
    }
    for index in kept as u64..wanted {
        let mut pod = pod.clone();
        if manifest.kind != "Pod" {
            pod.metadata.name = Some(format!("{}-(new {index})", key.name));
        }
        target.pods.assume(pod);
    }
    Ok(())
}

/// Returns one of the `workload`'s pods, as kube-scheduler would leave it if it had no room.
fn pending_pod(key: &Key, workload: &Value) -> Result<core::Pod, api::Invalid> {
    let is_bare = workload["kind"] == "Pod";
    let template = if is_bare { workload } else { &workload["spec"]["template"] };
    let kind = if workload["kind"] == "Deployment" { "ReplicaSet".into() } else { workload["kind"].clone() };
    let owner = json!({"apiVersion": "", "kind": kind, "name": key.name, "uid": key.to_string(), "controller": true});
    let metadata = json!({
        "namespace": key.namespace,
        "name": key.name,
        "labels": template["metadata"]["labels"],
        "annotations": template["metadata"]["annotations"],
        "ownerReferences": (!is_bare).then_some([owner]),
    });
    let status = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
    api::read("", &json!({"metadata": metadata, "spec": template["spec"], "status": status}))
}

/// Returns the workload's pods, with those last that its controller would delete first.
fn selected_pods(target: &Target, workload: &Key, selector: &Value) -> Vec<Arc<Pod>> {
    let Some(selector) = api::read::<Selector>("", selector).ok().filter(|selector| !selector.is_empty()) else {
        return Vec::new();
    };
    let mut pods = target.pods.all();
    pods.retain(|pod| pod.id.key.namespace == workload.namespace && pod.is_workload() && selector.matches(&pod.labels));
    pods.sort_by_key(|pod| (pod.node.is_none(), pod.created));
    pods
}

/// The budget gets the status that Kubernetes would give it once all of its pods run.
pub async fn overlay_budget(target: &Target, manifest: &Manifest, namespace: &str) -> Result<(), Error> {
    let Applied { key, after, .. } = Applied::of::<PodDisruptionBudget>(manifest, &target.cluster, namespace).await?;
    let mut budget: PodDisruptionBudget = manifest.typed(&after)?;
    // The cache's own form of the budget knows which pods it covers.
    target.budgets.assume(budget.clone());
    let cached = target.budgets.get(&key);
    let is_covered = |pod: &Pod| {
        pod.id.key.namespace == key.namespace
            && pod.is_workload()
            && cached.as_ref().is_some_and(|cached| cached.covers(pod))
    };
    let pods = count(target.pods.all().iter().filter(|pod| is_covered(pod)));
    let amount = |field: &str, given: Option<IntOrString>| {
        let read = given.map(|given| api::read::<IntOrPercent>(field, &json!(given))).transpose();
        read.map(|portion| portion.map(|portion| portion.0.of(pods, u64::div_ceil)))
            .map_err(|invalid| manifest.error(invalid))
    };
    let spec = budget.spec.clone().unwrap_or_default();
    let needed = amount("spec.minAvailable", spec.min_available)?.unwrap_or(0);
    let allowed = amount("spec.maxUnavailable", spec.max_unavailable)?.unwrap_or(pods.saturating_sub(needed));
    let signed = |count: u32| i32::try_from(count).unwrap_or(i32::MAX);
    budget.status = Some(PodDisruptionBudgetStatus {
        expected_pods: signed(pods),
        current_healthy: signed(pods),
        disruptions_allowed: signed(allowed),
        observed_generation: budget.metadata.generation,
        ..Default::default()
    });
    target.budgets.assume(budget);
    Ok(())
}
