//! The labels, annotations and taints that mean the same in every API.

use engine::lifecycle::node::Taint;

use super::{autoscaler, cluster_api, gardener, labels};

// These names are upstream's, and apply whichever API a node or a deployment belongs to.
pub use super::autoscaler::names::{MAX_SIZE, MIN_SIZE};
pub use super::gardener::names::{LAST_VIRTUAL_CAPACITY, SCALE_DOWN_DISABLED, SCALE_DOWN_DISABLED_BY_US};
pub use super::karpenter::names::{
    CAPACITY_TYPE, DISRUPTED, DO_NOT_CONSOLIDATE, DO_NOT_DISRUPT, DO_NOT_SYNC_TAINTS, INITIALIZED,
    NODE_CLASS_FINALIZER, REGISTERED, UNREGISTERED as KARPENTER_UNREGISTERED,
};

/// The labels whose values differ from one Node of a deployment to the next.
pub const PER_NODE_LABELS: [&str; 2] = [engine::schedule::selection::HOSTNAME, gardener::names::MACHINE_NAME];

const TRANSIENT_TAINTS: [&str; 9] = [
    DISRUPTED,
    KARPENTER_UNREGISTERED,
    autoscaler::names::CANDIDATE,
    autoscaler::names::TO_BE_DELETED,
    labels::UNINITIALIZED,
    gardener::names::CRITICAL_COMPONENTS_NOT_READY,
    gardener::names::PREFER_NO_SCHEDULE,
    cluster_api::names::UNINITIALIZED,
    cluster_api::names::OUTDATED,
];

/// Whether the key is one of machinist's own.
pub fn is_own(key: &str) -> bool {
    key.starts_with("machinist/")
}

/// Whether Kubernetes, the cloud controller or we ourselves put this taint on a Node, and take it off again.
pub fn is_transient(taint: &Taint) -> bool {
    taint.key.starts_with("node.kubernetes.io/") || is_own(&taint.key) || TRANSIENT_TAINTS.contains(&taint.key.as_str())
}

// Annotations that users set.
/// On a deployment: keeps its VMs when it is deleted. On a Machine: `false` allows a kept VM to be deleted.
pub const PROTECT: &str = "machinist/protect";
pub const ROLL_ON_CLASS_EDIT: &str = "machinist/roll-on-class-edit";
/// On a class: how many orphans of its namespace the next sweep may delete.
pub const ALLOW_SWEEP: &str = "machinist/allow-sweep";
/// On a Provisioner or a NodePool: how many of its Nodes may be leaving at once.
pub const BUDGET: &str = "machinist/disruption-budget";
/// On a Provisioner or a NodePool: when its Nodes may begin to leave.
pub const WINDOWS: &str = "machinist/disruption-windows";
/// On a Provisioner or a NodePool: sets its budget to zero.
pub const PAUSED: &str = "machinist/paused";
/// On a CapacityBuffer: when it is there.
pub const SCHEDULE: &str = "machinist/schedule";
/// On a node group or a static pool: its size by the hour.
pub const SIZE_SCHEDULE: &str = "machinist/size-schedule";
/// Beside either of those: how long before a period its machines are launched.
pub const SCHEDULE_LEAD: &str = "machinist/schedule-lead";
/// The time zone of all schedules and windows of the same object.
pub const TIME_ZONE: &str = "machinist/time-zone";
/// On a Machine or its Node: asks for the machine to be replaced.
pub const RESTART: &str = "machinist/restart";
/// On a pod, its Deployment or its PodDisruptionBudget: whether a drain may start the pod's successor first.
pub const SUCCESSOR_FIRST: &str = "machinist/successor-first";
/// On a NodePool: the Provisioner whose machines it takes over.
pub const ADOPTS: &str = "machinist/adopts";

/// On any object: another controller has been seen acting on it, so the manager leaves it alone.
pub const OTHER_CONTROLLER: &str = "machinist/other-controller";
/// On a class: the APIs beside Gardener's whose Machines use it, separated by commas.
pub const USED_BY: &str = "machinist/used-by";

// Annotations on Machines. Those that need parsing are fields of `state::MachineState`.
pub const VERIFIED_VM: &str = "machinist/vm";
pub const ORDINAL: &str = "machinist/ordinal";
/// The hash of the machine's class at the time that the VM was created.
pub const CLASS_HASH: &str = "machinist/class-hash";
/// The opaque state that is passed back to the driver, if the Machine's status has no field for it.
pub const DRIVER_STATE: &str = "machinist/driver-state";
/// The set that the machine is being updated in place to.
pub const UPDATING_TO: &str = "machinist/updating-to";
pub const PRIORITISED: &str = "machinist/prioritised";
pub const PRESERVED_UNTIL: &str = "machinist/preserved-until";
pub const BLUEPRINT: &str = "machinist/blueprint";
/// The MachineHealthCheck that last found the machine unhealthy.
pub const UNHEALTHY_BY: &str = "machinist/unhealthy-by";

/// On a node group's Node: when the drain began that comes before its machine's deletion.
pub const DRAINING_SINCE: &str = "machinist/draining-since";
/// On a Node: the pods that are being moved, so that a DaemonSet's pod fits. It holds a `state::MakingRoom`.
pub const MAKING_ROOM: &str = "machinist/making-room";
/// On a pod whose successor has been started first. It holds a `state::Successor`.
pub const SUCCESSOR: &str = "machinist/successor";
/// On a Provisioner's Machine: the DaemonSet's pod that it has no room for.
pub const TOO_SMALL_FOR: &str = "machinist/too-small-for";

// Annotations and taints of a Provisioner's Machines.
pub const LAUNCH: &str = "machinist/launch";
pub const CHOSEN_LABELS: &str = "machinist/chosen-labels";
/// Marks a handwritten Machine while the remains of its launch on an offering without capacity are being deleted.
pub const GIVING_WAY: &str = "machinist/giving-way";
/// The pods that the machine was planned for, separated by commas. Each is named by the last group of its uid.
pub const PLANNED_PODS: &str = "machinist/planned-pods";
/// The annotation that holds a `state::Reservation`, and also the taint that enforces it.
pub const RESERVED: &str = "machinist/reserved";
pub const COMMAND: &str = "machinist/move";
pub const REPLACES: &str = "machinist/replaces";
/// The soft taint that steers evicted pods' successors away from a Node.
pub const STEERING: &str = "machinist/steering";
/// The taint that a kubelet registers with, until its Node has all of its labels.
pub const UNREGISTERED: &str = "machinist/unregistered";
/// This and [`NODE_NAME`] hold what the driver said of the VM, since a backup restores annotations but no status.
pub const PROVIDER_ID: &str = "machinist/provider-id";
pub const NODE_NAME: &str = "machinist/node-name";
/// On a Machine: the NodePool that is taking it over. Nothing but that adoption acts on it any more.
pub const HANDED_TO: &str = "machinist/handed-to";
/// On a NodeClaim: the Machine that it was before.
pub const ADOPTED: &str = "machinist/adopted";

// Annotations on deployments, sets and Provisioners. Those that need parsing are fields of `state::PoolState`.
pub const NEXT_ORDINAL: &str = "machinist/next-ordinal";
pub const SCALING_HISTORY: &str = "machinist/autoscaling";
pub const ROLLOUT_AFTER: &str = "machinist/rollout-after";
pub const OBSERVED: &str = "machinist/observed";
/// What the pool has learned from machines that kube-scheduler would not use.
pub const LESSONS: &str = "machinist/learned";
/// The Machines to delete, separated by commas. The list is written together with the lower replica count.
pub const DISMISSED: &str = "machinist/dismissed";
/// On a deployment: which of the Machines that the user has annotated `cluster.x-k8s.io/delete-machine` this scale-down
/// deletes, separated by commas. The list stays until the sets are resized, so that a retry picks no others.
pub const TAKEN: &str = "machinist/taken";
/// The namespace of a Provisioner's class. Only a manager that serves that namespace acts on the Provisioner.
pub const SERVED_FROM: &str = "machinist/served-from";
