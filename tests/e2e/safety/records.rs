//! Owners, finalizers and annotations that are not as this manager left them.

use machinist::api::crds::Api;
use serde_json::json;

use super::{cli_output, has_vm, is_cordoned, replace_all, settle, world_with_pool};
use crate::harness::cluster_api::{crds, machine};
use crate::harness::objects::{is_deleted, says};
use crate::harness::provisioner::{TYPE, one_of, pending, provisioner};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

#[tokio::test]
async fn a_set_whose_owner_is_named_in_another_version_keeps_its_deployments_bounds() {
    let world = World::of(Api::ClusterApi).await;
    world.create(world.pool(2, 0, 1)).await;
    world.until_rolled_out().await;
    let set = world.names("MachineSet").await.remove(0);
    let machines = world.names("Machine").await;
    let mut owners = world.get("MachineSet", &set).await["metadata"]["ownerReferences"].take();
    owners[0]["apiVersion"] = "cluster.x-k8s.io/v1beta2".into();
    world.patch("MachineSet", &set, json!({"metadata": {"ownerReferences": owners}})).await;

    world.pin_pod(&machines[0]).await;
    world.delete("Machine", &machines[0]).await;
    world.until_condition("Machine", &machines[0], "DrainBlocked", "default/guest").await;
    world.let_the_manager_work().await;
    assert_eq!(world.names("Machine").await, machines);
}

#[tokio::test]
async fn a_class_keeps_its_finalizer_for_machines_that_another_manager_serves() {
    let mut world = World::unmanaged_cluster_api(&crds()).await;
    world.start_manager(&["--controllers=cluster-api"]).await;
    world.create(machine("one", "b")).await;
    world.until_phase("one", "Running").await;
    world.until_object("MachineClass", "b", |class| says(&class["metadata"]["annotations"], "cluster-api")).await;

    world.start_manager(&["--controllers=gardener"]).await;
    world.delete("MachineClass", "b").await;
    world.api = Api::Gardener;
    world.let_the_manager_work().await;
    assert!(is_deleted(&world.get("MachineClass", "b").await));

    world.api = Api::ClusterApi;
    world.start_manager(&["--controllers=cluster-api"]).await;
    world.delete("Machine", "one").await;
    world.until_gone("MachineClass", "b").await;
    assert_eq!(world.live_vms().await, 0);
}

#[tokio::test]
async fn a_transient_error_does_not_cancel_a_reservation() {
    let mut world = World::provisioning(json!({"bootTime": "1h"}), &[]).await;
    let proxy = Proxy::before_manager(&mut world).await;
    proxy.lose_answer_to_patching("web-1");
    world.until_object("ServiceAccount", "default", |account| !account.is_null()).await;
    world.create_all(["web-1", "web-2"].map(|own| pending(own, "2", json!({})))).await;
    for pod in ["web-1", "web-2"] {
        world.until_object("Pod", pod, |pod| says(&pod["status"], "Unschedulable")).await;
    }
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-2"])]}))).await;
    until("both pods are invited", async || {
        world.list("Pod").await.iter().all(|pod| says(&pod["spec"]["tolerations"], "machinist/reserved"))
    })
    .await;
    settle(&world).await;
    assert!(proxy.has_lost_all_answers());
    let machines = world.list("Machine").await;
    assert!(machines.iter().all(|machine| machine["metadata"]["annotations"]["machinist/reserved"] == "true"));
}

#[tokio::test]
async fn a_damaged_move_is_undone_and_a_damaged_launch_is_not_chosen_anew() {
    let (world, machines) = world_with_pool(Api::Provisioner, 1, &[]).await;
    let own = &machines[0];
    for key in ["machinist/move", "machinist/replaces"] {
        world.annotate("Machine", own, key, "{").await;
        world.until_event(own, "InvalidAnnotation", key).await;
        world.until_object("Machine", own, |machine| machine["metadata"]["annotations"][key].is_null()).await;
    }
    world.until_object("Node", own, |node| node["spec"]["taints"].is_null()).await;

    let launch = world.get("Machine", own).await["metadata"]["annotations"]["machinist/launch"].take();
    world.annotate("Machine", own, "machinist/launch", "{").await;
    world.until_condition("Machine", own, "Held", "metadata.annotations[machinist/launch]").await;
    settle(&world).await;
    assert_eq!(world.get("Machine", own).await["metadata"]["annotations"]["machinist/launch"], "{");
    world.annotate("Machine", own, "machinist/launch", launch).await;
    replace_all(&world).await;
    world.until_gone("Machine", own).await;
}

#[tokio::test]
async fn the_manager_stands_back_from_what_cluster_apis_own_controller_writes() {
    let mut world = World::of(Api::ClusterApi).await;
    world.create(world.pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    let machines = world.names("Machine").await;
    let write_status = async |world: &World, object: &str| {
        let patch = r#"{"status":{"observedGeneration":99}}"#;
        world
            .kubectl(&format!(
                "patch {object} --subresource=status --field-manager=manager --type=merge --patch={patch}"
            ))
            .await;
    };
    // What the other controller wrote before this manager started does not show that it is still running.
    world.manager = None;
    write_status(&world, &format!("ma/{}", machines[1])).await;
    world.start_manager(&[]).await;
    world.let_the_manager_work().await;

    write_status(&world, &format!("ma/{}", machines[0])).await;
    world.until_event(&machines[0], "OtherController", "machinist leaves it alone").await;
    world.until_metric(r#"reason="OtherController"} 1"#).await;
    assert!(cli_output(&world, "status").await.contains("acts on this object too"));
    write_status(&world, "md/pool").await;
    world.until_event("pool", "OtherController", "machinist leaves it alone").await;
    world.start_manager(&[]).await;
    world.delete("Machine", "").await;
    world.until_gone("Machine", &machines[1]).await;
    world.let_the_manager_work().await;
    assert!(has_vm(&world, &machines[0]).await && !is_cordoned(&world, &machines[0]).await);

    world.annotate("Machine", &machines[0], "machinist/other-controller", json!(null)).await;
    world.until_gone("Machine", &machines[0]).await;
}
