//! Consolidation, drift, expiry and the removal of empty nodes.

use serde_json::{Value, json};

use crate::harness::objects::{Merge, budget, condition, is_deleted, name, pod, says, secret};
use crate::harness::provisioner::{TYPE, ZONE, label, one_of, pending, provisioner, workload};
use crate::harness::proxy::Proxy;
use crate::harness::tap::Tap;
use crate::harness::{World, until, until_some};

const BUDGET: &str = "machinist/disruption-budget";
const MOVE: &str = "machinist/move";

fn replicas(count: u32) -> Value {
    json!({"spec": {"replicas": count}})
}

async fn stays(world: &World, machine: &str, words: &str) {
    world.until_condition("Machine", machine, "Stays", words).await;
}

async fn is_at_rest(world: &World) -> bool {
    let machines = world.list("Machine").await;
    let nodes = world.list("Node").await;
    let is_plain = |machine: &Value| {
        let is_busy = [MOVE, "machinist/replaces", "deletionTimestamp"]
            .iter()
            .any(|mark| says(&machine["metadata"], &format!("\"{mark}\"")));
        !is_busy && condition(machine, "Ready")["status"] == "True"
    };
    machines.iter().all(is_plain)
        && nodes.iter().all(|node| node["spec"]["taints"].is_null())
        && [nodes.len(), world.live_vms().await] == [machines.len(); 2]
}

/// Returns how far the disruption that removes this Machine has come.
fn stage_of_move(machine: &Value) -> &'static str {
    let record = machine["metadata"]["annotations"][MOVE].as_str().map(serde_json::from_str::<Value>);
    match record.map(Result::unwrap) {
        _ if machine.is_null() => "gone",
        _ if is_deleted(machine) => "deleting",
        None => "not begun",
        Some(record) if record["draining"] == true => "draining",
        Some(record) if record["replacements"].is_null() => "launching",
        Some(_) => "awaiting the replacements",
    }
}

/// Returns the highest number of pods that had been evicted at one time while their successors had not started.
fn max_missing_pods(world: &World) -> usize {
    let times = |writes: Vec<Value>, subresource: &str, field: &str| -> Vec<String> {
        let is_meant = |write: &&Value| {
            write["objectRef"]["resource"] == "pods"
                && write["objectRef"]["subresource"] == subresource
                && write["responseStatus"]["code"].as_u64() < Some(300)
        };
        let mut times: Vec<String> = writes.iter().filter(is_meant).map(|write| write[field].to_string()).collect();
        times.sort();
        times
    };
    // An eviction counts from its answer: the API server holds it and tries again if it lost a race for the budget.
    let evictions = times(world.manager_writes(), "eviction", "stageTimestamp");
    let mut starts = times(world.cloud_writes(), "status", "requestReceivedTimestamp");
    let first = times(world.manager_writes(), "eviction", "requestReceivedTimestamp").remove(0);
    starts.retain(|start| *start > first);
    let started = |by: &String| starts.iter().filter(|start| *start < by).count();
    evictions.iter().zip(1usize..).map(|(at, evicted)| evicted.saturating_sub(started(at))).max().unwrap()
}

#[tokio::test]
async fn a_deployment_is_consolidated_within_its_budget_and_then_left_alone() {
    let world = World::provisioning(json!({}), &["--consolidate-after=1s"]).await;
    let spec =
        json!({"requirements": [one_of(TYPE, &["c-16"])], "kubeletConfiguration": {"kubeReserved": {"cpu": "100m"}}});
    world
        .create_all([
            provisioner("own", spec),
            workload("Deployment", "web", "1800m", json!({})).with(replicas(3)),
            budget("keep", "web", 2),
        ])
        .await;
    world.until_all_run("web", 3).await;
    let large = world.first_machine_of("own").await;
    world.annotate("Node", &large, "karpenter.sh/do-not-consolidate", "true").await;
    world
        .patch("Provisioner", "own", json!({"spec": {"requirements": null, "consolidation": {"enabled": true}}}))
        .await;
    stays(&world, &large, "do-not-consolidate").await;

    // One large node is split into small ones, which get the pods one by one.
    world.annotate("Node", &large, "karpenter.sh/do-not-consolidate", Value::Null).await;
    world.until_gone("Machine", &large).await;
    world.until_all_run("web", 3).await;
    until("the move has ended", async || is_at_rest(&world).await).await;
    let small = world.names("Machine").await;
    for machine in &small {
        stays(&world, machine, "NoCheaperOption").await;
    }
    assert_eq!((max_missing_pods(&world), world.vms().await.len(), small.len()), (1, 3, 2));
    world.until_event(&large, "DeprovisioningTerminating", "for consolidation, which saves 0.425 an hour").await;
    world.until_metric(r#"machinist_price_per_hour{api="provisioner",namespace="",provisioner="own"} 0.255"#).await;
    world.until_metric(r#"machinist_moves_total{reason="consolidation",outcome="drained"} 1"#).await;

    world.patch("Deployment", "web", replicas(0)).await;
    until("all are given back", async || world.live_vms().await == 0).await;
    assert_eq!(world.vms().await.len(), 3);
}

#[tokio::test]
async fn a_provisioner_whose_budget_cannot_be_read_keeps_its_nodes() {
    let world = World::provisioning(json!({}), &[]).await;
    let own = provisioner("own", json!({"ttlSecondsAfterEmpty": 0}));
    let own = own.with(json!({"metadata": {"annotations": {BUDGET: "some"}}}));
    world.create_all([own, pending("first", "1", json!({}))]).await;
    let node = name(&world.until_placed("first").await);
    world.delete("Pod", "first").await;
    world.until_condition("Provisioner", "own", "DisruptionBudgetInvalid", "is not a count").await;
    stays(&world, &node, "is not a count").await;
    world.annotate("Provisioner", "own", BUDGET, Value::Null).await;
    world.until_gone("Machine", &node).await;
}

#[tokio::test]
async fn f14_a_node_that_gets_a_pod_at_the_last_moment_stays() {
    let mut world = World::provisioning(json!({}), &[]).await;
    world.create_all([provisioner("own", json!({})), pending("first", "1", json!({}))]).await;
    let node = name(&world.until_placed("first").await);
    world.until_condition("Machine", &node, "Ready", "True").await;
    world.delete("Pod", "first").await;
    world.until_gone("Pod", "first").await;

    let proxy = Proxy::start(&world).await;
    world.start_manager(&["--kubeconfig=proxy.kubeconfig", "--disruption-retry-after=1s"]).await;
    proxy.freeze_watches(&["pods"]);
    world
        .create(pod("late", &node).with(json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})))
        .await;
    world.patch("Provisioner", "own", json!({"spec": {"ttlSecondsAfterEmpty": 1}})).await;
    stays(&world, &node, "NotEmpty").await;
    until("the taint is off", async || is_at_rest(&world).await).await;
    world.until_event(&node, "DeprovisioningUndone", "It stays after all: pod default/late has come").await;

    proxy.freeze_watches(&[]);
    world.delete("Pod", "late").await;
    world.until_gone("Machine", &node).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (1, 0));
}

#[tokio::test]
async fn f16_only_drift_replaces_a_machine_and_within_the_budget() {
    let mut world = World::provisioning(json!({}), &[]).await;
    world.create(secret("login", json!({"password": "one"}))).await;
    world.patch("MachineClass", "a", json!({"credentialsSecretRef": {"name": "login"}})).await;
    let apart = json!({"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "web"}}}}]}}});
    world
        .create(provisioner(
            "own",
            json!({"consolidation": {"enabled": true}, "requirements": [one_of(TYPE, &["c-2"])]}),
        ))
        .await;
    world.create(workload("Deployment", "web", "1500m", apart).with(replicas(2))).await;
    world.until_all_run("web", 2).await;
    let first = world.names("Machine").await;

    world.patch("Secret", "login", json!({"stringData": {"password": "two"}})).await;
    world.annotate("Provisioner", "own", "karpenter.sh/provisioner-hash", "1").await;
    world.annotate("Machine", &first[0], "karpenter.sh/provisioner-hash", "2").await;
    world.start_manager(&["--consolidate-after=0s", "--max-disrupted-nodes=0"]).await;
    for machine in &first {
        let kept = world.until_condition("Machine", machine, "Stays", "NoCheaperOption").await;
        assert!(condition(&kept, "MachineDrifted").is_null());
    }
    world.patch("Provisioner", "own", json!({"spec": {"labels": {"team": "red"}}})).await;
    world.until_condition("Machine", &first[0], "MachineDrifted", "spec.labels (team)").await;
    stays(&world, &first[0], "--max-disrupted-nodes").await;

    world.start_manager(&[]).await;
    for machine in &first {
        world.until_gone("Machine", machine).await;
    }
    world.until_all_run("web", 2).await;
    // The machines were replaced one at a time, and each old one was deleted only after its replacement was created.
    let steps = world
        .manager_writes()
        .into_iter()
        .filter(|write| write["objectRef"]["resource"] == "machines" && write["verb"] != "patch");
    assert_eq!(
        steps.map(|write| write["verb"].clone()).skip(2).collect::<Vec<_>>(),
        ["create", "delete", "create", "delete"]
    );
    let second = world.list("Machine").await;
    assert!(
        second.iter().all(|machine| label(machine, "team") == "red")
            && label(&second[0], ZONE) != label(&second[1], ZONE)
    );
}

#[tokio::test]
async fn no_pod_is_evicted_for_a_replacement_that_never_joins() {
    let mut world = World::provisioning(json!({}), &[]).await;
    world.create_all([provisioner("own", json!({})), workload("Deployment", "web", "1", json!({}))]).await;
    world.until_all_run("web", 1).await;
    let old = world.first_machine_of("own").await;

    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": "NeverJoins"}})).await;
    until("a replacement is launched", async || world.live_vms().await == 2).await;
    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": null}})).await;
    until("the move is taken back with the edit", async || world.live_vms().await == 1).await;
    world.start_manager(&["--replace-drifted=false", "--machine-creation-timeout=4s"]).await;
    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": "NeverJoins"}})).await;
    world.until_condition("Machine", &old, "MachineDrifted", "MachineClassDrifted").await;
    world.patch("Provisioner", "own", json!({"spec": {"ttlSecondsUntilExpired": 1}})).await;
    let kept = world.until_condition("Machine", &old, "Stays", "a replacement has failed").await;
    assert_eq!(condition(&kept, "MachineExpired")["status"], "True");
    assert!(world.manager_writes().iter().all(|write| write["objectRef"]["subresource"] != "eviction"));
}

#[tokio::test]
async fn a_manager_that_is_killed_at_each_step_of_a_move_leaves_no_taint_and_no_spare_vm() {
    let mut world = World::provisioning(json!({}), &[]).await;
    world
        .create_all([
            provisioner("own", json!({"requirements": [one_of(TYPE, &["c-8"])]})),
            workload("Deployment", "web", "1500m", json!({})).with(replicas(2)),
        ])
        .await;
    world.until_all_run("web", 2).await;
    let large = world.first_machine_of("own").await;
    until("it is up", async || is_at_rest(&world).await).await;
    world.manager = None;
    world
        .patch(
            "Provisioner",
            "own",
            json!({"spec": {"requirements": [one_of(TYPE, &["c-2", "c-8"])], "consolidation": {"enabled": true}}}),
        )
        .await;

    // The move has two replacements, so that its pods are steered.
    let proxy = Proxy::start(&world).await;
    let mut killed_in = Vec::new();
    let is_done = async |world: &World| !world.names("Machine").await.contains(&large) && is_at_rest(world).await;
    while !is_done(&world).await {
        proxy.cut_after(1);
        world
            .start_manager(&[
                "--kubeconfig=proxy.kubeconfig",
                "--consolidate-after=0s",
                "--disruption-retry-after=0s",
                "--leader-elect=false",
            ])
            .await;
        until("it has written", async || proxy.is_down() || is_done(&world).await).await;
        world.manager = None;
        killed_in.push(stage_of_move(&world.get("Machine", &large).await));
        assert!(killed_in.len() < 150, "the move does not end");
    }
    world.until_all_run("web", 2).await;
    assert_eq!(world.list("Machine").await.iter().map(|machine| label(machine, TYPE)).collect::<Vec<_>>(), ["c-2"; 2]);
    for stage in ["launching", "awaiting the replacements", "draining", "deleting", "gone"] {
        assert!(killed_in.contains(&stage), "no manager was killed while {stage}: {killed_in:?}");
    }
    assert_eq!(world.vms().await.len(), 3);
}

#[tokio::test]
async fn a_launch_that_was_cut_short_goes_on_with_replacements_that_have_no_node_yet() {
    let mut world = World::provisioning(json!({}), &["--consolidate-after=0s"]).await;
    let tap = Tap::start(&world).await;
    let spec = json!({"providerRef": {"name": "tap"}, "requirements": [one_of(TYPE, &["c-16"])]});
    let web = workload("Deployment", "web", "3", json!({})).with(replicas(2));
    world.create_all([tap.class("tap", json!({})), provisioner("own", spec), web]).await;
    world.until_all_run("web", 2).await;
    let large = world.first_machine_of("own").await;
    tap.script().slow = true;
    let spec = json!({"requirements": [one_of(TYPE, &["c-4", "c-16"])], "consolidation": {"enabled": true}});
    world.patch("Provisioner", "own", json!({"spec": spec})).await;
    let launched = async |world: &World| {
        until_some("the launch is counted", async || {
            let machine = world.get("Machine", &large).await;
            let record: Value = serde_json::from_str(machine["metadata"]["annotations"][MOVE].as_str()?).unwrap();
            (record["replacements"] == 2).then_some(record)
        })
        .await
    };
    let record = launched(&world).await;

    // A manager leaves this state if it dies between creating the replacements and recording their number.
    world.manager = None;
    world.annotate("Machine", &large, MOVE, record.clone().with(json!({"replacements": null})).to_string()).await;
    world.start_manager(&["--consolidate-after=0s", "--disruption-retry-after=0s"]).await;
    assert_eq!(launched(&world).await, record);
    let plan = world.machinist(&["plan", "--kubeconfig=admin.kubeconfig"]).await.unwrap();
    assert!(plan.contains("a move that is under way") && plan.contains(&large), "{plan}");
    tap.script().slow = false;
    world.until_gone("Machine", &large).await;
    assert_eq!(world.vms().await.len(), 3);
}

#[tokio::test]
async fn a_machine_that_may_not_be_written_does_not_use_up_the_budget() {
    let world = World::provisioning(json!({}), &[]).await;
    let own = provisioner("own", json!({"requirements": [one_of(TYPE, &["c-4"])]}));
    world.create_all([own, workload("Deployment", "web", "3", json!({})).with(replicas(2))]).await;
    world.until_all_run("web", 2).await;
    until("the machines are at rest", async || is_at_rest(&world).await).await;
    let [locked, other] = world.names("Machine").await.try_into().unwrap();
    world.annotate("Machine", &other, "karpenter.sh/do-not-disrupt", "true").await;
    world
        .forbid("UPDATE", &format!("machines {locked}"), &format!("annotate machines.karpenter.sh {locked} a=b"))
        .await;
    world.patch("Deployment", "web", replicas(0)).await;
    world.patch("Provisioner", "own", json!({"spec": {"ttlSecondsAfterEmpty": 0}})).await;
    stays(&world, &locked, "forbidden").await;
    world.annotate("Machine", &other, "karpenter.sh/do-not-disrupt", Value::Null).await;
    world.until_gone("Machine", &other).await;
}
