//! The pool that launches machines for pods. It is a NodePool, unless `MACHINIST_POOL` is `provisioner`.

use anyhow::Result;
use machinist::sandbox::Sandbox;
use serde_json::{Value, json};

const NAME: &str = "bench";

fn is_provisioner() -> bool {
    std::env::var_os("MACHINIST_POOL").is_some_and(|kind| kind == "provisioner")
}

pub fn resource() -> String {
    format!("{}/{NAME}", if is_provisioner() { "provisioner" } else { "nodepool" })
}

#[allow(dead_code, reason = "only some of the benchmarks that share this file list the machines")]
pub fn machine_resource() -> &'static str {
    if is_provisioner() { "machines.karpenter.sh" } else { "nodeclaims" }
}

/// Creates the pool, of the MachineClass `a`. It gives no machine back yet.
pub async fn create(sandbox: &Sandbox, kubelet: &Value) -> Result<()> {
    let object = |api_version: &str, kind: &str, spec: Value| {
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": NAME}, "spec": spec}).to_string()
    };
    let manifests = if is_provisioner() {
        object(
            "karpenter.sh/v1alpha5",
            "Provisioner",
            json!({"providerRef": {"name": "a"}, "kubeletConfiguration": kubelet}),
        )
    } else {
        let template = json!({
            "nodeClassRef": {"group": "machinist.dev", "kind": "NodeClass", "name": NAME},
            "requirements": [{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}],
        });
        let pool = json!({"template": {"spec": template}, "disruption": {"consolidateAfter": "Never"}});
        object("machinist.dev/v1alpha1", "NodeClass", json!({"machineClassRef": {"name": "a"}, "kubelet": kubelet}))
            + &object("karpenter.sh/v1", "NodePool", pool)
    };
    sandbox.kubectl(&["create", "--filename=-"], &manifests).await.map(drop)
}

pub async fn consolidate(sandbox: &Sandbox) -> Result<()> {
    let spec = if is_provisioner() {
        json!({"consolidation": {"enabled": true}})
    } else {
        json!({"disruption": {"consolidateAfter": "0s"}})
    };
    let patch = json!({"spec": spec}).to_string();
    sandbox.kubectl(&["patch", &resource(), "--type=merge", "--patch", &patch], "").await.map(drop)
}
