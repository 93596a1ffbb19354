//! Objects of kinds that we know only from references to them, such as a Cluster API provider's.
//!
//! The objects are read from the API server, so that a lagging cache never hides one. A watch of their metadata says
//! when to read them again.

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

/// How long a discovered API resource is cached. Upgrading a provider may change which version to use.
const DISCOVERY_TTL: Duration = Duration::from_secs(60);

type Subscriber = Arc<dyn Fn(&ObjectMeta) + Send + Sync>;

pub struct External {
    pub resource: ApiResource,
    pub object: DynamicObject,
}

impl External {
    /// Returns the field at a JSON pointer, or null if the object has no such field.
    pub fn at(&self, pointer: &str) -> &Value {
        self.object.data.pointer(pointer).unwrap_or(&Value::Null)
    }

    /// Returns the first non-empty string among the fields at these JSON pointers.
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
    /// The discovered API resources by `apiVersion` and `kind`, each with the time of its discovery.
    resolved: Mutex<HashMap<(String, String), (Instant, ApiResource)>>,
    watched: Mutex<HashSet<ApiResource>>,
    subscriber: OnceLock<Subscriber>,
}

impl Externals {
    pub fn new(cluster: &Cluster, namespaces: &[String]) -> Self {
        Self {
            cluster: cluster.clone(),
            namespaces: namespaces.to_vec(),
            resolved: Mutex::default(),
            watched: Mutex::default(),
            subscriber: OnceLock::new(),
        }
    }

    /// Sets the subscriber, which is called for each change to an object of any kind that is first resolved after this
    /// call.
    pub fn subscribe(&self, subscriber: impl Fn(&ObjectMeta) + Send + Sync + 'static) {
        self.subscriber.get_or_init(|| Arc::new(subscriber));
    }

    pub async fn get(&self, namespace: &str, reference: &Reference) -> Result<Option<External>, Error> {
        let resource = self.resolve(reference).await?;
        let key = Key::new(namespace, &reference.name);
        let api = self.api(&resource, namespace);
        let action = || format!("get {} {key}", resource.kind);
        let request = async {
            match api.get(&key.name).await {
                // An API version that is no longer served gives a 404 too, but that response names no object.
                Err(kube::Error::Api(status))
                    if status.code == 404
                        && status.details.as_ref().is_some_and(|details| *details.name == *key.name) =>
                {
                    Ok(None)
                }
                answer => answer.map(Some),
            }
        };
        let object = self.cluster.read(action, request).await;
        if object.is_err() {
            self.resolved.lock().clear();
        }
        Ok(object?.map(|object| External { resource, object }))
    }

    /// Creates the object. With `dry_run`, it only finds out whether the API server would refuse the object.
    pub async fn create(&self, external: &External, dry_run: bool) -> Result<(), Error> {
        let key = external.key();
        let params = PostParams { dry_run, field_manager: None };
        let api = self.api(&external.resource, &key.namespace);
        let action = || format!("create {} {key}", external.resource.kind);
        self.cluster.write(action, api.create(&params, &external.object)).await.map(drop)
    }

    /// Sends a merge patch that applies only to this version of the object.
    pub async fn patch(&self, external: &External, mut patch: Value) -> Result<(), Error> {
        patch["metadata"]["resourceVersion"] = external.object.resource_version().into();
        let key = external.key();
        let params = PatchParams::default();
        let patch = Patch::Merge(patch);
        let api = self.api(&external.resource, &key.namespace);
        let action = || format!("patch {} {key}", external.resource.kind);
        self.cluster.write(action, api.patch(&key.name, &params, &patch)).await.map(drop)
    }

    /// Deletes the object. An object that is already gone is no error.
    pub async fn delete(&self, external: &External) -> Result<(), Error> {
        let params =
            DeleteParams::default().preconditions(Preconditions { uid: external.object.uid(), resource_version: None });
        let key = external.key();
        let kind = &external.resource.kind;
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
        resource.ok_or_else(|| Error::permanent(&discovery_action(reference), "its CRD is not installed"))
    }

    pub async fn resolve_if_installed(&self, reference: &Reference) -> Result<Option<ApiResource>, Error> {
        let id = (reference.api_version.clone(), reference.kind.clone());
        if let Some((_, known)) = self.resolved.lock().get(&id).filter(|(at, _)| at.elapsed() < DISCOVERY_TTL) {
            return Ok(Some(known.clone()));
        }
        let Some(resource) = self.discover(reference).await? else { return Ok(None) };
        self.resolved.lock().insert(id, (Instant::now(), resource.clone()));
        if self.watched.lock().insert(resource.clone()) {
            self.watch(&resource);
        }
        Ok(Some(resource))
    }

    /// Discovers the API resource of the reference's kind. It prefers the version that the CRD's contract label names,
    /// then the reference's version, and then any version that is served.
    async fn discover(&self, reference: &Reference) -> Result<Option<ApiResource>, Error> {
        let client = self.cluster.client();
        let group = reference.group();
        let kind = &reference.kind;
        let action = || discovery_action(reference);
        let groups = self.cluster.read(action, client.list_api_groups()).await?.groups;
        let mut served = Vec::new();
        for version in groups.into_iter().filter(|found| found.name == group).flat_map(|found| found.versions) {
            let listed =
                self.cluster.read(action, client.list_api_group_resources(&version.group_version)).await?.resources;
            let found =
                listed.into_iter().find(|found| found.kind == *kind && found.namespaced && !found.name.contains('/'));
            let gvk = GroupVersionKind::gvk(group, &version.version, kind);
            if let Some(found) = found {
                served.push(ApiResource::from_gvk_with_plural(&gvk, &found.name));
            }
        }
        let Some(first) = served.first() else { return Ok(None) };

        let crds = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client);
        let name = format!("{}.{group}", first.plural);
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
        let apis = if self.namespaces.is_empty() {
            vec![Api::all_with(client(), resource)]
        } else {
            self.namespaces.iter().map(|namespace| Api::namespaced_with(client(), namespace, resource)).collect()
        };
        for api in apis {
            let events = watcher::<PartialObjectMeta<DynamicObject>>(api, watcher::Config::default()).default_backoff();
            let subscriber = subscriber.clone();
            tokio::spawn(async move {
                let mut events = Box::pin(events.touched_objects());
                while let Some(event) = events.next().await {
                    match event {
                        Ok(object) => subscriber(&object.metadata),
                        // A failed watch is harmless, since a reconcile that waits for such an object also polls.
                        Err(error) => debug!(%error, "cannot watch a provider's objects"),
                    }
                }
            });
        }
    }
}

fn discovery_action(reference: &Reference) -> String {
    format!("find the kind {} of {}", reference.kind, reference.group())
}
