//! Merging two sources of news about objects: watches, which are in order but late, and replies, which are neither.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::untyped::Object;
use crate::cluster::{Identity, Key, Lookup};

type Change = super::Change<dyn Object>;

/// An object that stands for its key, which would take more room.
struct Keyed(Arc<dyn Object>);

impl Keyed {
    fn key(&self) -> &Key {
        &self.0.id().key
    }
}

impl Borrow<Key> for Keyed {
    fn borrow(&self) -> &Key {
        self.key()
    }
}

impl Hash for Keyed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl Ord for Keyed {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(other.key())
    }
}

impl PartialOrd for Keyed {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Keyed {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Keyed {}

struct Watch {
    /// `None` for all namespaces.
    namespace: Option<String>,
    /// It has told us of everything up to this version.
    version: u64,
    /// Counts the listings: one at the start, and one each time that the watch was lost.
    listing: u64,
    newest_listed: u64,
    /// The uids of objects that we know to be gone while the watch does not, with the listing at that time.
    buried: HashMap<Arc<str>, u64>,
}

pub struct Store {
    /// Each with the listing during or after which we last heard of it.
    entries: HashMap<Keyed, u64>,
    index: HashMap<Lookup, BTreeSet<Keyed>>,
    watches: Vec<Watch>,
}

impl Watch {
    fn covers(&self, key: &Key) -> bool {
        self.namespace.as_deref().is_none_or(|namespace| namespace == &*key.namespace)
    }
}

impl Store {
    pub fn new(namespaces: &[Option<String>]) -> Self {
        let watch = |namespace| Watch { namespace, version: 0, listing: 0, newest_listed: 0, buried: HashMap::new() };
        Self {
            entries: HashMap::new(),
            index: HashMap::new(),
            watches: namespaces.iter().cloned().map(watch).collect(),
        }
    }

    pub fn namespaces(&self) -> Vec<Option<String>> {
        self.watches.iter().map(|watch| watch.namespace.clone()).collect()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<dyn Object>> {
        self.entries.get_key_value(key).map(|(object, _)| object.0.clone())
    }

    pub fn find(&self, lookup: &Lookup) -> impl Iterator<Item = Arc<dyn Object>> {
        self.index.get(lookup).into_iter().flatten().map(|object| object.0.clone())
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<dyn Object>> {
        self.entries.keys().map(|object| object.0.clone())
    }

    /// Objects are then replaced one by one, so that a listing never holds two copies of the cache.
    pub fn begin_listing(&mut self, watch: usize) {
        let watch = &mut self.watches[watch];
        watch.listing += 1;
        (watch.version, watch.newest_listed) = (0, 0);
    }

    pub fn listed(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        let id = object.id();
        let watch = self.watch_of(&id.key)?;
        watch.newest_listed = watch.newest_listed.max(id.version);
        let listing = watch.listing;
        if watch.buried.get(&id.uid) == Some(&listing) {
            return None;
        }
        match self.entries.get_key_value(&id.key) {
            Some((known, _)) if known.0.id() == id => {
                *self.entries.get_mut(&id.key)? = listing;
                None
            }
            // A listing overrules all that is older than itself, even a higher version: etcd may have been restored.
            Some((known, heard)) if *heard == listing && known.0.id().version > id.version => None,
            _ => Some(self.put(object, listing)),
        }
    }

    pub fn end_listing(&mut self, watch: usize) -> Vec<Change> {
        let watch = &mut self.watches[watch];
        let listing = watch.listing;
        watch.version = watch.newest_listed;
        watch.buried.retain(|_, buried| *buried == listing);
        let unlisted = self.entries.iter().filter(|(object, heard)| watch.covers(object.key()) && **heard < listing);
        let unlisted: Vec<Key> = unlisted.map(|(object, _)| object.key().clone()).collect();
        unlisted.iter().filter_map(|key| self.remove(key)).collect()
    }

    pub fn watched(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        self.watch_of(&object.id().key)?.version = object.id().version;
        self.put_if_newer(object)
    }

    /// Takes note of a watch's event if we hold that version or a newer one, and says whether we do.
    pub fn watched_known(&mut self, id: &Identity) -> bool {
        let is_known = self.get(&id.key).is_some_and(|known| known.id().version >= id.version);
        if is_known && let Some(watch) = self.watch_of(&id.key) {
            watch.version = id.version;
        }
        is_known
    }

    pub fn watched_deletion(&mut self, id: &Identity) -> Option<Change> {
        let watch = self.watch_of(&id.key)?;
        watch.version = id.version;
        watch.buried.remove(&id.uid);
        self.get(&id.key).filter(|known| known.id().uid == id.uid)?;
        self.remove(&id.key)
    }

    pub fn replied(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        // A reply that the watch has overtaken could bring a deleted object back.
        self.watch_of(&object.id().key).filter(|watch| watch.version < object.id().version)?;
        self.put_if_newer(object)
    }

    pub fn replied_gone(&mut self, id: &Identity) -> Option<Change> {
        self.get(&id.key).filter(|known| known.id().uid == id.uid)?;
        let watch = self.watch_of(&id.key)?;
        watch.buried.insert(id.uid.clone(), watch.listing);
        self.remove(&id.key)
    }

    pub fn assume(&mut self, object: Arc<dyn Object>) {
        self.put(object, u64::MAX);
    }

    fn watch_of(&mut self, key: &Key) -> Option<&mut Watch> {
        self.watches.iter_mut().find(|watch| watch.covers(key))
    }

    fn put_if_newer(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        let id = object.id();
        let listing = self.watch_of(&id.key).filter(|watch| !watch.buried.contains_key(&id.uid))?.listing;
        let newer = self.get(&id.key).is_none_or(|known| known.id().version < id.version);
        newer.then(|| self.put(object, listing))
    }

    fn put(&mut self, object: Arc<dyn Object>, listing: u64) -> Change {
        let old = self.remove(&object.id().key).and_then(|change| change.old);
        for lookup in object.lookups() {
            self.index.entry(lookup).or_default().insert(Keyed(object.clone()));
        }
        self.entries.insert(Keyed(object.clone()), listing);
        Change { old, new: Some(object) }
    }

    fn remove(&mut self, key: &Key) -> Option<Change> {
        let (Keyed(old), _) = self.entries.remove_entry(key)?;
        for lookup in old.lookups() {
            if self.index.get_mut(&lookup).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.index.remove(&lookup);
            }
        }
        Some(Change { old: Some(old), new: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Thing(Identity);

    impl Object for Thing {
        fn id(&self) -> &Identity {
            &self.0
        }

        fn lookups(&self) -> Vec<Lookup> {
            vec![Lookup::InNamespace(self.0.key.namespace.clone())]
        }
    }

    /// Its name is the first letter of its uid.
    fn thing(uid: &str, version: u64) -> Arc<Thing> {
        Arc::new(Thing(Identity { key: Key::new("ns", &uid[..1]), uid: uid.into(), version }))
    }

    fn contents(store: &Store) -> Vec<String> {
        let indexed: Vec<_> = store.find(&Lookup::InNamespace("ns".into())).collect();
        assert_eq!(indexed.len(), store.all().count());
        indexed.iter().map(|thing| format!("{}@{}", thing.id().uid, thing.id().version)).collect()
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_writes() {
        let mut store = Store::new(&[None]);
        store.replied(thing("a1", 2));
        assert!(store.watched(thing("a1", 1)).is_none());
        store.replied_gone(thing("a1", 2).id());
        assert!(store.watched(thing("a1", 2)).is_none());
        store.replied(thing("a2", 4));
        store.watched_deletion(thing("a1", 3).id());
        assert_eq!(contents(&store), ["a2@4"]);
        assert!(store.watches[0].buried.is_empty());
    }

    #[test]
    fn an_event_that_repeats_a_reply_moves_the_watch_on() {
        let mut store = Store::new(&[None]);
        store.replied(thing("a1", 5));
        assert!(store.watched_known(thing("a1", 5).id()));
        assert!(!store.watched_known(thing("a1", 6).id()) && !store.watched_known(thing("b1", 1).id()));
        assert_eq!(store.watches[0].version, 5);
    }

    #[test]
    fn a_late_reply_does_not_bring_an_object_back() {
        let mut store = Store::new(&[None]);
        store.watched(thing("a1", 1));
        store.watched_deletion(thing("a1", 2).id());
        store.replied(thing("a1", 1));
        assert!(contents(&store).is_empty());
    }

    #[test]
    fn a_listing_drops_what_vanished_and_keeps_what_we_wrote_meanwhile() {
        let mut store = Store::new(&[Some("ns".into())]);
        for (uid, version) in [("a", 1), ("b", 2), ("c", 3), ("e", 4), ("f", 90)] {
            store.watched(thing(uid, version));
        }
        store.begin_listing(0);
        store.replied(thing("c", 8));
        store.replied(thing("d", 9));
        store.replied_gone(thing("e", 4).id());
        for (uid, version) in [("a", 1), ("c", 3), ("e", 4), ("f", 5)] {
            store.listed(thing(uid, version));
        }
        assert_eq!(store.end_listing(0).len(), 1);
        assert_eq!(contents(&store), ["a@1", "c@8", "d@9", "f@5"]);
    }
}
