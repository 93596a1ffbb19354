//! Finalizers, labels and annotations, spelled as other programs expect them.

pub const GROUP: &str = "cluster.x-k8s.io";

pub const CLUSTER_FINALIZER: &str = "cluster.cluster.x-k8s.io";
pub const DEPLOYMENT_FINALIZER: &str = "cluster.x-k8s.io/machinedeployment";
pub const SET_FINALIZER: &str = "cluster.x-k8s.io/machineset";
pub const MACHINE_FINALIZER: &str = "machine.cluster.x-k8s.io";

// On any object.
pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
pub const TEMPLATE_HASH: &str = "machine-template-hash";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const PROPAGATED: &str = "machinist/propagated";

// On deployments and sets.
pub const REVISION: &str = "machinedeployment.clusters.x-k8s.io/revision";
pub const REVISION_HISTORY: &str = "machinedeployment.clusters.x-k8s.io/revision-history";
pub const DESIRED_REPLICAS: &str = "machinedeployment.clusters.x-k8s.io/desired-replicas";
pub const MAX_REPLICAS: &str = "machinedeployment.clusters.x-k8s.io/max-replicas";
pub const DISABLE_CREATE: &str = "cluster.x-k8s.io/disable-machine-create";
/// These two stand for the fields of v1beta1 that v1beta2 has dropped.
pub const PROGRESS_DEADLINE: &str = "machinist/progress-deadline";
pub const HISTORY_LIMIT: &str = "machinist/revision-history-limit";

// On Machines.
pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
pub const DELETE_MACHINE: &str = "cluster.x-k8s.io/delete-machine";
pub const REMEDIATE: &str = "cluster.x-k8s.io/remediate-machine";
pub const SKIP_REMEDIATION: &str = "cluster.x-k8s.io/skip-remediation";
pub const EXCLUDE_DRAIN: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
pub const EXCLUDE_VOLUMES: &str = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";
pub const PRE_DRAIN_HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io";
pub const PRE_TERMINATE_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io";
/// Upstream records the steps of an update in place in annotations with this prefix.
pub const IN_PLACE_UPDATE: &str = "in-place-updates.internal.cluster.x-k8s.io/";
/// On a NodeClaim's Machine: the installation that made it.
pub const INSTALLATION: &str = "machinist/installation";

// On a provider's objects and CRDs.
pub const CLONED_FROM_NAME: &str = "cluster.x-k8s.io/cloned-from-name";
pub const CLONED_FROM_KIND: &str = "cluster.x-k8s.io/cloned-from-groupkind";
/// The labels by which a CRD names its versions for each contract, the newest contract first.
pub const CONTRACTS: [&str; 2] = ["cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/v1beta1"];

/// The label selector that finds the webhook configurations of upstream's core.
pub const CORE_PROVIDER: &str = "cluster.x-k8s.io/provider=cluster-api";

// On Nodes and pods.
pub const CLUSTER_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";
pub const MACHINE: &str = "cluster.x-k8s.io/machine";
pub const OWNER_KIND: &str = "cluster.x-k8s.io/owner-kind";
pub const OWNER_NAME: &str = "cluster.x-k8s.io/owner-name";
pub const LABELS_FROM_MACHINE: &str = "cluster.x-k8s.io/labels-from-machine";
pub const ANNOTATIONS_FROM_MACHINE: &str = "cluster.x-k8s.io/annotations-from-machine";
pub const TAINTS_FROM_MACHINE: &str = "cluster.x-k8s.io/taints-from-machine";
pub const INTERRUPTIBLE: &str = "cluster.x-k8s.io/interruptible";
pub const UNINITIALIZED: &str = "node.cluster.x-k8s.io/uninitialized";
pub const OUTDATED: &str = "node.cluster.x-k8s.io/outdated-revision";
pub const DRAIN: &str = "cluster.x-k8s.io/drain";

/// Whether an annotation is copied from a deployment to its current set.
pub fn is_inherited(annotation: &str) -> bool {
    let own = [REVISION, REVISION_HISTORY, DESIRED_REPLICAS, MAX_REPLICAS, PAUSED, "cluster.x-k8s.io/conversion-data"];
    !own.contains(&annotation) && !crate::api::names::is_own(annotation)
}

fn is_within(key: &str, domain: &str) -> bool {
    let prefix = key.split('/').next().unwrap_or_default();
    prefix.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

pub fn is_node_annotation(key: &str) -> bool {
    is_within(key, "node.cluster.x-k8s.io")
}

pub fn is_node_label(key: &str) -> bool {
    key.starts_with("node-role.kubernetes.io/")
        || is_within(key, "node-restriction.kubernetes.io")
        || is_node_annotation(key)
}

/// A name as the value of a label. One that is too long is hashed as upstream hashes it, with FNV-1a.
pub fn label_value(name: &str) -> String {
    use base64::Engine;
    if crate::api::labels::is_value(name) {
        return name.into();
    }
    let hash = name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("hash_{}_z", base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(hash.to_be_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_domains_reach_a_node() {
        for (key, label, annotation) in [
            ("node-role.kubernetes.io/worker", true, false),
            ("a.node-role.kubernetes.io/worker", false, false),
            ("a.node-restriction.kubernetes.io/b", true, false),
            ("node.cluster.x-k8s.io/b", true, true),
            ("anode.cluster.x-k8s.io/b", false, false),
            ("a.com/node.cluster.x-k8s.io", false, false),
        ] {
            assert_eq!((is_node_label(key), is_node_annotation(key)), (label, annotation), "{key}");
        }
    }
}
