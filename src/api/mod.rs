//! What is on the wire: the types of each API group, with their defaults and validation.

pub mod autoscaler;
pub mod capacity_buffer;
pub mod cluster_api;
pub mod condition;
pub mod crds;
mod duration;
pub mod extensions;
pub mod gardener;
pub mod karpenter;
mod kubelet;
pub mod labels;
pub mod manifest;
pub mod names;
pub mod openstack;
mod portion;
#[cfg(test)]
mod properties;
mod quantity;
mod reader;
pub mod removal;
mod resource_list;
pub mod schedules;
pub mod state;

use std::fmt::Debug;

pub use duration::GoDuration;
use engine::Reason;
use engine::lifecycle::Trouble;
pub use gardener::Address;
pub use kubelet::KubeletConfiguration;
pub use portion::IntOrPercent;
pub use quantity::Quantity;
pub use reader::{read, read_strictly};
pub use resource_list::{Quantities, quantities, quantities_with, resources};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The annotation that says which object, as `Kind/name` in the same namespace, another was made for.
pub const MADE_FOR: &str = "machinist/made-for";

/// The highest replica count that is accepted. It is far beyond any cluster, so a higher count is a mistake.
pub const MAX_REPLICA_COUNT: u32 = 100_000;

/// A custom resource that we serve.
pub trait Kind: kube::Resource<DynamicType = ()> + Send + Sync + 'static {
    type Spec: DeserializeOwned + Serialize + Debug + Send + Sync;
    type Status: DeserializeOwned + Serialize + Clone + Debug + Default + PartialEq + Send + Sync;

    /// The field that holds the spec, or `None` where its fields are at the top level.
    const SPEC_FIELD: Option<&'static str> = Some("spec");

    /// The older versions that this type can read and write too, for a CRD that does not serve the type's own.
    const OLDER_VERSIONS: &'static [&'static str] = &[];

    /// Checks what the types cannot. Nothing is assumed of the CRD, which may be someone else's.
    fn validate(_spec: &Self::Spec) -> Result<(), Invalid> {
        Ok(())
    }

    /// Whether the `spec`, which need not be valid, says that another program serves the object.
    fn is_foreign(_spec: &Value) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into() }
    }

    pub fn annotation(key: &str, problem: impl Into<String>) -> Self {
        Self::new(format!("metadata.annotations[{key}]"), problem)
    }
}

impl From<Invalid> for Trouble {
    fn from(invalid: Invalid) -> Self {
        Self::new(Reason::InvalidSpec, invalid.to_string())
    }
}

/// Parses an annotation that users write. An empty one counts as absent, which is how Gardener writes that.
fn read_annotation<T>(
    all: &labels::Labels,
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Invalid> {
    let text = all.get(key).map(|text| text.trim()).filter(|text| !text.is_empty());
    text.map(|text| parse(text).map_err(|problem| Invalid::annotation(key, problem))).transpose()
}

fn check_replicas(replicas: Option<u32>) -> Result<(), Invalid> {
    match replicas {
        Some(count) if count > MAX_REPLICA_COUNT => {
            Err(Invalid::new("spec.replicas", format!("must be at most {MAX_REPLICA_COUNT}")))
        }
        _ => Ok(()),
    }
}

/// To Go, which wrote most of what we read, a null field is an absent one.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let present = fields.into_iter().filter(|(_, field)| !field.is_null());
            present.map(|(key, field)| (key, without_nulls(field))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
