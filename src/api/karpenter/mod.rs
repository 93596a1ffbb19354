//! Karpenter's kinds: Provisioner and Machine of `karpenter.sh/v1alpha5` here, and today's in [`v1`].

mod budget;
pub mod inline_class;
mod machine;
pub mod names;
mod parts;
mod provisioner;
pub mod v1;

pub use budget::budget;
pub use machine::{Machine, MachineSpec, MachineStatus, Requests};
pub use parts::{ClassRef, Operator, Requirement, Taint};
pub use provisioner::{Provisioner, ProvisionerSpec, ProvisionerStatus};
