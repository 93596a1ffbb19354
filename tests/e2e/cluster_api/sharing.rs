//! Running beside other controllers, and beside our own loops for Gardener's API.

use machinist::api::crds::Api;
use serde_json::json;

use super::world_with;

use crate::harness::cluster_api::deployment;
use crate::harness::objects::{self, Merge};

#[tokio::test]
async fn objects_of_one_name_in_two_apis_never_touch_each_other() {
    let labels = json!({"spec": {"selector": {"matchLabels": {"name": "pool"}}, "template": {"metadata": {"labels": {"name": "pool"}}}}});
    let mut world = world_with(deployment("pool", 2).with(labels)).await;
    let ours = world.names("Machine").await;
    world.api = Api::Gardener;
    world.create(objects::pool(3, 1, 0)).await;
    world.until_rolled_out().await;
    // This Machine's VM cannot join under a name that is taken, and must not be mistaken for the other Machine's VM.
    world.create(objects::machine(&ours[0], "a")).await;
    world.until_object("Machine", &ours[0], |machine| !machine["status"]["lastOperation"].is_null()).await;
    world.kubectl(&format!("delete mcd/pool mc/{} --timeout=120s", ours[0])).await;

    world.api = Api::ClusterApi;
    world.let_the_manager_work().await;
    assert_eq!((world.names("Machine").await, world.names("Node").await), (ours.clone(), ours));
    assert!(world.list("Node").await.iter().all(|node| node["spec"]["unschedulable"] != true));
    assert_eq!(world.live_vms().await, 2);
}
