//! What is refused, what a status reports, and what is left alone.

use serde_json::{Value, json};

use super::{assert_prints, of_types};
use crate::harness::World;
use crate::harness::node_pool::{crds, node_claim, node_class, node_pool, overlay};
use crate::harness::objects::{Merge, condition, is_deleted, name, says};
use crate::harness::provisioner::{TYPE, ZONE, label, one_of};

/// Returns invalid pools, each with the field that a refusal names and a part of what the manager says.
fn invalid() -> Vec<(Value, &'static str, &'static str)> {
    let budget = |budget: Value| node_pool("bad", json!({}), json!({"disruption": {"budgets": [budget]}}));
    let cron = |line: &str| budget(json!({"nodes": "0", "schedule": line, "duration": "1h"}));
    let template = |fields: Value| node_pool("bad", fields, json!({}));
    let requirement = |requirement: Value| template(json!({"requirements": [requirement]}));
    let spec = |fields: Value| node_pool("bad", json!({}), fields);
    vec![
        (cron("61 * * * *"), "budgets[0].schedule", "budgets[0].schedule"),
        (cron("0 9 * * mon-fry"), "budgets[0].schedule", "budgets[0].schedule"),
        (cron("0 9 * *"), "budgets[0].schedule", "budgets[0].schedule"),
        (budget(json!({"nodes": "0", "schedule": "@daily"})), "budgets[0]", "must be set together"),
        (budget(json!({"nodes": "101%"})), "budgets[0].nodes", "budgets[0].nodes"),
        (budget(json!({"nodes": "1", "reasons": ["Bored"]})), "budgets[0].reasons[0]", "reasons"),
        (template(json!({"expireAfter": "30d"})), "expireAfter", "expireAfter"),
        (template(json!({"expireAfter": "9999999999h"})), "expireAfter", "expireAfter"),
        (template(json!({"terminationGracePeriod": "Never"})), "terminationGracePeriod", "terminationGracePeriod"),
        (spec(json!({"disruption": {"consolidateAfter": "-1m"}})), "consolidateAfter", "consolidateAfter"),
        (requirement(json!({"key": "a", "operator": "Gte", "values": ["x"]})), "requirements[0]", "exactly one value"),
        (requirement(one_of("a", &["b"]).with(json!({"minValues": 2}))), "requirements[0]", "minValues"),
        (requirement(one_of("kubernetes.io/hostname", &["b"])), "requirements[0]", "restricted"),
        (spec(json!({"template": {"metadata": {"labels": {"karpenter.sh/nodepool": "a"}}}})), "labels", "restricted"),
        (spec(json!({"replicas": 1, "limits": {"cpu": 1}})), "may limit only nodes", "may limit only nodes"),
        (spec(json!({"replicas": 1, "weight": 1})), "no weight", "no weight"),
    ]
}

/// Whatever these CRDs let through, the manager has to find. Returns how many pools that was.
pub async fn the_manager_finds_what_the_crds_let_through(world: &World) -> usize {
    let mut found = 0;
    for (index, (pool, _, said)) in invalid().into_iter().enumerate() {
        let pool = pool.with(json!({"metadata": {"name": format!("bad-{index}")}}));
        if world.try_create(&pool).await.is_ok() {
            let stored = world.until_condition("NodePool", &name(&pool), "Ready", said).await;
            assert_eq!(condition(&stored, "ValidationSucceeded")["reason"], "NodePoolValidationFailed");
            found += 1;
        }
    }
    found
}

#[tokio::test]
async fn bad_objects_are_refused_by_field_or_say_what_is_wrong() {
    let world = World::for_node_pools(&crds(), None, &[]).await;
    let others = [
        (overlay("bad", json!({"price": "1", "priceAdjustment": "+1"})), "cannot be set together"),
        (overlay("bad", json!({"priceAdjustment": "-101%"})), "spec.priceAdjustment"),
        (overlay("bad", json!({"capacity": {"cpu": 1}})), "spec.capacity"),
        (node_class("bad", json!({"kubelet": {"kubeReserved": {"gpu": 1}}})), "kubeReserved"),
        (node_claim("bad", json!({"nodeClassRef": {"kind": "MachineClass"}})), "the only kind"),
    ];
    for (object, field) in invalid().into_iter().map(|(pool, field, _)| (pool, field)).chain(others) {
        let refusal = world.try_create(&object).await.expect_err(field).to_string();
        assert!(refusal.contains(field), "{refusal}");
    }

    let plain = world.create(node_pool("plain", json!({}), json!({}))).await;
    let defaults = json!({"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "0s", "budgets": [{"nodes": "10%"}]});
    assert_eq!(
        [&plain["spec"]["disruption"], &plain["spec"]["template"]["spec"]["expireAfter"]],
        [&defaults, &json!("720h")]
    );
    let plain = world.until_condition("NodePool", "plain", "Ready", "True").await;
    let nothing = json!({"cpu": "0", "memory": "0", "pods": "0", "ephemeral-storage": "0", "nodes": "0"});
    assert_eq!([&plain["status"]["resources"], &plain["status"]["nodes"]], [&nothing, &json!(0)]);
    let class = world.until_condition("NodeClass", "a", "Ready", "True").await;
    assert_eq!(
        [&class["status"]["instanceTypeCount"], &class["status"]["instanceTypes"][0]["name"]],
        [&json!(21), &json!("c-2")]
    );

    // No pattern can know that February has no 30th.
    let never = json!({"disruption": {"budgets": [{"nodes": "0", "schedule": "0 0 30 2 *", "duration": "1h"}]}});
    world.create(node_class("broken", json!({"machineClassRef": {"name": "absent"}}))).await;
    for (name, template, spec, said) in [
        ("never", json!({}), never, "budgets[0].schedule"),
        ("unoffered", of_types(&["z-1"]), json!({}), "no instance type is offered"),
        ("broken", json!({"nodeClassRef": {"name": "broken"}}), json!({}), "MachineClass absent does not exist"),
        ("early", json!({"nodeClassRef": {"name": "late"}}), json!({}), "NodeClassNotFound"),
    ] {
        world.create(node_pool(name, template, spec)).await;
        world.until_condition("NodePool", name, "Ready", said).await;
    }
    world.until_condition("NodeClass", "broken", "Ready", "False").await;
    assert_prints(&world, "status", "nodeclass/broken").await;
    assert_prints(&world, "explain nodeclass a", "offers 21 instance types of MachineClass default/a").await;
    world.create(node_class("late", json!({}))).await;
    world.until_condition("NodePool", "early", "Ready", "True").await;
}

#[tokio::test]
async fn a_claim_written_by_hand_gets_its_vm_and_keeps_its_class_and_another_providers_is_left_alone() {
    let world = World::for_node_pools(&crds(), None, &["--orphan-min-age=0s"]).await;
    let theirs = json!({"nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass"}});
    let foreign = [
        world.create(node_pool("theirs", theirs.clone(), json!({"replicas": 1}))).await,
        world
            .create(
                node_claim("theirs", theirs).with(json!({"metadata": {"finalizers": ["karpenter.sh/termination"]}})),
            )
            .await,
    ];
    world.patch("NodeClass", "a", json!({"spec": {"kubelet": {"maxPods": 20}}})).await;

    let at_most = json!({"key": "karpenter.k8s.aws/instance-cpu", "operator": "Lte", "values": ["4"]});
    let at_least = json!({"key": "karpenter.k8s.aws/instance-cpu", "operator": "Gte", "values": ["4"]});
    let spec = json!({"requirements": [one_of(ZONE, &["zone-b"]), at_least, at_most], "resources": {"requests": {"memory": "9Gi"}}});
    world.create(node_claim("own", spec)).await;
    let claim = world.until_condition("NodeClaim", "own", "Ready", "True").await;
    let node = world.get("Node", "own").await;
    assert_eq!([TYPE, ZONE, "machinist.dev/nodeclass"].map(|key| label(&node, key)), ["m-4", "zone-b", "a"]);
    assert_eq!(claim["status"]["allocatable"]["pods"], "20");
    let edit = ["patch", "nodeclaim", "own", "--type=merge", r#"--patch={"spec":{"expireAfter":"1h"}}"#];
    assert!(world.sandbox.kubectl(&edit, "").await.unwrap_err().to_string().contains("immutable"));

    world.until_object("NodeClass", "a", |class| says(&class["metadata"]["finalizers"], "termination")).await;
    world.delete("NodeClass", "a").await;
    world.until_event("a", "WaitingOnNodeClaimTermination", "").await;
    assert!(!is_deleted(&world.get("NodeClaim", "own").await));
    world.delete("NodeClaim", "own").await;
    world.until_gone("NodeClass", "a").await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (1, 0));

    assert_eq!([world.get("NodePool", "theirs").await, world.get("NodeClaim", "theirs").await], foreign);
    assert_prints(&world, "status", "machinist convert").await;
    assert_prints(&world, "explain nodeclaim/theirs", "is left alone").await;
    world.delete("NodeClaim", "theirs").await;
    world.until_idle().await;
    assert!(world.manager_writes().iter().all(|write| write["objectRef"]["name"] != "theirs"));
}
