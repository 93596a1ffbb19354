//! No machine is launched that cannot help, and a pool learns from one that did not.

use machinist::api::crds::Api;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{bound_volume, deployment, mounting, spread};
use crate::harness::objects::{Merge, name, says};
use crate::harness::provisioner::{TYPE, ZONE, label, one_of, pending, provisioner};
use crate::harness::{World, extend_timeout, until, until_some, until_the_next_second};

const LEARNED: &str = "machinist/learned";

impl World {
    /// Plays a scheduler with a filter of its own, which refuses the `pod` on every Node, until a pool has noticed.
    async fn refuse_until_noticed(&self, pod: &str, pool: (&str, &str)) {
        let mut tries = 0;
        until("the pool has stored the refusal", async || {
            tries += 1;
            let message = format!("no licence for this node (try {})", tries / 20);
            let condition =
                json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
            self.patch("Pod", pod, json!({"status": {"conditions": [condition]}})).await;
            says(&self.get(pool.0, pool.1).await["metadata"]["annotations"][LEARNED], "no licence")
        })
        .await;
    }
}

#[tokio::test]
async fn a_pod_that_is_refused_for_no_known_reason_gets_no_more_machines() {
    extend_timeout();
    let run = async |api: Api| {
        let mut world = World::for_groups(Api::Gardener, &Api::Provisioner.manifests()).await;
        world.api = api;
        let flags = crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
        world.start_manager(&flags).await;
        let (kind, pool, reason) = if api == Api::Provisioner {
            ("Provisioner", provisioner("own", json!({"ttlSecondsAfterEmpty": 0})), "FailedScheduling")
        } else {
            ("MachineDeployment", world.group("own", "a", [0, 0, 9]), "NotTriggerScaleUp")
        };
        world.create_all([pool, pending("licensed", "1", json!({}))]).await;
        world.refuse_until_noticed("licensed", (kind, "own")).await;
        world.until_event("licensed", reason, "and said: no licence for this node").await;
        until("the unused machine is gone", async || world.live_vms().await == 0).await;

        world.start_manager(&flags).await;
        world.create_unschedulable(pending("canary", "9999", json!({}))).await;
        world.until_event("canary", reason, "").await;
        assert_eq!(world.vms().await.len(), 1, "{kind}");
        world.annotate(kind, "own", LEARNED, Value::Null).await;
        until("it is tried again", async || world.vms().await.len() == 2).await;
    };
    tokio::join!(Box::pin(run(Api::Provisioner)), Box::pin(run(Api::Gardener)));
}

#[tokio::test]
async fn a_taint_that_the_provisioner_does_not_declare_is_learned() {
    extend_timeout();
    let world = World::provisioning(json!({}), &["--consolidate-after=0s"]).await;
    let startup = json!([{"key": "starting", "effect": "NoSchedule"}]);
    let spec =
        json!({"startupTaints": startup, "requirements": [one_of(TYPE, &["c-2"])], "consolidation": {"enabled": true}});
    world.create_all([provisioner("own", spec), deployment("web", 2, "1500m", json!({}))]).await;
    until("both Nodes are starting", async || {
        world.list("Node").await.iter().filter(|node| says(&node["spec"], "starting")).count() == 2
    })
    .await;
    for change in ["example.com/agent:NoSchedule", "starting-"] {
        world.kubectl(&format!("taint node --all {change}")).await;
    }

    let pod = name(&world.pods_of("web").await[0]);
    let why = world.until_warning(&pod, "No machine is launched").await;
    assert!(why.contains("example.com/agent") && why.contains("kube-scheduler did not use node"), "{why}");
    world.let_the_planner_work().await;
    // One Node may be judged, and its pod get another, a moment before the second.
    assert!(world.vms().await.len() <= 3);
}

#[tokio::test]
async fn a_pod_that_an_outage_stopped_gets_a_machine_once_its_pool_works_again() {
    extend_timeout();
    let world = World::provisioning(json!({}), &[]).await;
    let startup = json!([{"key": "starting", "effect": "NoSchedule"}]);
    let spec = json!({"startupTaints": startup, "requirements": [one_of(TYPE, &["c-2", "c-4"])]});
    world.create_all([provisioner("own", spec), pending("web", "3", json!({}))]).await;
    let starting_node = async || {
        let is_starting = |node: &Value| says(&node["spec"]["taints"], "starting");
        until_some("a Node is starting", async || world.list("Node").await.into_iter().find(is_starting)).await
    };

    // The agent that takes the taint off is down, so each machine is given up in turn.
    for _ in 0..3 {
        starting_node().await;
        world.let_the_planner_work().await;
        // Machines that are created within the same second count as a single failed launch.
        until_the_next_second().await;
        let machine = name(&world.list("Machine").await[0]);
        world.delete("Machine", &machine).await;
        world.until_gone("Machine", &machine).await;
    }
    world.until_warning("web", "No machine is launched").await;
    assert_eq!(world.vms().await.len(), 3);

    // This pod's Node is too small for the stopped one, and only shows that the agent is back.
    world.create(pending("small", "1", json!({}))).await;
    for pod in ["small", "web"] {
        world.kubectl(&format!("taint node {} starting-", name(&starting_node().await))).await;
        world.until_placed(pod).await;
    }
    assert_eq!(world.instance_types().await, ["c-4", "c-4", "c-4", "c-2", "c-4"]);
}

#[tokio::test]
async fn a_provisioner_learns_what_its_nodes_static_pods_take() {
    let world = World::provisioning(json!({}), &[]).await;
    let startup = json!([{"key": "starting", "effect": "NoSchedule"}]);
    world
        .create_all([provisioner("own", json!({"startupTaints": startup})), deployment("web", 1, "1900m", json!({}))])
        .await;
    for _ in 0..2 {
        let is_starting = |node: &Value| says(&node["spec"]["taints"], "starting");
        let node =
            until_some("a new Node is there", async || world.list("Node").await.into_iter().find(is_starting)).await;
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name(&node), "uid": node["metadata"]["uid"], "controller": true});
        let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "1"}, "ownerReferences": [owner]});
        let proxy = pending(&format!("proxy-{}", name(&node)), "250m", json!({"nodeName": name(&node)}));
        world.create(proxy.with(json!({"metadata": mirror}))).await;
        world.kubectl(&format!("taint node {} starting-", name(&node))).await;
    }
    world.until_all_run("web", 1).await;
    assert_eq!(world.instance_types().await, ["c-2", "c-4"]);
}

#[tokio::test]
async fn no_machine_is_launched_for_a_claim_that_another_pod_holds() {
    let world = World::provisioning(json!({}), &[]).await;
    world.create_all(bound_volume("data", "ReadWriteOncePod", json!({}))).await;
    world.create_all([provisioner("own", json!({})), pending("first", "1500m", mounting("data"))]).await;
    world.until_all_run("first", 1).await;
    world.create(pending("second", "1500m", mounting("data"))).await;
    world.until_warning("second", "is ReadWriteOncePod, and pod default/first uses it").await;
    assert_eq!(world.vms().await.len(), 1);
}

#[tokio::test]
async fn a_zone_whose_only_node_is_unreachable_is_no_domain_for_a_spread_that_honours_taints() {
    let world = World::provisioning(json!({}), &[]).await;
    let dead = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "dead", "labels": {ZONE: "zone-a"}},
        "spec": {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}]},
        "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]},
    });
    let honouring = spread(ZONE, "web", "DoNotSchedule").with(json!({"nodeTaintsPolicy": "Honor"}));
    let web = deployment("web", 3, "1500m", json!({"topologySpreadConstraints": [honouring]}));
    world.create_all([dead, provisioner("own", json!({"requirements": [one_of(ZONE, &["zone-b"])]})), web]).await;
    world.until_all_run("web", 3).await;
}

#[tokio::test]
async fn a_full_cloud_gets_one_machine_for_each_offering_that_is_in_doubt() {
    let world = World::provisioning(json!({"fault": "OutOfCapacity"}), &[]).await;
    world.create(deployment("web", 8, "3", json!({}))).await;
    until("all are pending", async || world.refused_or_preempted().await.len() == 8).await;
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-4", "m-4"])]}))).await;
    world.until_warning(&name(&world.pods_of("web").await[0]), "No machine is launched").await;
    until("no Machine is left", async || world.list("Machine").await.is_empty()).await;
    let is_creation = |write: &&Value| write["objectRef"]["resource"] == "machines" && write["verb"] == "create";
    let created = world.manager_writes().iter().filter(is_creation).count();
    // The first plan knows of no doubt yet. Each type is offered in three zones.
    assert!(created <= 8 + 2 * 3, "{created}");
}

#[tokio::test]
async fn a_group_that_the_cloud_has_refused_is_probed_with_one_machine() {
    let backoff = ["--initial-node-group-backoff-duration=1s", "--max-node-group-backoff-duration=1s"];
    let world = World::with_both_kinds_of_pool(&backoff).await;
    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": "OutOfCapacity"}})).await;
    world.create(deployment("web", 5, "3", json!({}))).await;
    until("all are pending", async || world.refused_or_preempted().await.len() == 5).await;
    world.create(world.group("pool", "a", [0, 0, 9])).await;
    let is_creation = |write: &&Value| write["objectRef"]["resource"] == "machines" && write["verb"] == "create";
    until("it has been probed twice", async || world.manager_writes().iter().filter(is_creation).count() >= 5 + 2)
        .await;
    world.until_event("cluster-autoscaler-status", "ScaledUpGroup", "size set to 1 instead of 0").await;

    world.patch("MachineClass", "a", json!({"providerSpec": {"fault": null}})).await;
    world.until_all_run("web", 5).await;
    assert_eq!(world.live_vms().await, 5);
}

#[tokio::test]
async fn a_reservation_outlasts_a_scheduler_that_stalls() {
    let mut world = World::provisioning(json!({}), &["--reserve-for=1s"]).await;
    world.create_all([deployment("large", 2, "3", json!({})), deployment("small", 6, "300m", json!({}))]).await;
    until("all are pending", async || world.refused_or_preempted().await.len() == 8).await;
    world.sandbox.signal("kube-scheduler", Signal::STOP).unwrap();
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-4"])]}))).await;
    until("both Nodes have been Ready for longer than --reserve-for", async || {
        let is_old = |node: &&Value| {
            let since = crate::harness::objects::condition(node, "Ready")["lastTransitionTime"]
                .as_str()
                .map(str::parse::<jiff::Timestamp>);
            since.is_some_and(|since| jiff::Timestamp::now().duration_since(since.unwrap()).as_secs() > 4)
        };
        world.list("Node").await.iter().filter(is_old).count() == 2
    })
    .await;
    assert!(world.list("Node").await.iter().all(|node| says(&node["spec"]["taints"], "machinist/reserved")));

    world.sandbox.signal("kube-scheduler", Signal::CONT).unwrap();
    world.until_all_run("large", 2).await;
    world.until_all_run("small", 6).await;
    assert_eq!(world.list("Machine").await.iter().map(|machine| label(machine, TYPE)).collect::<Vec<_>>(), ["c-4"; 2]);
}
