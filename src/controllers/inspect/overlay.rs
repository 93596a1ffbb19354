//! Laying manifests over the caches.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Resource;
use machinist::api::autoscaler::Sizes;
use machinist::api::crds::Api;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::labels::Labels;
use machinist::api::manifest::Manifest;
use machinist::api::{cluster_api, extensions, gardener, karpenter};
use machinist::cluster::{Cache, Cluster, Indexed, Key, Stored, kinds};
use serde_json::Value;

use super::{Error, Inspector};

#[derive(Default)]
pub struct Overlaid {
    /// The classes that exist, and would make other VMs.
    pub edited_classes: BTreeSet<Key>,
    pub warnings: Vec<String>,
    /// What would change machines, and cannot be previewed.
    pub not_previewed: Vec<String>,
    /// Those that objects of ours are in.
    pub namespaces: BTreeSet<Arc<str>>,
    /// The pods that new ones would take the place of, by their Node. They run until then, and have to be drained.
    pub succeeded: HashMap<Arc<str>, Vec<Arc<kinds::Pod>>>,
}

/// These change machines in ways that are not worked out here.
const OPAQUE: [&str; 5] = ["Machine", "MachineSet", "Worker", "NodePool", "NodeClaim"];

/// Another group that has one of these may be a slip.
const PREVIEWED: [&str; 7] =
    ["MachineDeployment", "MachineClass", "MachineTemplate", "Provisioner", "Deployment", "StatefulSet", "DaemonSet"];

/// The manifest's key, what is stored, and what would be. A kind without namespaces has an empty `namespace`.
pub(super) async fn apply_to_stored<K: Resource<DynamicType = ()>>(
    manifest: &Manifest,
    cluster: &Cluster,
    namespace: &str,
) -> Result<(Key, Option<Value>, Value), Error> {
    if manifest.version != K::version(&()) {
        return Err(manifest.flaw(format!("apiVersion: only {} is served", K::api_version(&()))).into());
    }
    let generated = manifest.object["metadata"]["generateName"].as_str().map(|start| format!("{start}generated"));
    let name =
        manifest.name().or(generated.as_deref()).ok_or_else(|| manifest.flaw("metadata.name: it must have one"))?;
    let key = Key::new(manifest.namespace().filter(|_| !namespace.is_empty()).unwrap_or(namespace), name);
    let stored = cluster.raw::<K>(&key).await?;
    let mut applied = manifest.over(stored.clone());
    applied["metadata"]["name"] = name.into();
    applied["metadata"]["namespace"] = (*key.namespace).into();
    Ok((key, stored, applied))
}

impl Inspector {
    /// Those without a namespace go to this one.
    pub(super) async fn overlay(&self, manifests: &[Manifest], namespace: &str) -> Result<Overlaid, Error> {
        let mut overlaid = Overlaid::default();
        for manifest in manifests {
            match Api::ALL.into_iter().find(|api| api.group() == manifest.group) {
                Some(_) if OPAQUE.contains(&manifest.kind.as_str()) => {
                    let changes = !manifest.is_controlled() && !self.is_unchanged(manifest, namespace).await?;
                    let what = format!("{} {}", manifest.kind, manifest.name().unwrap_or_default());
                    overlaid.not_previewed.extend(changes.then(|| format!("{what}: this kind cannot be previewed")));
                }
                Some(api) if api != Api::Gardener && !self.served.contains(&api) => {
                    let kind = &manifest.kind;
                    overlaid
                        .warnings
                        .push(format!("A {kind} is left out: --controllers does not name {}.", api.name()));
                }
                Some(api) => {
                    overlaid.namespaces.insert(manifest.namespace().unwrap_or(namespace).into());
                    self.overlay_ours(api, manifest, namespace, &mut overlaid).await?;
                }
                None if manifest.is_controlled() => {}
                None if manifest.is::<apps::Deployment>() => {
                    self.overlay_workload::<apps::Deployment>(manifest, namespace, &mut overlaid).await?;
                }
                None if manifest.is::<apps::StatefulSet>() => {
                    self.overlay_workload::<apps::StatefulSet>(manifest, namespace, &mut overlaid).await?;
                }
                None if manifest.is::<apps::ReplicaSet>() => {
                    self.overlay_workload::<apps::ReplicaSet>(manifest, namespace, &mut overlaid).await?;
                }
                None if manifest.is::<Job>() => {
                    self.overlay_workload::<Job>(manifest, namespace, &mut overlaid).await?;
                }
                None if manifest.is::<Pod>() => {
                    self.overlay_workload::<Pod>(manifest, namespace, &mut overlaid).await?;
                }
                None if manifest.is::<apps::DaemonSet>() => {
                    let (.., applied) =
                        apply_to_stored::<apps::DaemonSet>(manifest, &self.scheduling.target.cluster, namespace)
                            .await?;
                    self.scheduling.daemon_sets.assume(manifest.typed(&applied)?);
                }
                None if PREVIEWED.contains(&manifest.kind.as_str()) => {
                    let problem = format!("it is left out, since its group {:?} is not known", manifest.group);
                    overlaid.warnings.push(manifest.flaw(problem).to_string());
                }
                None => {}
            }
        }
        for manifest in manifests.iter().filter(|manifest| manifest.is::<cluster_api::MachineDeployment>()) {
            let key = Key::new(manifest.namespace().unwrap_or(namespace), manifest.name().unwrap_or_default());
            overlaid.warnings.extend(self.absent_template(&key, manifests).await);
        }
        // They count the pods.
        for manifest in manifests.iter().filter(|manifest| manifest.is::<PodDisruptionBudget>()) {
            self.overlay_budget(manifest, namespace).await?;
        }
        self.assume_catalogues();
        Ok(overlaid)
    }

    /// A warning if the deployment refers to a provider's template that is neither stored nor among the `manifests`.
    async fn absent_template(&self, deployment: &Key, manifests: &[Manifest]) -> Option<String> {
        let cluster_api = self.loops.cluster_api.as_ref()?;
        let stored = cluster_api.deployment_cache().get(deployment)?;
        let reference = &stored.spec.as_ref().ok()?.template.spec.infrastructure_ref;
        let is_given = |given: &Manifest| given.kind == reference.kind && given.name() == Some(&reference.name);
        if reference.is_ours()
            || manifests.iter().any(is_given)
            || cluster_api.has_external(deployment, reference).await
        {
            return None;
        }
        let (kind, name) = (&reference.kind, &reference.name);
        Some(format!(
            "deployment/{} refers to {kind} {name}, which was not found. It gets no machine without it.",
            deployment.name
        ))
    }

    /// Whether applying one of the `OPAQUE` kinds would leave its spec, labels and annotations as they are stored.
    async fn is_unchanged(&self, manifest: &Manifest, namespace: &str) -> Result<bool, Error> {
        let control = &self.loops.context.control;
        let (_, stored, applied) = if manifest.is::<extensions::Worker>() {
            apply_to_stored::<extensions::Worker>(manifest, control, namespace).await?
        } else if manifest.is::<gardener::MachineSet>() {
            apply_to_stored::<gardener::MachineSet>(manifest, control, namespace).await?
        } else if manifest.is::<gardener::Machine>() {
            apply_to_stored::<gardener::Machine>(manifest, control, namespace).await?
        } else if manifest.is::<cluster_api::MachineSet>() {
            apply_to_stored::<cluster_api::MachineSet>(manifest, control, namespace).await?
        } else if manifest.is::<cluster_api::Machine>() {
            apply_to_stored::<cluster_api::Machine>(manifest, control, namespace).await?
        } else if manifest.is::<karpenter::Machine>() {
            apply_to_stored::<karpenter::Machine>(manifest, control, "").await?
        } else {
            return Ok(false);
        };
        let parts = ["/spec", "/metadata/labels", "/metadata/annotations"];
        Ok(stored.is_some_and(|stored| parts.iter().all(|part| stored.pointer(part) == applied.pointer(part))))
    }

    async fn overlay_ours(
        &self,
        api: Api,
        manifest: &Manifest,
        namespace: &str,
        overlaid: &mut Overlaid,
    ) -> Result<(), Error> {
        let (context, Some(cluster_api), Some(provisioning)) =
            (&self.loops.context, &self.loops.cluster_api, &self.loops.karpenter)
        else {
            return Ok(());
        };
        if manifest.is::<gardener::MachineClass>() {
            let before = manifest
                .name()
                .and_then(|name| context.classes.hash(&Key::new(manifest.namespace().unwrap_or(namespace), name)));
            let key = self.assume(manifest, namespace, &context.classes.cache).await?;
            context.classes.flaw(&key).map_or(Ok(()), |flaw| Err(manifest.flaw(flaw)))?;
            overlaid.edited_classes.extend((before.is_some() && before != context.classes.hash(&key)).then_some(key));
        } else if manifest.is::<gardener::MachineDeployment>() {
            self.assume(manifest, namespace, &context.deployments).await?;
        } else if manifest.is::<cluster_api::MachineDeployment>() {
            self.assume(manifest, namespace, cluster_api.deployment_cache()).await?;
        } else if manifest.is::<MachineTemplate>() {
            let class = |key: &Key| {
                Some(cluster_api.template_cache().get(key)?.spec.as_ref().ok()?.template.spec.class_name().to_owned())
            };
            let before =
                manifest.name().and_then(|name| class(&Key::new(manifest.namespace().unwrap_or(namespace), name)));
            let key = self.assume(manifest, namespace, cluster_api.template_cache()).await?;
            if before.is_some() && before != class(&key) {
                overlaid.warnings.push(format!("MachineTemplate {} names another class, which will not roll its machines. Point their deployments at a new template.", key.name));
            }
        } else if manifest.is::<karpenter::Provisioner>() {
            let key = self.assume(manifest, "", provisioning.provisioner_cache()).await?;
            provisioning.assume_class(&key).map_err(|invalid| manifest.flaw(invalid))?;
        } else if manifest.kind.starts_with("Machine") || manifest.kind.starts_with("Provision") || api == Api::Gardener
        {
            let known = ["MachineHealthCheck", "MachinePool", "MachineDrainRule"];
            known
                .contains(&manifest.kind.as_str())
                .then_some(())
                .ok_or_else(|| manifest.flaw(format!("kind: {} has no such kind", manifest.group)))?;
        }
        Ok(())
    }

    async fn assume<K: Indexed>(
        &self,
        manifest: &Manifest,
        namespace: &str,
        cache: &Cache<Stored<K>>,
    ) -> Result<Key, Error> {
        let context = &self.loops.context;
        let (key, _, applied) = apply_to_stored::<K>(manifest, &context.control, namespace).await?;
        manifest.check::<K>(&applied)?;
        if self.loops.autoscaler.is_some() && manifest.kind == "MachineDeployment" {
            let annotations: Option<Labels> =
                machinist::api::read("", &applied["metadata"]["annotations"]).unwrap_or_default();
            Sizes::annotated(&annotations.unwrap_or_default()).map_err(|invalid| manifest.flaw(invalid))?;
        }
        if !key.namespace.is_empty() && !context.serves(&key.namespace) {
            return Err(manifest
                .flaw(format!(
                    "metadata.namespace: the manager does not serve {}; -A previews it all the same",
                    key.namespace
                ))
                .into());
        }
        cache.assume(machinist::api::read("", &applied).map_err(|invalid| manifest.flaw(invalid))?);
        Ok(key)
    }
}
