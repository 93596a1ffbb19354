//! `karpenter.sh/v1alpha5`: Provisioner and Machine.

mod disruption;
mod kubelet;
mod machine;
pub mod names;
mod parts;
mod provisioner;

pub use disruption::{Command, Replacement, budget};
pub use kubelet::KubeletConfiguration;
pub use machine::{Inherited, Launch, Machine, MachineSpec, MachineStatus, Requests};
pub use parts::{ClassRef, Operator, Quantities, Requirement, Taint, quantities, resources};
pub use provisioner::{Observed, Provisioner, ProvisionerSpec, ProvisionerStatus};
