//! A driver's quota, which pools of every kind plan within.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{assert_prints, web};
use crate::harness::autoscaler::replica;
use crate::harness::node_pool::{never_consolidated, node_pool};
use crate::harness::objects::name;
use crate::harness::provisioner::pending;
use crate::harness::{World, until};

const BEYOND: &str = "another machine would exceed the cloud's quota of 9 cores";

fn catalogue() -> Value {
    let offerings = [json!({"zone": "zone-a", "price": 1})];
    json!({"cpuQuota": 9, "instanceTypes": [{"name": "m-4", "capacity": {"cpu": 4, "memory": "8Gi"}, "offerings": offerings}]})
}

#[tokio::test]
async fn pools_share_the_quota_and_pods_events_status_and_plan_name_it() {
    let world = World::with_node_pools(Some(catalogue()), &[]).await;
    world
        .create(node_pool("fixed", json!({"taints": [{"key": "own", "effect": "NoSchedule"}]}), json!({"replicas": 1})))
        .await;
    world.until_claims("fixed", &["m-4"]).await;
    world.create_all([node_pool("own", json!({}), never_consolidated()), web(3, "3")]).await;
    world.until_claims("own", &["m-4"]).await;
    let pods: Vec<String> = world.list("Pod").await.iter().map(name).collect();
    world.until_event_about_one_of(&pods, "FailedScheduling", BEYOND).await;
    let blocked = format!("2 pending pods get no machine: {BEYOND}");
    until("the launches are published", async || world.inspect("status").await.contains(&blocked)).await;
    world.sandbox.write("more.yaml", &pending("more", "3", json!({})).to_string()).unwrap();
    assert_prints(&world, "plan -f more.yaml", BEYOND).await;

    world.patch("NodePool", "fixed", json!({"spec": {"replicas": 2}})).await;
    assert_prints(&world, "status", &format!("It has fewer machines than replicas: {BEYOND}")).await;

    // What one pool gives back, the other gets.
    world.delete("NodePool", "fixed").await;
    world.until_claims("own", &["m-4"; 2]).await;
    assert!(world.events_with_reason("InsufficientCapacityError").await.is_empty());
}

#[tokio::test]
async fn a_node_group_grows_only_within_the_quota() {
    let mut world = World::for_groups(Api::Gardener, "").await;
    world.start_cloud_offering(&catalogue()).await;
    world.create(world.group("pool", "a", [0, 0, 5])).await;
    let pods = ["one", "two", "three"];
    for pod in pods {
        world.create_unschedulable(replica(pod, "3", json!({}))).await;
    }
    world.start_manager(&[]).await;
    world.until_group("pool", json!({"health": {"nodeCounts": {"registered": {"ready": 2}}}})).await;
    world.until_event_about_one_of(&pods, "NotTriggerScaleUp", BEYOND).await;
    assert_eq!(world.get("MachineDeployment", "pool").await["spec"]["replicas"], 2);
}
