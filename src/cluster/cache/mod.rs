//! A cache of one kind, shared by every loop.
//!
//! It is fed by a watch, and by the answers to our own requests, so a loop sees its own writes even while the watch
//! lags. kube's reflector offers neither that nor indexes.
//!
//! [`Cache`] only adds the type. Keep its methods short, since each is compiled for every kind.

mod json;
mod paging;
mod requests;
mod store;
mod untyped;

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kube::api::{DeleteParams, ListParams, Patch};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::paging::PAGE;
use self::untyped::{Kind, Subscriber, UntypedCache};
use super::{Cluster, Error, Identity, Key, Lookup};
use crate::api::labels::Labels;

/// What is kept of an object.
pub trait Cached: Send + Sync + Sized + 'static {
    type Wire: Resource<DynamicType = ()> + DeserializeOwned;

    /// There may be so many that they are counted before they are listed.
    const IS_NUMEROUS: bool = false;

    fn from_wire(id: Identity, wire: Self::Wire) -> Self;

    fn id(&self) -> &Identity;

    fn lookups(&self) -> Vec<Lookup> {
        Vec::new()
    }

    fn reference(&self) -> ObjectReference {
        let Identity { key, uid, .. } = self.id();
        ObjectReference {
            api_version: Some(Self::Wire::api_version(&()).into()),
            kind: Some(Self::Wire::kind(&()).into()),
            namespace: key.scope().map(Into::into),
            name: Some(key.name.to_string()),
            uid: Some(uid.to_string()),
            ..ObjectReference::default()
        }
    }
}

pub struct Change<T: ?Sized> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

impl<T> Change<T> {
    pub fn versions(&self) -> impl Iterator<Item = &T> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }

    /// Whether the object came, went, or changed in the given `part`.
    pub fn affects<'a, P: PartialEq>(&'a self, part: impl Fn(&'a T) -> P) -> bool {
        self.old.as_deref().map(&part) != self.new.as_deref().map(&part)
    }
}

pub struct Cache<T> {
    untyped: Arc<UntypedCache>,
    kind: PhantomData<fn() -> T>,
}

fn downcast<T: Cached>(object: Arc<dyn untyped::Object>) -> Arc<T> {
    (object as Arc<dyn Any + Send + Sync>).downcast().expect("a cache holds only what its own kind has decoded")
}

impl<T: Cached> Cache<T> {
    /// Watches the `namespaces`, or all if there are none, and returns once each has been listed.
    pub async fn start(cluster: &Cluster, namespaces: &[String]) -> Result<Arc<Self>, Error> {
        Self::start_as(cluster, namespaces, false).await
    }

    /// One that is `optional` is empty for as long as its CRD does not exist.
    pub async fn start_as(cluster: &Cluster, namespaces: &[String], optional: bool) -> Result<Arc<Self>, Error> {
        let untyped = UntypedCache::start(Kind::of::<T>(), cluster, namespaces, optional).await?;
        Ok(Arc::new(Self { untyped, kind: PhantomData }))
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.untyped.get(key).map(downcast)
    }

    /// In the order of their keys.
    pub fn find(&self, lookup: &Lookup) -> Vec<Arc<T>> {
        self.untyped.store.read().find(lookup).map(downcast).collect()
    }

    /// It must not read this cache.
    pub fn find_map<U>(&self, lookup: &Lookup, pick: impl FnMut(Arc<T>) -> Option<U>) -> Option<U> {
        self.untyped.store.read().find(lookup).map(downcast).find_map(pick)
    }

    pub fn any(&self, lookup: &Lookup) -> bool {
        self.untyped.store.read().find(lookup).next().is_some()
    }

    pub fn count(&self) -> usize {
        self.untyped.store.read().count()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.untyped.store.read().all().map(downcast).collect()
    }

    /// For a preview: holds the object as if it were stored, whatever the watch says later.
    pub fn assume(&self, wire: T::Wire) {
        let mut id = Identity { version: Identity::ASSUMED, ..Identity::of(wire.meta()) };
        id.uid =
            self.get(&id.key).map_or_else(|| uuid::Uuid::new_v4().to_string().into(), |known| known.id().uid.clone());
        self.untyped.store.write().assume(Arc::new(T::from_wire(id, wire)));
    }

    pub fn assume_gone(&self, object: &T) {
        self.untyped.store.write().replied_gone(object.id());
    }

    /// Calls `subscriber` for each object there is, and from then on after each change. It must not block.
    pub fn subscribe(&self, subscriber: impl Fn(&Change<T>) + Send + Sync + 'static) {
        let subscriber: Subscriber = Arc::new(move |change| subscriber(&Self::typed(change)));
        self.untyped.subscribe(&subscriber);
    }

    fn typed(change: &Change<dyn untyped::Object>) -> Change<T> {
        Change { old: change.old.clone().map(downcast), new: change.new.clone().map(downcast) }
    }

    /// Reads the object from the API server itself.
    pub async fn refresh(&self, key: &Key) -> Result<Option<Arc<T>>, Error> {
        Ok(self.untyped.refresh(key).await?.map(downcast))
    }

    /// Lists the objects that a field selector picks from the API server itself.
    pub async fn refresh_where(&self, fields: &str) -> Result<Vec<Arc<T>>, Error> {
        let mut found = Vec::new();
        self.untyped
            .relist(None, ListParams::default().fields(fields), &mut |object| found.push(downcast(object)))
            .await?;
        Ok(found)
    }

    /// Lists the objects that have all of these labels from the API server itself.
    pub async fn refresh_labelled(&self, namespace: &str, labels: &Labels) -> Result<(), Error> {
        let selector: kube::core::Selector = labels.clone().into_iter().collect();
        self.untyped.relist(Some(namespace), ListParams::default().labels_from(&selector).limit(PAGE), &mut drop).await
    }

    /// Brings the whole cache up to the present, however far its watches lag.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.untyped.catch_up().await
    }

    /// Fails unless the API server still has this very version.
    pub async fn confirm(&self, object: &T) -> Result<(), Error> {
        self.untyped.confirm(object.id()).await
    }

    /// Finds out what became of the writes that got no answer, so that counting a namespace gives a true count.
    pub async fn settle(&self, namespace: &str) -> Result<(), Error> {
        self.untyped.settle(namespace).await
    }

    pub async fn create(&self, object: &(impl Resource + Serialize + Sync)) -> Result<Arc<T>, Error> {
        self.create_json(&Key::of(object.meta()), object).await
    }

    pub async fn create_json(&self, key: &Key, object: &(impl Serialize + Sync)) -> Result<Arc<T>, Error> {
        self.untyped.create(key, serde_json::to_vec(object)).await.map(downcast)
    }

    /// A merge patch that applies only to this very version.
    pub async fn patch(&self, object: &T, patch: Value) -> Result<Arc<T>, Error> {
        self.untyped.merge_patch(object.id(), requests::guarded(object.id(), patch)).await.map(downcast)
    }

    /// A merge patch for what others do not write, which spares a conflict with those who write the rest.
    pub async fn patch_any_version(&self, object: &T, patch: Value) -> Result<Arc<T>, Error> {
        self.untyped.merge_patch(object.id(), patch).await.map(downcast)
    }

    /// A JSON patch, which can add to a list without knowing the rest of it.
    pub async fn add_to(&self, object: &T, pointer: &str, value: Value) -> Result<Arc<T>, Error> {
        self.untyped.add_to(object.id(), pointer, value).await.map(downcast)
    }

    pub async fn patch_status(&self, object: &T, patch: Patch<Value>) -> Result<Arc<T>, Error> {
        self.untyped.patch_status(object.id(), patch).await.map(downcast)
    }

    /// Deletes this very version. An object that is already gone is no error.
    pub async fn delete(&self, object: &T) -> Result<(), Error> {
        self.untyped.delete(object.id(), Some(object.id().version.to_string()), DeleteParams::default()).await
    }

    /// Deletes this object, however it has changed.
    pub async fn delete_any_version(&self, object: &T) -> Result<(), Error> {
        self.untyped.delete(object.id(), None, DeleteParams::default()).await
    }

    /// Deletes this object, however it has changed, with no grace period.
    pub async fn delete_now(&self, object: &T) -> Result<(), Error> {
        self.untyped.delete(object.id(), None, DeleteParams::default().grace_period(0)).await
    }
}
