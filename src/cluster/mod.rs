//! Everything that talks to an API server: one watch per kind, caches that see our own writes, events, work queues.

mod cache;
mod client;
mod connection;
mod election;
mod error;
pub(crate) mod events;
mod externals;
mod fence;
mod key;
pub(crate) mod kinds;
mod locks;
pub(crate) mod metrics;
pub(crate) mod patch;
mod queue;
pub(crate) mod rights;
mod stored;

pub use cache::{Cache, Cached, Change};
pub use client::{ConfigError, choose_cryptography};
pub use connection::{Cluster, ConnectError};
pub use election::{Deposed, Election};
pub use error::{Error, innermost};
pub use externals::{External, Externals};
pub use fence::Fence;
pub use key::{Identity, Key, Lookup, vm_id};
pub use locks::Locks;
pub use queue::{Next, Queue};
pub use stored::{Indexed, Stored};
