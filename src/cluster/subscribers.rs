//! Callbacks for a change that no watch announces.

use std::sync::Arc;

use parking_lot::RwLock;

type Subscriber<T> = Arc<dyn Fn(&T) + Send + Sync>;

pub struct Subscribers<T>(RwLock<Vec<Subscriber<T>>>);

impl<T> Default for Subscribers<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T> Subscribers<T> {
    /// The `subscriber` must not block.
    pub fn subscribe(&self, subscriber: impl Fn(&T) + Send + Sync + 'static) {
        self.0.write().push(Arc::new(subscriber));
    }

    pub fn notify(&self, change: &T) {
        // The lock is given up first, so that a subscriber may subscribe.
        let subscribers = self.0.read().clone();
        for subscriber in subscribers {
            subscriber(change);
        }
    }
}
