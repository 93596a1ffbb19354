use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::objects::{Merge, condition, machine, pod};

#[tokio::test]
async fn the_cloud_plays_kubelet_and_outlives_its_restart() {
    let mut world = World::bare("").await;
    let catalogue =
        "instanceTypes:\n- name: tiny\n  capacity: {cpu: 1, memory: 1Gi}\n  offerings: [{zone: z, price: 0.085}]";
    world.sandbox.write("catalogue.yaml", catalogue).unwrap();
    let flags = ["--catalogue=catalogue.yaml", "--heartbeat=200ms"];
    world.start_cloud(&flags).await;
    let first = world.sim_vm("create", "one").await;
    let node = world.until_object("Node", "one", |node| condition(node, "Ready")["status"] == "True").await;
    assert_eq!(
        (&node["spec"]["providerID"], &node["status"]["allocatable"]["memory"]),
        (&first["providerID"], &json!("1Gi"))
    );

    let pressure = json!([{"type": "Ready", "status": "False"}]);
    world.patch("Node", "one", json!({"status": {"conditions": pressure}})).await;
    world.start_cloud(&flags).await;
    for _ in 0..2 {
        let before = world.get("Lease", "kube-node-lease/one").await;
        world
            .until_object("Lease", "kube-node-lease/one", |lease| {
                lease["spec"]["renewTime"] != before["spec"]["renewTime"]
            })
            .await;
    }
    assert_eq!(condition(&world.get("Node", "one").await, "Ready")["status"], "False");

    world
        .create_all([
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}),
            pod("web", "one"),
        ])
        .await;
    world.until_object("Pod", "web", |pod| condition(pod, "Ready")["status"] == "True").await;
    world.delete("Pod", "web").await;
    world.until_gone("Pod", "web").await;

    world.sim_vm("delete", "one").await;
    let second = world.sim_vm("create", "one").await;
    let third = world.sim_vm("create", "one").await;
    let printed = world.machinist(&["sim", "vms", "--address", &world.cloud_address]).await.unwrap();
    let line = |vm: &Value, deleted| {
        let id = &vm["providerID"];
        json!({"name": "one", "providerID": id, "instanceType": "tiny", "zone": "z", "capacityType": "on-demand", "price": 0.085, "deleted": deleted})
    };
    let lines: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines, [line(&first, true), line(&second, false), line(&third, false)]);
    let unknown = world.machinist(&["sim", "vm", "stop", "two", "--address", &world.cloud_address]).await;
    assert!(unknown.unwrap_err().contains("there is no VM named two"));
}

#[tokio::test]
async fn the_cloud_joins_another_clouds_machines() {
    let mut world = World::bare(&Api::Gardener.manifests()).await;
    world.start_cloud(&["--join=openstack://"]).await;
    let on = |name, provider_id| machine(name, "a").with(json!({"spec": {"providerID": provider_id}}));
    world.create_all([on("other", "aws:///1"), on("one", "openstack:///region-1/1234")]).await;
    let node = world.until_object("Node", "one", |node| condition(node, "Ready")["status"] == "True").await;
    assert_eq!(node["spec"]["providerID"], "openstack:///1234");
    assert_eq!((world.names("Node").await.len(), world.vms().await.len()), (1, 0));
}
