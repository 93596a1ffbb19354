//! How a Provisioner gives nodes back.
//!
//! `reason` and [`drift`] say which nodes may go, `budget` and [`spending`] how many at once, and `choice` which do. A
//! command removes some nodes and launches their replacements, and [`progress`] gives its next step.

pub mod balanced;
mod budget;
mod candidate;
mod choice;
pub mod drift;
mod end_state;
pub mod forecast;
mod lifetime;
mod places;
pub mod progress;
mod reason;
mod spelling;
pub mod spending;
#[cfg(test)]
mod tests;

pub use budget::{Budget, NodeLimit, Window};
pub use candidate::{Allowance, Candidate, Hindrance, MinSavings, PerReason, Timing};
pub use choice::{Choice, Command, Situation, Stay, choose};
pub use lifetime::Lifetime;
pub use reason::{DisruptionReason, Eligibility, Facts, Policy};
pub use spelling::Spelling;
