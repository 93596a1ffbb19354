//! Finalizers, labels and annotations, spelled as other programs expect them.

pub const GROUP: &str = "machine.sapcloud.io";

pub const FINALIZER: &str = "machine.sapcloud.io/machine-controller-manager";
pub const SECRET_FINALIZER: &str = "machine.sapcloud.io/machine-controller";
pub const NODE_FINALIZER: &str = "node.machine.sapcloud.io/machine-controller";

// On Machines.
pub const NODE: &str = "node";
pub const FORCE_DELETION: &str = "force-deletion";
pub const PRIORITY: &str = "machinepriority.machine.sapcloud.io";
pub const DEFAULT_PRIORITY: i64 = 3;
pub const MARKED_FOR_DELETION: &str = "machine.sapcloud.io/marked-for-deletion-time";
pub const ORDINAL: &str = "machinist/ordinal";

// On deployments.
pub const PROTECT: &str = "machinist/protect";

// On sets.
pub const TEMPLATE_HASH: &str = "machine-template-hash";
pub const REVISION: &str = "deployment.kubernetes.io/revision";
pub const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
pub const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
pub const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
pub const NEXT_ORDINAL: &str = "machinist/next-ordinal";

// On Nodes.
pub const MACHINE_NAME: &str = "node.gardener.cloud/machine-name";
pub const LAST_APPLIED: &str = "node.machine.sapcloud.io/last-applied-anno-labels-taints";
pub const CRITICAL_COMPONENTS_NOT_READY: &str = "node.gardener.cloud/critical-components-not-ready";

/// Whether an annotation is copied from a deployment to its current set, and back again by a rollback.
pub fn is_inherited(annotation: &str) -> bool {
    let own = [
        REVISION,
        REVISION_HISTORY,
        DESIRED_REPLICAS,
        MAX_REPLICAS,
        "kubectl.kubernetes.io/last-applied-configuration",
        "deployment.machine.sapcloud.io/prefer-no-schedule",
        "safety.machine.sapcloud.io/unfreeze",
        "node.machine.sapcloud.io/trigger-deletion-by-mcm",
    ];
    !own.contains(&annotation) && !annotation.starts_with("machinist/")
}
