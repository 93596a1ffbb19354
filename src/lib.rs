//! What the binary, the end-to-end tests and the benchmarks share. It is no API, and changes without notice.
//!
//! Imports point down this list, never up: `sandbox`, `cloud`, `cluster`, `api`, and the crate `engine`.
#![doc(hidden)]

pub mod api;
pub mod cloud;
pub mod cluster;
pub mod sandbox;
#[cfg(test)]
mod test_support;
