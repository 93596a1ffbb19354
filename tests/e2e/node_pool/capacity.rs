//! Overlays, reserved and spot capacity, and images.

use serde_json::{Value, json};

use super::{assert_prints, web};
use crate::harness::node_pool::{CAPACITY_TYPE, crds, never_consolidated, node_claim, node_pool, overlay};
use crate::harness::objects::{Merge, condition, name};
use crate::harness::provisioner::{TYPE, label, one_of, pending};
use crate::harness::tap::Tap;
use crate::harness::{World, until};

#[tokio::test]
async fn overlays_set_prices_and_extended_resources() {
    let world = World::with_node_pools(None, &[]).await;
    let on = |kind: &str, spec: Value| spec.with(json!({"requirements": [one_of(TYPE, &[kind])]}));
    let overlays = [
        overlay("cheap", on("r-4", json!({"priceAdjustment": "-99%"}))),
        overlay("also", on("r-4", json!({"price": "9"}))),
        overlay("fuse", on("m-8", json!({"capacity": {"example.com/fuse": 2}}))),
    ];
    world.create_all(overlays).await;
    world.create(node_pool("own", json!({}), never_consolidated())).await;
    world.until_condition("NodeOverlay", "also", "Ready", "Conflict").await;
    world.until_condition("NodeOverlay", "cheap", "Ready", "True").await;
    world.create(web(1, "1")).await;
    let claim = world.until_claims("own", &["r-4"]).await.remove(0);
    assert_eq!(claim["metadata"]["annotations"]["karpenter.sh/price-overlay-applied"], "true");
    assert_prints(&world, "explain nodeoverlay cheap", "changes the instance types of nodepool/own").await;
    assert_prints(&world, "status", "nodeoverlay/also").await;
    let dear = overlay("dear", on("r-4", json!({"price": "7.25", "weight": 9})));
    world.sandbox.write("dear.yaml", &dear.to_string()).unwrap();
    assert_prints(&world, "plan -f dear.yaml", "The price goes from 0.00252 to 7.250 an hour").await;
    world.create(dear).await;
    assert_prints(&world, "status", "7.250").await;

    let asks = json!([{"name": "main", "image": "none", "resources": {"limits": {"example.com/fuse": 1}}}]);
    world.create(pending("mount", "1", json!({"containers": asks}))).await;
    until("a node is launched for the resource", async || world.vms().await.iter().any(|vm| vm.instance_type == "m-8"))
        .await;
}

fn catalogue(image: &str) -> Value {
    let offerings = json!([
        {"zone": "a", "price": 1.0},
        {"zone": "a", "capacityType": "spot", "price": 0.3},
        {"zone": "a", "capacityType": "reserved", "price": 0.0, "reservation": {"id": "ours", "count": 1}},
    ]);
    let only = json!({"name": "m-4", "capacity": {"cpu": 4, "memory": "16Gi", "pods": 110}, "offerings": offerings});
    json!({"image": image, "instanceTypes": [only]})
}

#[tokio::test]
async fn a_reservation_is_used_up_to_its_count_a_notice_drains_at_once_and_a_new_image_is_drift() {
    let mut world = World::with_node_pools(Some(catalogue("one")), &[]).await;
    let closed = never_consolidated().with(json!({"disruption": {"budgets": [{"nodes": "0"}]}}));
    world.create_all([node_pool("own", json!({}), closed), web(2, "3")]).await;
    world.until_all_run("web", 2).await;
    let mut claims = world.until_claims("own", &["m-4"; 2]).await;
    claims.sort_by_key(|claim| label(claim, CAPACITY_TYPE).to_owned());
    assert_eq!([&claims[0], &claims[1]].map(|claim| label(claim, CAPACITY_TYPE)), ["reserved", "spot"]);
    assert_eq!(claims[0]["status"]["imageID"], "one");

    let spot = name(&claims[1]);
    world.sim_vm("interrupt", &spot).await;
    world.until_event(&spot, "SpotInterrupted", "").await;
    world.until_gone("NodeClaim", &spot).await;
    world.until_all_run("web", 2).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (3, 2));

    world.start_cloud_offering(&catalogue("two")).await;
    world.start_manager(&[]).await;
    world.until_condition("NodeClaim", &name(&claims[0]), "Drifted", "image").await;
}

#[tokio::test]
async fn a_driver_without_notices_serves_claims_and_is_no_error() {
    let world = World::for_node_pools(&crds(), None, &[]).await;
    let tap = Tap::start(&world).await;
    tap.script().lacks_notices = true;
    world.create(tap.class("old", json!({}))).await;
    world.patch("NodeClass", "a", json!({"spec": {"machineClassRef": {"name": "old"}}})).await;
    world.until_object("NodeClass", "a", |class| condition(class, "Ready")["observedGeneration"] == 2).await;
    world.create(node_claim("own", json!({}))).await;
    world.until_condition("NodeClaim", "own", "Ready", "True").await;
    world.until_metric(r#"call="notices",result="ok"} 1"#).await;
    assert_eq!(tap.script().creates.len(), 1);
}
