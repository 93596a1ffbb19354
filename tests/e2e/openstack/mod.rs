//! Tests against a real Keystone, Nova, Neutron, Glance and Cinder. They need Debian 12:
//! `cargo test --test e2e -- --ignored openstack::`.

mod bad_input;
mod classes;
mod driver;
mod field_failures;
mod infrastructure;
mod journey;
mod ownership;
mod provisioner;
mod take_over;
