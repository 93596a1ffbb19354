//! A rollout's drains wait for room, and the rollout still ends.

use machinist::api::crds::Api;
use serde_json::json;

use super::deployment;
use crate::harness::cluster_api::for_both_apis;
use crate::harness::objects::{self, Merge, class, name};
use crate::harness::provisioner::{provisioner, workload};
use crate::harness::{World, extend_timeout, until};

for_both_apis!(a_pod_waits_on_its_old_node_until_a_new_one_is_ready);

async fn pool_of(world: &World, instance_type: &str, replicas: u32, [surge, unavailable]: [u32; 2]) {
    world.patch("MachineClass", "a", json!({"providerSpec": {"instanceType": instance_type}})).await;
    world.patch("MachineClass", "b", json!({"providerSpec": {"instanceType": "c-4", "bootTime": "2s"}})).await;
    world.create(world.pool(replicas, surge, unavailable)).await;
    until_open(world).await;
}

async fn until_open(world: &World) {
    world.until_rolled_out().await;
    until("the Nodes are open", async || world.list("Node").await.iter().all(|node| node["spec"]["taints"].is_null()))
        .await;
}

async fn a_pod_waits_on_its_old_node_until_a_new_one_is_ready(api: Api) {
    let mut world = World::of(api).await;
    world.sandbox.start_controllers().await.unwrap();
    pool_of(&world, "c-4", 3, [1, 1]).await;
    world.create(deployment("web", 3, "3", json!({}))).await;
    world.until_all_run("web", 3).await;
    let first = world.names("Pod").await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.until_all_run("web", 3).await;
    let mut evicted = world.evicted();
    evicted.sort();
    assert_eq!((evicted, world.refused_or_preempted().await), (first, Vec::new()));
}

#[tokio::test]
async fn a_pod_waits_on_its_node_until_another_has_been_updated_in_place() {
    let world = World::full().await;
    let bounds = json!({"maxSurge": 0, "maxUnavailable": 2, "orchestrationType": "Auto"});
    let strategy = json!({"type": "InPlaceUpdate", "inPlaceUpdate": bounds});
    world.create(objects::deployment("pool", 3).with(json!({"spec": {"strategy": strategy}}))).await;
    until_open(&world).await;
    world.create(deployment("web", 2, "3", json!({}))).await;
    world.until_all_run("web", 2).await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.until_all_run("web", 2).await;
    assert_eq!((world.vms().await.len(), world.refused_or_preempted().await), (3, Vec::new()));
    assert!((2..=3).contains(&world.evicted().len()), "{:?}", world.evicted());
}

/// A StatefulSet makes no successor while the evicted pod's object is there.
#[tokio::test]
async fn a_successor_that_a_finalizer_holds_back_does_not_hold_up_another_rollout() {
    extend_timeout();
    let world = World::full().await;
    let labelled = |pool: &str| json!({"spec": {"template": {"spec": {"nodeTemplate": {"metadata": {"labels": {"pool": pool}}}}}}});
    world.create(objects::deployment("other", 1).with(labelled("other"))).await;
    world.create(world.pool(1, 0, 1).with(labelled("pool"))).await;
    let database = workload("StatefulSet", "database", "1", json!({"nodeSelector": {"pool": "other"}}));
    world
        .create(database.with(json!({"spec": {"template": {"metadata": {"finalizers": ["example.com/backup"]}}}})))
        .await;
    world.create(deployment("web", 1, "1", json!({"nodeSelector": {"pool": "pool"}}))).await;
    world.until_all_run("database", 1).await;
    world.until_all_run("web", 1).await;
    world.patch("MachineDeployment", "other", json!({"spec": world.of_class("b")})).await;
    until("the database is evicted", async || world.evicted() == ["database-0"]).await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.until_all_run("web", 1).await;
    assert!(objects::is_deleted(&world.get("Pod", "database-0").await));
}

#[tokio::test]
async fn a_node_whose_pod_fits_no_new_one_goes_last_and_plan_says_so() {
    let world = World::full().await;
    pool_of(&world, "c-8", 3, [1, 0]).await;
    let oldest = world.names("Node").await.remove(0);
    world.kubectl(&format!("cordon --selector=kubernetes.io/hostname!={oldest}")).await;
    world.create(deployment("large", 1, "6", json!({}))).await;
    world.until_all_run("large", 1).await;
    world.kubectl(&format!("uncordon --selector=kubernetes.io/hostname!={oldest}")).await;
    let pod = name(&world.pods_of("large").await[0]);

    let edited = world.pool(3, 1, 0).with(json!({"spec": world.of_class("b")}));
    world.sandbox.write("edit.yaml", &edited.to_string()).unwrap();
    let catalogue = concat!("--catalogue=", env!("CARGO_MANIFEST_DIR"), "/tests/packing/catalogue.yaml");
    let plan =
        world.machinist(&["plan", "--kubeconfig=admin.kubeconfig", "--filename=edit.yaml", catalogue]).await.unwrap();
    assert!(plan.contains(&format!("would wait: default/{pod}")), "{plan}");

    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.until_event(&oldest, "EvictedWithoutRoom", &pod).await;
    let is_deletion =
        |write: &serde_json::Value| write["objectRef"]["resource"] == "machines" && write["verb"] == "delete";
    assert_eq!(world.manager_writes().into_iter().rfind(is_deletion).unwrap()["objectRef"]["name"], oldest);
    assert_eq!(world.evicted(), [pod]);
}

#[tokio::test]
async fn a_pod_that_waits_for_room_is_evicted_before_the_drains_timeout_forces_it() {
    let world = World::full().await;
    pool_of(&world, "c-4", 1, [1, 1]).await;
    world.patch("MachineClass", "b", json!({"providerSpec": {"bootTime": "10m"}})).await;
    world.edit_pool(json!({"template": {"spec": {"drainTimeout": "20s"}}})).await;
    let old = world.names("Machine").await.remove(0);
    world.until_object("Machine", &old, |machine| machine["spec"]["drainTimeout"] == "20s").await;
    world.create(deployment("web", 1, "3", json!({}))).await;
    world.until_all_run("web", 1).await;

    world.roll_to("b").await;
    world.until_condition("Machine", &old, "DrainBlocked", "WaitingForRoom").await;
    world.until_gone("Machine", &old).await;
    assert_eq!((world.evicted().len(), world.events_with_reason("DrainForced").await.len()), (1, 0));
}

#[tokio::test]
async fn a_users_own_scale_down_waits_for_no_room() {
    let world = World::full().await;
    pool_of(&world, "c-4", 2, [1, 0]).await;
    world.create(deployment("web", 2, "3", json!({}))).await;
    world.until_all_run("web", 2).await;
    world.edit_pool(json!({"replicas": 1})).await;
    until("the VM is gone", async || world.live_vms().await == 1).await;
    assert_eq!(world.evicted().len(), 1);
    assert!(world.events_with_reason("EvictedWithoutRoom").await.is_empty());
}

#[tokio::test]
async fn a_provisioner_does_not_consolidate_onto_a_rollouts_surge() {
    let world = World::with_both_kinds_of_pool(&["--consolidate-after=0s"]).await;
    pool_of(&world, "c-4", 2, [1, 0]).await;
    world.edit_pool(json!({"minReadySeconds": 4})).await;
    let own = provisioner("own", json!({"providerRef": {"name": "any"}, "consolidation": {"enabled": true}}));
    world.create(class("any", json!({}))).await;
    world
        .send(http::Method::POST, &crate::harness::rest::path(Api::Provisioner, "Provisioner", ""), &own)
        .await
        .unwrap();
    world.create(deployment("web", 3, "3", json!({}))).await;
    world.until_all_run("web", 3).await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.until_all_run("web", 3).await;
    assert_eq!((world.evicted().len(), world.vms().await.len(), world.live_vms().await), (2, 5, 3));
}
