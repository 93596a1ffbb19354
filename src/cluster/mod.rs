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

pub(crate) use cache::{Cache, Cached, Change};
pub(crate) use client::ConfigError;
pub use client::choose_cryptography;
pub use connection::Cluster;
pub(crate) use connection::ConnectError;
pub(crate) use election::{Deposed, Election};
pub(crate) use error::{Error, innermost};
pub(crate) use externals::{External, Externals};
pub(crate) use fence::Fence;
pub use key::Key;
pub(crate) use key::{Identity, Lookup, vm_id};
pub(crate) use locks::Locks;
pub(crate) use queue::{Next, Queue};
pub(crate) use stored::{Indexed, Stored};
