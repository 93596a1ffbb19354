use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::api::Kind;
use crate::api::labels::{Labels, Selector};

/// Which pods are treated how, on which Machines.
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "cluster.x-k8s.io",
    version = "v1beta2",
    kind = "MachineDrainRule",
    namespaced,
    category = "cluster-api"
)]
#[kube(
    doc = "A MachineDrainRule says how a drain treats some pods. Of the rules that match a pod, the first by name wins."
)]
#[kube(printcolumn(name = "Behavior", type_ = "string", json_path = ".spec.drain.behavior"))]
#[kube(printcolumn(name = "Order", type_ = "string", json_path = ".spec.drain.order"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct DrainRuleSpec {
    /// What a drain does with the pods.
    pub drain: DrainConfig,
    /// The Machines, in this namespace, that the rule is for. Any entry will do, and without a list it is for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub machines: Vec<MachineSelector>,
    /// The pods that the rule is for. Any entry will do, and without a list it is for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub pods: Vec<PodSelector>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.order) || self.behavior == 'Drain'", "message": "only the behavior Drain has an order"},
]))]
pub struct DrainConfig {
    /// Drain evicts the pods, Skip leaves them to end with the VM, and WaitCompleted waits until they have finished.
    pub behavior: DrainBehavior,
    /// The pods of one order must be gone before those of a higher one are evicted. Other pods have 0.
    pub order: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum DrainBehavior {
    Drain,
    Skip,
    WaitCompleted,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineSelector {
    /// The Machine's labels must match this.
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub selector: Selector,
    /// The labels of its Cluster must match this.
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub cluster_selector: Selector,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodSelector {
    /// The pod's labels must match this.
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub selector: Selector,
    /// The labels of its namespace must match this.
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub namespace_selector: Selector,
}

impl DrainRuleSpec {
    pub fn is_for_machine(&self, machine: &Labels, cluster: &Labels) -> bool {
        let matches =
            |entry: &MachineSelector| entry.selector.matches(machine) && entry.cluster_selector.matches(cluster);
        self.machines.is_empty() || self.machines.iter().any(matches)
    }

    pub fn is_for_pod(&self, pod: &Labels, namespace: &Labels) -> bool {
        let matches = |entry: &PodSelector| entry.selector.matches(pod) && entry.namespace_selector.matches(namespace);
        self.pods.is_empty() || self.pods.iter().any(matches)
    }

    pub fn selects_namespaces(&self) -> bool {
        self.pods.iter().any(|entry| !entry.namespace_selector.is_empty())
    }
}

impl Kind for MachineDrainRule {
    type Spec = DrainRuleSpec;
    type Status = ();

    const OLDER_VERSIONS: &[&str] = super::OLDER_VERSIONS;
}
