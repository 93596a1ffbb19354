//! Machines that predate an edit of their class.

use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::monitor::Monitor;
use crate::harness::objects::{condition, pool, says};

#[tokio::test]
async fn they_are_counted_and_replaced_only_on_request_and_within_the_bounds() {
    let mut world = World::new().await;
    world.create(pool(3, 1, 1)).await;
    world.until_rolled_out().await;
    let old = world.names("Machine").await;
    // An earlier release left no class hash on its Machines.
    world.manager = None;
    world.annotate("Machine", &old[0], "machinist/class-hash", Value::Null).await;
    world.start_manager(&[]).await;
    world.until_object("Machine", &old[0], |machine| says(&machine["metadata"]["annotations"], "class-hash")).await;
    assert!(condition(&world.get("MachineDeployment", "pool").await, "ClassEdited").is_null());

    world.patch("MachineClass", "a", json!({"providerSpec": {"instanceType": "m-8"}})).await;
    world.until_pool(|pool| says(&condition(pool, "ClassEdited"), "3 machines predate")).await;
    world.edit_pool(json!({"replicas": 4})).await;
    let pool = world.until_rolled_out().await;
    assert!(says(&condition(&pool, "ClassEdited"), "3 machines predate the last edit of MachineClass a"));
    let fresh = world.names("Machine").await.into_iter().find(|name| !old.contains(name)).unwrap();

    // A class that does not work costs no machine.
    let monitor = Monitor::start(&world).await;
    world.patch("MachineClass", "a", json!({"providerSpec": {"instanceType": "m-5"}})).await;
    world.until_pool(|pool| says(&condition(pool, "ClassEdited"), "4 machines predate")).await;
    world.annotate("MachineDeployment", "pool", "machinist/roll-on-class-edit", "true").await;
    world.until_pool(|pool| says(&condition(pool, "Progressing"), "while none can be made")).await;
    world.until_object("Node", &old[0], |node| says(&node["spec"], "prefer-no-schedule")).await;
    assert_eq!(world.live_vms().await, 4);

    world.patch("MachineClass", "a", json!({"providerSpec": {"instanceType": "m-8"}})).await;
    world.until_pool(|pool| condition(pool, "ClassEdited").is_null()).await;
    world.until_rolled_out().await;
    monitor.assert_bounds(&world, 5, 3).await;
    let vms = world.vms().await;
    assert!(vms.len() == 7 && vms.iter().all(|vm| vm.deleted == (vm.instance_type != "m-8")), "{vms:?}");
    assert!(world.names("Machine").await.contains(&fresh) && world.list("MachineSet").await.len() == 1);
    world
        .until_object("Node", &fresh, |node| {
            !says(&node["spec"], "prefer-no-schedule") && !says(&node["metadata"]["annotations"], "scale-down")
        })
        .await;
}
