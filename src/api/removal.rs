//! The annotations and labels that decide how a machine goes, in every API.

use std::collections::BTreeMap;

pub use engine::keep::DISCARD_LOCAL_VOLUMES;

/// On a Machine that the manager deletes, since only a user's own deletion is consent to lose what is on it.
pub const DELETED_BY: &str = "machinist/deleted-by";
/// On a Machine with local volumes, while the cloud says that its VM is gone, and the volumes with it.
pub const VM_GONE: &str = "machinist/vm-gone";
/// On a Machine with local volumes: the Node's labels that pin them, for when that Node is gone or cannot be seen.
pub const VOLUME_PINS: &str = "machinist/volume-pins";
/// On a Provisioner's Machine: a copy of that Provisioner's consent, which has to outlast its deletion.
pub const POOL_DISCARDS_LOCAL_VOLUMES: &str = "machinist/pool-discards-local-volumes";
/// On a Node that is being drained for good. A cordon alone does not stop traffic.
pub const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Whether the object lets local volumes go, if it speaks of them. A value that is not understood is no consent.
pub fn consent(annotations: &BTreeMap<String, String>) -> Option<bool> {
    annotations.get(DISCARD_LOCAL_VOLUMES).map(|value| value.eq_ignore_ascii_case("true"))
}
