//! A cache of one kind, shared by every loop.
//!
//! It is fed by a watch, and by the answers to our own requests, so a loop sees its own writes even while the watch
//! lags. kube's reflector offers neither that nor indexes.

mod paging;
mod requests;
mod store;

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tracing::{debug, warn};

use self::paging::PAGE;
pub use self::store::Change;
use self::store::Store;
use super::{Cluster, Error, Identity, Key, Lookup};

/// Between two looks for a CRD that is absent. The watcher's own backoff starts anew with each.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What is kept of an object.
pub trait Cached: Send + Sync + Sized + 'static {
    type Wire: Resource<DynamicType = (), Scope: Scope> + DeserializeOwned + Clone + Debug + Send + Sync;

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

pub trait Scope: Sized {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: Option<&str>) -> Api<K>;
}

impl Scope for ClusterResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: Option<&str>) -> Api<K> {
        Api::all(client)
    }
}

impl Scope for NamespaceResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: Option<&str>) -> Api<K> {
        match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }
}

type Subscriber<T> = Box<dyn Fn(&Change<T>) + Send + Sync>;

pub struct Cache<T> {
    cluster: Cluster,
    store: RwLock<Store<T>>,
    subscribers: RwLock<Vec<Subscriber<T>>>,
    /// Objects that we may or may not have changed.
    in_doubt: Mutex<HashSet<Key>>,
    /// Its CRD need not exist.
    optional: bool,
}

impl<T: Cached> Cache<T> {
    /// Watches the `namespaces`, or all if there are none, and returns once each has been listed.
    pub async fn start(cluster: &Cluster, namespaces: &[String]) -> Result<Arc<Self>, Error> {
        Self::start_as(cluster, namespaces, false).await
    }

    /// One that is `optional` is empty for as long as its CRD does not exist.
    pub async fn start_as(cluster: &Cluster, namespaces: &[String], optional: bool) -> Result<Arc<Self>, Error> {
        let scopes: Vec<Option<String>> =
            if namespaces.is_empty() { vec![None] } else { namespaces.iter().cloned().map(Some).collect() };
        let cache = Arc::new(Self {
            cluster: cluster.clone(),
            store: RwLock::new(Store::new(&scopes)),
            subscribers: RwLock::default(),
            in_doubt: Mutex::default(),
            optional: optional || cluster.is_onlooker(),
        });
        let mut listings = Vec::new();
        for (watch, namespace) in scopes.into_iter().enumerate().filter(|_| !cluster.is_imaginary()) {
            let (listed, listing) = oneshot::channel();
            tokio::spawn(
                cluster.closed.clone().run_until_cancelled_owned(cache.clone().watch(watch, namespace, listed)),
            );
            listings.push(listing);
        }
        for listing in listings {
            listing.await.unwrap_or_else(|_| Err(Error::stale("start a watch".into(), "the connection was closed")))?;
        }
        Ok(cache)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.store.read().get(key)
    }

    /// In the order of their keys.
    pub fn find(&self, lookup: &Lookup) -> Vec<Arc<T>> {
        self.store.read().find(lookup).collect()
    }

    /// It must not read this cache.
    pub fn find_map<U>(&self, lookup: &Lookup, pick: impl FnMut(Arc<T>) -> Option<U>) -> Option<U> {
        self.store.read().find(lookup).find_map(pick)
    }

    pub fn any(&self, lookup: &Lookup) -> bool {
        self.store.read().find(lookup).next().is_some()
    }

    pub fn count(&self) -> usize {
        self.store.read().count()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.store.read().all().collect()
    }

    /// For a preview: holds the object as if it were stored, whatever the watch says later.
    pub fn assume(&self, wire: T::Wire) {
        let mut id = Identity { version: u64::MAX, ..Identity::of(wire.meta()) };
        id.uid =
            self.get(&id.key).map_or_else(|| uuid::Uuid::new_v4().to_string().into(), |known| known.id().uid.clone());
        self.store.write().assume(Arc::new(T::from_wire(id, wire)));
    }

    pub fn assume_gone(&self, object: &T) {
        self.store.write().replied_gone(object.id());
    }

    /// Calls `subscriber` for each object there is, and from then on after each change. It must not block.
    pub fn subscribe(&self, subscriber: impl Fn(&Change<T>) + Send + Sync + 'static) {
        let subscriber = Arc::new(subscriber);
        let later = subscriber.clone();
        self.subscribers.write().push(Box::new(move |change| later(change)));
        for object in self.all() {
            subscriber(&Change { old: None, new: Some(object) });
        }
    }

    fn api(&self, namespace: Option<&str>) -> Api<T::Wire> {
        Scope::api(self.cluster.client(), namespace)
    }

    fn compact(wire: T::Wire) -> Arc<T> {
        Arc::new(T::from_wire(Identity::of(wire.meta()), wire))
    }

    fn update<C: IntoIterator<Item = Change<T>>>(&self, update: impl FnOnce(&mut Store<T>) -> C) {
        // The lock is given up first, since subscribers read caches.
        let changes = update(&mut self.store.write());
        for change in changes {
            self.subscribers.read().iter().for_each(|subscriber| subscriber(&change));
        }
    }

    async fn watch(
        self: Arc<Self>,
        watch: usize,
        namespace: Option<String>,
        listed: oneshot::Sender<Result<(), Error>>,
    ) {
        let place = namespace.as_ref().map_or("all namespaces".into(), |name| format!("namespace {name}"));
        let action = format!("list and watch {} in {place}", T::Wire::plural(&()));
        let paged_by = |page| {
            let config = watcher::Config::default().page_size(page);
            (page, watcher::watcher(self.api(namespace.as_deref()), config).default_backoff().boxed())
        };
        let (mut page, mut events) = paged_by(PAGE);
        let (mut listed, mut pause) = (Some(listed), Duration::ZERO);
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => match self.fitting_page(namespace.as_deref()).await {
                    Some(fitting) if fitting != page => (page, events) = paged_by(fitting),
                    _ => self.store.write().begin_listing(watch),
                },
                Ok(Event::InitApply(wire)) => {
                    let object = Self::compact(wire);
                    self.update(|store| store.listed(object));
                }
                Ok(Event::InitDone) => {
                    self.update(|store| store.end_listing(watch));
                    listed.take().map(|listed| listed.send(Ok(())));
                }
                Ok(Event::Apply(wire)) => {
                    let object = Self::compact(wire);
                    self.update(|store| store.watched(object));
                }
                Ok(Event::Delete(wire)) => self.update(|store| store.watched_deletion(&Identity::of(wire.meta()))),
                Err(
                    watcher::Error::InitialListFailed(error)
                    | watcher::Error::WatchStartFailed(error)
                    | watcher::Error::WatchFailed(error),
                ) => {
                    let error = Error::new(action.clone(), &error);
                    if self.optional && error.is_not_found() {
                        listed.take().map(|listed| listed.send(Ok(())));
                        tokio::time::sleep(pause).await;
                        pause = LONGEST_PAUSE.min(pause + Duration::from_secs(1));
                        continue;
                    }
                    if error.is_forbidden() && self.cluster.forgoes(&T::Wire::group(&())) {
                        listed.take().map(|listed| listed.send(Ok(())));
                        return;
                    }
                    // At start-up, waiting cures neither a missing right nor a missing CRD.
                    if let Some(listed) = listed.take_if(|_| error.is_forbidden() || error.is_not_found()) {
                        drop(listed.send(Err(error)));
                        return;
                    }
                    // An API server says so too while it warms its own cache.
                    if error.is_throttled() {
                        debug!("{error}");
                    } else {
                        warn!("{error}");
                    }
                }
                Err(error) => debug!(%error, "starting over to {action}"),
            }
        }
    }
}
