//! The `machinist` binary against real control planes. Each test has one of its own.
#![allow(clippy::needless_pass_by_value, reason = "callers write `json!(..)` in place")]

mod admission;
mod api;
mod autoscaler;
mod chart;
mod class_edits;
mod cli;
mod cluster_api;
mod drain;
mod drivers;
mod extensions;
mod faults;
mod field_failures;
mod formats;
mod gitops;
mod harness;
mod health;
mod in_place;
mod inspect;
mod leadership;
mod machines;
mod monitoring;
mod openstack;
mod orphans;
mod preserve;
mod provisioner;
mod real_node;
mod release;
mod rollouts;
mod scaler;
mod sets;
mod sim;
mod take_over;
mod two_clusters;
mod upstream;
mod with_tools;
