//! The reconcile loops, each written once against the model in `fleet`.
//!
//! A reconcile observes the caches, has the engine decide, and applies the decision. No loop imports another: they
//! meet in the objects that they write, and in the little that `fleet` holds in memory.

pub mod adoption;
pub mod classes;
pub mod clusters;
pub mod daemon_room;
pub mod extensions;
pub mod health;
pub mod interruptions;
pub mod machine;
pub mod orphans;
pub mod other_controller;
pub mod pacing;
pub mod pool_status;
pub mod rollout;
pub mod scale_down;
pub mod scale_up;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

#[async_trait::async_trait]
pub trait Loop: Send + Sync {
    /// Subscribes to the changes that trigger the loop. Only the leader calls this, since a standby's queue would only
    /// fill.
    fn watch(self: Arc<Self>);

    /// Reconciles until `stop`, and then lets the reconciles that have begun finish.
    async fn run(self: Arc<Self>, stop: CancellationToken);
}
