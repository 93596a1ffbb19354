//! Objects of kinds that we know only from references to them, such as a Cluster API provider's.
//!
//! They are read live, so that none is ever missed for a cache's lag. A watch of their metadata says when to look again.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;
use tracing::debug;

use super::{Cluster, Error, Key};
use crate::api::cluster_api::{Reference, names};

/// A provider's upgrade may change which version is the one to use.
const RESOLUTION_LASTS: Duration = Duration::from_secs(60);

type Subscriber = Arc<dyn Fn(&ObjectMeta) + Send + Sync>;

pub struct External {
    pub resource: ApiResource,
    pub object: DynamicObject,
}

impl External {
    /// Null if it has no such field.
    pub fn at(&self, pointer: &str) -> &Value {
        self.object.data.pointer(pointer).unwrap_or(&Value::Null)
    }

    /// The first of these fields that holds any text.
    pub fn text(&self, pointers: &[&str]) -> Option<&str> {
        pointers.iter().filter_map(|pointer| self.at(pointer).as_str()).find(|text| !text.is_empty())
    }

    fn key(&self) -> Key {
        Key::of(&self.object.metadata)
    }
}

pub struct Externals {
    cluster: Cluster,
    namespaces: Vec<String>,
    /// By `apiVersion` and `kind`.
    resolved: Mutex<HashMap<(String, String), (Instant, ApiResource)>>,
    watched: Mutex<HashSet<ApiResource>>,
    subscriber: OnceLock<Subscriber>,
}

impl Externals {
    pub fn new(cluster: &Cluster, namespaces: &[String]) -> Self {
        let (resolved, watched, subscriber) = Default::default();
        Self { cluster: cluster.clone(), namespaces: namespaces.to_vec(), resolved, watched, subscriber }
    }

    /// It is called for each change of an object of a kind that is read from then on.
    pub fn subscribe(&self, subscriber: impl Fn(&ObjectMeta) + Send + Sync + 'static) {
        self.subscriber.get_or_init(|| Arc::new(subscriber));
    }

    pub async fn get(&self, namespace: &str, reference: &Reference) -> Result<Option<External>, Error> {
        let (resource, key) = (self.resolve(reference).await?, Key::new(namespace, &reference.name));
        let (api, action) = (self.api(&resource, namespace), || format!("get {} {key}", resource.kind));
        let request = async {
            match api.get(&key.name).await {
                // A version that is no longer served is not found either, and then the answer names no object.
                Err(kube::Error::Api(status))
                    if status.code == 404
                        && status.details.as_ref().is_some_and(|details| *details.name == *key.name) =>
                {
                    Ok(None)
                }
                answer => answer.map(Some),
            }
        };
        let object = self.cluster.read(action, request).await.inspect_err(|_| self.resolved.lock().clear())?;
        Ok(object.map(|object| External { resource, object }))
    }

    /// With `dry_run`, it only finds out whether that would be refused.
    pub async fn create(&self, external: &External, dry_run: bool) -> Result<(), Error> {
        let (key, params) = (external.key(), PostParams { dry_run, field_manager: None });
        let api = self.api(&external.resource, &key.namespace);
        let action = || format!("create {} {key}", external.resource.kind);
        self.cluster.write(action, api.create(&params, &external.object)).await.map(drop)
    }

    /// A merge patch that applies only to this very version.
    pub async fn patch(&self, external: &External, mut patch: Value) -> Result<(), Error> {
        patch["metadata"]["resourceVersion"] = external.object.resource_version().into();
        let (key, params, patch) = (external.key(), PatchParams::default(), Patch::Merge(patch));
        let api = self.api(&external.resource, &key.namespace);
        let action = || format!("patch {} {key}", external.resource.kind);
        self.cluster.write(action, api.patch(&key.name, &params, &patch)).await.map(drop)
    }

    /// One that is already gone is no error.
    pub async fn delete(&self, external: &External) -> Result<(), Error> {
        let params =
            DeleteParams::default().preconditions(Preconditions { uid: external.object.uid(), resource_version: None });
        let (key, kind) = (external.key(), &external.resource.kind);
        let api = self.api(&external.resource, &key.namespace);
        match self.cluster.write(|| format!("delete {kind} {key}"), api.delete(&key.name, &params)).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    fn api(&self, resource: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.cluster.client(), namespace, resource)
    }

    /// Finds the API resource of the reference's kind, and fails if its CRD is not installed.
    pub async fn resolve(&self, reference: &Reference) -> Result<ApiResource, Error> {
        let resource = self.resolve_if_installed(reference).await?;
        resource.ok_or_else(|| Error::permanent(&finding(reference), "its CRD is not installed"))
    }

    pub async fn resolve_if_installed(&self, reference: &Reference) -> Result<Option<ApiResource>, Error> {
        let id = (reference.api_version.clone(), reference.kind.clone());
        if let Some((_, known)) = self.resolved.lock().get(&id).filter(|(at, _)| at.elapsed() < RESOLUTION_LASTS) {
            return Ok(Some(known.clone()));
        }
        let Some(resource) = self.discover(reference).await? else { return Ok(None) };
        self.resolved.lock().insert(id, (Instant::now(), resource.clone()));
        if self.watched.lock().insert(resource.clone()) {
            self.watch(&resource);
        }
        Ok(Some(resource))
    }

    /// In the version that its CRD names for the contract, or else in the reference's, or else in any that is served.
    async fn discover(&self, reference: &Reference) -> Result<Option<ApiResource>, Error> {
        let (client, group, kind) = (self.cluster.client(), reference.group(), &reference.kind);
        let action = || finding(reference);
        let groups = self.cluster.read(action, client.list_api_groups()).await?.groups;
        let mut served = Vec::new();
        for version in groups.into_iter().filter(|found| found.name == group).flat_map(|found| found.versions) {
            let listed =
                self.cluster.read(action, client.list_api_group_resources(&version.group_version)).await?.resources;
            let found =
                listed.into_iter().find(|found| found.kind == *kind && found.namespaced && !found.name.contains('/'));
            let gvk = GroupVersionKind::gvk(group, &version.version, kind);
            served.extend(found.map(|found| ApiResource::from_gvk_with_plural(&gvk, &found.name)));
        }
        let Some(first) = served.first() else { return Ok(None) };

        let (crds, name) =
            (Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client), format!("{}.{group}", first.plural));
        let crd = match self.cluster.read(action, crds.get_opt(&name)).await {
            Err(error) if error.is_forbidden() => None,
            outcome => outcome?,
        };
        let labelled = names::CONTRACTS.iter().filter_map(|contract| crd.as_ref()?.labels().get(*contract));
        let mut choices =
            labelled.flat_map(|versions| versions.rsplit('_')).chain(reference.api_version.rsplit('/').next());
        let chosen = choices.find_map(|version| served.iter().find(|resource| resource.version == version));
        Ok(Some(chosen.unwrap_or(first).clone()))
    }

    fn watch(&self, resource: &ApiResource) {
        let Some(subscriber) = self.subscriber.get() else { return };
        let client = || self.cluster.client();
        let scoped = self.namespaces.iter().map(|namespace| Api::namespaced_with(client(), namespace, resource));
        for api in scoped.chain(self.namespaces.is_empty().then(|| Api::all_with(client(), resource))) {
            let events = watcher::<PartialObjectMeta<DynamicObject>>(api, watcher::Config::default()).default_backoff();
            let subscriber = subscriber.clone();
            tokio::spawn(events.touched_objects().for_each(move |event| {
                match event {
                    Ok(object) => subscriber(&object.metadata),
                    // Whoever waits for such an object also looks now and then.
                    Err(error) => debug!(%error, "cannot watch a provider's objects"),
                }
                async {}
            }));
        }
    }
}

fn finding(reference: &Reference) -> String {
    format!("find the kind {} of {}", reference.kind, reference.group())
}
