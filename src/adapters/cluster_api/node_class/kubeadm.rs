//! Having a kubelet register with its claim's labels, taints and settings, where kubeadm is what bootstraps it.

use std::collections::BTreeMap;

use itertools::Itertools;
use machinist::api::{KubeletConfiguration, labels};
use machinist::cloud::protocol::{Kubelet, NodeSetup, Taint};
use machinist::cluster::External;
use serde_json::{Value, json};

const NODE_LABELS: &str = "node-labels";

/// Writes the `node` into a KubeadmConfig. The object of any other bootstrap provider stays as its template has it.
pub fn configure(config: &mut External, node: &NodeSetup) {
    if config.resource.kind != "KubeadmConfig" {
        return;
    }
    let path = ["spec", "joinConfiguration", "nodeRegistration"];
    let registration = path.into_iter().fold(&mut config.object.data, field);

    let taint = |Taint { key, value, effect }: &Taint| json!({"key": key, "value": value, "effect": effect});
    let is_replaced =
        |own: &Value| node.taints.iter().any(|new| own["key"] == *new.key && own["effect"] == *new.effect);
    let taints = field(registration, "taints");
    let kept = taints.as_array().into_iter().flatten().filter(|own| !is_replaced(own)).cloned();
    *taints = kept.chain(node.taints.iter().map(taint)).collect();

    // The flags are a map in v1beta1, and a list from v1beta2 on.
    let stored = field(registration, "kubeletExtraArgs");
    let listed =
        stored.as_array().into_iter().flatten().map(|flag| (flag["name"].as_str().unwrap_or_default(), &flag["value"]));
    let mapped = stored.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
    let text = |(name, value): (&str, &Value)| (name.to_owned(), value.as_str().unwrap_or_default().to_owned());
    let mut flags = listed.chain(mapped).map(text).collect_vec();

    let own_labels = flags.iter().filter(|(name, _)| name == NODE_LABELS).map(|(_, value)| value.clone());
    let new_labels = node.labels.iter().filter(|(key, _)| labels::is_for_kubelets(key));
    let all_labels = own_labels
        .chain(new_labels.map(|(key, value)| format!("{key}={value}")))
        .filter(|text| !text.is_empty())
        .join(",");
    for (name, value) in node.kubelet.iter().flat_map(kubelet_flags).chain([(NODE_LABELS, all_labels)]) {
        if !value.is_empty() {
            flags.retain(|(own, _)| own != name);
            flags.push((name.into(), value));
        }
    }
    *stored = if config.resource.version == "v1beta1" {
        flags.into_iter().collect()
    } else {
        flags.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
    };
}

/// Returns the field of this `name`, and makes the `object` one if it is none.
fn field<'a>(object: &'a mut Value, name: &str) -> &'a mut Value {
    if !object.is_object() {
        *object = json!({});
    }
    &mut object[name]
}

/// A flag whose value is empty is not set.
fn kubelet_flags(kubelet: &Kubelet) -> [(&'static str, String); 12] {
    fn number(given: Option<impl ToString>) -> String {
        given.map(|given| given.to_string()).unwrap_or_default()
    }
    let pairs = |entries: &BTreeMap<String, String>, sign| {
        entries.iter().map(|(key, value)| format!("{key}{sign}{value}")).join(",")
    };
    // Thresholds that are only the kubelet's defaults must not replace the template's own.
    let are_defaults = kubelet.eviction_hard == KubeletConfiguration::default().completed().eviction_hard;
    [
        ("cluster-dns", kubelet.cluster_dns.join(",")),
        ("max-pods", number(kubelet.max_pods)),
        ("pods-per-core", number(kubelet.pods_per_core)),
        ("system-reserved", pairs(&kubelet.system_reserved, '=')),
        ("kube-reserved", pairs(&kubelet.kube_reserved, '=')),
        ("eviction-hard", if are_defaults { String::new() } else { pairs(&kubelet.eviction_hard, '<') }),
        ("eviction-soft", pairs(&kubelet.eviction_soft, '<')),
        ("eviction-soft-grace-period", pairs(&kubelet.eviction_soft_grace_period, '=')),
        ("eviction-max-pod-grace-period", number(kubelet.eviction_max_pod_grace_period)),
        ("image-gc-high-threshold", number(kubelet.image_gc_high_threshold_percent)),
        ("image-gc-low-threshold", number(kubelet.image_gc_low_threshold_percent)),
        ("cpu-cfs-quota", number(kubelet.cpu_cfs_quota)),
    ]
}

#[cfg(test)]
mod tests {
    use kube::api::{ApiResource, DynamicObject, GroupVersionKind};

    use super::*;

    fn configured(version: &str, kind: &str, registration: &Value) -> Value {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("bootstrap.cluster.x-k8s.io", version, kind));
        let data = json!({"spec": {"joinConfiguration": {"nodeRegistration": registration}}});
        let mut config = External { object: DynamicObject::new("a", &resource).data(data), resource };
        let node = NodeSetup {
            labels: [("team", "a"), ("node-role.kubernetes.io/worker", "")]
                .map(|(key, value)| (key.into(), value.into()))
                .into(),
            taints: vec![Taint { key: "gpu".into(), value: "new".into(), effect: "NoSchedule".into() }],
            kubelet: Some(Kubelet {
                max_pods: Some(30),
                eviction_hard: KubeletConfiguration::default().completed().eviction_hard,
                ..Kubelet::default()
            }),
        };
        configure(&mut config, &node);
        config.at("/spec/joinConfiguration/nodeRegistration").clone()
    }

    #[test]
    fn the_claim_is_added_to_what_the_template_has_in_either_version() {
        let [old, other, new] = [("gpu", "old"), ("other", "x"), ("gpu", "new")]
            .map(|(key, value)| json!({"key": key, "value": value, "effect": "NoSchedule"}));
        let flags = json!({"node-labels": "own=1", "max-pods": "5", "eviction-hard": "memory.available<1Gi"});
        assert_eq!(
            configured("v1beta1", "KubeadmConfig", &json!({"taints": [old, other], "kubeletExtraArgs": flags})),
            json!({
                "taints": [other, new],
                "kubeletExtraArgs": {"node-labels": "own=1,team=a", "max-pods": "30", "eviction-hard": "memory.available<1Gi"},
            })
        );
        let flags = json!([{"name": "max-pods", "value": "30"}, {"name": "node-labels", "value": "team=a"}]);
        for nothing in [Value::Null, json!("text")] {
            assert_eq!(
                configured("v1beta2", "KubeadmConfig", &nothing),
                json!({"taints": [new], "kubeletExtraArgs": flags})
            );
        }
        assert_eq!(configured("v1beta1", "TalosConfig", &json!({})), json!({}));
    }
}
