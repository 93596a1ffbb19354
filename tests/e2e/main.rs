//! The `machinist` binary against real control planes. Each test has one of its own.

mod api;
mod cli;
mod drain;
mod drivers;
mod field_failures;
mod harness;
mod machines;
mod rollouts;
mod sets;
mod sim;
mod upstream;
