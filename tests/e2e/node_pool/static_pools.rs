//! NodePools with `replicas`.

use serde_json::json;

use super::{assert_prints, of_types, steps, web};
use crate::harness::World;
use crate::harness::node_pool::node_pool;
use crate::harness::objects::name;

#[tokio::test]
async fn a_static_pool_scales_and_drifts_at_its_limit_where_its_pods_have_room() {
    let world = World::with_node_pools(None, &[]).await;
    let pool = node_pool("own", of_types(&["c-2"]), json!({"replicas": 3, "limits": {"nodes": 3}}));
    world.sandbox.write("pool.json", &pool.to_string()).unwrap();
    world.until_condition("NodeClass", "a", "Ready", "True").await;
    assert_prints(&world, "plan -f pool.json", "3 to create").await;
    world.create_all([pool, web(2, "1500m")]).await;
    world.until_all_run("web", 2).await;
    world.until_claims("own", &["c-2"; 3]).await;
    let pods = world.names("Pod").await;

    // The empty node goes.
    world.kubectl("scale nodepool own --replicas=2").await;
    let old = world.until_claims("own", &["c-2"; 2]).await;
    assert_eq!(world.names("Pod").await, pods);

    world.edit_node_pool("own", of_types(&["c-4"]), json!({"limits": {"nodes": 2}})).await;
    for claim in &old {
        world.until_condition("NodeClaim", &name(claim), "Stays", "NoPlace").await;
    }
    assert_prints(&world, "rollout status nodepool/own --watch=false", "2 of its machines are drifted").await;
    world.patch("Deployment", "web", json!({"spec": {"replicas": 1}})).await;
    world.until_claims("own", &["c-4"; 2]).await;
    world.until_all_run("web", 1).await;
    assert_eq!(steps(&world)[3..], ["delete", "delete", "create", "delete", "create"]);
    assert!(world.events_with_reason("DisruptionUndone").await.is_empty());
    assert_prints(&world, "rollout status nodepool/own", "successfully rolled out").await;
    world.kubectl("scale nodepool own --replicas=3").await;
    assert_prints(&world, "rollout status nodepool/own --watch=false", "2 of its 3 replicas").await;
}

#[tokio::test]
async fn a_full_static_pool_drifts_although_a_pending_pod_takes_the_replacement_and_heals() {
    let world = World::with_node_pools(None, &["--machine-health-timeout=1s"]).await;
    world.create_all([node_pool("own", of_types(&["c-4"]), json!({"replicas": 1})), web(2, "3")]).await;
    world.until_all_run("web", 1).await;
    world.edit_node_pool("own", of_types(&["m-4"]), json!({})).await;
    let claim = name(&world.until_claims("own", &["m-4"]).await[0]);
    assert_eq!(steps(&world), ["create", "create", "delete"]);

    world.sim_vm("stop", &claim).await;
    world.until_gone("NodeClaim", &claim).await;
    world.until_claims("own", &["m-4"]).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (3, 1));
}
