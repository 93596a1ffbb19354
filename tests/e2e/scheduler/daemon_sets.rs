//! A DaemonSet whose pod does not fit on a node that was there before it.

use serde_json::{Value, json};

use super::{deployment, term};
use crate::harness::node_pool::{never_consolidated, node_pool};
use crate::harness::objects::{Merge, name};
use crate::harness::provisioner::{containers, of_types, workload};
use crate::harness::{World, until, until_some};

fn agent(cpu: &str) -> Value {
    workload("DaemonSet", "agent", cpu, json!({}))
}

#[tokio::test]
async fn pods_are_moved_to_make_room_and_their_group_grows_for_them() {
    let world = World::with_buffers().await;
    world.create_all([world.group("pool", "a", [1, 1, 2]), deployment("web", 3, "1200m", json!({}))]).await;
    world.until_all_run("web", 3).await;
    let node = world.names("Node").await.remove(0);

    world.create(agent("1")).await;
    world.until_event(&node, "MakingRoom", "so that default/agent").await;
    world.until_all_run("agent", 2).await;
    world.until_all_run("web", 3).await;
    world.until_vms(&["m-4"; 2]).await;
    assert!(world.names("Node").await.contains(&node));
    assert_eq!(world.evicted().len(), 1);
}

#[tokio::test]
async fn a_node_is_opened_again_if_room_was_not_all_that_the_pod_lacked() {
    let world = World::with_buffers().await;
    world.create_all([world.group("pool", "a", [1, 1, 2]), deployment("web", 3, "1200m", json!({}))]).await;
    world.create(deployment("rival", 1, "10m", json!({}))).await;
    world.until_all_run("web", 3).await;
    world.until_all_run("rival", 1).await;
    let node = world.names("Node").await.remove(0);

    let apart = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term("kubernetes.io/hostname", "rival")]});
    world.create(workload("DaemonSet", "agent", "1", json!({"affinity": {"podAntiAffinity": apart}}))).await;
    let pod = name(&until_some("agent has a pod", async || world.pods_of("agent").await.pop()).await);
    world.until_event(&pod, "DaemonSetDoesNotFit", "refuses it for another reason").await;
    until("the Node is open", async || world.get("Node", &node).await["spec"]["unschedulable"].is_null()).await;
    assert_eq!(world.evicted().len(), 1);
}

#[tokio::test]
async fn a_node_that_is_too_small_is_replaced_within_the_budget_unless_no_size_would_do() {
    let mut world = World::with_buffers().await;
    let closed = never_consolidated().with(json!({"disruption": {"budgets": [{"nodes": "0"}]}}));
    world.create_all([node_pool("own", of_types(&["c-2", "c-4"]), closed), deployment("web", 1, "1", json!({}))]).await;
    world.until_all_run("web", 1).await;

    world.create(workload("DaemonSet", "giant", "64", json!({}))).await;

    let giant = until_some("giant has a pod", async || world.pods_of("giant").await.pop()).await;
    world.until_event(&name(&giant), "DaemonSetDoesNotFit", "cannot launch a large enough node").await;
    world.delete("DaemonSet", "giant").await;
    // An upgrade finds a machine of an earlier release, and a pod that is pending already.
    world.manager = None;
    let stored = world.list("NodeClaim").await.remove(0);
    let claim = name(&stored);
    let launch = stored["metadata"]["annotations"]["machinist/launch"].as_str().unwrap();
    let launch = serde_json::from_str::<Value>(launch).unwrap().with(json!({"format": null}));
    world.annotate("NodeClaim", &claim, "machinist/launch", launch.to_string()).await;
    world.create(agent("2500m")).await;
    let pod = name(&until_some("agent has a pod", async || world.pods_of("agent").await.pop()).await);
    world.start_eager_manager().await;
    world.until_event(&pod, "DaemonSetDoesNotFit", "an upgrade replaces no VM").await;

    world.delete("Pod", &pod).await;
    world.until_condition("NodeClaim", &claim, "Drifted", "DaemonSetDoesNotFit").await;
    world.until_condition("NodeClaim", &claim, "Stays", "Budget").await;
    assert_eq!((world.instance_types().await, world.evicted()), (vec!["c-2".to_owned()], Vec::new()));

    world.edit_node_pool("own", json!({}), json!({"disruption": {"budgets": [{"nodes": "1"}]}})).await;
    world.until_vms(&["c-4"]).await;
    world.until_all_run("agent", 1).await;
    world.until_all_run("web", 1).await;
    assert_eq!(world.vms().await.len(), 2);
}

#[tokio::test]
async fn a_static_pool_keeps_the_larger_size_and_no_pod_moves_for_a_port_that_is_taken() {
    let world = World::with_buffers().await;
    let with_port = |cpu| {
        let mut containers = containers(cpu, "100Mi");
        containers[0]["ports"] = json!([{"containerPort": 9100, "hostPort": 9100}]);
        json!({"containers": containers})
    };
    let pool = node_pool("own", of_types(&["c-2", "c-4"]), json!({"replicas": 1}));
    world.create_all([pool, deployment("web", 1, "", with_port("1200m"))]).await;
    world.until_all_run("web", 1).await;
    world.create(workload("DaemonSet", "exporter", "", with_port("900m"))).await;
    let exporter = until_some("exporter has a pod", async || world.pods_of("exporter").await.pop()).await;
    world.until_event(&name(&exporter), "DaemonSetDoesNotFit", "has its host port").await;
    assert_eq!((world.vms().await.len(), world.evicted()), (1, Vec::new()));

    world.delete("DaemonSet", "exporter").await;
    world.create(agent("900m")).await;
    let larger = name(&world.until_claims("own", &["c-4"]).await[0]);
    world.until_all_run("agent", 1).await;
    world.annotate("NodeClaim", &larger, "machinist/restart", "true").await;
    world.until_gone("NodeClaim", &larger).await;
    assert_eq!(world.instance_types().await, ["c-2", "c-4", "c-4"]);
}
