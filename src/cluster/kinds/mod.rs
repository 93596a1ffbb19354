//! What is kept of each kind, and what it is looked up by.

mod cluster_api;
mod extensions;
mod gardener;
mod namespace;
mod node;
mod pod;
mod secret;
mod volume;

pub use extensions::Description;
pub use namespace::namespace;
pub use node::{Node, is_measured};
pub use pod::{Budget, Pod};
pub use secret::{Secret, SecretData, Secrets};
pub use volume::{Attachment, volume_names};
