//! `cluster.x-k8s.io`, the core kinds of Cluster API.
//!
//! Each type has the fields of both v1beta2 and v1beta1, so that our CRDs serve both with no conversion webhook. Where
//! the two spell one setting differently, a method reads either spelling, and v1beta2's wins.
//!
//! A comment on a field is its description in the CRD, and is written for `kubectl explain`.

mod cluster;
pub(super) mod crds;
mod deployment;
mod drain_rule;
mod health_check;
mod machine;
mod machine_status;
pub mod names;
pub mod node_class;
mod reference;
mod schema;
mod set;
mod taint;
mod template;

pub use cluster::*;
pub use deployment::*;
pub use drain_rule::*;
pub use health_check::*;
pub use machine::*;
pub use machine_status::*;
pub use reference::*;
pub use schema::CrdSchema;
pub use set::*;
pub use taint::*;
pub use template::*;

pub use super::condition::*;

/// The version that is spoken where a CRD does not serve v1beta2.
pub(super) const OLDER_VERSIONS: &[&str] = &["v1beta1"];

const VERSION_PATTERN: &str = r"^v?(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)([-0-9a-zA-Z_\.+]*)?$";

/// A part of a spec or a status whose fields we do not read.
type Unread = serde_json::Map<String, serde_json::Value>;

fn unread_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

fn same_cluster() -> kube::core::Rule {
    kube::core::Rule::new("self.spec.clusterName == oldSelf.spec.clusterName").message("spec.clusterName cannot change")
}

/// Returns a CEL rule that refuses a setting in both versions' spellings, since the `older` one would have no effect. A
/// field that has v1beta1's `default` is let through, as the user may never have written it.
fn one_spelling(older: &str, default: Option<&str>, newer: &str) -> serde_json::Value {
    let optional = |path: &str| format!("self.?{}", path.replace('.', ".?"));
    let is_unset = match default {
        Some(default) => format!("{}.orValue({default}) == {default}", optional(older)),
        None => format!("!{}.hasValue()", optional(older)),
    };
    serde_json::json!({
        "rule": format!("!{}.hasValue() || {is_unset}", optional(newer)),
        "message": format!("{newer} takes the place of v1beta1's {older}: remove one of them"),
    })
}

fn seconds(count: u32) -> std::time::Duration {
    std::time::Duration::from_secs(count.into())
}

fn with_leading_v(version: &str) -> String {
    format!("v{}", version.strip_prefix('v').unwrap_or(version))
}
