//! How a Provisioner gives nodes back.
//!
//! `reason` and [`drift`] say which nodes may go, `budget` and [`spending`] how many at once, and `choice` which do. A
//! command removes some nodes and launches their replacements, and [`progress`] gives its next step.

mod budget;
mod choice;
pub mod drift;
pub mod forecast;
pub mod progress;
mod reason;
pub mod spending;

pub use budget::{Budget, Window};
pub use choice::{Allowance, Candidate, Choice, Command, MinSavings, Stay, choose};
pub use reason::{Blockage, DisruptionReason, Eligibility, Facts, Policy};
