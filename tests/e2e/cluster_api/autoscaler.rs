//! What the Cluster Autoscaler's `clusterapi` provider reads and writes.

use serde_json::{Value, json};

use super::{DELETE_MACHINE, world_with};
use crate::harness::cluster_api::{deployment, template};
use crate::harness::objects::{Merge, class, name, says};
use crate::harness::proxy::Proxy;
use crate::harness::until;

const SCALE: &str = "/apis/cluster.x-k8s.io/v1beta1/namespaces/default/machinedeployments/pool/scale";

fn group(name: &str) -> Value {
    let size = |bound| format!("cluster.x-k8s.io/cluster-api-autoscaler-node-group-{bound}-size");
    let selector = json!({"matchLabels": {"cluster.x-k8s.io/cluster-name": "main"}});
    deployment(name, 0).with(json!({"metadata": {"annotations": {size("min"): "2", size("max"): "5"}}, "spec": {"replicas": null, "selector": selector}}))
}

#[tokio::test]
async fn it_finds_a_groups_size_machines_nodes_and_capacity() {
    let world = world_with(group("pool")).await;
    world.create(group("other")).await;
    world.until_object("MachineDeployment", "other", |other| other["status"]["readyReplicas"] == 2).await;
    let discovered: Value = serde_json::from_str(&world.kubectl("get --raw=/apis/cluster.x-k8s.io").await).unwrap();
    assert_eq!(discovered["preferredVersion"]["version"], "v1beta2");

    let scale: Value = serde_json::from_str(&world.kubectl(&format!("get --raw={SCALE}")).await).unwrap();
    assert_eq!([&scale["spec"]["replicas"], &scale["status"]["replicas"]], [2, 2]);
    let selected = world
        .kubectl(&format!("get ma --output=json --selector={}", scale["status"]["selector"].as_str().unwrap()))
        .await;
    let machines = serde_json::from_str::<Value>(&selected).unwrap()["items"].take();
    assert_eq!(machines.as_array().unwrap().len(), 2);
    let owner = |object: &Value| object["metadata"]["ownerReferences"][0]["name"].as_str().unwrap().to_owned();
    for machine in machines.as_array().unwrap() {
        let machine = world.until_phase(&name(machine), "Running").await;
        let names_it = |node: &Value| node["metadata"]["annotations"]["cluster.x-k8s.io/machine"] == name(&machine);
        let node = world.until_object("Node", machine["status"]["nodeRef"]["name"].as_str().unwrap(), names_it).await;
        assert_eq!(node["spec"]["providerID"], machine["spec"]["providerID"]);
        assert_eq!(node["metadata"]["annotations"]["cluster.x-k8s.io/cluster-namespace"], "default");
        let set = world.get("MachineSet", &owner(&machine)).await;
        assert!(owner(&set) == "pool" && set["metadata"]["labels"]["cluster.x-k8s.io/deployment-name"] == "pool");

        let template = world.until_object("MachineTemplate", "a", |template| !template["status"].is_null()).await;
        for resource in ["cpu", "memory"] {
            assert_eq!(template["status"]["capacity"][resource], node["status"]["capacity"][resource]);
        }
    }

    world.kubectl(r#"patch md pool --subresource=scale --type=merge --patch={"spec":{"replicas":4}}"#).await;
    world.until_rolled_out().await;
    world.edit_pool(json!({"replicas": null})).await;
    assert_eq!(world.until_pool(|pool| !pool["spec"]["replicas"].is_null()).await["spec"]["replicas"], 4);
}

#[tokio::test]
async fn the_machine_that_it_names_goes_even_if_that_watch_lags() {
    let mut world = world_with(deployment("pool", 3)).await;
    let proxy = Proxy::before_manager(&mut world).await;
    let mut machines = world.names("Machine").await;
    let chosen = machines.remove(1);
    proxy.freeze_watches(&["machines"]);
    world.annotate("Machine", &chosen, DELETE_MACHINE, "now").await;
    world.edit_pool(json!({"replicas": 2})).await;
    world
        .until_object("Machine", &chosen, |machine| {
            machine.is_null() || !machine["metadata"]["deletionTimestamp"].is_null()
        })
        .await;
    proxy.freeze_watches(&[]);
    world.until_rolled_out().await;
    assert_eq!((world.names("Machine").await, world.vms().await.len()), (machines, 3));
}

#[tokio::test]
async fn a_scale_down_that_is_cut_short_takes_no_second_marked_machine() {
    let mut world = world_with(deployment("pool", 3)).await;
    let proxy = Proxy::before_manager(&mut world).await;
    for machine in &world.names("Machine").await[..2] {
        world.annotate("Machine", machine, DELETE_MACHINE, "now").await;
    }
    proxy.cut_after_writes_to(&["/machines/"], 1);
    world.edit_pool(json!({"replicas": 2})).await;
    until("it is cut off", async || proxy.is_down()).await;
    world.start_manager(&[]).await;
    world.until_rolled_out().await;
    assert_eq!((world.live_vms().await, world.vms().await.len()), (2, 3));
}

#[tokio::test]
async fn a_mark_can_be_withdrawn_until_its_machine_is_deleted() {
    let world = world_with(deployment("pool", 2)).await;
    let machines = world.names("Machine").await;
    let kept = &machines[0];
    world.forbid("DELETE", &format!("machines {kept}"), &format!("delete ma {kept}")).await;
    world.annotate("Machine", kept, DELETE_MACHINE, "now").await;
    world.edit_pool(json!({"replicas": 1})).await;
    world.until_pool(|pool| says(&pool["status"], "forbidden")).await;
    world.annotate("Machine", kept, DELETE_MACHINE, Value::Null).await;
    world.edit_pool(json!({"replicas": 3})).await;
    world.until_rolled_out().await;
    assert_eq!((world.live_vms().await, world.vms().await.len()), (3, 3));
}

#[tokio::test]
async fn a_scale_down_that_an_unreadable_set_holds_up_takes_no_second_marked_machine() {
    let world = world_with(deployment("pool", 3)).await;
    let old_sets = world.names("MachineSet").await;
    let machines = world.names("Machine").await;
    world.create_all([class("never", json!({"fault": "NeverJoins"})), template("never")]).await;
    world.roll_to("never").await;
    until("the rollout has begun", async || world.live_vms().await == 4).await;
    let set = world.names("MachineSet").await.into_iter().find(|set| !old_sets.contains(set)).unwrap();
    world.patch("MachineSet", &set, json!({"spec": {"replicas": i32::MAX}})).await;
    world.until_pool(|pool| says(&pool["status"], &format!("MachineSet {set}"))).await;
    for machine in &machines[..2] {
        world.annotate("Machine", machine, DELETE_MACHINE, "now").await;
    }
    world.edit_pool(json!({"replicas": 2})).await;
    until("one has gone", async || world.live_vms().await < 4).await;
    world.let_the_manager_work().await;
    assert_eq!(world.live_vms().await, 3);
}
