//! The cached form of each kind, and the indexes that it is looked up by.

mod budget;
mod capacity_buffer;
mod cluster_api;
mod config_map;
mod crd;
mod daemon_set;
mod extensions;
mod gardener;
mod karpenter;
mod namespace;
mod needs;
mod node;
mod pod;
mod secret;
mod storage;
mod volume;
mod workload;

pub use budget::Budget;
pub use config_map::ConfigMap;
pub use crd::{Crd, WebhookConfiguration};
pub use daemon_set::DaemonSet;
pub use extensions::Description;
pub use namespace::{Namespace, cluster_uid, is_namespace_deleted, namespace};
pub use node::Node;
pub use pod::{Pod, PodClaim, Protection, Verdict};
pub use secret::{Secret, SecretData, Secrets};
pub use storage::{AttachLimits, Claim, CsiDriver, StorageCapacity, StorageClass, Volume};
pub use volume::{Attachment, volume_names};
pub use workload::{Deployment, PodTemplate, ReplicaSet, StatefulSet, Template, Workload};
