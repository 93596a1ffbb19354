//! From a pending pod to a Node, and back.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::objects::{Merge, budget, condition, name, says};
use crate::harness::provisioner::{OWNER, TYPE, ZONE, label, one_of, pending, provisioner, workload};
use crate::harness::proxy::Proxy;
use crate::harness::tap::Tap;
use crate::harness::{World, until};

const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[tokio::test]
async fn every_field_reaches_the_node_and_deleting_drains_it_without_force() {
    let world = World::provisioning(json!({}), &["--machine-drain-timeout=0s"]).await;
    let spec = json!({
        "providerRef": null,
        "provider": {"provider": "sim", "providerSpec": {"initializeTime": "1s"}},
        "labels": {"team": "red", "node-restriction.kubernetes.io/trusted": "yes"},
        "annotations": {"note": "hello"},
        "taints": [{"key": "team", "value": "red", "effect": "NoSchedule"}],
        "startupTaints": [{"key": "warming", "effect": "NoSchedule"}],
        "requirements": [{"key": ZONE, "operator": "NotIn", "values": ["zone-a"]}, {"key": "tier", "operator": "Exists"}],
        "kubeletConfiguration": {"kubeReserved": {"cpu": "500m"}, "podsPerCore": 5},
        "limits": {"resources": {"cpu": 100}},
    });
    let wants = json!({"tolerations": [{"key": "team", "operator": "Exists"}], "nodeSelector": {"tier": "gold"}});
    world
        .create_all([
            provisioner("own", spec),
            pending("intolerant", "1", json!({})),
            workload("Deployment", "web", "2", wants),
        ])
        .await;
    world.until_warning("intolerant", "Provisioner own: the pod does not tolerate the taint team=red:NoSchedule").await;
    let first = world.first_machine_of("own").await;
    world.until_condition("Machine", &first, "Ready", "StartupTaintsExist").await;
    world.let_the_planner_work().await;
    world.kubectl(&format!("taint node {first} warming-")).await;
    world.until_all_run("web", 1).await;
    let machine = world.until_condition("Machine", &first, "Ready", "True").await;
    let node = world.get("Node", &first).await;
    let keys =
        [TYPE, ZONE, OWNER, "tier", "team", "node-restriction.kubernetes.io/trusted", "karpenter.sh/capacity-type"];
    assert_eq!(keys.map(|key| label(&node, key)), ["c-4", "zone-b", "own", "gold", "red", "yes", "on-demand"]);
    assert_eq!(
        (&node["metadata"]["annotations"]["note"], &node["spec"]["taints"]),
        (&json!("hello"), &json!([{"key": "team", "value": "red", "effect": "NoSchedule"}]))
    );
    assert_eq!(machine["status"]["allocatable"], json!({"cpu": "3500m", "memory": "8092Mi", "pods": "20"}));
    let status =
        world.until_object("Provisioner", "own", |own| own["status"]["resources"]["cpu"] == "4").await["status"].take();
    assert!(status["lastScaleTime"].is_string() && world.vms().await.len() == 1);
    let labels = r#"{api="provisioner",namespace="",provisioner="own",resource="cpu"}"#;
    world.until_metric(&format!("machinist_provisioner_limit{labels} 100")).await;
    world.until_metric(&format!("machinist_provisioner_usage{labels} 4")).await;

    // The replacement is launched while the budget still holds the pod.
    world.patch("Provisioner", "own", json!({"spec": {"startupTaints": null}})).await;
    world.create(budget("keep", "web", 1)).await;
    world.delete("Node", &first).await;
    world.until_condition("Machine", &first, "Stage", "PodDisruptionBudget default/keep").await;
    until("there is a second Node", async || world.names("Node").await.len() == 2).await;
    assert_eq!(label(&world.get("Node", &first).await, NO_LOAD_BALANCERS), "true");
    let pod = name(&world.list("Pod").await.into_iter().find(|pod| label(pod, "app") == "web").unwrap());
    world.annotate("Pod", &pod, "karpenter.sh/do-not-evict", "true").await;
    world.let_the_planner_work().await;
    world.delete("PodDisruptionBudget", "keep").await;
    world.until_condition("Machine", &first, "Stage", "is protected by karpenter.sh/do-not-evict").await;
    world.annotate("Pod", &pod, "karpenter.sh/do-not-evict", Value::Null).await;
    world.until_gone("Machine", &first).await;
    world.until_all_run("web", 1).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (2, 1));

    world.delete("Provisioner", "own").await;
    world.until_gone("MachineClass", "provisioner-own").await;
    assert_eq!((world.live_vms().await, world.names("Node").await.len()), (0, 0));
    let forced = world.events_with_reason("DrainForced").await;
    assert!(forced.is_empty(), "{forced:?}");
}

#[tokio::test]
async fn a_vacant_node_leaves_the_load_balancers_and_its_slow_driver_is_asked_at_a_pace() {
    let world = World::provisioning(json!({}), &[]).await;
    let tap = Tap::start(&world).await;
    let own = provisioner("own", json!({"providerRef": {"name": "tap"}}));
    world.create_all([tap.class("tap", json!({})), own, pending("first", "1", json!({}))]).await;
    let node = name(&world.until_placed("first").await);
    world.until_condition("Machine", &node, "Ready", "True").await;
    world.delete("Pod", "first").await;
    world.until_gone("Pod", "first").await;
    tap.script().slow = true;
    let deleted = Instant::now();
    world.delete("Machine", &node).await;
    until("its VM is being deleted", async || !tap.script().deletes.is_empty()).await;
    assert_eq!(label(&world.get("Node", &node).await, NO_LOAD_BALANCERS), "true");

    // Polls are at least 250 ms apart, and the Node's changes add a few. A busy host could hide a bug here, so the
    // engine's unit tests check the interval, and the next test checks what could shorten it.
    until("the driver has been asked often", async || tap.script().deletes.len() >= 14).await;
    assert!(deleted.elapsed() > Duration::from_secs(2), "it does not keep its pace");
    tap.script().slow = false;
    world.until_gone("Machine", &node).await;
}

/// Each answer of a slow driver may have a new state. If storing that state woke the loop, the loop would poll without
/// a pause.
#[tokio::test]
async fn storing_the_drivers_state_does_not_wake_the_machine_loop() {
    let mut world = World::provisioning(json!({}), &[]).await;
    world.create_all([provisioner("own", json!({})), pending("first", "1", json!({}))]).await;
    let machine = name(&world.until_placed("first").await);
    world.until_condition("Machine", &machine, "Ready", "True").await;
    let proxy = Proxy::before_manager(&mut world).await;
    proxy.catch_up(&world).await;
    let reconciles = async || world.reconciles("provisioner-machine").await;

    let before = reconciles().await;
    for state in 0..8 {
        world.annotate("Machine", &machine, "machinist/driver-state", state.to_string()).await;
        proxy.catch_up(&world).await;
    }
    // The Node of a new machine may still change once or twice.
    let after = reconciles().await;
    assert!(after - before <= 2, "it was woken {} times", after - before);

    world.annotate("Machine", &machine, "any-other", "edit").await;
    until("another annotation has woken it", async || reconciles().await > after).await;
}

#[tokio::test]
async fn dead_nodes_are_replaced_unless_many_die_together() {
    let mut world = World::provisioning(json!({}), &["--machine-health-timeout=1s"]).await;
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-2"])]}))).await;
    world.create(workload("Deployment", "web", "2", json!({})).with(json!({"spec": {"replicas": 4}}))).await;
    world.until_all_run("web", 4).await;
    let first = world.names("Machine").await;
    for machine in &first {
        world.until_condition("Machine", machine, "Ready", "True").await;
    }
    // The VM keeps running, and no kubelet is needed to end its pod.
    world.set_condition(&first[0], "Ready", "False").await;
    world.until_gone("Machine", &first[0]).await;
    world.until_all_run("web", 4).await;

    let mut manager = world.manager.take().unwrap();
    manager.signal(rustix::process::Signal::STOP).unwrap();
    tokio::join!(world.set_condition(&first[1], "Ready", "False"), world.set_condition(&first[2], "Ready", "False"));
    manager.signal(rustix::process::Signal::CONT).unwrap();
    for machine in &first[1..3] {
        let held = world.until_condition("Machine", machine, "Held", "HealingHalted").await;
        assert_eq!(condition(&held, "Ready")["status"], "False");
    }
    assert_eq!((world.vms().await.len(), world.live_vms().await), (5, 4));
}

#[tokio::test]
async fn volumes_decide_the_zone_and_how_many_pods_share_a_node() {
    let world = World::provisioning(json!({}), &[]).await;
    world
        .create_all([
            provisioner("own", json!({"requirements": [one_of(TYPE, &["c-2"])]})),
            pending("first", "2", json!({})),
        ])
        .await;
    let known = name(&world.until_placed("first").await);
    let object = |version: &str, kind: &str, name: &str, body: Value| {
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}}).with(body)
    };
    let limit = json!({"spec": {"drivers": [{"name": "disk.test", "nodeID": "a", "allocatable": {"count": 2}}]}});
    let late = json!({"provisioner": "disk.test", "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": [{"matchLabelExpressions": [{"key": ZONE, "values": ["zone-b"]}]}]});
    world
        .create_all([
            object("storage.k8s.io/v1", "CSINode", &known, limit),
            object("storage.k8s.io/v1", "StorageClass", "late", late),
        ])
        .await;
    let claim = |name: &str, spec: Value| {
        object(
            "v1",
            "PersistentVolumeClaim",
            name,
            json!({"spec": json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}).with(spec)}),
        )
    };
    let user = |name: &str| {
        pending(name, "100m", json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}))
    };
    let names = ["db-1", "db-2", "db-3"];
    for name in names {
        let volume = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "csi": {"driver": "disk.test", "volumeHandle": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [one_of(ZONE, &["zone-c"])]}]}},
        });
        world
            .create_all([
                object("v1", "PersistentVolume", name, json!({"spec": volume})),
                claim(name, json!({"volumeName": name})),
            ])
            .await;
    }
    for name in names {
        world.until_object("PersistentVolumeClaim", name, |claim| claim["status"]["phase"] == "Bound").await;
    }
    world.create(claim("fresh", json!({"storageClassName": "late"}))).await;
    world.create_all(names.into_iter().chain(["fresh", "lost"]).map(user)).await;
    world.until_warning("lost", "its PersistentVolumeClaim lost does not exist").await;
    world.until_all_run("db", 3).await;
    // kube-scheduler has chosen a node, and waits for a CSI driver that does not exist.
    world
        .until_object("PersistentVolumeClaim", "fresh", |claim| {
            says(&claim["metadata"]["annotations"], "selected-node")
        })
        .await;
    let mut zones: Vec<String> = world.vms().await.into_iter().map(|vm| vm.zone).collect();
    zones.sort();
    assert_eq!(zones, ["zone-a", "zone-b", "zone-c", "zone-c"]);
}
