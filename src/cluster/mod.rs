//! Everything that talks to an API server: one watch per kind, caches that see our own writes, events, work queues.

mod cache;
mod client;
mod connection;
mod election;
mod error;
pub mod events;
mod externals;
mod fence;
mod key;
pub mod kinds;
mod locks;
pub mod metrics;
pub mod patch;
pub mod rbac;
mod reconciler;
mod shared_read;
mod stored;
mod writers;

pub use cache::{Cache, Cached, Change};
pub use client::install_crypto_provider;
pub use client::{ConfigError, USER_AGENT};
pub use connection::Cluster;
pub use connection::ConnectError;
pub use election::{Deposed, Election};
pub use error::{Error, innermost};
pub use externals::{External, Externals};
pub use fence::Fence;
pub use key::Key;
pub use key::{Identity, Lookup, vm_id};
pub use locks::Locks;
pub use reconciler::{Reconciler, Requeue};
pub use shared_read::SharedRead;
pub use stored::{Indexed, Stored};
