//! Every API drains in the same order, every drain ends, and none uses force that the user has not asked for.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{
    create_health_check, for_every_api, has_vm, is_untouched, replace_all, run_controlled_pod, settle, world_with_pool,
};
use crate::harness::objects::{Merge, budget, is_deleted};
use crate::harness::provisioner::{label, workload};
use crate::harness::{World, until};

for_every_api!(
    the_node_leaves_its_load_balancers_and_then_pods_go_in_order,
    a_blip_changes_nothing_and_a_dead_node_goes_before_its_pod_runs_again,
);

/// Keeps the simulated kubelet from finishing the deletion of the `pod`.
async fn hang_the_kubelet(world: &World, pod: &str) {
    let object = |kind, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "hung"}, "spec": spec});
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": ["pods"], "resourceNames": [pod]});
    let validation = json!({"expression": "!(request.userInfo.username in ['cloud', 'admin'])"});
    let policy = object(
        "ValidatingAdmissionPolicy",
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
    );
    let binding =
        object("ValidatingAdmissionPolicyBinding", json!({"policyName": "hung", "validationActions": ["Deny"]}));
    world.sandbox.kubectl(&["create", "--filename=-"], &format!("{policy}{binding}")).await.unwrap();
    let probe = ["delete", "pod", pod, "--dry-run=server"];
    until("the policy is in force", async || world.sandbox.kubectl(&probe, "").await.is_err()).await;
}

/// Runs the pod `db-0` of a StatefulSet, whose kubelet cannot end it, and returns its uid.
async fn run_database(world: &World, metadata: Value) -> Value {
    let database = workload("StatefulSet", "db", "1m", json!({"terminationGracePeriodSeconds": 1}));
    world.create(database.with(json!({"spec": {"template": {"metadata": metadata}}}))).await;
    world.until_all_run("db", 1).await;
    hang_the_kubelet(world, "db-0").await;
    world.get("Pod", "db-0").await["metadata"]["uid"].take()
}

/// Waits until `db-0` has been replaced. Fails if that happens while the VM on which it ran still exists.
async fn until_database_has_moved(world: &World, machine: &str, uid: &Value) {
    until("the pod has been replaced", async || {
        let has_moved = world.get("Pod", "db-0").await["metadata"]["uid"] != *uid;
        assert!(!has_moved || !has_vm(world, machine).await, "the pod may run twice");
        has_moved
    })
    .await;
    world.until_gone("Machine", machine).await;
}

async fn the_node_leaves_its_load_balancers_and_then_pods_go_in_order(api: Api) {
    let (world, machines) = world_with_pool(api, 1, &[]).await;
    let node = &machines[0];
    let critical = json!({"priorityClassName": "system-node-critical"});
    let here = json!({"nodeSelector": {"kubernetes.io/hostname": node}});
    world.create(workload("DaemonSet", "logs", "1m", here.clone())).await;
    world.create(workload("DaemonSet", "network", "1m", here.with(critical.clone()))).await;
    run_controlled_pod(&world, "app", node, json!({})).await;
    run_controlled_pod(&world, "mounter", node, json!({"spec": critical})).await;
    let source = json!({"attacher": "csi", "nodeName": node, "source": {"persistentVolumeName": "data"}});
    let attachment = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "data"}, "spec": source});
    world.create_all([budget("app", "app", 1), attachment]).await;
    world.until_all_run("logs", 1).await;
    world.until_all_run("network", 1).await;
    let evicted = || {
        let is_eviction =
            |write: &Value| write["objectRef"]["subresource"] == "eviction" && write["responseStatus"]["code"] == 201;
        let app = |write: Value| write["objectRef"]["name"].as_str().unwrap().split('-').next().unwrap().to_owned();
        world.manager_writes().into_iter().filter(is_eviction).map(app).filter(|app| app != "anchor").join(" ")
    };

    world.delete("Machine", node).await;
    world.until_condition("Machine", node, "DrainBlocked", "default/app").await;
    assert_eq!(
        label(&world.get("Node", node).await, "node.kubernetes.io/exclude-from-external-load-balancers"),
        "true"
    );
    assert_eq!(evicted(), "");
    world.delete("PodDisruptionBudget", "app").await;
    world.until_condition("Machine", node, "DrainBlocked", "volume data to detach. If its driver").await;
    assert_eq!(evicted(), "app mounter");
    world.delete("VolumeAttachment", "data").await;
    world.until_gone("Machine", node).await;
    assert_eq!(evicted(), "app mounter logs network");
}

async fn a_blip_changes_nothing_and_a_dead_node_goes_before_its_pod_runs_again(api: Api) {
    let (world, machines) = world_with_pool(api, 1, &[]).await;
    let node = &machines[0];
    let uid = run_database(&world, json!({"annotations": {"karpenter.sh/do-not-disrupt": "true"}})).await;
    world.create(budget("db", "db", 1)).await;
    world.delete("Machine", node).await;
    world.until_condition("Machine", node, "DrainBlocked", "pod default/db-0 is protected").await;

    // This kubelet's clock is an hour behind.
    let ready = async |status: &str, minutes_ago| {
        let since = Timestamp::now() - SignedDuration::from_mins(minutes_ago);
        let condition = json!({"type": "Ready", "status": status, "lastTransitionTime": since});
        world.patch("Node", node, json!({"status": {"conditions": [condition]}})).await;
    };
    for (status, minutes_ago) in [("False", 60), ("True", 60), ("Unknown", 9)] {
        ready(status, minutes_ago).await;
        settle(&world).await;
        assert!(is_untouched(&world, "Pod", "db-0").await && has_vm(&world, node).await, "{status}");
    }
    ready("Unknown", 11).await;
    until_database_has_moved(&world, node, &uid).await;
    world.until_event(node, "DrainForced", "has not been Ready for its health timeout").await;
}

#[tokio::test]
async fn a_node_that_goes_down_with_all_the_others_is_not_dead() {
    let (world, machines) = world_with_pool(Api::Gardener, 3, &["--machine-health-timeout=1s"]).await;
    let node = &machines[0];
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    run_controlled_pod(&world, "app", node, protected).await;
    world.delete("Machine", node).await;
    world.until_condition("Machine", node, "DrainBlocked", "pod default/app is protected").await;
    until("it has been replaced", async || world.names("Node").await.len() == 4).await;
    for machine in machines.iter().rev() {
        world.set_condition(machine, "Ready", "False").await;
    }
    let long_dead = Timestamp::now() + SignedDuration::from_secs(3);
    world.until_condition("Machine", &machines[1], "Held", "HealingHalted").await;
    until("its timeout has passed", async || Timestamp::now() > long_dead).await;
    world.annotate("Machine", node, "example.com/look-again", "now").await;
    settle(&world).await;
    assert!(has_vm(&world, node).await && is_untouched(&world, "Pod", "app").await);

    for machine in &machines[1..] {
        world.set_condition(machine, "Ready", "True").await;
    }
    world.annotate("Machine", node, "example.com/look-again", "once more").await;
    world.until_gone("Machine", node).await;
}

/// The three APIs run side by side, since each takes a minute.
#[tokio::test]
async fn a_pod_that_never_ends_does_not_hold_its_vm() {
    let in_api = async |api| {
        let (world, machines) = world_with_pool(api, 1, &[]).await;
        let uid = run_database(&world, json!({})).await;
        world.delete("Machine", &machines[0]).await;
        world.until_object("Pod", "db-0", is_deleted).await;
        world.until_condition("Machine", &machines[0], "DrainBlocked", "has outlived its grace period").await;
        until_database_has_moved(&world, &machines[0], &uid).await;
    };
    crate::harness::extend_timeout();
    tokio::join!(in_api(Api::Gardener), in_api(Api::ClusterApi), in_api(Api::Provisioner));
}

#[tokio::test]
async fn a_health_check_says_when_a_cluster_api_node_is_dead() {
    let (world, machines) = world_with_pool(Api::ClusterApi, 1, &[]).await;
    let uid = run_database(&world, json!({"annotations": {"karpenter.sh/do-not-disrupt": "true"}})).await;
    create_health_check(&world).await;
    world.set_condition(&machines[0], "Ready", "False").await;
    until_database_has_moved(&world, &machines[0], &uid).await;
}

#[tokio::test]
async fn only_a_timeout_that_was_set_breaks_a_budget_and_no_pod_runs_twice_for_it() {
    let (mut world, machines) = world_with_pool(Api::Gardener, 1, &[]).await;
    let node = &machines[0];
    let uid = run_database(&world, json!({})).await;
    world.create(budget("db", "db", 1)).await;
    replace_all(&world).await;
    world.until_condition("Machine", node, "DrainBlocked", "PodDisruptionBudget default/db").await;
    let long_ago = Timestamp::now() - SignedDuration::from_hours(1000);
    world.patch("Machine", node, json!({"status": {"currentStatus": {"lastUpdateTime": long_ago}}})).await;
    world.start_manager(&[]).await;
    settle(&world).await;
    assert!(is_untouched(&world, "Pod", "db-0").await);

    world.start_manager(&["--machine-drain-timeout=2h"]).await;
    until_database_has_moved(&world, node, &uid).await;
}
