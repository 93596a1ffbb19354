//! Updating machines in place, with the simulated kubelet as the agent.

use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::monitor::Monitor;
use crate::harness::objects::{Merge, condition, deployment, name, says};

const SELECTED: &str = "node.machine.sapcloud.io/selected-for-update";
const OUTCOME: &str = "machinist/sim-update";

async fn at_rest(replicas: u32, bounds: Value) -> (World, Vec<String>) {
    let world = World::new().await;
    let strategy = json!({"type": "InPlaceUpdate", "inPlaceUpdate": bounds});
    world.create(deployment("pool", replicas).with(json!({"spec": {"strategy": strategy}}))).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    (world, names)
}

async fn until_clean(world: &World, node: &str) {
    let is_clean = |node: &Value| {
        let marks = json!([node["metadata"]["labels"], node["metadata"]["annotations"], node["spec"]]);
        ![
            "-update\":\"true",
            "update-result",
            "failed-reason",
            "scale-down",
            "PreferNoSchedule",
            "critical",
            "unschedulable",
        ]
        .iter()
        .any(|mark| says(&marks, mark))
    };
    world.until_object("Node", node, is_clean).await;
}

#[tokio::test]
async fn ten_machines_of_which_one_fails_keep_their_vms_and_the_floor() {
    let (mut world, names) =
        at_rest(10, json!({"maxSurge": 0, "maxUnavailable": 2, "orchestrationType": "Auto"})).await;
    let vms = world.vms().await;
    let monitor = Monitor::start(&world).await;
    world.annotate("Node", &names[0], OUTCOME, "fail").await;
    world.pin_pod(&names[1]).await;
    world.roll_to("b").await;

    let failed = world.until_phase(&names[0], "InPlaceUpdateFailed").await;
    assert!(says(&failed["status"]["lastOperation"], "it was told to fail"), "{failed}");
    world.until_last_operation(&names[1], "PodDisruptionBudget default/keep").await;
    assert_eq!(condition(&world.get("Node", &names[1]).await, "InPlaceUpdate")["reason"], "SelectedForUpdate");
    world.start_manager(&[]).await;
    world.delete("PodDisruptionBudget", "keep").await;
    world.until_pool(|pool| pool["status"]["updatedReplicas"] == 9 && pool["status"]["availableReplicas"] == 9).await;
    let pool = world.until_pool(|pool| says(&condition(pool, "Progressing"), "of which 1 failed")).await;
    assert_eq!(pool["status"]["failedMachines"][0]["name"], names[0]);
    let node = world.get("Node", &names[0]).await;
    assert_eq!(
        (&node["spec"]["unschedulable"], &condition(&node, "InPlaceUpdate")["reason"]),
        (&json!(true), &json!("UpdateFailed"))
    );
    assert!(world.get("Pod", "guest").await.is_null());

    // Removing the selection label retries the update.
    world.annotate("Node", &names[0], OUTCOME, Value::Null).await;
    world.label("Node", &names[0], SELECTED, Value::Null).await;
    world.until_rolled_out().await;
    for node in &names {
        until_clean(&world, node).await;
    }
    monitor.assert_bounds(&world, 10, 8).await;
    assert_eq!((world.vms().await, world.names("Machine").await), (vms, names));
    assert!(!says(&json!(world.list("Machine").await), "update-result"));
}

#[tokio::test]
async fn a_surge_machine_takes_the_place_of_one_old_machine() {
    let (world, names) = at_rest(3, json!({"maxSurge": 1, "maxUnavailable": 0})).await;
    let monitor = Monitor::start(&world).await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
    monitor.assert_bounds(&world, 4, 3).await;
    let kept = world.list("Machine").await.iter().filter(|machine| names.contains(&name(machine))).count();
    assert_eq!((kept, world.vms().await.len()), (2, 4));
}

#[tokio::test]
async fn a_manual_update_waits_for_the_user_and_can_time_out_be_scaled_and_be_undone() {
    let (world, names) = at_rest(3, json!({"maxSurge": 2, "orchestrationType": "Manual"})).await;
    world.edit_pool(json!({"template": {"spec": {"inPlaceUpdateTimeout": "2s"}}})).await;
    world.until_object("Machine", &names[1], |machine| says(&machine["spec"], "2s")).await;
    world.roll_to("b").await;
    for node in &names {
        let node = world
            .until_object("Node", node, |node| condition(node, "InPlaceUpdate")["reason"] == "CandidateForUpdate")
            .await;
        assert!(says(&node["metadata"]["labels"], "candidate-for-update") && says(&node["spec"], "prefer-no-schedule"));
    }
    world.until_pool(|pool| says(&condition(pool, "Progressing"), "3 machines to be selected by hand")).await;

    world.annotate("Node", &names[1], OUTCOME, "hang").await;
    for node in &names[..2] {
        world.label("Node", node, SELECTED, "true").await;
    }
    world.until_last_operation(&names[1], "gave no result in time").await;
    world.edit_pool(json!({"replicas": 4})).await;
    world.until_pool(|pool| pool["status"]["updatedReplicas"] == 2 && pool["status"]["availableReplicas"] == 3).await;

    // After the rollback, the updated machines are the candidates, and the others are left alone.
    world.roll_to("a").await;
    world.until_pool(|pool| says(&condition(pool, "Progressing"), "2 machines to be selected")).await;
    // The agent finishes after all, but the version that it has installed is no longer wanted.
    world.label("Node", &names[1], "node.machine.sapcloud.io/update-result", "successful").await;
    world.until_pool(|pool| pool["status"]["updatedReplicas"] == 1 && pool["status"]["availableReplicas"] == 4).await;
    world
        .until_object("Node", &names[2], |node| {
            !says(&node["metadata"]["labels"], "candidate") && condition(node, "InPlaceUpdate").is_null()
        })
        .await;
    world.until_object("Node", &names[0], |node| says(&node["metadata"]["labels"], "candidate")).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (4, 4));
}

#[tokio::test]
async fn a_machine_whose_update_has_failed_is_replaced_after_its_health_timeout() {
    let (world, names) = at_rest(2, json!({})).await;
    world.annotate("Node", &names[0], OUTCOME, "fail").await;
    world.edit_pool(json!({"template": {"spec": {"healthTimeout": "1s"}}})).await;
    world.until_object("Machine", &names[0], |machine| says(&machine["spec"], "1s")).await;
    world.roll_to("b").await;
    world.until_gone("Machine", &names[0]).await;
    world.until_rolled_out().await;
    assert!(world.names("Machine").await.contains(&names[1]));
}

#[tokio::test]
async fn the_last_mark_of_an_update_that_was_cut_short_is_removed() {
    const GOAL: &str = "machinist/updating-to";
    let (world, names) = at_rest(1, json!({})).await;
    world.annotate("Machine", &names[0], GOAL, "pool-old").await;
    world.until_object("Machine", &names[0], |machine| machine["metadata"]["annotations"][GOAL].is_null()).await;
}
