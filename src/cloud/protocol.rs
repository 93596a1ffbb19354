//! The messages of the driver protocol, which built-in drivers use too.

use std::collections::BTreeSet;
use std::fmt;

pub use generated::*;

use crate::api::gardener;
use crate::cluster::Key;

#[allow(clippy::all, clippy::pedantic, reason = "generated code")]
mod generated {
    tonic::include_proto!("machinist.driver.v1");
}

pub const ON_DEMAND: &str = "on-demand";
/// An ID is stored in annotations and statuses, so a longer one is taken for none.
const MAX_ID_LENGTH: usize = 512;

/// Returns an ID that a driver may have left out.
pub fn optional_id(id: &str) -> Option<String> {
    (1..=MAX_ID_LENGTH).contains(&id.len()).then(|| id.into())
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

/// The kind that owner marks stand for when they name no kind.
const UNMARKED_KIND: &str = "Machine";

impl Owner {
    /// Returns the owner marks of the object with this `kind` and `key`. The marks of a Machine leave the kind empty.
    pub fn new(installation: &str, api_group: &str, kind: &str, key: &Key) -> Self {
        Self {
            installation: installation.into(),
            api_group: api_group.into(),
            kind: if kind == UNMARKED_KIND { String::new() } else { kind.into() },
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
        }
    }

    /// Returns the kind of the machine that owns a VM with these marks.
    pub fn machine_kind(&self) -> &str {
        if self.kind.is_empty() { UNMARKED_KIND } else { &self.kind }
    }

    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

impl Vm {
    /// Returns the VM's addresses as a Machine's status lists them, including the host name that its Node registers
    /// under.
    pub fn node_addresses(&self) -> Vec<gardener::Address> {
        let given = self.addresses.iter().filter_map(|entry| Some((entry.r#type().kubernetes_name()?, &entry.address)));
        let all =
            given.chain([(gardener::Address::HOSTNAME, &self.node_name)]).filter(|(_, address)| !address.is_empty());
        let all = all.map(|(kind, address)| gardener::Address { r#type: kind.into(), address: address.clone() });
        all.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl AddressType {
    /// Returns the name that a Node's status uses for this address type.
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
