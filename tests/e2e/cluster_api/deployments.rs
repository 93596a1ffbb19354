//! Strategies, pauses and changes in place.

use jiff::Timestamp;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{DELETE_MACHINE, PAUSED, world_with};
use crate::harness::cluster_api::{deployment, object};
use crate::harness::monitor::Monitor;
use crate::harness::objects::{Merge, class, class_of, condition, name, says};
use crate::harness::{World, until, until_the_next_second};

async fn classes(world: &World) -> String {
    let mut classes: Vec<String> =
        world.list("Machine").await.iter().map(|machine| class_of(&machine["spec"]).into()).collect();
    classes.sort();
    classes.concat()
}

#[tokio::test]
async fn on_delete_replaces_only_what_is_deleted() {
    let world = world_with(deployment("pool", 3).with(json!({"spec": {"strategy": {"type": "OnDelete"}}}))).await;
    let old = world.names("Machine").await;
    let monitor = Monitor::start(&world).await;
    world.roll_to("b").await;
    world.until_condition("MachineDeployment", "pool", "Progressing", "OnDelete").await;
    world.until_object("Node", &old[0], |node| says(&node["spec"]["taints"], "outdated-revision")).await;
    for (machine, left) in old.iter().zip(["aab", "abb", "bbb"]) {
        world.delete("Machine", machine).await;
        until(left, async || classes(&world).await == left).await;
        world.until_gone("Machine", machine).await;
        for machine in world.names("Machine").await {
            world.until_phase(&machine, "Running").await;
        }
    }
    assert_eq!(world.until_rolled_out().await["status"]["phase"], "Running");
    let extremes = monitor.extremes(&world).await;
    assert_eq!((extremes.max_machines, world.vms().await.len()), (3, 6));
}

#[tokio::test]
async fn the_delete_policy_picks_and_delete_machine_overrides_it() {
    let world = world_with(deployment("pool", 0)).await;
    let mut by_age = Vec::new();
    for replicas in 1..=5 {
        until_the_next_second().await;
        world.edit_pool(json!({"replicas": replicas})).await;
        world.until_rolled_out().await;
        by_age.extend(world.names("Machine").await.into_iter().find(|machine| !by_age.contains(machine)));
    }
    let policy =
        |policy, replicas| json!({"replicas": replicas, "strategy": {"rollingUpdate": {"deletePolicy": policy}}});
    for (edit, goes) in [(policy("Newest", 4), 4), (policy("Oldest", 3), 0), (policy("Oldest", 2), 2)] {
        if goes == 2 {
            world.annotate("Machine", &by_age[goes], DELETE_MACHINE, "").await;
        }
        world.edit_pool(edit).await;
        world.until_rolled_out().await;
        assert!(!world.names("Machine").await.contains(&by_age[goes]), "{goes}");
    }
    let left = world.names("Machine").await;
    world.edit_pool(policy("Random", 1)).await;
    world.until_rolled_out().await;
    assert_eq!(world.names("Machine").await, left[1..]);
}

#[tokio::test]
async fn delete_machine_decides_which_set_shrinks() {
    let world = world_with(deployment("pool", 2).with(json!({"spec": {"strategy": {"type": "OnDelete"}}}))).await;
    let old = world.names("Machine").await;
    world.edit_pool(world.of_class("b").with(json!({"replicas": 4}))).await;
    world.until_pool(|pool| pool["status"]["availableReplicas"] == 4).await;
    let new = world.names("Machine").await.into_iter().find(|machine| !old.contains(machine)).unwrap();
    world.annotate("Machine", &new, DELETE_MACHINE, "").await;
    world.edit_pool(json!({"replicas": 3})).await;
    world.until_gone("Machine", &new).await;
    world.let_the_manager_work().await;
    assert_eq!((classes(&world).await.as_str(), world.vms().await.len()), ("aab", 5));
}

#[tokio::test]
async fn labels_annotations_and_timeouts_change_in_place() {
    let template = |metadata| json!({"template": {"metadata": metadata}});
    let role = "node-role.kubernetes.io/old";
    let remark = "node.cluster.x-k8s.io/note";
    let naming = json!({"machineNamingStrategy": {"template": "{{ .cluster.name }}-w-{{ .random }}"}});
    let first = template(json!({"labels": {role: "", "private": "1"}})).with(naming);
    let world = world_with(deployment("pool", 1).with(json!({"spec": first}))).await;
    let machine = world.names("Machine").await.remove(0);
    assert!(machine.starts_with("main-w-"), "{machine}");
    let node = world.until_object("Node", &machine, |node| node["metadata"]["labels"][role] == "").await;
    assert!(node["metadata"]["labels"]["private"].is_null());

    world.label("Machine", &machine, "foreign", "1").await;
    world.annotate("MachineDeployment", "pool", "owner", "us").await;
    let second = template(json!({"labels": {role: null, "private": null}, "annotations": {remark: "hi"}}));
    world
        .edit_pool(second.with(json!({"minReadySeconds": 1, "template": {"spec": {"nodeDrainTimeout": "90s"}}})))
        .await;
    let is_synced =
        |node: &Value| node["metadata"]["annotations"][remark] == "hi" && node["metadata"]["labels"][role].is_null();
    world.until_object("Node", &machine, is_synced).await;
    let machine = world.get("Machine", &machine).await;
    let sets = world.list("MachineSet").await;
    let labels = &machine["metadata"]["labels"];
    assert!(labels["private"].is_null() && labels["foreign"] == "1" && machine["spec"]["nodeDrainTimeout"] == "90s");
    assert_eq!(labels["machine-template-hash"], sets[0]["spec"]["selector"]["matchLabels"]["machine-template-hash"]);
    assert!(labels["machine-template-hash"].is_string() && labels["cluster.x-k8s.io/set-name"] == name(&sets[0]));
    assert!(sets[0]["metadata"]["annotations"]["owner"] == "us" && sets[0]["spec"]["minReadySeconds"] == 1);
    assert_eq!((sets.len(), world.vms().await.len()), (1, 1));
}

#[tokio::test]
async fn the_annotation_pauses_its_own_object_and_no_other() {
    let world = world_with(deployment("pool", 1)).await;
    let set = world.names("MachineSet").await.remove(0);
    let machine = world.names("Machine").await.remove(0);
    for (kind, name) in [("MachineDeployment", "pool"), ("MachineSet", &set), ("Machine", &machine)] {
        world.annotate(kind, name, PAUSED, "").await;
    }
    world.let_the_manager_work().await;
    world.edit_pool(json!({"replicas": 2})).await;
    world.delete("Machine", &machine).await;
    world.let_the_manager_work().await;
    assert_eq!(world.live_vms().await, 1);

    world.annotate("Machine", &machine, PAUSED, Value::Null).await;
    world.until_gone("Machine", &machine).await;
    world.let_the_manager_work().await;
    assert_eq!(world.names("Machine").await, [""; 0]);
    world.annotate("MachineSet", &set, PAUSED, Value::Null).await;
    let refilled = world
        .until_object("MachineSet", &set, |set| {
            set["status"]["readyReplicas"] == 1 && set["status"]["observedGeneration"] == set["metadata"]["generation"]
        })
        .await;
    assert_eq!(refilled["spec"]["replicas"], 1);
    world.annotate("MachineDeployment", "pool", PAUSED, Value::Null).await;
    world.until_rolled_out().await;
    assert_eq!(world.live_vms().await, 2);
}

/// These are the patches that `clusterctl alpha rollout` sends.
#[tokio::test]
async fn clusterctl_pauses_resumes_restarts_and_undoes() {
    let world = world_with(deployment("pool", 2)).await;
    world.edit_pool(json!({"paused": true})).await;
    world.roll_to("b").await;
    world.until_pool(|pool| condition(pool, "Progressing")["reason"] == "DeploymentPaused").await;
    assert_eq!(world.list("MachineSet").await.len(), 1);
    world.edit_pool(json!({"paused": false})).await;
    world.until_rolled_out().await;
    assert_eq!(classes(&world).await, "bb");

    let sets = world.list("MachineSet").await;
    let earlier = sets.iter().find(|set| world.revision_annotation(set, "revision") == "1").unwrap();
    let template =
        earlier["spec"]["template"].clone().with(json!({"metadata": {"labels": {"machine-template-hash": null}}}));
    world.edit_pool(json!({"template": template})).await;
    world.until_rolled_out().await;
    assert_eq!(
        (classes(&world).await.as_str(), world.names("MachineSet").await),
        ("aa", sets.iter().map(name).collect())
    );

    // `rolloutAfter` is first now, and then a time in the future, when no event will wake the loop.
    for (ahead, revision) in [(0, "4"), (3, "5")] {
        until_the_next_second().await;
        let due = Timestamp::from_second(Timestamp::now().as_second() + ahead).unwrap();
        world.edit_pool(json!({"rolloutAfter": due.to_string()})).await;
        world.until_pool(|pool| world.revision_annotation(pool, "revision") == revision).await;
        assert!(Timestamp::now() >= due);
        world.until_rolled_out().await;
    }
    assert_eq!((world.vms().await.len(), world.live_vms().await), (10, 2));
}

#[tokio::test]
async fn the_phase_says_which_way_it_is_scaling() {
    let world = World::of(Api::ClusterApi).await;
    world.create_classes([class("late", json!({"fault": "NeverJoins"}))]).await;
    world.create(deployment("pool", 2).with(json!({"spec": world.of_class("late")}))).await;
    let up = world.until_pool(|pool| pool["status"]["replicas"] == 2).await;
    assert!(up["status"]["phase"] == "ScalingUp" && condition(&up, "Ready")["reason"] == "NotAvailable");
    world.roll_to("a").await;
    world.until_rolled_out().await;
    let hook = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/test";
    world.edit_pool(json!({"template": {"metadata": {"annotations": {hook: ""}}}})).await;
    for machine in world.names("Machine").await {
        world.until_object("Machine", &machine, |machine| machine["metadata"]["annotations"][hook] == "").await;
    }
    world.edit_pool(json!({"replicas": 1})).await;
    world.until_pool(|pool| pool["status"]["phase"] == "ScalingDown" && pool["status"]["readyReplicas"] == 1).await;
}

#[tokio::test]
async fn a_set_works_without_a_deployment() {
    let world = World::of(Api::ClusterApi).await;
    world.create(object("MachineSet", "alone", deployment("", 0)["spec"].take().with(json!({"replicas": null})))).await;
    let set = world.until_condition("MachineSet", "alone", "Ready", "True").await;
    assert_eq!(set["status"]["selector"], "cluster.x-k8s.io/cluster-name=main,cluster.x-k8s.io/set-name=alone");
    world.kubectl("scale ms alone --replicas=2").await;
    world.until_object("MachineSet", "alone", |set| set["status"]["availableReplicas"] == 2).await;
    world.kubectl("delete ms alone --timeout=120s").await;
    assert_eq!(world.live_vms().await, 0);
}
