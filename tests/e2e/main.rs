//! The `machinist` binary against real control planes. Each test has one of its own.
#![allow(clippy::needless_pass_by_value, reason = "callers write `json!(..)` in place")]

mod api;
mod chart;
mod cli;
mod drain;
mod drivers;
mod extensions;
mod field_failures;
mod gitops;
mod harness;
mod health;
mod leadership;
mod machines;
mod monitoring;
mod openstack;
mod real_node;
mod rollouts;
mod sets;
mod sim;
mod two_clusters;
mod upstream;
mod with_tools;
