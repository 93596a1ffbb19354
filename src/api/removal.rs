//! The annotations and labels that decide how a machine is removed, in every API.

use std::collections::BTreeMap;

pub use engine::keep::DISCARD_LOCAL_VOLUMES;

/// Marks a Machine that the manager deletes, since only a user's own deletion is consent to lose the data on it.
pub const DELETED_BY: &str = "machinist/deleted-by";
/// Marks a Machine with local volumes while the cloud says that its VM is gone, and the volumes with it.
pub const VM_GONE: &str = "machinist/vm-gone";
/// On a Machine with local volumes: the Node's labels that the volumes are pinned to, kept for when the Node is gone or
/// cannot be read.
pub const VOLUME_PINS: &str = "machinist/volume-pins";
/// On a Provisioner's Machine: a copy of the Provisioner's consent to discard local volumes, which has to outlast the
/// Provisioner's deletion.
pub const POOL_DISCARDS_LOCAL_VOLUMES: &str = "machinist/pool-discards-local-volumes";
/// The label of a Node that is being drained for good, since a cordon alone does not stop load balancers' traffic.
pub const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Returns whether the object consents to discarding local volumes, or `None` if it does not have the annotation. Any
/// value but `true` refuses.
pub fn consent(annotations: &BTreeMap<String, String>) -> Option<bool> {
    annotations.get(DISCARD_LOCAL_VOLUMES).map(|value| value.eq_ignore_ascii_case("true"))
}

/// Returns whether the object lets a pod's successor start first, or `None` if it does not say. Any value but `true`
/// refuses, since a typing mistake must not start a second copy.
pub fn successor_first(annotations: &BTreeMap<String, String>) -> Option<bool> {
    annotations.get(super::names::SUCCESSOR_FIRST).map(|value| value.trim().eq_ignore_ascii_case("true"))
}
