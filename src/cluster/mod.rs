//! Everything that talks to an API server: one watch per kind, caches that see our own writes, events, work queues.

mod cache;
mod connection;
mod error;
pub mod events;
mod key;
pub mod kinds;
pub mod patch;
mod queue;
mod stored;

pub use cache::{Cache, Cached, Change};
pub use connection::{Cluster, ConnectError};
pub use error::Error;
pub use key::{Identity, Key, Lookup};
pub use queue::{Next, Queue};
pub use stored::{Indexed, Stored};
