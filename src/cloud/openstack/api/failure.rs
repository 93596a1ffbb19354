//! What a refusal means.

use http::StatusCode;
use serde_json::Value;

use super::Service;
use super::transport::BASE_MICROVERSION;
use crate::api::Invalid;
use crate::cloud::{self, ErrorKind};

const MAX_ERROR_TEXT_LENGTH: usize = 200;
/// The types of Neutron's errors for a subnet, a subnet pool or a range of segments that is full.
const ADDRESS_SHORTAGES: [&str; 5] = [
    "IpAddressGenerationFailure",
    "IpAddressGenerationFailureAllSubnets",
    "ExternalIpAddressExhausted",
    "SubnetAllocationError",
    "NoNetworkAvailable",
];

/// It is never of the kind `NotFound`: that says a VM is gone, which only the driver may conclude.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
    status: Option<StatusCode>,
    /// Neutron's type of error, or the key that the other services wrap theirs in. A proxy's reply has none.
    name: String,
    /// Whether the failed request was the login.
    is_login: bool,
    /// Whether the cloud's answer speaks of a quota. OpenStack has no status that tells a quota from a shortage.
    names_quota: bool,
}

/// Why a request failed, in more detail than a driver's [`ErrorKind`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The request is invalid, or names something that does not exist.
    BadRequest,
    /// The cloud refused the credentials or the token.
    Unauthenticated,
    /// The login succeeded, but it does not allow the request.
    Forbidden,
    QuotaExceeded,
    /// The cloud has run out of something, such as hosts or addresses.
    OutOfCapacity,
    RateLimited,
    /// The state of a resource does not allow the request.
    Conflict,
    /// The cloud did not answer, or failed in some other way.
    Unavailable,
}

fn names_quota(answer: &str) -> bool {
    let answer = answer.to_lowercase();
    ["quota", "limit", "maximum number", "too many"].iter().any(|phrase| answer.contains(phrase))
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), status: None, name: String::new(), is_login: false, names_quota: false }
    }

    pub(super) fn from_reply(service: Service, status: StatusCode, body: &[u8]) -> Self {
        let (name, said) = read_body(body);
        let mentions =
            |phrases: &[&str]| phrases.iter().any(|phrase| format!("{name} {said}").to_lowercase().contains(phrase));
        let kind = match status.as_u16() {
            // These limits hold for one server or volume, so freeing others would not help.
            403 | 413 if mentions(&["metadata items", "volumesizeexceedslimit", "maximum allowed limit"]) => {
                ErrorKind::BadClass
            }
            403 | 409 | 413 if mentions(&["quota", "overlimit", "over a limit", "maximum number of"]) => {
                ErrorKind::Exhausted
            }
            // The zone was looked up before, so Nova means that all of its hosts are disabled.
            400 if mentions(&["availability zone is not available"]) => ErrorKind::Exhausted,
            _ if ADDRESS_SHORTAGES.contains(&name.as_str()) => ErrorKind::Exhausted,
            // Keystone does not find an application credential that was deleted.
            400..=404 if service == Service::Keystone && !name.is_empty() => ErrorKind::NotAuthorised,
            401 => ErrorKind::NotAuthorised,
            403 if name.is_empty() || mentions(&["policy", "authorized"]) => ErrorKind::NotAuthorised,
            404 if name.is_empty() && !matches!(service, Service::Keystone | Service::Glance) => ErrorKind::Transient,
            400 | 403 | 404 | 406 | 413 => ErrorKind::BadClass,
            _ => ErrorKind::Transient,
        };
        let message = match (service, status) {
            (Service::Nova, StatusCode::NOT_ACCEPTABLE) => {
                format!("Nova is too old, since microversion {BASE_MICROVERSION} (Queens) is needed: {said}")
            }
            _ => format!("{service:?} answered {status}: {said}").trim_end_matches([':', ' ']).to_owned(),
        };
        Self { kind, message, status: Some(status), name, is_login: false, names_quota: names_quota(&said) }
    }

    /// For a server that Nova accepted and then could not build. Only the text tells why.
    pub fn from_fault(fault: &str) -> Self {
        let shortages =
            ["no valid host", "no fixed ip", "no more ip", "quota", "overlimit", "over a limit", "insufficient"];
        let short = shortages.iter().any(|phrase| fault.to_lowercase().contains(phrase));
        let kind = if short { ErrorKind::Exhausted } else { ErrorKind::BuildFailed };
        Self { names_quota: names_quota(fault), ..Self::new(kind, fault.trim()) }
    }

    /// For a request that is not sent, because the `service` has asked for a long pause.
    pub(super) fn throttled(service: Service) -> Self {
        let message = format!("{service:?} has asked us to wait before the next request");
        Self { status: Some(StatusCode::TOO_MANY_REQUESTS), ..Self::new(ErrorKind::Transient, message) }
    }

    /// Marks this as the failure of a login.
    pub(super) fn during_login(self) -> Self {
        Self { is_login: true, ..self.context("cannot log in") }
    }

    pub fn is_login(&self) -> bool {
        self.is_login
    }

    pub fn cause(&self) -> Cause {
        match self.kind {
            ErrorKind::BadClass | ErrorKind::NotFound => Cause::BadRequest,
            ErrorKind::NotAuthorised if self.is_login || self.has(StatusCode::UNAUTHORIZED) => Cause::Unauthenticated,
            ErrorKind::NotAuthorised => Cause::Forbidden,
            ErrorKind::Exhausted if self.names_quota => Cause::QuotaExceeded,
            ErrorKind::Exhausted => Cause::OutOfCapacity,
            ErrorKind::Transient if self.has(StatusCode::TOO_MANY_REQUESTS) => Cause::RateLimited,
            ErrorKind::Transient if self.has(StatusCode::CONFLICT) => Cause::Conflict,
            ErrorKind::Transient | ErrorKind::BuildFailed => Cause::Unavailable,
        }
    }

    /// Puts a field's name, or what was being done, before the message.
    #[must_use]
    pub fn context(self, context: impl std::fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Puts a class's `field` before the message, if the class is what is wrong.
    #[must_use]
    pub fn in_field(self, field: &str) -> Self {
        if self.kind == ErrorKind::BadClass { self.context(field) } else { self }
    }

    /// Whether the service itself has answered, rather than a proxy in front of it.
    pub fn is_from_service(&self) -> bool {
        !self.name.is_empty()
    }

    /// The service itself, not something in front of it, says that there is no such thing.
    pub fn is_not_found(&self) -> bool {
        self.has(StatusCode::NOT_FOUND) && !["", "HTTPNotFound", "error"].contains(&self.name.as_str())
    }

    pub fn is_conflict(&self) -> bool {
        self.has(StatusCode::CONFLICT) && self.kind != ErrorKind::Exhausted
    }

    pub fn is(&self, name: &str) -> bool {
        self.name == name
    }

    pub fn has(&self, status: StatusCode) -> bool {
        self.status == Some(status)
    }
}

/// The error's name and its message, whichever of the services' shapes it has.
fn read_body(body: &[u8]) -> (String, String) {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let wrapped = json.as_object().into_iter().flatten().find_map(|(key, inner)| {
        Some((inner["type"].as_str().unwrap_or(key).to_owned(), inner["message"].as_str()?.to_owned()))
    });
    wrapped.unwrap_or_else(|| {
        let page = json["message"].as_str().map_or_else(|| String::from_utf8_lossy(body), Into::into);
        let between_tags = page.split('<').map(|part| part.split_once('>').map_or(part, |(_, text)| text));
        let mut text = String::new();
        // Whole words, so that no secret is cut into something that redaction would miss.
        for word in between_tags.flat_map(str::split_whitespace) {
            if text.len() < MAX_ERROR_TEXT_LENGTH {
                text.extend([word, " "]);
            }
        }
        (String::new(), text)
    })
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::new(ErrorKind::BadClass, invalid.to_string())
    }
}

impl From<Failure> for cloud::Error {
    fn from(failure: Failure) -> Self {
        failure.kind.because(failure.message)
    }
}

#[cfg(test)]
mod tests {
    use ErrorKind::{BadClass, Exhausted, NotAuthorised, Transient};
    use Service::{Cinder, Glance, Keystone, Neutron, Nova};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::test_support::{awkward_text, seeded};

    fn reply(service: Service, status: u16, body: &str) -> Failure {
        Failure::from_reply(service, status.try_into().unwrap(), body.as_bytes())
    }

    #[test]
    fn each_refusal_has_its_kind_and_the_clouds_words() {
        for (service, status, name, said, kind) in [
            (Nova, 403, "forbidden", "Quota exceeded for cores: Requested 4", Exhausted),
            (Nova, 403, "forbidden", "Maximum number of ports exceeded", Exhausted),
            (
                Nova,
                403,
                "forbidden",
                "Project 1 is over a limit for [Resource class:VCPU is over limit of 1]",
                Exhausted,
            ),
            (Nova, 403, "forbidden", "Quota exceeded, too many servers in group", Exhausted),
            (Nova, 403, "forbidden", "Maximum number of metadata items exceeds 128", BadClass),
            (Nova, 400, "badRequest", "The requested availability zone is not available", Exhausted),
            (Nova, 406, "computeFault", "Version 2.52 is not supported by the API.", BadClass),
            (Cinder, 413, "overLimit", "Requested volume size 9G is larger than maximum allowed limit 5G.", BadClass),
            (Neutron, 409, "IpAddressGenerationFailureAllSubnets", "No more IP addresses available.", Exhausted),
            (Neutron, 400, "ExternalIpAddressExhausted", "Unable to find any IP address", Exhausted),
            (Nova, 403, "forbidden", "Only volume-backed servers are allowed", BadClass),
            (Nova, 403, "forbidden", "Policy doesn't allow it", NotAuthorised),
            (Nova, 400, "badRequest", "Flavor quota-1 could not be found.", BadClass),
            (Nova, 409, "conflictingRequest", "Instance is locked", Transient),
            (Nova, 401, "error", "requires authentication", NotAuthorised),
            (Nova, 500, "computeFault", "Unexpected API Error", Transient),
            (Cinder, 413, "overLimit", "VolumeLimitExceeded", Exhausted),
            (Neutron, 409, "IpAddressGenerationFailure", "No more IP addresses", Exhausted),
            (Neutron, 404, "NetworkNotFound", "Network x could not be found.", BadClass),
            (Keystone, 404, "error", "Could not find Application Credential", NotAuthorised),
        ] {
            let wrapped = if service == Neutron {
                json!({"NeutronError": {"type": name, "message": said}})
            } else {
                json!({name: {"message": said}})
            };
            let failure = reply(service, status, &wrapped.to_string());
            assert!(failure.kind == kind && failure.message.ends_with(said), "{failure:?}");
        }
    }

    #[test]
    fn a_failed_build_is_a_shortage_only_if_its_fault_says_so() {
        for (fault, kind) in [
            ("No valid host was found. There are not enough hosts available.", Exhausted),
            ("Project 1 is over a limit for [Resource class:VCPU is over limit of 1]", Exhausted),
            ("Build of instance aborted: VolumeSizeExceedsAvailableQuota", Exhausted),
            ("Exceeded maximum number of retries. Exhausted all hosts available", ErrorKind::BuildFailed),
            ("Build of instance aborted: Failed to allocate the network(s), not rescheduling.", ErrorKind::BuildFailed),
        ] {
            assert_eq!(Failure::from_fault(fault).kind, kind, "{fault}");
        }
    }

    #[test]
    fn the_cause_does_not_depend_on_our_own_words() {
        for (status, name, said, cause) in [
            (400, "BadRequest", "Invalid input", Cause::BadRequest),
            (401, "error", "requires authentication", Cause::Unauthenticated),
            (403, "PolicyNotAuthorized", "disallowed by policy", Cause::Forbidden),
            (409, "OverQuota", "Quota exceeded for resources", Cause::QuotaExceeded),
            (409, "IpAddressGenerationFailure", "No more IP addresses", Cause::OutOfCapacity),
            (409, "SubnetInUse", "One or more ports have an IP allocation", Cause::Conflict),
            (429, "error", "Slow down", Cause::RateLimited),
            (503, "error", "Try later", Cause::Unavailable),
        ] {
            let body = json!({"NeutronError": {"type": name, "message": said}}).to_string();
            let failure = reply(Neutron, status, &body).context("cannot log in to quota-1");
            assert_eq!(failure.cause(), cause, "{failure:?}");
        }
        let refused = reply(Keystone, 404, r#"{"error": {"message": "Could not find Application Credential"}}"#);
        assert_eq!(refused.during_login().cause(), Cause::Unauthenticated);
    }

    #[test]
    fn only_the_service_can_say_that_something_is_gone() {
        assert!(reply(Nova, 404, r#"{"itemNotFound": {"message": "gone"}}"#).is_not_found());
        for body in
            ["", "<html><h1>Not Found</h1></html>", r#"{"message": "no route"}"#, r#"{"error": {"message": "no"}}"#]
        {
            assert!(!reply(Nova, 404, body).is_not_found(), "{body}");
        }
        assert_eq!(reply(Nova, 404, "<p>Wrong\n path</p>").message, "Nova answered 404 Not Found: Wrong path");
        assert_eq!([reply(Nova, 404, "").kind, reply(Glance, 404, "").kind], [Transient, BadClass]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_body_gives_its_words(text in awkward_text(), noise: Vec<u8>) {
            let wrapped = json!({"badRequest": {"message": text}}).to_string();
            prop_assert_eq!(read_body(wrapped.as_bytes()), ("badRequest".into(), text.clone()));
            let (_, page) = read_body(format!("<p>{text}</p>").as_bytes());
            prop_assert!(page.split_whitespace().eq(text.split_whitespace()));
            prop_assert!(!read_body(&noise).1.contains('\n'));
        }
    }
}
