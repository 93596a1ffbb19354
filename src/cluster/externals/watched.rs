//! The objects of one provider's kind that its watch has shown, which spares reading them in every reconcile.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tracing::debug;

use crate::cluster::{Cluster, Identity, Key};

pub type Subscriber = Arc<dyn Fn(&ObjectMeta) + Send + Sync>;

/// It is emptied whenever the watch fails, as it does while a single object cannot be converted. All other objects are
/// then still read one by one.
#[derive(Default)]
pub struct Watched(Mutex<HashMap<Key, Version>>);

/// An object is kept as text, which takes a fraction of the memory.
struct Version {
    number: u64,
    text: Option<Box<str>>,
}

impl Version {
    fn of(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        Self {
            number: Identity::of(&object.metadata).version,
            text: serde_json::to_string(&object).ok().map(Into::into),
        }
    }
}

impl Watched {
    /// Watches the `namespaces`, or all if there are none, and calls the `subscriber` after each change.
    pub fn start(
        cluster: &Cluster,
        resource: &ApiResource,
        namespaces: &[String],
        subscriber: &Subscriber,
    ) -> Arc<Self> {
        let watched = Arc::<Self>::default();
        let in_namespace = |namespace: &String| Api::namespaced_with(cluster.client(), namespace, resource);
        let everywhere = namespaces.is_empty().then(|| Api::all_with(cluster.client(), resource));
        for api in namespaces.iter().map(in_namespace).chain(everywhere) {
            tokio::spawn(watched.clone().watch(api, subscriber.clone()));
        }
        watched
    }

    async fn watch(self: Arc<Self>, api: Api<DynamicObject>, subscriber: Subscriber) {
        let mut events = Box::pin(watcher::watcher(api, watcher::Config::default()).default_backoff());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(object) | Event::InitApply(object)) => {
                    let metadata = object.metadata.clone();
                    self.record(object, true);
                    subscriber(&metadata);
                }
                Ok(Event::Delete(object)) => {
                    self.0.lock().remove(&Key::of(&object.metadata));
                    subscriber(&object.metadata);
                }
                Ok(Event::InitDone) => {}
                Ok(Event::Init) => self.0.lock().clear(),
                // A reconcile that waits for such an object also polls.
                Err(error) => {
                    debug!(%error, "cannot watch a provider's objects");
                    self.0.lock().clear();
                }
            }
        }
    }

    pub fn get(&self, key: &Key) -> Option<DynamicObject> {
        serde_json::from_str(self.0.lock().get(key)?.text.as_ref()?).ok()
    }

    /// Takes in the answer to a write of ours.
    pub fn record_written(&self, object: DynamicObject) {
        self.record(object, false);
    }

    /// Only the watch adds an object, since an answer may arrive after the watch has told of that object's deletion.
    fn record(&self, object: DynamicObject, may_add: bool) {
        let key = Key::of(&object.metadata);
        let new = Version::of(object);
        let mut known = self.0.lock();
        if known.get(&key).map_or(may_add, |old| old.number <= new.number) {
            known.insert(key, new);
        }
    }

    /// Has the object read from the API server until the watch shows it again.
    pub fn doubt(&self, key: &Key) {
        if let Some(known) = self.0.lock().get_mut(key) {
            known.text = None;
        }
    }
}
