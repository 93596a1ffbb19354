//! `karpenter.sh/v1alpha5`: Provisioner and Machine.

mod budget;
mod machine;
pub mod names;
mod parts;
mod provisioner;

pub use budget::budget;
pub use machine::{Machine, MachineSpec, MachineStatus, Requests};
pub use parts::{ClassRef, Operator, Requirement, Taint};
pub use provisioner::{Provisioner, ProvisionerSpec, ProvisionerStatus};
