//! From a pending pod to a NodeClaim, and back to none.

use serde_json::json;

use super::{assert_prints, of_types, web};
use crate::harness::node_pool::{CAPACITY_TYPE, POOL, never_consolidated, node_pool};
use crate::harness::objects::{Merge, condition, name};
use crate::harness::provisioner::{TYPE, label, one_of, pending};
use crate::harness::{World, until, until_some};

/// The manager has to run with `--consolidate-after=1s`.
pub async fn a_claim_is_launched_and_given_back(world: &World) {
    let template = json!({"metadata": {"labels": {"team": "red"}, "annotations": {"note": "kept"}}});
    let taints = json!({"startupTaints": [{"key": "agent", "effect": "NoSchedule"}]});
    world.create_all([node_pool("own", taints, json!({"template": template})), web(1, "1")]).await;
    let claim = name(&until_some("there is a claim", async || world.claims_of("own").await.pop()).await);
    world.until_condition("NodeClaim", &claim, "Initialized", "StartupTaintsExist").await;
    world.kubectl(&format!("taint node {claim} agent-")).await;
    world.until_all_run("web", 1).await;
    let stored = world.until_claims("own", &["c-2"]).await.remove(0);
    for kind in ["Launched", "Registered", "Initialized", "Ready"] {
        let found = condition(&stored, kind);
        assert!(found["status"] == "True" && found["observedGeneration"] == 1, "{found}");
    }
    let node = world.until_object("Node", &claim, |node| label(node, "karpenter.sh/initialized") == "true").await;
    assert_eq!([POOL, CAPACITY_TYPE, "team"].map(|key| label(&node, key)), ["own", "on-demand", "red"]);
    assert!(node["spec"]["taints"].is_null() && node["metadata"]["annotations"]["note"] == "kept", "{node}");
    assert!(claim.starts_with("own-") && stored["metadata"]["ownerReferences"][0]["kind"] == "NodePool");
    assert_eq!(stored["status"]["providerID"], node["spec"]["providerID"]);
    let pool = world.until_condition("NodePool", "own", "NodeRegistrationHealthy", "True").await;
    assert_eq!([&pool["status"]["nodes"], &pool["status"]["resources"]["cpu"]], [&json!(1), &json!("2")]);
    let table = world.kubectl("get nodeclaims").await;
    assert!(["c-2", "on-demand", "True"].iter().all(|cell| table.contains(cell)), "{table}");
    world.until_metric(r#"karpenter_nodepools_usage{nodepool="own",resource_type="cpu"} 2"#).await;
    let metrics = world.until_metric(r#"phase="Running""#).await;
    for (name, label, value) in [
        ("nodes_allocatable", r#"resource_type="cpu""#, " 2.0"),
        ("nodes_total_pod_requests", r#"resource_type="cpu""#, " 1.0"),
        ("pods_state", r#"phase="Running""#, " 1.0"),
    ] {
        let is_sample = |line: &&str| line.starts_with(&format!("karpenter_{name}{{")) && line.contains(label);
        let sample = metrics.lines().find(is_sample).unwrap_or_else(|| panic!("{name} in {metrics}"));
        assert!(sample.contains(r#"nodepool="own""#) && sample.ends_with(value), "{sample}");
    }
    assert_prints(world, "status nodepool/own", &claim).await;
    assert_prints(world, &format!("explain node {claim}"), &format!("belongs to nodeclaim/{claim}")).await;

    world.patch("Deployment", "web", json!({"spec": {"replicas": 0}})).await;
    world.until_gone("NodeClaim", &claim).await;
    world.until_event(&claim, "DisruptionTerminating", "").await;
    let metrics = world.until_metric("karpenter_nodes_terminated_total{").await;
    for series in [
        "nodeclaims_disrupted_total{",
        "nodes_created_total{",
        "nodes_termination_duration_seconds{",
        "voluntary_disruption_eligible_nodes{",
        "voluntary_disruption_decisions_total{",
        "pods_startup_duration_seconds{",
    ] {
        assert!(metrics.contains(&format!("\nkarpenter_{series}")), "{series} in {metrics}");
    }
    assert_eq!((world.vms().await.len(), world.live_vms().await), (1, 0));
}

#[tokio::test]
async fn a_pending_pod_gets_a_claim_that_goes_with_it() {
    a_claim_is_launched_and_given_back(&World::with_node_pools(None, &["--consolidate-after=1s"]).await).await;
}

#[tokio::test]
async fn the_heaviest_pool_serves_up_to_its_limit_and_min_values_hold() {
    let world = World::with_node_pools(None, &[]).await;
    let flexible = one_of(TYPE, &["c-2", "c-4", "c-8"]).with(json!({"minValues": 2}));
    let heavy = never_consolidated().with(json!({"weight": 10, "limits": {"nodes": 2}}));
    let light = node_pool("light", json!({"requirements": [flexible]}), never_consolidated());
    world.create_all([node_pool("heavy", of_types(&["m-4"]), heavy), light]).await;
    for pool in ["heavy", "light"] {
        world.until_condition("NodePool", pool, "Ready", "True").await;
    }
    world.create(web(3, "3")).await;
    world.until_all_run("web", 3).await;
    world.until_claims("heavy", &["m-4", "m-4"]).await;
    world.until_metric(r#"karpenter_nodepools_limit{nodepool="heavy",resource_type="nodes"} 2.0"#).await;
    let claim = world.until_claims("light", &["c-4"]).await.remove(0);
    let listed = one_of(TYPE, &["c-4", "c-8"]).with(json!({"minValues": 2}));
    assert!(claim["spec"]["requirements"].as_array().unwrap().contains(&listed), "{claim}");

    // Only one instance type has room for this pod.
    world.create(pending("large", "7", json!({}))).await;
    let said = world.until_warning("large", "No machine is launched").await;
    assert!(said.contains("minValues"), "{said}");
    assert_prints(&world, "explain pod large", "nodepool/light").await;

    world.delete("Pod", "large").await;
    world.delete("Deployment", "web").await;
    world.delete("NodePool", "").await;
    until("the pools have taken their claims along", async || world.live_vms().await == 0).await;
    assert_eq!(world.vms().await.len(), 3);
}
