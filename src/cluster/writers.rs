//! What an object's `managedFields` say about the clients that have written it.

use engine::rollout::omitted::Apply;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::api::ObjectMeta;
use serde_json::Value;

pub(super) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Clone, Copy, Debug)]
pub struct Writers {
    /// Whether this manager is the object's only field manager.
    pub is_only_ours: bool,
    pub last_apply: Option<Apply>,
    /// When a controller of Cluster API last changed the status.
    pub cluster_api_status: Option<Timestamp>,
}

fn manager(entry: &ManagedFieldsEntry) -> &str {
    entry.manager.as_deref().unwrap_or_default()
}

fn time(entry: &ManagedFieldsEntry) -> Option<Timestamp> {
    entry.time.as_ref().map(|time| time.0)
}

fn is_server_side(entry: &ManagedFieldsEntry) -> bool {
    entry.operation.as_deref() == Some("Apply")
}

fn is_client_side(entry: &ManagedFieldsEntry) -> bool {
    let annotations = entry.fields_v1.as_ref().map(|fields| &fields.0["f:metadata"]["f:annotations"]);
    annotations.is_some_and(|owned| owned.get(format!("f:{LAST_APPLIED}")).is_some())
}

impl Writers {
    pub(super) fn of(metadata: &ObjectMeta) -> Self {
        let entries = || metadata.managed_fields.iter().flatten();
        let is_ours = |entry| manager(entry) == env!("CARGO_PKG_NAME") && !is_server_side(entry);
        // Cluster API's binary is named `manager`, and it applies under field managers such as `capi-machineset`.
        let is_cluster_api = |entry: &&ManagedFieldsEntry| {
            entry.subresource.as_deref() == Some("status")
                && (manager(entry) == "manager"
                    || ["capi-", "cluster-api"].iter().any(|start| manager(entry).starts_with(start)))
        };
        Self {
            is_only_ours: metadata.managed_fields.is_some() && entries().all(is_ours),
            last_apply: last_apply(metadata),
            cluster_api_status: entries().filter(is_cluster_api).filter_map(time).max(),
        }
    }
}

fn last_apply(metadata: &ObjectMeta) -> Option<Apply> {
    let entries = || metadata.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
    let applies = entries().filter(|entry| is_server_side(entry) || is_client_side(entry));
    let record = metadata.annotations.as_ref().and_then(|annotations| annotations.get(LAST_APPLIED));
    let has_replicas = |record: &String| {
        serde_json::from_str::<Value>(record).is_ok_and(|record| record["spec"]["replicas"].is_number())
    };
    match applies.max_by_key(|entry| (time(entry), is_server_side(entry))) {
        Some(entry) if is_server_side(entry) => Some(Apply::Dated(time(entry))),
        _ if record.is_some_and(has_replicas) => Some(Apply::WithReplicas),
        entry if record.is_some() => Some(Apply::Dated(entry.and_then(time))),
        _ => entries().any(writes_manifests).then_some(Apply::Untraceable),
    }
}

/// Whether the field manager is a tool that writes whole manifests, possibly without a trace: `kubectl replace` drops
/// the record of an earlier apply, and leaves no entry if it only removes fields.
fn writes_manifests(entry: &ManagedFieldsEntry) -> bool {
    let kubectl = ["kubectl-client-side-apply", "kubectl-create", "kubectl-replace"];
    let name = manager(entry).to_lowercase();
    kubectl.contains(&&*name) || ["helm", "argocd", "terraform", "pulumi"].iter().any(|tool| name.contains(tool))
}
