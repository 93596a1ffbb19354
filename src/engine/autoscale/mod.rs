//! Sizing groups of alike nodes to their pods.
//!
//! [`health`] counts nodes. [`group`] says what a group has coming, and takes back an increase that fails. [`up`]
//! shares pending pods among the groups, and [`down`] chooses the nodes to remove. Shares are in millionths.

pub mod down;
mod expander;
pub mod group;
pub mod health;
mod history;
pub mod pods;
pub mod screen;
mod similarity;
pub mod template;
pub mod up;

use std::time::Duration;

pub use expander::Expander;
pub use history::{Backoff, BackoffPolicy, ErrorInfo, ScalingHistory};
pub use similarity::SimilarityRules;

pub const WHOLE: u64 = 1_000_000;

/// What each group may set for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub utilisation: u64,
    pub gpu_utilisation: u64,
    pub unneeded_time: Duration,
    pub unready_time: Duration,
    pub provision_time: Duration,
    pub startup_time: Duration,
}

fn share(part: i64, whole: i64) -> u64 {
    (i128::from(part.max(0)) * i128::from(WHOLE) / i128::from(whole.max(1))).try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
pub const RULES: Rules = Rules {
    utilisation: WHOLE / 2,
    gpu_utilisation: WHOLE / 4,
    unneeded_time: Duration::from_secs(600),
    unready_time: Duration::from_secs(1200),
    provision_time: Duration::from_secs(900),
    startup_time: Duration::from_secs(900),
};
