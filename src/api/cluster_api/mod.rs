//! `cluster.x-k8s.io/v1beta1`, the worker kinds of Cluster API.
//!
//! A comment on a field is its description in the CRD, and is written for `kubectl explain`.

mod cluster;
mod deployment;
mod health_check;
mod machine;
pub mod names;
mod reference;
mod set;
mod template;

pub use cluster::Cluster;
pub use deployment::*;
pub use health_check::*;
pub use machine::*;
pub use reference::*;
pub use set::*;
pub use template::*;

pub use super::condition::*;

/// Upstream's successor to the conditions and counts. It is kept as it is found.
type Successor = serde_json::Map<String, serde_json::Value>;

fn same_cluster() -> kube::core::Rule {
    kube::core::Rule::new("self.spec.clusterName == oldSelf.spec.clusterName").message("spec.clusterName cannot change")
}
