//! Laying manifests over the caches, as if they had been applied.

mod own_kinds;
mod workloads;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::fleet::Target;
use crate::fleet::snapshot::Scheduling;
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::core::v1::PodTemplate;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Resource;
use kube::api::{ApiResource, GroupVersionKind};
use machinist::api::capacity_buffer::CapacityBuffer;
use machinist::api::crds::Api;
use machinist::api::karpenter::names::NODE_CLASS_GROUP;
use machinist::api::labels::Labels;
use machinist::api::manifest::Manifest;
use machinist::api::{self, schedules};
use machinist::cluster::{Cache, Cached};
use machinist::cluster::{Cluster, Key, kinds};
use serde_json::Value;

use super::{Error, Inspector};

/// These kinds change machines in ways that are not worked out here.
const NOT_PREVIEWED: [&str; 4] = ["Machine", "MachineSet", "Worker", "NodeClaim"];
/// A manifest that has one of these kinds in an unknown group is probably a typing mistake.
const PREVIEWED: [&str; 11] = [
    "MachineDeployment",
    "MachineClass",
    "MachineTemplate",
    "Provisioner",
    "NodePool",
    "NodeClass",
    "NodeOverlay",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "CapacityBuffer",
];

#[derive(Default)]
pub struct Overlaid {
    /// The classes that exist, and would make other VMs.
    pub edited_classes: BTreeSet<Key>,
    pub warnings: Vec<String>,
    /// What would change machines, and cannot be previewed.
    pub not_previewed: Vec<String>,
    /// The namespaces of the manifests of our own kinds.
    pub namespaces: BTreeSet<Arc<str>>,
    /// The pods that new ones would take the place of, by their Node. They run until then, and have to be drained.
    pub superseded_pods: HashMap<Arc<str>, Vec<Arc<kinds::Pod>>>,
}

/// A manifest without a namespace goes to this `namespace`.
pub async fn overlay(inspector: &Inspector, manifests: &[Manifest], namespace: &str) -> Result<Overlaid, Error> {
    let mut overlaid = Overlaid::default();
    for manifest in manifests {
        let kind = &manifest.kind;
        if let Some(mistake) = mistake_in(kind) {
            overlaid.warnings.push(manifest.error(format!("it is left out, since {mistake}")).to_string());
            continue;
        }
        match api_of(manifest) {
            Some(_) if NOT_PREVIEWED.contains(&kind.as_str()) => {
                if !manifest.is_controlled() && !own_kinds::is_unchanged(inspector, manifest, namespace).await? {
                    let name = manifest.name().unwrap_or_default();
                    overlaid.not_previewed.push(format!("{kind} {name}: this kind cannot be previewed"));
                }
            }
            Some(api) if api != Api::Gardener && !inspector.served.contains(&api) => {
                overlaid.warnings.push(format!("A {kind} is left out: --controllers does not name {}.", api.name()));
            }
            Some(api) => {
                overlaid.namespaces.insert(manifest.namespace().unwrap_or(namespace).into());
                own_kinds::overlay(inspector, api, manifest, namespace, &mut overlaid).await?;
            }
            None if manifest.is_controlled() => {}
            None => overlay_built_in(inspector, manifest, namespace, &mut overlaid).await?,
        }
    }
    for manifest in manifests {
        overlaid.warnings.extend(own_kinds::missing_template(inspector, manifest, namespace, manifests).await);
    }
    // Budgets come last, since their status counts the pods.
    for manifest in manifests.iter().filter(|manifest| manifest.is::<PodDisruptionBudget>()) {
        workloads::overlay_budget(&inspector.scheduling.target, manifest, namespace).await?;
    }
    inspector.known_types.assume(&inspector.fleet.context);
    Ok(overlaid)
}

/// Unknown kinds are skipped, so a mistyped one would otherwise pass for "no change".
fn mistake_in(kind: &str) -> Option<String> {
    if !kind.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-') {
        return Some("a kind must be made of A-Z, a-z, 0-9 and '-'".into());
    }
    let meant = PREVIEWED.into_iter().find(|known| *known != kind && known.eq_ignore_ascii_case(kind))?;
    Some(format!("its kind must be spelt {meant}"))
}

/// Karpenter's two APIs share a group.
fn api_of(manifest: &Manifest) -> Option<Api> {
    match Api::ALL.into_iter().find(|api| api.group() == manifest.group) {
        Some(Api::Provisioner) if manifest.kind.starts_with("Node") => Some(Api::NodePool),
        None if manifest.group == NODE_CLASS_GROUP => Some(Api::NodePool),
        api => api,
    }
}

async fn overlay_built_in(
    inspector: &Inspector,
    manifest: &Manifest,
    namespace: &str,
    overlaid: &mut Overlaid,
) -> Result<(), Error> {
    let Scheduling { target, inputs, buffers, .. } = &*inspector.scheduling;
    if manifest.is::<CapacityBuffer>() {
        let Applied { after, .. } = Applied::of::<CapacityBuffer>(manifest, &target.cluster, namespace).await?;
        manifest.check::<CapacityBuffer>(&after)?;
        check_schedules(manifest, &after)?;
        buffers.cache.assume(api::read("", &after).map_err(|invalid| manifest.error(invalid))?);
    } else if manifest.is::<PodTemplate>() {
        assume(manifest, target, namespace, &buffers.pod_templates).await?;
    } else if manifest.is::<apps::Deployment>() {
        workloads::overlay::<apps::Deployment>(target, manifest, namespace, overlaid).await?;
        assume(manifest, target, namespace, &inputs.deployments).await?;
    } else if manifest.is::<apps::StatefulSet>() {
        workloads::overlay::<apps::StatefulSet>(target, manifest, namespace, overlaid).await?;
        assume(manifest, target, namespace, &inputs.stateful_sets).await?;
    } else if manifest.is::<apps::ReplicaSet>() {
        workloads::overlay::<apps::ReplicaSet>(target, manifest, namespace, overlaid).await?;
        assume(manifest, target, namespace, &inputs.replica_sets).await?;
    } else if manifest.is::<Job>() {
        workloads::overlay::<Job>(target, manifest, namespace, overlaid).await?;
    } else if manifest.is::<Pod>() {
        workloads::overlay::<Pod>(target, manifest, namespace, overlaid).await?;
    } else if manifest.is::<apps::DaemonSet>() {
        assume(manifest, target, namespace, &inputs.daemon_sets).await?;
    } else if PREVIEWED.contains(&manifest.kind.as_str()) {
        let problem = format!("it is left out, since its group {:?} is not known", manifest.group);
        overlaid.warnings.push(manifest.error(problem).to_string());
    }
    Ok(())
}

/// Puts what applying the manifest of a built-in kind would store into its `cache`.
async fn assume<T: Cached>(
    manifest: &Manifest,
    target: &Target,
    namespace: &str,
    cache: &Cache<T>,
) -> Result<(), Error> {
    let applied = Applied::of::<T::Wire>(manifest, &target.cluster, namespace).await?;
    cache.assume(manifest.typed(&applied.after)?);
    Ok(())
}

/// Refuses the schedules and the time zone that the admission policy would.
fn check_schedules(manifest: &Manifest, object: &Value) -> Result<(), Error> {
    let annotations: Option<Labels> = api::read("", &object["metadata"]["annotations"]).unwrap_or_default();
    let annotations = annotations.unwrap_or_default();
    let checked = schedules::time_zone(&annotations)
        .and(schedules::of_buffer(&annotations))
        .and(schedules::of_pool(&annotations));
    checked.map(drop).map_err(|invalid| manifest.error(invalid).into())
}

/// An object before and after `kubectl apply` of its manifest.
struct Applied {
    key: Key,
    before: Option<Value>,
    after: Value,
}

impl Applied {
    /// A kind without namespaces has an empty `namespace`.
    async fn of<K: Resource<DynamicType = ()>>(
        manifest: &Manifest,
        cluster: &Cluster,
        namespace: &str,
    ) -> Result<Self, Error> {
        if !manifest.has_version_of::<K>() {
            return Err(manifest.error(format!("apiVersion: only {} is served", K::api_version(&()))).into());
        }
        let generated = manifest.object["metadata"]["generateName"].as_str().map(|prefix| format!("{prefix}generated"));
        let name = manifest
            .name()
            .or(generated.as_deref())
            .ok_or_else(|| manifest.error("metadata.name: it must have one"))?;
        let key = Key::new(manifest.namespace().filter(|_| !namespace.is_empty()).unwrap_or(namespace), name);
        let kind = GroupVersionKind::gvk(&manifest.group, &manifest.version, &manifest.kind);
        let before = cluster.raw(&ApiResource::from_gvk_with_plural(&kind, &K::plural(&())), &key).await?;
        let mut after = manifest.over(before.clone());
        after["metadata"]["name"] = name.into();
        after["metadata"]["namespace"] = (*key.namespace).into();
        Ok(Self { key, before, after })
    }
}
