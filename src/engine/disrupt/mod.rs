//! Giving nodes back: which may go (`motive`), how many at once (`budget`), which do (`choice`), and the steps of one
//! move (`progress`).

mod budget;
mod choice;
pub mod forecast;
mod motive;
pub mod progress;

pub use budget::{Budget, Window};
pub use choice::{Allowance, Candidate, Choice, Move, Stay, Thrift, choose};
pub use motive::{Facts, Motive, Policy, Standing, Verdict};
