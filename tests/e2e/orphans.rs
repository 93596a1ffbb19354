//! The sweep for VMs that have no Machine.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::harness::objects::{Merge, class, machine, says};
use crate::harness::proxy::Proxy;
use crate::harness::tap::Tap;
use crate::harness::{World, until};

const FAST_SWEEP: [&str; 2] = ["--machine-safety-orphan-vms-period=300ms", "--orphan-min-age=0"];

/// Starts a world with these Machines, stops its manager, and orphans the VMs of all but the first.
async fn world_with_orphans(names: &[&str]) -> World {
    let mut world = World::new().await;
    world.create_all(names.iter().map(|name| machine(name, "a"))).await;
    for name in names {
        world.until_phase(name, "Running").await;
    }
    world.manager = None;
    for name in &names[1..] {
        world.orphan_vm(name).await;
    }
    world
}

/// Points the classes `a` and `b` at a new tap.
async fn tapped(world: &World) -> Arc<Tap> {
    let tap = Tap::start(world).await;
    for class in ["a", "b"] {
        world.patch("MachineClass", class, tap.class(class, json!({}))).await;
    }
    tap
}

async fn live(world: &World) -> Vec<String> {
    let mut names: Vec<String> = world.vms().await.into_iter().filter(|vm| !vm.deleted).map(|vm| vm.name).collect();
    names.sort();
    names
}

async fn sweeps(world: &World, metric: &str) -> u32 {
    let name = format!("machinist_{metric}_total{{controller=\"sweep\"}} ");
    world.until_metric(&name).await.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap()
}

/// Returns once a whole sweep has begun and ended since the call.
async fn let_it_sweep(world: &World) {
    let before = sweeps(world, "reconciles").await;
    until("it has swept", async || sweeps(world, "reconciles").await >= before + 2).await;
}

#[tokio::test]
async fn only_our_own_old_orphans_are_deleted_and_only_if_that_is_wanted() {
    let mut world = world_with_orphans(&["kept", "lost"]).await;
    world.sim_vm("create", "unmarked").await;
    world.create(class("0-broken", json!({})).with(json!({"provider": "nowhere"}))).await;
    world.configure("allNamespaces=true").await;
    let all = ["kept", "lost", "unmarked"];

    world.start_manager(&[FAST_SWEEP[0]]).await;
    world.until_warning("a", "of the Machine default/lost is in no Machine's use").await;
    for flag in ["--orphan-report-only", "--installation=another", "--namespace=elsewhere"] {
        world.start_manager(&[FAST_SWEEP[0], FAST_SWEEP[1], flag]).await;
        let_it_sweep(&world).await;
        assert_eq!(live(&world).await, all, "{flag}");
        // A manager that is killed takes its unsent events with it.
        world.until_warning("a", "would be deleted, but for --orphan-report-only").await;
    }

    world.start_manager(&["--orphan-min-age=2s"]).await;
    world.until_warning("a", "OrphanDeleted").await;
    world.until_gone("Node", "lost").await;
    assert_eq!(live(&world).await, ["kept", "unmarked"]);
}

#[tokio::test]
async fn many_orphans_are_deleted_only_with_permission_which_is_then_used_up() {
    let mut world = world_with_orphans(&["kept", "one", "two", "three", "four"]).await;
    world.start_manager(&FAST_SWEEP).await;
    let refusal = world.until_warning("a", "4 orphans are more than --orphan-limit=3").await;
    world.until_metric("machinist_orphans{state=\"refused\"} 4").await;
    assert_eq!(world.live_vms().await, 5);
    world.kubectl(refusal.split_once("kubectl ").unwrap().1.trim_end_matches('"')).await;
    world.until_metric("machinist_orphans_deleted_total 4").await;
    assert_eq!(live(&world).await, ["kept"]);
    assert!(!says(&world.get("MachineClass", "a").await["metadata"]["annotations"], "allow-sweep"));
}

#[tokio::test]
async fn a_short_listing_does_not_make_many_orphans_seem_few() {
    let mut world = world_with_orphans(&["kept", "one", "two", "three", "four"]).await;
    let tap = tapped(&world).await;
    world.start_manager(&FAST_SWEEP).await;
    world.until_metric("machinist_orphans{state=\"refused\"} 4").await;
    tap.script().truncate_lists = true;
    for _ in 0..5 {
        let_it_sweep(&world).await;
    }
    assert_eq!(world.live_vms().await, 5);

    world.sim_vm("delete", "four").await;
    tap.script().truncate_lists = false;
    until("the other three are deleted", async || live(&world).await == ["kept"]).await;
}

#[tokio::test]
async fn a_listing_or_a_deletion_that_fails_is_tried_again_long_before_the_next_sweep() {
    let mut world = world_with_orphans(&["kept", "lost"]).await;
    let tap = tapped(&world).await;
    tap.script().failing_lists = 2;
    tap.script().failing_deletes = 1;
    world.start_manager(&[FAST_SWEEP[1]]).await;
    world.until_warning("a", "FailedSweep").await;
    world.until_metric("machinist_orphans_deleted_total 1").await;
    assert_eq!(live(&world).await, ["kept"]);
}

#[tokio::test]
async fn a_deletion_that_has_begun_is_finished_though_no_listing_has_the_vm_any_more() {
    let mut world = world_with_orphans(&["kept", "lost"]).await;
    let tap = tapped(&world).await;
    tap.script().slow = true;
    world.start_manager(&FAST_SWEEP).await;
    until("the deletion has begun", async || !tap.script().deletes.is_empty()).await;
    world.sim_vm("delete", "lost").await;
    let_it_sweep(&world).await;
    tap.script().slow = false;
    world.until_metric("machinist_orphans_deleted_total 1").await;
    world.until_gone("Node", "lost").await;
}

#[tokio::test]
async fn deletions_that_began_with_permission_are_finished_when_it_is_used_up() {
    let mut world = world_with_orphans(&["kept", "one", "two", "three", "four"]).await;
    let tap = tapped(&world).await;
    tap.script().slow = true;
    world.annotate("MachineClass", "a", "machinist/allow-sweep", "4").await;
    world.start_manager(&FAST_SWEEP).await;
    world.until_metric("machinist_orphans{state=\"refused\"} 4").await;
    tap.script().slow = false;
    world.until_metric("machinist_orphans_deleted_total 4").await;
    assert_eq!(world.names("Node").await, ["kept"]);
}

#[tokio::test]
async fn a_deletion_that_drags_on_does_not_take_a_younger_orphan_of_the_same_name() {
    let mut world = world_with_orphans(&["kept", "lost"]).await;
    let tap = tapped(&world).await;
    tap.script().slow = true;
    world.start_manager(&[FAST_SWEEP[0], FAST_SWEEP[1], "--orphan-limit=1"]).await;
    until("the deletion has begun", async || !tap.script().deletes.is_empty()).await;
    // A copy of the orphan appears, which exceeds the limit of one.
    let journal = std::fs::read_to_string(world.sandbox.path("vms.jsonl")).unwrap();
    let lost = journal.lines().rfind(|line| line.contains(r#""name":"lost""#)).unwrap();
    let twin = serde_json::from_str::<Value>(lost).unwrap().with(json!({"providerID": "sim:///twin"}));
    world.cloud = None;
    world.sandbox.write("vms.jsonl", &format!("{journal}{twin}\n")).unwrap();
    world.start_cloud(&[]).await;
    world.until_metric("machinist_orphans{state=\"refused\"} 2").await;
    let_it_sweep(&world).await;
    tap.script().slow = false;
    let_it_sweep(&world).await;
    assert_eq!(live(&world).await, ["kept", "lost", "lost"]);
}

#[tokio::test]
async fn f2_machines_that_cannot_be_seen_are_no_reason_to_delete_their_vms() {
    let mut world = world_with_orphans(&["one"]).await;
    let proxy = Proxy::start(&world).await;
    let flags = [FAST_SWEEP[0], FAST_SWEEP[1], "--kubeconfig=proxy.kubeconfig", "--leader-elect=false"];
    proxy.hold_lists_of(&["machines"]);
    let listen = format!("--listen={}", world.endpoint);
    world.manager = Some(world.start_another_manager("manager", &[&flags[..], &[&listen]].concat(), "").await);
    let unsynced = world.until_metric("machinist_api_requests_total{cluster=\"control\",method=\"POST\"").await;
    assert!(!unsynced.contains("sweep"));
    proxy.hold_lists_of(&[]);
    let_it_sweep(&world).await;

    // Another manager creates a Machine's VM, while this manager's watch does not show that Machine.
    proxy.freeze_watches(&["machines"]);
    let other = world.start_another_manager("standby", &["--leader-elect=false"], "leading").await;
    world.create(machine("two", "a")).await;
    world.until_phase("two", "Running").await;
    drop(other);
    let_it_sweep(&world).await;
    assert_eq!(live(&world).await, ["one", "two"]);

    // A real orphan stays too, for as long as the confirming read from the API server fails.
    world.manager = None;
    proxy.freeze_watches(&[]);
    world.orphan_vm("two").await;
    world.start_manager(&[flags[0], "--orphan-min-age=3s", flags[2], flags[3]]).await;
    world.until_warning("a", "is in no Machine's use").await;
    proxy.set_down(true);
    until("the orphan has come of age", async || sweeps(&world, "reconcile_errors").await >= 6).await;
    assert_eq!(live(&world).await, ["one", "two"]);
    proxy.set_down(false);
    until("it is deleted", async || live(&world).await == ["one"]).await;
}
