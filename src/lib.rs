//! The inside of machinist, for its own binary, tests and benchmarks. It is no API, and changes without notice.
//!
//! Imports point down this list, never up: `cli`, `sandbox`, `controllers`, `cloud`, `cluster`, `api`, `engine`.
#![doc(hidden)]

pub mod api;
pub mod cli;
pub mod cloud;
pub mod cluster;
pub mod controllers;
pub mod engine;
pub mod sandbox;
