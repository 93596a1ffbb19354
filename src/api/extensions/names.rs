//! Finalizers, labels and annotations, spelled as other programs expect them.

pub const GROUP: &str = "extensions.gardener.cloud";

pub const OPERATION: &str = "gardener.cloud/operation";
pub const SECURITY_GROUP_RULES: &str = "machinist/security-group-rules";
/// On a Secret whose credentials are still needed to clean up.
pub const SECRET_FINALIZER: &str = "machinist/openstack";

// On a Shoot.
pub const FORCE_DELETION: &str = "confirmation.gardener.cloud/force-deletion";

// On what a Worker becomes.
pub const PURPOSE: &str = "gardener.cloud/purpose";
pub const FOR_CLASS: &str = "machineclass";
pub const POOL: &str = "worker.gardener.cloud/pool";
pub const CINDER_ZONE: &str = "topology.cinder.csi.openstack.org/zone";
pub const MANILA_ZONE: &str = "topology.manila.csi.openstack.org/zone";
