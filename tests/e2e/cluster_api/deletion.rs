//! Hooks, the drain, volumes, and their timeouts.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::cluster_api::machine;
use crate::harness::objects::{Merge, condition, is_deleted, pod};

const PRE_DRAIN: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/test";
const PRE_TERMINATE: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/test";

/// Starts a world whose Machine `one` has a pod that may not be evicted, and a volume that stays attached.
async fn world_with_blocked_machine(settings: Value) -> World {
    let world = World::of(Api::ClusterApi).await;
    world.create(machine("one", "a").with(settings)).await;
    world.until_phase("one", "Running").await;
    world.pin_pod("one").await;
    let attached = json!([{"name": "kubernetes.io/csi/csi^1", "devicePath": ""}]);
    world.patch("Node", "one", json!({"status": {"volumesAttached": attached}})).await;
    world
}

#[tokio::test]
async fn each_step_waits_for_the_one_before() {
    let world =
        world_with_blocked_machine(json!({"metadata": {"annotations": {PRE_DRAIN: "", PRE_TERMINATE: ""}}})).await;
    let told = |name, how| pod(name, "one").with(json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": how}}}));
    world.create_all([told("stays", "skip"), told("job", "wait-completed")]).await;
    world.until_object("Pod", "job", |pod| pod["status"]["phase"] == "Running").await;
    world.delete("Machine", "one").await;
    let held = world.until_condition("Machine", "one", "PreDrainDeleteHookSucceeded", PRE_DRAIN).await;
    assert!(held["status"]["phase"] == "Deleting" && world.get("Node", "one").await["spec"]["unschedulable"] != true);

    world.annotate("Machine", "one", PRE_DRAIN, Value::Null).await;
    world.until_condition("Machine", "one", "DrainingSucceeded", "keep").await;
    assert_eq!(world.get("Node", "one").await["spec"]["unschedulable"], true);
    world.delete("PodDisruptionBudget", "keep").await;
    world.until_gone("Pod", "guest").await;
    world.until_condition("Machine", "one", "DrainingSucceeded", "job").await;
    assert!(!is_deleted(&world.get("Pod", "job").await));
    world.patch("Pod", "job", json!({"status": {"phase": "Succeeded"}})).await;

    let waiting = world.until_condition("Machine", "one", "VolumeDetachSucceeded", "WaitingForVolumeDetach").await;
    assert_eq!(condition(&waiting, "DrainingSucceeded")["status"], "True");
    world.patch("Node", "one", json!({"status": {"volumesAttached": null}})).await;
    world.until_condition("Machine", "one", "PreTerminateDeleteHookSucceeded", PRE_TERMINATE).await;
    assert!(world.live_vms().await == 1 && !is_deleted(&world.get("Pod", "stays").await));
    world.annotate("Machine", "one", PRE_TERMINATE, Value::Null).await;
    world.until_gone("Machine", "one").await;
    assert!(world.live_vms().await == 0 && world.get("Node", "one").await.is_null());
}

#[tokio::test]
async fn timeouts_and_exclusions_end_the_waits_and_delete_no_pod() {
    let excluded = ["exclude-node-draining", "exclude-wait-for-node-volume-detach"]
        .map(|key| format!("machine.cluster.x-k8s.io/{key}"));
    for (drain, volumes) in [
        (json!({"spec": {"nodeDrainTimeout": "1s"}}), json!({"spec": {"nodeVolumeDetachTimeout": "1s"}})),
        (
            json!({"metadata": {"annotations": {&excluded[0]: ""}}}),
            json!({"metadata": {"annotations": {&excluded[1]: ""}}}),
        ),
    ] {
        let world = world_with_blocked_machine(json!({})).await;
        world.delete("Machine", "one").await;
        world.until_condition("Machine", "one", "DrainingSucceeded", "keep").await;
        world.patch("Machine", "one", drain).await;
        world.until_condition("Machine", "one", "VolumeDetachSucceeded", "WaitingForVolumeDetach").await;
        world.patch("Machine", "one", volumes).await;
        world.until_gone("Machine", "one").await;
        assert!(world.live_vms().await == 0 && !is_deleted(&world.get("Pod", "guest").await));
    }
}
