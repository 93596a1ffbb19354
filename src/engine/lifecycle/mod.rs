//! One machine's life, a step at a time.
//!
//! ```text
//! Creating ──> Joining ──> Running
//!     └───────────┴──> Failed            any, once deleted ──> Draining ──> Deleting ──> gone
//! ```

pub mod node;
mod note;
mod progress;
mod step;

pub use note::{Cause, Note, Trouble};
pub use progress::{Progress, Stage};
pub use step::{Guardian, MachineView, NodeView, Step, VmView, next};
