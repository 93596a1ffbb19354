//! `machine.sapcloud.io/v1alpha1`, the API of Gardener's machine-controller-manager.
//!
//! A comment on a field is its description in the CRD, and is written for `kubectl explain`.

mod class;
mod deployment;
mod machine;
pub mod names;
mod node_template;
mod set;
pub mod standalone;
mod status;
mod template;

pub use class::*;
pub use deployment::*;
pub use machine::*;
pub use node_template::*;
pub use set::*;
pub use status::*;
pub use template::*;
