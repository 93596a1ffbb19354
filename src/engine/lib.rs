//! Every decision, as pure functions: small views in, a plan with its reasons out.
//!
//! Nothing here does I/O, reads a clock or knows which API asked.
#![forbid(clippy::disallowed_methods, clippy::disallowed_types)]
#![cfg_attr(not(test), forbid(clippy::print_stdout, clippy::print_stderr))]

pub mod autoscale;
pub mod batch;
pub mod buffer;
pub mod calendar;
pub mod cluster;
pub mod disrupt;
pub mod drain;
pub mod extension;
pub mod heal;
pub mod health_check;
pub mod keep;
pub mod lessons;
pub mod lifecycle;
#[cfg(test)]
mod model;
pub mod orphans;
pub mod pacing;
mod reason;
#[cfg(test)]
mod removal_properties;
pub mod reservation;
pub mod rollout;
pub mod schedule;
pub mod static_pool;
pub mod successor_first;
pub mod time;
pub mod unavailable_offerings;
pub mod worker_pool;

pub use reason::{Explanation, Reason};

pub fn count(items: impl Iterator) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}
