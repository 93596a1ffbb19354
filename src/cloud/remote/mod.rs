//! Drivers in other processes, over gRPC.

mod address;
mod client;
mod server;

use std::path::Path;

pub use address::Address;
pub use client::{Remote, channel};
pub use server::{Listener, routes};
use tonic::transport::{Certificate, Identity};
use tonic::{Code, Status};

use super::{Error, ErrorKind};

/// The size in bytes of the largest gRPC response that a client accepts.
pub const MAX_REPLY_BYTES: usize = 32 << 20;

/// The certificates and the key that a client or a server needs for mutual TLS.
#[derive(Clone)]
pub struct Tls {
    /// The CA that must have signed the peer's certificate.
    authority: Certificate,
    identity: Identity,
}

impl Tls {
    pub fn read(authority: &Path, certificate: &Path, key: &Path) -> Result<Self, String> {
        let read =
            |path: &Path| std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()));
        let identity = Identity::from_pem(read(certificate)?, read(key)?);
        Ok(Self { authority: Certificate::from_pem(read(authority)?), identity })
    }
}

/// Returns the innermost error's message. The outer layers say no more than "transport error".
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let kind = match status.code() {
            // A status with a source was made by our own transport, so its code does not come from the driver.
            _ if std::error::Error::source(&status).is_some() => {
                return ErrorKind::Transient.because(format!("unreachable: {}", root_cause(&status)));
            }
            Code::NotFound => ErrorKind::NotFound,
            Code::ResourceExhausted => ErrorKind::Exhausted,
            Code::InvalidArgument => ErrorKind::BadClass,
            Code::Unauthenticated | Code::PermissionDenied => ErrorKind::NotAuthorised,
            _ => ErrorKind::Transient,
        };
        kind.because(if status.message().is_empty() { status.code().description() } else { status.message() })
    }
}

impl From<Error> for Status {
    fn from(Error { kind, message }: Error) -> Self {
        let code = match kind {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::Exhausted => Code::ResourceExhausted,
            ErrorKind::BadClass => Code::InvalidArgument,
            ErrorKind::NotAuthorised => Code::Unauthenticated,
            ErrorKind::Transient | ErrorKind::BuildFailed => Code::Unavailable,
        };
        Self::new(code, message)
    }
}
