//! Giving nodes back: which may go (`motive`), how many at once (`budget`), which do (`choice`), and the steps of one
//! move (`progress`).

mod budget;
mod choice;
pub(crate) mod forecast;
mod motive;
pub(crate) mod progress;

pub use budget::{Budget, Window};
pub use choice::{Allowance, Candidate, Choice, Move, Stay, Thrift, choose};
pub use motive::{Facts, Motive, Policy, Standing};
