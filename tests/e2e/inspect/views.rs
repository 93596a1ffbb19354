//! `status` and `explain`, on a fleet that has one problem of each kind.

use std::path::Path;

use machinist::api::crds::Api;
use serde_json::json;

use super::{assert_viewer_only_read, create_viewer, normalize, run_as_viewer, run_as_viewer_json};
use crate::harness::autoscaler::replica;
use crate::harness::objects::{Merge, budget, class, machine, says};
use crate::harness::provisioner::provisioner;
use crate::harness::{MACHINIST, World, until};

#[tokio::test]
async fn each_trouble_is_shown_and_explained_with_no_manager_and_no_cloud() {
    let mut world = World::for_groups(Api::Gardener, &Api::Provisioner.manifests()).await;
    world.start_manager(&[]).await;
    let bounds = json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}});
    world
        .create_all([
            world.group("web", "a", [0, 1, 1]),
            world.pool(1, 1, 0).with(bounds),
            class("full", json!({"fault": "OutOfCapacity"})),
        ])
        .await;
    world.until_rolled_out().await;
    world.until_object("MachineDeployment", "web", |web| web["status"]["availableReplicas"] == 1).await;
    let [old, web] = <[String; 2]>::try_from(world.names("Node").await).unwrap();
    world
        .create_all([
            replica("busy", "3", json!({"nodeName": web})),
            replica("guarded", "3", json!({"nodeName": old})),
            budget("keep", "guarded", 1),
            machine("stray", "full"),
        ])
        .await;
    world.until_object("Pod", "guarded", |pod| pod["status"]["phase"] == "Running").await;
    world.roll_to("b").await;
    world.until_last_operation(&old, "PodDisruptionBudget").await;
    world.until_phase("stray", "CrashLoopBackOff").await;
    world.api = Api::Provisioner;
    world.create(provisioner("small", json!({"limits": {"resources": {"cpu": 10}}}))).await;
    world.create_unschedulable(replica("batch", "5", json!({}))).await;
    let own = world.first_machine_of("small").await;
    world.until_condition("Machine", &own, "Ready", "True").await;
    world.delete("Pod", "batch").await;
    world.create(replica("worker", "5", json!({"nodeName": own}))).await;
    world.create_unschedulable(replica("large", "6", json!({}))).await;
    create_viewer(&world, &["a", "b"]).await;
    world.manager = None;
    world.cloud = None;

    let mut shown = String::new();
    for command in [
        "status",
        "explain pod large",
        &format!("explain node/{web}"),
        &format!("explain node {own}"),
        &format!("explain machine {old}"),
        "explain deployment pool",
        "explain mc/stray",
    ] {
        shown.extend(["$ machinist ", command, "\n", &run_as_viewer(&world, command).await.unwrap(), "\n"]);
    }
    insta::assert_snapshot!("views", normalize(&shown));
    let status = run_as_viewer_json(&world, "status").await;
    assert_eq!(
        json!([status["machines"], status["pendingPods"], status["items"][0]["object"]["name"]]),
        json!([5, 1, "pool"])
    );
    assert!(run_as_viewer(&world, "status web -o yaml").await.unwrap().contains("cpuPercent: 75"));
    assert!(says(
        &run_as_viewer_json(&world, &format!("explain node {web} -- --controllers=gardener")).await["reasons"],
        "nothing scales them"
    ));

    let mut command = world.sandbox.command(Path::new(MACHINIST));
    let watch =
        world.sandbox.spawn("watch", command.args(["status", "--watch", "--kubeconfig=viewer.kubeconfig"])).unwrap();
    until("it has shown the fleet", async || watch.log().contains("1 pod pending")).await;
    world.create_unschedulable(replica("another", "6", json!({}))).await;
    until("it has shown the change", async || watch.log().contains("2 pods pending")).await;
    assert_viewer_only_read(&world);
}
