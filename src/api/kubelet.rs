//! A kubelet's settings, and what they leave for pods.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use engine::schedule::Resources;
use engine::schedule::resources::{CPU, MEMORY, PODS, STORAGE};
use regex_lite::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::{Quantities, resources};
use crate::api::{GoDuration, Invalid, Quantity};

const RESERVABLE: [&str; 4] = [CPU, MEMORY, STORAGE, "pid"];
const SIGNALS: [&str; 6] = [
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
];
/// A kubelet's own for the first five signals. It forgets them all when it is given one.
const HARD_THRESHOLDS: [&str; 5] = ["100Mi", "10%", "5%", "15%", "5%"];
const THRESHOLD: &str = r"^(([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?|(100([.]0*)?|[0-9]{1,2}([.][0-9]*)?|[.][0-9]+)%)$";
/// It goes into user data as it is.
const RUNTIME: &str = r"^[-A-Za-z0-9_./:]*$";
const SAME_SIGNALS: &str = "evictionSoft and evictionSoftGracePeriod must have the same keys";
const GC_ORDER: &str = "imageGCHighThresholdPercent must be above imageGCLowThresholdPercent";

fn keys_among(allowed: &[&str]) -> Value {
    json!({"rule": format!("self.all(key, key in {allowed:?})"), "message": format!("the keys must be among {}", allowed.join(", "))})
}

fn reservation_rules() -> Value {
    let positive = "self.all(key, type(self[key]) == int ? self[key] >= 0 : !self[key].startsWith('-'))";
    json!([keys_among(&RESERVABLE), {"rule": positive, "message": "no amount may be negative"}])
}

fn threshold_schema() -> Value {
    json!({"type": "string", "maxLength": 64, "pattern": THRESHOLD})
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "(!has(self.evictionSoft) || self.evictionSoft.all(key, has(self.evictionSoftGracePeriod) && key in self.evictionSoftGracePeriod)) \
            && (!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(key, has(self.evictionSoft) && key in self.evictionSoft))",
        "message": SAME_SIGNALS,
    },
    {
        "rule": "(has(self.imageGCHighThresholdPercent) ? self.imageGCHighThresholdPercent : 100) \
            > (has(self.imageGCLowThresholdPercent) ? self.imageGCLowThresholdPercent : 0)",
        "message": GC_ORDER,
    },
]))]
pub struct KubeletConfiguration {
    /// The IP addresses of the cluster's DNS servers.
    #[serde(rename = "clusterDNS", default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(r"^[0-9a-fA-F.:]+$")))]
    pub cluster_dns: Vec<String>,
    /// What <<CONTAINER_RUNTIME>> in the user data stands for. The default is containerd.
    #[schemars(pattern(RUNTIME))]
    pub container_runtime: Option<String>,
    /// The most pods on a Node. 0 is the default, which is the instance type's.
    pub max_pods: Option<u32>,
    /// If above 0, the most pods for each core.
    pub pods_per_core: Option<u32>,
    /// The cpu, memory, ephemeral-storage and pid that are kept for the operating system.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 4, "x-kubernetes-validations" = reservation_rules()))]
    pub system_reserved: Quantities,
    /// Those that are kept for the kubelet and the container runtime.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 4, "x-kubernetes-validations" = reservation_rules()))]
    pub kube_reserved: Quantities,
    /// By signal, the quantity or percentage at which pods are evicted at once. A signal that is not listed keeps the
    /// kubelet's default.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 6, "additionalProperties" = threshold_schema(), "x-kubernetes-validations" = [keys_among(&SIGNALS)]))]
    pub eviction_hard: BTreeMap<String, String>,
    /// Those at which pods are evicted after a grace period. They do not lower what is allocatable.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 6, "additionalProperties" = threshold_schema(), "x-kubernetes-validations" = [keys_among(&SIGNALS)]))]
    pub eviction_soft: BTreeMap<String, String>,
    /// That grace period, for each signal of evictionSoft.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 6))]
    pub eviction_soft_grace_period: BTreeMap<String, GoDuration>,
    /// The most seconds that a pod gets to end after a soft eviction.
    pub eviction_max_pod_grace_period: Option<i32>,
    /// The disk usage at which images are collected. The default is 85, or 5 above the low threshold.
    #[serde(rename = "imageGCHighThresholdPercent")]
    #[schemars(range(max = 100))]
    pub image_gc_high: Option<u32>,
    /// The disk usage at which that stops. The default is 80, or 5 below the high threshold.
    #[serde(rename = "imageGCLowThresholdPercent")]
    #[schemars(range(max = 100))]
    pub image_gc_low: Option<u32>,
    /// Whether CPU limits are enforced.
    #[serde(rename = "cpuCFSQuota")]
    pub cpu_cfs_quota: Option<bool>,
}

impl KubeletConfiguration {
    /// Returns each setting in one canonical spelling, so that two spellings of one value compare as equal.
    pub fn canonical(&self) -> BTreeMap<String, String> {
        let mut settings: BTreeMap<String, Value> = serde_json::from_value(json!(self)).unwrap_or_default();
        for (name, amounts) in [("kubeReserved", &self.kube_reserved), ("systemReserved", &self.system_reserved)] {
            settings.insert(name.into(), resources(amounts).to_string().into());
        }
        let periods = self.eviction_soft_grace_period.iter();
        let periods = periods.map(|(signal, period)| (signal.clone(), period.normalised()));
        settings.insert("evictionSoftGracePeriod".into(), periods.collect());
        settings.into_iter().map(|(name, value)| (name, value.to_string())).collect()
    }

    /// With what a kubelet would otherwise drop, or refuse.
    #[must_use]
    pub fn completed(&self) -> Self {
        let mut all = self.clone();
        for (signal, threshold) in SIGNALS.into_iter().zip(HARD_THRESHOLDS) {
            all.eviction_hard.entry(signal.into()).or_insert(threshold.into());
        }
        all.image_gc_low = self.image_gc_low.or(self.image_gc_high.map(|high| high.saturating_sub(5).min(80)));
        all.image_gc_high = self.image_gc_high.or(self.image_gc_low.map(|low| (low + 5).clamp(85, 100)));
        all.max_pods.take_if(|pods| *pods == 0);
        all
    }

    /// What a kubelet with these [completed](Self::completed) settings makes allocatable.
    pub fn allocatable(&self, capacity: &Resources) -> Resources {
        let mut kept = resources(&self.kube_reserved);
        kept.add(&resources(&self.system_reserved));
        kept.add(
            &[(MEMORY, SIGNALS[0]), (STORAGE, SIGNALS[1])]
                .into_iter()
                .map(|(name, signal)| (name, self.threshold(signal, capacity.get(name))))
                .collect(),
        );
        let mut left: Resources =
            capacity.iter().map(|(name, amount)| (name, amount.saturating_sub(kept.get(name)).max(0))).collect();
        let max_pods = self.max_pods.map_or(capacity.get(PODS), |pods| i64::from(pods) * 1000);
        let by_cores =
            self.pods_per_core.filter(|pods| *pods > 0).map(|pods| capacity.get(CPU).saturating_mul(pods.into()));
        left.set(PODS, max_pods.min(by_cores.unwrap_or(max_pods)));
        left
    }

    fn threshold(&self, signal: &str, capacity: i64) -> i64 {
        let text = self.eviction_hard.get(signal).map_or("0", String::as_str);
        let amount = text.trim_end_matches('%').parse::<Quantity>().map_or(0, |amount| amount.saturated_millis());
        match text {
            // A kubelet takes this for no threshold.
            "100%" => 0,
            _ if text.ends_with('%') => (capacity / 1000).saturating_mul(amount) / 100_000 * 1000,
            _ => amount,
        }
    }

    pub(super) fn validate(&self, field: &str) -> Result<(), Invalid> {
        static PATTERNS: LazyLock<[Regex; 2]> =
            LazyLock::new(|| [THRESHOLD, RUNTIME].map(|pattern| Regex::new(pattern).expect("the pattern is valid")));
        let require = |holds: bool, part: &str, problem: &str| {
            if holds { Ok(()) } else { Err(Invalid::new(format!("{field}.{part}"), problem)) }
        };
        require(
            self.cluster_dns.iter().all(|address| address.parse::<IpAddr>().is_ok()),
            "clusterDNS",
            "must be IP addresses",
        )?;
        let runtime = self.container_runtime.as_deref().unwrap_or_default();
        require(PATTERNS[1].is_match(runtime), "containerRuntime", "may have only letters, digits and -_./:")?;
        for (part, reserved) in [("systemReserved", &self.system_reserved), ("kubeReserved", &self.kube_reserved)] {
            let valid =
                reserved.iter().all(|(name, amount)| RESERVABLE.contains(&name.as_str()) && amount.millis() >= 0);
            require(valid, part, &format!("may have only {}, and none negative", RESERVABLE.join(", ")))?;
        }
        for (part, thresholds) in [("evictionHard", &self.eviction_hard), ("evictionSoft", &self.eviction_soft)] {
            let valid = thresholds
                .iter()
                .all(|(signal, text)| SIGNALS.contains(&signal.as_str()) && PATTERNS[0].is_match(text));
            require(valid, part, &format!("may have only {}, each a quantity or a percentage", SIGNALS.join(", ")))?;
        }
        require(self.eviction_soft.keys().eq(self.eviction_soft_grace_period.keys()), "evictionSoft", SAME_SIGNALS)?;
        let high = self.image_gc_high.unwrap_or(100);
        let low = self.image_gc_low.unwrap_or(0);
        require(low < high && high <= 100, "imageGCHighThresholdPercent", &format!("{GC_ORDER}, and at most 100"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::quantities;

    #[test]
    fn allocatable_is_what_a_kubelet_would_report() {
        let capacity = json!({"cpu": 2, "memory": "8Gi", "ephemeral-storage": "10Gi", "pods": 110, "a.b/gpu": 1});
        let capacity = resources(&serde_json::from_value(capacity).unwrap());
        for (settings, [cpu, memory, storage, pods]) in [
            (json!({}), ["2", "8092Mi", "9Gi", "110"]),
            (
                json!({"kubeReserved": {"cpu": "200m", "memory": "500Mi"}, "systemReserved": {"cpu": "50m", "pid": 9}}),
                ["1750m", "7592Mi", "9Gi", "110"],
            ),
            (
                json!({"evictionHard": {"memory.available": "12.5%", "nodefs.available": "100%"}}),
                ["2", "7Gi", "10Gi", "110"],
            ),
            (json!({"evictionSoft": {"memory.available": "1Gi"}, "maxPods": 0}), ["2", "8092Mi", "9Gi", "110"]),
            (json!({"maxPods": 200}), ["2", "8092Mi", "9Gi", "200"]),
            (json!({"maxPods": 30, "podsPerCore": 10}), ["2", "8092Mi", "9Gi", "20"]),
        ] {
            let kubelet: KubeletConfiguration = serde_json::from_value(settings.clone()).unwrap();
            let expected =
                json!({"cpu": cpu, "memory": memory, "ephemeral-storage": storage, "pods": pods, "a.b/gpu": "1"});
            assert_eq!(json!(quantities(&kubelet.completed().allocatable(&capacity))), expected, "{settings}");
        }
    }

    #[test]
    fn one_image_threshold_brings_the_other_along() {
        for (given, expected) in
            [((Some(50), None), (50, 45)), ((Some(95), None), (95, 80)), ((None, Some(99)), (100, 99))]
        {
            let kubelet = KubeletConfiguration { image_gc_high: given.0, image_gc_low: given.1, ..Default::default() }
                .completed();
            assert_eq!(kubelet.image_gc_high.zip(kubelet.image_gc_low), Some(expected));
        }
    }
}
