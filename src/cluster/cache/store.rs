//! A cache's objects, merged from two sources: watch events, which are in order but late, and replies to our own
//! requests, which are prompt but in no order.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::untyped::Object;
use crate::cluster::{Identity, Key, Lookup};

type Change = super::Change<dyn Object>;

/// An object that is hashed and compared by its key, which saves storing the key a second time.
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
    /// The watched namespace, or `None` for all namespaces.
    namespace: Option<String>,
    /// The resource version up to which the watch has delivered every event.
    version: u64,
    /// The number of the current listing. There is one listing at the start, and another each time that the watch is
    /// lost.
    listing: u64,
    /// The highest resource version in the current listing.
    newest_listed: u64,
    /// The uids of objects whose deletion we know of but the watch has not delivered yet, each with the number of the
    /// listing at that time.
    tombstones: HashMap<Arc<str>, u64>,
}

pub struct Store {
    /// The objects, each with the number of the listing during or after which it was last seen.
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
        let watch =
            |namespace| Watch { namespace, version: 0, listing: 0, newest_listed: 0, tombstones: HashMap::new() };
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

    /// Starts a new listing. Objects are then replaced one by one, so that a listing never holds two copies of the
    /// cache.
    pub fn begin_listing(&mut self, watch: usize) {
        let watch = &mut self.watches[watch];
        watch.listing += 1;
        watch.version = 0;
        watch.newest_listed = 0;
    }

    /// Records an object from the current listing.
    pub fn listed(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        let id = object.id();
        let watch = self.watch_of(&id.key)?;
        watch.newest_listed = watch.newest_listed.max(id.version);
        let listing = watch.listing;
        if watch.tombstones.get(&id.uid) == Some(&listing) {
            return None;
        }
        match self.entries.get_key_value(&id.key) {
            Some((known, _)) if known.0.id() == id => {
                *self.entries.get_mut(&id.key)? = listing;
                None
            }
            // A listing overrides whatever was seen before it began, even a higher version: etcd may have been
            // restored.
            Some((known, last_seen)) if *last_seen == listing && known.0.id().version > id.version => None,
            _ => Some(self.put(object, listing)),
        }
    }

    /// Ends the listing, and removes the objects that were not seen since it began.
    pub fn end_listing(&mut self, watch: usize) -> Vec<Change> {
        let watch = &mut self.watches[watch];
        let listing = watch.listing;
        watch.version = watch.newest_listed;
        watch.tombstones.retain(|_, recorded_in| *recorded_in == listing);
        let unlisted =
            self.entries.iter().filter(|(object, last_seen)| watch.covers(object.key()) && **last_seen < listing);
        let unlisted: Vec<Key> = unlisted.map(|(object, _)| object.key().clone()).collect();
        unlisted.iter().filter_map(|key| self.remove(key)).collect()
    }

    /// Records an object from a watch event.
    pub fn watched(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        self.watch_of(&object.id().key)?.version = object.id().version;
        self.put_if_newer(object)
    }

    /// Returns whether the store already has this version of the object or a newer one, and if so advances the watch to
    /// this version.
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
        watch.tombstones.remove(&id.uid);
        if !self.has_uid(id) {
            return None;
        }
        self.remove(&id.key)
    }

    /// Records an object from the reply to one of our requests.
    pub fn replied(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        // Ignore a reply that the watch has overtaken, since it could bring a deleted object back.
        if self.watch_of(&object.id().key)?.version >= object.id().version {
            return None;
        }
        self.put_if_newer(object)
    }

    /// Removes an object that a reply showed to be gone, and leaves a tombstone so that a lagging watch cannot bring it
    /// back.
    pub fn replied_gone(&mut self, id: &Identity) -> Option<Change> {
        if !self.has_uid(id) {
            return None;
        }
        let watch = self.watch_of(&id.key)?;
        watch.tombstones.insert(id.uid.clone(), watch.listing);
        self.remove(&id.key)
    }

    pub fn assume(&mut self, object: Arc<dyn Object>) {
        self.put(object, u64::MAX);
    }

    /// Whether the object stored under the key has this uid, rather than being another object of the same name.
    fn has_uid(&self, id: &Identity) -> bool {
        self.get(&id.key).is_some_and(|known| known.id().uid == id.uid)
    }

    fn watch_of(&mut self, key: &Key) -> Option<&mut Watch> {
        self.watches.iter_mut().find(|watch| watch.covers(key))
    }

    fn put_if_newer(&mut self, object: Arc<dyn Object>) -> Option<Change> {
        let id = object.id();
        let listing = self.watch_of(&id.key).filter(|watch| !watch.tombstones.contains_key(&id.uid))?.listing;
        let newer = self.get(&id.key).is_none_or(|known| known.id().version < id.version);
        if newer { Some(self.put(object, listing)) } else { None }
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
            let Some(keys) = self.index.get_mut(&lookup) else { continue };
            if keys.remove(key) && keys.is_empty() {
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

    /// Returns an object whose name is the first letter of its uid.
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
        assert!(store.watches[0].tombstones.is_empty());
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
