//! Whether a Machine is still what its Provisioner would make.
//!
//! What the Machine was made from is compared with what the user has written now, field by field. No default and no
//! hash of a whole spec takes part, so no new release can make a difference appear.

use std::collections::BTreeMap;

use engine::schedule::selection::holds;
use itertools::Itertools;
use machinist::api::karpenter::{
    KubeletConfiguration, Launch, MachineSpec, ProvisionerSpec, Requirement, Taint, resources,
};
use machinist::api::labels::Labels;
use serde_json::{Value, json};

fn differing<'a, T: PartialEq>(one: &'a BTreeMap<String, T>, other: &'a BTreeMap<String, T>) -> String {
    one.keys().chain(other.keys()).filter(|key| one.get(*key) != other.get(*key)).unique().join(", ")
}

fn taints(taints: &[Taint]) -> BTreeMap<String, bool> {
    taints.iter().map(|taint| (taint.read().to_string(), true)).collect()
}

/// By their values, however they are spelled.
fn settings(kubelet: Option<&KubeletConfiguration>) -> BTreeMap<String, Value> {
    let kubelet = kubelet.cloned().unwrap_or_default();
    let mut all: BTreeMap<String, Value> = serde_json::from_value(json!(kubelet)).unwrap_or_default();
    for (name, amounts) in [("kubeReserved", &kubelet.kube_reserved), ("systemReserved", &kubelet.system_reserved)] {
        all.insert(name.into(), resources(amounts).to_string().into());
    }
    let periods =
        kubelet.eviction_soft_grace_period.iter().map(|(signal, period)| (signal.clone(), period.normalised()));
    all.insert("evictionSoftGracePeriod".into(), periods.collect());
    all
}

/// The reason, and what differs. A Machine that was written by hand never drifts.
pub fn of(
    wanted: &ProvisionerSpec,
    class_hash: &str,
    spec: &MachineSpec,
    labels: &Labels,
    launch: &Launch,
) -> Option<(&'static str, String)> {
    let inherited = launch.inherited.as_ref()?;
    let parts = [
        ("labels", differing(&wanted.labels, &inherited.labels)),
        ("annotations", differing(&wanted.annotations, &inherited.annotations)),
        ("taints", differing(&taints(&wanted.taints), &taints(&spec.taints))),
        ("startupTaints", differing(&taints(&wanted.startup_taints), &taints(&spec.startup_taints))),
        (
            "kubeletConfiguration",
            differing(&settings(wanted.kubelet_configuration.as_ref()), &settings(spec.kubelet.as_ref())),
        ),
    ];
    let changed = parts
        .iter()
        .filter(|(_, keys)| !keys.is_empty())
        .map(|(field, keys)| format!("spec.{field} ({keys})"))
        .join(", ");
    let mut requirements = wanted.requirements.iter().filter_map(Requirement::read);
    if !changed.is_empty() {
        Some(("ProvisionerDrifted", format!("Its Provisioner has other {changed}")))
    } else if let Some(unmet) = requirements.find(|requirement| !holds(std::slice::from_ref(requirement), labels)) {
        Some(("RequirementsDrifted", format!("It does not meet {unmet}")))
    } else {
        let message = "The MachineClass has another provider, providerSpec or secretRef.name";
        (launch.class_hash != class_hash).then(|| ("MachineClassDrifted", message.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f16_only_what_the_user_has_changed_is_drift() {
        // As this release stores them.
        let launch = json!({
            "classNamespace": "default", "class": "a", "classHash": "1", "setup": "2", "instanceType": "c-2", "zone": "a",
            "capacityType": "spot", "priceMicros": 1, "capacity": {}, "allocatable": {},
            "inherited": {"labels": {"team": "red"}, "annotations": {}},
        });
        let spec = json!({"taints": [{"key": "a", "effect": "NoSchedule"}, {"key": "b", "effect": ""}], "kubelet": {"kubeReserved": {"cpu": "1"}}});
        let labels = json!({"team": "edited", "karpenter.sh/capacity-type": "spot", "kubernetes.io/arch": "arm64"});
        let (launch, spec, labels) = (
            serde_json::from_value(launch).unwrap(),
            serde_json::from_value(spec).unwrap(),
            serde_json::from_value(labels).unwrap(),
        );
        for (field, value, class_hash, expected) in [
            ("weight", json!(5), "1", ""),
            ("providerRef", json!({"name": "renamed"}), "1", ""),
            ("limits", json!({"resources": {"cpu": 1}}), "1", ""),
            ("requirements", json!([{"key": "beta.kubernetes.io/arch", "operator": "Exists"}]), "1", ""),
            (
                "requirements",
                json!([{"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]}]),
                "1",
                "It does not meet kubernetes.io/arch In [amd64]",
            ),
            ("labels", json!({"tier": "gold"}), "1", "Its Provisioner has other spec.labels (tier, team)"),
            (
                "startupTaints",
                json!([{"key": "c", "effect": "NoExecute"}]),
                "1",
                "Its Provisioner has other spec.startupTaints (c:NoExecute)",
            ),
            (
                "kubeletConfiguration",
                json!({"kubeReserved": {"cpu": 2}}),
                "1",
                "Its Provisioner has other spec.kubeletConfiguration (kubeReserved)",
            ),
            ("weight", json!(5), "9", "The MachineClass has another provider, providerSpec or secretRef.name"),
        ] {
            let mut wanted = json!({
                "labels": {"team": "red"},
                "taints": [{"key": "b", "value": "", "effect": "NoSchedule"}, {"key": "a", "effect": "NoSchedule"}],
                "kubeletConfiguration": {"kubeReserved": {"cpu": "1000m"}},
            });
            wanted[field] = value;
            let drift = of(&serde_json::from_value(wanted).unwrap(), class_hash, &spec, &labels, &launch);
            assert_eq!(drift.map(|(_, message)| message).unwrap_or_default(), expected);
        }
    }
}
