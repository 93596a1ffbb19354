//! Writes and live reads. Every answer goes into the cache.

use std::collections::HashMap;
use std::sync::Arc;

use kube::Resource;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::warn;

use super::paging::PAGE;
use super::{Cache, Cached};
use crate::api::labels::Labels;
use crate::cluster::{Error, Identity, Key};

impl<T: Cached> Cache<T> {
    /// Reads the object from the API server itself.
    pub async fn refresh(&self, key: &Key) -> Result<Option<Arc<T>>, Error> {
        let cached = self.get(key);
        let api = self.api(key.scope());
        let live = self.cluster.read(|| Self::action("get", key), api.get_opt(&key.name)).await?;
        self.in_doubt.lock().remove(key);
        if let (None, Some(cached)) = (&live, cached) {
            self.update(|store| store.replied_gone(cached.id()));
        }
        Ok(live.map(|wire| self.accept(wire)))
    }

    /// Lists the objects that a field selector picks from the API server itself.
    pub async fn refresh_where(&self, fields: &str) -> Result<Vec<Arc<T>>, Error> {
        let mut found = Vec::new();
        self.relist(None, ListParams::default().fields(fields), |object| found.push(object)).await.map(|()| found)
    }

    /// Lists the objects that have all of these labels from the API server itself.
    pub async fn refresh_labelled(&self, namespace: &str, labels: &Labels) -> Result<(), Error> {
        let selector: kube::core::Selector = labels.clone().into_iter().collect();
        self.relist(Some(namespace), ListParams::default().labels_from(&selector).limit(PAGE), drop).await
    }

    async fn relist(
        &self,
        namespace: Option<&str>,
        mut params: ListParams,
        mut each: impl FnMut(Arc<T>),
    ) -> Result<(), Error> {
        let api = self.api(namespace);
        loop {
            let page = self.cluster.read(|| format!("list {}", T::Wire::plural(&())), api.list(&params)).await?;
            page.items.into_iter().for_each(|wire| each(self.accept(wire)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Brings the whole cache up to the present, however far its watches lag.
    pub async fn catch_up(&self) -> Result<(), Error> {
        let scopes = self.store.read().namespaces();
        for namespace in scopes {
            match self.catch_up_in(namespace.as_deref()).await {
                // Deleting a namespace takes our rights there, and must not stop the others.
                Err(error) if error.is_lasting() && namespace.is_some() => warn!("{error}"),
                Err(error) if error.is_not_found() && self.optional => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn catch_up_in(&self, namespace: Option<&str>) -> Result<(), Error> {
        let cached =
            self.all().into_iter().filter(|object| namespace.is_none() || object.id().key.scope() == namespace);
        let mut unlisted: HashMap<_, _> = cached.map(|object| (object.id().uid.clone(), object)).collect();
        self.relist(namespace, ListParams::default().limit(PAGE), |object| drop(unlisted.remove(&object.id().uid)))
            .await?;
        for object in unlisted.values() {
            self.update(|store| store.replied_gone(object.id()));
        }
        Ok(())
    }

    /// Fails unless the API server still has this very version.
    pub async fn confirm(&self, object: &T) -> Result<(), Error> {
        let id = object.id();
        if self.refresh(&id.key).await?.is_some_and(|live| live.id() == id) {
            return Ok(());
        }
        Err(Error::stale(Self::action("act on", &id.key), "it has changed"))
    }

    /// Finds out what became of the writes that got no answer, so that counting a namespace gives a true count.
    pub async fn settle(&self, namespace: &str) -> Result<(), Error> {
        let in_doubt: Vec<Key> =
            self.in_doubt.lock().iter().filter(|key| &*key.namespace == namespace).cloned().collect();
        for key in &in_doubt {
            self.refresh(key).await?;
        }
        Ok(())
    }

    pub async fn create(&self, object: &(impl Resource + Serialize + Sync)) -> Result<Arc<T>, Error> {
        self.create_json(&Key::of(object.meta()), object).await
    }

    pub async fn create_json(&self, key: &Key, object: &(impl Serialize + Sync)) -> Result<Arc<T>, Error> {
        let request = async {
            let body = serde_json::to_vec(object).map_err(kube::Error::SerdeError)?;
            let collection = kube::core::Request::new(T::Wire::url_path(&(), key.scope()));
            let request = collection.create(&PostParams::default(), body).map_err(kube::Error::BuildRequest)?;
            self.cluster.client().request::<T::Wire>(request).await
        };
        self.write("create", key, request).await.map(|wire| self.accept(wire))
    }

    /// A merge patch that applies only to this very version.
    pub async fn patch(&self, object: &T, patch: Value) -> Result<Arc<T>, Error> {
        self.patch_any_version(object, guarded(object.id(), patch)).await
    }

    /// A merge patch for what others do not write, which spares a conflict with those who write the rest.
    pub async fn patch_any_version(&self, object: &T, mut patch: Value) -> Result<Arc<T>, Error> {
        let Identity { key, uid, .. } = object.id();
        patch["metadata"]["uid"] = (**uid).into();
        let (api, params, patch) = (self.api(key.scope()), PatchParams::default(), Patch::Merge(patch));
        self.write("patch", key, api.patch(&key.name, &params, &patch)).await.map(|wire| self.accept(wire))
    }

    /// A JSON patch, which can add to a list without knowing the rest of it.
    pub async fn add_to(&self, object: &T, pointer: &str, value: Value) -> Result<Arc<T>, Error> {
        let Identity { key, uid, .. } = object.id();
        let steps = json!([{"op": "test", "path": "/metadata/uid", "value": uid}, {"op": "add", "path": pointer, "value": value}]);
        let request = async {
            let patch = Patch::<()>::Json(serde_json::from_value(steps).map_err(kube::Error::SerdeError)?);
            self.api(key.scope()).patch(&key.name, &PatchParams::default(), &patch).await
        };
        self.write("patch", key, request).await.map(|wire| self.accept(wire))
    }

    pub async fn patch_status(&self, object: &T, patch: Patch<Value>) -> Result<Arc<T>, Error> {
        let key = &object.id().key;
        let patch = match patch {
            Patch::Merge(patch) => Patch::Merge(guarded(object.id(), patch)),
            other => other,
        };
        let (api, params) = (self.api(key.scope()), PatchParams::default());
        let written = self.write("patch the status of", key, api.patch_status(&key.name, &params, &patch)).await;
        written.map(|wire| self.accept(wire))
    }

    /// Deletes this very version. An object that is already gone is no error.
    pub async fn delete(&self, object: &T) -> Result<(), Error> {
        let version = Some(object.id().version.to_string());
        self.delete_with(object.id(), version, DeleteParams::default()).await
    }

    /// Deletes this object, however it has changed, with no grace period.
    pub async fn delete_now(&self, object: &T) -> Result<(), Error> {
        self.delete_with(object.id(), None, DeleteParams::default().grace_period(0)).await
    }

    async fn delete_with(
        &self,
        id: &Identity,
        resource_version: Option<String>,
        params: DeleteParams,
    ) -> Result<(), Error> {
        let params = params.preconditions(Preconditions { uid: Some(id.uid.to_string()), resource_version });
        let api = self.api(id.key.scope());
        let request = async { Ok(api.delete(&id.key.name, &params).await?.left()) };
        match self.write("delete", &id.key, request).await {
            Ok(Some(wire)) if wire.meta().deletion_timestamp.is_some() => drop(self.accept(wire)),
            Err(error) if !error.is_not_found() => return Err(error),
            _ => self.update(|store| store.replied_gone(id)),
        }
        Ok(())
    }

    /// After a conflict the cache is behind, and after a lost answer it may be. Either way it is brought up to date.
    async fn write<A>(
        &self,
        verb: &str,
        key: &Key,
        request: impl Future<Output = kube::Result<A>>,
    ) -> Result<A, Error> {
        let answer = self.cluster.write(|| Self::action(verb, key), request).await;
        if answer.as_ref().is_err_and(|error| error.is_stale() || !error.is_refusal()) {
            self.in_doubt.lock().insert(key.clone());
            // If this fails too, the doubt stays until it is settled.
            drop(self.refresh(key).await);
        }
        answer
    }

    fn accept(&self, wire: T::Wire) -> Arc<T> {
        let metadata = wire.meta();
        let gone = metadata.deletion_timestamp.is_some()
            && metadata.deletion_grace_period_seconds.unwrap_or(0) == 0
            && metadata.finalizers.as_ref().is_none_or(Vec::is_empty);
        let object = Self::compact(wire);
        self.update(|store| if gone { store.replied_gone(object.id()) } else { store.replied(object.clone()) });
        object
    }

    fn action(verb: &str, key: &Key) -> String {
        format!("{verb} {} {key}", T::Wire::kind(&()))
    }
}

fn guarded(id: &Identity, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = id.version.to_string().into();
    patch
}
