//! Laying the manifests of classes, deployments, templates and Karpenter's pools over the adapters' caches.

use machinist::api::autoscaler::Sizes;
use machinist::api::crds::Api;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::karpenter::v1;
use machinist::api::labels::Labels;
use machinist::api::manifest::Manifest;
use machinist::api::{cluster_api, extensions, gardener, karpenter};
use machinist::cluster::{Cache, Indexed, Key, Stored};

use super::{Applied, Overlaid};
use crate::adapters::Adapters;
use crate::inspect::{Error, Inspector};

/// These kinds exist, and change no machine by being applied.
const IGNORED: [&str; 3] = ["MachineHealthCheck", "MachinePool", "MachineDrainRule"];

fn key_of(manifest: &Manifest, namespace: &str) -> Key {
    Key::new(manifest.namespace().unwrap_or(namespace), manifest.name().unwrap_or_default())
}

pub async fn overlay(
    inspector: &Inspector,
    api: Api,
    manifest: &Manifest,
    namespace: &str,
    overlaid: &mut Overlaid,
) -> Result<(), Error> {
    let Adapters {
        gardener_deployments,
        cluster_api: Some(cluster_api),
        karpenter: Some(karpenter),
        node_pools: Some(node_pools),
        ..
    } = &inspector.adapters
    else {
        return Ok(());
    };
    let classes = &inspector.fleet.context.classes;
    let kind = manifest.kind.as_str();
    if manifest.is::<gardener::MachineClass>() {
        let before = classes.hash(&key_of(manifest, namespace));
        let key = assume(inspector, manifest, namespace, &classes.cache).await?;
        classes.validate(&key).map_err(|trouble| manifest.error(trouble.message))?;
        if before.is_some() && before != classes.hash(&key) {
            overlaid.edited_classes.insert(key);
        }
    } else if manifest.is::<gardener::MachineDeployment>() {
        assume(inspector, manifest, namespace, gardener_deployments).await?;
    } else if manifest.is::<cluster_api::MachineDeployment>() {
        assume(inspector, manifest, namespace, &cluster_api.deployments).await?;
    } else if manifest.is::<MachineTemplate>() {
        let class =
            |key: &Key| Some(cluster_api.templates.get(key)?.spec.as_ref().ok()?.template.spec.class_name().to_owned());
        let before = class(&key_of(manifest, namespace));
        let key = assume(inspector, manifest, namespace, &cluster_api.templates).await?;
        if before.is_some() && before != class(&key) {
            overlaid.warnings.push(format!(
                "MachineTemplate {} names another class, which will not roll its machines. Point their deployments at a new template.",
                key.name
            ));
        }
    } else if manifest.is::<karpenter::Provisioner>() {
        let key = assume(inspector, manifest, "", &karpenter.provisioners).await?;
        karpenter.assume_inline_class(&key).map_err(|invalid| manifest.error(invalid))?;
    } else if manifest.is::<v1::NodePool>() {
        let is_foreign = |key: &Key| node_pools.pools.get(key).map(|pool| pool.is_foreign);
        let was_foreign = is_foreign(&Key::global(manifest.name().unwrap_or_default()));
        let key = assume(inspector, manifest, "", &node_pools.pools).await?;
        if was_foreign.is_some() && was_foreign != is_foreign(&key) {
            return Err(manifest.error("spec.template.spec.nodeClassRef.group: it cannot be edited").into());
        } else if is_foreign(&key) == Some(true) {
            overlaid.warnings.push(format!("nodepool/{} is left out: its class is another provider's.", key.name));
        }
    } else if manifest.is::<v1::NodeClass>() {
        let key = assume(inspector, manifest, "", &node_pools.classes).await?;
        if classes.get(&key).is_some() {
            classes.validate(&key).map_err(|trouble| manifest.error(trouble.message))?;
        }
    } else if manifest.is::<v1::NodeOverlay>() {
        assume(inspector, manifest, "", &node_pools.overlays).await?;
    } else if !IGNORED.contains(&kind)
        && (kind.starts_with("Machine")
            || kind.starts_with("Provision")
            || matches!(api, Api::Gardener | Api::NodePool))
    {
        return Err(manifest.error(format!("kind: {} has no such kind", manifest.group)).into());
    }
    Ok(())
}

/// Checks the manifest as the API server and the manager would, and puts the outcome into the `cache`.
async fn assume<K: Indexed>(
    inspector: &Inspector,
    manifest: &Manifest,
    namespace: &str,
    cache: &Cache<Stored<K>>,
) -> Result<Key, Error> {
    let context = &inspector.fleet.context;
    let Applied { key, after, .. } = Applied::of::<K>(manifest, &context.control, namespace).await?;
    manifest.check::<K>(&after)?;
    super::check_schedules(manifest, &after)?;
    if inspector.fleet.autoscaler.is_some() && manifest.kind == "MachineDeployment" {
        let annotations: Option<Labels> =
            machinist::api::read("", &after["metadata"]["annotations"]).unwrap_or_default();
        Sizes::annotated(&annotations.unwrap_or_default()).map_err(|invalid| manifest.error(invalid))?;
    }
    if !key.namespace.is_empty() && !context.settings.serves(&key.namespace) {
        let problem =
            format!("metadata.namespace: the manager does not serve {}; -A previews it all the same", key.namespace);
        return Err(manifest.error(problem).into());
    }
    cache.assume(machinist::api::read("", &after).map_err(|invalid| manifest.error(invalid))?);
    Ok(key)
}

/// Returns a warning if a Cluster API deployment refers to a provider's template that is neither stored nor among
/// `all`.
pub async fn missing_template(
    inspector: &Inspector,
    manifest: &Manifest,
    namespace: &str,
    all: &[Manifest],
) -> Option<String> {
    let cluster_api =
        inspector.adapters.cluster_api.as_ref().filter(|_| manifest.is::<cluster_api::MachineDeployment>())?;
    let key = key_of(manifest, namespace);
    let deployment = cluster_api.deployments.get(&key)?;
    let reference = &deployment.spec.as_ref().ok()?.template.spec.infrastructure_ref;
    if reference.is_ours()
        || all.iter().any(|given| given.kind == reference.kind && given.name() == Some(&reference.name))
    {
        return None;
    }
    let is_stored = !inspector.fleet.context.control.is_offline()
        && matches!(cluster_api.externals.get(&key.namespace, reference).await, Ok(Some(_)));
    (!is_stored).then(|| {
        format!(
            "deployment/{} refers to {} {}, which was not found. It gets no machine without it.",
            key.name, reference.kind, reference.name
        )
    })
}

/// Whether applying a kind that cannot be previewed would leave its spec, labels and annotations as they are stored.
pub async fn is_unchanged(inspector: &Inspector, manifest: &Manifest, namespace: &str) -> Result<bool, Error> {
    let control = &inspector.fleet.context.control;
    let Applied { before, after, .. } = if manifest.is::<extensions::Worker>() {
        Applied::of::<extensions::Worker>(manifest, control, namespace).await?
    } else if manifest.is::<gardener::MachineSet>() {
        Applied::of::<gardener::MachineSet>(manifest, control, namespace).await?
    } else if manifest.is::<gardener::Machine>() {
        Applied::of::<gardener::Machine>(manifest, control, namespace).await?
    } else if manifest.is::<cluster_api::MachineSet>() {
        Applied::of::<cluster_api::MachineSet>(manifest, control, namespace).await?
    } else if manifest.is::<cluster_api::Machine>() {
        Applied::of::<cluster_api::Machine>(manifest, control, namespace).await?
    } else if manifest.is::<karpenter::Machine>() {
        Applied::of::<karpenter::Machine>(manifest, control, "").await?
    } else if manifest.is::<v1::NodeClaim>() {
        Applied::of::<v1::NodeClaim>(manifest, control, "").await?
    } else {
        return Ok(false);
    };
    let parts = ["/spec", "/metadata/labels", "/metadata/annotations"];
    Ok(before.is_some_and(|before| parts.iter().all(|part| before.pointer(part) == after.pointer(part))))
}
