//! One machine's life, a step at a time.
//!
//! ```text
//! Creating ──> Joining ──> Running <──> Unhealthy
//!     └───────────┴──> Failed <────────────┘
//!
//! Running ──> Vacating ──> Updating ──> Updated ──> Running
//!                             └──> UpdateFailed ──> Updated or Failed
//!
//! any, once deleted ──> Draining ──> Deleting ──> gone
//! ```

pub mod deletion;
mod health;
pub mod launch;
pub mod node;
mod note;
pub mod preserve;
mod progress;
mod step;
pub mod update;

pub use deletion::{Cascade, DeletionGuard};
pub use health::{Health, UnhealthyReason};
pub use note::{Note, Trouble};
pub use progress::{Progress, Stage};
#[cfg(test)]
pub(crate) use step::tests;
pub use step::{MachineView, NodeView, Step, VmView, WATCH_FALLBACK, next};
