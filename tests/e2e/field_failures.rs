//! What went wrong for people who ran the controllers that machinist replaces. `docs/architecture.md` retells each.

use serde_json::{Value, json};

use crate::api::{lax_crds, the_manager_reports_bad_objects_and_serves_the_rest};
use crate::drain::{assert_untouched, guarded_machine};
use crate::harness::monitor::Monitor;
use crate::harness::objects::{budget, class, condition, name, pool, says};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

#[tokio::test]
async fn f1_a_manager_killed_again_and_again_leaves_one_vm_for_each_machine() {
    let mut world = World::new().await;
    // Each VM is made without the manager learning of it.
    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": "LostReply"}})).await;
    world.create(pool(1, 1, 0)).await;
    for replicas in (3..=30).step_by(3) {
        let made = world.vms().await.len();
        world.edit_pool(json!({"replicas": replicas})).await;
        until("there is another VM", async || world.vms().await.len() > made).await;
        world.start_manager(&[]).await;
    }
    world.until_rolled_out().await;
    let mut vms: Vec<String> = world.vms().await.into_iter().map(|vm| vm.name).collect();
    vms.sort();
    assert_eq!(vms, world.names("Machine").await);
}

#[tokio::test]
async fn f4_scaling_in_mid_rollout_empties_no_set() {
    let world = World::new().await;
    world.create_all([class("silent", json!({"fault": "NeverJoins"})), pool(4, 1, 0)]).await;
    world.until_rolled_out().await;
    let monitor = Monitor::start(&world).await;
    world.roll_to("silent").await;
    for (edit, updated, available) in [
        (json!({}), 1, 4),
        (json!({"replicas": 5}), 2, 4),
        (json!({"replicas": 4, "paused": true}), 1, 4),
        (json!({"replicas": 3, "paused": false}), 1, 3),
    ] {
        world.edit_pool(edit).await;
        let counts = |pool: &Value| {
            ["updatedReplicas", "availableReplicas", "replicas"].map(|count| pool["status"][count].clone())
        };
        world.until_pool(|pool| counts(pool) == [updated, available, updated + available]).await;
    }
    monitor.assert_bounds(&world, 6, 3).await;
}

#[tokio::test]
async fn f5_the_drain_clock_starts_with_the_drain_and_survives_a_restart() {
    let mut world = World::full().await;
    guarded_machine(&world, "old", json!({"drainTimeout": "1h"})).await;
    let long_ago = json!({"lastUpdateTime": "2020-01-01T00:00:00Z"});
    world.patch("Machine", "old", json!({"status": {"currentStatus": long_ago, "lastOperation": long_ago}})).await;
    world.delete("Machine", "old").await;
    let clock = world.until_last_operation("old", "PodDisruptionBudget").await["status"]["currentStatus"].take();
    world.start_manager(&[]).await;
    world.let_the_manager_work().await;
    assert_eq!(world.get("Machine", "old").await["status"]["currentStatus"], clock);
    assert_untouched(&world, "old").await;

    // The next manager finds a drain that began long ago.
    world.manager = None;
    world.patch("Machine", "old", json!({"status": {"currentStatus": long_ago}})).await;
    world.start_manager(&[]).await;
    world.until_gone("Machine", "old").await;
}

#[tokio::test]
async fn f6_a_hopeless_budget_is_named_and_floods_nothing() {
    let world = World::full().await;
    guarded_machine(&world, "strict", json!({})).await;
    guarded_machine(&world, "twice", json!({})).await;
    world.create(budget("second", "twice", 0)).await;
    world.until_object("PodDisruptionBudget", "second", |budget| budget["status"]["currentHealthy"] == 1).await;
    world.delete("Machine", "strict").await;
    world.delete("Machine", "twice").await;
    world
        .until_last_operation(
            "strict",
            "pod default/strict cannot be evicted: PodDisruptionBudget default/strict is misconfigured",
        )
        .await;
    world.until_last_operation("twice", "several PodDisruptionBudgets (default/second, default/twice)").await;
    world.until_warning("strict", "misconfigured").await;

    // Other machines come and go, and the blocked Machine is woken often, but no eviction is retried early.
    let evictions = || -> Vec<jiff::Timestamp> {
        let writes = world.manager_writes().into_iter();
        let evictions = writes
            .filter(|write| write["objectRef"]["subresource"] == "eviction" && write["objectRef"]["name"] == "strict");
        evictions.map(|write| write["requestReceivedTimestamp"].as_str().unwrap().parse().unwrap()).collect()
    };
    world.let_the_manager_work().await;
    for poke in 0..10 {
        let before = world.reconciles("machine").await;
        world.annotate("Machine", "strict", "poke", poke.to_string()).await;
        until("it has been woken", async || world.reconciles("machine").await > before).await;
    }
    let tries = evictions();
    let is_patient = |pair: &[jiff::Timestamp]| pair[1].duration_since(pair[0]).as_secs() >= 19;
    assert!(!tries.is_empty() && tries.windows(2).all(is_patient), "{tries:?}");
    let audit = std::fs::read_to_string(world.sandbox.path("audit.log")).unwrap();
    assert!(
        !audit.contains("spec.nodeName%3Dstrict") && audit.contains("spec.nodeName%3Dcanary"),
        "pods are listed only at a drain's end"
    );

    // The drain has not given up. The engine's unit tests cover the next retry under a budget that does not change.
    world.patch("PodDisruptionBudget", "strict", json!({"spec": {"minAvailable": 0}})).await;
    world.until_gone("Machine", "strict").await;
    assert!(evictions().len() > tries.len());
}

#[tokio::test]
async fn f13_one_misspelt_duration_stops_only_its_own_pool() {
    the_manager_reports_bad_objects_and_serves_the_rest(&lax_crds()).await;
}

#[tokio::test]
async fn f20_a_slow_cache_and_lost_answers_multiply_nothing() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    let monitor = Monitor::start(&world).await;
    proxy.freeze_watches(&["machinesets", "machines"]);
    proxy.lose_answers_to_creating(&["machinesets", "machines", "machines"]);
    world.create(pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    assert!(proxy.has_lost_all_answers());

    proxy.freeze_watches(&[]);
    assert_eq!(monitor.extremes(&world).await.max_machines, 2);
    world.let_the_manager_work().await;
    assert_eq!((world.names("MachineSet").await.len(), world.names("Machine").await.len()), (1, 2));
    assert_eq!(world.vms().await.iter().filter(|vm| vm.name.starts_with("pool")).count(), 2);
}

#[tokio::test]
async fn f21_repeated_reconciles_spend_the_allowance_once() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    world.create_all([class("silent", json!({"fault": "NeverJoins"})), pool(6, 3, 1)]).await;
    world.until_rolled_out().await;

    let monitor = Monitor::start(&world).await;
    proxy.freeze_watches(&["machinesets", "machines", "nodes"]);
    world.roll_to("silent").await;
    for deadline in 600..610 {
        world.edit_pool(json!({"progressDeadlineSeconds": deadline})).await;
        world.until_pool(|_| true).await;
    }
    world
        .until_pool(|pool| {
            says(&condition(pool, "Progressing"), "waiting for 4 new machines") && pool["status"]["replicas"] == 9
        })
        .await;
    monitor.assert_bounds(&world, 9, 5).await;

    proxy.freeze_watches(&[]);
    world.roll_to("b").await;
    world.until_rolled_out().await;
    monitor.assert_bounds(&world, 9, 5).await;
    assert_eq!(world.list("Node").await.iter().map(name).collect::<Vec<_>>(), world.names("Machine").await);
}
