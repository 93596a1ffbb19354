//! Every decision, as pure functions: small views in, a plan with its reasons out.
//!
//! Nothing here does I/O, reads a clock or knows which API asked.

pub mod autoscale;
pub mod batch;
pub mod disrupt;
pub mod drain;
pub mod heal;
pub mod health_check;
pub mod lifecycle;
pub mod pool;
pub mod reservation;
pub mod rollout;
pub mod schedule;
pub mod sweep;
pub mod time;
