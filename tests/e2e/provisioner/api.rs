//! Which Provisioners are refused, and what a Provisioner's status reports.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::objects::{class, condition, says};
use crate::harness::provisioner::{TYPE, ZONE, crds, karpenter, label, one_of, provisioner};

/// Returns specs that upstream's webhook refuses, each with a part of the expected message.
fn invalid() -> Vec<(Value, &'static str)> {
    let requirement =
        |key, operator, values: Value| json!({"requirements": [{"key": key, "operator": operator, "values": values}]});
    let kubelet = |settings: Value| json!({"kubeletConfiguration": settings});
    let taint = json!({"key": "a", "effect": "NoSchedule"});
    vec![
        (json!({"providerRef": null}), "exactly one of provider and providerRef"),
        (json!({"provider": {}}), "exactly one of provider and providerRef"),
        (json!({"ttlSecondsAfterEmpty": 1, "consolidation": {"enabled": true}}), "cannot be set together"),
        (json!({"ttlSecondsUntilExpired": -1}), "spec.ttlSecondsUntilExpired"),
        (json!({"labels": {"a b": "c"}}), "spec.labels"),
        (json!({"labels": {"a": "b c"}}), "spec.labels"),
        (json!({"labels": {"node-role.kubernetes.io/a": ""}}), "is restricted"),
        (json!({"labels": {"karpenter.sh/provisioner-name": "a"}}), "is restricted"),
        (json!({"labels": {"beta.kubernetes.io/arch": "amd64"}}), "is restricted"),
        (requirement("kubernetes.io/hostname", "Exists", json!([])), "is restricted"),
        (requirement("a", "In", json!([])), "at least one value"),
        (requirement("a", "Gt", json!(["1", "2"])), "exactly one value"),
        (requirement("a", "Lt", json!(["x"])), "exactly one value"),
        (requirement("a", "Near", json!([])), "spec.requirements[0].operator"),
        (json!({"taints": [taint, taint]}), "same key and effect"),
        (json!({"taints": [taint], "startupTaints": [taint]}), "same key and effect"),
        (json!({"taints": [{"key": "a", "effect": "Never"}]}), "spec.taints[0]"),
        (kubelet(json!({"kubeReserved": {"gpu": 1}})), "kubeReserved"),
        (kubelet(json!({"systemReserved": {"cpu": "-1"}})), "systemReserved"),
        (kubelet(json!({"evictionHard": {"memory": "1Gi"}})), "evictionHard"),
        (kubelet(json!({"evictionHard": {"memory.available": "101%"}})), "evictionHard"),
        (kubelet(json!({"evictionSoft": {"memory.available": "1Gi"}})), "the same keys"),
        (kubelet(json!({"evictionSoftGracePeriod": {"memory.available": "1m"}})), "the same keys"),
        (kubelet(json!({"imageGCHighThresholdPercent": 70, "imageGCLowThresholdPercent": 70})), "must be above"),
        (kubelet(json!({"containerRuntime": "a; reboot"})), "containerRuntime"),
        (kubelet(json!({"clusterDNS": ["{{ x }}"]})), "clusterDNS"),
    ]
}

async fn api_only(crds: &str, flags: &[&str]) -> World {
    let mut world = World::bare(crds).await;
    world.api = Api::Provisioner;
    world.start_cloud(&[]).await;
    world.create(class("a", json!({}))).await;
    world.start_manager(flags).await;
    world
}

/// On a CRD without validation rules, the manager has to find the same mistakes.
pub async fn the_manager_finds_what_the_crd_lets_through(crds: &str) {
    let world = api_only(crds, &["--controllers=provisioner"]).await;
    for (index, (spec, said)) in invalid().into_iter().enumerate() {
        world.create(provisioner(&format!("bad-{index}"), spec)).await;
        world.until_condition("Provisioner", &format!("bad-{index}"), "Ready", said).await;
    }
    world.create(karpenter("Machine", "own", json!({"machineTemplateRef": {"name": "a"}}))).await;
    world.until_condition("Machine", "own", "Ready", "True").await;
}

#[tokio::test]
async fn bad_provisioners_are_refused_or_say_what_is_wrong() {
    let world = api_only(&crds(), &[]).await;
    let named = [
        (provisioner("1st", json!({})), "start with a letter"),
        (provisioner("a", json!({"weight": 0})), "spec.weight"),
    ];
    for (object, said) in invalid().into_iter().map(|(spec, said)| (provisioner("bad", spec), said)).chain(named) {
        let refusal = world.try_create(&object).await.expect_err(said).to_string();
        assert!(refusal.contains(said), "{refusal}");
    }
    let fine = json!({
        "ttlSecondsAfterEmpty": 0,
        "consolidation": {"enabled": false},
        "labels": {"node-restriction.kubernetes.io/a": "", ZONE: "zone-a"},
        "requirements": [one_of("beta.kubernetes.io/arch", &["amd64"]), {"key": "a", "operator": "Gt", "values": ["0"]}],
        "taints": [{"key": "a", "effect": ""}],
        "kubeletConfiguration": {"imageGCHighThresholdPercent": 50, "kubeReserved": {"cpu": 1}, "evictionHard": {"nodefs.available": "7.5%"}},
    });
    world.create(class("provisioner-taken", json!({}))).await;
    let inline = |provider: Value| json!({"providerRef": null, "provider": provider});
    for (name, spec, said) in [
        ("fine", fine, "True"),
        (
            "torn",
            json!({"requirements": [one_of(ZONE, &["zone-a"])], "labels": {ZONE: "zone-b"}}),
            "no value of topology.kubernetes.io/zone",
        ),
        (
            "unoffered",
            json!({"requirements": [one_of("karpenter.sh/capacity-type", &["spot"])]}),
            "no instance type is offered with",
        ),
        ("foreign", json!({"providerRef": {"kind": "AWSNodeTemplate"}}), "spec.providerRef: only a MachineClass"),
        ("elsewhere", json!({"providerRef": {"name": "other/a"}}), "--namespace other"),
        ("misspelt", inline(json!({"provider": "sim", "providerspec": {}})), "spec.provider.providerspec"),
        ("taken", inline(json!({"provider": "sim"})), "which is not its own"),
        ("early", json!({"providerRef": {"name": "late"}}), "MachineClass late does not exist"),
    ] {
        world.create(provisioner(name, spec)).await;
        world.until_condition("Provisioner", name, "Ready", said).await;
    }
    world.create(class("late", json!({}))).await;
    world.until_condition("Provisioner", "early", "Ready", "True").await;
}

#[tokio::test]
async fn a_machine_written_by_hand_gets_the_cheapest_offering_that_has_capacity() {
    let mut world = api_only(&crds(), &[]).await;
    world.create(class("tight", json!({"fault": "OutOfCapacity", "faultIn": ["zone-b"]}))).await;
    let spec = |cpu| {
        json!({
            "machineTemplateRef": {"name": "default/tight"},
            "requirements": [one_of(ZONE, &["zone-b", "zone-c"]), one_of("team", &["red"])],
            "resources": {"requests": {"cpu": cpu, "memory": "15Gi"}},
            "kubelet": {"kubeReserved": {"memory": "1Gi"}, "maxPods": 20},
            "taints": [{"key": "own", "effect": "NoExecute"}],
        })
    };
    world.create_all([karpenter("Machine", "vast", spec(999)), karpenter("Machine", "own", spec(3))]).await;
    world.until_condition("Machine", "vast", "MachineLaunched", "no instance type has room for cpu=999").await;
    let machine = world.until_condition("Machine", "own", "Ready", "True").await;
    let node = world.until_object("Node", "own", |node| label(node, "karpenter.sh/initialized") == "true").await;
    assert_eq!(
        [TYPE, ZONE, "team", "karpenter.sh/initialized"].map(|key| label(&node, key)),
        ["r-4", "zone-c", "red", "true"]
    );
    assert_eq!(machine["status"]["allocatable"], json!({"cpu": "4", "memory": "31644Mi", "pods": "20"}));
    assert!(says(&node["spec"]["taints"], "own") && !says(&node["spec"]["taints"], "machinist/"), "{node}");
    assert_eq!(
        (&machine["status"]["providerID"], condition(&machine, "MachineRegistered")["status"].as_str()),
        (&node["spec"]["providerID"], Some("True"))
    );

    // The VM of a handwritten Machine is swept like any other orphan.
    world.manager = None;
    world.orphan_vm("own").await;
    world.delete("Machine", "vast").await;
    world.start_manager(&["--orphan-min-age=0s"]).await;
    world.until_gone("Node", "own").await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (1, 0));
}
