//! MachineDrainRules.

use serde_json::{Value, json};

use super::world_with;
use crate::harness::cluster_api::{deployment, object, speak_v1beta2};
use crate::harness::objects::{Merge, evictable_pod, is_deleted};

fn rule(name: &str, drain: Value, app: &str) -> Value {
    object("MachineDrainRule", name, json!({"drain": drain, "pods": [{"selector": {"matchLabels": {"app": app}}}]}))
}

#[tokio::test]
async fn the_first_rule_that_matches_orders_skips_or_awaits_a_pod() {
    speak_v1beta2();
    let world = world_with(deployment("pool", 1)).await;
    let own = world.names("Machine").await.remove(0);
    world.label("Namespace", "default", "team", "red").await;
    let in_namespace = |team| {
        let entry =
            json!({"selector": {"matchLabels": {"app": "job"}}, "namespaceSelector": {"matchLabels": {"team": team}}});
        json!({"spec": {"pods": [entry]}})
    };
    let elsewhere = json!({"spec": {"machines": [{"selector": {"matchLabels": {"pool": "other"}}}]}});
    let skip = || json!({"behavior": "Skip"});
    let rules = [
        rule("a-other-machines", skip(), "first").with(elsewhere),
        rule("a-other-namespaces", skip(), "job").with(in_namespace("blue")),
        rule("b-first", json!({"behavior": "Drain", "order": -1}), "first"),
        rule("c-first", skip(), "first"),
        rule("job", json!({"behavior": "WaitCompleted"}), "job").with(in_namespace("red")),
        rule("last", json!({"behavior": "Drain", "order": 100}), "last"),
        rule("skipped", skip(), "skipped"),
    ];
    world.create_all(rules).await;
    let ordered_skip = rule("bad", json!({"behavior": "Skip", "order": 1}), "x");
    assert!(world.try_create(&ordered_skip).await.unwrap_err().to_string().contains("only the behavior Drain"));

    world.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
    let slow = json!({"metadata": {"finalizers": ["test.example/hold"]}});
    world.create(evictable_pod("first", &own).with(slow)).await;
    world.create_all(["plain", "job", "last", "skipped"].map(|app| evictable_pod(app, &own))).await;
    world.until_all_run("skipped", 1).await;
    let evicted = || {
        let evictions =
            world.manager_writes().into_iter().filter(|write| write["objectRef"]["subresource"] == "eviction");
        evictions.map(|write| write["objectRef"]["name"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };

    world.delete("Machine", &own).await;
    world.until_object("Pod", "first", is_deleted).await;
    world.until_idle().await;
    assert_eq!(evicted(), ["first"]);
    world.patch("Pod", "first", json!({"metadata": {"finalizers": null}})).await;
    world.until_gone("Pod", "plain").await;
    world.until_condition("Machine", &own, "Deleting", "MachineDrainRule").await;
    assert_eq!(evicted(), ["first", "plain"]);

    world.delete("MachineDrainRule", "job").await;
    world.until_gone("Machine", &own).await;
    assert_eq!(evicted(), ["first", "plain", "job", "last"]);
}
