//! Recent replies, so that many classes and machines that ask the same cost one request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::Instant;

use super::Failure;

/// How long a failure is shared, so that those who waited for a failing request do not each repeat it.
const FAILURE_TTL: Duration = Duration::from_millis(500);

struct Reply {
    expires: Instant,
    outcome: Result<Arc<Value>, Failure>,
}

/// A slot is locked during its request, so that concurrent callers share the reply.
type Slot = Arc<AsyncMutex<Option<Reply>>>;

#[derive(Default)]
pub struct ReplyCache(Mutex<HashMap<String, Slot>>);

impl ReplyCache {
    /// Returns the reply that is stored under the `key`, or else sends the `request` and keeps its reply for `ttl`.
    pub async fn get(
        &self,
        key: String,
        ttl: Duration,
        request: impl Future<Output = Result<Value, Failure>>,
    ) -> Result<Arc<Value>, Failure> {
        let slot = self.slot(key);
        let mut slot = slot.lock().await;
        if let Some(reply) = slot.as_ref().filter(|reply| Instant::now() < reply.expires) {
            return reply.outcome.clone();
        }
        let outcome = request.await.map(Arc::new);
        let expires = Instant::now() + if outcome.is_ok() { ttl } else { FAILURE_TTL };
        slot.insert(Reply { expires, outcome }).outcome.clone()
    }

    fn slot(&self, key: String) -> Slot {
        let mut slots = self.0.lock();
        let is_fresh = |slot: &Slot| {
            slot.try_lock().is_ok_and(|reply| reply.as_ref().is_some_and(|reply| Instant::now() < reply.expires))
        };
        slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_fresh(slot));
        slots.entry(key).or_default().clone()
    }
}
