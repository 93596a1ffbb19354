use engine::lifecycle::{Cause, Trouble};
use http::StatusCode;

/// A request to an API server that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    pub(super) action: String,
    /// `None` if no answer came.
    pub(super) code: Option<u16>,
    pub(super) cause: String,
}

impl Error {
    pub(super) fn new(action: String, source: &kube::Error) -> Self {
        if let kube::Error::Api(status) = source {
            // A proxy's answer may have no body.
            let cause =
                if status.message.is_empty() { format!("HTTP {}", status.code) } else { status.message.clone() };
            return Self { action, code: Some(status.code), cause };
        }
        Self { action, code: None, cause: innermost(source) }
    }

    /// For when we find out ourselves that a pass has to start over.
    pub fn stale(action: String, cause: &str) -> Self {
        Self { action, code: Some(StatusCode::CONFLICT.as_u16()), cause: cause.into() }
    }

    /// For what we will not ask for, or cannot.
    pub fn refused(action: String, cause: impl Into<String>) -> Self {
        Self { action, code: Some(StatusCode::UNPROCESSABLE_ENTITY.as_u16()), cause: cause.into() }
    }

    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// Whether the request was for an object of this kind.
    pub fn is_about(&self, kind: &str) -> bool {
        self.action.split(' ').any(|word| word == kind)
    }

    pub fn is_not_found(&self) -> bool {
        self.is(StatusCode::NOT_FOUND)
    }

    pub fn is_conflict(&self) -> bool {
        self.is(StatusCode::CONFLICT)
    }

    pub fn is_forbidden(&self) -> bool {
        self.is(StatusCode::FORBIDDEN) || self.is(StatusCode::UNAUTHORIZED)
    }

    pub fn is_throttled(&self) -> bool {
        self.is(StatusCode::TOO_MANY_REQUESTS)
    }

    /// We acted on an old view. That is no fault: the next pass has a newer one.
    pub fn is_stale(&self) -> bool {
        self.is_conflict() || self.is_not_found()
    }

    /// The server said no, so the request had no effect.
    pub fn is_refusal(&self) -> bool {
        self.code.is_some_and(|code| code < 500)
    }

    /// The server said no, and will again until someone changes a right, a quota or a policy.
    pub fn is_lasting(&self) -> bool {
        self.is_refusal() && !self.is_stale() && !self.is_throttled()
    }

    /// The API server is not there, as opposed to failing at this one request.
    pub fn is_outage(&self) -> bool {
        self.code.is_none_or(|code| (502..=504).contains(&code))
    }

    fn is(&self, code: StatusCode) -> bool {
        self.code == Some(code.as_u16())
    }
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::new(Cause::ClusterRefused, error.to_string())
    }
}

/// The layers of a client's error repeat one another; the innermost says what happened.
pub fn innermost(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}
