//! What the manager finds out before it starts a cache: which namespaces and APIs it serves, and whether it may.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use machinist::api::crds::{self, Api};
use machinist::cluster::kinds::namespace;
use machinist::cluster::rbac::{Rule, missing, needed};
use machinist::cluster::{self, Cluster, Key};
use tracing::warn;

use super::StartError;
use crate::adapters::FleetOptions;
use crate::fleet::Settings;

/// Narrows the `options` to what can be served, and fails if a right is missing for the rest.
pub async fn check(options: &mut FleetOptions, discover_apis: bool, leases: &[Key]) -> Result<(), StartError> {
    let FleetOptions { control, target, apis, secret_namespaces, settings, .. } = options;
    settings.namespaces = without_deleted(control, &settings.namespaces).await;
    if let Some(first) = settings.namespaces.first() {
        settings.default_class_namespace.clone_from(first);
    }
    let mut required = apis.clone();
    if discover_apis {
        required.push(Api::Gardener);
    }
    require("control", control, &needed::control(&required, &settings.namespaces, secret_namespaces, leases)).await?;
    // The OpenStack extensions have nothing to do in the target cluster.
    if required.iter().all(|api| *api == Api::Extensions) {
        *target = None;
    }
    let target = target.as_ref();
    if let Some(target) = target {
        require("target", target, &needed::TARGET).await?;
    }
    if let Some(api) = apis.iter().find(|api| api.has_provisioners()) {
        require("target", target.ok_or(StartError::NoTarget(api.name()))?, &needed::SCHEDULING).await?;
    }
    if discover_apis {
        discover(control, target, settings, apis).await?;
    }
    if apis.is_empty() && (discover_apis || settings.autoscaler.is_none()) {
        return Err(StartError::NoApi);
    }
    if let Some(autoscaler) = &settings.autoscaler {
        if !apis.iter().any(|api| matches!(api, Api::Gardener | Api::ClusterApi)) {
            return Err(StartError::NothingToScale);
        }
        let target = target.ok_or(StartError::NoTarget("autoscaler"))?;
        require("target", target, &needed::autoscaler(&autoscaler.status)).await?;
    }
    Ok(())
}

/// Adds the APIs that `--controllers '*'` stands for.
async fn discover(
    cluster: &Cluster,
    target: Option<&Cluster>,
    settings: &Settings,
    apis: &mut Vec<Api>,
) -> Result<(), StartError> {
    let namespaces = &settings.namespaces;
    let mut found = apis_with_our_crds(cluster).await.map_err(StartError::NoDiscovery)?;
    // Node groups and NodePools work on top of upstream's Cluster API, whose objects the adapter then leaves to it.
    let builds_on_top = settings.autoscaler.is_some() || found.iter().chain(&*apis).any(|api| *api == Api::NodePool);
    if builds_on_top
        && !found.contains(&Api::ClusterApi)
        && has_cluster_api(cluster).await.map_err(StartError::NoDiscovery)?
    {
        found.push(Api::ClusterApi);
    }
    if found.contains(&Api::Gardener) {
        apis.push(Api::Gardener);
    }
    for api in found {
        // Every API but Cluster API needs Gardener's MachineClasses.
        if apis.contains(&api) || (api != Api::ClusterApi && !apis.contains(&Api::Gardener)) {
            continue;
        }
        // New CRDs may arrive before the rights for them, which must not stop a manager that worked.
        let rights = match (api.has_provisioners(), target) {
            (true, None) => continue,
            (true, Some(target)) => require("target", target, &needed::SCHEDULING).await,
            (false, _) => Ok(()),
        };
        match require("control", cluster, &needed::control(&[api], namespaces, &[], &[])).await.and(rights) {
            Ok(()) => apis.push(api),
            Err(error @ StartError::MissingRight { .. }) => warn!("not serving {}: {error}", api.name()),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Deleting a namespace takes our rights there with it, for good. That must not keep us from serving the others.
async fn without_deleted(cluster: &Cluster, namespaces: &[String]) -> Vec<String> {
    let mut served = Vec::new();
    for name in namespaces {
        let deleted = match namespace(cluster, name).await {
            Ok(stored) => stored.deletion_timestamp.is_some(),
            Err(error) => error.is_not_found(),
        };
        let rules = needed::control(&[], std::slice::from_ref(name), &[], &[]);
        if deleted && missing(cluster, &rules).await.is_ok_and(|missing| !missing.is_empty()) {
            warn!("not serving the namespace {name}: it is deleted or absent, and we have no rights there");
        } else {
            served.push(name.clone());
        }
    }
    // An empty list would mean all namespaces.
    if served.is_empty() { namespaces.to_vec() } else { served }
}

async fn require(role: &'static str, cluster: &Cluster, rules: &[Rule<'_>]) -> Result<(), StartError> {
    let mut missing = missing(cluster, rules).await.map_err(StartError::Refused)?.into_iter();
    let Some(first) = missing.next() else { return Ok(()) };
    let more = if missing.len() == 0 { String::new() } else { format!(", and lacks {} more rights", missing.len()) };
    Err(StartError::MissingRight { cluster: role, first, more })
}

async fn apis_with_our_crds(cluster: &Cluster) -> Result<Vec<Api>, cluster::Error> {
    let crds = kube::Api::<PartialObjectMeta<CustomResourceDefinition>>::all(cluster.client());
    let labelled = ListParams::default().labels(crds::LABEL);
    let ours = cluster.read(|| "list CustomResourceDefinitions".into(), crds.list(&labelled)).await?;
    let is_ours = |name: &String| ours.iter().any(|crd| crd.metadata.name.as_ref() == Some(name));
    let is_installed = |api: &Api| api.required_crds().iter().all(is_ours);
    Ok(Api::ALL.into_iter().filter(is_installed).collect())
}

async fn has_cluster_api(cluster: &Cluster) -> Result<bool, cluster::Error> {
    let client = cluster.client();
    let groups = cluster.read(|| "list the API groups".into(), client.list_api_groups()).await?.groups;
    let Some(group) = groups.iter().find(|group| group.name == Api::ClusterApi.group()) else { return Ok(false) };
    let Some(version) = group.preferred_version.as_ref().map(|version| &version.group_version) else {
        return Ok(false);
    };
    let served =
        cluster.read(|| format!("list the kinds of {version}"), client.list_api_group_resources(version)).await?;
    let is_served = |crd: &String| served.resources.iter().any(|kind| crd.split('.').next() == Some(&kind.name));
    Ok(Api::ClusterApi.required_crds().iter().all(is_served))
}
