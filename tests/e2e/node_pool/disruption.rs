//! Budgets by reason, expiry, drift, and what overrides a protected pod.

use serde_json::{Value, json};

use super::{assert_prints, of_types, steps, web};
use crate::harness::World;
use crate::harness::node_pool::{never_consolidated, node_class, node_pool};
use crate::harness::objects::{Merge, budget, condition, is_deleted, name};

const PROTECTED: &str = "karpenter.sh/do-not-disrupt";

fn budgets(budgets: Value) -> Value {
    json!({"disruption": {"budgets": budgets}})
}

async fn stays(world: &World, claim: &str, words: &str) -> Value {
    world.until_condition("NodeClaim", claim, "Stays", words).await
}

#[tokio::test]
async fn budgets_hold_by_reason_and_schedule_and_a_missing_class_costs_no_node() {
    let world = World::with_node_pools(None, &["--consolidate-after=0s"]).await;
    let always = json!({"nodes": "0", "reasons": ["Underutilized"], "schedule": "* * * * *", "duration": "1h"});
    world.create_all([node_pool("own", of_types(&["c-16"]), budgets(json!([always]))), web(1, "1")]).await;
    world.until_all_run("web", 1).await;
    let large = name(&world.until_claims("own", &["c-16"]).await[0]);
    world.edit_node_pool("own", of_types(&["c-2", "c-16"]), json!({})).await;
    stays(&world, &large, "spec.disruption.budgets").await;

    // A cron line that got past the CRD must not count as no budget at all.
    let unreadable = always.clone().with(json!({"schedule": "0 0 30 2 *"}));
    world.edit_node_pool("own", json!({}), budgets(json!([unreadable]))).await;
    world.until_condition("NodePool", "own", "Ready", "never fires").await;
    world.until_idle().await;
    assert_eq!(steps(&world), ["create"]);
    world.edit_node_pool("own", json!({}), budgets(json!([always]))).await;

    // The budget for consolidation does not hold back drift, but a class that is missing or broken does.
    world.edit_node_pool("own", json!({"nodeClassRef": {"name": "b"}}), json!({})).await;
    world.until_condition("NodePool", "own", "Ready", "NodeClassNotFound").await;
    world.until_idle().await;
    assert_eq!(steps(&world), ["create"]);
    world.create(node_class("b", json!({"machineClassRef": {"name": "absent"}}))).await;
    world.until_condition("NodePool", "own", "Ready", "MachineClass absent does not exist").await;
    world.until_idle().await;
    assert_eq!(steps(&world), ["create"]);
    world.patch("NodeClass", "b", json!({"spec": {"machineClassRef": {"name": "a"}}})).await;
    let small = name(&world.until_claims("own", &["c-2"]).await[0]);

    world.edit_node_pool("own", json!({}), budgets(json!([{"nodes": "0", "reasons": ["Drifted"]}]))).await;
    let edited = node_class("b", json!({"kubelet": {"maxPods": 20}}));
    world.sandbox.write("class.json", &edited.to_string()).unwrap();
    assert_prints(&world, "plan -f class.json", "1 of its drifted machines would stay").await;
    world.apply(&edited).await;
    world.until_condition("NodeClaim", &small, "Drifted", "NodeClassDrifted").await;
    stays(&world, &small, "spec.disruption.budgets").await;
    world.patch("Deployment", "web", json!({"spec": {"replicas": 0}})).await;
    world.until_gone("NodeClaim", &small).await;
    assert_eq!(steps(&world), ["create", "create", "delete", "delete"]);
}

#[tokio::test]
async fn an_expired_node_waits_for_its_budget_and_its_protected_pod_and_is_replaced_first() {
    let world = World::with_node_pools(None, &[]).await;
    let closed = never_consolidated().with(budgets(json!([{"nodes": "0"}])));
    world.create_all([node_pool("own", json!({"expireAfter": "1s"}), closed), web(1, "1")]).await;
    world.until_all_run("web", 1).await;
    let old = name(&world.until_claims("own", &["c-2"]).await[0]);
    let kept = stays(&world, &old, "spec.disruption.budgets").await;
    assert_eq!(condition(&kept, "Expired")["status"], "True");

    let pod = world.names("Pod").await.remove(0);
    world.annotate("Pod", &pod, PROTECTED, "1h").await;
    stays(&world, &old, PROTECTED).await;
    world.edit_node_pool("own", json!({"expireAfter": "Never"}), budgets(json!([{"nodes": "1"}]))).await;
    world.until_object("NodePool", "own", |pool| condition(pool, "Ready")["observedGeneration"] == 2).await;
    world.until_idle().await;
    assert_eq!(steps(&world), ["create"]);
    // A duration counts from the pod's start, so this one ends by itself.
    world.annotate("Pod", &pod, PROTECTED, "8s").await;
    world.until_gone("NodeClaim", &old).await;
    world.until_all_run("web", 1).await;
    assert_eq!(steps(&world), ["create", "create", "delete"]);
}

#[tokio::test]
async fn only_a_termination_grace_period_overrides_a_budget_and_a_protection() {
    let world = World::with_node_pools(None, &[]).await;
    let protected = json!({"spec": {"template": {"metadata": {"annotations": {PROTECTED: "true"}}, "spec": {"terminationGracePeriodSeconds": 1}}}});
    let pool = node_pool("own", json!({"terminationGracePeriod": "4s"}), never_consolidated());
    world.create_all([pool, web(1, "1").with(protected), budget("keep", "web", 1)]).await;
    world.until_all_run("web", 1).await;
    let first = name(&world.until_claims("own", &["c-2"]).await[0]);

    // The edit is drift, for which the first claim's own grace period lets it be chosen.
    world.edit_node_pool("own", json!({"terminationGracePeriod": null}), json!({})).await;
    world.until_gone("NodeClaim", &first).await;
    world.until_all_run("web", 1).await;
    let second = name(&world.until_claims("own", &["c-2"]).await[0]);
    let pod = world.names("Pod").await;
    world.delete("NodeClaim", &second).await;
    world.until_condition("NodeClaim", &second, "Drained", "Draining").await;
    assert_prints(&world, &format!("explain nodeclaim {second}"), PROTECTED).await;
    assert!(!is_deleted(&world.get("Pod", &pod[0]).await));
}

#[tokio::test]
async fn a_balanced_pool_leaves_a_small_saving_and_when_empty_leaves_any() {
    let world = World::with_node_pools(None, &["--consolidate-after=0s"]).await;
    let policy = |name: &str| json!({"disruption": {"consolidationPolicy": name}});
    world.create_all([node_pool("own", of_types(&["m-2"]), policy("Balanced")), web(1, "1")]).await;
    world.until_all_run("web", 1).await;
    let claim = name(&world.until_claims("own", &["m-2"]).await[0]);
    world.edit_node_pool("own", of_types(&["m-2", "c-2"]), json!({})).await;
    world.until_object("NodePool", "own", |pool| condition(pool, "Ready")["observedGeneration"] == 2).await;
    assert_prints(&world, "plan", "No machine would change").await;
    stays(&world, &claim, "NoCheaperOption").await;
    world.edit_node_pool("own", json!({}), policy("WhenEmpty")).await;
    stays(&world, &claim, "NotEmpty").await;
    world.edit_node_pool("own", json!({}), policy("WhenEmptyOrUnderutilized")).await;
    world.until_claims("own", &["c-2"]).await;
    assert_eq!(steps(&world), ["create", "create", "delete"]);
}

#[tokio::test]
async fn an_expired_claim_whose_pool_has_gone_goes_once_it_is_empty() {
    let world = World::with_node_pools(None, &[]).await;
    let paused = json!({"metadata": {"annotations": {"machinist/paused": "true"}}});
    world.create(node_pool("own", json!({"expireAfter": "1s"}), json!({"replicas": 1})).with(paused)).await;
    let claim = name(&world.until_claims("own", &["c-2"]).await[0]);
    stays(&world, &claim, "is paused").await;
    world.kubectl("delete nodepool own --cascade=orphan").await;
    world.until_gone("NodeClaim", &claim).await;
    world.until_event(&claim, "Expired", "").await;
}
