//! What is going on with a machine, in the words that its status and its events share.

use std::fmt;
use std::time::Duration;

use jiff::SignedDuration;

use super::Ailment;
use crate::drain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    InvalidMachine,
    /// The class, or a Secret of it, is missing or wrong.
    BadClass,
    NotAuthorised,
    DriverUnavailable,
    /// The API server refused something that the step needs.
    ClusterRefused,
    ClusterUnreachable,
    /// An object that it refers to does not exist.
    MissingReference,
    OutOfCapacity,
    /// No instance type is what it asks for.
    Unsatisfiable,
    /// The recorded VM does not exist, and no Node contradicts that.
    VmMissing,
    /// The cloud does not know the VM, yet its Node is Ready.
    VmInDoubt,
    ForeignVm,
    /// It was deleted along with something that is protected against that.
    Protected,
    /// It was deleted along with its namespace, or with a CRD.
    NamespaceDeleted,
    DefinitionDeleted,
    /// Its VM holds a local volume, and no one has agreed to lose that.
    LocalVolume,
    /// Too many machines are unhealthy together.
    HealingHalted,
}

impl Cause {
    pub fn reason(self) -> &'static str {
        match self {
            Self::InvalidMachine => "InvalidSpec",
            Self::BadClass => "BadClass",
            Self::NotAuthorised => "NotAuthorised",
            Self::DriverUnavailable => "DriverUnavailable",
            Self::ClusterRefused => "ClusterRefused",
            Self::ClusterUnreachable => "ClusterUnreachable",
            Self::MissingReference => "ReferenceNotFound",
            Self::OutOfCapacity => "OutOfCapacity",
            Self::Unsatisfiable => "Unsatisfiable",
            Self::VmMissing => "VMMissing",
            Self::VmInDoubt => "VMInDoubt",
            Self::ForeignVm => "ForeignVM",
            Self::Protected => "Protected",
            Self::NamespaceDeleted => "NamespaceDeleted",
            Self::DefinitionDeleted => "CRDDeleted",
            Self::LocalVolume => "LocalVolume",
            Self::HealingHalted => "HealingHalted",
        }
    }

    /// Whether the machine's clock stops. It does wherever another machine would fare no better.
    pub fn holds(self) -> bool {
        !matches!(self, Self::OutOfCapacity | Self::VmMissing)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Trouble {
    pub cause: Cause,
    pub message: String,
}

impl Trouble {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Creating,
    Joined,
    /// Made, where no Node is expected.
    Created,
    TimedOut {
        timeout: Duration,
        last: Option<Trouble>,
    },
    Unhealthy(Ailment),
    Rejoined,
    /// It is to be replaced, for this reason, once an earlier replacement is done.
    AwaitingTurn(String),
    Condemned(String),
    Updating,
    Updated,
    Draining(Option<drain::Wait>),
    DeletingVm,
    Trouble(Trouble),
}

impl Note {
    pub fn holds(&self) -> Option<&Trouble> {
        match self {
            Self::Trouble(trouble) if trouble.cause.holds() => Some(trouble),
            _ => None,
        }
    }

    pub fn drain_wait(&self) -> Option<&drain::Wait> {
        if let Self::Draining(wait) = self { wait.as_ref() } else { None }
    }

    /// One word for it, for events and conditions.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Creating => "Creating",
            Self::Joined => "Joined",
            Self::Created => "Created",
            Self::TimedOut { .. } => "CreationTimeout",
            Self::Unhealthy(Ailment::UpdateFailed(_)) => "UpdateFailed",
            Self::Unhealthy(_) | Self::AwaitingTurn(_) => "Unhealthy",
            Self::Updating => "Updating",
            Self::Updated => "Updated",
            Self::Rejoined => "Rejoined",
            Self::Condemned(_) => "HealthCheckFailed",
            Self::Draining(None) => "Draining",
            Self::Draining(Some(_)) => "DrainBlocked",
            Self::DeletingVm => "DeletingVM",
            Self::Trouble(trouble) => trouble.cause.reason(),
        }
    }

    /// Whether it will take a person, or at least luck, to get on.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Draining(wait) => wait.as_ref().is_some_and(drain::Wait::is_hopeless),
            Self::TimedOut { .. }
            | Self::Condemned(_)
            | Self::Trouble(_)
            | Self::Unhealthy(Ailment::UpdateFailed(_)) => true,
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
                last.iter().try_for_each(|trouble| write!(f, ": {trouble}"))
            }
            Self::Unhealthy(ailment) => write!(f, "Machine is unhealthy: {ailment}"),
            Self::Rejoined => write!(f, "Machine successfully re-joined the cluster"),
            Self::AwaitingTurn(why) => write!(f, "Machine waits for its turn to be replaced: {why}"),
            Self::Condemned(why) => write!(f, "Machine has failed: {why}"),
            Self::Updating => write!(f, "Waiting for the node's agent to update it in place"),
            Self::Updated => write!(f, "Machine was updated in place"),
            Self::Draining(None) => write!(f, "Draining the node"),
            Self::Draining(Some(wait)) => write!(f, "Draining the node: {wait}"),
            Self::DeletingVm => write!(f, "Deleting the VM"),
            Self::Trouble(trouble) => trouble.fmt(f),
        }
    }
}
