//! Telling a new VM what its Node is to be like: through its user data, and through its driver.

use std::collections::BTreeMap;

use engine::lifecycle::node::Taint;
use itertools::Itertools;
use machinist::api::{KubeletConfiguration, Quantities, labels};
use machinist::cloud::protocol::{self, Kubelet, NodeSetup};
use serde_json::json;

use crate::fleet::machine::DesiredMachine;

/// Each value is one line, and has been validated to hold nothing that a shell or a template would act on, but for the
/// double quotes of the JSON.
pub fn placeholders(desired: &DesiredMachine) -> [(&'static str, String); 4] {
    let mut kubelet = desired.kubelet.clone().unwrap_or_default();
    let runtime = kubelet.container_runtime.take().filter(|runtime| !runtime.is_empty());
    let mut config = json!(kubelet);
    config["apiVersion"] = "kubelet.config.k8s.io/v1beta1".into();
    config["kind"] = "KubeletConfiguration".into();
    let mut labels = desired
        .node
        .labels
        .iter()
        .filter(|(key, _)| labels::is_for_kubelets(key))
        .map(|(key, value)| format!("{key}={value}"));
    [
        ("<<KUBELET_CONFIG>>", config.to_string()),
        ("<<CONTAINER_RUNTIME>>", runtime.unwrap_or("containerd".into())),
        ("<<NODE_LABELS>>", labels.join(",")),
        ("<<NODE_TAINTS>>", desired.node.taints.iter().join(",")),
    ]
}

pub fn for_driver(desired: &DesiredMachine) -> NodeSetup {
    let taint = |Taint { key, value, effect }| protocol::Taint { key, value, effect };
    let taints = desired.node.taints.iter().cloned().map(taint).collect();
    NodeSetup { labels: desired.node.labels.clone(), taints, kubelet: desired.kubelet.clone().map(kubelet) }
}

fn kubelet(given: KubeletConfiguration) -> Kubelet {
    let as_text = |amounts: Quantities| -> BTreeMap<_, _> {
        amounts.into_iter().map(|(name, amount)| (name, amount.to_string())).collect()
    };
    Kubelet {
        cluster_dns: given.cluster_dns,
        container_runtime: given.container_runtime.unwrap_or_default(),
        max_pods: given.max_pods,
        pods_per_core: given.pods_per_core,
        system_reserved: as_text(given.system_reserved),
        kube_reserved: as_text(given.kube_reserved),
        eviction_hard: given.eviction_hard,
        eviction_soft: given.eviction_soft,
        eviction_soft_grace_period: given
            .eviction_soft_grace_period
            .into_iter()
            .map(|(signal, period)| (signal, period.to_string()))
            .collect(),
        eviction_max_pod_grace_period: given.eviction_max_pod_grace_period,
        image_gc_high_threshold_percent: given.image_gc_high,
        image_gc_low_threshold_percent: given.image_gc_low,
        cpu_cfs_quota: given.cpu_cfs_quota,
    }
}

#[cfg(test)]
mod tests {
    use engine::lifecycle::node::NodeSettings;

    use super::*;

    #[test]
    fn a_kubelet_is_given_only_the_labels_that_it_may_set() {
        let keys = ["a", "a.node.kubernetes.io/b", "kops.k8s.io/c", "node-restriction.kubernetes.io/d", labels::ZONE];
        let node = NodeSettings {
            labels: keys.map(|key| (key.into(), "1".into())).into(),
            taints: vec![Taint::new("a", "", "NoExecute"), Taint::new("b", "1", "NoSchedule")],
            ..NodeSettings::default()
        };
        assert_eq!(
            placeholders(&DesiredMachine { node, ..DesiredMachine::default() }).map(|(_, value)| value),
            [
                r#"{"apiVersion":"kubelet.config.k8s.io/v1beta1","kind":"KubeletConfiguration"}"#,
                "containerd",
                "a=1,a.node.kubernetes.io/b=1,topology.kubernetes.io/zone=1",
                "a:NoExecute,b=1:NoSchedule",
            ]
        );
    }
}
