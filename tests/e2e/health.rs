//! Replacing unhealthy machines, and knowing when not to.

use std::time::Duration;

use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, class, condition, deployment, is_deleted, machine, name, pool, says};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

fn timing_out(after: &str) -> Value {
    json!({"spec": {"template": {"spec": {"healthTimeout": after}}}})
}

async fn until_halted(world: &World, machine: &str, scope: &str) -> Value {
    world
        .until_object("Machine", machine, |machine| {
            let held = condition(machine, "Held");
            held["reason"] == "HealingHalted" && says(&held, scope)
        })
        .await
}

/// Returns once the manager has let a `timeout` run out that starts now. Any shorter timeout that started earlier has
/// then run out too.
async fn wait_out(world: &World, timeout: &str) {
    let name = format!("clock-{}", rand::random::<u32>());
    world.create(machine(&name, "never").with(json!({"spec": {"creationTimeout": timeout}}))).await;
    world.until_phase(&name, "Failed").await;
    world.delete("Machine", &name).await;
    world.until_gone("Machine", &name).await;
}

async fn world() -> World {
    let world = World::new().await;
    world.create(class("never", json!({"fault": "NeverJoins"}))).await;
    world
}

#[tokio::test]
async fn a_machine_follows_its_nodes_health_and_fails_only_after_its_timeout() {
    let world = world().await;
    let spec = json!({"spec": {"nodeConditions": "Smoke", "healthTimeout": "1s", "disableHealthTimeout": true}});
    world.create(machine("one", "a").with(spec)).await;
    assert_eq!(condition(&world.until_phase("one", "Running").await, "Ready")["status"], "True");

    world.set_condition("one", "DiskPressure", "True").await;
    let copied =
        world.until_object("Machine", "one", |machine| condition(machine, "DiskPressure")["status"] == "True").await;
    assert_eq!(copied["status"]["currentStatus"]["phase"], "Running");
    world.set_condition("one", "Smoke", "Unknown").await;
    let operation = world.until_phase("one", "Unknown").await["status"]["lastOperation"].take();
    assert!(operation["type"] == "HealthCheck" && says(&operation, "Smoke is Unknown"), "{operation}");
    wait_out(&world, "2s").await;
    assert_eq!(world.get("Machine", "one").await["status"]["currentStatus"]["phase"], "Unknown");

    world.patch("Machine", "one", json!({"spec": {"disableHealthTimeout": null}})).await;
    world.until_phase("one", "Failed").await;
    world.until_warning("one", "its health timeout has run out").await;
    world.set_condition("one", "Smoke", "False").await;
    world.until_last_operation("one", "re-joined").await;
    assert_eq!(world.get("Machine", "one").await["status"]["currentStatus"]["phase"], "Running");
}

#[tokio::test]
async fn a_dead_node_a_lost_vm_and_a_deleted_node_are_each_replaced() {
    let world = world().await;
    world.create(pool(3, 1, 0)).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    let replaced = async |name: &str| {
        world.until_gone("Machine", name).await;
        world.until_rolled_out().await;
    };
    // Neither a lost VM nor a deleted Node waits for the default timeout of ten minutes.
    world.sim_vm("delete", &names[0]).await;
    replaced(&names[0]).await;
    world.delete("Node", &names[1]).await;
    replaced(&names[1]).await;

    // The pod's budget allows no eviction, but a stopped VM runs no pod, so the budget does not hold.
    world.pin_pod(&names[2]).await;
    world.patch("MachineDeployment", "pool", timing_out("1s")).await;
    world.sim_vm("stop", &names[2]).await;
    replaced(&names[2]).await;
    until("each VM was replaced once", async || (world.vms().await.len(), world.live_vms().await) == (6, 3)).await;
}

#[tokio::test]
async fn replacements_take_turns() {
    let world = world().await;
    world.create(pool(6, 3, 0).with(timing_out("1s"))).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": "NeverJoins"}})).await;
    for name in &names[1..3] {
        world.set_condition(name, "Ready", "False").await;
    }
    let waiting = async || {
        world
            .list("Machine")
            .await
            .into_iter()
            .filter(|machine| says(&machine["status"]["lastOperation"], "its turn"))
            .count()
    };
    let pending = async || {
        world.list("Machine").await.into_iter().find(|machine| machine["status"]["currentStatus"]["phase"] == "Pending")
    };
    until("one is being replaced, and the other waits", async || waiting().await == 1 && pending().await.is_some())
        .await;
    wait_out(&world, "2s").await;
    assert_eq!(waiting().await, 1);

    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": null}})).await;
    world.delete("Machine", &name(&pending().await.unwrap())).await;
    for name in &names[1..3] {
        world.until_gone("Machine", name).await;
    }
}

#[tokio::test]
async fn half_of_the_nodes_failing_together_deletes_nothing_and_the_clocks_start_anew() {
    let world = world().await;
    world.create(pool(4, 1, 0).with(timing_out("5s"))).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world
        .sandbox
        .kubectl(
            &[
                "patch",
                "node",
                &names[0],
                &names[1],
                "--subresource=status",
                "--type=merge",
                r#"--patch={"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}"#,
            ],
            "",
        )
        .await
        .unwrap();
    for name in &names[..2] {
        until_halted(&world, name, "40% or more of the machines of pool").await;
    }
    world.until_pool(|pool| says(&pool["status"]["failedMachines"], "healing has stopped")).await;
    wait_out(&world, "6s").await;
    assert!(
        world.names("Machine").await == names && world.list("Machine").await.iter().all(|machine| !is_deleted(machine))
    );

    let recovered = Timestamp::now();
    world.set_condition(&names[0], "Ready", "True").await;
    world.until_gone("Machine", &names[1]).await;
    assert!(Timestamp::now() >= recovered + Duration::from_secs(5));
    assert_eq!(world.get("Machine", &names[0]).await["status"]["currentStatus"]["phase"], "Running");
}

#[tokio::test]
async fn f3_a_zone_that_is_cut_off_keeps_its_machines() {
    let mut world = world().await;
    world.create_all(["zone-a", "zone-b"].map(|zone| class(zone, json!({"zone": zone})))).await;
    // No deployment loses more than one, and the fleet less than a third.
    for (name, zone, replicas) in [("one", "zone-a", 1), ("two", "zone-a", 1), ("rest", "zone-b", 5)] {
        let template = json!({"spec": {"template": {"spec": {"class": {"name": zone}}}}});
        world.create(deployment(name, replicas).with(template)).await;
        world.until_object("MachineDeployment", name, |pool| pool["status"]["availableReplicas"] == replicas).await;
    }
    let names = world.names("Machine").await;
    let cut_off = || names.iter().filter(|name| !name.starts_with("rest"));
    for name in cut_off() {
        world.set_condition(name, "Ready", "Unknown").await;
    }
    for name in ["one", "two"] {
        world.patch("MachineDeployment", name, timing_out("1s")).await;
    }
    for name in cut_off() {
        until_halted(&world, name, "the machines in zone zone-a").await;
    }
    wait_out(&world, "2s").await;
    // The manager is frozen while both recover. The first to recover ends the halt, and the other's timeout could run
    // out before kubectl gets to it.
    world.manager.as_mut().unwrap().signal(Signal::STOP).unwrap();
    world
        .sandbox
        .kubectl(
            &[
                "patch",
                "node",
                &names[0],
                &names[6],
                "--subresource=status",
                "--type=merge",
                r#"--patch={"status":{"conditions":[{"type":"Ready","status":"True"}]}}"#,
            ],
            "",
        )
        .await
        .unwrap();
    world.manager.as_mut().unwrap().signal(Signal::CONT).unwrap();
    for name in cut_off() {
        world.until_phase(name, "Running").await;
    }
    assert_eq!(world.names("Machine").await, names);
}

#[tokio::test]
async fn an_outage_of_the_api_server_does_not_count_towards_a_timeout() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::start(&world).await;
    world.start_manager(&["--kubeconfig=proxy.kubeconfig", "--leader-elect=false"]).await;
    world.create(pool(3, 1, 0).with(timing_out("8s"))).await;
    world.until_rolled_out().await;
    let unhealthy = world.names("Machine").await.remove(0);
    world.set_condition(&unhealthy, "Ready", "False").await;
    world.until_phase(&unhealthy, "Unknown").await;

    proxy.set_down(true);
    let began = Timestamp::now();
    until("the outage has outlasted the timeout", async || Timestamp::now() > began + Duration::from_secs(10)).await;
    proxy.set_down(false);
    let ended = Timestamp::now();
    world.until_object("Machine", &unhealthy, |machine| machine.is_null() || is_deleted(machine)).await;
    assert!(Timestamp::now() >= ended + Duration::from_secs(8));
}

#[tokio::test]
async fn a_lagging_watch_does_not_hide_that_many_fail_together() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    world.create(pool(4, 1, 0)).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    world.set_condition(&names[0], "Ready", "False").await;
    world.until_phase(&names[0], "Unknown").await;
    proxy.freeze_watches(&["nodes"]);
    world.set_condition(&names[1], "Ready", "False").await;
    world.patch("MachineDeployment", "pool", timing_out("1s")).await;
    until_halted(&world, &names[0], "pool").await;
    assert_eq!(world.vms().await.len(), 4);
}

#[tokio::test]
async fn a_deletion_that_has_long_been_stuck_does_not_stop_healing() {
    let world = world().await;
    // With no surge, the stuck machine keeps its replacement from being made.
    world.create(pool(4, 0, 1).with(timing_out("1s"))).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    let finalizers = json!(["machine.sapcloud.io/machine-controller-manager", "test/stuck"]);
    world.patch("Machine", &names[0], json!({"metadata": {"finalizers": finalizers}})).await;
    world.delete("Machine", &names[0]).await;
    world
        .until_object("Machine", &names[0], |machine| machine["metadata"]["finalizers"] == json!(["test/stuck"]))
        .await;
    world.set_condition(&names[1], "Ready", "False").await;
    world.until_last_operation(&names[1], "its turn").await;

    world
        .patch("Machine", &names[0], json!({"status": {"currentStatus": {"lastUpdateTime": "2020-01-01T00:00:00Z"}}}))
        .await;
    world.until_gone("Machine", &names[1]).await;
}

#[tokio::test]
async fn nodes_that_go_together_or_unseen_cost_no_vm() {
    let mut world = world().await;
    world.create(pool(3, 1, 0)).await;
    world.until_rolled_out().await;
    let names = world.names("Machine").await;
    let third = world.get("Node", &names[2]).await;
    world.kubectl(&format!("delete node {} {}", names[1], names[2])).await;
    for name in &names[1..] {
        until_halted(&world, name, "pool").await;
    }
    // One Node registers again, which ends the halt. The other machine gets its whole timeout, even across a restart of
    // the manager.
    world.create(third.with(json!({"metadata": {"resourceVersion": null, "uid": null}}))).await;
    world.until_phase(&names[2], "Running").await;
    world.until_last_operation(&names[1], "its Node is missing").await;
    world.start_manager(&[]).await;
    wait_out(&world, "7s").await;
    assert_eq!(world.get("Machine", &names[1]).await["status"]["currentStatus"]["phase"], "Unknown");
    assert_eq!(world.names("Machine").await, names);
}
