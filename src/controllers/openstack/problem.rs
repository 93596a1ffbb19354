//! Why a pass could not finish, with Gardener's code for that.

use machinist::api::Invalid;
use machinist::cloud::ErrorKind;
use machinist::cloud::openstack::Failure;
use machinist::cluster;

#[derive(Debug)]
pub enum Problem {
    /// The API server did not answer, or our view was old. There is nothing to say but to try again.
    Interrupted(cluster::Error),
    Reported {
        message: String,
        code: &'static str,
    },
}

impl Problem {
    pub fn misconfigured(message: impl Into<String>) -> Self {
        Self::of_kind(ErrorKind::BadClass, message.into())
    }

    /// Something that it builds on is not there yet.
    pub fn missing(message: impl Into<String>) -> Self {
        Self::Reported { message: message.into(), code: "ERR_RETRYABLE_CONFIGURATION_PROBLEM" }
    }

    /// Gardener's codes are finer than a driver's, and the difference is in the text.
    pub fn of_kind(kind: ErrorKind, message: String) -> Self {
        let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| message.to_lowercase().contains(phrase));
        let code = match kind {
            ErrorKind::BadClass | ErrorKind::NotFound => "ERR_CONFIGURATION_PROBLEM",
            ErrorKind::NotAuthorised if mentions(&["cannot log in", "401 unauthorized"]) => "ERR_INFRA_UNAUTHENTICATED",
            ErrorKind::NotAuthorised => "ERR_INFRA_UNAUTHORIZED",
            ErrorKind::Exhausted if mentions(&["quota", "limit", "maximum number"]) => "ERR_INFRA_QUOTA_EXCEEDED",
            ErrorKind::Exhausted => "ERR_INFRA_RESOURCES_DEPLETED",
            ErrorKind::Passing if mentions(&["429 too many"]) => "ERR_INFRA_RATE_LIMITS_EXCEEDED",
            ErrorKind::Passing if mentions(&["409 conflict"]) => "ERR_INFRA_DEPENDENCIES",
            ErrorKind::Passing => "ERR_RETRYABLE_INFRA_DEPENDENCIES",
        };
        Self::Reported { message, code }
    }
}

impl From<cluster::Error> for Problem {
    fn from(error: cluster::Error) -> Self {
        if error.is_permanent() { Self::missing(error.to_string()) } else { Self::Interrupted(error) }
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Self::misconfigured(invalid.to_string())
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        Self::of_kind(failure.kind, failure.message)
    }
}
