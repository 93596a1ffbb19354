//! Reporting how the pools stand: each Provisioner in its own status, and the node groups in one ConfigMap.

mod node_groups;
mod provisioner;

pub use self::node_groups::NodeGroupStatusLoop;
pub use self::provisioner::ProvisionerStatusLoop;
