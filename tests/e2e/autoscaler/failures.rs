//! Scale-ups that fail, and scale-downs that are interrupted.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::autoscaler::{MIN, NO_SCALE_DOWN_DELAY, group_status, replica};
use crate::harness::cluster_api::for_both_apis;
use crate::harness::objects::{Merge, class, is_deleted, name, says};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

for_both_apis!(f18_the_same_pods_go_to_the_next_group, f17_f19_only_the_chosen_machine_goes_wherever_the_manager_dies);

const DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const TO_BE_DELETED: &str = "ToBeDeletedByClusterAutoscaler";

async fn f18_the_same_pods_go_to_the_next_group(api: Api) {
    let mut world = World::for_groups(api, "").await;
    world
        .create_classes([
            class("full", json!({"fault": "OutOfCapacity"})),
            class("silent", json!({"fault": "NeverJoins"})),
        ])
        .await;
    let brief =
        json!({"metadata": {"annotations": {"cluster.x-k8s.io/autoscaling-options-maxnodeprovisiontime": "3s"}}});
    let groups = [
        world.group("first", "full", [0, 0, 5]),
        world.group("second", "silent", [0, 0, 5]).with(brief),
        world.group("third", "a", [0, 0, 5]),
    ];
    let metadata = json!({"name": "cluster-autoscaler-priority-expander", "namespace": "kube-system"});
    let priorities = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"priorities": "30: [first]\n20: [sec.*d]\n10: ['.*']"}});
    world.create_all(groups.into_iter().chain([priorities])).await;
    for pod in ["one", "two"] {
        world.create_unschedulable(replica(pod, "3", json!({}))).await;
    }
    world.start_manager(&["--expander=priority"]).await;
    world
        .until_group("third", json!({"health": {"nodeCounts": {"registered": {"ready": 2}}, "cloudProviderTarget": 2}}))
        .await;

    let backed_off = |code| json!({"health": {"cloudProviderTarget": 0}, "scaleUp": {"status": "Backoff", "backoffInfo": {"errorCode": code}}});
    world
        .until_group("first", backed_off(if api == Api::Gardener { "ResourceExhausted" } else { "ProvisioningFailed" }))
        .await;
    let status = world.until_group("second", backed_off("timeout")).await;
    assert!(
        says(&group_status(&status, "first")["scaleUp"], "capacity")
            && says(&group_status(&status, "second")["scaleUp"], "second after 3s")
    );
    world.until_event("cluster-autoscaler-status", "ScaleUpFailed", "first").await;
    world.until_event("cluster-autoscaler-status", "ScaleUpTimedOut", "second").await;
    until("only the third group's machines are left", async || world.names("Machine").await.len() == 2).await;

    world.start_manager(&["--expander=priority"]).await;
    world.create_unschedulable(replica("three", "3", json!({}))).await;
    let after = world.until_group("third", json!({"health": {"cloudProviderTarget": 3}})).await;
    for group in ["first", "second"] {
        assert_eq!(
            group_status(&after, group)["scaleUp"]["lastTransitionTime"],
            group_status(&status, group)["scaleUp"]["lastTransitionTime"]
        );
    }
    assert!(world.vms().await.iter().filter(|vm| vm.name.starts_with("second")).count() <= 2);

    // A group is not lowered below its minimum, and the machine that never joins counts as long unregistered.
    world.annotate("MachineDeployment", "second", MIN, "1").await;
    let counts = json!({"longUnregistered": 1, "unregistered": 0});
    let status = world
        .until_group(
            "second",
            json!({"health": {"cloudProviderTarget": 1, "nodeCounts": counts}, "scaleUp": {"status": "Backoff"}}),
        )
        .await;
    assert_eq!(status["clusterWide"]["health"]["nodeCounts"]["longUnregistered"], 1);
    world
        .annotate("MachineDeployment", "second", "cluster.x-k8s.io/autoscaling-options-maxnodeprovisiontime", "1h")
        .await;
    world.until_group("second", json!({"health": {"nodeCounts": {"longUnregistered": 0, "unregistered": 1}}})).await;

    world
        .forbid(
            "UPDATE",
            "machinedeployments",
            &format!("label {} third probe=1", if api == Api::Gardener { "mcd" } else { "md" }),
        )
        .await;
    world.create_unschedulable(replica("waiting-1", "3", json!({}))).await;
    world.create_unschedulable(replica("waiting-2", "3", json!({}))).await;
    world
        .until_group(
            "third",
            json!({"scaleUp": {"status": "Backoff", "backoffInfo": {"errorCode": "cloudProviderError"}}}),
        )
        .await;
    world.until_event("waiting-2", "NotTriggerScaleUp", "3 in backoff after failed scale-up").await;
}

async fn until_only(world: &World, names: &[String]) {
    until("the others are gone", async || world.names("Machine").await == names && world.names("Node").await == names)
        .await;
}

async fn f17_f19_only_the_chosen_machine_goes_wherever_the_manager_dies(api: Api) {
    let mut world = World::for_groups(api, "").await;
    world.start_manager(&[]).await;
    world.create(world.group("pool", "a", [1, 9, 9])).await;
    world.until_rolled_out().await;
    let mut names = world.names("Machine").await;
    for name in &names {
        world.annotate("Node", name, DISABLED, "true").await;
    }
    // Another autoscaler once marked this machine for deletion, and then gave up.
    let mark =
        if api == Api::Gardener { "machinepriority.machine.sapcloud.io" } else { "cluster.x-k8s.io/delete-machine" };
    world.annotate("Machine", &names[0], mark, "1").await;

    let proxy = Proxy::start(&world).await;
    for writes in 1..=6 {
        world.manager = None;
        let chosen = names.pop().unwrap();
        world.create(replica(&format!("guest-{writes}"), "100m", json!({"nodeName": chosen}))).await;
        world.annotate("Node", &chosen, DISABLED, Value::Null).await;
        proxy.cut_after_writes_to(&["/machine", "/nodes"], writes);
        world.start_manager(&[&NO_SCALE_DOWN_DELAY[..], &["--kubeconfig=proxy.kubeconfig"]].concat()).await;
        until("the manager is cut off", async || proxy.is_down()).await;
        world.start_manager(&NO_SCALE_DOWN_DELAY).await;
        until_only(&world, &names).await;
        world.until_rolled_out().await;
    }
    assert_eq!(
        (world.get("MachineDeployment", "pool").await["spec"]["replicas"].take(), world.vms().await.len()),
        (3.into(), 9)
    );

    // A removal that is no longer needed is undone.
    world.manager = None;
    world
        .patch(
            "Node",
            &names[1],
            json!({"spec": {"taints": [{"key": TO_BE_DELETED, "value": "1", "effect": "NoSchedule"}]}}),
        )
        .await;
    let flags = [&NO_SCALE_DOWN_DELAY[..], &["--autoscaler-scaledown-annotation-during-rollout=false"]].concat();
    world.start_manager(&flags).await;
    world.until_object("Node", &names[1], |node| !says(&node["spec"], TO_BE_DELETED)).await;

    // The chosen machine goes during a stuck rollout too, whether or not the rollout is paused.
    world.create_classes([class("never", json!({"fault": "NeverJoins"}))]).await;
    world
        .edit_pool(
            json!({"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}).with(world.of_class("never")),
        )
        .await;
    until("the rollout has begun", async || world.vms().await.len() == 10).await;
    for paused in [false, true] {
        world.edit_pool(json!({"paused": paused})).await;
        let chosen = names.pop().unwrap();
        world.annotate("Node", &chosen, DISABLED, Value::Null).await;
        world.until_gone("Machine", &chosen).await;
        world
            .until_pool(|pool| pool["spec"]["replicas"] == names.len() && pool["status"]["replicas"] == names.len() + 1)
            .await;
        let staying = world
            .list("Machine")
            .await
            .into_iter()
            .filter(|machine| !is_deleted(machine) && names.contains(&name(machine)));
        assert_eq!((staying.count(), world.vms().await.len()), (names.len(), 10));
    }
}
