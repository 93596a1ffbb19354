//! A node group grows from zero until its pods run, and shrinks again. The status is checked at each stage.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ListParams, WatchEvent, WatchParams};
use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::autoscaler::{MIN, NO_SCALE_DOWN_DELAY, group_status, matches_pattern, read_status};
use crate::harness::cluster_api::for_both_apis;
use crate::harness::objects::{class, name, says};
use crate::harness::provisioner::workload;

for_both_apis!(a_group_grows_from_zero_and_returns_to_its_minimum);

const DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

fn stage(target: u32, registered: Value, up: &str, down: Value) -> Value {
    let counts = json!({"registered": registered, "unregistered": 0, "longUnregistered": 0});
    let health = json!({"status": "Healthy", "nodeCounts": counts, "cloudProviderTarget": target, "maxSize": 3});
    json!({"health": health, "scaleUp": {"status": up, "backoffInfo": null}, "scaleDown": down})
}

/// Sets each Node's provider ID and removes its taints, as a cloud-controller-manager would.
async fn initialize_nodes(world: &World) {
    for machine in world.list("Machine").await {
        let machine =
            world.until_object("Machine", &name(&machine), |machine| machine["spec"]["providerID"].is_string()).await;
        world
            .patch(
                "Node",
                &name(&machine),
                json!({"spec": {"taints": null, "providerID": machine["spec"]["providerID"]}}),
            )
            .await;
    }
}

async fn a_group_grows_from_zero_and_returns_to_its_minimum(api: Api) {
    let mut world = World::for_groups(api, "").await;
    world.create_classes([class("slow", json!({"initializeTime": "1h"}))]).await;
    world.create(world.group("pool", "slow", [0, 0, 3])).await;
    let maps = kube::Api::<ConfigMap>::namespaced(world.cluster.client(), "kube-system");
    let versions = WatchParams::default().fields("metadata.name=cluster-autoscaler-status").disable_bookmarks();
    let now = maps.list(&ListParams::default()).await.unwrap().metadata.resource_version.unwrap();
    let mut versions = maps.watch(&versions, &now).await.unwrap().boxed();
    world.start_manager(&[NO_SCALE_DOWN_DELAY[1], NO_SCALE_DOWN_DELAY[2], "--emit-per-nodegroup-metrics"]).await;
    world.sandbox.start_controllers().await.unwrap();
    let event = versions.try_next().await.unwrap();
    let Some(WatchEvent::Added(first)) = event else { panic!("the status was not made: {event:?}") };
    let Some(annotations) = first.metadata.annotations.clone() else { panic!("the status has no annotations") };
    let updated = annotations.into_values().next();
    let first = read_status(&json!(first));
    assert_eq!(first, json!({"time": updated, "autoscalerStatus": "Initializing"}));

    let none = json!({"status": "NoCandidates", "candidates": null});
    let idle = json!({"health": {"status": "Healthy", "nodeCounts": null, "cloudProviderTarget": 0, "minSize": 0}, "scaleDown": none});
    let idle = world.until_group("pool", idle).await;
    let id = if api == Api::Gardener { "pool" } else { "MachineDeployment/default/pool" };
    assert_eq!([&idle["autoscalerStatus"], &group_status(&idle, "pool")["name"]], ["Running", id]);

    // The group's three nodes have room for six of the seven pods.
    world.create(workload("Deployment", "web", "1500m", json!({}))).await;
    world.patch("Deployment", "web", json!({"spec": {"replicas": 7}})).await;
    let starting = json!({"total": 3, "ready": 0, "notStarted": 3, "unready": null});
    let growing = world.until_group("pool", stage(3, starting.clone(), "InProgress", none.clone())).await;
    assert!(matches_pattern(
        &growing["clusterWide"],
        &json!({"health": {"nodeCounts": {"registered": starting}}, "scaleUp": {"status": "InProgress"}})
    ));
    initialize_nodes(&world).await;
    world.until_all_run("web", 6).await;
    let ready = |nodes| json!({"total": nodes, "ready": nodes, "notStarted": 0, "beingDeleted": null});
    let grown = world.until_group("pool", stage(3, ready(3), "NoActivity", none.clone())).await;
    let time = |status: &Value, of: &str, which: &str| {
        status["clusterWide"][of][which].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
    };
    assert_eq!(time(&grown, "health", "lastTransitionTime"), time(&idle, "health", "lastTransitionTime"));
    assert!(time(&grown, "health", "lastProbeTime") > time(&growing, "health", "lastProbeTime"));
    assert!(time(&grown, "scaleUp", "lastTransitionTime") > time(&growing, "scaleUp", "lastTransitionTime"));
    let left = world.list("Pod").await.into_iter().find(|pod| pod["spec"]["nodeName"].is_null()).unwrap();
    world
        .until_event(&name(&left), "NotTriggerScaleUp", "pod didn't trigger scale-up: 1 max node group size reached")
        .await;
    world
        .until_event("cluster-autoscaler-status", "ScaledUpGroup", &format!("Scale-up: group {id} size set to 3"))
        .await;
    let triggered = format!("pod triggered scale-up: [{{{id} 0->");
    world.until_event_about_one_of(&world.names("Pod").await, "TriggeredScaleUp", &triggered).await;

    // Applying a manifest without replicas keeps the size.
    world.annotate("MachineDeployment", "pool", MIN, "1").await;
    world.edit_pool(json!({"replicas": null})).await;
    assert_eq!(world.until_pool(|pool| !pool["spec"]["replicas"].is_null()).await["spec"]["replicas"], 3);

    let nodes = world.names("Node").await;
    world.annotate("Node", &nodes[1], DISABLED, "true").await;
    world.patch("Deployment", "web", json!({"spec": {"replicas": 1}})).await;
    world
        .until_group("pool", stage(3, ready(3), "NoActivity", json!({"status": "CandidatesPresent", "candidates": 2})))
        .await;
    world
        .until_object("Node", &nodes[0], |node| says(&node["spec"]["taints"], "DeletionCandidateOfClusterAutoscaler"))
        .await;
    world.annotate("MachineDeployment", "pool", "autoscaler.gardener.cloud/scale-down-unneeded-time", "1s").await;
    let shrunk = world.until_group("pool", stage(1, ready(1), "NoActivity", none)).await;
    assert_eq!(time(&shrunk, "health", "lastTransitionTime"), time(&idle, "health", "lastTransitionTime"));
    world.until_all_run("web", 1).await;
    assert_eq!((world.names("Node").await, world.vms().await.len()), (vec![nodes[1].clone()], 3));
    world.until_event("cluster-autoscaler-status", "ScaleDownEmpty", "removing empty node").await;
    for metric in [
        "scaled_up_nodes_total 3",
        r#"nodes_count{state="ready"} 1"#,
        &format!(r#"node_group_target_count{{node_group="{id}"}} 1"#),
    ] {
        world.until_metric(&format!("cluster_autoscaler_{metric}\n")).await;
    }
    let metrics = world.until_metric("cluster_autoscaler_scaled_down_nodes_total{").await;
    let page = include_str!("../../../docs/autoscaler.md");
    for line in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE cluster_autoscaler_")) {
        assert!(page.contains(line.split(' ').next().unwrap()), "{line} is not documented");
    }

    world.annotate("MachineDeployment", "pool", MIN, "2").await;
    world.until_replicas("pool", 2).await;
}
