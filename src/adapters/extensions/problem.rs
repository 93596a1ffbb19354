//! Why a reconcile could not finish, and Gardener's error code for that.

use machinist::api::Invalid;
use machinist::cloud::ErrorKind;
use machinist::cloud::openstack::{Cause, Failure};
use machinist::cluster;

/// The codes of `status.lastError`. Gardener decides by them whether to retry, and whom to alert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    Configuration,
    RetryableConfiguration,
    Unauthenticated,
    Unauthorized,
    QuotaExceeded,
    ResourcesDepleted,
    RateLimitsExceeded,
    Dependencies,
    RetryableDependencies,
}

impl ErrorCode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Configuration => "ERR_CONFIGURATION_PROBLEM",
            Self::RetryableConfiguration => "ERR_RETRYABLE_CONFIGURATION_PROBLEM",
            Self::Unauthenticated => "ERR_INFRA_UNAUTHENTICATED",
            Self::Unauthorized => "ERR_INFRA_UNAUTHORIZED",
            Self::QuotaExceeded => "ERR_INFRA_QUOTA_EXCEEDED",
            Self::ResourcesDepleted => "ERR_INFRA_RESOURCES_DEPLETED",
            Self::RateLimitsExceeded => "ERR_INFRA_RATE_LIMITS_EXCEEDED",
            Self::Dependencies => "ERR_INFRA_DEPENDENCIES",
            Self::RetryableDependencies => "ERR_RETRYABLE_INFRA_DEPENDENCIES",
        }
    }
}

impl From<Cause> for ErrorCode {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::BadRequest => Self::Configuration,
            Cause::Unauthenticated => Self::Unauthenticated,
            Cause::Forbidden => Self::Unauthorized,
            Cause::QuotaExceeded => Self::QuotaExceeded,
            Cause::OutOfCapacity => Self::ResourcesDepleted,
            Cause::RateLimited => Self::RateLimitsExceeded,
            Cause::Conflict => Self::Dependencies,
            Cause::Unavailable => Self::RetryableDependencies,
        }
    }
}

#[derive(Debug)]
pub enum Problem {
    /// A request to the API server met a conflict or a transient error. The reconcile is retried without a report.
    Interrupted(cluster::Error),
    /// The status is to report this problem.
    Reported { message: String, code: ErrorCode },
}

impl Problem {
    pub fn misconfigured(message: impl Into<String>) -> Self {
        Self::Reported { message: message.into(), code: ErrorCode::Configuration }
    }

    /// Reports that something which the object depends on is not there yet.
    pub fn missing(message: impl Into<String>) -> Self {
        Self::Reported { message: message.into(), code: ErrorCode::RetryableConfiguration }
    }

    /// Reports a failure that was read back from the stored status of a Machine or a MachineDeployment.
    ///
    /// This is the only place that classifies a message by its words. Such a status keeps no more than a driver's
    /// coarse `kind` and the text, while Gardener's codes are finer. A failure that comes straight from the OpenStack
    /// client has a [`Cause`], and must not come here.
    pub(super) fn from_stored_text(kind: ErrorKind, message: String) -> Self {
        let text = message.to_lowercase();
        let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        let code = match kind {
            ErrorKind::BadClass | ErrorKind::NotFound => ErrorCode::Configuration,
            ErrorKind::NotAuthorised if mentions(&["cannot log in", "401 unauthorized"]) => ErrorCode::Unauthenticated,
            ErrorKind::NotAuthorised => ErrorCode::Unauthorized,
            ErrorKind::Exhausted if mentions(&["quota", "limit", "maximum number"]) => ErrorCode::QuotaExceeded,
            ErrorKind::Exhausted => ErrorCode::ResourcesDepleted,
            ErrorKind::Transient if mentions(&["429 too many"]) => ErrorCode::RateLimitsExceeded,
            ErrorKind::Transient if mentions(&["409 conflict"]) => ErrorCode::Dependencies,
            ErrorKind::Transient | ErrorKind::BuildFailed => ErrorCode::RetryableDependencies,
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
        Self::Reported { code: failure.cause().into(), message: failure.message }
    }
}

#[cfg(test)]
mod tests {
    use ErrorKind::{BadClass, Exhausted, NotAuthorised, Transient};

    use super::*;

    #[test]
    fn a_stored_failure_gets_its_code_from_its_kind_and_its_words() {
        for (kind, text, expected) in [
            (BadClass, "Flavor quota-1 could not be found", "ERR_CONFIGURATION_PROBLEM"),
            (NotAuthorised, "cannot log in: Keystone answered 404 Not Found", "ERR_INFRA_UNAUTHENTICATED"),
            (NotAuthorised, "Nova answered 401 Unauthorized", "ERR_INFRA_UNAUTHENTICATED"),
            (NotAuthorised, "Nova answered 403 Forbidden", "ERR_INFRA_UNAUTHORIZED"),
            (Exhausted, "Quota exceeded for cores", "ERR_INFRA_QUOTA_EXCEEDED"),
            (Exhausted, "No valid host was found", "ERR_INFRA_RESOURCES_DEPLETED"),
            (Transient, "Nova answered 429 Too Many Requests", "ERR_INFRA_RATE_LIMITS_EXCEEDED"),
            (Transient, "Nova answered 409 Conflict", "ERR_INFRA_DEPENDENCIES"),
            (Transient, "no answer from Nova", "ERR_RETRYABLE_INFRA_DEPENDENCIES"),
        ] {
            let problem = Problem::from_stored_text(kind, text.into());
            assert!(matches!(problem, Problem::Reported { code, .. } if code.as_str() == expected), "{problem:?}");
        }
    }
}
