//! `extensions.gardener.cloud/v1alpha1` of type `openstack`: the Infrastructure, the ControlPlane and the Worker.
//!
//! This adapter translates a spec into the objects and cloud resources that it asks for, and an outcome into a status.
//! It sends no request.

mod cluster;
pub mod control_plane;
pub mod infrastructure;
pub mod objects;
mod problem;
mod report;
pub mod state;
pub mod worker;

use machinist::api::extensions::Envelope;
use machinist::cluster::{Indexed, Key, Stored};

pub use self::cluster::{ClusterConfig, cluster_context};
pub use self::problem::{ErrorCode, Problem};
pub use self::report::Report;

/// Returns the key of the Secret that holds the object's credentials.
pub fn credentials_secret<K: Indexed<Spec = Envelope>>(object: &Stored<K>) -> Option<Key> {
    let reference = &object.spec.as_ref().ok()?.common.secret_ref;
    let (namespace, name) = reference.resolve(&object.key().namespace)?;
    Some(Key::new(namespace, name))
}
