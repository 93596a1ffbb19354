//! The fields and conditions of v1beta2, and v1beta1 beside it.

use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{PAUSED, world_with};
use crate::harness::cluster_api::{deployment, object, speak_v1beta2};
use crate::harness::objects::{Merge, condition, is_deleted, name, says};
use crate::harness::{World, until};

fn with_machine_spec(spec: Value) -> Value {
    json!({"template": {"spec": spec}})
}

/// Returns the status and the reason of each of these `kinds` of condition.
fn states(object: &Value, kinds: &[&str]) -> String {
    let state = |kind: &&str| format!("{} {}", condition(object, kind)["status"], condition(object, kind)["reason"]);
    kinds.iter().map(state).join(", ").replace('"', "")
}

/// Sets a condition on a Machine, as another controller would.
pub async fn set_machine_condition(world: &World, machine: &str, kind: &str, status: &str) {
    let own = json!({"type": kind, "status": status, "reason": "Test", "message": "", "lastTransitionTime": Timestamp::now()});
    until("the condition is written", async || {
        let stored = world.get("Machine", machine).await;
        let others = stored["status"]["conditions"].as_array().unwrap().iter().filter(|each| each["type"] != kind);
        let patch = json!({
            "metadata": {"resourceVersion": stored["metadata"]["resourceVersion"]},
            "status": {"conditions": others.chain([&own]).collect_vec()},
        });
        let url = crate::harness::rest::path(Api::ClusterApi, "Machine", machine) + "/status";
        world.send(http::Method::PATCH, &url, &patch).await.is_ok()
    })
    .await;
}

/// Checks the statuses of the deployment `pool` at rest with two Machines, and that nothing is written again.
pub async fn assert_at_rest(world: &World) {
    world.kubectl("wait md/pool --for=condition=Available --timeout=120s").await;
    world.kubectl("wait ma --all --for=condition=Available --timeout=120s").await;
    let pool = world.until_condition("MachineDeployment", "pool", "MachinesReady", "True").await;
    let summaries =
        ["MachinesReady", "MachinesUpToDate", "ScalingUp", "ScalingDown", "Remediating", "Deleting", "Paused"];
    let expected = "True Ready, True UpToDate, False NotScalingUp, False NotScalingDown, False NotRemediating, \
                    False NotDeleting, False NotPaused";
    assert_eq!(states(&pool, &summaries), expected);
    assert_eq!(states(&pool, &["Available", "RollingOut"]), "True Available, False NotRollingOut");
    let machine = world.list("Machine").await.remove(0);
    let set = machine["metadata"]["ownerReferences"][0]["name"].as_str().unwrap();
    let set = world.until_object("MachineSet", set, |set| states(set, &summaries) == expected).await;
    for counted in [&pool, &set] {
        let counts = ["replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"];
        assert_eq!(counts.map(|count| &counted["status"][count]), [2; 4], "{counted}");
    }
    let kinds =
        ["Ready", "UpToDate", "InfrastructureReady", "NodeReady", "NodeHealthy", "Deleting", "Updating", "Paused"];
    assert_eq!(
        states(&machine, &kinds),
        "True Ready, True UpToDate, True Ready, True NodeReady, True NodeHealthy, False NotDeleting, False NotUpdating, \
         False NotPaused"
    );
    assert_eq!(
        machine["status"]["initialization"],
        json!({"bootstrapDataSecretCreated": true, "infrastructureProvisioned": true})
    );

    // A field that the CRD prunes would be written again in each reconcile.
    world.until_idle().await;
    let status_writes =
        || world.manager_writes().iter().filter(|write| write["objectRef"]["subresource"] == "status").count();
    let before = (status_writes(), world.reconciles("cluster-api-machine").await);
    world.kubectl("label md,ms,ma --all --overwrite touched=yes").await;
    until("the Machines are reconciled", async || world.reconciles("cluster-api-machine").await >= before.1 + 2).await;
    world.until_idle().await;
    assert_eq!(status_writes(), before.0);
}

#[tokio::test]
async fn a_deployment_rolls_by_its_fields_and_either_version_reads_it() {
    speak_v1beta2();
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    let fields = json!({
        "rollout": {"strategy": strategy},
        "deletion": {"order": "Oldest"},
        "machineNaming": {"template": "own-{{ .random }}"},
        "template": {"spec": {"minReadySeconds": 1, "deletion": {"nodeDrainTimeoutSeconds": 90}}},
    });
    let limit = json!({"annotations": {"machinist/revision-history-limit": "0"}});
    let world = world_with(deployment("pool", 2).with(json!({"metadata": limit, "spec": fields}))).await;
    let first = world.names("Machine").await;
    assert!(first.iter().all(|name| name.starts_with("own-")));
    assert_eq!(world.get("Machine", &first[0]).await["spec"]["deletion"]["nodeDrainTimeoutSeconds"], 90);
    assert_eq!(world.list("MachineSet").await[0]["spec"]["deletion"]["order"], "Oldest");

    world.inspect("rollout restart deployment/pool").await;
    until("the Machines are replaced", async || {
        let now = world.names("Machine").await;
        assert!(now.len() <= 2, "{now:?}");
        now.iter().all(|name| !first.contains(name))
    })
    .await;
    assert!(world.until_rolled_out().await["spec"]["rollout"]["after"].is_string());
    until("the old set has gone", async || world.names("MachineSet").await.len() == 1).await;
    assert_at_rest(&world).await;

    let table = async |kind: &str| world.kubectl(&format!("get {kind}")).await.split_whitespace().join(" ");
    let newer = table("md").await;
    assert!(newer.starts_with("NAME CLUSTER AVAILABLE DESIRED CURRENT READY AVAILABLE UP-TO-DATE PHASE"), "{newer}");
    assert!(newer.contains("pool main True 2 2 2 2 2 Running"), "{newer}");
    let older = table("machinedeployments.v1beta1.cluster.x-k8s.io").await;
    assert!(older.contains("pool main 2 2 2 0 Running"), "{older}");
    assert!(table("ma").await.contains("True True True Running"));
    assert_eq!(world.get("MachineDeployment", "pool").await["status"]["versions"][0]["replicas"], 2);

    let both = deployment("both", 1)
        .with(json!({"spec": {"rollout": {"strategy": strategy}, "strategy": {"type": "OnDelete"}}}));
    assert!(world.try_create(&both).await.unwrap_err().to_string().contains("remove one of them"));
    world.annotate("MachineDeployment", "pool", "machinist/progress-deadline", "soon").await;
    world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "machinist/progress-deadline").await;
}

#[tokio::test]
async fn a_rollout_waits_for_readiness_gates() {
    speak_v1beta2();
    let world = world_with(deployment("pool", 1)).await;
    let old = world.names("Machine").await.remove(0);
    let gates = json!([{"conditionType": "AgentReady"}, {"conditionType": "Broken", "polarity": "Negative"}]);
    world
        .edit_pool(world.of_class("b").with(with_machine_spec(json!({"readinessGates": gates, "minReadySeconds": 2}))))
        .await;
    until("there is a new Machine", async || world.names("Machine").await.len() == 2).await;
    let new = world.names("Machine").await.into_iter().find(|name| *name != old).unwrap();
    world.until_phase(&new, "Running").await;
    world.until_condition("Machine", &old, "UpToDate", "NotUpToDate").await;

    for (kind, status, lacks) in
        [("AgentReady", "True", "Broken: Condition not yet"), ("Broken", "True", "Broken: Test")]
    {
        set_machine_condition(&world, &new, kind, status).await;
        world.until_condition("Machine", &new, "Ready", lacks).await;
        world.until_idle().await;
        assert!(!is_deleted(&world.get("Machine", &old).await));
    }
    assert_eq!(
        states(&world.get("MachineDeployment", "pool").await, &["Available", "RollingOut"]),
        "True Available, True RollingOut"
    );
    set_machine_condition(&world, &new, "Broken", "False").await;
    world.until_condition("Machine", &new, "Available", "WaitingForMinReadySeconds").await;
    world.until_condition("Machine", &new, "Available", "True").await;
    world.until_gone("Machine", &old).await;

    world.set_condition(&new, "DiskPressure", "True").await;
    world.until_condition("MachineDeployment", "pool", "Available", "NotAvailable").await;
    assert_eq!(
        states(&world.until_condition("Machine", &new, "Ready", "DiskPressure").await, &["NodeReady"]),
        "True NodeReady"
    );
}

#[tokio::test]
async fn taints_are_kept_or_put_on_once_and_change_in_place() {
    speak_v1beta2();
    let taint =
        |key, propagation| json!({"key": key, "value": "x", "effect": "NoSchedule", "propagation": propagation});
    let taints = |taints: &[Value]| with_machine_spec(json!({"taints": taints}));
    let first = taints(&[taint("kept", "Always"), taint("once", "OnInitialization")]);
    let world = world_with(deployment("pool", 1).with(json!({"spec": first}))).await;
    let machine = world.names("Machine").await.remove(0);
    let until_tainted = async |expected: &[&str]| {
        let has_them = |node: &Value| {
            let keys =
                node["spec"]["taints"].as_array().into_iter().flatten().filter_map(|taint| taint["key"].as_str());
            keys.filter(|key| !key.contains('/')).sorted().eq(expected.iter().copied())
        };
        world.until_object("Node", &machine, has_them).await
    };
    let node = until_tainted(&["kept", "once"]).await;
    assert_eq!(node["metadata"]["annotations"]["cluster.x-k8s.io/taints-from-machine"], "kept:NoSchedule");

    world.kubectl(&format!("taint node {machine} kept- once- foreign=:NoSchedule")).await;
    until_tainted(&["foreign", "kept"]).await;
    world.edit_pool(taints(&[taint("other", "Always"), taint("late", "OnInitialization")])).await;
    until_tainted(&["foreign", "other"]).await;
    assert_eq!(world.names("Machine").await, [machine]);

    world.edit_pool(taints(&[taint("node.kubernetes.io/unschedulable", "Always")])).await;
    world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "spec.template.spec.taints[0]").await;
}

#[tokio::test]
async fn a_check_goes_by_a_machines_own_conditions_and_each_kind_says_that_it_is_paused() {
    speak_v1beta2();
    let world = world_with(deployment("pool", 2)).await;
    let sick = world.names("Machine").await.remove(0);
    let rules = |kind| json!({"unhealthyMachineConditions": [{"type": kind, "status": "False", "timeoutSeconds": 1}]});
    let spec = json!({
        "clusterName": "main",
        "selector": {"matchLabels": {"cluster.x-k8s.io/deployment-name": "pool"}},
        "checks": rules("Ready"),
        "remediation": {"triggerIf": {"unhealthyInRange": "[1-1]"}},
    });
    world.create(object("MachineHealthCheck", "check", spec)).await;
    world
        .until_condition("MachineHealthCheck", "check", "RemediationAllowed", "unhealthyMachineConditions[0].type")
        .await;
    world.patch("MachineHealthCheck", "check", json!({"spec": {"checks": rules("AgentReady")}})).await;
    set_machine_condition(&world, &sick, "AgentReady", "False").await;
    world.until_event(&sick, "MachineMarkedUnhealthy", "its condition AgentReady").await;
    world.until_gone("Machine", &sick).await;
    world.until_rolled_out().await;

    for kind in ["MachineDeployment", "MachineSet", "Machine", "MachineHealthCheck"] {
        let own = name(&world.list(kind).await[0]);
        world.annotate(kind, &own, PAUSED, "").await;
        world.until_condition(kind, &own, "Paused", PAUSED).await;
        world.annotate(kind, &own, PAUSED, Value::Null).await;
        world.until_condition(kind, &own, "Paused", "NotPaused").await;
    }
}

#[tokio::test]
async fn a_machine_that_upstream_is_updating_in_place_is_not_taken_over() {
    speak_v1beta2();
    let world = world_with(deployment("pool", 1)).await;
    let own = world.names("Machine").await.remove(0);
    let mark = "in-place-updates.internal.cluster.x-k8s.io/update-in-progress";
    world.annotate("Machine", &own, mark, "").await;
    let held = world.until_condition("Machine", &own, "Held", "update in place").await;
    assert_eq!(states(&held, &["Updating"]), "True InPlaceUpdating");

    world.edit_pool(json!({"replicas": 0})).await;
    world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), "not taken over")).await;
    world.let_the_manager_work().await;
    assert!(!is_deleted(&world.get("Machine", &own).await));
    world.annotate("Machine", &own, mark, Value::Null).await;
    world.until_gone("Machine", &own).await;
}
