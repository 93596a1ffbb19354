//! What keeps the autoscaler from removing a node.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::autoscaler::{NO_SCALE_DOWN_DELAY, STATUS, matches_pattern, replica};
use crate::harness::objects::{Merge, budget, says};
use crate::harness::provisioner::pending;
use crate::harness::{World, until};

const PREFIX: &str = "cluster-autoscaler.kubernetes.io";

fn annotated(pod: Value, key: &str, value: &str) -> Value {
    pod.with(json!({"metadata": {"annotations": {format!("{PREFIX}/{key}"): value}}}))
}

#[tokio::test]
async fn pods_keep_their_nodes_by_upstreams_rules_and_a_rest_writes_nothing() {
    let mut world = World::for_groups(Api::Gardener, "").await;
    world.start_manager(&[]).await;
    world.create(world.group("pool", "a", [0, 10, 10])).await;
    world.until_rolled_out().await;
    let nodes = world.names("Node").await;
    let scratch = json!({"volumes": [{"name": "scratch", "emptyDir": {}}]});
    let pods = [
        replica("busy", "2100m", json!({})),
        pending("bare", "100m", json!({})),
        annotated(replica("pinned", "100m", json!({})), "safe-to-evict", "false"),
        replica("local", "100m", scratch.clone()),
        replica("guarded", "100m", json!({})),
        replica("picky", "100m", json!({"nodeSelector": {"kubernetes.io/hostname": nodes[5]}})),
        // The following pods do not keep their nodes.
        annotated(pending("willing", "100m", json!({})), "safe-to-evict", "true"),
        annotated(replica("cache", "100m", scratch), "safe-to-evict-local-volumes", "other, scratch"),
        annotated(pending("agent", "100m", json!({})), "daemonset-pod", "true"),
    ];
    world.create(budget("keep", "guarded", 1)).await;
    world
        .create_all(pods.into_iter().zip(&nodes).map(|(pod, node)| pod.with(json!({"spec": {"nodeName": node}}))))
        .await;
    world.annotate("Node", &nodes[9], &format!("delay-deletion.{PREFIX}/backup"), "running").await;
    world.start_manager(&[&NO_SCALE_DOWN_DELAY[..], &["--node-deletion-delay-timeout=1h"]].concat()).await;

    until("three nodes are gone", async || world.names("Node").await == [&nodes[..6], &nodes[9..]].concat()).await;
    world.until_group("pool", json!({"health": {"nodeCounts": {"registered": {"total": 7, "beingDeleted": 1}}}})).await;
    for (reason, nodes) in [("NotUnderutilized", 1), ("BlockedByPod", 4), ("NoPlaceToMovePods", 1)] {
        world
            .until_metric(&format!("cluster_autoscaler_unremovable_nodes_count{{reason=\"{reason}\"}} {nodes}\n"))
            .await;
    }
    // A node that is tainted for deletion still stays if a pod has arrived since.
    world.create(pending("late", "100m", json!({"nodeName": nodes[9]}))).await;
    world.until_object("Node", &nodes[9], |node| !says(&node["spec"], "ClusterAutoscaler")).await;
    world
        .until_group(
            "pool",
            json!({"health": {"nodeCounts": {"registered": {"ready": 7}}}, "scaleDown": {"status": "NoCandidates"}}),
        )
        .await;
    world.until_rolled_out().await;

    // A new manager finds nothing to do, and writes only its status, its Lease and events.
    world.manager = None;
    let before = world.manager_writes().len();
    let version = world.get("ConfigMap", STATUS).await["metadata"]["resourceVersion"].take();
    world.start_manager(&NO_SCALE_DOWN_DELAY).await;
    world.until_object("ConfigMap", STATUS, |map| map["metadata"]["resourceVersion"] != version).await;
    world.until_metric("cluster_autoscaler_unneeded_nodes_count 0").await;
    let written =
        world.manager_writes().split_off(before).into_iter().map(|write| write["objectRef"]["resource"].clone());
    assert!(
        written.into_iter().all(|resource| resource == "leases" || resource == "configmaps" || resource == "events")
    );
}

#[tokio::test]
async fn an_unhealthy_cluster_does_not_shrink_and_an_unhealthy_group_does_not_grow() {
    let mut world = World::for_groups(Api::Gardener, "").await;
    world.start_manager(&[]).await;
    world.create(world.group("pool", "a", [2, 5, 9])).await;
    world.until_rolled_out().await;
    let nodes = world.names("Node").await;
    world.label("Node", &nodes[0], "gardener.cloud/accelerator", "a100").await;
    world.set_condition(&nodes[1], "DiskPressure", "True").await;
    for node in &nodes[2..4] {
        world.set_condition(node, "Ready", "False").await;
    }
    world
        .start_manager(
            &[&NO_SCALE_DOWN_DELAY[..], &["--max-node-startup-time=0s", "--scale-down-unready-time=0s"]].concat(),
        )
        .await;
    let health = json!({"status": "Unhealthy", "nodeCounts": {"registered": {"total": 5, "ready": 1, "unready": {"total": 4, "resourceUnready": 1}}}});
    let status = world
        .until_group(
            "pool",
            json!({"health": health, "scaleUp": {"status": "Unhealthy"}, "scaleDown": {"status": "NoCandidates"}}),
        )
        .await;
    assert!(matches_pattern(&status["clusterWide"]["health"], &health), "{status}");
    world.until_event("cluster-autoscaler-status", "ClusterUnhealthy", "Cluster is unhealthy").await;
    world.create_unschedulable(replica("large", "5", json!({}))).await;
    world.until_event("large", "NotTriggerScaleUp", "1 not ready for scale-up").await;
    world.until_metric(r#"cluster_autoscaler_unremovable_nodes_count{reason="ClusterUnhealthy"} 5"#).await;
    assert_eq!(world.get("MachineDeployment", "pool").await["spec"]["replicas"], 5);

    world.set_condition(&nodes[1], "DiskPressure", "False").await;
    world.until_replicas("pool", 2).await;
}
