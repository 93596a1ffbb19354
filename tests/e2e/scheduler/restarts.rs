//! Replacing one machine on request.

use machinist::api::crds::Api;
use serde_json::json;

use super::deployment;
use crate::harness::World;
use crate::harness::cluster_api::for_both_apis;
use crate::harness::monitor::Monitor;
use crate::harness::node_pool::{never_consolidated, node_pool};
use crate::harness::objects::{machine, name};
use crate::harness::provisioner::{of_types, provisioner};

for_both_apis!(one_machine_of_a_deployment_is_replaced_and_the_new_one_is_ready_first);

async fn one_machine_of_a_deployment_is_replaced_and_the_new_one_is_ready_first(api: Api) {
    let world = World::of(api).await;
    world.create(world.pool(3, 1, 1)).await;
    world.until_rolled_out().await;
    let old = world.names("Machine").await;
    let monitor = Monitor::start(&world).await;

    let printed = world.inspect(&format!("rollout restart machine/{}", old[0])).await;
    assert!(printed.contains("will be replaced by"), "{printed}");
    world.annotate("Node", &old[1], "machinist/restart", "true").await;
    for machine in &old[..2] {
        world.until_gone("Machine", machine).await;
    }
    world.until_rolled_out().await;
    monitor.assert_bounds(&world, 4, 3).await;
    assert!(world.names("Machine").await.contains(&old[2]));
    assert_eq!((world.vms().await.len(), world.live_vms().await), (5, 3));
}

#[tokio::test]
async fn one_machine_of_a_pool_is_replaced_and_one_that_nothing_would_replace_is_refused() {
    let mut world = World::with_buffers().await;
    world.create(machine("lone", "a")).await;
    world.api = Api::Provisioner;
    let of_pool = |key: &str, pool: &str| deployment(pool, 2, "3", json!({"nodeSelector": {key: pool}}));
    let objects = [
        node_pool("new", of_types(&["c-4"]), never_consolidated()),
        of_pool("karpenter.sh/nodepool", "new"),
        provisioner("old", of_types(&["c-4"])),
        of_pool("karpenter.sh/provisioner-name", "old"),
        node_pool("fixed", of_types(&["c-2"]), json!({"replicas": 1})),
    ];
    world.create_all(objects).await;
    let fleet = ["c-2", "c-4", "c-4", "c-4", "c-4", "m-4"];
    world.until_vms(&fleet).await;
    let printed = world.inspect("rollout restart machine/lone").await;
    assert!(printed.contains("nothing would replace it"), "{printed}");

    let mut nodes = vec![name(&world.claims_of("fixed").await[0])];
    for app in ["new", "old"] {
        world.until_all_run(app, 2).await;
        nodes.push(name(&world.until_placed(&name(&world.pods_of(app).await[0])).await));
    }
    let refused = world.refused_or_preempted().await;
    for (kind, name) in ["nodeclaim", "node", "node"].iter().zip(&nodes) {
        let printed = world.inspect(&format!("rollout restart {kind}/{name}")).await;
        assert!(printed.contains("will be replaced by"), "{printed}");
    }
    for node in &nodes {
        world.until_gone("Node", node).await;
    }
    world.until_vms(&fleet).await;
    assert_eq!((world.vms().await.len(), world.evicted().len()), (9, 2));
    assert_eq!(world.refused_or_preempted().await, refused);
}
