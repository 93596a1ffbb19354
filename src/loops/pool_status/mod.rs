//! Reporting how the pools stand: each Provisioner, overlay and buffer in its own status,
//! and the node groups in one ConfigMap.

mod buffers;
mod node_groups;
mod overlays;
mod provisioner;

pub use self::buffers::BufferStatusLoop;
pub use self::node_groups::NodeGroupStatusLoop;
pub use self::overlays::{OverlayStatusLoop, overlay_problems};
pub use self::provisioner::ProvisionerStatusLoop;
