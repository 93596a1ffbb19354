//! The error of every reconcile.

use engine::Reason;
use engine::lifecycle::Trouble;
use http::StatusCode;

use crate::api::Invalid;

/// What a retry can be expected to bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// We acted on an old view. That is no fault, and the next reconcile has a newer one.
    Conflict,
    /// A later try may succeed with no one's help.
    Transient,
    /// Every try will fail until someone changes an object, a right, a quota or a policy.
    Permanent,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    /// A condition or an event that reports the error has this reason.
    reason: Reason,
    message: String,
    /// What an API server answered, if the error is such an answer.
    response: Option<Box<Response>>,
}

#[derive(Clone, Debug)]
struct Response {
    status: StatusCode,
    message: String,
    /// The `reason` of each of the answer's `details.causes`.
    causes: Vec<String>,
}

impl Error {
    /// Wraps the failure of a request. The `action` completes "cannot ...".
    pub(super) fn of_request(action: &str, source: &kube::Error) -> Self {
        let kube::Error::Api(answer) = source else { return Self::transient(action, &innermost(source)) };
        let status = StatusCode::from_u16(answer.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let kind = match status {
            StatusCode::CONFLICT | StatusCode::NOT_FOUND => ErrorKind::Conflict,
            StatusCode::TOO_MANY_REQUESTS => ErrorKind::Transient,
            _ if status.is_server_error() => ErrorKind::Transient,
            _ => ErrorKind::Permanent,
        };
        // A proxy's answer may have no body.
        let message = if answer.message.is_empty() { format!("HTTP {}", answer.code) } else { answer.message.clone() };
        let causes = answer.details.iter().flat_map(|details| &details.causes).map(|cause| cause.reason.clone());
        let error = Self::new(kind, action, &message);
        Self { response: Some(Box::new(Response { status, message, causes: causes.collect() })), ..error }
    }

    pub fn conflict(action: &str, cause: &str) -> Self {
        Self::new(ErrorKind::Conflict, action, cause)
    }

    pub fn transient(action: &str, cause: &str) -> Self {
        Self::new(ErrorKind::Transient, action, cause)
    }

    pub fn permanent(action: &str, cause: &str) -> Self {
        Self::new(ErrorKind::Permanent, action, cause)
    }

    fn new(kind: ErrorKind, action: &str, cause: &str) -> Self {
        Self { kind, reason: Reason::ClusterRefused, message: format!("cannot {action}: {cause}"), response: None }
    }

    #[must_use]
    pub fn with_reason(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    #[must_use]
    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { message: format!("{}; {remedy}", self.message), ..self }
    }

    /// Puts the `field` that led to the error at the start of its message.
    #[must_use]
    pub fn at(self, field: &str) -> Self {
        Self { message: format!("{field}: {}", self.message), ..self }
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The API server's own words, without what we were doing.
    pub fn cause(&self) -> &str {
        self.response.as_ref().map_or(&self.message, |response| &response.message)
    }

    pub fn is_conflict(&self) -> bool {
        self.kind == ErrorKind::Conflict
    }

    pub fn is_permanent(&self) -> bool {
        self.kind == ErrorKind::Permanent
    }

    pub fn has_status(&self, status: StatusCode) -> bool {
        self.status() == Some(status)
    }

    /// Whether the API server's answer lists a cause with this `reason`.
    pub fn has_cause(&self, reason: &str) -> bool {
        self.response.as_ref().is_some_and(|response| response.causes.iter().any(|cause| cause == reason))
    }

    /// Whether a create failed since the name is taken.
    pub fn is_already_exists(&self) -> bool {
        self.has_status(StatusCode::CONFLICT)
    }

    pub fn is_not_found(&self) -> bool {
        self.has_status(StatusCode::NOT_FOUND)
    }

    pub fn is_forbidden(&self) -> bool {
        self.has_status(StatusCode::FORBIDDEN) || self.has_status(StatusCode::UNAUTHORIZED)
    }

    pub fn is_throttled(&self) -> bool {
        self.has_status(StatusCode::TOO_MANY_REQUESTS)
    }

    /// Whether the API server said no, so that the request is known to have had no effect.
    pub fn is_refusal(&self) -> bool {
        self.status().is_some_and(|status| !status.is_server_error())
    }

    /// Whether the API server is not there, as opposed to failing at this one request.
    pub fn is_outage(&self) -> bool {
        let is_gateway_error = |status: StatusCode| (502..=504).contains(&status.as_u16());
        self.kind == ErrorKind::Transient && self.status().is_none_or(is_gateway_error)
    }

    fn status(&self) -> Option<StatusCode> {
        self.response.as_ref().map(|response| response.status)
    }
}

/// A [`Trouble`] is what an object's status is to report, and that is what a loop does with a permanent error.
impl From<Trouble> for Error {
    fn from(Trouble { reason, message }: Trouble) -> Self {
        Self { kind: ErrorKind::Permanent, reason, message, response: None }
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Trouble::from(invalid).into()
    }
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::new(error.reason, error.message)
    }
}

/// The layers of a client's error repeat one another, and the innermost says what happened.
pub fn innermost(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn an_answer_says_whether_a_retry_can_help() {
        for (code, kind, is_outage) in [
            (400, ErrorKind::Permanent, false),
            (403, ErrorKind::Permanent, false),
            (404, ErrorKind::Conflict, false),
            (409, ErrorKind::Conflict, false),
            (422, ErrorKind::Permanent, false),
            (429, ErrorKind::Transient, false),
            (500, ErrorKind::Transient, false),
            (503, ErrorKind::Transient, true),
        ] {
            let answer = kube::Error::Api(Status { code, ..Status::default() }.boxed());
            let error = Error::of_request("get it", &answer);
            assert_eq!((error.kind, error.is_outage()), (kind, is_outage), "{code}");
            assert_eq!(error.to_string(), format!("cannot get it: HTTP {code}"));
        }
    }

    #[test]
    fn an_error_of_our_own_is_no_answer() {
        let conflict = Error::conflict("act", "it has changed");
        assert!(conflict.is_conflict() && !conflict.is_already_exists() && !conflict.is_outage());
        assert!(!Error::permanent("act", "it is not ours").is_refusal());
    }
}
