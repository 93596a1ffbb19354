//! Tests against a real Keystone, Nova, Neutron, Glance and Cinder. They need Debian 12:
//! `cargo test --test e2e -- --ignored openstack::`.

mod bad_input;
mod classes;
mod clouds;
mod crashes;
mod driver;
mod field_failures;
mod infrastructure;
mod init;
mod journey;
mod node_class;
mod ownership;
mod provisioner;
mod quota;
mod take_over;
