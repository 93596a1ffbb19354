//! What the Cluster Autoscaler reads and writes: annotations, its priorities, and its status.

mod group;
pub mod names;
mod priorities;
pub mod status;

pub use group::{Sizes, annotated_template, fraction, overridden};
pub use priorities::Priorities;
