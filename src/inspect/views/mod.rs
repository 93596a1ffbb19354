//! Machines, deployments and Provisioners at one moment, with all that a person is shown of them.

mod deployment;
mod machine;
mod provisioner;

pub use self::deployment::{CHANGE_CAUSE, DeploymentView, SetPart};
pub use self::machine::MachineView;
pub use self::provisioner::ProvisionerView;
