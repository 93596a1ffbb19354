//! Running beside other controllers, and beside our own loops for Gardener's API.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::world_with;
use crate::harness::World;
use crate::harness::cluster_api::{crds, deployment};
use crate::harness::objects::{self, Merge, name};

const FILTER: &str = "cluster.x-k8s.io/watch-filter";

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

#[tokio::test]
async fn relabelling_hands_a_deployment_over_and_back_and_replaces_nothing() {
    let mut world = World::unmanaged_cluster_api(&crds()).await;
    world.configure("watchFilter=blue").await;
    world.start_manager(&[]).await;
    let green = ["--watch-filter=green", "--leader-elect=false", "--controllers=cluster-api"];
    let labelled = |name, value| deployment(name, 2).with(json!({"metadata": {"labels": {FILTER: value}}}));
    world.create_all([deployment("nobodys", 1), labelled("pool", "blue")]).await;
    world.until_rolled_out().await;
    let relabel = async |world: &World, value: &str, kinds: [&str; 3]| {
        for kind in kinds {
            for object in world.names(kind).await.iter().filter(|name| *name != "nobodys") {
                world.label(kind, object, FILTER, value).await;
            }
        }
    };
    let machines = world.names("Machine").await;
    relabel(&world, "green", ["Machine", "MachineSet", "MachineDeployment"]).await;
    world.edit_pool(json!({"replicas": 3})).await;
    world.create(labelled("canary", "blue")).await;
    world.until_object("MachineDeployment", "canary", |canary| canary["status"]["readyReplicas"] == 2).await;
    world.kubectl("delete md canary --timeout=120s").await;
    assert_eq!(world.names("Machine").await, machines);

    let other = world.start_another_manager("standby", &green, "leading").await;
    world.until_rolled_out().await;
    relabel(&world, "blue", ["MachineDeployment", "MachineSet", "Machine"]).await;
    drop(other);
    world.edit_pool(json!({"replicas": 4})).await;
    world.until_rolled_out().await;
    let now = world.list("Machine").await;
    assert!(machines.iter().all(|machine| now.iter().any(|kept| name(kept) == *machine)));
    assert!(now.iter().all(|machine| machine["metadata"]["labels"][FILTER] == "blue"));
    assert_eq!(
        (world.vms().await.len(), world.get("MachineDeployment", "nobodys").await["status"].take()),
        (6, Value::Null)
    );
}
