//! A blocker keeps its node from every loop that removes nodes.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{
    cli_output, create_health_check, for_every_api, has_vm, is_cordoned, is_untouched, replace_all, run_controlled_pod,
    run_pod, settle, world_with_pool,
};
use crate::harness::autoscaler::{NO_SCALE_DOWN_DELAY, replica};
use crate::harness::cluster_api::for_both_apis;
use crate::harness::objects::{Merge, budget, class, name, pod, says};
use crate::harness::provisioner::{containers, label};
use crate::harness::{World, until, until_some};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

for_every_api!(
    a_replacement_takes_a_kept_node_last_and_waits_for_each_kind_of_blocker,
    an_unready_pod_that_its_budget_lets_go_keeps_no_node,
    an_unhealthy_node_that_is_still_ready_gets_the_ordinary_drain,
);

/// Returns the pod metadata with which each API protects a pod, with a name for such a pod.
fn protections() -> [(&'static str, Value); 4] {
    [
        ("undisrupted", json!({"annotations": {DO_NOT_DISRUPT: "true"}})),
        ("unevicted", json!({"annotations": {"karpenter.sh/do-not-evict": "true"}})),
        ("unsafe", json!({"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}})),
        ("awaited", json!({"labels": {"cluster.x-k8s.io/drain": "wait-completed"}})),
    ]
}

/// Runs a Job on the `node`, and returns the name of its pod.
async fn run_job(world: &World, node: &str) -> String {
    let spec = json!({"nodeName": node, "restartPolicy": "Never", "containers": containers("1m", "1Mi")});
    let template = json!({"metadata": {"labels": {"app": "job"}}, "spec": spec});
    let job =
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {"template": template}});
    world.sandbox.kubectl(&["create", "--filename=-"], &job.to_string()).await.unwrap();
    let runs = |pod: &&Value| label(pod, "app") == "job" && pod["status"]["phase"] == "Running";
    until_some("the Job runs", async || world.list("Pod").await.iter().find(runs).map(name)).await
}

async fn a_replacement_takes_a_kept_node_last_and_waits_for_each_kind_of_blocker(api: Api) {
    let (world, machines) = world_with_pool(api, 2, &[]).await;
    let kept = &machines[0];
    let condition = if api == Api::Provisioner { "Stays" } else { "DrainBlocked" };
    let until_blocked_by = async |words: &str| drop(world.until_condition("Machine", kept, condition, words).await);
    world.annotate("Node", kept, DO_NOT_DISRUPT, "true").await;
    run_controlled_pod(&world, "plain", kept, json!({})).await;
    replace_all(&world).await;
    until_blocked_by(&format!("node {kept} is protected by {DO_NOT_DISRUPT}")).await;
    world.until_gone("Machine", &machines[1]).await;
    assert!(is_untouched(&world, "Pod", "plain").await);
    assert_eq!(is_cordoned(&world, kept).await, api != Api::Provisioner);

    // Each blocker is added before the previous one is removed, and then has to keep the node alone.
    run_pod(&world, pod("bare", kept)).await;
    world.annotate("Node", kept, DO_NOT_DISRUPT, Value::Null).await;
    until_blocked_by("pod default/bare has no controller").await;
    let reason = if api == Api::Provisioner { "DeprovisioningBlocked" } else { "DrainBlocked" };
    world.until_event(kept, reason, "pod default/bare has no controller").await;
    for command in ["status", &format!("explain node/{kept}")] {
        let said = cli_output(&world, command).await;
        assert!(said.contains("default/bare has no controller") && said.contains("Delete the pod, or"), "{said}");
    }
    let mut last = "bare";
    for (own, metadata) in protections() {
        run_controlled_pod(&world, own, kept, json!({"metadata": metadata})).await;
        assert!(is_untouched(&world, "Pod", last).await);
        world.delete("Pod", last).await;
        until_blocked_by(&format!("pod default/{own} is protected")).await;
        last = own;
    }
    let job = run_job(&world, kept).await;
    world.delete("Pod", last).await;
    until_blocked_by(&format!("pod default/{job} belongs to a Job")).await;
    world.until_object("Node", kept, |node| says(&node["spec"]["taints"], "\"NoSchedule\"")).await;
    assert!(is_untouched(&world, "Pod", &job).await && has_vm(&world, kept).await);

    world.patch("Pod", &job, json!({"status": {"phase": "Succeeded"}})).await;
    world.until_gone("Machine", kept).await;
    assert!(world.events_with_reason("DrainForced").await.is_empty());
}

async fn an_unready_pod_that_its_budget_lets_go_keeps_no_node(api: Api) {
    let (world, machines) = world_with_pool(api, 1, &[]).await;
    run_controlled_pod(&world, "web", &machines[0], json!({})).await;
    world.patch("Pod", "web", json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})).await;
    world.create(budget("web", "web", 1)).await;
    replace_all(&world).await;
    let condition = if api == Api::Provisioner { "Stays" } else { "DrainBlocked" };
    world
        .until_condition("Machine", &machines[0], condition, "default/web allows no eviction of pod default/web")
        .await;
    world.patch("PodDisruptionBudget", "web", json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}})).await;
    world.until_gone("Machine", &machines[0]).await;
}

async fn an_unhealthy_node_that_is_still_ready_gets_the_ordinary_drain(api: Api) {
    let (world, machines) = world_with_pool(api, 1, &["--machine-health-timeout=1s"]).await;
    create_health_check(&world).await;
    run_pod(&world, pod("bare", &machines[0])).await;
    world.set_condition(&machines[0], "KernelDeadlock", "True").await;
    world.until_condition("Machine", &machines[0], "DrainBlocked", "pod default/bare has no controller").await;
    world.until_metric(&format!(r#"machine="{}"}} 1"#, machines[0])).await;
    settle(&world).await;
    assert!(is_untouched(&world, "Pod", "bare").await);
    world.annotate("Pod", "bare", "cluster-autoscaler.kubernetes.io/safe-to-evict", "true").await;
    world.until_gone("Machine", &machines[0]).await;
}

mod scaling_down {
    use super::*;

    for_both_apis!(the_autoscaler_leaves_kept_nodes_and_a_lower_count_takes_them_last);

    async fn the_autoscaler_leaves_kept_nodes_and_a_lower_count_takes_them_last(api: Api) {
        let mut world = World::for_groups(api, "").await;
        world.start_manager(&[]).await;
        world.create(world.group("pool", "a", [0, 7, 7])).await;
        world.until_rolled_out().await;
        let nodes = world.names("Node").await;
        let on = |own: &str, node: &str| replica(own, "100m", json!({"nodeName": node}));
        for ((own, metadata), node) in protections().into_iter().zip(&nodes) {
            run_pod(&world, on(own, node).with(json!({"metadata": metadata}))).await;
        }
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": "1", "controller": true});
        run_pod(&world, on("job", &nodes[4]).with(json!({"metadata": {"ownerReferences": [job]}}))).await;
        world.annotate("Machine", &nodes[5], DO_NOT_DISRUPT, "true").await;

        world.start_manager(&NO_SCALE_DOWN_DELAY).await;
        world.until_gone("Machine", &nodes[6]).await;
        world.until_metric("cluster_autoscaler_unremovable_nodes_count{reason=\"BlockedByPod\"} 5\n").await;
        world.until_metric("cluster_autoscaler_unremovable_nodes_count{reason=\"Protected\"} 1\n").await;
        assert_eq!(world.names("Machine").await, nodes[..6]);

        world.start_manager(&[]).await;
        world.edit_pool(json!({"replicas": 7})).await;
        world.until_rolled_out().await;
        world.edit_pool(json!({"replicas": 6})).await;
        until("the new machine goes", async || world.names("Machine").await == nodes[..6]).await;
        world.edit_pool(json!({"replicas": 0})).await;
        for machine in &nodes[..6] {
            world.until_condition("Machine", machine, "DrainBlocked", "True").await;
        }
        assert_eq!((world.live_vms().await, world.list("Pod").await.len()), (6, 5));
    }
}

mod later_rollouts {
    use super::*;

    for_both_apis!(a_stuck_drain_holds_up_no_later_rollout);

    async fn a_stuck_drain_holds_up_no_later_rollout(api: Api) {
        let (world, machines) = world_with_pool(api, 2, &[]).await;
        let kept = &machines[0];
        run_pod(&world, pod("bare", kept)).await;
        replace_all(&world).await;
        world.until_condition("Machine", kept, "DrainBlocked", "default/bare").await;

        let second = world.names("Machine").await;
        world.create_classes([class("third", json!({}))]).await;
        world.roll_to("third").await;
        for machine in second.iter().filter(|machine| *machine != kept) {
            world.until_gone("Machine", machine).await;
        }
        assert!(is_untouched(&world, "Pod", "bare").await && has_vm(&world, kept).await);
    }
}
