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
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kube::api::{ApiResource, DeleteParams, ListParams, Patch};
use kube::runtime::watcher;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::paging::PAGE;
use self::untyped::{Kind, Subscriber, UntypedCache};
use super::{Cluster, Error, Identity, Key, Lookup};
use crate::api::labels::Labels;

/// What a cache keeps of an object.
pub trait Cached: Send + Sync + Sized + 'static {
    type Wire: Resource<DynamicType = ()> + DeserializeOwned;

    /// There may be so many objects of the kind that they are counted before they are listed.
    const IS_NUMEROUS: bool = false;

    /// The older versions to fall back on, newest first, where the API server does not serve that of [`Self::Wire`].
    const OLDER_VERSIONS: &'static [&'static str] = &[];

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

/// A cached object, or a [view](Cache::view) of one. A write names the object by its identity.
pub trait Identified {
    fn identity(&self) -> &Identity;
}

impl<T: Cached> Identified for T {
    fn identity(&self) -> &Identity {
        self.id()
    }
}

pub struct Change<T: ?Sized> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

impl<T: ?Sized> Change<T> {
    /// Returns the old and the new version, as far as they exist.
    pub fn versions(&self) -> impl Iterator<Item = &T> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }

    /// Returns the new version, or the last one of an object that is gone.
    pub fn latest(&self) -> &T {
        self.new.as_deref().or(self.old.as_deref()).expect("a change has at least one version")
    }

    /// Whether the object came, went, or changed in the given `part`.
    pub fn affects<'a, P: PartialEq>(&'a self, part: impl Fn(&'a T) -> P) -> bool {
        self.old.as_deref().map(&part) != self.new.as_deref().map(&part)
    }
}

type Cast<T> = Arc<dyn Fn(Arc<dyn untyped::Object>) -> Arc<T> + Send + Sync>;

pub struct Cache<T: ?Sized> {
    untyped: Arc<UntypedCache>,
    cast: Cast<T>,
}

fn downcast<T: Cached>(object: Arc<dyn untyped::Object>) -> Arc<T> {
    (object as Arc<dyn Any + Send + Sync>).downcast().expect("a cache holds only what its own kind has decoded")
}

impl<T: Cached> Cache<T> {
    /// Watches the `namespaces`, or all if there are none, and returns once each has been listed.
    pub async fn start(cluster: &Cluster, namespaces: &[String]) -> Result<Arc<Self>, Error> {
        Self::start_as(cluster, namespaces, false).await
    }

    /// A cache that is `optional` is empty for as long as its CRD does not exist.
    pub async fn start_as(cluster: &Cluster, namespaces: &[String], optional: bool) -> Result<Arc<Self>, Error> {
        let untyped = UntypedCache::start(Kind::of::<T>(), cluster, namespaces, optional).await?;
        Ok(Arc::new(Self { untyped, cast: Arc::new(downcast) }))
    }

    /// Watches only the objects of a cluster-scoped kind that the selectors in `config` pick.
    pub async fn start_selected(cluster: &Cluster, config: watcher::Config) -> Result<Arc<Self>, Error> {
        let untyped = UntypedCache::start(Kind::of::<T>().selected(config), cluster, &[], false).await?;
        Ok(Arc::new(Self { untyped, cast: Arc::new(downcast) }))
    }

    /// Watches all namespaces. If that is forbidden, it warns, and the cache stays empty. So it does for as long as the
    /// kind's CRD does not exist.
    pub async fn start_if_allowed(cluster: &Cluster) -> Result<Arc<Self>, Error> {
        match Self::start_as(cluster, &[], true).await {
            Err(error) if error.is_forbidden() => {
                tracing::warn!("{error}; pods are planned for without these objects, until a restart with that right");
                Self::start(&Cluster::offline(), &[]).await
            }
            outcome => outcome,
        }
    }

    /// Holds the object as if it were stored, whatever the watch says later. Only a preview does that.
    pub fn assume(&self, wire: T::Wire) {
        let mut id = Identity { version: Identity::ASSUMED, ..Identity::of(wire.meta()) };
        id.uid =
            self.get(&id.key).map_or_else(|| uuid::Uuid::new_v4().to_string().into(), |known| known.id().uid.clone());
        self.untyped.store.write().assume(Arc::new(T::from_wire(id, wire)));
    }

    pub fn assume_gone(&self, object: &T) {
        self.untyped.store.write().replied_gone(object.id());
    }
}

impl<T: Identified + ?Sized + 'static> Cache<T> {
    /// Returns this same cache, with each object passed through `adapt` on its way out.
    ///
    /// That is how an adapter shows its API's objects to the loops. `adapt` must not read a cache.
    pub fn view<U: ?Sized>(&self, adapt: impl Fn(Arc<T>) -> Arc<U> + Send + Sync + 'static) -> Arc<Cache<U>> {
        let cast = self.cast.clone();
        Arc::new(Cache { untyped: self.untyped.clone(), cast: Arc::new(move |object| adapt(cast(object))) })
    }

    /// Returns the kind, in the version that is spoken.
    pub fn resource(&self) -> &ApiResource {
        self.untyped.kind.resource()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.untyped.get(key).map(&*self.cast)
    }

    /// Returns the objects in the order of their keys.
    pub fn find(&self, lookup: &Lookup) -> Vec<Arc<T>> {
        self.untyped.store.read().find(lookup).map(&*self.cast).collect()
    }

    /// The function `pick` must not read this cache.
    pub fn find_map<U>(&self, lookup: &Lookup, pick: impl FnMut(Arc<T>) -> Option<U>) -> Option<U> {
        self.untyped.store.read().find(lookup).map(&*self.cast).find_map(pick)
    }

    pub fn any(&self, lookup: &Lookup) -> bool {
        self.untyped.store.read().find(lookup).next().is_some()
    }

    pub fn count(&self) -> usize {
        self.untyped.store.read().count()
    }

    pub fn count_where(&self, lookup: &Lookup) -> usize {
        self.untyped.store.read().find(lookup).count()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.untyped.store.read().all().map(&*self.cast).collect()
    }

    /// Calls `subscriber` for each object there is, and from then on after each change. It must not block.
    pub fn subscribe(&self, subscriber: impl Fn(&Change<T>) + Send + Sync + 'static) {
        let cast = self.cast.clone();
        let subscriber: Subscriber = Arc::new(move |change| {
            subscriber(&Change { old: change.old.clone().map(&*cast), new: change.new.clone().map(&*cast) });
        });
        self.untyped.subscribe(&subscriber);
    }

    /// Reads the object from the API server itself.
    pub async fn refresh(&self, key: &Key) -> Result<Option<Arc<T>>, Error> {
        Ok(self.untyped.refresh(key).await?.map(&*self.cast))
    }

    /// Returns the cached object, and asks the API server before it says that there is none.
    pub async fn get_or_refresh(&self, key: &Key) -> Result<Option<Arc<T>>, Error> {
        let object = match self.untyped.get(key) {
            None => self.untyped.refresh(key).await?,
            cached => cached,
        };
        Ok(object.map(&*self.cast))
    }

    /// Lists the objects that a field selector picks from the API server itself.
    pub async fn refresh_where(&self, fields: &str) -> Result<Vec<Arc<T>>, Error> {
        let mut found = Vec::new();
        self.untyped.relist(None, ListParams::default().fields(fields), &mut |object| found.push(object)).await?;
        Ok(found.into_iter().map(&*self.cast).collect())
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
        self.untyped.confirm(object.identity()).await
    }

    /// Finds out what became of the writes that got no answer, so that counting a namespace gives a true count.
    pub async fn settle(&self, namespace: &str) -> Result<(), Error> {
        self.untyped.settle(namespace).await
    }

    pub async fn create(&self, object: &(impl Resource + Serialize + Sync)) -> Result<Arc<T>, Error> {
        self.create_json(&Key::of(object.meta()), object).await
    }

    pub async fn create_json(&self, key: &Key, object: &(impl Serialize + Sync)) -> Result<Arc<T>, Error> {
        self.untyped.create(key, serde_json::to_vec(object)).await.map(&*self.cast)
    }

    /// Creates an object of a kind with [older versions](Cached::OLDER_VERSIONS), in the version that is spoken.
    pub async fn create_in_spoken_version(&self, object: &(impl Resource + Serialize + Sync)) -> Result<Arc<T>, Error> {
        let mut body = serde_json::json!(object);
        body["apiVersion"] = self.resource().api_version.clone().into();
        self.create_json(&Key::of(object.meta()), &body).await
    }

    /// Sends a merge patch that applies only to this very version.
    pub async fn patch(&self, object: &T, patch: Value) -> Result<Arc<T>, Error> {
        self.patch_any_version(object, requests::guarded(object.identity(), patch)).await
    }

    /// Sends a merge patch for what others do not write, which spares a conflict with those who write the rest.
    pub async fn patch_any_version(&self, object: &T, patch: Value) -> Result<Arc<T>, Error> {
        self.untyped.merge_patch(object.identity(), patch).await.map(&*self.cast)
    }

    /// Sends a strategic merge patch that applies only to this very version. It can edit single entries of a list.
    pub async fn patch_strategically(&self, object: &T, patch: Value) -> Result<Arc<T>, Error> {
        self.untyped.strategic_patch(object.identity(), patch).await.map(&*self.cast)
    }

    /// Sends a JSON patch, which can add to a list without knowing the rest of it.
    pub async fn add_to(&self, object: &T, pointer: &str, value: Value) -> Result<Arc<T>, Error> {
        self.untyped.add_to(object.identity(), pointer, value).await.map(&*self.cast)
    }

    pub async fn patch_status(&self, object: &T, patch: Patch<Value>) -> Result<Arc<T>, Error> {
        self.untyped.patch_status(object.identity(), patch).await.map(&*self.cast)
    }

    /// Deletes this very version. An object that is already gone is no error.
    pub async fn delete(&self, object: &T) -> Result<(), Error> {
        let id = object.identity();
        self.untyped.delete(id, Some(id.version.to_string()), DeleteParams::default()).await
    }

    /// Deletes this object, however it has changed.
    pub async fn delete_any_version(&self, object: &T) -> Result<(), Error> {
        self.untyped.delete(object.identity(), None, DeleteParams::default()).await
    }

    /// Deletes this object, however it has changed, with no grace period.
    pub async fn delete_now(&self, object: &T) -> Result<(), Error> {
        self.untyped.delete(object.identity(), None, DeleteParams::default().grace_period(0)).await
    }
}
