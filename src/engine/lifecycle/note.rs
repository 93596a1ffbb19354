//! What is going on with a machine, in the words that its status and its events share.

use std::fmt;
use std::time::Duration;

use jiff::SignedDuration;

use super::UnhealthyReason;
use crate::{Reason, drain};

/// A problem that keeps a machine, a class or a pool from making progress, as its status reports it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Trouble {
    pub reason: Reason,
    pub message: String,
}

impl Trouble {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// Whether this problem holds the machine, which stops its timeouts. That is so for every problem that a
    /// replacement would have too.
    pub fn holds(&self) -> bool {
        !matches!(self.reason, Reason::OutOfCapacity | Reason::LaunchFailed | Reason::VmMissing)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Creating,
    Joined,
    /// The VM was created, and no Node is expected.
    Created,
    TimedOut {
        timeout: Duration,
        last: Option<Trouble>,
    },
    Unhealthy(UnhealthyReason),
    Rejoined,
    /// The machine is to be replaced for this reason, once an earlier replacement is done.
    AwaitingTurn(String),
    HealthCheckFailed(String),
    Updating,
    Updated,
    Draining(Option<drain::Wait>),
    DeletingVm,
    Trouble(Trouble),
}

impl Note {
    /// Returns the problem that holds the machine, if there is one.
    pub fn holds(&self) -> Option<&Trouble> {
        match self {
            Self::Trouble(trouble) if trouble.holds() => Some(trouble),
            _ => None,
        }
    }

    pub fn drain_wait(&self) -> Option<&drain::Wait> {
        if let Self::Draining(wait) = self { wait.as_ref() } else { None }
    }

    pub fn reason(&self) -> Reason {
        match self {
            Self::Creating => Reason::Creating,
            Self::Joined => Reason::Joined,
            Self::Created => Reason::Created,
            Self::TimedOut { .. } => Reason::CreationTimeout,
            Self::Unhealthy(UnhealthyReason::UpdateFailed(_)) => Reason::UpdateFailed,
            Self::Unhealthy(_) | Self::AwaitingTurn(_) => Reason::Unhealthy,
            Self::Updating => Reason::Updating,
            Self::Updated => Reason::Updated,
            Self::Rejoined => Reason::Rejoined,
            Self::HealthCheckFailed(_) => Reason::HealthCheckFailed,
            Self::Draining(None) => Reason::Draining,
            Self::Draining(Some(drain::Wait::Room { .. })) => Reason::WaitingForRoom,
            Self::Draining(Some(_)) => Reason::DrainBlocked,
            Self::DeletingVm => Reason::DeletingVm,
            Self::Trouble(trouble) => trouble.reason,
        }
    }

    /// Whether the machine is unlikely to make progress unless a person steps in.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Draining(wait) => wait.as_ref().is_some_and(drain::Wait::needs_intervention),
            Self::TimedOut { .. }
            | Self::HealthCheckFailed(_)
            | Self::Trouble(_)
            | Self::Unhealthy(UnhealthyReason::UpdateFailed(_)) => true,
            _ => false,
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Creating => write!(f, "Creating machine on cloud provider"),
            Self::Created => write!(f, "Created machine on cloud provider"),
            Self::Joined => write!(f, "Machine successfully joined the cluster"),
            Self::TimedOut { timeout, last } => {
                let timeout = SignedDuration::try_from(*timeout).unwrap_or(SignedDuration::MAX);
                write!(f, "Machine failed to join the cluster in {timeout:#}")?;
                if let Some(trouble) = last {
                    write!(f, ": {trouble}")?;
                }
                Ok(())
            }
            Self::Unhealthy(unhealthy_reason) => write!(f, "Machine is unhealthy: {unhealthy_reason}"),
            Self::Rejoined => write!(f, "Machine successfully re-joined the cluster"),
            Self::AwaitingTurn(why) => write!(f, "Machine waits for its turn to be replaced: {why}"),
            Self::HealthCheckFailed(why) => write!(f, "Machine has failed: {why}"),
            Self::Updating => write!(f, "Waiting for the node's agent to update it in place"),
            Self::Updated => write!(f, "Machine was updated in place"),
            Self::Draining(None) => write!(f, "Draining the node"),
            Self::Draining(Some(wait)) => write!(f, "Draining the node: {wait}"),
            Self::DeletingVm => write!(f, "Deleting the VM"),
            Self::Trouble(trouble) => trouble.fmt(f),
        }
    }
}
