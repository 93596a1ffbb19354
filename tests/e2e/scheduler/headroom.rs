//! CapacityBuffers, with each kind of pool.

use engine::schedule::resources::price;
use machinist::api::crds::{Api, capacity_buffer};
use serde_json::{Value, json};

use super::deployment;
use crate::harness::World;
use crate::harness::node_pool::{self, node_pool};
use crate::harness::objects::{Merge, condition, name, says};
use crate::harness::provisioner::{buffer, of_types, pending, pod_template, provisioner};

fn spare(replicas: u32, cpu: &str) -> [Value; 2] {
    [pod_template("spare", cpu, json!({})), buffer("spare", json!({"replicas": replicas}))]
}

fn eager_pool(types: &[&str], spec: Value) -> Value {
    let disruption = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    node_pool("own", of_types(types), json!({"disruption": disruption}).with(spec))
}

async fn until_room(world: &World, words: &str) -> Value {
    world.until_condition("CapacityBuffer", "spare", "Provisioning", words).await
}

/// The `pool` has machines of the type `kind`, each of which holds one pod of 3 cores.
async fn a_burst_takes_the_room_and_the_room_is_made_again(mut world: World, pool: Value, kind: &str) {
    world.create(pool).await;
    world.create_all(spare(2, "3")).await;
    let status = until_room(&world, "2 of 2 pods have room").await["status"].take();
    assert_eq!((&status["replicas"], &status["podTemplateRef"]["name"]), (&json!(2), &json!("spare")));
    world.until_vms(&[kind; 2]).await;
    assert!(world.names("Pod").await.is_empty());
    let headroom = world.names("Node").await;
    world.until_printed(&format!("explain node/{}", headroom[0]), "spare").await;

    // A new manager has to learn what the empty nodes are for before it removes any.
    world.start_eager_manager().await;
    world.until_metric(r#"state="ready"} 2"#).await;
    world.until_idle().await;
    assert_eq!((world.names("Node").await, world.vms().await.len()), (headroom.clone(), 2));

    world.create(deployment("web", 2, "3", json!({}))).await;
    world.until_all_run("web", 2).await;
    for pod in world.pods_of("web").await {
        assert!(headroom.iter().any(|node| pod["spec"]["nodeName"] == *node), "{pod}");
    }
    assert!(!world.refused_or_preempted().await.iter().any(|pod| pod.starts_with("web")));
    world.until_vms(&[kind; 4]).await;
    until_room(&world, "2 of 2 pods have room").await;

    world.scale("web", 0).await;
    world.until_vms(&[kind; 2]).await;
    world.delete("CapacityBuffer", "spare").await;
    world.until_vms(&[]).await;
    assert_eq!(world.vms().await.len(), 4);
}

#[tokio::test]
async fn a_node_pool_keeps_headroom() {
    let pool = eager_pool(&["c-4"], json!({}));
    a_burst_takes_the_room_and_the_room_is_made_again(World::with_buffers().await, pool, "c-4").await;
}

#[tokio::test]
async fn a_provisioner_keeps_headroom() {
    let mut world = World::with_buffers().await;
    world.api = Api::Provisioner;
    let pool = provisioner("own", of_types(&["c-4"]).with(json!({"ttlSecondsAfterEmpty": 0})));
    a_burst_takes_the_room_and_the_room_is_made_again(world, pool, "c-4").await;
}

#[tokio::test]
async fn a_node_group_keeps_headroom() {
    let world = World::with_buffers().await;
    let pool = world.group("pool", "a", [0, 0, 9]);
    a_burst_takes_the_room_and_the_room_is_made_again(world, pool, "m-4").await;
}

#[tokio::test]
async fn consolidation_moves_headroom_to_the_cheapest_machine_and_its_price_is_shown() {
    let world = World::with_buffers().await;
    let source = json!({"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "web"}, "percentage": 50});
    world.create_all([eager_pool(&["c-16"], json!({})), deployment("web", 2, "1500m", json!({}))]).await;
    world.until_all_run("web", 2).await;
    world.sandbox.write("spare.json", &buffer("spare", source.clone()).to_string()).unwrap();
    world.until_printed("plan -f spare.json", "spare 1 1 0").await;
    world.create(buffer("spare", source)).await;
    until_room(&world, "1 of 1 pods have room").await;

    // The buffer has one of the machine's three equal pods.
    let share = price(world.vms().await[0].price_micros.div_ceil(3000) * 1000);
    world.until_printed("status", &format!("spare 1 1 0 {share}")).await;
    world.until_metric("machinist_headroom_price_per_hour{").await;

    // The two pods alone fit on four cores.
    world.edit_node_pool("own", of_types(&["c-4", "c-16"]), json!({})).await;
    world.until_vms(&["c-4"; 2]).await;
    until_room(&world, "1 of 1 pods have room").await;
    world.delete("CapacityBuffer", "spare").await;
    world.until_vms(&["c-4"]).await;
    assert_eq!(world.vms().await.len(), 3);
}

#[tokio::test]
async fn a_count_is_capped_at_the_limit_where_real_pods_come_first() {
    let world = World::with_buffers().await;
    world.create(eager_pool(&["c-4"], json!({"limits": {"cpu": 8}}))).await;
    world.create_all(spare(2_000_000_000, "3")).await;
    until_room(&world, "2 of 2000000000 pods have room").await;
    world.until_condition("CapacityBuffer", "spare", "Limited", "limit").await;
    world.until_vms(&["c-4"; 2]).await;

    // Giving up the headroom would not help this pod.
    world.edit_node_pool("own", of_types(&["c-4", "c-8", "c-16"]), json!({})).await;
    world.create(pending("giant", "12", json!({}))).await;
    world.until_warning("giant", "limit").await;
    world.let_the_planner_work().await;
    world.until_printed("status", "spare 2000000000 2 0").await;

    // This one fits within the limit, which the empty nodes use up.
    world.create(deployment("large", 1, "7", json!({}))).await;
    world.until_all_run("large", 1).await;
    world.until_vms(&["c-8"]).await;
    until_room(&world, "0 of 2000000000 pods have room").await;
}

#[tokio::test]
async fn a_count_is_capped_at_the_quota_where_real_pods_come_first() {
    let kind = |cpu: u32, price: u32| {
        let offerings = [json!({"zone": "zone-a", "price": price})];
        json!({"name": format!("c-{cpu}"), "capacity": {"cpu": cpu, "memory": "8Gi"}, "offerings": offerings})
    };
    let catalogue = json!({"cpuQuota": 8, "instanceTypes": [kind(4, 1), kind(8, 3)]});
    let crds = node_pool::crds() + &capacity_buffer().yaml;
    let mut world = World::for_node_pools(&crds, Some(catalogue), &["--disruption-retry-after=1s"]).await;
    world.sandbox.start_controllers().await.unwrap();
    world.create(eager_pool(&["c-4", "c-8"], json!({}))).await;
    world.create_all(spare(5, "3")).await;
    until_room(&world, "2 of 5 pods have room").await;
    world.until_condition("CapacityBuffer", "spare", "Limited", "quota of 8 cores").await;
    world.until_vms(&["c-4"; 2]).await;

    world.create(deployment("large", 1, "7", json!({}))).await;
    world.until_all_run("large", 1).await;
    world.until_vms(&["c-8"]).await;
    until_room(&world, "0 of 5 pods have room").await;
}

#[tokio::test]
async fn a_buffer_that_cannot_be_served_says_why_and_launches_nothing() {
    let world = World::with_buffers().await;
    let of = |kind: &str| json!({"scalableRef": {"apiGroup": "apps", "kind": kind, "name": "gone"}, "replicas": 1});
    let annotated = |key: &str, value: &str| {
        let annotations = json!({"machinist/schedule": "@daily for 24h"}).with(json!({key: value}));
        json!({"metadata": {"annotations": annotations}, "spec": {"podTemplateRef": {"name": "small"}}})
    };
    let one = || json!({"replicas": 1});
    let ready = "ReadyForProvisioning";
    let cases = [
        (buffer("lost", one()), ready, "there is no PodTemplate default/lost"),
        (buffer("orphan", of("StatefulSet")), ready, "there is no StatefulSet default/gone"),
        (buffer("job", of("Job")), ready, "spec.scalableRef"),
        (buffer("hours", one()).with(annotated("machinist/schedule", "9 to 5")), ready, "machinist/schedule"),
        (buffer("zone", one()).with(annotated("machinist/time-zone", "Mars")), ready, "machinist/time-zone"),
        (buffer("small", one().with(json!({"limits": {"requests.cpu": 2}}))), ready, "spec.limits[requests.cpu]"),
        (buffer("huge", one()), "Limited", "\"TooLarge\""),
        (buffer("picky", one()), "Limited", "NodePool own"),
    ];
    let templates = [
        pod_template("small", "1", json!({})),
        pod_template("huge", "999", json!({})),
        pod_template("picky", "1", json!({"nodeSelector": {"team": "none"}})),
    ];
    let tainted = node_pool("another", json!({"taints": [{"key": "a", "effect": "NoSchedule"}]}), json!({}));
    world.create_all([tainted, eager_pool(&["c-4"], json!({}))]).await;
    world.create_all(templates.into_iter().chain(cases.iter().map(|case| case.0.clone()))).await;
    for (buffer, kind, words) in &cases {
        let stored = world.until_condition("CapacityBuffer", &name(buffer), kind, words).await;
        assert!(says(&condition(&stored, "Provisioning")["status"], "False"), "{stored}");
    }
    world.until_printed("explain buffer/lost", "there is no PodTemplate default/lost").await;
    world.let_the_planner_work().await;
    assert!(world.vms().await.is_empty());

    world.create(pod_template("lost", "1", json!({}))).await;
    world.until_condition("CapacityBuffer", "lost", "Provisioning", "1 of 1 pods have room").await;
}
