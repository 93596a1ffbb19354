//! The permissions that the manager needs. The Helm chart grants them, and a test checks that the two agree.

use super::Rule;
use crate::api::capacity_buffer;
use crate::api::cluster_api::names::GROUP as CLUSTER;
use crate::api::crds::Api;
use crate::api::extensions::names::GROUP as EXTENSIONS;
use crate::api::gardener::names::GROUP;
use crate::api::karpenter::names::{GROUP as KARPENTER, NODE_CLASS_GROUP};
use crate::cluster::Key;

const SECRETS: Rule = Rule::new("", "secrets", "get list watch patch");

/// The permissions needed in each served namespace, whichever APIs are enabled.
const SERVED: [Rule; 5] = [
    Rule::new(GROUP, "machineclasses", "get list watch patch"),
    Rule::new(GROUP, "machinedeployments", "get list watch patch"),
    Rule::new(GROUP, "machines", "get list watch patch"),
    Rule::new("", "events", "create"),
    SECRETS,
];

const GARDENER: [Rule; 5] = [
    Rule::new(GROUP, "machinesets", "get list watch create patch delete"),
    Rule::new(GROUP, "machines", "create delete"),
    Rule::new(GROUP, "machinedeployments/status", "patch"),
    Rule::new(GROUP, "machinesets/status", "patch"),
    Rule::new(GROUP, "machines/status", "patch"),
];

const CLUSTER_API: [Rule; 14] = [
    Rule::new(CLUSTER, "clusters", "get list watch patch"),
    Rule::new(CLUSTER, "machinedrainrules", "list watch"),
    Rule::new(CLUSTER, "machinedeployments", "get list watch patch delete"),
    Rule::new(CLUSTER, "machinehealthchecks", "get list watch patch"),
    Rule::new(CLUSTER, "machinesets", "get list watch create patch delete"),
    Rule::new(CLUSTER, "machines", "get list watch create patch delete"),
    Rule::new(CLUSTER, "clusters/status", "patch"),
    Rule::new(CLUSTER, "machinedeployments/status", "patch"),
    Rule::new(CLUSTER, "machinehealthchecks/status", "patch"),
    Rule::new(CLUSTER, "machinesets/status", "patch"),
    Rule::new(CLUSTER, "machines/status", "patch"),
    Rule::new(GROUP, "machinetemplates", "get list watch"),
    Rule::new(GROUP, "machinetemplates/status", "patch"),
    Rule::new("", "secrets", "create"),
];

/// The permissions to see whether Cluster API's own core is installed, and which fields its CRDs have.
const CLUSTER_API_GLOBAL: [Rule; 3] = [
    Rule { name: Some("machines.cluster.x-k8s.io"), ..WATCH_CRD },
    Rule { name: Some("clusters.cluster.x-k8s.io"), ..WATCH_CRD },
    Rule::new("admissionregistration.k8s.io", "validatingwebhookconfigurations", "list watch"),
];
const WATCH_CRD: Rule = Rule::new("apiextensions.k8s.io", "customresourcedefinitions", "list watch");

const OPENSTACK: [Rule; 9] = [
    Rule::new(EXTENSIONS, "infrastructures", "get list watch patch"),
    Rule::new(EXTENSIONS, "controlplanes", "get list watch patch"),
    Rule::new(EXTENSIONS, "workers", "get list watch patch"),
    Rule::new(EXTENSIONS, "infrastructures/status", "patch"),
    Rule::new(EXTENSIONS, "controlplanes/status", "patch"),
    Rule::new(EXTENSIONS, "workers/status", "patch"),
    Rule::new(GROUP, "machineclasses", "create delete"),
    Rule::new(GROUP, "machinedeployments", "create delete"),
    Rule::new("", "secrets", "create delete"),
];

/// The permission to create the MachineClass for a Provisioner's inline provider.
const PROVISIONER: [Rule; 1] = [Rule::new(GROUP, "machineclasses", "create")];

/// Events about cluster-scoped objects go into the namespace `default`.
const GLOBAL_EVENTS: Rule = Rule::new("", "events", "create").within(Some("default"));

const PROVISIONER_GLOBAL: [Rule; 5] = [
    Rule::new(KARPENTER, "provisioners", "get list watch patch"),
    Rule::new(KARPENTER, "machines", "get list watch create patch delete"),
    Rule::new(KARPENTER, "provisioners/status", "patch"),
    Rule::new(KARPENTER, "machines/status", "patch"),
    GLOBAL_EVENTS,
];

const NODE_POOL_GLOBAL: [Rule; 9] = [
    Rule::new(KARPENTER, "nodepools", "get list watch patch"),
    Rule::new(KARPENTER, "nodeclaims", "get list watch create patch delete"),
    Rule::new(KARPENTER, "nodeoverlays", "get list watch"),
    Rule::new(NODE_CLASS_GROUP, "nodeclasses", "get list watch patch"),
    Rule::new(KARPENTER, "nodepools/status", "patch"),
    Rule::new(KARPENTER, "nodeclaims/status", "patch"),
    Rule::new(KARPENTER, "nodeoverlays/status", "patch"),
    Rule::new(NODE_CLASS_GROUP, "nodeclasses/status", "patch"),
    GLOBAL_EVENTS,
];

/// The permissions needed in the target cluster to plan for its pods.
pub const SCHEDULING: [Rule; 7] = [
    Rule::new("", "pods", "patch"),
    Rule::new("", "events", "create"),
    Rule::new("", "namespaces", "list watch"),
    Rule::new("", "persistentvolumeclaims", "list watch"),
    Rule::new("apps", "daemonsets", "list watch"),
    Rule::new("storage.k8s.io", "storageclasses", "list watch"),
    Rule::new("storage.k8s.io", "csinodes", "list watch"),
];

/// The further permissions in the target cluster that make drains and plans exact. Without one, the manager takes that
/// kind to have no objects.
pub const PLACEMENT: [Rule; 5] = [
    Rule::new("apps", "deployments", "list watch"),
    Rule::new("apps", "replicasets", "list watch"),
    Rule::new("apps", "statefulsets", "list watch"),
    Rule::new("storage.k8s.io", "csidrivers", "list watch"),
    Rule::new("storage.k8s.io", "csistoragecapacities", "list watch"),
];

/// The further permission in the target cluster to start a pod's successor first. Without it, the pod is evicted first.
pub const SUCCESSOR_FIRST: [Rule; 1] = [Rule::new("", "pods", "patch")];

/// The further permissions in the target cluster that CapacityBuffers need. Without one, no headroom is kept.
pub const BUFFERS: [Rule; 3] = [
    Rule::new(capacity_buffer::GROUP, "capacitybuffers", "get list watch"),
    Rule::new(capacity_buffer::GROUP, "capacitybuffers/status", "patch"),
    Rule::new("", "podtemplates", "list watch"),
];

/// The further permissions in the target cluster that a NodeClass with `join.kubeadm` needs. Without one, that class is
/// not Ready.
pub const KUBEADM_JOIN: [Rule; 2] = [
    Rule { name: Some("cluster-info"), ..Rule::new("", "configmaps", "get").within(Some("kube-public")) },
    Rule {
        name: Some("cloud-controller-manager"),
        ..Rule::new("coordination.k8s.io", "leases", "get").within(Some("kube-system"))
    },
];

/// Returns the permissions that the autoscaler needs in the target cluster. It reserves no node for a pod.
pub fn autoscaler(status: &Key) -> Vec<Rule<'_>> {
    let maps = |verbs| Rule::new("", "configmaps", verbs).within(Some(&status.namespace));
    let own = [maps("list watch create"), Rule { name: Some(&status.name), ..maps("get patch") }];
    SCHEDULING.into_iter().filter(|rule| rule.resource != "pods").chain(own).collect()
}

/// The permissions needed in the target cluster to set up, drain and delete Nodes.
pub const TARGET: [Rule; 9] = [
    Rule::new("", "nodes", "get list watch patch delete"),
    Rule::new("", "nodes/status", "patch"),
    Rule::new("", "pods", "get list watch delete"),
    Rule::new("", "pods/eviction", "create"),
    Rule::new("", "persistentvolumeclaims", "get"),
    Rule::new("", "persistentvolumes", "get list watch"),
    Rule::new("policy", "poddisruptionbudgets", "list watch"),
    Rule::new("storage.k8s.io", "volumeattachments", "get list watch delete"),
    Rule::new("", "secrets", "get create delete").within(Some("kube-system")),
];

/// Returns the permissions needed in the control cluster. Empty `namespaces` means that all namespaces are served.
pub fn control<'a>(
    apis: &[Api],
    namespaces: &'a [String],
    secret_namespaces: &'a [String],
    leases: &'a [Key],
) -> Vec<Rule<'a>> {
    let served: Vec<Option<&str>> = if namespaces.is_empty() {
        vec![None]
    } else {
        namespaces.iter().map(|namespace| Some(namespace.as_str())).collect()
    };
    let of_api = |api: &Api| match api {
        Api::Gardener => &GARDENER[..],
        Api::ClusterApi => &CLUSTER_API,
        Api::Extensions => &OPENSTACK,
        Api::Provisioner => &PROVISIONER,
        Api::NodePool => &[],
    };
    let each = Api::ALL.iter().filter(|api| apis.contains(api)).flat_map(of_api);
    let each: Vec<&Rule> = SERVED.iter().chain(each).collect();
    let mut rules: Vec<Rule> =
        served.into_iter().flat_map(|namespace| each.iter().map(move |rule| rule.within(namespace))).collect();
    if apis.contains(&Api::Extensions) {
        rules.push(Rule::new(EXTENSIONS, "clusters", "list watch"));
    }
    if apis.contains(&Api::ClusterApi) {
        rules.extend(CLUSTER_API_GLOBAL);
    }
    if apis.contains(&Api::Provisioner) {
        rules.extend(PROVISIONER_GLOBAL);
    }
    if apis.contains(&Api::NodePool) {
        rules.extend(NODE_POOL_GLOBAL);
    }
    rules.extend(secret_namespaces.iter().map(|namespace| SECRETS.within(Some(namespace))));
    for (index, lease) in leases.iter().enumerate() {
        let may = |verbs| Rule::new("coordination.k8s.io", "leases", verbs).within(Some(&lease.namespace));
        if index == 0 {
            rules.push(may("create"));
        }
        rules.push(Rule { name: Some(&lease.name), ..may("get update") });
    }
    rules
}
