use serde_json::{Value, json};

use super::world_with;
use crate::harness::cluster_api::{deployment, object};
use crate::harness::objects::{Merge, class, condition, is_deleted};
use crate::harness::{World, until, until_some};

/// Returns a MachineHealthCheck for the machines of `pool`. A Node with the condition Smoke is unhealthy.
pub fn check(spec: Value) -> Value {
    let selector = json!({"matchLabels": {"cluster.x-k8s.io/deployment-name": "pool"}});
    let rules = json!([{"type": "Smoke", "status": "True", "timeout": "2s"}]);
    object(
        "MachineHealthCheck",
        "check",
        json!({"clusterName": "main", "selector": selector, "unhealthyConditions": rules}).with(spec),
    )
}

async fn until_healthy(world: &World, healthy: u32) -> Value {
    world.until_object("MachineHealthCheck", "check", |check| check["status"]["currentHealthy"] == healthy).await
}

#[tokio::test]
async fn each_symptom_gets_a_machine_replaced_and_only_by_a_check() {
    let world = world_with(deployment("pool", 5)).await;
    let machines = world.names("Machine").await;
    world.sim_vm("delete", &machines[0]).await;
    assert!(world.until_phase(&machines[0], "Failed").await["status"]["failureMessage"].is_string());
    world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "The VM is gone").await;
    world.let_the_manager_work().await;
    assert_eq!(world.names("Machine").await, machines);

    world.create(check(json!({"maxUnhealthy": "100%"}))).await;
    world.until_gone("Machine", &machines[0]).await;
    world.annotate("Machine", &machines[4], "cluster.x-k8s.io/skip-remediation", "").await;
    for unhealthy in [&machines[4], &machines[1]] {
        world.set_condition(unhealthy, "Smoke", "True").await;
    }
    world.annotate("Machine", &machines[2], "cluster.x-k8s.io/remediate-machine", "").await;
    for machine in &machines[1..3] {
        world.until_gone("Machine", machine).await;
    }
    let spared = world.until_condition("Machine", &machines[4], "HealthCheckSucceeded", "UnhealthyNode").await;
    assert!(!is_deleted(&spared) && condition(&spared, "OwnerRemediated").is_null());
    world.set_condition(&machines[4], "Smoke", "False").await;
    let status = until_healthy(&world, 5).await["status"].take();
    assert_eq!([&status["expectedMachines"], &status["remediationsAllowed"]], [5, 5]);
    world.until_condition("Machine", &machines[4], "Ready", "True").await;
}

#[tokio::test]
async fn many_failures_together_stop_remediation() {
    let world = world_with(deployment("pool", 4)).await;
    let machines = world.names("Machine").await;
    for unhealthy in &machines[..2] {
        world.set_condition(unhealthy, "Smoke", "True").await;
    }
    for (limit, said) in [
        (json!({}), "40% or more"),
        (json!({"maxUnhealthy": 1}), "2 of 4"),
        (json!({"maxUnhealthy": "100%", "unhealthyRange": "[3-4]"}), "2 of 4"),
    ] {
        world.create(check(limit)).await;
        world.until_condition("MachineHealthCheck", "check", "RemediationAllowed", said).await;
        world.until_condition("Machine", &machines[1], "HealthCheckSucceeded", "UnhealthyNode").await;
        world.let_the_manager_work().await;
        assert_eq!(world.names("Machine").await, machines);
        world.delete("MachineHealthCheck", "check").await;
    }
    world.create(check(json!({}))).await;
    world.set_condition(&machines[0], "Smoke", "False").await;
    world.until_gone("Machine", &machines[1]).await;
    until_healthy(&world, 4).await;
    assert!(!is_deleted(&world.get("Machine", &machines[0]).await));
}

#[tokio::test]
async fn no_more_machines_are_replaced_at_once_than_max_in_flight_allows() {
    let world = world_with(deployment("pool", 0)).await;
    world.create_classes([class("own", json!({}))]).await;
    let edit = json!({"replicas": 5, "strategy": {"remediation": {"maxInFlight": 2}}});
    world.edit_pool(world.of_class("own").with(edit)).await;
    world.until_rolled_out().await;
    let unhealthy = world.names("Machine").await;
    // A replacement is in flight until it joins.
    world.patch("MachineClass", "own", json!({"providerSpec": {"fault": "NeverJoins"}})).await;
    for machine in &unhealthy {
        world.annotate("Machine", machine, "cluster.x-k8s.io/remediate-machine", "").await;
    }
    world.create(check(json!({"maxUnhealthy": "100%"}))).await;

    let left = async || world.names("Machine").await.into_iter().filter(|name| unhealthy.contains(name)).count();
    until("two machines are gone", async || left().await <= 3).await;
    world.let_the_manager_work().await;
    assert_eq!(left().await, 3);
}

#[tokio::test]
async fn a_node_that_no_cloud_controller_names_is_healthy_all_the_same() {
    let world = world_with(deployment("pool", 0)).await;
    world.create_classes([class("bare", json!({"fault": "NeverJoins"}))]).await;
    world.edit_pool(world.of_class("bare").with(json!({"replicas": 1}))).await;
    let machine = until_some("there is a Machine", async || world.names("Machine").await.pop()).await;
    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    world.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": machine}, "status": ready})).await;
    world.create(check(json!({}))).await;
    until_healthy(&world, 1).await;
    assert_eq!(world.get("Machine", &machine).await["status"]["nodeRef"]["name"], machine);
}

#[tokio::test]
async fn a_machine_that_may_not_be_written_keeps_no_other_from_being_replaced() {
    let world = world_with(deployment("pool", 2)).await;
    let [locked, unhealthy] = world.names("Machine").await.try_into().unwrap();
    // The annotation puts this machine first in line for remediation.
    world.annotate("Machine", &locked, "cluster.x-k8s.io/remediate-machine", "").await;
    let probe =
        format!(r#"patch ma {locked} --subresource=status --type=merge --patch={{"status":{{"phase":"Failed"}}}}"#);
    world.forbid("UPDATE", &format!("machines/status {locked}"), &probe).await;
    world.set_condition(&unhealthy, "Smoke", "True").await;
    world.create(check(json!({"maxUnhealthy": "100%"}))).await;
    world.until_gone("Machine", &unhealthy).await;
    world.until_condition("MachineHealthCheck", "check", "RemediationAllowed", &locked).await;
}
