//! Giving nodes back: which may go (`motive`), how many at once (`budget`), which do (`choice`), and the steps of one
//! move (`progress`).

mod budget;
mod choice;
pub mod forecast;
pub mod progress;
mod reason;

pub use budget::{Budget, Window};
pub use choice::{Allowance, Candidate, Choice, Command, MinSavings, Stay, choose};
pub use reason::{DisruptionReason, Eligibility, Facts, Policy, Verdict};
