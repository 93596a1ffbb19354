//! Everything that talks to an API server: one watch per kind, caches that see our own writes, events, and running
//! loops.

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
mod meta;
pub mod metrics;
pub mod patch;
pub mod rbac;
mod reconciler;
mod shared_read;
mod stored;
mod subscribers;
mod writers;

pub use cache::{Cache, Cached, Change, Identified};
pub use client::install_crypto_provider;
pub use client::{ConfigError, USER_AGENT};
pub use connection::Cluster;
pub use connection::ConnectError;
pub use election::{Election, LeadershipLost};
pub use error::{Error, innermost};
pub use externals::{External, Externals};
pub use fence::Fence;
pub use key::Key;
pub use key::{Identity, Lookup, vm_id};
pub use locks::Locks;
pub use meta::{ApiObject, Meta};
pub use reconciler::{Reconciler, Requeue};
pub use shared_read::SharedRead;
pub use stored::{Indexed, Stored};
pub use subscribers::Subscribers;
