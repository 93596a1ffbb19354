//! The fence, which stops a manager from writing once it may no longer be the leader.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::RwLock;
use tokio::time::Instant;

/// A gate that every write, to a cluster or a cloud, must pass. It stays open unless leader election gives it a
/// deadline.
#[derive(Clone, Default)]
pub struct Fence(Arc<RwLock<Option<Instant>>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this manager is not the leader")]
pub struct Fenced;

impl Fence {
    pub fn open_until(&self, deadline: Instant) {
        *self.0.write() = Some(deadline);
    }

    pub fn close(&self) {
        self.open_until(Instant::now());
    }

    pub fn is_open(&self) -> bool {
        self.0.read().is_none_or(|deadline| Instant::now() < deadline)
    }

    /// Runs `write` while the fence is open. The fence is checked before every poll, not only the first, since the
    /// process may be frozen between any two polls.
    pub async fn pass<T>(&self, write: impl Future<Output = T>) -> Result<T, Fenced> {
        let mut write = Box::pin(write);
        poll_fn(|task| if self.is_open() { write.as_mut().poll(task).map(Ok) } else { Poll::Ready(Err(Fenced)) }).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_write_that_wakes_after_the_deadline_goes_no_further() {
        let fence = Fence::default();
        let second = Duration::from_secs(1);
        fence.open_until(Instant::now() + 3 * second);
        assert_eq!(fence.pass(tokio::time::sleep(second)).await, Ok(()));
        let late = async {
            tokio::time::sleep(3 * second).await;
            panic!("it wrote");
        };
        assert_eq!(fence.pass(late).await, Err::<(), _>(Fenced));
    }
}
