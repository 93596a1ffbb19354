//! Launches that fail, and estimates that turn out wrong.

use serde_json::json;

use crate::harness::objects::{Merge, class, name, says};
use crate::harness::provisioner::{OWNER, TYPE, ZONE, containers, label, one_of, pending, provisioner, workload};
use crate::harness::{World, until};

#[tokio::test]
async fn pods_go_to_the_next_offering_and_a_machine_that_cannot_launch_holds_up_nothing() {
    let world = World::provisioning(json!({"fault": "OutOfCapacity", "faultIn": ["zone-a", "c-2"]}), &[]).await;
    world.create_all([provisioner("own", json!({})), pending("first", "2", json!({}))]).await;
    let node = world.until_placed("first").await;
    assert_eq!([TYPE, ZONE].map(|key| label(&node, key)), ["m-2", "zone-b"]);
    let machines = world.manager_writes().into_iter().filter(|write| write["objectRef"]["resource"] == "machines");
    let given_up: Vec<String> = machines
        .filter(|write| write["verb"] == "delete")
        .map(|write| write["objectRef"]["name"].as_str().unwrap().to_owned())
        .collect();
    world.until_event_about_one_of(&given_up, "InsufficientCapacityError", "zone-a").await;

    world
        .create_all([
            class("broken", json!({"fault": "Refused"})),
            provisioner("heavy", json!({"weight": 9, "providerRef": {"name": "broken"}})),
        ])
        .await;
    world.until_condition("Provisioner", "heavy", "Ready", "True").await;
    world.create(pending("stuck", "2", json!({"nodeSelector": {OWNER: "heavy"}}))).await;
    world
        .until_warning(
            "stuck",
            "Provisioner heavy: every offering that would do is out of capacity or cannot be launched",
        )
        .await;
    world.until_condition("Provisioner", "heavy", "LaunchesFailing", "is refused").await;
    let terms =
        json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["big"]}]}]});
    let unreadable = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}});
    world.create_all([pending("unread", "2", unreadable), pending("second", "2", json!({}))]).await;
    assert_eq!(label(&world.until_placed("second").await, OWNER), "own");
    world.until_warning("unread", "size Gt needs one whole number").await;
    assert_eq!(world.vms().await.len(), 2);

    // A refused offering does not rule out the other offerings of its Provisioner.
    world.patch("MachineClass", "broken", json!({"providerSpec": {"faultIn": ["r-2"]}})).await;
    world.create(pending("picky", "1", json!({"nodeSelector": {OWNER: "heavy", TYPE: "r-2"}}))).await;
    world.until_condition("Provisioner", "heavy", "LaunchesFailing", "r-2 in zone-c is refused").await;
    world.create(pending("third", "4", json!({"nodeSelector": {OWNER: "heavy"}}))).await;
    assert_eq!(label(&world.until_placed("third").await, TYPE), "c-4");
}

#[tokio::test]
async fn an_outage_of_the_driver_leaves_no_spare_machine_and_a_node_in_use_is_not_timed_out() {
    let mut world = World::provisioning(json!({}), &[]).await;
    world.create(provisioner("own", json!({"startupTaints": [{"key": "stuck", "effect": "PreferNoSchedule"}]}))).await;
    world.until_condition("Provisioner", "own", "Ready", "True").await;
    world.cloud = None;
    world.create(pending("first", "2", json!({}))).await;
    world.until_condition("Provisioner", "own", "Ready", "DriverUnavailable").await;
    world.start_cloud(&[]).await;
    let node = name(&world.until_placed("first").await);
    world.until_condition("Machine", &node, "Ready", "StartupTaintsExist").await;
    world.start_manager(&["--machine-creation-timeout=1s"]).await;
    world.until_condition("Machine", &node, "Ready", "True").await;
    assert_eq!((world.names("Machine").await, world.vms().await.len()), (vec![node], 1));
}

#[tokio::test]
async fn f10_machines_that_never_join_count_against_the_limit_and_are_removed() {
    let mut world = World::provisioning(json!({"fault": "NeverJoins"}), &["--batch-idle-duration=0s"]).await;
    world.create(provisioner("own", json!({"limits": {"resources": {"cpu": 7}}}))).await;
    for round in 0..3 {
        world.create_all((0..4).map(|index| pending(&format!("job-{round}{index}"), "2", json!({})))).await;
        world.let_the_planner_work().await;
        world.until_metric(r#"machinist_unplaced_pods{api="provisioner",namespace=""} 1"#).await;
        let pods = world.names("Pod").await;
        world.until_event_about_one_of(&pods, "FailedScheduling", "would exceed its limit of cpu").await;
        world.kubectl("delete pods --all").await;
    }
    world.until_object("Provisioner", "own", |own| own["status"]["resources"]["cpu"] == "6").await;
    let made = world.names("Machine").await.len();

    world.start_manager(&["--machine-creation-timeout=1s"]).await;
    until("they are gone", async || world.names("Machine").await.is_empty()).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (made, 0));
}

#[tokio::test]
async fn f11_a_daemon_set_is_charged_only_where_it_runs() {
    let world = World::provisioning(json!({}), &[]).await;
    let daemon = |name, cpu, operator| {
        let terms =
            json!([{"matchExpressions": [{"key": TYPE, "operator": operator, "values": ["c-2", "m-2", "r-2"]}]}]);
        workload(
            "DaemonSet",
            name,
            cpu,
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}}),
        )
    };
    world
        .create_all([daemon("light", "500m", "In"), daemon("heavy", "2", "NotIn"), provisioner("own", json!({}))])
        .await;
    for (pod, cpu, kind, daemon) in [("small", "1500m", "c-2", "light"), ("large", "3", "c-8", "heavy")] {
        world.create(pending(pod, cpu, json!({}))).await;
        assert_eq!(label(&world.until_placed(pod).await, TYPE), kind);
        world.until_all_run(daemon, 1).await;
    }
    assert_eq!(world.vms().await.len(), 2);
}

#[tokio::test]
async fn f12_a_node_that_is_smaller_than_promised_is_not_launched_again() {
    let mut world = World::provisioning(json!({"hiddenMemory": "1Gi"}), &[]).await;
    let hungry = |name| pending(name, "1", json!({})).with(json!({"spec": {"containers": containers("1", "7600Mi")}}));
    world
        .create_all([
            provisioner("own", json!({"requirements": [one_of(TYPE, &["m-2", "c-4", "m-4"])]})),
            hungry("first"),
        ])
        .await;
    let large = name(&world.until_placed("first").await);
    let kinds = async |world: &World| world.vms().await.into_iter().map(|vm| vm.instance_type).collect::<Vec<_>>();
    assert_eq!(kinds(&world).await, ["m-2", "m-4"]);

    // The observed size is remembered after the Node is gone, and across a restart of the manager.
    world
        .until_object("Provisioner", "own", |own| says(&own["metadata"]["annotations"]["machinist/observed"], "7068Mi"))
        .await;
    let small = world.names("Machine").await.into_iter().find(|machine| *machine != large).unwrap();
    world.delete("Machine", &small).await;
    world.until_gone("Machine", &small).await;
    world.start_manager(&[]).await;
    world.kubectl(&format!("cordon {large}")).await;
    world.create(hungry("second")).await;
    world.until_placed("second").await;
    assert_eq!(kinds(&world).await, ["m-2", "m-4", "m-4"]);
}
