//! What a drain reports: what it waits for, and why it uses force.

use std::fmt;

use crate::Reason;
use crate::keep::Blocker;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Blocked(Blocker),
    Refused { pod: String, message: String },
    Lingering { pod: String },
    Returning { pod: String },
    Volume(String),
    Room { pod: String, wait: RoomWait },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forced {
    Requested,
    VmIsDown,
    NodeIsDead,
    Timeout,
}

impl Wait {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Blocked(blocker) => blocker.reason(),
            Self::Refused { .. } => Reason::EvictionRefused,
            Self::Lingering { .. } => Reason::Lingering,
            Self::Returning { .. } => Reason::PodToleratesCordon,
            Self::Volume(_) => Reason::VolumeAttached,
            Self::Room { wait: RoomWait::Successor, .. } => Reason::WaitingForSuccessor,
            Self::Room { .. } => Reason::WaitingForRoom,
        }
    }

    /// Whether waiting alone will never help.
    pub fn needs_intervention(&self) -> bool {
        matches!(self, Self::Blocked(Blocker::ImpossibleBudget { .. } | Blocker::SeveralBudgets { .. }))
    }

    /// Whether the drain could go on only by overriding a blocker or a refused eviction.
    pub fn needs_force(&self) -> bool {
        matches!(self, Self::Blocked(_) | Self::Refused { .. })
    }

    /// Returns a message that says what the drain waits for and, where the user can help, what to do.
    pub fn advice(&self) -> String {
        match self {
            Self::Blocked(blocker) => blocker.advice(),
            Self::Volume(_) => format!("{self}. If its driver never detaches it, delete its VolumeAttachment."),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocked(blocker) => blocker.fmt(f),
            Self::Refused { pod, message } => write!(f, "the eviction of pod {pod} was refused: {message}"),
            Self::Lingering { pod } => write!(f, "pod {pod} has outlived its grace period"),
            Self::Returning { pod } => write!(f, "pod {pod} tolerates the cordon, and came after it"),
            Self::Room { pod, wait } => write!(f, "pod {pod} {wait}"),
            Self::Volume(volume) => write!(f, "waiting for volume {volume} to detach"),
        }
    }
}

impl fmt::Display for Forced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "forced deletion was asked for",
            Self::VmIsDown => "the VM is stopped or gone",
            Self::NodeIsDead => "the Node has not been Ready for its health timeout",
            Self::Timeout => "the drain timeout has passed",
        })
    }
}

/// Why a pod is not evicted yet. The later a variant, the more a person needs to know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoomWait {
    /// The pod has a place, but other pods land first.
    Turn,
    /// The pod is released, and runs until its successor is Ready.
    Successor,
    NewNode,
    NoRoom,
}

impl fmt::Display for RoomWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Turn => "waits for other pods to land",
            Self::Successor => "runs until its successor is Ready",
            Self::NewNode => "waits for a new node, since none that stays has room for it",
            Self::NoRoom => "has no room on any other node",
        })
    }
}
