//! A node group and a Provisioner in one cluster. Neither may count on a node that the other is taking away.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
use crate::harness::objects::{Merge, budget, is_deleted, pod, says};
use crate::harness::provisioner::{TYPE, label, one_of, provisioner, workload};
use crate::harness::{World, until};

const DELAY_DELETION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/backup";

/// Two nodes of one size. Each runs one small pod, which would also fit on the other.
struct Pair {
    world: World,
    /// This node runs `web`.
    of_group: String,
    /// This node runs `api`.
    of_provisioner: String,
}

impl Pair {
    /// The manager removes no node yet.
    async fn start() -> Self {
        let mut world = World::for_groups(Api::Gardener, &Api::Provisioner.manifests()).await;
        world.start_manager(&["--scale-down-enabled=false"]).await;
        world.sandbox.start_controllers().await.unwrap();
        world.create(world.group("pool", "a", [0, 1, 1])).await;
        world.until_rolled_out().await;
        world.create(workload("Deployment", "web", "500m", json!({}))).await;
        world.until_all_run("web", 1).await;
        let of_group = world.names("Node").await.remove(0);

        // Since it has only the group's instance type, the Provisioner has no cheaper replacement to offer.
        let node = world.patch("Node", &of_group, json!({"spec": {"unschedulable": true}})).await;
        world.api = Api::Provisioner;
        world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &[label(&node, TYPE)])]}))).await;
        world.create(workload("Deployment", "api", "500m", json!({}))).await;
        world.until_all_run("api", 1).await;
        let of_provisioner = world.first_machine_of("own").await;
        world.until_condition("Machine", &of_provisioner, "Ready", "True").await;
        world.patch("Node", &of_group, json!({"spec": {"unschedulable": null}})).await;
        Self { world, of_group, of_provisioner }
    }

    async fn let_both_shrink(&mut self) {
        let flags = ["--consolidate-after=0s", "--node-deletion-delay-timeout=1h"];
        self.world.start_manager(&[&NO_SCALE_DOWN_DELAY[..], &flags].concat()).await;
    }

    async fn consolidate(&self) {
        self.world.patch("Provisioner", "own", json!({"spec": {"consolidation": {"enabled": true}}})).await;
    }

    /// Returns the pods that kube-scheduler has ever found no node for.
    async fn pods_that_waited(&self) -> Vec<String> {
        let events = self.world.events_with_reason("FailedScheduling").await;
        let mut pods: Vec<String> = events.into_iter().map(|event| event.involved_object.name).collect();
        pods.sort();
        pods.dedup();
        pods
    }
}

#[tokio::test]
async fn a_group_and_a_provisioner_that_would_shrink_onto_each_other_leave_no_pod_waiting() {
    let mut pair = Pair::start().await;
    let first_pods = pair.world.names("Pod").await;
    pair.world.manager = None;
    pair.consolidate().await;
    pair.let_both_shrink().await;

    let world = &pair.world;
    until("one node is left, and is in use", async || {
        let nodes = world.list("Node").await;
        nodes.len() == 1 && nodes[0]["spec"]["taints"].is_null() && world.live_vms().await == 1
    })
    .await;
    world.until_all_run("web", 1).await;
    world.until_all_run("api", 1).await;
    world.until_idle().await;
    assert_eq!(world.vms().await.len(), 2, "no VM was launched");
    let waited = pair.pods_that_waited().await;
    assert!(waited.iter().all(|pod| first_pods.contains(pod)), "{waited:?}");
}

#[tokio::test]
async fn a_provisioner_keeps_an_empty_node_for_the_pods_that_a_group_is_moving_there() {
    let mut pair = Pair::start().await;
    pair.world.annotate("Node", &pair.of_group, DELAY_DELETION, "running").await;
    pair.let_both_shrink().await;
    let Pair { world, of_group, of_provisioner } = &pair;
    world.until_object("Node", of_group, |node| says(&node["spec"], "ToBeDeletedByClusterAutoscaler")).await;

    world.patch("Deployment", "api", json!({"spec": {"replicas": 0}})).await;
    until("only `web` is left", async || world.names("Pod").await.len() == 1).await;
    pair.consolidate().await;
    world.until_condition("Machine", of_provisioner, "Stays", "Needed").await;

    world.annotate("Node", of_group, DELAY_DELETION, Value::Null).await;
    world.until_gone("Node", of_group).await;
    world.until_all_run("web", 1).await;
    assert_eq!((world.names("Node").await, world.vms().await.len()), (vec![of_provisioner.clone()], 2));
}

#[tokio::test]
async fn a_node_that_waits_for_its_jobs_to_end_is_no_room_for_a_group() {
    let mut pair = Pair::start().await;
    let Pair { world, of_provisioner, .. } = &pair;
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {"template": {
        "spec": pod("job", of_provisioner)["spec"].take().with(json!({"restartPolicy": "Never"})),
        "metadata": {"labels": {"app": "job"}},
    }}});
    world.sandbox.kubectl(&["create", "--filename=-"], &job.to_string()).await.unwrap();
    world.until_all_run("job", 1).await;
    world.patch("Provisioner", "own", json!({"spec": {"labels": {"team": "red"}}})).await;
    world.until_condition("Machine", of_provisioner, "Closed", "True").await;

    pair.let_both_shrink().await;
    pair.world.until_metric("cluster_autoscaler_unremovable_nodes_count{reason=\"NoPlaceToMovePods\"} 1\n").await;
    assert_eq!(pair.world.live_vms().await, 2);
}

#[tokio::test]
async fn a_drain_that_waits_for_a_person_keeps_no_drifted_node() {
    let mut pair = Pair::start().await;
    pair.world.create(budget("keep", "web", 1)).await;
    pair.world.api = Api::Gardener;
    pair.world.patch("MachineDeployment", "pool", json!({"spec": {"replicas": 0}})).await;
    pair.world.until_condition("Machine", &pair.of_group, "DrainBlocked", "misconfigured").await;
    pair.world.api = Api::Provisioner;
    pair.world.patch("Provisioner", "own", json!({"spec": {"labels": {"team": "red"}}})).await;
    pair.world.until_gone("Machine", &pair.of_provisioner).await;
}

#[tokio::test]
async fn a_provisioners_node_that_is_leaving_does_not_count_towards_the_clusters_minimum() {
    let mut pair = Pair::start().await;
    let Pair { world, of_group, of_provisioner } = &mut pair;
    for app in ["web", "api"] {
        world.patch("Deployment", app, json!({"spec": {"replicas": 0}})).await;
    }
    world.annotate("Node", of_provisioner, "karpenter.sh/do-not-disrupt", "true").await;
    world.delete("Provisioner", "own").await;
    world.until_object("Machine", of_provisioner, is_deleted).await;

    let cores = world.get("Node", of_group).await["status"]["capacity"]["cpu"].take();
    let minimum = format!("--cores-total={}:100", cores.as_str().unwrap());
    world.start_manager(&[&NO_SCALE_DOWN_DELAY[..], &[&minimum]].concat()).await;
    world.until_object("Node", of_group, |node| says(&node["spec"], "DeletionCandidateOfClusterAutoscaler")).await;
    world.until_idle().await;
    assert!(!says(&world.get("Node", of_group).await["spec"], "ToBeDeletedByClusterAutoscaler"));
    assert_eq!(world.live_vms().await, 2);
}
