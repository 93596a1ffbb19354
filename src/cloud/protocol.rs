//! The messages of the driver protocol, which built-in drivers use too.

use std::fmt;

pub use generated::*;

#[allow(clippy::all, clippy::pedantic, reason = "generated code")]
mod generated {
    tonic::include_proto!("machinist.driver.v1");
}

impl fmt::Debug for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Class").field("namespace", &self.namespace).field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for CreateRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CreateRequest").field("class", &self.class).field("owner", &self.owner).finish_non_exhaustive()
    }
}

impl AddressType {
    /// As a Node's status spells it.
    pub fn kubernetes_name(self) -> Option<&'static str> {
        match self {
            Self::Unspecified => None,
            Self::InternalIp => Some("InternalIP"),
            Self::ExternalIp => Some("ExternalIP"),
            Self::InternalDns => Some("InternalDNS"),
            Self::ExternalDns => Some("ExternalDNS"),
        }
    }
}
