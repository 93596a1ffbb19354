//! Keeping machines for debugging.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::objects::{Merge, class, condition, is_deleted, machine, pool, says};

const PRESERVE: &str = "node.machine.sapcloud.io/preserve";

async fn until_preserved(world: &World, node: &str, words: &str) -> Value {
    world.until_object("Node", node, |node| says(&condition(node, "Preserved"), words)).await
}

#[tokio::test]
async fn a_failed_machine_is_drained_kept_and_taken_back_or_let_go() {
    let world = World::new().await;
    let spec = json!({"autoPreserveFailedMachineMax": 1, "template": {"spec": {"healthTimeout": "1s"}}});
    world.create(pool(3, 1, 0).with(json!({"spec": spec}))).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world.pin_pod(&names[0]).await;
    world.set_condition(&names[0], "KernelDeadlock", "True").await;
    until_preserved(&world, &names[0], "could not be drained").await;
    world.delete("PodDisruptionBudget", "keep").await;
    let node = until_preserved(&world, &names[0], "drained successfully").await;
    assert_eq!(condition(&node, "Preserved")["reason"], "Preserved by MCM.");
    assert!(says(&node["spec"]["taints"], "sapcloud.io/preserved") && node["spec"]["unschedulable"].is_null());
    assert!(says(&node["metadata"]["annotations"], "scale-down-disabled") && world.get("Pod", "guest").await.is_null());
    let kept = world.until_pool(|pool| pool["status"]["preservedFailedReplicas"] == 1).await;
    assert!(kept["status"]["failedMachines"].is_null() && condition(&kept, "Available")["status"] == "True");
    assert_eq!(world.vms().await.len(), 3);

    // The preserved machine does not hold up healing, and the limit leaves no room to preserve another.
    world.set_condition(&names[1], "KernelDeadlock", "True").await;
    world.until_gone("Machine", &names[1]).await;

    world.set_condition(&names[0], "KernelDeadlock", "False").await;
    until_preserved(&world, &names[0], "Preservation stopped.").await;
    world.until_object("Node", &names[0], |node| !says(&node["spec"], "preserved")).await;
    assert!(!says(&world.until_phase(&names[0], "Running").await["metadata"]["annotations"], "preserve"));

    world.edit_pool(json!({"template": {"spec": {"machinePreserveTimeout": "3s"}}})).await;
    world.until_object("Machine", &names[2], |machine| says(&machine["spec"], "3s")).await;
    world.until_rolled_out().await;
    // A second finalizer keeps the Machine until the test has read the record of its short preservation.
    let finalizers = json!(["machine.sapcloud.io/machine-controller-manager", "test/unread"]);
    world.patch("Machine", &names[2], json!({"metadata": {"finalizers": finalizers}})).await;
    world.set_condition(&names[2], "KernelDeadlock", "True").await;
    world.until_object("Machine", &names[2], |machine| says(&machine["status"], "preserveExpiryTime")).await;
    world
        .until_object("Machine", &names[2], |machine| machine["metadata"]["finalizers"] == json!(["test/unread"]))
        .await;
    world.patch("Machine", &names[2], json!({"metadata": {"finalizers": null}})).await;
    world.until_gone("Machine", &names[2]).await;
}

#[tokio::test]
async fn the_nodes_annotation_wins_and_a_preserved_machine_is_the_last_to_go_on_an_older_crd_too() {
    let mut world = World::bare(&Api::Gardener.manifests().replace("preserveExpiryTime:", "somethingElse:")).await;
    world.start_cloud(&[]).await;
    world.start_manager(&[]).await;
    world.create(class("a", json!({}))).await;
    world.create(pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world.annotate("Machine", &names[0], PRESERVE, "false").await;
    world.annotate("Machine", &names[0], "machinepriority.machine.sapcloud.io", "1").await;
    world.annotate("Node", &names[0], PRESERVE, "now").await;
    until_preserved(&world, &names[0], "Preserved by user.").await;
    world
        .until_object("Machine", &names[0], |machine| {
            let annotations = &machine["metadata"]["annotations"];
            annotations[PRESERVE].is_null()
                && annotations["node.machine.sapcloud.io/last-applied-node-preserve-value"] == "now"
        })
        .await;

    world.annotate("Node", &names[0], PRESERVE, "yes").await;
    world.until_warning(&names[0], "use now, when-failed or false").await;
    world.edit_pool(json!({"replicas": 1})).await;
    world.until_gone("Machine", &names[1]).await;
    assert!(!is_deleted(&world.get("Machine", &names[0]).await));

    world.annotate("Node", &names[0], PRESERVE, Value::Null).await;
    until_preserved(&world, &names[0], "Preservation stopped.").await;
    world.until_object("Node", &names[0], |node| !says(&node["metadata"]["annotations"], "scale-down")).await;

    let brief = json!({"metadata": {"annotations": {PRESERVE: "now"}}, "spec": {"machinePreserveTimeout": "2s"}});
    world.create(machine("brief", "a").with(brief)).await;
    world
        .until_object("Machine", "brief", |machine| {
            machine["metadata"]["annotations"][PRESERVE].is_null()
                && !says(&machine["metadata"]["annotations"], "until")
        })
        .await;
}
