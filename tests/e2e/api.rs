use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::objects::{Merge, class, condition, deployment, machine, pool, says, set};

/// Returns a deployment that selects by the template hash, as if its selector were copied from one of its sets.
fn selecting_by_hash() -> Value {
    let labels = json!({"machine-template-hash": "1"});
    with_spec(json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}))
}

async fn try_apply(world: &World, object: &Value) -> Result<String, String> {
    let applied = world.sandbox.kubectl(&["apply", "--dry-run=server", "--filename=-"], &object.to_string()).await;
    applied.map_err(|error| error.to_string())
}

fn with_spec(spec: Value) -> Value {
    deployment("pool", 1).with(json!({"spec": spec}))
}

fn with_timeout(text: &str) -> Value {
    with_spec(json!({"template": {"spec": {"drainTimeout": text}}}))
}

fn with_expression(operator: &str, values: &[&str]) -> Value {
    with_spec(
        json!({"selector": {"matchLabels": null, "matchExpressions": [{"key": "name", "operator": operator, "values": values}]}}),
    )
}

fn with_capacity(memory: Value) -> Value {
    let template = json!({"capacity": {"memory": memory}, "instanceType": "t", "region": "r", "zone": "z"});
    class("a", json!({})).with(json!({"nodeTemplate": template}))
}

#[tokio::test]
async fn kubectl_apply_refuses_what_a_schema_can_tell() {
    let world = World::bare(&Api::Gardener.manifests()).await;
    let taint = json!({"spec": {"nodeTemplate": {"spec": {"taints": [{"key": "a", "effect": "Never"}]}}}});
    for (object, field) in [
        (with_spec(json!({"replicas": -1})), "spec.replicas"),
        (set("lone", 1).with(json!({"spec": {"replicas": -1}})), "spec.replicas"),
        (with_spec(json!({"replicas": 3_000_000_000u32})), "spec.replicas"),
        (pool(1, "abc", 1), "spec.strategy.rollingUpdate.maxSurge"),
        (pool(1, 1, -1), "spec.strategy.rollingUpdate.maxUnavailable"),
        (pool(1, 0, 0), "maxSurge and maxUnavailable may not both be 0"),
        (pool(1, "0%", 0), "maxSurge and maxUnavailable may not both be 0"),
        (with_spec(json!({"strategy": {"type": "Rolling"}})), "spec.strategy.type"),
        (with_timeout("1hr"), "spec.template.spec.drainTimeout"),
        (with_timeout("9999999h"), "spec.template.spec.drainTimeout"),
        (machine("one", "a").with(json!({"spec": {"creationTimeout": "20"}})), "spec.creationTimeout"),
        (with_spec(json!({"selector": {"matchLabels": {"name": "other"}}})), "spec.selector.matchLabels"),
        (with_spec(json!({"template": {"metadata": null}})), "spec.selector.matchLabels"),
        (
            set("lone", 1).with(json!({"spec": {"selector": {"matchLabels": {"more": "1"}}}})),
            "spec.selector.matchLabels",
        ),
        (with_expression("NotIn", &["pool"]), "spec.selector.matchExpressions"),
        (with_expression("DoesNotExist", &[]), "spec.selector.matchExpressions"),
        (with_spec(json!({"selector": null})), "spec.selector"),
        (with_spec(json!({"template": {"spec": null}})), "spec.template.spec.class.name"),
        (selecting_by_hash(), "spec.selector: Invalid value"),
        (machine("one", ""), "spec.class.name"),
        (machine("one", "a").with(taint), "taints[0].effect"),
        (with_capacity(json!("1GB")), "nodeTemplate.capacity.memory"),
    ] {
        let refusal = try_apply(&world, &object).await.expect_err(field);
        assert!(refusal.contains(field), "{refusal}");
    }

    let durations = ["90s", "1.5h", "2h0m0s", "0", "1µs", "-1s"].map(with_timeout);
    let quantities = [json!("500m"), json!("1e3"), json!("1.5Gi"), json!(4)].map(with_capacity);
    let others = [
        pool(1, 0, "25%"),
        with_expression("In", &["pool"]),
        with_expression("NotIn", &["other"]),
        with_expression("Exists", &[]),
    ];
    for object in durations.iter().chain(&quantities).chain(&others) {
        try_apply(&world, object).await.unwrap();
    }

    let nested = json!({"spec": {"networks": [{"id": "1"}]}});
    assert_eq!(world.create(class("any", nested.clone())).await["providerSpec"], nested);
}

/// Returns our CRDs without schema or label. That is all that the manager may assume of someone else's CRDs.
pub fn lax_crds() -> String {
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let loosen = |definition| {
        let mut crd = json!(definition);
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = anything.clone();
        crd.to_string()
    };
    Api::Gardener.definitions().into_iter().map(loosen).collect()
}

pub async fn the_manager_reports_bad_objects_and_serves_the_rest(crds: &str) {
    let mut world = World::bare(crds).await;
    world.start_cloud(&[]).await;
    world.start_manager(&["--controllers=gardener"]).await;
    world.create_all([class("a", json!({})), class("b", json!({})), deployment("broken", 2)]).await;
    world.until_object("MachineDeployment", "broken", |broken| broken["status"]["availableReplicas"] == 2).await;

    world.manager = None;
    let typo = json!({"replicas": 0, "template": {"spec": {"class": {"name": "b"}, "drainTimeout": "1hr"}}});
    world.patch("MachineDeployment", "broken", json!({"spec": typo})).await;
    let named = |name: &str| json!({"metadata": {"name": name}});
    let bad = [
        (pool(1, "abc", 1).with(named("surge")), "spec.strategy.rollingUpdate.maxSurge"),
        (with_spec(json!({"minReadySeconds": -1})).with(named("negative")), "spec.minReadySeconds"),
        (with_spec(json!({"selector": null})).with(named("unselective")), "spec.selector"),
        (
            with_spec(json!({"template": {"metadata": {"labels": {"n": 1}}}})).with(named("number")),
            "spec.template.metadata.labels.n",
        ),
        (set("lone", 1).with(json!({"spec": {"selector": {"matchLabels": {"name": "other"}}}})), "spec.selector"),
        (machine("hasty", "a").with(json!({"spec": {"creationTimeout": "soon"}})), "spec.creationTimeout"),
        (selecting_by_hash().with(named("hashed")), "machine-template-hash"),
        (machine("classless", "nameless"), "MachineClass nameless: provider"),
    ];
    world.create(class("nameless", json!({})).with(json!({"provider": null}))).await;
    world.create_all(bad.iter().map(|(object, _)| object.clone())).await;
    // The manager meets the bad objects in its first list, which one unreadable object must not fail.
    world.start_manager(&["--controllers=gardener"]).await;

    // Without a schema, maxSurge and maxUnavailable may both be 0, which means one unavailable.
    world.create(pool(2, 0, 0)).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_rolled_out().await;

    for (object, field) in bad.iter().chain([&(deployment("broken", 0), "spec.template.spec.drainTimeout")]) {
        let kind = object["kind"].as_str().unwrap();
        let name = object["metadata"]["name"].as_str().unwrap();
        let reported = if kind == "Machine" { "Held" } else { "ReplicaFailure" };
        world.until_object(kind, name, |object| says(&condition(object, reported), field)).await;
        world.until_warning(name, field).await;
    }
    let vms = world.vms().await;
    assert_eq!(vms.iter().filter(|vm| vm.name.starts_with("broken") && !vm.deleted).count(), 2);
    assert_eq!(vms.len(), 6);

    world.patch("MachineDeployment", "broken", json!({"spec": {"template": {"spec": {"drainTimeout": "1h"}}}})).await;
    world.until_object("MachineDeployment", "broken", |mended| condition(mended, "ReplicaFailure").is_null()).await;
    // An object that turns bad while it is watched is reported too.
    world.edit_pool(json!({"template": {"spec": {"creationTimeout": "1d"}}})).await;
    world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), "creationTimeout")).await;
    world.delete("Machine", "hasty").await;
    world.until_gone("Machine", "hasty").await;
}
