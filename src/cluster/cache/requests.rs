//! Writes and live reads. Every answer goes into the cache.

use std::collections::HashMap;
use std::sync::Arc;

use kube::Resource;
use kube::api::{
    DeleteParams, DynamicObject, GetParams, ListParams, ObjectList, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::{Request, request};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tracing::warn;

use super::paging::PAGE;
use super::untyped::{Decoded, Deletion, Object, UntypedCache};
use crate::cluster::{Error, Identity, Key};

type BuiltRequest = Result<http::Request<Vec<u8>>, request::Error>;

impl UntypedCache {
    pub async fn refresh(&self, key: &Key) -> Result<Option<Arc<dyn Object>>, Error> {
        let cached = self.get(key);
        let get = if self.kind.metadata_only { Request::get_metadata } else { Request::get };
        let request = async {
            match self.send(get(&self.collection(key.scope()), &key.name, &GetParams::default())).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
                answer => self.kind.decode(&answer?).map(Some),
            }
        };
        let live = self.cluster.read(|| self.action("get", key), request).await?;
        self.in_doubt.lock().remove(key);
        if live.is_none()
            && let Some(cached) = cached
        {
            self.update(|store| store.replied_gone(cached.id()));
        }
        Ok(live.map(|decoded| self.accept_read(decoded)))
    }

    pub async fn list_page(
        &self,
        namespace: Option<&str>,
        params: &ListParams,
    ) -> Result<ObjectList<Box<RawValue>>, Error> {
        let list = if self.kind.metadata_only { Request::list_metadata } else { Request::list };
        let request = async {
            let page = self.send(list(&self.collection(namespace), params)).await?;
            serde_json::from_str(&page).map_err(kube::Error::SerdeError)
        };
        self.cluster.read(|| self.listing(), request).await
    }

    pub async fn relist(
        &self,
        namespace: Option<&str>,
        mut params: ListParams,
        each: &mut (dyn FnMut(Arc<dyn Object>) + Send),
    ) -> Result<(), Error> {
        loop {
            let page = self.list_page(namespace, &params).await?;
            for text in page.items {
                let decoded =
                    self.kind.decode(text.get()).map_err(|error| Error::of_request(&self.listing(), &error))?;
                each(self.accept_read(decoded));
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        let scopes = self.store.read().namespaces();
        for namespace in scopes {
            match self.catch_up_in(namespace.as_deref()).await {
                // Deleting a namespace removes our permissions in it, which must not stop the other namespaces.
                Err(error) if error.is_permanent() && namespace.is_some() => warn!("{error}"),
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
        let mut mark_listed = |object: Arc<dyn Object>| drop(unlisted.remove(&object.id().uid));
        self.relist(namespace, ListParams::default().limit(PAGE), &mut mark_listed).await?;
        for object in unlisted.values() {
            self.update(|store| store.replied_gone(object.id()));
        }
        Ok(())
    }

    pub async fn confirm(&self, id: &Identity) -> Result<(), Error> {
        if self.refresh(&id.key).await?.is_some_and(|live| live.id() == id) {
            return Ok(());
        }
        Err(Error::conflict(&self.action("act on", &id.key), "it has changed"))
    }

    pub async fn settle(&self, namespace: &str) -> Result<(), Error> {
        let in_doubt: Vec<Key> =
            self.in_doubt.lock().iter().filter(|key| &*key.namespace == namespace).cloned().collect();
        for key in &in_doubt {
            self.refresh(key).await?;
        }
        Ok(())
    }

    pub async fn create(&self, key: &Key, body: serde_json::Result<Vec<u8>>) -> Result<Arc<dyn Object>, Error> {
        let body = body.map_err(request::Error::SerializeBody);
        let request = body.and_then(|body| self.collection(key.scope()).create(&PostParams::default(), body));
        self.write_object("create", key, request).await
    }

    pub async fn merge_patch(&self, id: &Identity, mut patch: Value) -> Result<Arc<dyn Object>, Error> {
        patch["metadata"]["uid"] = (*id.uid).into();
        self.write_object("patch", &id.key, self.patch_request(&id.key, &Patch::Merge(patch))).await
    }

    pub async fn strategic_patch(&self, id: &Identity, patch: Value) -> Result<Arc<dyn Object>, Error> {
        self.write_object("patch", &id.key, self.patch_request(&id.key, &Patch::Strategic(guarded(id, patch)))).await
    }

    pub async fn add_to(&self, id: &Identity, pointer: &str, value: Value) -> Result<Arc<dyn Object>, Error> {
        let steps = json!([
            {"op": "test", "path": "/metadata/uid", "value": id.uid},
            {"op": "add", "path": pointer, "value": value},
        ]);
        let steps = serde_json::from_value(steps).map_err(request::Error::SerializeBody);
        let request = steps.and_then(|steps| self.patch_request(&id.key, &Patch::Json(steps)));
        self.write_object("patch", &id.key, request).await
    }

    pub async fn patch_status(&self, id: &Identity, patch: Patch<Value>) -> Result<Arc<dyn Object>, Error> {
        let patch = match patch {
            Patch::Merge(patch) => Patch::Merge(guarded(id, patch)),
            other => other,
        };
        let collection = self.collection(id.key.scope());
        let request = collection.patch_subresource("status", &id.key.name, &PatchParams::default(), &patch);
        self.write_object("patch the status of", &id.key, request).await
    }

    pub async fn delete(
        &self,
        id: &Identity,
        resource_version: Option<String>,
        params: DeleteParams,
    ) -> Result<(), Error> {
        /// The response to a delete, which is either the object or a Status.
        #[derive(Deserialize)]
        struct DeleteResponse {
            kind: Option<String>,
        }
        let params = params.preconditions(Preconditions { uid: Some(id.uid.to_string()), resource_version });
        let request = async {
            let text = self.send(self.collection(id.key.scope()).delete(&id.key.name, &params)).await?;
            let DeleteResponse { kind } = serde_json::from_str(&text).map_err(kube::Error::SerdeError)?;
            if kind.as_deref() == Some("Status") { Ok(None) } else { self.kind.decode(&text).map(Some) }
        };
        match self.write("delete", &id.key, request).await {
            Ok(Some(decoded)) if decoded.deletion != Deletion::NotRequested => drop(self.accept_written(decoded)),
            Err(error) if !error.is_not_found() => return Err(error),
            _ => self.update(|store| store.replied_gone(id)),
        }
        Ok(())
    }

    async fn write_object(&self, verb: &str, key: &Key, request: BuiltRequest) -> Result<Arc<dyn Object>, Error> {
        let request = async { self.kind.decode(&self.send(request).await?) };
        self.write(verb, key, request).await.map(|decoded| self.accept_written(decoded))
    }

    /// Sends a write. After a conflict the cache is stale, and after a lost response it may be, so in both cases the
    /// object is read again.
    async fn write<A>(
        &self,
        verb: &str,
        key: &Key,
        request: impl Future<Output = kube::Result<A>> + Send,
    ) -> Result<A, Error> {
        let answer = self.cluster.write(|| self.action(verb, key), request).await;
        if answer.as_ref().is_err_and(|error| error.is_conflict() || !error.is_refusal()) {
            self.in_doubt.lock().insert(key.clone());
            // If this read fails too, the key stays in `in_doubt` until `settle` or another read succeeds.
            drop(self.refresh(key).await);
        }
        answer
    }

    async fn send(&self, request: BuiltRequest) -> kube::Result<String> {
        self.cluster.client().request_text(request.map_err(kube::Error::BuildRequest)?).await
    }

    fn collection(&self, namespace: Option<&str>) -> Request {
        Request::new(DynamicObject::url_path(self.kind.resource(), namespace))
    }

    fn patch_request(&self, key: &Key, patch: &Patch<Value>) -> BuiltRequest {
        let build = if self.kind.metadata_only { Request::patch_metadata } else { Request::patch };
        build(&self.collection(key.scope()), &key.name, &PatchParams::default(), patch)
    }

    /// Puts the object that a read returned into the cache, even if its deletion looks done. An API server that crashes
    /// while it deletes a pod can leave the pod behind, with no grace period and no finalizer.
    fn accept_read(&self, Decoded { object, .. }: Decoded) -> Arc<dyn Object> {
        self.update(|store| store.replied(object.clone()));
        object
    }

    /// Puts the object that a write returned into the cache, or removes it if the write has finished its deletion.
    fn accept_written(&self, Decoded { object, deletion }: Decoded) -> Arc<dyn Object> {
        self.update(|store| match deletion {
            Deletion::Done => store.replied_gone(object.id()),
            Deletion::NotRequested | Deletion::Pending => store.replied(object.clone()),
        });
        object
    }

    fn action(&self, verb: &str, key: &Key) -> String {
        format!("{verb} {} {key}", self.kind.resource().kind)
    }

    fn listing(&self) -> String {
        format!("list {}", self.kind.resource().plural)
    }
}

/// Adds the resource version to a merge patch, so that the patch applies only to this version of the object.
pub fn guarded(id: &Identity, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = id.version.to_string().into();
    patch
}
