//! `extensions.gardener.cloud/v1alpha1`: the resources through which Gardener hands work to a provider extension.
//!
//! A comment on a field is its description in the CRD, and is written for `kubectl explain`.

mod cluster;
mod control_plane;
mod envelope;
mod infrastructure;
pub mod names;
mod status;
mod worker;

pub use cluster::*;
pub use control_plane::*;
pub use envelope::*;
pub use infrastructure::*;
pub use status::*;
pub use worker::*;
