//! The part of a cache that is the same for every kind. It is not generic, so that it is compiled once and not thirty
//! times.

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use kube::Resource;
use kube::api::ApiResource;
use kube::runtime::watcher;
use parking_lot::{Mutex, RwLock};
use serde_json::value::RawValue;
use tokio::sync::oneshot;
use tracing::{debug, warn};

use super::json::{self, JsonEvent};
use super::paging::PAGE;
use super::store::Store;
use super::{Cached, Change};
use crate::cluster::{Cluster, Error, Identity, Key, Lookup};

/// The longest pause before a listing is retried, such as for a CRD that is absent. The watcher's own backoff starts
/// anew with each attempt.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Any [`Cached`] object.
pub trait Object: Any + Send + Sync {
    fn id(&self) -> &Identity;

    fn lookups(&self) -> Vec<Lookup>;
}

impl<T: Cached> Object for T {
    fn id(&self) -> &Identity {
        Cached::id(self)
    }

    fn lookups(&self) -> Vec<Lookup> {
        Cached::lookups(self)
    }
}

/// How far an object's deletion has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deletion {
    NotRequested,
    /// A finalizer or a grace period keeps the object.
    Pending,
    Done,
}

pub struct Decoded {
    pub object: Arc<dyn Object>,
    pub deletion: Deletion,
}

/// What a cache needs to know about the kind that it holds.
pub struct Kind {
    /// The kind in each version that can be decoded, newest first.
    versions: Vec<ApiResource>,
    /// The index of the version that was last listed, which every request uses.
    spoken: AtomicUsize,
    /// The selectors of the watch.
    config: watcher::Config,
    pub metadata_only: bool,
    pub is_numerous: bool,
    decode: fn(&str) -> serde_json::Result<Decoded>,
}

impl Kind {
    pub fn of<T: Cached>() -> Self {
        let newest = ApiResource::erase::<T::Wire>(&());
        let older = T::OLDER_VERSIONS.iter().map(|&version| ApiResource {
            api_version: format!("{}/{version}", newest.group),
            version: version.into(),
            ..newest.clone()
        });
        Self {
            versions: [newest.clone()].into_iter().chain(older).collect(),
            spoken: AtomicUsize::new(0),
            config: watcher::Config::default(),
            metadata_only: T::Wire::metadata_api(),
            is_numerous: T::IS_NUMEROUS,
            decode: decode::<T>,
        }
    }

    pub fn selected(self, config: watcher::Config) -> Self {
        Self { config, ..self }
    }

    pub fn resource(&self) -> &ApiResource {
        &self.versions[self.spoken.load(Ordering::Relaxed)]
    }

    pub fn decode(&self, text: &str) -> kube::Result<Decoded> {
        (self.decode)(text).map_err(kube::Error::SerdeError)
    }
}

fn decode<T: Cached>(text: &str) -> serde_json::Result<Decoded> {
    let wire: T::Wire = serde_json::from_str(text)?;
    let metadata = wire.meta();
    let is_kept = metadata.deletion_grace_period_seconds.unwrap_or(0) != 0
        || metadata.finalizers.as_ref().is_some_and(|finalizers| !finalizers.is_empty());
    let deletion = match metadata.deletion_timestamp {
        None => Deletion::NotRequested,
        Some(_) if is_kept => Deletion::Pending,
        Some(_) => Deletion::Done,
    };
    Ok(Decoded { object: Arc::new(T::from_wire(Identity::of(metadata), wire)), deletion })
}

pub type Subscriber = Arc<dyn Fn(&Change<dyn Object>) + Send + Sync>;

pub struct UntypedCache {
    pub kind: Kind,
    pub cluster: Cluster,
    pub store: RwLock<Store>,
    subscribers: RwLock<Vec<Subscriber>>,
    /// The objects that may be stale because a write conflicted or got no response.
    pub in_doubt: Mutex<HashSet<Key>>,
    /// Whether the kind's CRD may be absent, in which case the cache is empty.
    pub optional: bool,
}

impl UntypedCache {
    pub async fn start(
        kind: Kind,
        cluster: &Cluster,
        namespaces: &[String],
        optional: bool,
    ) -> Result<Arc<Self>, Error> {
        let scopes: Vec<Option<String>> =
            if namespaces.is_empty() { vec![None] } else { namespaces.iter().cloned().map(Some).collect() };
        let cache = Arc::new(Self {
            kind,
            cluster: cluster.clone(),
            store: RwLock::new(Store::new(&scopes)),
            subscribers: RwLock::default(),
            in_doubt: Mutex::default(),
            optional: optional || cluster.is_read_only(),
        });
        if cluster.is_offline() {
            return Ok(cache);
        }
        let scopes = scopes.into_iter().enumerate();
        let listings: Vec<_> = scopes.map(|(watch, namespace)| cache.spawn_watch(watch, namespace)).collect();
        for listing in listings {
            listing.await.unwrap_or_else(|_| Err(Error::conflict("start a watch", "the connection was closed")))?;
        }
        Ok(cache)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<dyn Object>> {
        self.store.read().get(key)
    }

    pub fn all(&self) -> Vec<Arc<dyn Object>> {
        self.store.read().all().collect()
    }

    pub fn subscribe(&self, subscriber: &Subscriber) {
        self.subscribers.write().push(subscriber.clone());
        for object in self.all() {
            subscriber(&Change { old: None, new: Some(object) });
        }
    }

    pub fn update<C: IntoIterator<Item = Change<dyn Object>>>(&self, update: impl FnOnce(&mut Store) -> C) {
        // The lock is released before subscribers are called, since they read caches.
        let changes = update(&mut self.store.write());
        for change in changes {
            for subscriber in self.subscribers.read().iter() {
                subscriber(&change);
            }
        }
    }

    /// Starts a watch in the background. The returned receiver gets the outcome of the first listing.
    fn spawn_watch(self: &Arc<Self>, watch: usize, namespace: Option<String>) -> oneshot::Receiver<Result<(), Error>> {
        let (listed, listing) = oneshot::channel();
        tokio::spawn(
            self.cluster.closed.clone().run_until_cancelled_owned(self.clone().watch(watch, namespace, listed)),
        );
        listing
    }

    /// Decodes a listed or watched object. The error names the object, which the watcher's own error would not.
    fn decode_watched(&self, text: &RawValue) -> Result<Arc<dyn Object>, Error> {
        let action = || format!("read {} {}", self.kind.resource().kind, Key::of(&json::identity(text)));
        self.kind.decode(text.get()).map(|decoded| decoded.object).map_err(|error| Error::of_request(&action(), &error))
    }

    async fn watch(
        self: Arc<Self>,
        watch: usize,
        namespace: Option<String>,
        listed: oneshot::Sender<Result<(), Error>>,
    ) {
        let resource = self.kind.resource();
        let place = namespace.as_ref().map_or("all namespaces".into(), |name| format!("namespace {name}"));
        let action = format!("list and watch {} in {place}", resource.plural);
        let watcher = if self.kind.metadata_only { json::watch::<true> } else { json::watch::<false> };
        let start_over = |version: usize, page_size| {
            let config = self.kind.config.clone().page_size(page_size);
            watcher(self.cluster.client(), &self.kind.versions[version], namespace.as_deref(), config)
        };
        let mut version = 0;
        let mut page_size = PAGE;
        let mut events = start_over(version, page_size);
        let mut listed = Some(listed);
        let mut pause = Duration::ZERO;
        while let Some(event) = events.next().await {
            match event {
                Ok(JsonEvent::Init) => match self.choose_page_size(namespace.as_deref()).await {
                    Some(chosen) if chosen != page_size => {
                        page_size = chosen;
                        events = start_over(version, page_size);
                    }
                    _ => self.store.write().begin_listing(watch),
                },
                Ok(JsonEvent::InitApply(text)) => match self.decode_watched(&text) {
                    Ok(object) => self.update(|store| store.listed(object)),
                    // Start over: a listing that continued without the object would treat it as deleted.
                    Err(error) => {
                        warn!("{error}");
                        wait_longer(&mut pause).await;
                        events = start_over(version, page_size);
                    }
                },
                Ok(JsonEvent::InitDone) => {
                    self.kind.spoken.store(version, Ordering::Relaxed);
                    self.update(|store| store.end_listing(watch));
                    report_listed(&mut listed);
                }
                // Most events repeat the answer to a write of ours, and are not worth decoding again.
                Ok(JsonEvent::Apply(id, _)) if self.store.write().watched_known(&id) => {}
                Ok(JsonEvent::Apply(_, text)) => match self.decode_watched(&text) {
                    Ok(object) => self.update(|store| store.watched(object)),
                    Err(error) => warn!("{error}"),
                },
                Ok(JsonEvent::Delete(id)) => self.update(|store| store.watched_deletion(&id)),
                Err(
                    watcher::Error::InitialListFailed(error)
                    | watcher::Error::WatchStartFailed(error)
                    | watcher::Error::WatchFailed(error),
                ) => {
                    let error = Error::of_request(&action, &error);
                    if error.is_not_found() && self.kind.versions.len() > 1 {
                        version = (version + 1) % self.kind.versions.len();
                        events = start_over(version, page_size);
                        // The CRD is absent only once every version has been tried.
                        if version > 0 {
                            continue;
                        }
                        if !self.optional && listed.is_none() {
                            wait_longer(&mut pause).await;
                        }
                    }
                    if self.optional && error.is_not_found() {
                        report_listed(&mut listed);
                        wait_longer(&mut pause).await;
                        continue;
                    }
                    if error.is_forbidden() && self.cluster.skip_forbidden_group(&resource.group) {
                        report_listed(&mut listed);
                        return;
                    }
                    // At start-up, fail at once: waiting fixes neither a missing permission nor a missing CRD.
                    if (error.is_forbidden() || error.is_not_found())
                        && let Some(listed) = listed.take()
                    {
                        drop(listed.send(Err(error)));
                        return;
                    }
                    // An API server also throttles while it warms its own cache, so throttling needs no warning.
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

/// Tells [`UntypedCache::start`] that the first listing is over, unless it has been told already.
fn report_listed(listed: &mut Option<oneshot::Sender<Result<(), Error>>>) {
    if let Some(listed) = listed.take() {
        drop(listed.send(Ok(())));
    }
}

/// Sleeps for `pause`, and makes the next pause a second longer.
async fn wait_longer(pause: &mut Duration) {
    tokio::time::sleep(*pause).await;
    *pause = MAX_RETRY_PAUSE.min(*pause + Duration::from_secs(1));
}
