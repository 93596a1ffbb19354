//! Every decision, as pure functions: small views in, a plan with its reasons out.
//!
//! Nothing here does I/O, reads a clock or knows which API asked.

pub(crate) mod autoscale;
pub(crate) mod batch;
pub mod disrupt;
pub(crate) mod drain;
pub(crate) mod heal;
pub(crate) mod health_check;
pub(crate) mod lifecycle;
#[cfg(test)]
mod model;
pub(crate) mod pool;
pub(crate) mod reservation;
pub mod rollout;
pub mod schedule;
pub(crate) mod setback;
pub(crate) mod sweep;
pub(crate) mod time;

pub fn count(items: impl Iterator) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}
