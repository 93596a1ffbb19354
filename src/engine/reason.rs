//! The `reason` of conditions, events and `machinist explain`: one word for programs, beside a sentence for people.

use strum::{AsRefStr, Display, EnumString, IntoStaticStr};

/// Users' alerts and stored conditions depend on how each variant is spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, AsRefStr, Display, EnumString, IntoStaticStr)]
pub enum Reason {
    // Why a machine cannot get on.
    InvalidSpec,
    InvalidAnnotation,
    /// The class, or a Secret of it, is missing or wrong.
    BadClass,
    NotAuthorised,
    DriverUnavailable,
    /// The API server refused something that the step needs.
    ClusterRefused,
    ClusterUnreachable,
    ReferenceNotFound,
    OutOfCapacity,
    /// No instance type is what the machine asks for.
    Unsatisfiable,
    LaunchFailed,
    InsufficientCapacityError,
    /// The recorded VM does not exist, and no Node contradicts that.
    #[strum(serialize = "VMMissing")]
    VmMissing,
    /// The cloud does not know the VM, yet its Node is Ready.
    #[strum(serialize = "VMInDoubt")]
    VmInDoubt,
    #[strum(serialize = "ForeignVM")]
    ForeignVm,
    /// An annotation protects the node, or the deployment that the machine was deleted with.
    Protected,
    NamespaceDeleted,
    #[strum(serialize = "CRDDeleted")]
    CrdDeleted,
    /// Too many machines are unhealthy together.
    HealingHalted,
    OtherController,
    /// The object needs a part of Cluster API that only its own controller has.
    Unsupported,
    /// A stored condition has a reason that this release does not know.
    Unknown,

    // What a machine is doing.
    Creating,
    Created,
    Joining,
    Joined,
    CreationTimeout,
    Running,
    Unhealthy,
    Rejoined,
    HealthCheckFailed,
    Failed,
    Vacating,
    Updating,
    Updated,
    UpdateFailed,
    Draining,
    DrainBlocked,
    DrainTimeout,
    Deleting,
    #[strum(serialize = "DeletingVM")]
    DeletingVm,
    NodeNotReady,
    NodeUninitialized,

    // What keeps a node, or holds up its drain.
    LocalVolume,
    ProtectedPod,
    PodWithoutController,
    RunningJob,
    PodDisruptionBudget,
    EvictionRefused,
    Lingering,
    PodToleratesCordon,
    VolumeAttached,
    WaitingForRoom,
    WaitingForSuccessor,
    SuccessorNotReady,
    /// A drain evicts the pod before its successor starts.
    EvictedFirst,

    // Why a pool has no node for a pod.
    Pending,
    NoSource,
    NoOffer,
    Taint,
    Requirement,
    TooLarge,
    MinValues,
    Quota,
    Limit,
    Topology,
    Backoff,
    MaxSize,
    ClusterLimit,
    NotReady,
    Expendable,
    Unserved,

    // Why a pool or an overlay is not Ready.
    NodeClassNotFound,
    NodeClassTerminating,
    /// No manager serves the namespace of a NodeClass's Secret.
    NamespaceNotServed,
    /// A NodePool has taken the Provisioner's place.
    Superseded,
    Conflict,

    // Why a Provisioner does not remove a node.
    Waiting,
    NotEmpty,
    Needed,
    Budget,
    NoPlace,
    NoCheaperOption,
    MoveUndone,
    Moving,
    NoPolicy,
    Headroom,

    // Why a Provisioner replaces a node.
    ProvisionerDrifted,
    RequirementsDrifted,
    MachineClassDrifted,
    NodePoolDrifted,
    NodeClassDrifted,
    ImageDrifted,
    RestartRequested,
    DaemonSetDoesNotFit,

    // Why a node group does not remove a node, in the Cluster Autoscaler's words where it has them.
    ScaleDownDisabled,
    ScaleDownDisabledAnnotation,
    ScaleDownUnreadyDisabled,
    ClusterUnhealthy,
    NotAutoscaled,
    NodeGroupMinSizeReached,
    NotStarted,
    NotUnderutilized,
    BlockedByPod,
    NoPlaceToMovePods,
    Rollout,
    Gone,

    // What is wrong with a node group's settings.
    InvalidNodeGroup,
    NoNodeTemplate,
    PriorityConfigMapInvalid,
    PriorityConfigMapNoGroupMatched,
    PriorityConfigMapNotMatchedGroup,

    // How a CapacityBuffer stands, in upstream's words.
    Resolved,
    PodTemplateNotFound,
    ScalableRefNotFound,
    ResolutionFailed,
    FitsExistingCapacity,
    RequiresNewCapacity,
    BufferEmpty,
    NotReadyForProvisioning,

    // How a deployment or a set stands.
    Paused,
    Halted,
    Obstacle,
    ReplicaFailure,
    ProgressDeadlineExceeded,
    Unobserved,
    Outdated,
    Fixed,
    BootstrapTemplateCloningFailed,
    InfrastructureTemplateCloningFailed,
    MachineCreationFailed,

    /// No deployment or Provisioner has the machine.
    Alone,
    /// The machine is due to be removed.
    Goes,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Reads a reason that a condition has stored.
    pub fn stored(text: &str) -> Self {
        text.parse().unwrap_or(Self::Unknown)
    }
}

/// Why a node stays, or why a pod gets no node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    pub reason: Reason,
    pub message: String,
}

impl Explanation {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_spellings_are_read_back() {
        for (reason, text) in [
            (Reason::VmMissing, "VMMissing"),
            (Reason::VmInDoubt, "VMInDoubt"),
            (Reason::ForeignVm, "ForeignVM"),
            (Reason::CrdDeleted, "CRDDeleted"),
            (Reason::HealingHalted, "HealingHalted"),
        ] {
            assert_eq!((reason.as_str(), Reason::stored(text)), (text, reason));
        }
        assert_eq!(Reason::stored("FromALaterRelease"), Reason::Unknown);
    }
}
