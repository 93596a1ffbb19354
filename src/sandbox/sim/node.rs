//! What a simulated kubelet reports about its Node.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::vm::Vm;
use crate::api::Quantity;
use crate::api::labels::UNINITIALIZED;
use crate::cloud::protocol::Kubelet;
use crate::cloud::{Error, ErrorKind};

/// Works out the VM's allocatable resources, as a kubelet does.
pub fn reserve(vm: &mut Vm, kubelet: &Kubelet) -> Result<(), Error> {
    let millis = |text: &str| {
        text.parse::<Quantity>().map(|amount| amount.millis()).map_err(|problem| ErrorKind::BadClass.because(problem))
    };
    let cores = vm.capacity.get("cpu").map_or(0, |cpu| cpu.millis() / 1000);
    let max_pods = kubelet.max_pods.map(i128::from).or(vm.capacity.get("pods").map(|pods| pods.millis() / 1000));
    let per_core = kubelet.pods_per_core.filter(|&pods| pods > 0).map(|pods| i128::from(pods) * cores);
    if let Some(pods) = max_pods.into_iter().chain(per_core).min() {
        vm.capacity.insert("pods".into(), Quantity::from_millis(pods * 1000));
    }

    vm.allocatable = vm.capacity.clone();
    for (resource, amount) in &mut vm.allocatable {
        let signal = match resource.as_str() {
            "memory" => "memory.available",
            "ephemeral-storage" => "nodefs.available",
            _ => "",
        };
        let mut reserved = match kubelet.eviction_hard.get(signal).map(|text| (text, text.strip_suffix('%'))) {
            // A kubelet takes 100% to mean no threshold.
            None | Some((_, Some("100"))) => 0,
            Some((_, Some(percent))) => (amount.millis() / 1000).saturating_mul(millis(percent)?) / 100_000 * 1000,
            Some((quantity, None)) => millis(quantity)?,
        };
        for reservations in [&kubelet.kube_reserved, &kubelet.system_reserved] {
            reserved += reservations.get(resource).map_or(Ok(0), |text| millis(text))?;
        }
        if reserved > 0 {
            *amount = Quantity::from_millis((amount.millis() - reserved).max(0));
        }
    }
    Ok(())
}

/// Returns the Node that the VM's kubelet registers.
pub fn registration(vm: &Vm, now: Timestamp) -> Value {
    let initialized = vm.initializes_at.is_none_or(|moment| moment <= now);
    let mut taints: Vec<Value> = vm.taints.iter().map(|taint| json!(taint)).collect();
    if !initialized {
        taints.push(json!({"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}));
    }
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": vm.name, "labels": vm.labels},
        "spec": {"providerID": initialized.then_some(&vm.provider_id), "taints": taints},
        "status": {
            "capacity": vm.capacity,
            "allocatable": vm.allocatable,
            "conditions": ready_conditions(now),
            "addresses": [{"type": "InternalIP", "address": vm.ip}, {"type": "Hostname", "address": vm.name}],
            "nodeInfo": {
                "architecture": vm.labels.get("kubernetes.io/arch"),
                "operatingSystem": "linux",
                "osImage": "machinist sim",
                "kubeletVersion": "v1.34.0-sim",
            },
        },
    })
}

pub fn ready_conditions(now: Timestamp) -> Vec<Value> {
    vec![
        condition("MemoryPressure", "False", "KubeletHasSufficientMemory", now),
        condition("DiskPressure", "False", "KubeletHasNoDiskPressure", now),
        condition("PIDPressure", "False", "KubeletHasSufficientPID", now),
        condition("Ready", "True", "KubeletReady", now),
    ]
}

pub fn shutdown_conditions(now: Timestamp) -> Vec<Value> {
    vec![condition("Ready", "False", "KubeletNotReady", now)]
}

fn condition(kind: &str, status: &str, reason: &str, now: Timestamp) -> Value {
    let now = Time(now);
    json!({
        "type": kind,
        "status": status,
        "reason": reason,
        "message": "",
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    })
}
