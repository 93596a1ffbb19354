use std::collections::BTreeSet;

use regex_lite::Regex;
use serde_json::json;

use crate::drain::guarded_machine;
use crate::harness::chart::CHART;
use crate::harness::objects::{class, machine, pool};
use crate::harness::proxy::Proxy;
use crate::harness::{World, http_get, until, until_some};

/// Returns the metrics of a manager that has something to report on each of them.
async fn eventful_metrics() -> String {
    let world = World::full().await;
    world
        .create_all([class("full", json!({"fault": "OutOfCapacity"})), pool(2, 1, 0), machine("lost", "absent")])
        .await;
    world.until_rolled_out().await;
    world.edit_pool(json!({"progressDeadlineSeconds": 0, "template": {"spec": {"class": {"name": "full"}}}})).await;
    world.let_the_manager_work().await;
    guarded_machine(&world, "one", json!({"drainTimeout": "1h"})).await;
    world.delete("Machine", "one").await;

    let pool = r#"{api="gardener",namespace="default",deployment="pool""#;
    let expected = [
        "machinist_leader 1\n".to_owned(),
        r#"machinist_machines{api="gardener",namespace="default",phase="Running"} 2"#.into(),
        r#"machinist_machines{api="gardener",namespace="default",phase="CrashLoopBackOff"} 2"#.into(),
        r#"machinist_machines_held{api="gardener",namespace="default",reason="BadClass"} 1"#.into(),
        r#"machinist_drain_blocked{api="gardener",namespace="default",machine="one"} 1"#.into(),
        format!(r#"machinist_deployment_replicas{pool},state="updated"}} 1"#),
        format!("machinist_rollout_deadline_exceeded{pool}}} 1"),
        "machinist_join_duration_seconds_count 4\n".into(),
        "machinist_drain_duration_seconds_count 1\n".into(),
        r#"machinist_driver_calls_total{driver="sim",call="delete",result="ok"} "#.into(),
        r#"machinist_driver_calls_total{driver="sim",call="create",result="exhausted"} "#.into(),
        r#"machinist_api_requests_total{cluster="control",method="POST",code="429"} "#.into(),
        r#"machinist_queue_depth{controller="machineset"} 0"#.into(),
    ];
    for line in &expected {
        until(line, async || http_get(&world.endpoint, "/metrics").await.unwrap().1.contains(line)).await;
    }
    http_get(&world.endpoint, "/metrics").await.unwrap().1
}

#[tokio::test]
async fn the_metrics_show_the_fleet_and_are_the_ones_that_are_documented_and_used() {
    let names = |text: &str| -> BTreeSet<String> {
        let name = Regex::new("machinist_[a-z_]+").unwrap();
        let part = Regex::new("_(bucket|sum|count|total|info)$").unwrap();
        name.find_iter(text).map(|found| part.replace(found.as_str(), "").into_owned()).collect()
    };
    let metrics = eventful_metrics().await;
    let read = |file: &str| std::fs::read_to_string(format!("{CHART}/{file}")).unwrap();
    // These metrics need an OpenStack or a Provisioner, and are checked in the tests that have one.
    let elsewhere = "machinist_openstack_requests machinist_provisioner_usage machinist_provisioner_limit \
        machinist_price_per_hour machinist_unplaced_pods machinist_moves machinist_headroom_pods \
        machinist_headroom_price_per_hour";
    assert_eq!(names(&format!("{metrics} {elsewhere}")), names(&read("../docs/monitoring.md")));
    for file in ["files/alerts.yaml", "files/dashboard.json"] {
        assert!(names(&read(file)).is_subset(&names(&metrics)), "{file}");
    }
    assert!(!metrics.contains("pod="));
    assert!(!metrics.contains(r#"machinist_reconcile_errors_total{controller="machine"} 0"#));
}

#[tokio::test]
async fn a_manager_is_ready_once_its_caches_are_synced_whether_it_leads_or_not() {
    let world = World::new().await;
    let proxy = Proxy::start(&world).await;
    proxy.hold_lists_of(&["pods"]);
    let address = format!("127.0.0.1:{}", machinist::sandbox::free_port());
    let _standby = world
        .start_another_manager("standby", &["--kubeconfig=proxy.kubeconfig", &format!("--listen={address}")], "")
        .await;
    assert_eq!(until_some("it listens", async || http_get(&address, "/healthz").await).await.0, 200);
    assert_eq!(http_get(&address, "/readyz").await.unwrap().0, 503);
    proxy.hold_lists_of(&[]);
    until("it is ready", async || http_get(&address, "/readyz").await.unwrap().0 == 200).await;

    world.create(machine("one", "a")).await;
    world.until_phase("one", "Running").await;
    let metrics = http_get(&address, "/metrics").await.unwrap().1;
    assert!(metrics.contains("machinist_leader 0\n") && !metrics.contains("machinist_machines"), "{metrics}");
}
