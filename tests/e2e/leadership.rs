use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::monitor::Monitor;
use crate::harness::objects::{class, machine, pool};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until, until_some};

async fn holder(world: &World) -> Value {
    world.get("Lease", "machinist").await["spec"]["holderIdentity"].take()
}

/// Starts a rollout, and returns when a third of it is done.
async fn begin_rollout(world: &World) -> Monitor {
    world.create_all([class("slow", json!({"bootTime": "1s"})), pool(9, 2, 1)]).await;
    world.until_rolled_out().await;
    let monitor = Monitor::start(world).await;
    world.roll_to("slow").await;
    until("the second wave has begun", async || world.vms().await.len() > 12).await;
    monitor
}

async fn assert_rollout_ends_well(world: &World, monitor: &Monitor) {
    world.until_rolled_out().await;
    monitor.assert_bounds(world, 11, 8).await;
    let vms = world.vms().await;
    let mut live: Vec<_> = vms.iter().filter(|vm| !vm.deleted).map(|vm| vm.name.clone()).collect();
    live.sort();
    assert_eq!((vms.len(), live), (18, world.names("Machine").await));
}

#[tokio::test]
async fn a_standby_whose_watches_lag_finishes_a_killed_leaders_rollout() {
    let mut world = World::new().await;
    let proxy = Proxy::start(&world).await;
    let standby = world.start_another_manager("standby", &["--kubeconfig=proxy.kubeconfig"], "standing by").await;
    let monitor = begin_rollout(&world).await;
    proxy.freeze_watches(&["machines", "machinesets"]);
    let made = world.vms().await.len();
    until("the leader has gone on", async || world.vms().await.len() > made).await;
    assert!(!standby.log().contains("leading"));
    world.manager = None;
    assert_rollout_ends_well(&world, &monitor).await;
}

#[tokio::test]
async fn a_frozen_leader_wakes_writes_nothing_and_exits() {
    let mut world = World::new().await;
    let standby = world.start_another_manager("standby", &[], "standing by").await;
    let monitor = begin_rollout(&world).await;
    let mut frozen = world.manager.take().unwrap();
    frozen.signal(Signal::STOP).unwrap();
    until("the standby leads", async || standby.log().contains("leading")).await;

    frozen.signal(Signal::CONT).unwrap();
    assert_eq!(until_some("it has exited", async || frozen.exit_status()).await.code(), Some(1));
    assert!(frozen.log().contains("lost the leadership"));
    assert_rollout_ends_well(&world, &monitor).await;
}

#[tokio::test]
async fn a_leader_that_stops_hands_over_and_one_that_is_replaced_exits() {
    let mut world = World::new().await;
    let mut standby = world.start_another_manager("standby", &[], "standing by").await;
    let first = holder(&world).await;
    let mut leader = world.manager.take().unwrap();
    leader.signal(Signal::TERM).unwrap();
    assert!(until_some("it has exited", async || leader.exit_status()).await.success());
    assert_ne!(holder(&world).await, first, "it kept the Lease");
    world.run_canary().await;

    world.patch("Lease", "machinist", json!({"spec": {"holderIdentity": "another"}})).await;
    assert!(!until_some("it has exited", async || standby.exit_status()).await.success());
    assert!(standby.log().contains("another manager holds"));
}

#[tokio::test]
async fn an_api_server_that_goes_away_is_waited_for_by_all_but_an_expired_leader() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    let mut standby = world.start_another_manager("standby", &["--kubeconfig=proxy.kubeconfig"], "standing by").await;
    proxy.set_down(true);
    world.create(machine("one", "a")).await;
    let leader = world.manager.as_mut().unwrap();
    assert!(!until_some("the leader has exited", async || leader.exit_status()).await.success());
    standby.ensure_alive().unwrap();
    proxy.set_down(false);
    world.until_phase("one", "Running").await;
    assert_eq!(world.vms().await.len(), 1);
}
