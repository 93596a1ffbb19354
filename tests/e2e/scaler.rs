//! Working with Gardener's fork of the Cluster Autoscaler.

use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::objects::{class, pool, says};
use crate::harness::proxy::Proxy;

const PRIORITY: &str = "machinepriority.machine.sapcloud.io";
const TRIGGER: &str = "node.machine.sapcloud.io/trigger-deletion-by-mcm";
const PINNED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

async fn trigger(world: &World, list: &str, replicas: u32) {
    let patch = json!({"metadata": {"annotations": {TRIGGER: list}}, "spec": {"replicas": replicas}});
    world.patch("MachineDeployment", "pool", patch).await;
}

async fn until_only(world: &World, names: &[String]) {
    world.until_rolled_out().await;
    world.until_pool(|pool| pool["metadata"]["annotations"][TRIGGER].is_null()).await;
    assert_eq!(world.names("Machine").await, names);
}

#[tokio::test]
async fn each_of_the_three_ways_removes_the_named_machine() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    world.create(pool(5, 1, 0)).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;

    // F17: this scale-down is abandoned, and its mark stays.
    world.annotate("Machine", &names[0], PRIORITY, "1").await;
    world.until_object("Machine", &names[0], |machine| says(&machine["metadata"]["annotations"], "prioritised")).await;
    proxy.freeze_watches(&["machines"]);
    world.annotate("Machine", &names[4], PRIORITY, "1").await;
    world.edit_pool(json!({"replicas": 4})).await;
    until_only(&world, &names[..4]).await;
    proxy.freeze_watches(&[]);

    trigger(&world, &names[3], 3).await;
    until_only(&world, &names[..3]).await;
    trigger(&world, &format!("gone, {}~2099-01-01T00:00:00Z,{}~soon", names[2], names[0]), 2).await;
    until_only(&world, &names[..2]).await;
    world.until_warning("pool", "is not NAME or NAME~TIME").await;
    assert_eq!(world.vms().await.len(), 5);
}

#[tokio::test]
async fn f17_an_abandoned_mark_does_not_take_the_place_of_the_chosen_machine() {
    let mut world = World::new().await;
    world.create(pool(4, 1, 0)).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world.annotate("Machine", &names[0], PRIORITY, "1").await;
    world.annotate("Machine", &names[1], PRIORITY, "1").await;
    world.annotate("Machine", &names[1], "machine.sapcloud.io/marked-for-deletion-time", "2020-01-01T00:00:00Z").await;

    // The manager gets as far as marking the machine, and dies before it has resized the set.
    let set = world.names("MachineSet").await.remove(0);
    world.forbid("UPDATE", "machinesets", &format!("label machineset {set} probe=1")).await;
    trigger(&world, &names[3], 3).await;
    world.until_pool(|pool| says(&pool["status"], "forbidden")).await;
    world.manager = None;
    world.kubectl("delete validatingadmissionpolicybinding no").await;
    world.start_manager(&[]).await;
    until_only(&world, &names[..3]).await;
    assert_eq!(world.vms().await.len(), 4);

    // A quick scale-up does not rescue the chosen machine either.
    world.manager = None;
    trigger(&world, &names[2], 2).await;
    world.edit_pool(json!({"replicas": 3})).await;
    world.start_manager(&[]).await;
    world.until_gone("Machine", &names[2]).await;
    world.until_rolled_out().await;
    assert_eq!(world.names("Machine").await.iter().filter(|name| names.contains(name)).count(), 2);
}

#[tokio::test]
async fn nodes_are_pinned_and_old_ones_tainted_for_as_long_as_a_rollout_lasts() {
    let world = World::new().await;
    world.create_all([class("never", json!({"fault": "NeverJoins"})), pool(2, 1, 0)]).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world.annotate("Node", &names[0], PINNED, "true").await;
    let marks = |node: &Value| {
        let annotations = &node["metadata"]["annotations"];
        (says(&node["spec"]["taints"], "PreferNoSchedule"), annotations[PINNED] == "true", says(annotations, "by-mcm"))
    };
    let until_marked =
        async |node: &str, expected| drop(world.until_object("Node", node, |node| marks(node) == expected).await);

    world.roll_to("never").await;
    until_marked(&names[0], (true, true, false)).await;
    until_marked(&names[1], (true, true, true)).await;
    world.roll_to("a").await;
    until_marked(&names[0], (false, true, false)).await;
    until_marked(&names[1], (false, false, false)).await;

    world.pin_pod(&names[1]).await;
    world.roll_to("b").await;
    world.until_last_operation(&names[1], "PodDisruptionBudget").await;
    let new = world.names("Node").await.into_iter().find(|name| !names.contains(name)).unwrap();
    until_marked(&new, (false, true, true)).await;
    world.delete("PodDisruptionBudget", "keep").await;
    until_marked(&new, (false, false, false)).await;
}

#[tokio::test]
async fn virtual_capacity_is_advertised_and_withdrawn() {
    let world = World::new().await;
    let advertise = async |resources: Value| {
        let node =
            json!({"capacity": {}, "instanceType": "m-4", "region": "r", "zone": "z", "virtualCapacity": resources});
        world.patch("MachineClass", "a", json!({"nodeTemplate": node})).await;
    };
    advertise(json!({"example.com/dongle": "2000", "example.com/seat": 1, "cpu": 99})).await;
    world.create(pool(1, 1, 0)).await;
    world.until_rolled_out().await;
    let name = world.names("Node").await.remove(0);
    let node =
        world.until_object("Node", &name, |node| node["status"]["allocatable"]["example.com/dongle"] == "2k").await;
    assert_eq!(node["status"]["capacity"]["cpu"], "4");

    world
        .patch("Node", &name, json!({"status": {"capacity": {"example.com/theirs": "1", "example.com/seat": "7"}}}))
        .await;
    world.until_object("Node", &name, |node| node["status"]["capacity"]["example.com/seat"] == "1").await;
    advertise(Value::Null).await;
    let node =
        world.until_object("Node", &name, |node| !says(&node["metadata"]["annotations"], "virtual-capacity")).await;
    let capacity = &node["status"]["capacity"];
    assert!(says(capacity, "theirs") && !says(capacity, "dongle") && !says(capacity, "seat"), "{capacity}");
}
