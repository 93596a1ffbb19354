//! Objects of kinds that we know only from references to them, such as a Cluster API provider's.
//!
//! Only the API server itself says that an object does not exist, so that a watch which lags never hides one.

mod discovery;
mod watched;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kube::api::{ApiResource, DeleteParams, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;

use self::discovery::WantedKind;
use self::watched::{Subscriber, Watched};
use super::{Cluster, Error, Key};
use crate::api::cluster_api::Reference;

/// How long a discovered API resource is cached. Upgrading a provider may change which version to use.
const DISCOVERY_TTL: Duration = Duration::from_mins(10);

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

    pub fn key(&self) -> Key {
        Key::of(&self.object.metadata)
    }
}

pub struct Externals {
    cluster: Cluster,
    namespaces: Vec<String>,
    /// The discovered API resources, each with the time of its discovery.
    resolved: Mutex<HashMap<WantedKind, (Instant, ApiResource)>>,
    watched: Mutex<HashMap<ApiResource, Arc<Watched>>>,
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
        self.get_as(self.resolve(reference).await?, &Key::new(namespace, &reference.name)).await
    }

    pub async fn get_as(&self, resource: ApiResource, key: &Key) -> Result<Option<External>, Error> {
        if let Some(object) = self.watched(&resource).and_then(|watched| watched.get(key)) {
            return Ok(Some(External { resource, object }));
        }
        let api = self.api(&resource, &key.namespace);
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
        Ok(object.map_err(|error| with_remedy(error, &resource))?.map(|object| External { resource, object }))
    }

    /// Creates the object. With `dry_run`, it only finds out whether the API server would refuse the object.
    pub async fn create(&self, external: &External, dry_run: bool) -> Result<(), Error> {
        let key = external.key();
        let params = PostParams { dry_run, field_manager: None };
        let api = self.api(&external.resource, &key.namespace);
        let action = || format!("create {} {key}", external.resource.kind);
        let created = self.cluster.write(action, api.create(&params, &external.object)).await;
        created.map(drop).map_err(|error| with_remedy(error, &external.resource))
    }

    /// Sends a merge patch that applies only to this version of the object.
    pub async fn patch(&self, external: &External, mut patch: Value) -> Result<(), Error> {
        patch["metadata"]["resourceVersion"] = external.object.resource_version().into();
        let key = external.key();
        let params = PatchParams::default();
        let patch = Patch::Merge(patch);
        let api = self.api(&external.resource, &key.namespace);
        let action = || format!("patch {} {key}", external.resource.kind);
        let answer = self.cluster.write(action, api.patch(&key.name, &params, &patch)).await;
        match (self.watched(&external.resource), &answer) {
            (Some(watched), Ok(object)) => watched.record_written(object.clone()),
            (Some(watched), Err(_)) => watched.doubt(&key),
            (None, _) => {}
        }
        answer.map(drop).map_err(|error| with_remedy(error, &external.resource))
    }

    /// Deletes the object. An object that is already gone is no error.
    pub async fn delete(&self, external: &External) -> Result<(), Error> {
        let params =
            DeleteParams::default().preconditions(Preconditions { uid: external.object.uid(), resource_version: None });
        let key = external.key();
        let kind = &external.resource.kind;
        let api = self.api(&external.resource, &key.namespace);
        let answer = self.cluster.write(|| format!("delete {kind} {key}"), api.delete(&key.name, &params)).await;
        if let Some(watched) = self.watched(&external.resource) {
            watched.doubt(&key);
        }
        match answer {
            Err(error) if !error.is_not_found() => Err(with_remedy(error, &external.resource)),
            _ => Ok(()),
        }
    }

    fn api(&self, resource: &ApiResource, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.cluster.client(), namespace, resource)
    }

    fn watched(&self, resource: &ApiResource) -> Option<Arc<Watched>> {
        self.watched.lock().get(resource).cloned()
    }

    /// Finds the reference's kind in the version that its CRD's contract label names. Fails if there is no such CRD.
    pub async fn resolve(&self, reference: &Reference) -> Result<ApiResource, Error> {
        self.require(wanted_kind(reference, None)).await
    }

    /// Like [`Self::resolve`], but keeps to the version that the reference names, as long as that is served.
    pub async fn resolve_as_named(&self, reference: &Reference) -> Result<ApiResource, Error> {
        self.require(wanted_kind(reference, reference.api_version.rsplit('/').next())).await
    }

    pub async fn is_installed(&self, reference: &Reference) -> Result<bool, Error> {
        Ok(self.find(&wanted_kind(reference, None)).await?.is_some())
    }

    async fn require(&self, wanted: WantedKind) -> Result<ApiResource, Error> {
        let resource = self.find(&wanted).await?;
        resource.ok_or_else(|| wanted.error("its CRD is not installed; check the spelling, or install its provider"))
    }

    async fn find(&self, wanted: &WantedKind) -> Result<Option<ApiResource>, Error> {
        if let Some((_, known)) = self.resolved.lock().get(wanted).filter(|(at, _)| at.elapsed() < DISCOVERY_TTL) {
            return Ok(Some(known.clone()));
        }
        let Some(resource) = wanted.discover(&self.cluster).await? else { return Ok(None) };
        self.resolved.lock().insert(wanted.clone(), (Instant::now(), resource.clone()));
        if let Some(subscriber) = self.subscriber.get() {
            let start = || Watched::start(&self.cluster, &resource, &self.namespaces, subscriber);
            self.watched.lock().entry(resource.clone()).or_insert_with(start);
        }
        Ok(Some(resource))
    }
}

fn wanted_kind(reference: &Reference, version: Option<&str>) -> WantedKind {
    WantedKind { group: reference.group().into(), kind: reference.kind.clone(), version: version.map(Into::into) }
}

/// An admission webhook refuses with the same status as the authorizer does, so only the words tell them apart.
fn with_remedy(error: Error, resource: &ApiResource) -> Error {
    if error.is_forbidden() && error.cause().contains("is forbidden: User") {
        return error.with_remedy(&format!("add {} to the chart's providerGroups", resource.group));
    }
    error
}
