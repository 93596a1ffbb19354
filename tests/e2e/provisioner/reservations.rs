//! Reservations keep the packing as tight as it was planned, and never leave a Node unusable.

use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, name, says};
use crate::harness::provisioner::{TYPE, containers, one_of, pending, provisioner};
use crate::harness::{World, until};

async fn until_none_is_reserved(world: &World, nodes: usize) {
    until("no Node has a taint", async || {
        let all = world.list("Node").await;
        all.len() == nodes && all.iter().all(|node| node["spec"]["taints"].is_null())
    })
    .await;
}

#[tokio::test]
async fn the_price_that_results_is_the_price_that_was_planned() {
    let mut world = World::provisioning(json!({"bootTime": "2s", "bootJitter": "4s"}), &[]).await;
    let case: Value = serde_json::from_str(include_str!("../../packing/small.json")).unwrap();
    let mut pods = Vec::new();
    for shape in case["pods"].as_array().unwrap() {
        let spec = json!({"spec": {"containers": containers(shape["cpu"].as_str().unwrap(), shape["memory"].as_str().unwrap())}});
        for _ in 0..shape["count"].as_u64().unwrap() {
            pods.push(pending(&format!("case-{}", pods.len()), "1", json!({})).with(spec.clone()));
        }
    }
    join_all(pods.iter().map(|pod| world.create(pod.clone()))).await;
    until("all are unschedulable", async || {
        world.list("Pod").await.iter().all(|pod| says(&pod["status"], "Unschedulable"))
    })
    .await;
    world
        .create(provisioner(
            "own",
            json!({"kubeletConfiguration": {"kubeReserved": {"cpu": "200m", "memory": "500Mi"}}}),
        ))
        .await;
    until("every pod has a Machine", async || {
        let planned = |machine: &Value| {
            machine["metadata"]["annotations"]["machinist/planned-pods"].as_str().unwrap().split(',').count()
        };
        world.list("Machine").await.iter().map(planned).sum::<usize>() == pods.len()
    })
    .await;
    let planned = world.names("Machine").await;
    world.start_manager(&[]).await;
    world.until_all_run("case", pods.len()).await;
    until_none_is_reserved(&world, planned.len()).await;
    assert_eq!(world.names("Machine").await, planned);
    let price: u64 = world.vms().await.iter().map(|vm| vm.price_micros).sum();
    assert!(price <= 3_780_000 * 102 / 100, "{price}");
    assert!(world.manager_writes().iter().all(|write| write["objectRef"]["subresource"] != "binding"));
}

#[tokio::test]
async fn a_reservation_ends_whatever_happens() {
    let mut world = World::provisioning(json!({}), &[]).await;
    let spec =
        json!({"requirements": [one_of(TYPE, &["c-2"])], "startupTaints": [{"key": "wait", "effect": "NoSchedule"}]});
    world.create(provisioner("own", spec)).await;
    let pair = async |world: &World, app: &str| {
        world.create_all([1, 2].map(|index| pending(&format!("{app}-{index}"), "2", json!({})))).await;
    };
    let invited = async |world: &World, app: &str| {
        world
            .list("Pod")
            .await
            .iter()
            .filter(|pod| name(pod).starts_with(app) && says(&pod["spec"]["tolerations"], "machinist/reserved"))
            .count()
    };
    let until_only_waiting = async |world: &World, nodes: usize| {
        until("only the startup taints are left", async || {
            let all = world.list("Node").await;
            all.len() == nodes && all.iter().all(|node| !says(&node["spec"]["taints"], "machinist/"))
        })
        .await;
        for node in world.list("Node").await.iter().filter(|node| says(&node["spec"]["taints"], "wait")) {
            world.kubectl(&format!("taint node {} wait-", name(node))).await;
        }
    };

    // The reserved nodes' pods cannot be scheduled, and the manager that made the reservation is gone.
    pair(&world, "late").await;
    until("a pod is invited", async || invited(&world, "late").await > 0).await;
    world.start_manager(&[]).await;
    until_only_waiting(&world, 2).await;
    world.until_all_run("late", 2).await;

    world.start_manager(&["--reserve-nodes=false"]).await;
    pair(&world, "free").await;
    until_only_waiting(&world, 4).await;
    world.until_all_run("free", 2).await;
    assert_eq!(invited(&world, "free").await, 0);

    world.start_manager(&[]).await;
    world.forbid("UPDATE", "pods", "label pod late-1 a=b").await;
    let earlier = world.names("Machine").await;
    pair(&world, "barred").await;
    until_only_waiting(&world, 6).await;
    world.until_all_run("barred", 2).await;
    let mut barred = world.names("Machine").await;
    barred.retain(|machine| !earlier.contains(machine));
    world.until_event_about_one_of(&barred, "NotReserved", "forbidden").await;
    assert_eq!(world.vms().await.len(), 6);
}
