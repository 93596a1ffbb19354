//! What a drain says of itself: what it waits for, and why it uses force.

use std::fmt;

use crate::Reason;
use crate::keep::Blocker;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Kept(Blocker),
    Refused { pod: String, message: String },
    Lingering { pod: String },
    Returning { pod: String },
    Volume(String),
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
            Self::Kept(blocker) => blocker.reason(),
            Self::Refused { .. } => Reason::EvictionRefused,
            Self::Lingering { .. } => Reason::Lingering,
            Self::Returning { .. } => Reason::PodToleratesCordon,
            Self::Volume(_) => Reason::VolumeAttached,
        }
    }

    /// Whether waiting alone will never help.
    pub fn is_hopeless(&self) -> bool {
        matches!(self, Self::Kept(Blocker::ImpossibleBudget { .. } | Blocker::SeveralBudgets { .. }))
    }

    /// Whether the drain would have to break something to go on.
    pub fn needs_force(&self) -> bool {
        matches!(self, Self::Kept(_) | Self::Refused { .. })
    }

    /// What the drain waits for, and the way out if there is one to take.
    pub fn advice(&self) -> String {
        match self {
            Self::Kept(blocker) => blocker.advice(),
            Self::Volume(_) => format!("{self}. If its driver never detaches it, delete its VolumeAttachment."),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kept(blocker) => blocker.fmt(f),
            Self::Refused { pod, message } => write!(f, "the eviction of pod {pod} was refused: {message}"),
            Self::Lingering { pod } => write!(f, "pod {pod} has outlived its grace period"),
            Self::Returning { pod } => write!(f, "pod {pod} tolerates the cordon, and came after it"),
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
