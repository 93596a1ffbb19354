//! Finalizers, labels and annotations, spelled as other programs expect them.

pub const GROUP: &str = "machine.sapcloud.io";

pub const FINALIZER: &str = "machine.sapcloud.io/machine-controller-manager";
pub const SECRET_FINALIZER: &str = "machine.sapcloud.io/machine-controller";
pub const NODE_FINALIZER: &str = "node.machine.sapcloud.io/machine-controller";

// On Machines.
pub const NODE: &str = "node";
/// The error code of a cloud that is out of capacity or quota.
pub const EXHAUSTED: &str = "ResourceExhausted";
pub const FORCE_DELETION: &str = "force-deletion";
pub const PRIORITY: &str = "machinepriority.machine.sapcloud.io";
pub const DEFAULT_PRIORITY: i64 = 3;
pub const MARKED_FOR_DELETION: &str = "machine.sapcloud.io/marked-for-deletion-time";
pub const FORCE_DRAIN: &str = "force-drain";
pub const LAST_NODE_PRESERVE: &str = "node.machine.sapcloud.io/last-applied-node-preserve-value";

// On Machines and Nodes.
pub const PRESERVE: &str = "node.machine.sapcloud.io/preserve";
pub const AUTO_PRESERVED: &str = "auto-preserved";
pub const UPDATE_RESULT: &str = "node.machine.sapcloud.io/update-result";
pub const UPDATE_SUCCESSFUL: &str = "successful";
pub const UPDATE_FAILED: &str = "failed";

// On deployments.
pub const TRIGGER_DELETION: &str = "node.machine.sapcloud.io/trigger-deletion-by-mcm";

// On deployments and sets.
pub const SCALER_TIME: &str = "machine.sapcloud.io/last-deployment-replica-change-by-scaler-time";
pub const CREATION_TIMEOUT: &str = "node.machine.sapcloud.io/effective-creation-timeout";
pub const FREEZE: &str = "freeze";
pub const UNFREEZE: &str = "safety.machine.sapcloud.io/unfreeze";

// On sets.
pub const TEMPLATE_HASH: &str = "machine-template-hash";
pub const REVISION: &str = "deployment.kubernetes.io/revision";
pub const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
pub const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
pub const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
pub const SCALE_UP_DISABLED: &str = "node.machine.sapcloud.io/scale-up-disabled";
/// This annotation of an old set is also the key of the taint on its Nodes.
pub const PREFER_NO_SCHEDULE: &str = "deployment.machine.sapcloud.io/prefer-no-schedule";

// On Nodes.
pub const MACHINE_NAME: &str = "node.gardener.cloud/machine-name";
pub const LAST_APPLIED: &str = "node.machine.sapcloud.io/last-applied-anno-labels-taints";
pub const CRITICAL_COMPONENTS_NOT_READY: &str = "node.gardener.cloud/critical-components-not-ready";
pub const LAST_VIRTUAL_CAPACITY: &str = "node.machine.sapcloud.io/last-applied-virtual-capacity";
pub const NOT_MANAGED: &str = "node.machine.sapcloud.io/not-managed-by-mcm";
pub const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
pub const SCALE_DOWN_DISABLED_BY_US: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled-by-mcm";
pub const PRESERVED: &str = "node.machine.sapcloud.io/preserved";
pub const CANDIDATE_FOR_UPDATE: &str = "node.machine.sapcloud.io/candidate-for-update";
pub const SELECTED_FOR_UPDATE: &str = "node.machine.sapcloud.io/selected-for-update";
pub const UPDATE_FAILED_REASON: &str = "node.machine.sapcloud.io/update-failed-reason";
/// The Node's condition, and the reason at which its agent begins.
pub const IN_PLACE_UPDATE: &str = "InPlaceUpdate";
pub const READY_FOR_UPDATE: &str = "ReadyForUpdate";

/// The Leases of machine-controller-manager's two processes.
pub const LEASES: [&str; 2] = ["machine-controller-manager", "machine-controller"];

/// Whether an annotation is copied from a deployment to its current set, and back again by a rollback.
pub fn is_inherited(annotation: &str) -> bool {
    let own = [
        REVISION,
        REVISION_HISTORY,
        DESIRED_REPLICAS,
        MAX_REPLICAS,
        "kubectl.kubernetes.io/last-applied-configuration",
        PREFER_NO_SCHEDULE,
        UNFREEZE,
        TRIGGER_DELETION,
    ];
    !own.contains(&annotation) && !crate::api::names::is_own(annotation)
}

/// Whether the label [`FORCE_DELETION`] has a value that Go takes for true.
pub fn forces_deletion(labels: &crate::api::labels::Labels) -> bool {
    labels.get(FORCE_DELETION).is_some_and(|value| ["1", "t", "T", "true", "TRUE", "True"].contains(&value.as_str()))
}
